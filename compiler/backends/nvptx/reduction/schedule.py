"""Reductions on the GPU: how they are split, and the size of the team that each result gets."""

from typing import NamedTuple

from compiler.backends.nvptx.reduction import rows
from compiler.backends.nvptx.reduction.team import Team, vectors_along
from compiler.backends.nvptx.threads import (
    BLOCK,
    MULTIPROCESSORS,
    WARP,
    PtxBody,
    extent_scalars,
    index_type,
    most_elements,
    size_scalars,
    vector_length,
)
from compiler.codegen.kernel import LaunchConfig
from compiler.ir.loops import Fusion
from compiler.ir.sizes import ceil_div, largest, smallest, surely_at_most

_BLOCKS_TO_FILL = 8 * MULTIPROCESSORS
# The fewest terms that are worth a block of their own.
_SHORTEST_ROW, _SHORTEST_COLUMN = 8192, 64
_SMALL_TEAM = 4


def splits_for(results: int, terms: int, along_rows: bool, work: int) -> int:
    """Into how many ranges the terms are cut, to fill the GPU while each block has enough to do."""
    if terms <= 4 * (_SHORTEST_ROW if along_rows else _SHORTEST_COLUMN):
        return 1
    if along_rows:
        if results >= MULTIPROCESSORS:
            return 1
        worthwhile = smallest(terms // _SHORTEST_ROW, _BLOCKS_TO_FILL // results)
        return largest(worthwhile, ceil_div(MULTIPROCESSORS, results))
    # A block takes this many columns of float32, and up to four times as many of narrower types.
    blocks = ceil_div(results, 4 * WARP)
    shortest = largest(_SHORTEST_COLUMN, _SHORTEST_ROW // results)
    if 2 * blocks > _BLOCKS_TO_FILL or terms <= 4 * shortest:
        return 1
    return smallest(terms // shortest, _BLOCKS_TO_FILL // blocks)


def _team_along_row(vectors: int) -> int:
    if surely_at_most(vectors, 4 * _SMALL_TEAM):
        return _SMALL_TEAM  # Several rows to a warp, so that short ones leave no thread idle.
    # A warp needs no barrier, so a whole block takes only a row that is known to be long.
    return BLOCK if surely_at_most(8 * WARP + 1, vectors) else WARP


def _team_down_column(teams: int, terms: int) -> int:
    if surely_at_most(terms, 4 * _SMALL_TEAM):
        return 1  # Sharing so few terms would cost more than adding them.
    # A warp's width of columns coalesces best. With few columns, more threads go down each.
    return BLOCK // _SMALL_TEAM if surely_at_most(teams, 2 * _SMALL_TEAM) else BLOCK // WARP


def _loads_in_flight(team: int, length: int, along_rows: bool) -> int:
    if team == _SMALL_TEAM:
        return 1
    if length == 1 and team > 1 and not along_rows:
        return 8  # Columns of an odd width are read an element at a time.
    return 4 if length < 8 else 2


def schedule(fusion: Fusion) -> LaunchConfig:
    if config := rows.schedule(fusion):
        return config
    nest, (length, is_ragged) = fusion.nest, vectors_along(fusion, vector_length(fusion.nest))
    results, terms = fusion.extent(reduced=False), fusion.extent(reduced=True)
    chunk = ceil_div(terms, fusion.splits * length) * length
    teams = results if nest.reduced[-1] else results // length
    if not nest.reduced[-1]:
        team = _team_down_column(teams, terms)
    elif fusion.splits > 1:
        team = BLOCK  # There are too few rows to give a block several.
    else:
        team = _team_along_row(chunk // length)
    in_flight = min(_loads_in_flight(team, length, nest.reduced[-1]), most_elements(nest) // length)
    dtype = index_type(fusion.size, fusion.reach)
    scalars = size_scalars(dtype, {"results": results, "terms": terms, "chunk": chunk})
    grid = (ceil_div(teams, BLOCK // team), fusion.splits, 1)
    return LaunchConfig(
        Reduce(length, team, in_flight, is_ragged),
        scalars | extent_scalars(fusion, dtype),
        grid,
        BLOCK,
    )


class Reduce(NamedTuple):
    length: int
    team: int
    # How many vectors a thread loads before it waits for the first.
    in_flight: int
    # Whether rows may start and end within a vector.
    is_ragged: bool

    def emit(self, body: PtxBody) -> None:
        Team(body, *self).emit()
