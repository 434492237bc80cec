"""The peers of the GPU benchmark. Each copies a case's arrays to the GPU and returns its call.

All of them launch on CUDA's default stream, and allocate their output from a pool in each call.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.gpu.cases import ELEMENTWISE, MINILM_HEAD, Case
from benchmarks.gpu.peer_kernels import TRITON_BLOCK, python_function, triton_kernel
from benchmarks.harness import Call
from kernelmill.arrays import Array

# A peer gives None for a case that it is not meant for.
Peer = Callable[[Case, list[Array]], Call | None]

TORCH_DEVICE = "cuda"


def _cupy(case: Case, arrays: list[Array], *, fuses: bool) -> Call | None:
    if case.kind not in (ELEMENTWISE if fuses else (*ELEMENTWISE, "reduction", "rows", "matmul")):
        return None
    cupy = importlib.import_module("cupy")
    special = importlib.import_module("cupyx.scipy.special")

    def in_halves(ufunc: Any, x: Any) -> Any:
        """CuPy's special functions give float64 for float16. This is still one kernel."""
        if fuses:
            return ufunc(x.astype(np.float32)).astype(np.float16)
        return ufunc(x, dtype=np.float32, out=cupy.empty_like(x))

    names = {"erf": special.erf, "sigmoid": special.expit}
    if case.dtype == "float16":
        names = {name: functools.partial(in_halves, ufunc) for name, ufunc in names.items()}
    names["rsqrt"] = importlib.import_module("cupyx").rsqrt
    function = python_function(case.expr, vars(cupy) | names)
    return functools.partial(cupy.fuse(function) if fuses else function, *map(cupy.asarray, arrays))


def _tensors(case: Case, arrays: list[Array]) -> list[Any]:
    torch = importlib.import_module("torch")
    if TORCH_DEVICE == "cuda" and torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} is a CPU build: install one for CUDA")
    # They go as bytes, because PyTorch does not know NumPy's bfloat16.
    on_device = (torch.from_numpy(array.view(np.uint8)).to(TORCH_DEVICE) for array in arrays)
    return [tensor.view(getattr(torch, case.dtype)) for tensor in on_device]


def _torch(case: Case, arrays: list[Array], *, compiles: bool) -> Call | None:
    """Eager PyTorch stands for cuBLAS and cuDNN, which it calls."""
    if compiles and case.expr == "x @ y":
        return None
    torch = importlib.import_module("torch")
    torch.set_float32_matmul_precision(case.precision)
    torch.backends.cudnn.allow_tf32 = case.precision != "highest"
    torch.backends.cudnn.benchmark = True
    tensors = _tensors(case, arrays)
    if case.kind == "conv":
        tensors[1] = tensors[1].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    function = _library_function(case, torch)
    if function is None or (compiles and case.kind in ("reduction", "rows")):
        names = {"max": torch.amax, "relu": torch.relu}
        function = python_function(case.expr, vars(torch) | names)
    if compiles:
        torch.compiler.reset()  # It would otherwise stop compiling after a few shapes.
        function = torch.compile(function, dynamic=False, fullgraph=True)
    return functools.partial(function, *tensors)


def _library_function(case: Case, torch: Any) -> Callable[..., Any] | None:
    """What PyTorch's users would call, where that is not the expression itself."""
    nn = torch.nn.functional

    def convolve(x: Any, w: Any, b: Any) -> Any:
        convolved = nn.conv2d(x.permute(0, 3, 1, 2), w, b, padding=w.shape[-1] // 2)
        return convolved.relu().permute(0, 2, 3, 1)

    def minilm(h: Any, w: Any, b: Any, up: Any, c: Any, down: Any) -> Any:
        for layer in range(len(up)):
            own, shape = b[9 * layer : 9 * layer + 9], (1, len(h), -1, MINILM_HEAD)
            qkv = [torch.addmm(own[i], h, w[4 * layer + i]).view(shape) for i in range(3)]
            heads = nn.scaled_dot_product_attention(*[x.transpose(1, 2) for x in qkv])
            h = h + torch.addmm(own[3], heads.transpose(1, 2).reshape(h.shape), w[4 * layer + 3])
            h = nn.layer_norm(h, h.shape[1:], own[4], own[5], 1e-12)
            h = h + torch.addmm(own[6], nn.gelu(torch.addmm(c[layer], h, up[layer])), down[layer])
            h = nn.layer_norm(h, h.shape[1:], own[7], own[8], 1e-12)
        return h

    by_name: dict[str, Callable[..., Any]] = {
        "softmax": functools.partial(torch.softmax, dim=-1),
        "softmax, one row": functools.partial(torch.softmax, dim=-1),
        "layer norm": lambda x, g, b: torch.layer_norm(x, g.shape, g, b),
        "RMS norm": lambda x, g: nn.rms_norm(x, g.shape, g, 1e-5),
        "MatMul, to int32": torch._int_mm,
    }
    attend = functools.partial(nn.scaled_dot_product_attention, is_causal="causal" in case.expr)
    by_kind = {"conv": convolve, "attention": attend, "model": minilm}
    return by_name.get(case.name) or by_kind.get(case.kind)


def triton_indices(case: Case) -> list[str]:
    whole = rows, columns = case.shapes[0]
    indices = {whole: "i", (columns,): f"i % {columns}", (rows, 1): f"i // {columns}"}
    return [indices[shape] for shape in case.shapes]


def _triton(case: Case, arrays: list[Array]) -> Call | None:
    if case.kind not in ELEMENTWISE or case.dtype.startswith("complex"):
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
        if result.dtype != like.dtype:
            raise TypeError(f"its result is {result.dtype}, not {like.dtype}")
    return np.asarray(result).reshape(-1).view(like.dtype).reshape(like.shape)


PEERS: dict[str, Peer] = {
    "cupy": functools.partial(_cupy, fuses=False),
    "cupy.fuse": functools.partial(_cupy, fuses=True),
    "torch": functools.partial(_torch, compiles=False),
    "torch.compile": functools.partial(_torch, compiles=True),
    "triton": _triton,
}
