"""Rewrites of loops that fill a list and then join it, which would otherwise be unrolled.

A list that is stacked becomes a scan output:

    pieces = Loop(.., SequenceEmpty()): append piece            pieces = Loop(..): scan piece
    y = ConcatFromSequence(pieces, axis, new_axis=1)      =>    y = Stack(pieces, axis)

PyTorch's TorchScript exporter writes `repeat_interleave` as a loop, in which data decides a size in
each trip. Text-to-speech models stretch their phonemes with it:

    counts, items = SplitToSequence(repeats, ones), SplitToSequence(x, ones, axis)
    pieces = Loop(n, true, SequenceEmpty()):              =>    y = Repeat(x, repeats, axis)
        append Reshape(Expand(Unsqueeze(items[i]), [.., counts[i], ..]))
    y = ConcatFromSequence(pieces, axis)
"""

import collections
import contextlib
from typing import Any

from compiler.frontend.onnx.graph import Constant, Graph, Node, nodes_of

# This maps a node's id to its replacement, or to None if the node is dropped.
_Replaced = dict[int, Node | None]


def replace_list_loops(main: Graph) -> None:
    """Changes the graph and its subgraphs in place."""
    graphs = _graphs_in(main)
    joins = [(graph, x) for graph in graphs for x in graph.nodes if x.op == "ConcatFromSequence"]
    if not joins:
        return
    matcher = _Matcher(main)
    for graph, join in joins:
        with contextlib.suppress(LookupError, ValueError):  # The list fits neither pattern.
            replaced = matcher.stack(join) if join.attrs["new_axis"] else matcher.repeat(join)
            nodes = [replaced.get(id(node), node) for node in graph.nodes]
            graph.nodes[:] = [node for node in nodes if node is not None]


def _graphs_in(main: Graph) -> list[Graph]:
    return [main, *(graph for node in nodes_of(main) for graph in node.graphs.values())]


class _Matcher:
    """Matches the nodes before a join. A mismatch raises LookupError or ValueError."""

    def __init__(self, main: Graph) -> None:
        nodes = list(nodes_of(main))
        self._makers = {number: x for x in nodes for number in x.outputs if number is not None}
        self._readers = collections.Counter[int | None](n for node in nodes for n in node.inputs)
        self._readers.update(number for graph in _graphs_in(main) for number in graph.outputs)

    def stack(self, join: Node) -> _Replaced:
        """Takes the list out of the loop's state, and adds its piece to the scan outputs."""
        loop = self._made_by(whole := join.inputs[0], "Loop")
        at, body = loop.outputs.index(whole), loop.graphs["body"]
        earlier, later = body.inputs[2 + at], body.outputs[1 + at]
        self._made_by(loop.inputs[2 + at], "SequenceEmpty")
        extended, piece = (insert := self._made_by(later, "SequenceInsert")).inputs
        has_one_reader = all(self._readers[x] == 1 for x in (whole, earlier, later))
        if not (has_one_reader and extended == earlier and piece is not None):
            return {}
        del loop.inputs[2 + at], loop.outputs[at], body.inputs[2 + at], body.outputs[1 + at]
        loop.outputs.extend([*[None] * (len(body.outputs) - 1 - len(loop.outputs)), whole])
        body.outputs.append(piece)
        body.nodes[:] = [node for node in body.nodes if node is not insert]
        return {id(join): join._replace(op="kernelmill.Stack", attrs={"axis": join.attrs["axis"]})}

    def repeat(self, join: Node) -> _Replaced:
        loop, axis = self._made_by(join.inputs[0], "Loop"), join.attrs["axis"]
        (trips, start, empty), body = loop.inputs, loop.graphs["body"]
        (trip, _, earlier), (goes_on, later) = body.inputs, body.outputs
        self._made_by(empty, "SequenceEmpty")
        extended, piece = self._made_by(later, "SequenceInsert").inputs
        spread, joined = self._made_by(piece, "Reshape").inputs
        spaced, shape = self._made_by(spread, "Expand").inputs
        item, new_axis = self._made_by(spaced, "Unsqueeze").inputs
        before, count, after = self._made_by(self._without_open_sizes(shape), "Concat").inputs
        splits = [self._split_at(trip, item, axis), self._split_at(trip, count, 0)]
        sizes = [*self._numbers(before), *self._numbers(after)]
        if not (
            extended == earlier
            and axis >= 0
            and self._numbers(start) == self._numbers(goes_on) == [1]
            and self._numbers(new_axis) == [len(self._numbers(before))] == [axis + 1]
            and self._numbers(joined)
            == [-1 if at == axis else max(size, 0) for at, size in enumerate(sizes)]
            and all(self._readers[x.outputs[0]] == 1 for x in (loop, *splits))
        ):
            return {}
        inputs = [*(x.inputs[0] for x in splits), trips]
        attrs = {"axis": axis, "sizes": sizes}
        repeat = Node("kernelmill.Repeat", 1, join.name, inputs, join.outputs, attrs, {})
        return {id(join): repeat, **{id(x): None for x in (loop, *splits)}}

    def _made_by(self, number: int | None, op: str) -> Node:
        if number is None or (node := self._makers[number]).op != op:
            raise LookupError(op)
        return node

    def _numbers(self, number: int | None) -> list[Any]:
        while number is not None and (node := self._makers[number]).op in ("Cast", "Identity"):
            number = node.inputs[0]
        return Constant(*self._made_by(number, "Constant").attrs["value"]).numbers

    def _without_open_sizes(self, shape: int | None) -> int | None:
        """Finds the shape inside `Where(Equal(shape, -1), 1, shape)`, which Expand is given."""
        if shape is None or (choice := self._makers[shape]).op != "Where":
            return shape
        is_open, ones, given = choice.inputs
        tested, minus_ones = self._made_by(is_open, "Equal").inputs
        factor, minus_one = self._made_by(minus_ones, "Mul").inputs
        self._check_ones(ones)
        return given if (tested, factor, self._numbers(minus_one)) == (given, ones, [-1]) else None

    def _split_at(self, trip: int, item: int | None, axis: int) -> Node:
        """The node that split a tensor into the slices of which this trip takes one."""
        slices, position = self._made_by(item, "SequenceAt").inputs
        split = self._made_by(slices, "SplitToSequence")
        self._check_ones(split.inputs[1])
        if (position, split.attrs["axis"]) != (trip, axis):
            raise LookupError("another slice")
        return split

    def _check_ones(self, number: int | None) -> None:
        if Constant(*self._made_by(number, "ConstantOfShape").attrs["value"]).numbers != [1]:
            raise LookupError("not ones")
