"""A plan's steps with neighbouring launches joined into runs, each of which can be a CUDA graph."""

from typing import Any, NamedTuple

from compiler.steps import Buffer, If, Launch, Repeat, Steps, While, folded


class Run(NamedTuple):
    launches: tuple[Launch, ...]


class Repeated(NamedTuple):
    times: int
    segments: list["Segment"]


class Decided(NamedTuple):
    """`segments` if the flag is set, and again if it `loops`. Otherwise `others`."""

    flag: Buffer
    loops: bool
    segments: list["Segment"]
    others: list["Segment"]


Segment = Run | Repeated | Decided


def in_segments(steps: Steps, most: int) -> list[Segment]:
    """A repeat is written out as far as `most` launches, so that a short body makes a long run."""

    def repeat(step: Repeat, body: list[Segment]) -> list[Segment]:
        match _joined(body):
            case []:
                return []
            case [Run(launches)]:
                copies = max(1, most // len(launches))
                whole, rest = divmod(step.times, copies)
                repeated: list[Segment] = [Repeated(whole, [Run(launches * copies)])]
                return repeated * bool(whole) + [Run(launches * rest)]
            case segments:
                return [Repeated(step.times, segments)]

    def loop(step: While, body: list[Segment]) -> list[Segment]:
        return [Decided(step.flag, True, _joined(body), [])]

    def branch(step: If, then: list[Segment], otherwise: list[Segment]) -> list[Segment]:
        return [Decided(step.flag, False, _joined(then), _joined(otherwise))]

    return _joined(folded(steps, lambda launch: [Run((launch,))], repeat, loop, branch))


def _joined(segments: list[Segment]) -> list[Segment]:
    groups: list[Any] = []
    for segment in segments:
        if not isinstance(segment, Run):
            groups.append(segment)
        elif groups and isinstance(groups[-1], list):
            groups[-1] += segment.launches
        elif segment.launches:
            groups.append(list(segment.launches))
    return [Run(tuple(x)) if isinstance(x, list) else x for x in groups]


def run_count(segments: list[Segment]) -> int:
    inner = [x.segments + getattr(x, "others", []) for x in segments if not isinstance(x, Run)]
    return len(segments) - len(inner) + sum(map(run_count, inner))
