"""What a target asks of serial nests, and the costs by which it judges one."""

from collections.abc import Callable
from typing import NamedTuple


class Sweep(NamedTuple):
    """A statement of a nest that goes over a tensor."""

    # Its instructions, counted for each lane, with every length at its bound.
    work: int
    # Whether some length is computed at run time, so that it may do far less.
    is_cut: bool
    # Whether it multiplies matrices that are large enough to be worth tiles.
    is_product: bool


class NestCosts(NamedTuple):
    sweeps: list[Sweep]
    # Whether the outermost loop's trips are shared among tasks.
    is_shared: bool
    # The work of each inner loop whose trips could be shared if it were a nest of its own.
    shareable: list[int | None]


class SerialRules(NamedTuple):
    # Whether a loop or a branch is better as one nest than as launches.
    suits: Callable[[NestCosts], bool]
    # 0 if each task has only scalars.
    vector_bytes: int
    most_tasks: int
    # The least work that is worth sharing.
    least_shared: int
    # The most elements that one task should scatter.
    most_scattered: int
    # A short loop counts its work once in this many trips, which is a power of two.
    trips_between_polls: int = 4096
