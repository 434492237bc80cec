"""Between PyTorch's tensors and the arrays of a call, with no copy where the layout allows."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from kernelmill.arrays import Array
from kernelmill.wire import numpy_dtype, raw_bytes
from service.pytorch.programs import Input, Output

_BFLOAT16 = numpy_dtype("bfloat16")


def in_memory_order(value: Any, spec: Input) -> Any:
    """A tensor as a dense one with the input's axes, or a number as an array."""
    if spec.kind == "size":
        return np.empty((value, 0), np.bool_)
    if spec.kind == "number":
        return np.array(value, spec.dtype)
    ordered = value if spec.order is None else value.permute(spec.order)
    return ordered.resolve_conj().resolve_neg().contiguous()


def host_array(value: Any, spec: Input) -> Array:
    dense = in_memory_order(value, spec)
    if spec.kind != "tensor":
        return dense  # type: ignore[no-any-return]
    on_host = dense.cpu()
    return _at_address(on_host, spec, on_host)


def _at_address(dense: torch.Tensor, spec: Input, owner: object) -> Array:
    """`Tensor.numpy` lacks bfloat16, and would forbid resizing the user's tensor ever after."""
    dtype = numpy_dtype(spec.dtype)
    if not (address := dense.data_ptr()):  # It is empty, or is one of autograd's lazy zeros.
        return np.zeros(dense.shape, dtype)
    interface = {"version": 3, "data": (address, False), "shape": dense.shape, "typestr": dtype.str}
    array = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))
    return array.view(dtype) if dtype is _BFLOAT16 else array


class StaticArrays:
    """Arrays over the memory of a module's parameters and buffers, which are thus never stale.

    Dynamo guards such a tensor's type and strides, so an array serves for as long as the address is
    the same. It does not own that memory, and must be used only during the call that it is for.
    """

    def __init__(self, specs: Sequence[Input]) -> None:
        self._specs = specs
        self._last: tuple[list[int], list[Array]] = [], []

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Array]:
        addresses, (known, arrays) = list(map(torch.Tensor.data_ptr, tensors)), self._last
        if addresses == known:
            return arrays
        dense = list(map(in_memory_order, tensors, self._specs))
        if addresses != list(map(torch.Tensor.data_ptr, dense)):  # Some had to be copied.
            return list(map(_at_address, dense, self._specs, dense))
        arrays = [_at_address(x, spec, None) for x, spec in zip(dense, self._specs, strict=True)]
        self._last = addresses, arrays
        return arrays


def digest_of(array: Array) -> bytes:
    hasher = xxhash.xxh3_128(f"{array.dtype} {array.shape}".encode())
    hasher.update(raw_bytes(array))
    return hasher.digest()


def host_tensor(array: Array) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def laid_out(dense: torch.Tensor, spec: Output) -> torch.Tensor:
    """A part's output, with the strides that the rest of the graph expects."""
    tensor = dense if spec.axes is None else dense.permute(spec.axes)
    if spec.restride is None:
        return tensor
    shape, strides = spec.restride
    if all(size <= 1 or a == b for size, a, b in zip(shape, strides, tensor.stride(), strict=True)):
        return tensor.as_strided(shape, strides)
    if not tensor.numel() or 0 not in strides:
        return tensor.new_empty_strided(shape, strides).copy_(tensor)
    return tensor
