from math import inf, nan

import numpy as np
import pytest

from compiler.errors import ProgramError
from tests.programs.tensors import check, few_values, tensor
from tests.reference import STRUCTURED
from tests.reference.formats import group_of


def check_both(devices, x, **attrs):
    pooled, _ = check(devices, "MaxPool", x, **attrs)
    if group_of(x.dtype) == "F":
        # Only the shape of the forward output may matter.
        ignored, grad = (tensor(pooled.shape, x.dtype, seed) for seed in (1, 2))
        check(devices, "MaxPoolGrad", x, ignored, grad, **attrs)


WINDOWS = [
    (2, 2, "VALID"),
    (2, 2, "SAME"),
    (3, 2, "SAME"),
    (3, 1, "SAME"),
    ([3, 2], [1, 2], "VALID"),
    ([4, 1], [3, 1], "SAME"),
    (2, 3, "VALID"),
    (1, 4, "SAME"),
    (3, 2, 1),
    ([3, 5], 1, 2),
    (2, 1, 0),
    ([9, 12], 1, "VALID"),
    (20, 7, "SAME"),
    ([2, 20], 3, "VALID"),
]


@pytest.mark.sampled
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("ksize", "strides", "padding"), WINDOWS, ids=str)
def test_windows_over_ties(devices, ksize, strides, padding, data_format):
    shape = (2, 9, 12, 3) if data_format == "NHWC" else (2, 3, 9, 12)
    x = few_values([-3, -2, -1], shape, "float32")
    check_both(devices, x, ksize=ksize, strides=strides, padding=padding, data_format=data_format)


@pytest.mark.sampled
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (1, 5, 7, 64), (3, 7, 5, 67), (1, 40, 33, 1), (0, 5, 5, 3), (2, 5, 5, 0)],
    ids=str,
)
def test_sizes(devices, shape, data_format):
    window = [1, 3, 2, 1] if data_format == "NHWC" else [1, 1, 3, 2]
    x = tensor(shape, "float32")
    check_both(devices, x, ksize=window, strides=2, padding="SAME", data_format=data_format)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", STRUCTURED["MaxPool"].dtypes)
def test_every_dtype(devices, dtype):
    check_both(devices, tensor((2, 7, 6, 5), dtype), ksize=3, strides=2, padding="SAME")


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    "values", [[nan, 1, 2, inf, 0, 0], [-inf], [-inf, -inf, -inf, nan], [-0.0, -0.0, 0.0]], ids=str
)
def test_special_values_and_padding(devices, values, data_format):
    x = few_values(values, (2, 7, 7, 7), "float32")
    check_both(devices, x, ksize=3, strides=2, padding="SAME", data_format=data_format)


def test_an_infinite_gradient_reaches_only_its_own_maximum(devices):
    x, grad = tensor((1, 7, 7, 3), "float32"), few_values([1, 2, inf, nan], (1, 4, 4, 3), "float32")
    check(devices, "MaxPoolGrad", x, grad, grad, ksize=3, strides=2, padding="SAME")


def test_many_overlapping_windows_add_within_the_bound(devices):
    x = np.zeros((1, 24, 24, 1), np.float32)
    x[0, 12, 12] = 1
    grad = np.full(x.shape, 2.0**-24, np.float32)
    grad[0, 0, 0] = grad[0, -1, -1] = 1
    check(devices, "MaxPoolGrad", x, x, grad, ksize=25, strides=1, padding="SAME")


def test_same_puts_the_odd_padding_last(devices):
    x = np.arange(5, dtype=np.int32).reshape(1, 1, 5, 1)
    for got in devices.run_each("MaxPool", x, ksize=[1, 2], strides=1, padding="SAME"):
        assert got.ravel().tolist() == [1, 2, 3, 4, 4]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("MaxPool", [(4, 4)], {}),
        ("MaxPool", [(1, 4, 4, 1)], {"ksize": [2, 2, 2]}),
        ("MaxPool", [(1, 4, 4, 1)], {"strides": 0}),
        ("MaxPool", [(1, 4, 4, 1)], {"padding": "FULL"}),
        ("MaxPool", [(1, 4, 4, 1)], {"padding": 2}),
        ("MaxPoolGrad", [(1, 4, 4, 1), (1, 3, 2, 1), (1, 2, 2, 1)], {}),
        ("MaxPoolGrad", [(1, 4, 4, 1), (1, 2, 2, 1), (1, 2, 1, 1)], {}),
    ],
    ids=str,
)
def test_a_window_that_does_not_fit_is_refused(devices, op, shapes, attrs):
    attrs = {"ksize": 2, "strides": 2, "padding": "VALID"} | attrs
    with pytest.raises(ProgramError):
        devices.run_each(op, *(tensor(shape, "float32") for shape in shapes), **attrs)
