"""What the GPU benchmark times."""

import itertools
import math
from typing import Literal, NamedTuple, get_args

import numpy as np

from compiler.dtypes import DTYPES, FLOAT32, parse_dtype
from compiler.request import Precision, Shape
from kernelmill.arrays import Array
from service.numbers import NUMPY_DTYPES

Kind = Literal[
    "memory",
    "function",
    "fused",
    "reduction",
    "rows",
    "matmul",
    "tensor",
    "shapes",
    "conv",
    "attention",
    "model",
]
ELEMENTWISE = ("memory", "function", "fused")

GELU = "0.5 * x * (1.0 + tanh(0.7978845608 * (x + 0.044715 * x * x * x)))"
_SOFTMAX = "t = exp(x - max(x, axis=-1, keepdims=True))\nt / sum(t, axis=-1, keepdims=True)"
_LAYER_NORM = """d = x - mean(x, axis=-1, keepdims=True)
d / sqrt(mean(d * d, axis=-1, keepdims=True) + 0.00001) * g + b"""
# Each expression comes with the number of its weights, which are as long as a row.
ROW_KERNELS = {
    "softmax": (_SOFTMAX, 0),
    "layer norm": (_LAYER_NORM, 2),
    "RMS norm": ("x * rsqrt(mean(x * x, axis=-1, keepdims=True) + 0.00001) * g", 1),
}
_FUSED = {"GELU": (GELU, 1), "SwiGLU": ("x * sigmoid(x) * y", 2), "axpby": ("a * x + b * y", 4)}

_CONVOLUTION = 'relu(Conv2D(x, w, padding="SAME") + b)'

_ROUNDING = {"highest": 0, "high": 2**-10, "medium": 2**-7}

MINILM_HEAD = 32


class Case(NamedTuple):
    name: str
    kind: Kind
    expr: str
    dtype: str
    shapes: list[Shape]
    precision: Precision = "highest"

    @property
    def title(self) -> str:
        return f"{self.name} {self.dtype}" + f", {self.precision}" * (self.precision != "highest")

    @property
    def tolerance(self) -> float | None:
        """How far the GPU may be from the CPU, as a share of the largest value.

        Each one's sums are within 64 epsilons. None means that every bit must be equal.
        """
        dtype = parse_dtype(self.dtype)
        if self.kind in ELEMENTWISE or dtype.is_integer:
            return None
        rounding = _ROUNDING[self.precision] if dtype is FLOAT32 else dtype.epsilon
        # In a longer program, what one step has rounded differently is the next one's input.
        return (8 if self.kind in ("attention", "model") else 1) * (
            128 * FLOAT32.epsilon + rounding
        )

    @property
    def peer_tolerance(self) -> float:
        """The same for a peer, which rounds every step and adds long sums plainly."""
        dtype = parse_dtype(self.dtype).part
        return (
            (4 if self.kind == "model" else 1)
            * max(1e-4, 8 * dtype.epsilon, 8 * _ROUNDING[self.precision])
            if dtype.kind == "float"
            else 0
        )

    def arrays(self) -> list[Array]:
        """The inputs. Those of long sums of halves have both signs, to keep the sums in range."""
        rng, dtype = np.random.default_rng(0), NUMPY_DTYPES[parse_dtype(self.dtype)]
        if self.kind == "model":
            scales = [shape[1] ** -0.5 if len(shape) == 3 else 1 for shape in self.shapes]
            return [
                rng.normal(0, *pair).astype(dtype) for pair in zip(scales, self.shapes, strict=True)
            ]
        bounds = (
            (0.25, 4) if self.kind in (*ELEMENTWISE, "reduction", "rows", "matmul") else (-2, 2)
        )
        return [np.resize(rng.uniform(*bounds, 100_003).astype(dtype), x) for x in self.shapes]


def minilm(tokens: int, dtype: str, layers: int = 6, hidden: int = 384) -> Case:
    """MiniLM's encoder at batch 1, with seeded weights. Each kind of weight is one stack."""

    def norm(x: str, at: int) -> str:
        return (
            f"h = {x}\nh = h - mean(h, axis=-1, keepdims=True)\n"
            f"h = h * rsqrt(mean(h * h, axis=-1, keepdims=True) + 1e-12) * b[{at}] + b[{at + 1}]"
        )

    lines = ["h = x"]
    for layer in range(layers):
        w, b, split = (
            4 * layer,
            9 * layer,
            f"reshape(-1, {hidden // MINILM_HEAD}, {MINILM_HEAD}).transpose(1, 0, 2)",
        )
        lines += [f"{x} = (h @ w[{w + i}] + b[{b + i}]).{split}" for i, x in enumerate("qkv")]
        heads = f"Attention(q, k, v).transpose(1, 0, 2).reshape(-1, {hidden})"
        inner = f"gelu(h @ up[{layer}] + c[{layer}])"
        lines += [norm(f"{heads} @ w[{w + 3}] + b[{b + 3}] + h", b + 4)]
        lines += [norm(f"{inner} @ down[{layer}] + b[{b + 6}] + h", b + 7)]
    shapes: list[Shape] = [
        (tokens, hidden),
        (4 * layers, hidden, hidden),
        (9 * layers, hidden),
        (layers, hidden, 4 * hidden),
        (layers, 4 * hidden),
        (layers, 4 * hidden, hidden),
    ]
    name = f"MiniLM's architecture with seeded weights, 1x{tokens}"
    return Case(name, "model", "\n".join([*lines, "h"]), dtype, shapes)


def _attention_cases(side: int, dtype: str) -> list[Case]:
    plain, causal = "Attention(q, k, v)", "Attention(q, k, v, causal=True)"
    batch, tokens = max(1, side // 128) // 4 + 1, max(side // 4, 16)
    found = [
        Case(f"{name}, heads of {head}", "attention", expr, dtype, [(batch, 8, tokens, head)] * 3)
        for name, expr in (("Attention", plain), ("Causal attention", causal))
        for head in (64, 128)
    ]
    short, cache = (batch, 12, tokens // 8, MINILM_HEAD), (1, 8, 4 * side, 128)
    step = [(1, 8, 4, 128), cache, cache]
    precisions: list[Precision] = ["high", "medium"] if dtype == "float32" else []
    return [
        *found,
        Case("Attention, short", "attention", plain, dtype, [short] * 3),
        Case("Attention, 4 queries", "attention", plain, dtype, step),
        *(found[0]._replace(precision=precision) for precision in precisions),
    ]


def _product_cases(side: int) -> list[Case]:
    """All sizes grow with the side, and are those of real work when it is 4,096."""
    eighth, long = max(side // 8, 8), side * side // 16
    square, deep = [(side, side)] * 2, [(64, long), (long, 64)]
    small = [(side // 4, side // 4)] * 2
    widened = 'cast(x, to="int32") @ cast(y, to="int32")'
    image, channels = (max(1, side // 128), side // 146 + 3, side // 146 + 3), max(side // 32, 24)
    convolved = [(*image, channels), (3, 3, channels, channels), (channels,)]
    first = [(image[0], 7 * image[1], 7 * image[2], 3), (7, 7, 3, 64), (64,)]
    found = [
        Case("MatMul", "tensor", "x @ y", "float16", square),
        Case("MatMul", "tensor", "x @ y", "bfloat16", square),
        Case("MatMul, twice the side", "tensor", "x @ y", "float16", [(2 * side, 2 * side)] * 2),
        Case("MatMul", "shapes", "x @ y", "float32", square, "high"),
        Case("MatMul", "shapes", "x @ y", "float32", square, "medium"),
        Case("Conv2D 3x3", "conv", _CONVOLUTION, "float32", convolved, "high"),
        Case("MatMul, to int32", "shapes", widened, "int8", square),
        Case("MatMul, bias and ReLU", "shapes", "relu(x @ y + b)", "float16", [*square, (side,)]),
        Case("MatMul, odd", "shapes", "x @ y", "float16", [(side - 1, side - 1)] * 2),
        Case("MatMul, 3x3 batches", "shapes", "x @ y", "float32", [(long, 3, 3)] * 2),
        Case("MatMul, deep", "shapes", "x @ y", "float32", deep),
        Case("softmax, one row", "shapes", _SOFTMAX, "float32", [(1, 12 * side + 1105)]),
        Case("Sum, odd rows", "shapes", "sum(x, axis=-1)", "float16", [(4 * side, side + 1)]),
        Case("Sum, wide", "shapes", "sum(x, axis=0)", "float16", [(2 * side, 4 * side + 128)]),
        Case("Conv2D 7x7", "conv", _CONVOLUTION, "float16", first),
    ]
    for dtype in ("float16", "float32"):
        found += [
            Case("MatMul, small", "shapes", "x @ y", dtype, small),
            Case("MatMul, 8 rows", "shapes", "x @ y", dtype, [(8, side), (side, side)]),
            Case("Conv2D 3x3", "conv", _CONVOLUTION, dtype, convolved),
            *_attention_cases(side, dtype),
            minilm(eighth // 4, dtype, min(6, side // 16), min(384, 4 * side)),
        ]
    return found


def cases(operand_bytes: int) -> list[Case]:
    """All the cases, sized so that each one's largest operand has about `operand_bytes`."""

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
        *(
            Case(name, "rows", expr, dtype, [shape, *[shape[1:]] * weights])
            for dtype in ("float32", "float16")
            for shape in [matrix(dtype)]
            for name, (expr, weights) in ROW_KERNELS.items()
        ),
        Case("MatMul", "matmul", "x @ y", "float32", [(side, side)] * 2),
        *_product_cases(side),
    ]
    # The kinds take turns, so that a run which is cut short still has some of each.
    by_kind = ([case for case in found if case.kind == kind] for kind in get_args(Kind))
    return [case for turn in itertools.zip_longest(*by_kind) for case in turn if case]
