"""Cold compile: an HTTP request to a cubin, against Triton and NVRTC; host code against XLA.

Every process is warm and every kernel is new. Each round compiles for another GPU target, which
is how a running service comes to have nothing cached; the peers' caches are switched off.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import httpx
import jax
import numpy as np
import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget

from benchmarks.gpu import peer_kernels
from benchmarks.gpu.cases import GELU
from benchmarks.harness import Call, Row, against_fastest, geometric_mean, interleaved, report
from kernel_cache.cache import KernelCache
from service.engine import Engine
from tests.servers import Server

CASES = {
    "AddV2 float32": ("x + y", "float32"),
    "Mul float64": ("x * y", "float64"),
    "Maximum uint32": ("maximum(x, y)", "uint32"),
    "Div float32": ("x / y", "float32"),
    "Sqrt float32": ("sqrt(x)", "float32"),
    "Exp float16": ("exp(x)", "float16"),
    "Exp float32": ("exp(x)", "float32"),
    "Exp float64": ("exp(x)", "float64"),
    "Log float32": ("log(x)", "float32"),
    "Sin float32": ("sin(x)", "float32"),
    "Tanh float32": ("tanh(x)", "float32"),
    "Erf float32": ("erf(x)", "float32"),
    "exp(x) * y": ("exp(x) * y", "float32"),
    "a * x + b * y": ("a * x + b * y", "float32"),
    "tanh(x * w + b)": ("tanh(x * w + b)", "float32"),
    "ELU": ("where(x > 0, x, 0.1 * expm1(x))", "float32"),
    "SwiGLU float16": ("x * sigmoid(x) * y", "float16"),
    "GELU": (GELU, "float32"),
}
# Each round compiles for one of these. The first is for the untimed call.
CAPABILITIES = (87, 80, 86, 89, 90, 100, 120)
ELEMENTS = 2**20
_HOST_ELEMENTS = 4096
_HOST_ROUNDS = 5
_TRITON_TYPES = {"float16": "fp16", "float32": "fp32", "float64": "fp64", "uint32": "u32"}

Compile = Callable[[int], bytes]


def _kernelmill(client: httpx.Client, expr: str, dtype: str, capability: int) -> bytes:
    request = {"expr": expr, "dtype": dtype, "shape": [ELEMENTS], "target": f"sm_{capability}"}
    kernel = client.post("/v1/compile", json=request).raise_for_status().json()
    assert not kernel["cached"], f"{expr} was not compiled cold"
    return client.get(kernel["artifacts"]["cubin"]).raise_for_status().content


def _triton(expr: str, dtype: str) -> Compile:
    kernel = peer_kernels.triton_kernel(expr, dtype)
    signature = dict.fromkeys(kernel.arg_names, f"*{_TRITON_TYPES[dtype]}") | {"count": "i32"}
    # What Triton's launcher would find out about aligned tensors of this size.
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(signature))}

    def compile_for(capability: int) -> bytes:
        source = triton.compiler.ASTSource(kernel, signature, attrs=aligned)
        return bytes(triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"])

    return compile_for


def _nvrtc(source: str, options: list[str], capability: int) -> bytes:
    words = [*options, "--no-cache", "--std=c++17", f"-arch=sm_{capability}"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(words), [word.encode() for word in words])
    if failed:
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(log.decode())
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin


@functools.cache
def _cupy_options() -> list[str]:
    headers = peer_kernels.installed_file("cupy-cuda13x", "cupy/_core/include")
    folders = [
        *(headers / "cupy/_cccl" / name for name in ("cub", "thrust", "libcudacxx")),
        headers,
        peer_kernels.installed_file("nvidia-cuda-runtime", "nvidia/cu13/include"),
    ]
    return ["-ftz=true", "--device-as-default-execution-space", *(f"-I{f}" for f in folders)]


def _on_each_target(compile_for: Compile) -> Call:
    capabilities = iter(CAPABILITIES)

    def call() -> None:
        assert compile_for(next(capabilities)).startswith(b"\x7fELF")

    return call


def _milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {name: 1e3 * value for name, value in seconds.items()}


def _gpu_row(client: httpx.Client, name: str, expr: str, dtype: str) -> Row:
    cupy_source = peer_kernels.cupy_source(expr, dtype)
    compilers: dict[str, Compile] = {
        "kernelmill": functools.partial(_kernelmill, client, expr, dtype),
        "triton": _triton(expr, dtype),
        "nvrtc + cupy": functools.partial(_nvrtc, cupy_source, _cupy_options()),
    }
    if bare_source := peer_kernels.bare_source(expr, dtype):
        compilers["bare nvrtc"] = functools.partial(_nvrtc, bare_source, [])
    calls = {peer: _on_each_target(compile_for) for peer, compile_for in compilers.items()}
    seconds = interleaved(calls, rounds=len(CAPABILITIES) - 1, sample_seconds=0)
    _, speedup = against_fastest(seconds, peers=["triton", "nvrtc + cupy"])
    return {"case": name, **_milliseconds(seconds), "speedup": speedup}


def _host_row(name: str, expr: str, dtype: str) -> Row:
    """The first call, on a small array: compiling, loading and one run."""
    arrays = dict.fromkeys(peer_kernels.input_names(expr), np.ones(_HOST_ELEMENTS, dtype))
    resident = [jax.device_put(array) for array in arrays.values()]
    namespace = vars(jax.numpy) | {"erf": jax.lax.erf, "sigmoid": jax.nn.sigmoid}
    engines = [Engine(cache=KernelCache()) for _ in range(_HOST_ROUNDS + 1)]
    functions = [peer_kernels.python_function(expr, namespace) for _ in engines]
    calls: dict[str, Call] = {
        "kernelmill": lambda: engines.pop().evaluate(expr, arrays, device="cpu"),
        "xla": lambda: jax.jit(functions.pop())(*resident).block_until_ready(),
    }
    seconds = interleaved(calls, rounds=_HOST_ROUNDS, sample_seconds=0)
    return {"case": name, **_milliseconds(seconds), "speedup": against_fastest(seconds)[1]}


def _mean_speedup(rows: list[Any], peer: str) -> float:
    return geometric_mean(row[peer] / row["kernelmill"] for row in rows if peer in row)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        server = Server(folder)
        stack.callback(server.stop)
        os.environ.update(
            TRITON_ALWAYS_COMPILE="1",
            TRITON_CACHE_DIR=f"{folder}/triton",
            TRITON_DEFAULT_FP_FUSION="1",
        )
        gpu: list[Any] = [_gpu_row(server.http, name, *case) for name, case in CASES.items()]
    host = [_host_row(name, *case) for name, case in CASES.items()]
    summary = {
        "speedup over the faster of Triton and NVRTC with CuPy's headers": geometric_mean(
            row["speedup"] for row in gpu
        ),
        "speedup over Triton": _mean_speedup(gpu, "triton"),
        "speedup over NVRTC with CuPy's headers": _mean_speedup(gpu, "nvrtc + cupy"),
        "speedup over NVRTC on bare source": _mean_speedup(gpu, "bare nvrtc"),
        "host speedup over XLA": _mean_speedup(host, "xla"),
    }
    report("compile", {"Request to cubin, ms": gpu, "Host code, first call, ms": host}, summary)


if __name__ == "__main__":
    main()
