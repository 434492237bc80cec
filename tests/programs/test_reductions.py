import math

import numpy as np
import pytest

from compiler.errors import ProgramError
from tests.programs.tensors import check, few_values, tensor
from tests.reference import STRUCTURED
from tests.reference.errors import assert_same_bits
from tests.reference.formats import GROUPS, HALVES, group_of, numpy_dtype, widened

OPS = ("Sum", "Prod", "Mean", "Max", "Min")

LAYOUTS = [
    ((), None),
    ((1,), 0),
    ((7,), None),
    ((1025,), None),
    ((70_001,), 0),
    ((37, 53), None),
    ((37, 53), []),
    # Rows: short and long, few and many.
    ((2001, 1), 1),
    ((2001, 3), 1),
    ((301, 16), -1),
    ((67, 33), 1),
    ((35, 128), 1),
    ((9, 1031), 1),
    ((2, 40_001), 1),
    ((3, 16_384), 1),
    # Columns, likewise.
    ((3, 2001), 0),
    ((33, 67), 0),
    ((128, 64), 0),
    ((1031, 9), 0),
    ((20_001, 2), 0),
    ((3001, 33), 0),
    ((5, 67, 9), 1),
    ((301, 2, 3), 1),
    ((5, 7, 33), [0, 2]),
    ((33, 3, 256), [2, 0]),
    ((3, 4, 5, 6), [1, 3]),
    ((3, 4, 5, 6), [0, -2]),
    ((2, 3, 1, 2, 3, 2, 3), [0, 2, 3, 5]),
]


def operand(op, shape, dtype):
    x = tensor(shape, dtype)
    if op != "Prod":
        return x
    if group_of(dtype) == "I":
        return np.asarray(x | 1)  # Even factors would soon make every product 0.
    return np.asarray(widened(x) / abs(widened(x)) * (1 + widened(x).real / 64)).astype(x.dtype)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("op", "dtype"), [("Sum", "int32"), ("Sum", "float32"), ("Max", "float16"), ("Mean", "float64")]
)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_layout(devices, op, dtype, shape, axis):
    check(devices, op, operand(op, shape, dtype), axis=axis, keepdims=op == "Max")


def _pairs(quick_step):
    pairs = [(op, dtype) for op in OPS for dtype in STRUCTURED[op].dtypes]
    marks = [
        pytest.mark.sweep if not quick_step or i % quick_step else () for i in range(len(pairs))
    ]
    return [pytest.param(*pair, marks=mark) for pair, mark in zip(pairs, marks, strict=True)]


@pytest.mark.parametrize(("op", "dtype"), _pairs(quick_step=3))
def test_every_dtype(devices, op, dtype):
    x = operand(op, (35, 131), dtype)
    for axis in (0, 1):
        check(devices, op, x, axis=axis)


@pytest.mark.parametrize(("op", "dtype"), _pairs(quick_step=None))
def test_every_dtype_in_every_layout(devices, op, dtype):
    for shape, axis in LAYOUTS:
        check(devices, op, operand(op, shape, dtype), axis=axis)


def test_keep_dims_is_keepdims(devices):
    for got in devices.run_each("Sum", np.ones((3, 5), np.int32), axis=1, keep_dims=True):
        assert got.tolist() == [[5]] * 3


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("shape", "axis"), [((0,), None), ((3, 0), 1), ((0, 3), 0), ((0, 3), 1)])
def test_empty(devices, op, shape, axis):
    x = tensor(shape, "float32")
    if op in ("Max", "Min") and shape[axis or 0] == 0:
        with pytest.raises(ProgramError):
            devices.run_each(op, x, axis=axis)
    else:
        check(devices, op, x, axis=axis)


@pytest.mark.parametrize("axis", [2, -3, [0, 0], [1, -1]], ids=str)
def test_a_bad_axis_is_refused(devices, axis):
    with pytest.raises(ProgramError, match="axis"):
        devices.run_each("Sum", tensor((3, 5), "float32"), axis=axis)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_special_value_is_seen_in_every_position(devices, op, special):
    x = np.where(np.eye(131, 131, 1, bool), special, 1).astype(np.float32)
    for axis in (0, 1, None):
        check(devices, op, x, axis=axis)


@pytest.mark.parametrize("dtype", GROUPS["F"])
@pytest.mark.parametrize(("op", "sign"), [("Max", 1), ("Min", -1)])
def test_minus_zero_is_below_zero(devices, op, sign, dtype):
    x = (np.where(np.eye(131, 131, 1, bool), 0.0, -0.0) * sign).astype(numpy_dtype(dtype))
    for axis in (0, 1):
        check(devices, op, x, axis=axis)


@pytest.mark.parametrize(
    ("op", "dtype", "value"),
    [
        ("Max", "float32", -math.inf),
        ("Min", "float32", math.inf),
        ("Max", "int8", -128),
        ("Min", "uint64", 2**64 - 1),
    ],
)
def test_padding_lanes_never_win(devices, op, dtype, value):
    check(devices, op, np.full((3, 131), value, dtype), axis=1)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_accumulate_in_float32(devices, dtype):
    ones = np.ones(8192, numpy_dtype(dtype))
    assert devices.run_each("Sum", ones) == [8192, 8192]
    assert devices.run_each("Mean", ones * ones.dtype.type(1024)) == [1024, 1024]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2**25,), None), ((2, 2**23), 1), ((2**23, 2), 0), ((2**18, 64), 0), ((2**21, 2, 3), [0, 2])],
    ids=str,
)
def test_a_long_sum_of_equal_values_stays_within_64_epsilons(cpu_engine, shape, axis):
    x = np.full(shape, 0.1, np.float32)
    got = cpu_engine.run("Sum", x, axis=axis)
    np.testing.assert_allclose(got, float(x.flat[0]) * (x.size // got.size), rtol=64 * 2.0**-23)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2**20,), None),
        ((2**18, 2), 0),
        pytest.param((2**25,), None, marks=pytest.mark.sweep),
        pytest.param((2**23, 2), 0, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_long_sum_on_both_devices(devices, shape, axis):
    check(devices, "Sum", np.full(shape, 0.1, np.float32), axis=axis)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [200, 1000, 20_000])
def test_small_terms_after_a_large_one_are_not_all_lost(devices, axis, length):
    """Each small term is half an epsilon, so a chain of over 128 additions breaks the bound."""
    x = np.full((length, 5), 2.0**-24, np.float32)
    x[0] = 1
    check(devices, "Sum", np.ascontiguousarray(x.T) if axis else x, axis=axis)


@pytest.mark.parametrize("dtype", GROUPS["F"])
def test_softmax_in_every_dtype(devices, dtype):
    check(devices, "Softmax", tensor((9, 131), dtype))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((301, 3), -1),
        ((2, 20_001), 1),
        ((67, 9), 0),
        ((3, 33, 5), 1),
        ((0, 4), 1),
        ((4, 0), 1),
    ],
    ids=str,
)
def test_softmax_layout(devices, shape, axis):
    check(devices, "Softmax", tensor(shape, "float32"), axis=axis)


def test_softmax_of_large_masked_and_missing_values(devices):
    x = few_values([1e4, 1e4 - 1, -1e4, -math.inf], (6, 131), "float32")
    x[0], x[1, 77], x[2, 5] = -math.inf, math.nan, math.inf
    for got in check(devices, "Softmax", x):
        assert not got[3:][x[3:] < 0].any()


@pytest.mark.parametrize("axis", [0, 1, None])
def test_producers_and_consumers_fuse_into_a_reduction(devices, axis):
    inputs = {"x": tensor((35, 131), "int32"), "y": tensor((131,), "int32", 1)}
    text = f"Sum(x * y + 1, axis={axis}) * 3 - 2"
    (got,) = devices.evaluate(text, inputs)
    assert_same_bits(
        got,
        np.asarray((inputs["x"] * inputs["y"] + 1).sum(axis).astype(int) * 3 - 2).astype(np.int32),
    )
    bare = devices.launch_counts(f"Sum(x, axis={axis})", {"x": inputs["x"]})
    assert devices.launch_counts(text, inputs) == bare


@pytest.mark.parametrize("terms", [1, 2])
@pytest.mark.parametrize("text", ["a.sum(1)", "a.mean(1)", "a @ b", "a @ b[:, :1]", "a[:1] @ b"])
def test_a_sum_of_negative_zeros_is_positive_however_short(devices, text, terms):
    inputs = {"a": np.full((3, terms), -0.0, np.float32), "b": np.ones((terms, 3), np.float32)}
    inputs = {name: x for name, x in inputs.items() if name == "a" or "@" in text}
    assert not np.signbit(eval(text, dict(inputs))).any()
    for (got,) in devices.evaluate_each(text, inputs):
        assert not np.signbit(got).any()
