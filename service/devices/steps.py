"""A plan's steps, looked at without writing its loops out."""

from collections.abc import Iterator, Sequence

from compiler.plan import Launch, Repeat

Steps = Sequence[Launch | Repeat]


def each_launch(steps: Steps | None, times: int = 1) -> Iterator[tuple[Launch, int]]:
    """Each launch as it is written, with how many times it is made in all."""
    for step in steps or ():
        if isinstance(step, Launch):
            yield step, times
        else:
            yield from each_launch(step.steps, times * step.times)


def launch_count(steps: Steps | None) -> int:
    return sum(times for _, times in each_launch(steps))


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
