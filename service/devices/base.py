"""What the engine asks of a device."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy.typing as npt

from compiler.plan import Plan

Array = npt.NDArray[Any]

LOADED_MODULES = 512


class DeadlineError(Exception):
    """The work ran out of time or was cancelled, and has stopped."""


class Deadline:
    """When work must stop. Another thread may bring it forward with `cancel`."""

    __slots__ = ("_end",)

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def cancel(self) -> None:
        self._end = min(self._end, time.monotonic())

    def check(self) -> None:
        if time.monotonic() >= self._end:
            raise DeadlineError("the execution ran past its time limit and was stopped")


class Device(Protocol):
    @property
    def target(self) -> str:
        """What to compile for: "host", or an architecture such as "sm_90"."""

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        fetch_binary: Callable[[Plan], bytes],
        deadline: Deadline,
    ) -> list[Array]:
        """Launch the plan on dense, native-order inputs of its types, and return the outputs.

        The device keeps a bounded set of loaded modules by `plan.id`, and calls `fetch_binary`
        only for one that it lacks.
        """
