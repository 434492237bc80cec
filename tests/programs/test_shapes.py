"""Reshape, ExpandDims, Squeeze and the bias ops."""

import pytest

from compiler.errors import ProgramError
from tests.programs.tensors import check, tensor
from tests.reference import STRUCTURED
from tests.reference.errors import assert_same_bits
from tests.reference.formats import ALL


@pytest.mark.parametrize("dtype", ALL)
def test_reshape_keeps_every_dtypes_bits(devices, dtype):
    check(devices, "Reshape", tensor((7, 9, 3), dtype), shape=[3, -1])


@pytest.mark.parametrize(
    ("op", "shape", "attrs"),
    [
        ("Reshape", (6, 35), {"shape": [5, 2, 21]}),
        ("Reshape", (6, 35), {"shape": -1}),
        ("Reshape", (1, 1), {"shape": []}),
        ("Reshape", (), {"shape": [1, -1, 1]}),
        ("Reshape", (0, 4), {"shape": [2, -1]}),
        ("ExpandDims", (), {"axis": 0}),
        ("ExpandDims", (3, 5), {"axis": -1}),
        ("ExpandDims", (3, 5), {"axis": -3}),
        ("ExpandDims", (3, 0), {"axis": 1}),
        ("Squeeze", (1, 3, 1, 5), {}),
        ("Squeeze", (1, 3, 1, 5), {"axis": -2}),
        ("Squeeze", (1, 3, 1, 0), {"axis": [0, 2]}),
        ("Squeeze", (1, 1), {}),
    ],
    ids=str,
)
def test_shape_op(devices, op, shape, attrs):
    check(devices, op, tensor(shape, "float32"), **attrs)


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("Reshape", [(6,)], {"shape": [4, -1]}),
        ("Reshape", [(6,)], {"shape": [-1, -1]}),
        ("Reshape", [(6,)], {"shape": [-2, -3]}),
        ("Reshape", [(0,)], {"shape": [0, -1]}),
        ("ExpandDims", [(6,)], {"axis": 2}),
        ("Squeeze", [(6, 1)], {"axis": 0}),
        ("BiasAdd", [(6,), (6,)], {}),
        ("BiasAdd", [(2, 6), (1,)], {}),
        ("BiasAdd", [(2, 6), (2, 6)], {}),
        ("BiasAdd", [(2, 3, 6), (6,)], {"data_format": "NCHW"}),
        ("BiasAddGrad", [(6,)], {}),
    ],
    ids=str,
)
def test_a_shape_that_does_not_fit_is_refused(devices, op, shapes, attrs):
    with pytest.raises(ProgramError):
        devices.run_each(op, *(tensor(shape, "float32") for shape in shapes), **attrs)


def test_shape_ops_cost_no_launch_inside_an_expression(devices):
    x, y = tensor((6, 35), "float32"), tensor((21,), "float32", 1)
    text = "squeeze(expand_dims(reshape(x * 2, shape=[10, 21]) + y, axis=0), axis=0) * y"
    (got,) = devices.evaluate(text, {"x": x, "y": y})
    assert_same_bits(got, ((x * 2).reshape(10, 21) + y) * y)
    assert devices.launch_counts(text, {"x": x, "y": y}) == [1, 1]


@pytest.mark.parametrize("shape", [(10, 21), (3, 2, 35), (6, 5, 7), (210,)], ids=str)
def test_a_reshape_across_a_broadcast(devices, shape):
    inputs = {"x": tensor((6, 1), "int32"), "y": tensor((35,), "int32", 1)}
    inputs["z"] = tensor(shape[-1:], "int32", 2)
    (got,) = devices.evaluate(f"reshape(x - y, shape={list(shape)}) * z", inputs)
    assert_same_bits(got, (inputs["x"] - inputs["y"]).reshape(shape) * inputs["z"])


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    "shape", [(5, 7), (3, 5, 67), (2, 16, 5, 8), (2, 3, 4, 5, 3), (0, 3, 4), (4, 0, 0)], ids=str
)
def test_bias(devices, shape, data_format):
    x, bias = (
        tensor(shape, "float32"),
        tensor((shape[-1 if data_format == "NHWC" else 1],), "float32"),
    )
    check(devices, "BiasAdd", x, bias, data_format=data_format)
    check(devices, "BiasAddGrad", x, data_format=data_format)


@pytest.mark.parametrize("dtype", STRUCTURED["BiasAdd"].dtypes)
def test_bias_in_every_dtype(devices, dtype):
    x = tensor((3, 11, 5), dtype)
    check(devices, "BiasAddV1", x, tensor((5,), dtype, 1))
    check(devices, "BiasAddGrad", x, data_format="NCHW")
