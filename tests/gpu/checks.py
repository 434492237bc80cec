"""Compares a GPU with the CPU, needing only the engine's dependencies: no pytest, no references.

The CPU's results are tested against independent references elsewhere, so equal bits carry that
proof over. `python -m benchmarks.gpu` runs these on a real GPU.
"""

from typing import NamedTuple

import numpy as np

from compiler.dtypes import DTYPES, in_order
from compiler.frontend.names import all_ops
from service.devices.buffers import NUMPY_DTYPES


class Check(NamedTuple):
    expr: str
    dtype: object
    shapes: tuple
    # Sums may add in any order, so they get small whole numbers, which add exactly.
    is_sum: bool = False

    def __str__(self):
        return f"{self.expr} on {self.dtype} {[list(shape) for shape in self.shapes]}"


_LENGTH = (9001,)
_BROADCASTS = [((70, 64), (64,)), ((70, 64), (70, 1)), ((1500, 3), (3,)), ((5, 1, 33), (29, 1))]
_POOL = 'ksize=3, strides=2, padding="SAME"'
_SUMS = {
    "sum(x)": [((70_001,),)],
    "sum(x, axis=-1)": [((33, 2051),), ((500, 7),), ((9, 1024),)],
    "sum(x * y, axis=0)": [((1025, 37), (37,)), ((64, 256), (64, 256))],
    "max(x, axis=1)": [((5, 67, 33),)],
    "x @ y": [((67, 45), (45, 131)), ((2, 128, 64), (64, 128))],
    f"max_pool(x, {_POOL})": [((2, 9, 11, 8),)],
}


def all_checks():
    """Broadcasts, reductions and MatMul, then every elementwise op on each of its dtypes."""
    typical = [dtype for dtype in DTYPES if dtype.name in ("int8", "float16", "float32", "float64")]
    for dtype in typical:
        yield from (Check("x - y", dtype, shapes) for shapes in _BROADCASTS)
        for expr, choices in _SUMS.items():
            yield from (Check(expr, dtype, shapes, is_sum=True) for shapes in choices)
    for op in all_ops():
        if op.name == "Cast":
            calls = [f'Cast(x, to="{to}")' for to in DTYPES]
        else:
            operands = (
                "x != y, y, z" if op.name == "SelectV2" else ", ".join("xyz"[: len(op.inputs)])
            )
            calls = [f"{op.name}({operands})"] * op.elementwise
        for expr in calls:
            for dtype in in_order(op.dtypes):
                yield Check(expr, dtype, (_LENGTH,) * len(op.inputs))


def _operand(rng, check, shape):
    dtype, count = NUMPY_DTYPES[check.dtype], int(np.prod(shape))
    if check.is_sum or dtype.kind == "b":
        return rng.integers(-1, 2, shape).astype(dtype)
    values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    parts = values.view(NUMPY_DTYPES[check.dtype.part])
    everyday = rng.normal(0, 4, len(parts))
    if not check.dtype.is_integer:
        everyday[::5] = rng.choice([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], len(everyday[::5]))
    chosen = rng.random(len(parts)) < 0.6
    parts[chosen] = everyday[chosen].astype(np.int64 if check.dtype.is_integer else parts.dtype)
    return values.reshape(shape)


def difference(engine, check):
    """How the GPU's result differs from the CPU's, NaN payloads aside, or None."""
    rng = np.random.default_rng(0)
    inputs = {
        name: _operand(rng, check, shape) for name, shape in zip("xyz", check.shapes, strict=False)
    }
    results = [engine.evaluate(check.expr, inputs, device).ravel() for device in ("gpu", "cpu")]
    gpu, cpu = (x.view(x.real.dtype) if x.dtype.kind == "c" else x for x in results)
    bits = f"u{cpu.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (gpu.view(bits) != cpu.view(bits)) & ~((gpu != gpu) & (cpu != cpu))
    if not wrong.any():
        return None
    first = wrong.argmax()
    return f"{check}: {wrong.sum()} differ; [{first}] is {gpu[first]!r}, not {cpu[first]!r}"
