"""Loading and launching kernels through CuPy. `cuda` is always the module `cupy.cuda`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.steps import Buffer, Launch, Steps, each_launch
from service.numbers import NUMPY_DTYPES

# This is a value of the driver's CUfunction_attribute.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def load_entries(cuda: Any, entries: Sequence[str], binary: bytes) -> dict[str, Any]:
    """A cubin's entry points, on the current GPU. It is unloaded when the last of them dies."""
    module = cuda.Module()
    module.load(binary)
    return {entry: module.get_function(entry) for entry in entries}


def allow_shared_memory(cuda: Any, entries: Mapping[str, Any], steps: Steps) -> None:
    """The driver refuses a launch with over 48 KiB of it, unless the kernel has been allowed so."""
    for entry, nbytes in {(x.entry, x.shared_bytes) for x in each_launch(steps) if x.shared_bytes}:
        cuda.driver.funcSetAttribute(entries[entry].ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)


def bind_launches(
    launches: Sequence[Launch], entries: dict[str, Any], addresses: Mapping[str, Sequence[int]]
) -> list[Callable[[Any], None]]:
    """Each launch as a function of a stream, given the buffers' addresses by kind."""
    calls: list[Callable[[Any], None]] = []
    for launch in launches:
        # CuPy checks no types and widens Python's numbers, so each argument states its own.
        arguments = tuple(
            np.uint64(addresses[argument.kind][argument.position])
            if isinstance(argument, Buffer)
            else NUMPY_DTYPES[argument.dtype].type(argument.value)
            for argument in launch.args
        )
        parts = (launch.grid, launch.block, arguments, launch.shared_bytes)
        calls.append(functools.partial(entries[launch.entry], *parts))
    return calls
