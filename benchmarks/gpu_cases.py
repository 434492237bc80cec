"""What the GPU benchmark times."""

import itertools
import math
from typing import Literal, NamedTuple, get_args

import numpy as np

from compiler.dtypes import DTYPES, FLOAT32, parse_dtype
from compiler.request import Shape
from kernelmill.arrays import Array
from service.devices.buffers import NUMPY_DTYPES

Kind = Literal["memory", "function", "fused", "reduction", "matmul"]

GELU = "0.5 * x * (1.0 + tanh(0.7978845608 * (x + 0.044715 * x * x * x)))"
_SOFTMAX = "t = exp(x - max(x, axis=-1, keepdims=True))\nt / sum(t, axis=-1, keepdims=True)"
_LAYER_NORM = """d = x - mean(x, axis=-1, keepdims=True)
d / sqrt(mean(d * d, axis=-1, keepdims=True) + 0.00001) * g + b"""
_FUSED = {"GELU": (GELU, 1), "SwiGLU": ("x * sigmoid(x) * y", 2), "axpby": ("a * x + b * y", 4)}


class Case(NamedTuple):
    name: str
    kind: Kind
    expr: str
    dtype: str
    shapes: list[Shape]

    @property
    def tolerance(self) -> float | None:
        """Of the largest value, between two sums that are each within 64 epsilons. None: no bit."""
        return 128 * FLOAT32.epsilon if self.kind in ("reduction", "matmul") else None

    @property
    def peer_tolerance(self) -> float:
        """Peers round every step, and add long sums plainly."""
        dtype = parse_dtype(self.dtype).part
        return max(1e-4, 8 * dtype.epsilon) if dtype.kind == "float" else 0

    def arrays(self) -> list[Array]:
        values = np.random.default_rng(0).uniform(0.25, 4, 100_003)
        typed = values.astype(NUMPY_DTYPES[parse_dtype(self.dtype)])
        return [np.resize(typed, shape) for shape in self.shapes]


def cases(operand_bytes: int) -> list[Case]:
    """Each case's largest operand has about that many bytes."""

    def matrix(dtype: str) -> tuple[int, int]:
        count = operand_bytes // parse_dtype(dtype).itemsize
        columns = min(4096, 1 << count.bit_length() // 2)
        return count // columns, columns

    found = [Case("LogicalAnd", "memory", "x & y", "bool", [matrix("bool")] * 2)]
    found += [Case("AddV2", "memory", "x + y", t.name, [matrix(t.name)] * 2) for t in DTYPES[1:]]
    for dtype in ("float16", "float32"):
        whole = rows, columns = matrix(dtype)
        found += [
            Case("AddV2, row", "memory", "x + y", dtype, [whole, (columns,)]),
            Case("AddV2, column", "memory", "x + y", dtype, [whole, (rows, 1)]),
            Case("AddV2, rows of 3", "memory", "x + y", dtype, [(rows * columns // 3, 3), (3,)]),
            *(
                Case(name, "function", f"{name.lower()}(x)", dtype, [whole])
                for name in ("Exp", "Log", "Sin", "Tanh", "Erf")
            ),
            *(Case(name, "fused", expr, dtype, [whole] * n) for name, (expr, n) in _FUSED.items()),
        ]
    whole = matrix("float32")
    side = math.isqrt(operand_bytes // 16)
    found += [
        Case("Exp", "function", "exp(x)", "float64", [matrix("float64")]),
        Case("Sum, all", "reduction", "sum(x)", "float32", [whole]),
        Case("Sum, rows", "reduction", "sum(x, axis=-1)", "float32", [whole]),
        Case("Sum, columns", "reduction", "sum(x, axis=0)", "float32", [whole]),
        Case("softmax", "reduction", _SOFTMAX, "float32", [whole]),
        Case("layer norm", "reduction", _LAYER_NORM, "float32", [whole, whole[1:], whole[1:]]),
        Case("MatMul", "matmul", "x @ y", "float32", [(side, side)] * 2),
    ]
    # The kinds take turns, so that a run which is cut short still has some of each.
    by_kind = ([case for case in found if case.kind == kind] for kind in get_args(Kind))
    return [case for turn in itertools.zip_longest(*by_kind) for case in turn if case]
