"""Timing each of a job's launches between two CUDA events."""

from typing import Any

import numpy as np

from kernelmill.arrays import Array
from service.devices.cuda.replay import Replay


class Timer:
    """Sums the times of a plan's entry points. `cuda` is the module `cupy.cuda`."""

    def __init__(self, cuda: Any, entries: tuple[str, ...]) -> None:
        self._cuda, self._rows = cuda, {entry: row for row, entry in enumerate(entries)}
        # Each entry point has a row, with its number of launches and their milliseconds.
        self.sums = np.zeros((len(entries), 2))
        self._queued: list[tuple[str, Any, Any]] = []
        self._spare: list[tuple[Any, Any]] = []

    def replay(self, replay: Replay, values: Array, stream: Any) -> None:
        for entry, launch in replay.one_by_one(values, stream.ptr):
            pair = self._spare.pop() if self._spare else (self._cuda.Event(), self._cuda.Event())
            pair[0].record(stream)
            launch()
            pair[1].record(stream)
            self._queued.append((entry, *pair))

    def collect(self) -> None:
        """Add the queued launches' times to the sums. The stream must be idle."""
        for entry, start, end in self._queued:
            self.sums[self._rows[entry]] += 1, self._cuda.get_elapsed_time(start, end)
            self._spare.append((start, end))
        self._queued.clear()
