"""A plan's set-ups: what is made of a model's weights once, and then kept in their place."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.plan import Plan, Setup
from service.devices.base import Device, DeviceBuffer, Executable
from service.devices.buffers import NUMPY_DTYPES, aligned
from service.engine.tensors import Derived, Weight
from service.system.deadline import Deadline


def with_setups(
    plan: Plan,
    values: list[Any],
    device: Device,
    load: Callable[[Plan], Executable],
    deadline: Deadline,
) -> list[Any]:
    """The values of `plan.operands`, from those of its inputs.

    What is made of weights alone is left for the device's cache to find or make.
    """

    def make(setup: Setup) -> DeviceBuffer:
        sources = [values[position] for position in setup.sources]
        arrays = [x.value() if type(x) is Weight else x for x in sources]
        result: DeviceBuffer = load(plan.of_setup(setup)).run(arrays, (0,), deadline)[0]
        return aligned(result) if isinstance(result, np.ndarray) else result

    operands = list(values)
    for position in plan.replaced:
        operands[position] = np.empty(0, values[position].dtype)
    for setup in plan.setups:
        digests = [values[at].digest for at in setup.sources if type(values[at]) is Weight]
        if len(digests) < len(setup.sources):
            operands.append(make(setup))
        else:
            dtype, shape = NUMPY_DTYPES[setup.result.dtype], setup.result.shape or ()
            key = (setup.key, *digests)
            operands.append(Derived(key, dtype, shape, functools.partial(make, setup)))
    return operands
