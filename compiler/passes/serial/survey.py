"""Which tensors of a body a serial nest stores. The others are computed wherever they are read."""

import collections
from collections.abc import Sequence

from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value
from compiler.passes.overwrites import STEPS, is_in_memory, underlying
from compiler.passes.scalar.cost import instructions
from compiler.request import Shape

# These only decide where their operand is read.
_ADDRESSING = frozenset({"reshape", "trim", "fill_tail", "broadcast", "view", "slice"})
_ALWAYS_STORED = frozenset({"copy", "scan", "nonzero"})
# A store and a load cost about as much as this many instructions.
_WORTH_STORING = 16
# Under a broadcast, a value counts as read this many times.
_REPEATS = 8
# The deepest formula that is not stored. Its elements are computed by recursion.
_DEEPEST = 60


def stored_tensors(order: Sequence[Value]) -> set[Value]:
    """The tensors to store. `order` has all of a body's values, operands first."""
    stored: set[Value] = set()
    reads = collections.Counter[Value]()
    # The values that are read inside a reduction or out of order, and those read past their ends.
    shuffled: set[Value] = set()
    overrun: set[Value] = set()
    for value in reversed(order):
        is_merged = value.op == "reshape" and axis_groups(value.shape, value.args[0].shape) is None
        if value.op in STEPS or is_merged:
            stored.update(map(underlying, value.args))
        passes_on = value.op in _ADDRESSING and value not in stored
        for x in dict.fromkeys(value.args):
            times = max(1, reads[value]) if passes_on else 1
            reads[x] += min(times * (_REPEATS if value.op == "broadcast" else 1), 4 * _REPEATS)
            is_reordered = value.op in ("view", "slice", "gather", "reduce", "scan", "nonzero")
            if is_reordered or value.op == "scatter" or (passes_on and value in shuffled):
                shuffled.add(x)
            may_stray = value.op == "slice" or (value.op == "view" and value.attr.padded)
            if may_stray or (passes_on and value in overrun):
                overrun.add(x)
    weight: dict[Value, int] = {}
    depth: dict[Value, int] = {}
    folding: set[Value] = set()
    checking: set[Value] = set()
    for value in order:
        if value.size == 1 or value.op in STEPS or is_in_memory(value):
            stored.discard(value)
            continue
        inside = [x for x in value.args if x in weight]
        own = 0 if value.op in _ADDRESSING else max(instructions(value), value.op == "gather")
        cost = own + sum(weight[x] for x in inside)
        levels = 1 + max((depth[x] for x in inside), default=0)
        folds = value.op == "reduce" or not folding.isdisjoint(inside)
        checks = value.op == "check" or not checking.isdisjoint(inside)
        is_better_stored = (
            (reads[value] - 1) * cost > _WORTH_STORING
            or (folds and (reads[value] > 1 or value in shuffled))
            or (checks and value in overrun)
            or levels > _DEEPEST
        )
        if value.op in _ALWAYS_STORED or (is_better_stored and value.op not in _ADDRESSING):
            stored.add(value)
        if value not in stored:
            weight[value], depth[value] = cost, levels
            if folds:
                folding.add(value)
            if checks:
                checking.add(value)
    return stored


def axis_groups(shape: Shape, whole: Shape) -> list[list[int]] | None:
    """For each axis of `whole`, the axes of `shape` that it is split into, if it is only split."""
    axes = [axis for axis, size in enumerate(shape) if size != 1][::-1]
    groups: list[list[int]] = []
    for size in whole:
        group, covered = [], 1
        while not surely_equal(covered, size):
            if not axes:
                return None
            group.append(axes.pop())
            covered *= shape[group[-1]]
        groups.append(group)
    return groups
