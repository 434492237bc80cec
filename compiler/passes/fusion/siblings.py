"""Products that share an operand, as a transformer's Q, K and V do, are put in one launch.

A later product moves up to join an earlier one, if nothing in between makes what it reads:

    q = x @ wq;  r = rotate(q);  k = x @ wk    becomes    (q, k) = (x @ wq, x @ wk);  r = rotate(q)
"""

from collections.abc import Callable, Sequence

from compiler.ir.loops import Fusion
from compiler.ir.rewrite import walk
from compiler.ir.value import Value
from compiler.passes.fusion.nest import Lowered

# Whether the nests can be one launch.
SharingRule = Callable[[Sequence[Fusion]], bool]

# A product that moves further would keep its result in memory for long.
_FURTHEST = 8


def with_siblings(
    steps: Sequence[Lowered | Value], can_share: SharingRule
) -> list[list[Lowered] | Value]:
    """The steps, with the nests of each launch in a list."""
    found: list[list[Lowered] | Value] = []
    for step in steps:
        if isinstance(step, Value):
            found.append(step)
        elif launch := _launch_to_join(step, found[-_FURTHEST:], can_share):
            launch.append(step)
        else:
            found.append([step])
    return found


def _launch_to_join(
    nest: Lowered, earlier: Sequence[list[Lowered] | Value], can_share: SharingRule
) -> list[Lowered] | None:
    if nest.fusion.nest.kind != "dot":
        return None
    # A buffer that has grown in place stands for the writes to it.
    reads = set(walk(nest.reads, children=lambda x: x.args if x.op == "appended" else ()))
    for launch in reversed(earlier):
        # A loop or a branch may overwrite what the nest reads.
        if isinstance(launch, Value) or any(not reads.isdisjoint(x.writes) for x in launch):
            return None
        if not reads.isdisjoint(launch[0].reads) and can_share([x.fusion for x in [*launch, nest]]):
            return launch
    return None
