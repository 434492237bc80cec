"""Outputs that are an input with more at its end, as a decoder's keys and values are.

If a request has `room`, each such input is the start of a longer buffer. The plan writes only the
new part, into that spare room, and has no buffer for the output. Nothing that the input holds is
changed.

    present = concat(past, new)    ->    buffer[length:] = new
    y = f(present)                       y = f(buffer[: length + len(new)])
"""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.errors import Fault
from compiler.frontend.graph import Graph
from compiler.ir.hlo.movement import Coordinate, View, check
from compiler.ir.rewrite import rewrite, substitute
from compiler.ir.sizes import is_same_formula
from compiler.ir.value import Value, node
from compiler.plan import Append, Growth
from compiler.request import Request, Shape

_NOT_APPENDED = Fault("the new part of a cache does not go at its end")


class _Found(NamedTuple):
    append: Append
    whole: Value
    past: Value
    new: Value
    # A scalar that must be true for `whole` to be the two joined, if data decides that.
    condition: Value | None


class Growing:
    """Finds a graph's appends, and rewrites them to be made in place if the request has room.

    The appends that it takes all start from one length and end at another.
    """

    def __init__(self, graph: Graph, request: Request, is_part: bool) -> None:
        self._found: list[_Found] = []
        if request.program.is_model and not is_part and len(graph.outputs) == len(graph.results):
            for position, output in enumerate(graph.outputs):
                if (found := _as_append(position, output, request)) and self._suits(found):
                    self._found.append(found)
        self._graph, self._room = graph, request.room if self._found else 0

    def _suits(self, found: _Found) -> bool:
        """Whether it grows an input of its own, between the same lengths as the others."""
        return all(x.past is not found.past for x in self._found) and all(
            all(map(is_same_formula, _lengths(x), _lengths(found))) for x in self._found[:1]
        )

    @property
    def growth(self) -> Growth | None:
        if not self._found:
            return None
        return Growth(tuple(x.append for x in self._found), _lengths(self._found[0])[1])

    @property
    def graph(self) -> Graph:
        """The graph to lower.

        With room, its last outputs are the new parts, and each joined tensor is replaced by a
        stand-in input, which `in_place` replaces in its turn.
        """
        if not self._room:
            return self._graph
        graph = self._graph
        inputs, outputs, results = list(graph.inputs), list(graph.outputs), list(graph.results)
        for (position, output, axis), _, past, *_ in reversed(self._found):
            inputs[position] = inputs[position]._replace(shape=self._with_room(past, axis))
            del outputs[output], results[output]
        outputs += [x.new for x in self._found]
        outputs += [x.condition for x in self._found if x.condition is not None]
        outputs = substitute(outputs, {x.whole: _stand_in(x) for x in self._found})
        return Graph(tuple(inputs), tuple(outputs), tuple(results), ranked=True)

    def in_place(self, hlo: Sequence[Value]) -> Sequence[Value]:
        """Rewrites the `hlo` of `graph`, so that its last outputs are the buffers once written."""
        if not self._room:
            return hlo
        count = len(self._graph.outputs) - len(self._found)
        conditions = iter(hlo[count + len(self._found) :])
        replacements, buffers = {}, []
        for found, new in zip(self._found, hlo[count:], strict=False):
            (position, _, axis), past = found.append, found.past
            if found.condition is not None:
                new = check(new, ~next(conditions), _NOT_APPENDED)
            before = node("input", past.dtype, (), position, self._with_room(past, axis))
            spare = _part(before, new.shape, axis, past.shape[axis])
            written = node("append", new.dtype, (spare, new), None, new.shape)
            buffers.append(node("appended", new.dtype, (before, written), None, before.shape))
            replacements[past] = _part(before, past.shape, axis)
            replacements[_stand_in(found)] = _part(buffers[-1], found.whole.shape, axis)
        return rewrite([*hlo[:count], *buffers], replacements.get)

    def _with_room(self, x: Value, axis: int) -> Shape:
        return (*x.shape[:axis], self._room, *x.shape[axis + 1 :])


def _as_append(position: int, output: Value, request: Request) -> _Found | None:
    """The output as an append, if it joins something to an input along an axis of named size."""
    joined, condition = output, None
    if output.op == "SelectV2" and not output.args[0].shape:
        condition, joined, _ = output.args
    if joined.op != "ConcatV2" or len(joined.args) != 2 or len(joined.shape) != len(output.shape):
        return None
    (past, new), axis = joined.args, dict(joined.attr)["axis"] % len(joined.shape)
    if past.op != "input" or new.size == 0 or joined.shape != output.shape:
        return None
    if not any(request.operands[past.attr].size_names[axis : axis + 1]):
        return None
    return _Found(Append(past.attr, position, axis), output, past, new, condition)


def _lengths(found: _Found) -> tuple[int, int]:
    return found.past.shape[found.append.axis], found.whole.shape[found.append.axis]


def _stand_in(found: _Found) -> Value:
    return node("input", found.whole.dtype, (), -2 - found.append.input, found.whole.shape)


def _part(buffer: Value, shape: Shape, axis: int, start: int = 0) -> Value:
    """A part of a buffer.

    It is not built by `view`, which would compare its length with the room, and so need another
    plan for when the two are equal.
    """
    coordinates = [Coordinate.along(at, start if at == axis else 0) for at in range(len(shape))]
    return node("view", buffer.dtype, (buffer,), View(tuple(coordinates)), shape)
