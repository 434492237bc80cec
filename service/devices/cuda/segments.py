"""A plan's steps with neighbouring launches joined into runs, each of which can be a CUDA graph."""

import itertools
from typing import NamedTuple

from compiler.steps import Buffer, If, Launch, Repeat, Steps, While, folded


class Run(NamedTuple):
    launches: tuple[Launch, ...]


class Repeated(NamedTuple):
    times: int
    segments: list["Segment"]


class Conditional(NamedTuple):
    """A branch between `segments` and `others`, or if it `loops`, a while loop of `segments`."""

    flag: Buffer
    loops: bool
    segments: list["Segment"]
    others: list["Segment"]


Segment = Run | Repeated | Conditional


def in_segments(steps: Steps, most: int) -> list[Segment]:
    """The steps as segments. A repeat of no more than `most` launches is unrolled."""

    def repeat(step: Repeat, body: list[Segment]) -> list[Segment]:
        match _joined(body, most):
            case []:
                return []
            case [Run(launches)] if len(launches) * step.times <= most:
                return [Run(launches * step.times)]
            case segments:
                return [Repeated(step.times, segments)] if step.times else []

    def loop(step: While, body: list[Segment]) -> list[Segment]:
        return [Conditional(step.flag, True, _joined(body, most), [])]

    def branch(step: If, then: list[Segment], otherwise: list[Segment]) -> list[Segment]:
        return [Conditional(step.flag, False, _joined(then, most), _joined(otherwise, most))]

    return _joined(folded(steps, lambda launch: [Run((launch,))], repeat, loop, branch), most)


def _joined(segments: list[Segment], most: int) -> list[Segment]:
    """Join neighbouring runs.

    A run with a serial nest stays within `most` launches, since a full queue behind an endless nest
    would block the host.
    """
    joined: list[Segment] = []
    for _, group in itertools.groupby(segments, lambda x: isinstance(x, Run)):
        neighbours = list(group)
        joined += [x for x in neighbours if not isinstance(x, Run)]
        launches = tuple(x for run in neighbours if isinstance(run, Run) for x in run.launches)
        length = most if any(x.is_nest for x in launches) else max(1, len(launches))
        joined += [Run(launches[at : at + length]) for at in range(0, len(launches), length)]
    return joined
