"""A plan's steps: launches, and the repeats, loops and branches that hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from compiler.dtypes import DType

# What a launch costs even if it has no task.
_LAUNCH_INSTRUCTIONS = 100
# A serial nest can be stopped within a task, so its `task_cost` is capped at this. The cap also
# stands for work that has no known bound.
MOST_NEST_COST = 1 << 21


class Buffer(NamedTuple):
    """A launch argument that is the address of an input, an output or a scratch buffer."""

    kind: Literal["input", "output", "scratch"]
    position: int


class Scalar(NamedTuple):
    """A launch argument that is an integer, passed by value."""

    dtype: DType
    value: int


class Launch(NamedTuple):
    """One call of an entry point.

    On the host, `grid[0]` counts independent tasks, each of about `task_cost` instructions.
    """

    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    args: tuple[Buffer | Scalar, ...]
    shared_bytes: int = 0
    task_cost: int = 0
    # Whether it is a serial nest, which may run until the status word stops it.
    is_nest: bool = False


class Repeat(NamedTuple):
    """Steps that are made several times over, with the same arguments."""

    times: int
    steps: Steps


class While(NamedTuple):
    """Steps that are made for as long as the first byte of `flag` is not 0."""

    flag: Buffer
    steps: Steps


class If(NamedTuple):
    """`steps` if the first byte of `flag` is not 0, and else `otherwise`."""

    flag: Buffer
    steps: Steps
    otherwise: Steps


Step: TypeAlias = Launch | Repeat | While | If
Steps: TypeAlias = tuple[Step, ...]


def each_step(steps: Steps | None, times: int | None = 1) -> Iterator[tuple[Step, int | None]]:
    """Each step as it is written, with how often it is made, or None if data decides that."""
    for step in steps or ():
        yield step, times
        if isinstance(step, Repeat):
            yield from each_step(step.steps, None if times is None else times * step.times)
        elif not isinstance(step, Launch):
            yield from each_step(step.steps + getattr(step, "otherwise", ()), None)


def each_launch(steps: Steps | None) -> list[Launch]:
    return [step for step, _ in each_step(steps) if isinstance(step, Launch)]


def launch_count(steps: Steps | None) -> int | None:
    """How many launches are made, or None if data decides that."""
    counts = [times for step, times in each_step(steps) if isinstance(step, Launch)]
    return None if any(x is None for x in counts) else sum(x or 0 for x in counts)


def work_bound(steps: Steps | None) -> float:
    """The most instructions that these steps run on the host, or infinity if that is not known.

    This alone decides what may run on an event loop, or with no check of its deadline.
    """

    def work(launch: Launch, times: int | None) -> float:
        if times is None or (launch.is_nest and launch.task_cost >= MOST_NEST_COST):
            return math.inf
        return times * (_LAUNCH_INSTRUCTIONS + launch.grid[0] * launch.task_cost)

    return sum(work(x, times) for x, times in each_step(steps) if isinstance(x, Launch))


def written_out(steps: Steps, form: Callable[[Launch], Any] = lambda launch: launch) -> list[Any]:
    """The launches in order, with repeats unrolled, for steps whose `launch_count` is known.

    `form` converts a launch, and is called once for each however often it is repeated.
    """

    def nothing(*_: object) -> list[Any]:
        return []

    return folded(steps, lambda x: [form(x)], lambda x, body: body * x.times, nothing, nothing)


def renamed(steps: Steps, rename: Callable[[Buffer], Buffer]) -> Steps:
    """The same steps on other buffers."""

    def changed(item: Any) -> Any:
        if isinstance(item, Buffer):
            return rename(item)
        if isinstance(item, Step):
            return type(item)(*map(changed, item))
        return tuple(map(changed, item)) if type(item) is tuple else item

    return tuple(map(changed, steps))


def folded(
    steps: Sequence[Step],
    launch: Callable[[Launch], list[Any]],
    repeat: Callable[[Repeat, list[Any]], list[Any]],
    loop: Callable[[While, list[Any]], list[Any]],
    branch: Callable[[If, list[Any], list[Any]], list[Any]],
) -> list[Any]:
    """The steps converted to another form, such as lines of C.

    There is a rule for each kind of step, which is given its bodies already converted.
    """

    def of(inner: Sequence[Step]) -> list[Any]:
        return folded(inner, launch, repeat, loop, branch)

    items: list[Any] = []
    for step in steps:
        if isinstance(step, Launch):
            items += launch(step)
        elif isinstance(step, Repeat):
            items += repeat(step, of(step.steps))
        elif isinstance(step, While):
            items += loop(step, of(step.steps))
        else:
            items += branch(step, of(step.steps), of(step.otherwise))
    return items


def print_steps(steps: Steps) -> str:
    """The steps as text, with each launch's buffers and the flag of each loop and branch."""

    def name(buffer: Buffer) -> str:
        return f"{buffer.kind}{buffer.position}"

    def block(head: str, body: list[str]) -> list[str]:
        return [f"{head}:", *(f"  {line}" for line in body or ["pass"])]

    def launch(step: Launch) -> list[str]:
        return [f"@{step.entry}({', '.join(name(x) for x in step.args if isinstance(x, Buffer))})"]

    def repeat(step: Repeat, body: list[str]) -> list[str]:
        return block(f"repeat {step.times} times", body)

    def loop(step: While, body: list[str]) -> list[str]:
        return block(f"while {name(step.flag)}", body)

    def branch(step: If, then: list[str], otherwise: list[str]) -> list[str]:
        return block(f"if {name(step.flag)}", then) + block("else", otherwise) * bool(otherwise)

    return "\n".join([*block("steps", folded(steps, launch, repeat, loop, branch)), ""])
