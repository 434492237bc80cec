"""Values in JSON, both ways, through a running service."""

import json

import numpy as np
import pytest

from compiler.dtypes import DTYPES
from service.numbers import NUMPY_DTYPES
from tests.service.calls import answer, framed, problem, unframed


def identity(http, dtype, data, extra=""):
    """`data` is JSON text, as some of it cannot be written any other way."""
    body = f'{{"op": "Identity", "inputs": [{{"dtype": "{dtype}", "data": {data}{extra}}}]}}'
    return http.post("/v1/execute", content=body)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("uint64", "[18446744073709551615, 9007199254740993]", None),
        ("int64", "[-9223372036854775808, 9223372036854775807]", None),
        ("float64", '[-0.0, 5e-324, 1.7976931348623157e+308, "nan", "inf", "-inf"]', None),
        ("float32", '[NaN, Infinity, -Infinity, "NaN", -0]', '["nan", "inf", "-inf", "nan", -0.0]'),
        ("float16", "[65519, 1e-9]", "[65504.0, 0.0]"),
        # Through float32 this would become a tie, and round down to 1.
        ("bfloat16", "[1.0039062501, 1.00390625]", "[1.0078125, 1.0]"),
        ("int32", "[2.0, 1e3, -0]", "[2, 1000, 0]"),
        ("bool", "[true, false, 1, 0]", "[true, false, true, false]"),
        ("complex64", '[[1.0, -0.0], ["inf", "nan"]]', None),
        ("complex128", "[1.0, 2.0]", None),
        ("complex128", "2.5", "[2.5, 0.0]"),
        ("complex128", '"(1-infj)"', '[1.0, "-inf"]'),
        ("complex64", "[]", None),
        ("int8", "-128", None),
        ("float32", '"-inf"', None),
        ("int8", "[[], []]", None),
    ],
)
def test_values_survive_exactly(http, dtype, given, expected):
    (output,) = answer(identity(http, dtype, given))["outputs"]
    assert json.dumps(output["data"]) == (expected or given)


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("uint8", "[[1, 2], [300, 4]]", "data[1][0] is 300, which uint8 cannot hold"),
        ("uint64", "[0, -1]", "data[1] is -1, which uint64 cannot hold"),
        ("int64", "[9223372036854775808]", "data[0] is 9223372036854775808"),
        ("int64", "[9007199254740993.0]", "may have lost digits"),
        ("int32", "[1, 1.5]", "data[1] is 1.5, which int32 cannot hold"),
        ("int32", "[NaN]", "data[0] is 'nan', which int32 cannot hold"),
        ("float16", "[0, 1e9]", "data[1] is 1000000000.0, which float16 cannot hold"),
        ("float16", '["nan", 65520]', "data[1] is 65520"),
        ("float64", "[Infinity, 1e999]", "data[1] is too large"),
        ("float64", f"[{10**400}]", "which float64 cannot hold"),
        ("float32", "[1, null]", "data[1] is null"),
        ("float32", "null", "data is null"),
        ("complex64", "null", "data is null"),
        ("float32", '["1.5"]', "data[0] is '1.5', where a number belongs"),
        ("float32", '["1j"]', "float32 cannot hold: it is complex"),
        ("float32", "[1, {}]", "data[1] is an object"),
        ("float32", "[1, [2]]", "data[1] is a list"),
        ("float32", "[true]", "data[0] is true, but the dtype is float32"),
        ("bool", "[2]", "data[0] is 2, which bool cannot hold"),
        ("int8", "[[1, 2], [3]]", "data[1] has 1 items, but inputs[0].data[0] is a list of 2"),
        ("int8", "[[1], 2]", "data[1] is not a list"),
        ("complex64", "[1, 2, 3]", "[re, im]"),
        ("complex64", "[[0, 0], [1, 1e39]]", "data[1][1] is 1e+39"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_value_is_named_by_its_position(http, dtype, data, message):
    detail = problem(identity(http, dtype, data), 422)
    assert detail.startswith("inputs[0].data")
    assert message in detail


@pytest.mark.parametrize(
    ("dtype", "data", "shape", "expected"),
    [
        ("int8", [1, 2, 3, 4], [2, 2], [[1, 2], [3, 4]]),
        ("int8", 5, [1, 1], [[5]]),
        ("int8", [1, 2], [2.0], [1, 2]),
        ("int8", [], [2, 0, 3], [[], []]),
        ("int8", [[], []], [2, 0, 3], [[], []]),
        ("complex64", [[1, 2], [3, 4]], [2, 1], [[[1, 2]], [[3, 4]]]),
    ],
)
def test_a_flat_list_takes_its_stated_shape(http, dtype, data, shape, expected):
    (output,) = answer(identity(http, dtype, data, f', "shape": {shape}'))["outputs"]
    assert output == {"dtype": dtype, "shape": shape, "data": expected}


@pytest.mark.parametrize("data", [[1, 2, 3], [[1, 2, 3], [4, 5, 6]], 1])
def test_data_must_agree_with_its_stated_shape(http, data):
    assert "stated shape is [3, 2]" in problem(
        identity(http, "int8", data, ', "shape": [3, 2]'), 422
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_bits_survive_a_trip_out_as_json_and_back(http, dtype):
    raw = np.random.default_rng(0).bytes(120 * dtype.itemsize)
    array = np.frombuffer(raw, NUMPY_DTYPES[dtype]).reshape(4, 5, 6).copy()
    if dtype.kind == "bool":
        array = array.view(np.uint8) > 127
    with np.errstate(invalid="ignore"):
        array[array != array] = 0  # JSON has one NaN.
    request = {"op": "Identity", "inputs": [{"dtype": dtype.name, "shape": array.shape}]}
    as_json = answer(http.post("/v1/execute", **framed(request, array, accept="*/*")))
    back = http.post("/v1/execute", **framed({"op": "Identity", "inputs": as_json["outputs"]}))
    assert unframed(back)[1] == array.tobytes()


@pytest.mark.parametrize("shape", [(70_001,), (2, 40_000), (5_000, 7), (1, 3, 33_000), (40_000, 0)])
def test_a_long_answer_is_nested_correctly(http, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    (output,) = answer(identity(http, "int32", array.tolist()))["outputs"]
    assert output["data"] == array.tolist()
