"""Softmax and the norms, which keep a row in registers."""

import re

import numpy as np
import pytest

from benchmarks.gpu.cases import ROW_KERNELS
from compiler.backends.nvptx.reduction.rows import LONGEST_ROW
from tests.both_devices import devices
from tests.compiler.plans import built, plan_for
from tests.gpu.engines import gpu_engine
from tests.gpu.spills import spilled_bytes
from tests.reference.errors import assert_same_bits

__all__ = ["devices", "gpu_engine"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


REFERENCES = {
    "softmax": softmax,
    "layer norm": lambda x, g, b: (
        (x - x.mean(-1)[:, None]) / (x.var(-1)[:, None] + 1e-5) ** 0.5 * g + b
    ),
    "RMS norm": lambda x, g: x / ((x * x).mean(-1)[:, None] + 1e-5) ** 0.5 * g,
}


def check_rows(devices, name, dtype, rows, length):
    (expr, weights), rng = ROW_KERNELS[name], np.random.default_rng(length)
    arrays = [rng.normal(1, 3, x).astype(dtype) for x in [(rows, length), *[length] * weights]]
    got = devices.engine.evaluate(expr, dict(zip("xgb", arrays, strict=False)), "gpu")
    expected, epsilon = (
        REFERENCES[name](*(x.astype(np.float64) for x in arrays)),
        np.finfo(dtype).eps,
    )
    tolerance = epsilon * (1 if dtype == "float16" else 32)
    np.testing.assert_allclose(
        got, expected, rtol=tolerance, atol=tolerance * abs(expected).max() / 8
    )


@pytest.mark.parametrize(
    ("name", "dtype", "length"),
    [
        ("softmax", "float32", 7),
        ("softmax", "float16", 1001),
        ("layer norm", "float32", 389),
        ("RMS norm", "float16", 8192),
    ],
)
def test_rows(devices, name, dtype, length):
    check_rows(devices, name, dtype, 35 if length < 1000 else 3, length)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ROW_KERNELS)
def test_rows_around_each_teams_limit(devices, name, dtype):
    for limit in (8, 48, 128, 256, 384, 2048, 6144, LONGEST_ROW):
        for length in (limit - 1, limit, limit + 1, limit + 8):
            check_rows(devices, name, dtype, 9, length)


def test_a_quotient_by_the_reciprocal_has_the_bits_of_a_division(devices):
    rng, rows, length = np.random.default_rng(0), 2000, 32
    bits = rng.integers(0, 2**32, (rows, length), np.uint32)
    bits[:1200] = bits[:1200] & 0x807FFFFF | rng.integers(100, 150, (1200, length), np.uint32) << 23
    x, y = bits.view(np.float32), abs(bits.view(np.float32)[:, ::-1])
    x[::7, 3], x[::5, 4], y[::11], y[1::31], y[2::13] = (
        0.0,
        -0.0,
        -y[::11],
        0,
        np.float32(2 - 2**-23),
    )
    x[1200:1600] = x[1200:1600, :1]
    got = devices.engine.evaluate("x / max(y, axis=-1, keepdims=True)", {"x": x, "y": y}, "gpu")
    assert_same_bits(got, x / y.max(-1, keepdims=True))


def test_masked_and_overflowing_rows(devices):
    x = np.random.default_rng(0).normal(0, 40, (6, 300)).astype(np.float32)
    x[0, 100:], x[1], x[2, 7] = -np.inf, -np.inf, np.nan
    got = devices.engine.evaluate("softmax(x)", {"x": x}, "gpu")
    np.testing.assert_allclose(got, softmax(x.astype(np.float64)), rtol=3e-5, atol=1e-44)
    large = np.full((2, 300), 3e38, np.float32)
    centred = devices.engine.evaluate("x / mean(x, axis=-1, keepdims=True)", {"x": large}, "gpu")
    np.testing.assert_allclose(centred, 1, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.sweep)])
def test_the_longest_row_is_read_once_with_one_exp_for_each_element(dtype):
    plan = plan_for(
        "t = exp(x - max(x, axis=-1, keepdims=True))\nt * (1 / sum(t, axis=-1, keepdims=True))",
        x=(dtype, (500, LONGEST_ROW)),
    )
    (launch,), ptx = plan.launches, built(plan).ptx
    each = LONGEST_ROW // launch.block[0]
    assert len(re.findall(r"ld\.global", ptx)) * 16 == each * np.dtype(dtype).itemsize
    assert ptx.count("0f3FB8AA3B") == each  # 1 / ln 2
    assert spilled_bytes(ptx, "sm_90") == [0]
