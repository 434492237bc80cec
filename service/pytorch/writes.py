"""A graph's writes to its inputs, which AOTAutograd turns into a `copy_` at its end."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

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


def forward_and_backward(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    """Splits a training graph, choosing what to save and what to compute again.

    PyTorch's own choice may save a buffer that the forward pass then overwrites, as a spectral
    norm's is. So the graph reads each such input through a copy, which is never computed again.
    """
    placeholders = joint.graph.find_nodes(op="placeholder")
    # Some writes are left out of the graph, and AOTAutograd makes them from its outputs.
    written = [getattr(x, "mutated_input", None) for x in joint.graph.output_node().meta["desc"]]
    for node in placeholders:
        if node.meta["desc"] in written or any(_writes_to(x, node) for x in node.users):
            readers = [x for x in node.users if x.op != "output" and not _writes_to(x, node)]
            with joint.graph.inserting_after(placeholders[-1]):
                copy = joint.graph.call_function(_aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                copy.meta |= {
                    "val": node.meta["val"].clone(),
                    "recompute": CheckpointPolicy.MUST_SAVE,
                }
            for reader in readers:
                reader.replace_input_with(node, copy)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _writes_to(node: Node, target: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and node.args[0] is target


def write_in_place(graph: Graph) -> None:
    """A small write to a large input, as to a decoder's static cache, then copies nothing else.

    updated = index_put(cache, places, keys)        index_put_(cache, places, keys)
    result = attention(updated)                ->   result = attention(cache)
    copy_(cache, updated)
    """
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
