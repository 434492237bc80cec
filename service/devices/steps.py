"""A plan's steps, looked at without writing its loops out."""

import math
from collections.abc import Iterator, Sequence

from compiler.plan import Launch, Repeat

Steps = Sequence[Launch | Repeat]

# What a launch costs even if it has no task.
_LAUNCH_INSTRUCTIONS = 100


def each_launch(steps: Steps | None, times: int = 1) -> Iterator[tuple[Launch, int]]:
    """Each launch as it is written, with how many times it is made in all."""
    for step in steps or ():
        if isinstance(step, Launch):
            yield step, times
        else:
            yield from each_launch(step.steps, times * step.times)


def launch_count(steps: Steps | None) -> int:
    return sum(times for _, times in each_launch(steps))


def work_bound(steps: Steps | None) -> float:
    """The most instructions that these steps run on the host, or infinity if that is not known.

    This alone decides what may run on an event loop, or with no check of its deadline. Only a plain
    launch has a bound here, so any other kind of step is slow until it is given one. A launch's
    `task_cost` must cover every trip of the loops in its kernel: if only the data ends such a loop,
    the launch has no bound, and this function must say so.
    """
    return sum(
        _LAUNCH_INSTRUCTIONS + x.grid[0] * x.task_cost if type(x) is Launch else math.inf
        for x in steps or ()
    )


def in_segments(steps: Steps, most: int) -> list[tuple[int, tuple[Launch, ...]]]:
    """The same launches, as runs to be made some number of times each.

    A loop is written out as far as `most` launches, so that a short body still makes a long run.
    """
    segments: list[tuple[int, tuple[Launch, ...]]] = []
    run: list[Launch] = []
    for step in steps:
        if isinstance(step, Launch):
            run.append(step)
            continue
        body = in_segments(step.steps, most)
        if len(body) == 1 and body[0][0] == 1:
            launches = body[0][1]
            copies = max(1, most // len(launches))
            whole, rest = divmod(step.times, copies)
            if whole:
                segments += [(1, tuple(run)), (whole, launches * copies)]
                run = []
            run += launches * rest
        else:
            segments += [(1, tuple(run)), *body * step.times]
            run = []
    return [segment for segment in (*segments, (1, tuple(run))) if segment[1]]
