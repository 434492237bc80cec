"""A small write to a large input, as to a decoder's static cache, is made in place.

AOTAutograd writes `cache[places] = keys` as a new tensor that is copied back at the end:

    updated = index_put(cache, places, keys)        index_put_(cache, places, keys)
    result = attention(updated)                ->   result = attention(cache)
    copy_(cache, updated)

That would cost two passes over the whole cache in every step.
"""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from kernelmill.pytorch.calls import arguments_of
from kernelmill.pytorch.expression import is_view
from kernelmill.pytorch.values import example_of, value_of

_aten = torch.ops.aten
_VIEWS = {
    _aten.slice_scatter.default: _aten.slice.Tensor,
    _aten.select_scatter.default: _aten.select.int,
}
# The graph is cut at such a write, which costs about as much as copying this many bytes.
_LEAST_BYTES = 2**17
_LEAST_RATIO = 4


def write_in_place(graph: Graph) -> None:
    places = {node: at for at, node in enumerate(graph.nodes)}
    for copy_back in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        target, update = copy_back.args[:2]
        if copy_back.users or not _is_small_update(update, target):
            continue
        readers = set(_readers(target)) - {update, copy_back}
        is_old_value_needed = any(places.get(x, 0) > places[update] for x in readers)
        if is_old_value_needed or any(x.op == "output" for x in _readers(update)):
            continue
        with graph.inserting_before(update):
            if update.target in _VIEWS:
                view = graph.call_function(_VIEWS[update.target], (target, *update.args[2:]))
                view.meta["val"] = value_of(update.args[1])
                write = graph.call_function(_aten.copy_.default, (view, update.args[1]))
            else:
                write = graph.call_function(_aten.index_put_.default, update.args)
        places[write] = places[update]
        graph.erase_node(copy_back)
        update.replace_all_uses_with(target)
        graph.erase_node(update)


def _is_small_update(update: Node, target: Node) -> bool:
    if update.target not in (_aten.index_put.default, *_VIEWS) or update.args[0] is not target:
        return False
    given, whole = arguments_of(update), value_of(target)
    source = given.get("values", given.get("src"))
    size = example_of(whole.numel())
    is_large = size * whole.element_size() >= _LEAST_BYTES
    is_plain = not (given.get("accumulate") or update.kwargs or target in _bases(source))
    return is_plain and is_large and size >= _LEAST_RATIO * example_of(value_of(source).numel())


def _bases(node: Node) -> Iterator[Node]:
    yield node
    if is_view(node):
        yield from _bases(node.args[0])


def _readers(node: Node) -> Iterator[Node]:
    """Its users, and those of its views."""
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]
