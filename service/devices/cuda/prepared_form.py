"""A form as a GPU's context has prepared it, once for all of its plans."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.plan import Placeholder
from compiler.steps import Buffer, Launch
from service.devices.cuda.driver import CudaDriver
from service.devices.cuda.replay import Replay
from service.devices.cuda.segments import Run, Segment


class PreparedForm:
    """`counts` has the number of its buffers of each kind, in the order of their addresses."""

    def __init__(
        self,
        segments: list[Segment],
        has_nest: bool,
        kernels: dict[str, Any],
        counts: Mapping[str, int],
        status: int | None,
        driver: CudaDriver,
    ) -> None:
        self._kernels, self._driver = kernels, driver
        # A call's values are the addresses of its buffers, and then its plan's numbers.
        *starts, self._first_number = itertools.accumulate(counts.values(), initial=0)
        self._starts = dict(zip(counts, starts, strict=True))
        self.outputs = slice(self._starts["output"], self._starts["scratch"])
        self.status = None if status is None else self.place(Buffer("scratch", status))
        self.segments, self.has_nest = segments, has_nest
        # For each long repeat's id, this has the launches to queue at a time and the remainder.
        # It holds only for the plan's numbers with which it was timed.
        self.queueing: dict[int, tuple[Replay, Replay]] = {}
        self.queueing_numbers: Sequence[int] = ()
        self._replays: dict[int, Replay] = {}

    def place(self, value: Buffer | Placeholder) -> int:
        """The position of a buffer's address, or of a number, among a call's values."""
        start = self._starts[value.kind] if isinstance(value, Buffer) else self._first_number
        return start + value.position

    def replay_of(self, run: Run) -> Replay:
        if id(run) not in self._replays:
            self._replays[id(run)] = self.new_replay(run.launches)
        return self._replays[id(run)]

    def new_replay(self, launches: Sequence[Launch]) -> Replay:
        return Replay(launches, self._kernels, self.place, self._driver)
