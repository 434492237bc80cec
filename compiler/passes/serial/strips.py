"""A recurrence along one axis is run for a strip of the other axis at a time.

    for j:                                    for strip:
      y[:, j] = a[:, j] + y[:, j - 1]   ->      for j:
                                                  y[strip, j] = a[strip, j] + y[strip, j - 1]

The strips are independent, so tasks can share them. If the rows of a strip are far apart in memory,
a narrow one also keeps each cache line until all of it has been used.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler.ir.machine import minimum
from compiler.ir.rewrite import substitute
from compiler.ir.serial import Assign, Check, For, Spend, Statement, Statements, depends_on, mapped
from compiler.ir.sizes import ceil_div, largest, surely_at_most
from compiler.ir.value import Value
from compiler.passes.serial.dependence import is_independent
from compiler.passes.serial.draft import Draft, Touch, scaled
from compiler.passes.serial.lanes import sweep_loops

# The elements of a strip, if they are far apart in memory and if they are side by side.
_NARROW, _WIDE = 16, 512


class SweepSource(NamedTuple):
    """The extents and the body that `sweep_loops` made a statement from."""

    extents: Mapping[Value, Value]
    body: Statements


def in_strips(
    draft: Draft, loop: For, sweeps: Mapping[Statement, SweepSource], touches: Sequence[Touch]
) -> tuple[Value, Value, For] | None:
    """A counter of strips, their number and the loop for one, if its sweeps can be cut alike."""
    others = [x for x in loop.body if x not in sweeps]
    if loop.state or not sweeps or not all(isinstance(x, Assign | Check | Spend) for x in others):
        return None
    firsts = [next(iter(x.extents.items())) for x in sweeps.values()]
    row, extent = firsts[0]
    if extent.op != "count" or any(x is not extent for _, x in firsts):
        return None
    renamed = {counter: row for counter, _ in firsts}
    touches = [x._replace(at=tuple(substitute(x.at, renamed))) for x in touches]
    if not is_independent(row, touches, len(draft.buffers), loop.counter):
        return None
    rows, width = draft.most[row] or 0, _width(draft, row, sweeps, touches)
    if surely_at_most(rows, width):
        return None
    strip = draft.counter(ceil_div(rows, width))
    start = scaled(strip, width)

    def cut(sweep: SweepSource) -> Statements:
        (counter, _), *rest = sweep.extents.items()
        draft.trips[counter] = min(draft.trips[counter], width)
        body = mapped(sweep.body, lambda x: substitute([x], {counter: start + counter}))
        return sweep_loops(draft, {counter: minimum(extent - start, width), **dict(rest)}, body)

    body = tuple(y for x in loop.body for y in (cut(sweeps[x]) if x in sweeps else (x,)))
    return strip, draft.argument(ceil_div(rows, width), strip), loop._replace(body=body)


def _width(
    draft: Draft, row: Value, sweeps: Mapping[Statement, SweepSource], touches: Sequence[Touch]
) -> int:
    if not draft.rules.vector_bytes:
        return 1
    apart = [x for x in touches if depends_on(x.at[:-1], {row}) and not _is_dense(x, sweeps)]
    inner = [[draft.trips[x] for x in sweep.extents][1:] for sweep in sweeps.values()]
    return largest(1, (_NARROW if apart else _WIDE) // max(map(math.prod, inner)))


def _is_dense(touch: Touch, sweeps: Mapping[Statement, SweepSource]) -> bool:
    return any(depends_on(touch.at[-1:], x.extents) for x in sweeps.values())
