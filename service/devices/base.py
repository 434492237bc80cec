"""What the engine asks of a device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy.typing as npt

from compiler.plan import Plan
from service.system.deadline import Deadline

Array = npt.NDArray[Any]

LOADED_MODULES = 512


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
