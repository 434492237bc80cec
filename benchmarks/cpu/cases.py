"""What the CPU benchmark times: expressions, with the dtypes, shapes and ranges of their inputs."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from compiler.dtypes import DTYPES, in_order, parse_dtype
from compiler.frontend.names import all_ops, find_op
from compiler.ops.table import Op
from compiler.request import Shape
from service.numbers import NUMPY_DTYPES

FLOATS = ("float16", "float32", "float64")
SIZES = (2**20, 2**22, 2**24)


class Input(NamedTuple):
    """Uniform random values. Integers are at least 1."""

    shape: Shape
    low: float = -4
    high: float = 4
    dtype: str | None = None
    whole: bool = False


class Case(NamedTuple):
    name: str
    dtype: str
    expr: str
    inputs: Mapping[str, Input | float]

    def values(self) -> dict[str, Any]:
        return {
            name: _random(spec._replace(dtype=spec.dtype or self.dtype), seed)
            if isinstance(spec, Input)
            else spec
            for seed, (name, spec) in enumerate(self.inputs.items())
        }


@functools.lru_cache(8)
def _random(spec: Input, seed: int) -> Any:
    rng, dtype = np.random.default_rng(seed), parse_dtype(str(spec.dtype))
    # This many values defeat a branch predictor, and repeating them is quicker than drawing more.
    count = min(int(np.prod(spec.shape)), 2**17 + 1)
    values: Any = rng.uniform(spec.low, spec.high, count)
    if dtype.kind == "complex":
        values = values + 1j * rng.uniform(spec.low, spec.high, count)
    elif dtype.kind == "bool":
        values = rng.random(count) < 0.5
    elif dtype.is_integer or spec.whole:
        values = rng.integers(max(1, int(spec.low)), max(2, int(spec.high)) + 1, count)
    return np.resize(values.astype(NUMPY_DTYPES[dtype]), spec.shape)


_POSITIVE, _UNIT = (0.01, 10), (-0.99, 0.99)
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["Sqrt", "Rsqrt", "Log", "Log1p", "Xlogy", "Xlog1py"], _POSITIVE),
    **dict.fromkeys(["Lgamma", "Digamma"], _POSITIVE),
    **dict.fromkeys(["Asin", "Acos", "Atanh", "Erfinv"], _UNIT),
    **dict.fromkeys(["Sin", "Cos", "Tan", "BesselI0e", "BesselI1e"], (-20, 20)),
    **dict.fromkeys(["Pow", "Polygamma"], (0.5, 4)),
    "Acosh": (1, 10),
    "Ndtri": (0.01, 0.99),
    "Zeta": (1.5, 6),
}


def _snake_case(op: Op) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", op.name).lower()


def op_case(op: Op, dtype: str, size: int) -> Case:
    low, high = _RANGES.get(op.name, (-4, 4))
    inputs = {
        "xyz"[position]: Input(
            (size,),
            low,
            high,
            dtype="bool" if position in op.conditions else None,
            whole=op.name == "Polygamma" and position == 0,
        )
        for position in range(len(op.inputs))
    }
    if op.name == "ClipByValue":  # The peers differ where the limits cross.
        inputs |= {"y": Input((size,), -4, 2), "z": Input((size,), 2, 4)}
    return Case(op.name, dtype, f"{_snake_case(op)}({', '.join(inputs)})", inputs)


_MATH = """
    Rsqrt Exp Expm1 Log Log1p Pow Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Acosh Atanh
    Sigmoid Softplus Erf Erfc Erfinv Lgamma Digamma
"""


def math_functions() -> Iterator[Case]:
    """Sizes rotate, so that each function and each dtype meets every size."""
    for turn, name in enumerate(_MATH.split()):
        for step, dtype in enumerate(FLOATS):
            yield op_case(find_op(name), dtype, SIZES[(turn + step) % len(SIZES)])


_LAYER_NORM = """
d = x - mean(x, axis=-1, keepdims=True)
d * rsqrt(mean(d * d, axis=-1, keepdims=True) + 1e-5) * gain + bias
"""
_ADAM = """
m1 = 0.9 * m + 0.1 * g
v1 = 0.999 * v + 0.001 * g * g
w - rate * m1 / (sqrt(v1) + 1e-8), m1, v1
"""
_GELU = "0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))"


def fused_expressions() -> Iterator[Case]:
    """The largest size is for float32 only, to keep the run short."""
    for dtype, size in [*itertools.product(FLOATS, SIZES[:2]), ("float32", SIZES[2])]:
        flat, positive = Input((size,)), Input((size,), 0.1, 0.9)
        rows, row = Input((size // 1024, 1024)), Input((1024,))
        adam = {"w": flat, "g": flat, "m": flat, "v": positive, "rate": 1e-3}
        yield Case("GELU", dtype, _GELU, {"x": flat})
        yield Case("softmax", dtype, "softmax(x, axis=-1)", {"x": rows})
        yield Case("layer norm", dtype, _LAYER_NORM, {"x": rows, "gain": row, "bias": row})
        yield Case("Adam", dtype, _ADAM, adam)
        if size == SIZES[1]:
            entropy = "-(y * log(p) + (1 - y) * log1p(-p))"
            yield Case("SwiGLU", dtype, "x * sigmoid(x) * y", {"x": flat, "y": flat})
            yield Case("cross entropy", dtype, entropy, {"p": positive, "y": positive})
            yield Case("damped wave", dtype, "exp(-0.1 * x * x) * cos(6 * x)", {"x": flat})


def memory_bound() -> Iterator[Case]:
    """Every operand takes 128 MiB, which no cache holds."""
    for dtype in ("uint8", "float16", "int32", "float32", "float64"):
        size = 2**27 // parse_dtype(dtype).itemsize
        for name in ("Neg", "AddV2", "Maximum"):
            yield op_case(find_op(name), dtype, size)


def small_calls() -> Iterator[Case]:
    tiny = Input((16,))
    yield Case("Exp", "float32", "exp(x)", {"x": tiny})
    yield Case("AddV2", "float32", "x + y", {"x": tiny, "y": tiny})
    yield Case("with a number", "float32", "x * rate + y", {"x": tiny, "y": tiny, "rate": 0.5})
    yield Case("Sum", "float32", "sum(x)", {"x": tiny})


def op_table() -> Iterator[Case]:
    for op in all_ops():
        if op.elementwise and op.name != "Cast":
            # The peers take about a second for a million of these.
            size = 2**16 if op.name in ("Zeta", "Polygamma") else SIZES[0]
            yield from (op_case(op, dtype.name, size) for dtype in in_order(op.dtypes))


def casts() -> Iterator[Case]:
    for source, to in itertools.permutations(DTYPES, 2):
        inputs = {"x": Input((SIZES[0],), 0, 100)}
        yield Case(f"Cast to {to}", source.name, f'cast(x, to="{to}")', inputs)


_STRUCTURED_DTYPES = ("uint8", "int32", "float16", "float32", "float64", "complex64")
_BROADCASTS = [
    ((2**21,), ()),
    ((2048, 1024), (1024,)),
    ((2048, 1024), (2048, 1)),
    ((2048, 1), (1024,)),
    ((2**20, 2), (2,)),
    ((700_001, 3), (3,)),
    ((700_001, 3), (700_001, 1)),
    ((100_003, 21), (21,)),
    ((32, 64, 31, 31), (64, 1, 1)),
    ((64, 1, 128, 5), (50, 1, 5)),
]


def _label(*shapes: Shape) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def broadcasts() -> Iterator[Case]:
    for (left, right), dtype in itertools.product(_BROADCASTS, _STRUCTURED_DTYPES):
        inputs = {"x": Input(left), "y": Input(right)}
        yield Case(f"AddV2 {_label(left, right)}", dtype, "x + y", inputs)


_REDUCTIONS = [
    ((2**21,), 0),
    ((2048, 1024), 1),
    ((2048, 1024), 0),
    ((700_001, 3), 1),
    ((700_001, 3), 0),
    ((100_003, 21), 1),
    ((128, 129, 127), 1),
    ((32, 64, 31, 31), (0, 2, 3)),
]


def reductions() -> Iterator[Case]:
    for name, dtype in itertools.product(("Sum", "Max", "Prod", "Mean"), _STRUCTURED_DTYPES):
        if parse_dtype(dtype) in find_op(name).dtypes:
            for shape, axis in _REDUCTIONS if name in ("Sum", "Max") else _REDUCTIONS[:3]:
                # Products stay clear of the subnormals, which are slow on some processors.
                values = Input(shape, 1, 1.0001) if name == "Prod" else Input(shape)
                label, expr = f"{name} {_label(shape)} axis {axis}", f"{name.lower()}(x, {axis=})"
                yield Case(label, dtype, expr, {"x": values})
    for dtype, shape in itertools.product(FLOATS, [(200_003, 10), (64, 32_000)]):
        yield Case(f"Softmax {_label(shape)}", dtype, "softmax(x)", {"x": Input(shape)})


def pooling() -> Iterator[Case]:
    images = [(8, 64, 64, 64), (16, 224, 224, 3)]
    for shape, ksize, dtype in itertools.product(images, (2, 3), ("uint8", "int32", *FLOATS)):
        window = f'{ksize=}, strides=2, padding="VALID"'
        label = f"{_label(shape)} window {ksize}"
        yield Case(f"MaxPool {label}", dtype, f"max_pool(x, {window})", {"x": Input(shape)})
        if dtype in FLOATS:
            side = (shape[1] - ksize) // 2 + 1
            pooled = Input((shape[0], side, side, shape[3]))
            inputs = {"x": Input(shape), "y": pooled, "dy": pooled}
            yield Case(f"MaxPoolGrad {label}", dtype, f"max_pool_grad(x, y, dy, {window})", inputs)


def matrix_products() -> Iterator[Case]:
    def product(dtype: str, left: Shape, right: Shape) -> Case:
        inputs = {"a": Input(left, -1, 1), "b": Input(right, -1, 1)}
        return Case(f"MatMul {_label(left, right)}", dtype, "a @ b", inputs)

    for dtype in ("float32", "float64"):
        yield product(dtype, (1024, 1024), (1024, 1024))
        yield product(dtype, (333, 777), (777, 555))
        yield product(dtype, (2048, 2048), (2048,))
        yield product(dtype, (2048,), (2048, 2048))
        yield product(dtype, (128, 64, 64), (128, 64, 64))
    for dtype in ("int8", "int32", "int64", "float16", "bfloat16", "complex64", "complex128"):
        yield product(dtype, (384, 384), (384, 384))
