"""Every legal program fits a block's shared memory and a thread's registers."""

import re

import numpy as np
import pytest

from compiler.request import Operand, Program, Request
from service.engine import Engine
from tests.both_devices import devices
from tests.gpu.engines import gpu_engine
from tests.gpu.spills import spilled_bytes

__all__ = ["devices", "gpu_engine"]

MIXED = 'sum(cast(x, to="float64"), axis=0) > cast(sum(cast(x, to="int64"), axis=0), to="float64")'
NAMES = [f"x{i}" for i in range(30)]


def sums(count, wide, axis, op="sum"):
    return ", ".join(f"{op}(cast(x0, to={wide}) + {i}, axis={axis})" for i in range(count))


def case(name, expr, dtype, shape=(200, 4096), quick=False):
    return pytest.param(expr, dtype, shape, id=name, marks=() if quick else pytest.mark.sweep)


@pytest.mark.parametrize("target", ["sm_75", pytest.param("sm_120", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("expr", "dtype", "shape"),
    [
        case("mixed", MIXED.replace("(x,", "(x0,"), "uint8", quick=True),
        case("wide columns", sums(4, "int64", 0), "uint8", quick=True),
        case("many columns", sums(30, "float64", 0), "uint8"),
        case("many rows", sums(30, "float64", 1, "mean"), "uint8"),
        case("split", sums(30, "float64", None, "mean"), "float16"),
        case("complex products", sums(12, "complex128", 0, "prod"), "int8"),
        case("complex means", sums(12, "complex128", 1, "mean"), "float32"),
        case("operands of a sum", f"sum({' * '.join(NAMES)}, axis=1)", "float32"),
        case("operands twice", f"({' * '.join(NAMES)}) // ({' + '.join(NAMES)})", "int8"),
        case("wide operands", " + ".join(f"exp(cast({x}, to=float64))" for x in NAMES), "uint8"),
        case("results", ", ".join(f"sin(x0 + {i})" for i in range(30)), "float16"),
        case("epilogue", f"x0 @ x0 + {' * '.join(NAMES)}", "float32", (1024, 1024)),
        case("complex epilogue", f"x0 @ x0 + {' + '.join(NAMES)}", "complex128", (256, 256)),
        case("math epilogue", "lgamma(cast(x0 @ x0, to=float64))", "float32", (1024, 1024)),
    ],
)
def test_nothing_spills(expr, dtype, shape, target):
    operands = tuple(Operand(x, dtype, shape) for x in NAMES if re.search(rf"\b{x}\b", expr))
    compiled = Engine().compile(Request(Program.of(expr=expr), operands), target)
    assert spilled_bytes(compiled.entry.ptx, target) == [0] * len(compiled.plan.entries)


def test_accumulators_of_several_types_share_the_shared_memory(devices):
    x = np.random.default_rng(0).integers(0, 256, (200, 256), np.uint8)
    types = ["float64", "int64", "float32", "uint16", "complex128"]
    text = ", ".join(f"Sum(cast(x, to={dtype}), axis=0)" for dtype in types)
    for got, dtype in zip(devices.evaluate(text, {"x": x}), types, strict=True):
        np.testing.assert_array_equal(got, x.sum(0, dtype), strict=True)
