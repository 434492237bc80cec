"""`hlo` to `lhlo`: which values are stored, and which of them share a launch."""

import collections
import graphlib
import heapq
from collections.abc import Sequence

from compiler.errors import CompilerError
from compiler.ir.rewrite import walk
from compiler.ir.value import Value
from compiler.passes.nest import (
    LOOPING,
    MOST_VISITS,
    READ_BUFFERS,
    Sketch,
    UnfusableError,
    frame_for,
    source_of,
    too_many_visits,
)

# Elementwise work is recomputed by each launch that needs it. Storing a value once this many
# reductions feed it keeps a long chain of normalisations from growing quadratically.
_MOST_ANCHORS = 8
_MOST_ROOTS = 32
# More accumulators than this would not fit a GPU thread's registers.
_MOST_MERGED_ANCHORS = 8
_SIBLINGS_TRIED = 4


def fuse(outputs: Sequence[Value]) -> list[Sketch]:
    """The launches that compute the outputs, in an order that they can run in."""
    order = walk(outputs)
    stored = _always_stored(order)
    while True:
        sketches, home = _group(outputs, order, stored)
        computed = collections.Counter(x for sketch in sketches for x in set(sketch.anchors))
        repeated = [anchor for anchor, times in computed.items() if times > 1]
        if not repeated:
            break
        _store(repeated, stored)
    needs = {index: _producers(sketch, home) for index, sketch in enumerate(sketches)}
    return [sketches[index] for index in graphlib.TopologicalSorter(needs).static_order()]


def _store(values: list[Value], stored: set[Value]) -> None:
    if stored.issuperset(values):
        raise CompilerError(f"no loop nest fits {values}")
    stored.update(values)


def _always_stored(order: list[Value]) -> set[Value]:
    stored: set[Value] = set()
    feeding: dict[Value, frozenset[Value]] = {}
    for value in order:
        anchors = frozenset().union(*(feeding[arg] for arg in value.args))
        if value.op in READ_BUFFERS:
            stored.update(map(source_of, value.args))
            anchors = frozenset()
        if value.op in LOOPING:
            anchors |= {value}
        if value.op == "partial" or (len(anchors) > _MOST_ANCHORS and value.op != "broadcast"):
            stored.add(value)
            anchors = frozenset([value])
        feeding[value] = anchors
    return stored


def _group(
    outputs: Sequence[Value], order: list[Value], stored: set[Value]
) -> tuple[list[Sketch], dict[Value, int]]:
    """Work back from the outputs: what a nest cannot compute, an earlier one must store."""
    place = {value: index for index, value in enumerate(order)}
    wanted = set(outputs)
    pending = sorted(-place[value] for value in wanted)
    sketches: list[Sketch] = []
    home: dict[Value, int] = {}
    while pending:
        root = order[-heapq.heappop(pending)]
        while root not in home:
            try:
                home[root] = _place(root, sketches, home, stored)
            except UnfusableError as error:
                _store(error.values, stored)
        if sum(len(sketch.order) for sketch in sketches) > MOST_VISITS:
            raise too_many_visits()
        for value in sketches[home[root]].reads:
            if value.op != "input" and value not in wanted:
                wanted.add(value)
                heapq.heappush(pending, -place[value])
    return sketches, home


def _place(root: Value, sketches: list[Sketch], home: dict[Value, int], stored: set[Value]) -> int:
    """Add `root` to a nest over the same frame if one need not wait for it, or start a new one."""
    frame = frame_for(root, stored)
    siblings = [index for index, sketch in enumerate(sketches) if sketch.frame == frame]
    for index in reversed(siblings[-_SIBLINGS_TRIED:]):
        roots = [value for value, _ in sketches[index].roots]
        if len(roots) < _MOST_ROOTS and not _waits_for(root, index, sketches, home):
            try:
                merged = Sketch([root, *roots], frame, stored)
                merged.loops()
            except UnfusableError:
                continue
            if len(merged.anchors) > _MOST_MERGED_ANCHORS:
                continue
            sketches[index] = merged
            return index
    alone = Sketch([root], frame, stored)
    alone.loops()
    sketches.append(alone)
    return len(sketches) - 1


def _producers(sketch: Sketch, home: dict[Value, int]) -> list[int]:
    return sorted({home[value] for value in sketch.reads if value in home and value.op != "input"})


def _waits_for(value: Value, index: int, sketches: list[Sketch], home: dict[Value, int]) -> bool:
    if value.op == "input":
        return False
    seen, stack = {index}, [index]
    while stack:
        sketch = sketches[stack.pop()]
        if value in sketch.reads:
            return True
        stack += (earlier := set(_producers(sketch, home)) - seen)
        seen |= earlier
    return False
