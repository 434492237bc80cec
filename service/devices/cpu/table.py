"""A plan as the table that the native driver replays. `driver/replay.py` has its format."""

import array
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compiler.backends.cpu.team import THREAD_WORK
from compiler.plan import Placeholder
from compiler.steps import Buffer, If, Launch, Repeat, Steps, While, each_launch, folded

# A thread runs about this many instructions, some tens of ms, between the driver's polls.
_SLICE_WORK = 1 << 27
_JUMP_WORDS = 6


class Table(NamedTuple):
    words: bytes
    # Whether any launch asks for more than one thread.
    is_parallel: bool


class _Value(NamedTuple):
    """A position in one of the parts of a table's values."""

    part: int
    position: int


# The values are the buffers' sizes, the constants, the slice's length and the threads for each
# amount of work, and the plan's numbers.
_SIZES, _CONSTANTS, _SHARES, _NUMBERS = range(4)


class TableLayout:
    """The launches that all the tables of a form point to. It must outlive their runs.

    A decoder has other sizes at each step. A table of those takes microseconds to write, where the
    launches would take milliseconds.
    """

    def __init__(
        self,
        steps: Steps,
        counts: Mapping[str, int],
        status_buffer: int | None,
        kernels: Mapping[str, int],
        most_threads: int,
    ) -> None:
        """`counts` has the number of buffers of each kind, in the order of their arrays."""
        self._kernels, self._most_threads = kernels, most_threads
        self._starts = dict(
            zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False)
        )
        self._repeats = itertools.count()
        # This numbers each distinct amount of work: a count of tasks, and the cost of one.
        self._works: dict[tuple[Any, Any], int] = {}
        self._constants: dict[int, int] = {}
        words = folded(steps, self._launch, self._repeat, self._loop, self._branch)
        widest = max((2 * len(x.args) for x in each_launch(steps)), default=0)
        status = -1 if status_buffer is None else self._starts["scratch"] + status_buffer
        count = sum(counts.values())
        starts = [*itertools.accumulate([0, count, len(self._constants), 2 * len(self._works)])]
        placed = [starts[x.part] + x.position if type(x) is _Value else x for x in words]
        self._launches = array.array("q", placed)
        address = self._launches.buffer_info()[0]
        self._header = count, widest, len(words), next(self._repeats), status, address

    def filled(self, sizes: Sequence[int], numbers: Sequence[int] = ()) -> Table:
        """The table for these sizes of the buffers in bytes, and these values of placeholders."""
        shares = list[int]()
        for work in self._works:
            tasks, cost = (numbers[x[0]] if type(x) is Placeholder else x for x in work)
            threads = max(1, min(self._most_threads, tasks, tasks * cost // THREAD_WORK))
            shares += threads * max(1, _SLICE_WORK // max(1, cost)), threads
        # A cost may be past 64 bits, but no launch reads it.
        fitting = [x if x < 2**63 else 0 for x in numbers]
        words = array.array("q", [*self._header, *sizes, *self._constants, *shares, *fitting])
        return Table(words.tobytes(), any(threads > 1 for threads in shares[1::2]))

    def _value(self, number: Any) -> _Value:
        if type(number) is Placeholder:
            return _Value(_NUMBERS, number.position)
        return _Value(_CONSTANTS, self._constants.setdefault(number, len(self._constants)))

    def _place(self, buffer: Buffer) -> int:
        return self._starts[buffer.kind] + buffer.position

    def _launch(self, step: Launch) -> list[Any]:
        buffers = [self._place(x) for x in step.args if isinstance(x, Buffer)]
        scalars = [self._value(x.value) for x in step.args if not isinstance(x, Buffer)]
        arguments = [*buffers, *scalars, *(_Value(_SIZES, position) for position in buffers)]
        tasks = step.grid[0]
        work = self._works.setdefault((tasks, step.task_cost), len(self._works))
        shares = _Value(_SHARES, 2 * work), _Value(_SHARES, 2 * work + 1)
        head = [
            self._kernels[step.entry],
            self._value(tasks),
            *shares,
            len(buffers),
            len(arguments),
        ]
        return [*head, *arguments]

    def _repeat(self, step: Repeat, body: list[Any]) -> list[Any]:
        back = _jump(-len(body) - _JUMP_WORDS, next(self._repeats), step.times)
        return [*body, *back] if step.times else []

    def _loop(self, step: While, body: list[Any]) -> list[Any]:
        past = len(body) + _JUMP_WORDS
        return [*_jump(past, unless=self._place(step.flag)), *body, *_jump(-past - _JUMP_WORDS)]

    def _branch(self, step: If, then: list[Any], otherwise: list[Any]) -> list[Any]:
        test = _jump(len(then) + _JUMP_WORDS, unless=self._place(step.flag))
        return [*test, *then, *_jump(len(otherwise)), *otherwise]


def _jump(distance: int, repeat: int = -1, times: int = 0, unless: int = -1) -> list[int]:
    return [0, distance, repeat, times, unless, 0]
