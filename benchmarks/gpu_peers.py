"""The peers of the GPU benchmark. Each copies a case's arrays to the GPU and returns its call.

All of them launch on CUDA's default stream, and allocate their output from a pool in each call.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.gpu_cases import Case
from benchmarks.harness import Call
from benchmarks.peer_kernels import TRITON_BLOCK, python_function, triton_kernel
from kernelmill.arrays import Array

# Gives None for a case that the peer is not meant for.
Peer = Callable[[Case, list[Array]], Call | None]

TORCH_DEVICE = "cuda"
_ELEMENTWISE = ("memory", "function", "fused")


def _cupy(case: Case, arrays: list[Array], *, fuses: bool) -> Call | None:
    if fuses and case.kind not in _ELEMENTWISE:
        return None
    cupy = importlib.import_module("cupy")
    special = importlib.import_module("cupyx.scipy.special")
    function = python_function(
        case.expr, vars(cupy) | {"erf": special.erf, "sigmoid": special.expit}
    )
    return functools.partial(cupy.fuse(function) if fuses else function, *map(cupy.asarray, arrays))


def _tensors(case: Case, arrays: list[Array]) -> list[Any]:
    torch = importlib.import_module("torch")
    if TORCH_DEVICE == "cuda" and torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} is a CPU build: install one for CUDA")
    # As bytes, because PyTorch does not know NumPy's bfloat16.
    on_device = (torch.from_numpy(array.view(np.uint8)).to(TORCH_DEVICE) for array in arrays)
    return [tensor.view(getattr(torch, case.dtype)) for tensor in on_device]


def _torch(case: Case, arrays: list[Array], *, compiles: bool) -> Call | None:
    if compiles and case.kind == "matmul":
        return None
    torch = importlib.import_module("torch")
    torch.set_float32_matmul_precision("highest")  # No TF32.
    function = python_function(case.expr, vars(torch) | {"max": torch.amax})
    if compiles:
        function = torch.compile(function, dynamic=False, fullgraph=True)
    elif case.name == "softmax":
        function = functools.partial(torch.softmax, dim=-1)
    elif case.name == "layer norm":
        function = lambda x, g, b: torch.layer_norm(x, g.shape, g, b)  # noqa: E731
    return functools.partial(function, *_tensors(case, arrays))


def triton_indices(case: Case) -> list[str]:
    whole = rows, columns = case.shapes[0]
    indices = {whole: "i", (columns,): f"i % {columns}", (rows, 1): f"i // {columns}"}
    return [indices[shape] for shape in case.shapes]


def _triton(case: Case, arrays: list[Array]) -> Call | None:
    if case.kind not in _ELEMENTWISE or case.dtype.startswith("complex"):
        return None
    tensors, count = _tensors(case, arrays), math.prod(case.shapes[0])
    kernel = triton_kernel(case.expr, case.dtype, triton_indices(case))
    launch = kernel[(-(-count // TRITON_BLOCK),)]

    def call() -> Any:
        result = tensors[0].new_empty(case.shapes[0])
        launch(*tensors, result, count)
        return result

    return call


def on_host(result: Any, like: Array) -> Array:
    """A peer's result, whose type and shape must be those of `like`."""
    if hasattr(result, "cpu"):
        result = result.cpu().reshape(-1).view(importlib.import_module("torch").uint8).numpy()
    elif hasattr(result, "get"):
        result = result.get()
    return np.asarray(result).reshape(-1).view(like.dtype).reshape(like.shape)


PEERS: dict[str, Peer] = {
    "cupy": functools.partial(_cupy, fuses=False),
    "cupy.fuse": functools.partial(_cupy, fuses=True),
    "torch": functools.partial(_torch, compiles=False),
    "torch.compile": functools.partial(_torch, compiles=True),
    "triton": _triton,
}
