"""Folding at compile time must give the bits that the kernel would have computed."""

import numpy as np
import pytest

from service.engine import Engine

FUNCTIONS = "exp log sin tanh erf lgamma sqrt floor rint sign asinh".split()
NUMBERS = [0.0, -0.0, 0.1, -2.5, 37.25, 1e-40, 3e30, float("inf"), float("nan")]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_constants(dtype):
    engine = Engine()
    at_run_time = engine.evaluate(
        ", ".join(f"{name}(x)" for name in FUNCTIONS), {"x": np.array(NUMBERS, dtype)}
    )
    for index, number in enumerate(NUMBERS):
        calls = ", ".join(f"{name}(c)" for name in FUNCTIONS)
        folded = engine.evaluate(f"c = cast({number}, to={dtype})\n{calls}", {})
        got, expected = np.array(folded), np.array([values[index] for values in at_run_time])
        np.testing.assert_array_equal(got, expected)
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integer_ops_with_a_constant_operand(dtype):
    engine, limits = Engine(), np.iinfo(dtype)
    x = np.array([0, 1, 7, 100, limits.min, limits.max, limits.max - 1], dtype)
    template = (
        "x // {0}, x % {0}, x << {0}, x >> {0}, x * {0}, x & {0}, {0} - x, pow(x, {0}), div({0}, x)"
    )
    for number in {0, 1, 3, 64, limits.min, limits.max, -1 if limits.min else 2}:
        literal = engine.evaluate(template.format(f"({number})"), {"x": x})
        variable = engine.evaluate(template.format("y"), {"x": x, "y": np.full_like(x, number)})
        np.testing.assert_array_equal(literal, variable)
