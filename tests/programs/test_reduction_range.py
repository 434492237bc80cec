"""No sum, mean or product overflows or underflows on the way to a result that is in range."""

import math
from fractions import Fraction

import numpy as np
import pytest

# Terms in each result, results, and whether terms are adjacent: one for each kind of schedule.
LAYOUTS = [
    (4, 1, True),
    (512, 3, True),
    (4, 70, True),
    (40, 35, True),
    (140_000, 2, True),
    (8, 5, False),
    (200, 36, False),
    (20, 2100, False),
    (5000, 3, False),
]


def reduce_each(devices, op, terms, results, along_rows):
    """Reduce `terms` as every other result, beside results whose terms are all 1."""
    x = np.ones((results, len(terms)), terms.dtype)
    x[::2] = terms
    for got in devices.run_each(op, x if along_rows else x.T.copy(), axis=int(along_rows)):
        assert (got[1::2] == (len(terms) if op == "Sum" else 1)).all()
        yield from got[::2]


def orders(first, second, count, dtype):
    """Alternating and in halves: whatever the lanes and splits, one of them leaves the range."""
    pair = np.array([first, second], dtype)
    return np.tile(pair, count // 2), np.repeat(pair, count // 2)


@pytest.mark.parametrize(("count", "results", "along_rows"), LAYOUTS)
@pytest.mark.parametrize("op", ["Sum", "Mean", "Prod"])
@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("float64", "complex64"))],
)
def test_every_schedule(devices, dtype, op, count, results, along_rows):
    huge = 2.0 ** (np.finfo(dtype).maxexp - 1)
    first, second, expected = {
        "Sum": (huge, -huge, 0),
        "Mean": (huge, huge / 2, 0.75 * huge),
        "Prod": (huge / 8, -8 / huge, 1),
    }[op]
    for terms in orders(first, second, count, dtype):
        assert set(reduce_each(devices, op, terms, results, along_rows)) == {expected}


@pytest.mark.parametrize(
    ("op", "dtype", "terms", "expected"),
    [
        ("Prod", "float32", [2, 0.5] * 256, 1),
        ("Prod", "bfloat16", [2.0**100, 2.0**-100] * 8, 1),
        ("Prod", "float32", [2.0**-100, -(2.0**-40), 3], -3 * 2.0**-140),
        ("Prod", "float32", [1e30, 1e30, -0.0], -0.0),
        ("Prod", "float32", [1e-30, 1e-30, -math.inf], -math.inf),
        ("Prod", "float32", [1e30, -1e30], -math.inf),
        ("Prod", "float32", [1e-30, -1e-30], -0.0),
        ("Prod", "float64", [5e-324, 2.0**1000, 0.5, 2.0**76], 2),
        ("Prod", "complex128", [2.0**900 * (1 + 1j)] * 3 + [2.0**-900] * 3, -2 + 2j),
        ("Sum", "float32", [3e38, -3e38] * 2, 0),
        ("Sum", "float32", [3e38, 3e38], math.inf),
        ("Sum", "float32", [3e38, 3e38, -math.inf, 3e38], -math.inf),
        ("Sum", "complex64", [3e38 + 1e-44j, -3e38] * 2, 2e-44j),
        ("Mean", "float32", [2.5e38] * 2, 2.5e38),
        ("Mean", "float64", [1.5e308] * 4, 1.5e308),
        ("Mean", "float32", [1e-45] * 4, 1e-45),
    ],
)
def test_values(devices, op, dtype, terms, expected):
    for got in devices.run_each(op, np.array(terms, dtype)):
        assert got.tobytes() == np.array(expected, dtype).tobytes()


@pytest.mark.parametrize("count", [4, 64, 1000])
def test_a_product_loses_no_bits_among_the_subnormals(devices, count):
    rng = np.random.default_rng(count)
    for _ in range(10):
        powers = rng.permutation([-70, -70, 70, 70] + [0] * (count - 4))
        x = np.ldexp(rng.uniform(0.9, 1.1, count), powers).astype(np.float32)
        exact = float(math.prod(Fraction(float(term)) for term in x))
        for got in devices.run_each("Prod", x):
            assert abs(got / exact - 1) < count * 2.0**-24


@pytest.mark.parametrize("shape", [(70, 20), (3, 300), (300, 3)])
def test_later_passes_see_the_mended_result(devices, shape):
    x = np.full(shape, 2.0**127, np.float32)
    text = "m = mean(x, axis=1, keepdims=True)\nx - m, mean(x / m * x, axis=1)"
    for centred, mean in devices.evaluate_each(text, {"x": x}):
        assert not centred.any()
        assert (mean == 2.0**127).all()
