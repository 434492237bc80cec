"""Arrays that another library holds on the GPU, as an engine's inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.plan import ALIGNMENT
from kernelmill.arrays import CUDA_MANAGED, cuda_device_of, detached
from service.devices.cuda.device import CudaDevice
from service.devices.dlpack import View, view_in
from service.executor.tensors import DeviceTensor


def borrow(array: Any, gpu: CudaDevice, evaluate: Callable[..., Any]) -> DeviceTensor | None:
    """The array as a tensor for one call, or None unless it is on this GPU.

    It shares the array's memory if that is dense and aligned, and is otherwise a copy on the GPU.
    """
    if (where := cuda_device_of(array)) is None:
        return None
    if where != gpu.dlpack_device and where[0] != CUDA_MANAGED:
        return None
    capsule = detached(array).__dlpack__(stream=gpu.intake_stream)

    def tensor_of(view: View) -> DeviceTensor:
        buffer = gpu.borrow(view, capsule)
        is_aligned = view.address % ALIGNMENT == 0
        return DeviceTensor(gpu, buffer if is_aligned else gpu.copy(buffer), gpu.generation)

    view = view_in(capsule)
    if view.strides is None:
        return tensor_of(view)
    span, first = _span_of(view, view.strides)
    # As the shape of an empty array, the sizes need no plan of their own.
    sizes = np.empty((0, *view.shape), np.bool_)
    inputs = {"x": tensor_of(span), "steps": np.array([first, *view.strides]), "sizes": sizes}
    gathered: DeviceTensor = evaluate(_gathering(len(view.shape)), inputs, "gpu", True)
    return gathered


def _span_of(view: View, strides: tuple[int, ...]) -> tuple[View, int]:
    """A vector that has all of a view's elements, and the position in it of the view's first."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, strides, strict=True)]
    first, itemsize = -sum(min(x, 0) for x in reaches), view.dtype.itemsize
    # An allocation is aligned, so the elements back to an aligned address belong to it too.
    first += (view.address - first * itemsize) % ALIGNMENT // itemsize
    length = first + sum(max(x, 0) for x in reaches) + 1
    return View(view.address - first * itemsize, view.dtype, (length,)), first


def _gathering(rank: int) -> str:
    """An expression that copies a strided view. `steps` has its offset, and then its strides."""
    terms = [
        f"arange(sizes.shape[{axis}])[:{', None' * (rank - axis)}] * steps[{axis}]"
        for axis in range(1, rank + 1)
    ]
    return f"x[steps[0] + {' + '.join(terms)}]"
