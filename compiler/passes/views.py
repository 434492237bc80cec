"""How a kernel's flat index reaches a tensor through broadcasts and reshapes.

Read the index as a number in mixed radix. A broadcast drops some of its digits and a reshape drops
none, so a view is the list of digit ranges that are kept: (4, 24) keeps `index % 24 // 4`.
The ends of all a kernel's ranges are where its loops begin, so loops come out already collapsed.
"""

import itertools
from collections.abc import Iterable

from compiler.ir.value import padded
from compiler.request import Shape

View = tuple[tuple[int, int], ...]


class MisfitError(Exception):
    """Reshapes split the index at places that no one loop nest has."""


def whole(size: int) -> View:
    return ((1, size),) if size > 1 else ()


def along(shape: Shape, kept: Iterable[bool]) -> View:
    """The view that keeps the flagged axes of `shape`."""
    ranges = []
    place = 1
    for size, keep in reversed(list(zip(shape, kept, strict=True))):
        if keep and size > 1:
            ranges.append((place, place * size))
        place *= size
    return _merged(ranges)


def of_broadcast(operand: Shape, result: Shape) -> View:
    return along(result, (size != 1 for size in padded(operand, len(result))))


def compose(outer: View, inner: View) -> View:
    """From the kernel to a tensor by `outer`, then on to its operand by `inner`."""
    ranges = []
    start = 1
    for low, high in outer:
        end = start * (high // low)
        for kept_low, kept_high in inner:
            first, last = max(start, kept_low), min(end, kept_high)
            if first < last:
                if first % start or last % first or end % last:
                    raise MisfitError
                ranges.append((low * first // start, low * last // start))
        start = end
    return _merged(ranges)


def _merged(ranges: list[tuple[int, int]]) -> View:
    merged: list[tuple[int, int]] = []
    for low, high in ranges:
        if merged and merged[-1][1] == low:
            low = merged.pop()[0]
        merged.append((low, high))
    return tuple(merged)


def loops_for(size: int, views: Iterable[View]) -> View:
    """The fewest loops in which every view is a set of whole loops, outermost first."""
    ends = sorted({1, size, *(end for view in views for span in view for end in span)})
    loops = list(itertools.pairwise(ends))
    if any(high % low for low, high in loops):
        raise MisfitError
    return tuple(reversed(loops)) or ((1, 1),)


def covered(view: View, loops: View) -> tuple[bool, ...]:
    """Which loops the view keeps. A single element counts as dense, to share that kernel."""
    return tuple(
        low == high or any(first <= low and high <= last for first, last in view)
        for low, high in loops
    )
