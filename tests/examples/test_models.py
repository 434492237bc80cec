"""The model examples, against float64 NumPy and SciPy: through the client, and as PTX."""

import numpy as np
import pytest
import scipy.special

from examples.adam import adam_step
from examples.gelu import gelu
from examples.layer_norm import layer_norm
from examples.softmax import softmax
from tests.ptx import interpreted_engine

DTYPES = pytest.mark.parametrize("dtype", [np.float16, np.float32])


@pytest.fixture(scope="module", params=["client", "ptx"])
def mill(request, client):
    return client if request.param == "client" else interpreted_engine("sm_90")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_rounds(got, true, dtype, float32_error):
    """One rounding to the dtype, after float32 arithmetic that erred by at most so much."""
    assert (got.dtype, got.shape) == (dtype, true.shape)
    rounding = np.spacing(np.abs(true).astype(dtype)).astype(np.float64) / 2
    np.testing.assert_array_less(np.abs(got - true), rounding + float32_error + 1e-44)


EPSILON = 2.0**-24


@DTYPES
@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_keeps_its_digits_in_the_negative_tail(mill, dtype, approximate):
    x = np.linspace(-8, 8, 1001).astype(dtype)
    wide = x.astype(np.float64)
    inner = 2 * np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)
    true = wide * (scipy.special.expit(inner) if approximate else scipy.special.ndtr(wide))
    # The function magnifies the rounding of its argument by about that argument's exponent.
    condition = 1 + (np.abs(inner) if approximate else wide**2)
    assert_rounds(gelu(mill, x, approximate), true, dtype, 8 * EPSILON * condition * np.abs(true))


@DTYPES
def test_softmax_of_large_and_masked_logits(mill, dtype):
    x = (3 * normal(0, 5, 333) + [[0], [1e3], [-1e3], [6e4], [0]]).astype(dtype)
    x[4, ::2] = -np.inf
    true = scipy.special.softmax(x.astype(np.float64), axis=-1)
    assert_rounds(softmax(mill, x), true, dtype, 64 * EPSILON * true)


@DTYPES
def test_layer_norm_where_squares_overflow_or_vanish_in_float16(mill, dtype):
    x = (normal(1, 4, 257) * [[1], [1e4], [1e-4], [0]]).astype(dtype)
    gain, bias = normal(2, 2, 257).astype(dtype)
    wide = x.astype(np.float64)
    scaled = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    terms = np.abs(gain) * (1 + np.abs(scaled)) + np.abs(bias)
    got = layer_norm(mill, x, gain, bias)
    assert_rounds(got, scaled * gain + bias, dtype, 16 * EPSILON * terms)


@DTYPES
def test_adam_steps_are_right_and_new_rates_compile_nothing(client, dtype):
    w = normal(3, 501).astype(dtype)
    m, v = np.zeros((2, 501), np.float32)
    for step, rate in enumerate([0.1, 0.01, 3e-4, 1e-8], start=1):
        # The smallest squares are far below float16's range, and one gradient is always 0.
        gradient = (normal(step, 501) * np.append(np.logspace(-6, 3, 500), 0)).astype(dtype)
        g, old_m, old_v = (array.astype(np.float64) for array in (gradient, m, v))
        true_m, true_v = 0.9 * old_m + 0.1 * g, 0.999 * old_v + 0.001 * g**2
        change = rate * true_m / (1 - 0.9**step) / (np.sqrt(true_v / (1 - 0.999**step)) + 1e-8)
        true_w = w - change

        done = adam_step(client, w, gradient, m, v, rate, step)
        w, m, v = done.outputs
        assert_rounds(w, true_w, dtype, EPSILON * (16 * rate + np.abs(true_w)))
        assert_rounds(m, true_m, np.float32, 4 * EPSILON * (np.abs(old_m) + np.abs(g)))
        assert_rounds(v, true_v, np.float32, 4 * EPSILON * true_v)
        assert done.cached or step == 1
