"""What the methods promise beyond the op reference, and the places where they have least room."""

import mpmath
import numpy as np
import pytest

from service.engine import Engine
from tests.reference import REFERENCES
from tests.reference.errors import assert_same_bits, assert_within_bound
from tests.reference.inputs import random_values, special_values

both_formats = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(scope="module")
def engine():
    return Engine()


@pytest.mark.parametrize(
    ("op", "low", "high"),
    [
        # The sum of the exponent's term and the mantissa's crosses a power of two.
        ("Log", 7.3, 7.5),
        ("Log1p", 0.63, 0.66),
        ("Log1p", 1.65, 1.75),
        # Just past a change of formula, or of the power of two.
        ("Tanh", 0.62, 0.7),
        ("Expm1", 0.34, 0.4),
        ("Expm1", -0.42, -0.34),
        ("Sinh", 0.34, 0.4),
        ("Asin", 0.83, 0.85),
        ("Acosh", 1, 1.004),
        ("Sigmoid", -4.9, -3.4),
    ],
)
def test_float64_is_within_its_bound_where_the_error_peaks(engine, op, low, high):
    x = np.random.default_rng(0).uniform(low, high, 50_000)
    assert_within_bound(REFERENCES[op]["float64"], [x], engine.run(op, x))


@both_formats
def test_pow_of_a_base_near_one_is_within_its_bound_near_overflow(engine, dtype):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.9, 1.1, 50_000).astype(dtype)
    y = (np.log(np.finfo(dtype).max) * rng.uniform(0.9, 1, len(x)) / np.log(x)).astype(dtype)
    assert_within_bound(REFERENCES["Pow"][dtype], [x, y], engine.run("Pow", x, y))


@both_formats
def test_whole_powers_that_fit_are_exact(engine, dtype):
    limit = 2 << np.finfo(dtype).nmant
    cases = [(x, y, x**y) for x in range(-300, 301) for y in range(54) if abs(x**y) <= limit]
    x, y, expected = np.array(cases, dtype).T
    assert_same_bits(engine.run("Pow", x, y), expected, (x, y))


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [("float32", (2, 3, 0.5, 2.5)), ("float16", (3, 0.5)), ("int16", (0, 1, 13, -3))],
)
def test_a_literal_exponent_gives_the_same_bits_as_an_array(engine, dtype, exponents):
    x = np.concatenate([special_values(dtype), random_values(np.random.default_rng(0), dtype, 999)])
    from_literals = engine.evaluate(", ".join(f"pow(x, {y})" for y in exponents), {"x": x})
    for y, got in zip(exponents, from_literals, strict=True):
        assert_same_bits(got, engine.run("Pow", x, np.full_like(x, y)), [x])


@both_formats
def test_gelu_keeps_its_digits_down_to_the_subnormals(engine, dtype):
    x = np.linspace(-15 if dtype == "float32" else -39, -0.01, 400, dtype=dtype)
    with mpmath.workprec(100):
        exact = np.array([float(mpmath.ncdf(v) * v) for v in x.tolist()]).astype(dtype)
    np.testing.assert_array_max_ulp(engine.run("Gelu", x), exact, 4)


def test_approximate_gelu_does_not_cancel_for_negative_x(engine):
    x = np.linspace(-10, -0.01, 400, dtype=np.float32)
    wide = x.astype(float)
    exact = wide / (1 + np.exp(-np.sqrt(8 / np.pi) * (wide + 0.044715 * wide**3)))
    np.testing.assert_allclose(engine.run("Gelu", x, approximate=True), exact, rtol=3e-5)
