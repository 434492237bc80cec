"""Finding CUDA, and the GPUs that have a target."""

import ctypes
import importlib
from typing import Any

from compiler.targets import gpu_targets
from service.devices.cuda.commands import Gpu
from service.errors import UnavailableError


def import_cuda() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")  # This goes first, as importing CuPy takes a second.
        return importlib.import_module("cupy").cuda
    except OSError as error:
        raise UnavailableError(f"there is no NVIDIA driver ({error})") from error
    except ImportError as error:
        raise UnavailableError(
            f"CuPy cannot be imported ({error}); install Kernelmill with its `gpu` extra"
        ) from error


def describe_gpu(cuda: Any, ordinal: int) -> Gpu:
    """The target is the newest whose cubins run here: of the same major version, and no later."""
    properties = cuda.runtime.getDeviceProperties(ordinal)
    name, major, minor = properties["name"].decode(), properties["major"], properties["minor"]
    for target in (f"sm_{major}{earlier}" for earlier in range(minor, -1, -1)):
        if target in gpu_targets():
            return Gpu(ordinal, name, target, properties["totalGlobalMem"])
    raise UnavailableError(
        f"GPU {ordinal} ({name}) is sm_{major}{minor}; the targets are {', '.join(gpu_targets())}"
    )


def usable_gpus(cuda: Any) -> list[Gpu]:
    """The GPUs that have a target. If there is none, UnavailableError says why."""
    gpus, refusal = [], UnavailableError("CUDA sees no GPU")
    try:
        for ordinal in range(cuda.runtime.getDeviceCount()):
            try:
                gpus.append(describe_gpu(cuda, ordinal))
            except UnavailableError as error:
                refusal = error
    except cuda.runtime.CUDARuntimeError as error:
        raise UnavailableError(f"CUDA cannot start: {error}") from error
    if not gpus:
        raise refusal
    return gpus
