"""One expression as each peer's users would write it: in Python, in Triton and in CUDA C++."""

import ast
import functools
import importlib
import importlib.metadata
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

TRITON_BLOCK = 1024

_TRITON = """
import triton
from triton.language import *
from triton.language.extra.libdevice import expm1, log1p, pow, tanh

@triton.jit
def kernel({pointers}, result, count):
    i = program_id(0) * {block} + arange(0, {block})
    inside = i < count
    {body}
    store(result + i, {value}, inside)
"""

# The form of the source that CuPy generates for an ufunc or an ElementwiseKernel.
_CUPY = """
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>
{header}
extern "C" __global__ void kernel({parameters}, CArray<{type}, 1, 1, 1> result,
                                  CIndexer<1, 1> indexer) {{
  #pragma unroll 1
  CUPY_FOR(i, indexer.size()) {{
    indexer.set(i);
    {loads}
    result[indexer.get()] = {value};
  }}
}}
"""

_BARE = """
extern "C" __global__ void kernel({parameters}, {type}* result, unsigned count) {{
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) {{
    {loads}
    result[i] = {value};
  }}
}}
"""

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "uint32": "unsigned"}
_C_NAMES = """
#define where(condition, x, y) ((condition) ? (x) : (y))
#define maximum max
#define sigmoid(x) (1 / (1 + exp(-(x))))
"""


def input_names(expr: str) -> list[str]:
    """An expression's inputs in order of first use, as Kernelmill takes them."""
    nodes = list(ast.walk(ast.parse(expr)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    names.sort(key=lambda name: (name.lineno, name.col_offset))
    return list(dict.fromkeys(name.id for name in names if name.id not in assigned))


def python_function(expr: str, namespace: Mapping[str, Any]) -> Callable[..., Any]:
    """The expression as a function. It is new each time, so no compiler has seen it."""
    *steps, value = expr.splitlines()
    body = "".join(f"\n    {line}" for line in (*steps, f"return {value}"))
    scope = dict(namespace)
    exec(f"def formula({', '.join(input_names(expr))}):{body}", scope)
    function: Callable[..., Any] = scope["formula"]
    return function


@functools.cache
def _module_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    sys.path.append(folder.name)
    return folder


def triton_kernel(expr: str, dtype: str, indices: Sequence[str] = ()) -> Any:
    """`indices` gives each input's index in terms of the output's, `i`, which is the default."""
    names = input_names(expr)
    *steps, value = expr.splitlines()
    widen = ".to(float32)" if dtype.endswith("float16") else ""
    loads = [
        f"{name} = load({name}_data + {index}, inside){widen}"
        for name, index in zip(names, indices or "i" * len(names), strict=True)
    ]
    source = _TRITON.format(
        pointers=", ".join(f"{name}_data" for name in names),
        block=TRITON_BLOCK,
        body="\n    ".join(loads + steps),
        value=value,
    )
    # Triton reads a kernel's source from its file.
    path = Path(_module_folder().name, f"triton_kernel_{abs(hash(source))}.py")
    path.write_text(source)
    importlib.invalidate_caches()
    return importlib.import_module(path.stem).kernel


def _c_expression(expr: str, dtype: str) -> str:
    return expr if dtype == "float64" else re.sub(r"\d+\.\d+(e-?\d+)?", r"\g<0>f", expr)


def cupy_source(expr: str, dtype: str) -> str:
    stored, computed = _C_TYPES.get(dtype, dtype), _C_TYPES.get(dtype, "float")
    names = input_names(expr)
    return _CUPY.format(
        header="#include <cupy/float16.cuh>" * (dtype == "float16") + _C_NAMES,
        type=stored,
        parameters=", ".join(f"const CArray<{stored}, 1, 1, 1> {name}_data" for name in names),
        loads=" ".join(f"const {computed} {name} = {name}_data[indexer.get()];" for name in names),
        value=_c_expression(expr, dtype),
    )


def bare_source(expr: str, dtype: str) -> str | None:
    """CUDA C++ with no header at all, or None for a half, whose type needs one."""
    if dtype not in _C_TYPES:
        return None
    c_type, names = _C_TYPES[dtype], input_names(expr)
    return _C_NAMES + _BARE.format(
        type=c_type,
        parameters=", ".join(f"const {c_type}* {name}_data" for name in names),
        loads=" ".join(f"const {c_type} {name} = {name}_data[i];" for name in names),
        value=_c_expression(expr, dtype),
    )


def installed_file(package: str, path: str) -> Path:
    """A file of an installed package, found without importing it."""
    return Path(str(importlib.metadata.distribution(package).locate_file(path)))
