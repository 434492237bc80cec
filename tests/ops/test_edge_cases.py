"""Inputs on which other kernel compilers went wrong. The expected values are model-computed."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.reference import REFERENCES
from tests.reference.errors import assert_same_bits
from tests.reference.formats import join, numpy_dtype, ordinal

CASES = json.loads(Path(__file__).with_name("edge_cases.json").read_text())


def as_array(tensor):
    dtype = numpy_dtype(tensor["dtype"])
    if dtype.kind in "biu":
        return np.array(tensor["data"], dtype).reshape(tensor["shape"])
    numbers = np.array(tensor["data"], object).astype(np.float64)
    return (
        (join(*numbers.T) if dtype.kind == "c" else numbers).astype(dtype).reshape(tensor["shape"])
    )


def assert_close(got, expected, ulps):
    if not ulps:
        return assert_same_bits(got, expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    for part in (np.real, np.imag):
        assert abs(ordinal(part(got)) - ordinal(part(expected))).max() <= ulps


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


@named([case for case in CASES if "expr" in case])
def test_edge_case_of_an_expression(devices, case):
    inputs = {x["name"]: as_array(x) for x in case["inputs"]}
    for (got,) in devices.evaluate_each(case["expr"], inputs):
        assert_close(got, as_array(case["expected"]), case["ulps"])


@pytest.mark.parametrize("copies", [1, 1031], ids=["as-is", "tiled"])
@named([case for case in CASES if "op" in case])
def test_edge_case(devices, case, copies):
    *inputs, expected = arrays = [as_array(x) for x in [*case["inputs"], case["expected"]]]
    if copies > 1 and expected.ndim == 1:
        *inputs, expected = (np.resize(x, 4 * copies + 1) for x in arrays)
    elif copies > 1 and case["op"] in REFERENCES:
        *inputs, expected = (np.stack([x] * copies) for x in arrays)
    elif copies > 1:
        *inputs, expected = (np.concatenate([x] * copies) for x in arrays)
    for got in devices.run_each(case["op"], *inputs, **case["attrs"]):
        assert_close(got, expected, case["ulps"])
