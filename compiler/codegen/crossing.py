"""Finding the loads that run across an elementwise nest, so that it can be done in tiles.

Such a load's neighbours in memory lie along an outer loop. Read along the innermost one, it would
use one element of each cache line.
"""

from typing import NamedTuple

from compiler.ir.loops import Access, Fusion
from compiler.ir.sizes import surely_at_most


class Crossing(NamedTuple):
    """An outer loop, and the loads that are contiguous along it."""

    loop: int
    accesses: tuple[Access, ...]


def find_crossing(fusion: Fusion, most: int, least_side: int = 8) -> Crossing | None:
    """The first loop that some loads are contiguous along, with at most `most` of those.

    A loop is passed over if its tiles would have a side below `least_side`, as those do not pay.
    """
    nest = fusion.nest
    if not nest.has_dense_stores:
        return None
    plain = [load.attr.of for load in nest.find("load") if not load.args]
    distant = [access for access in dict.fromkeys(plain) if access.step(-1) is None]
    for loop in range(nest.rank - 1):
        found = tuple(access for access in distant if access.step(loop) == 1)[:most]
        sides = (fusion.extents[loop], fusion.extents[-1])
        if found and not any(surely_at_most(side, least_side - 1) for side in sides):
            return Crossing(loop, found)
    return None
