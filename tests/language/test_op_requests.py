"""Ops with no operands, any number of them, indices, or several results, through each interface."""

import shlex

import numpy as np
import pytest

CASES = [
    ("Range", [], {"limit": 3}, [[0, 1, 2]], "float32"),
    ("ConcatV2", [[1.5], [2.5], [3.5, 4.5]], {}, [[1.5, 2.5, 3.5, 4.5]], "float32"),
    ("Pack", [[1.5]], {"axis": 1}, [[[1.5]]], "float32"),
    ("GatherV2", [[1.5, 2.5, 3.5], [2, 0]], {}, [[3.5, 1.5]], "float32"),
    ("GatherV2", [[1.5, 2.5, 3.5], 1], {}, [2.5], "float32"),
    ("OneHot", [[1, 0], 5, 0], {"depth": 2}, [[[0, 5], [5, 0]]], "float32"),
    ("SelectV2", [[True, False], [1.5, 2.5], 0], {}, [[1.5, 0]], "float32"),
    ("Split", [[1.5, 2.5]], {"num_split": 2}, [[1.5], [2.5]], "float32"),
]
each_case = pytest.mark.parametrize(("op", "inputs", "attrs", "outputs", "dtype"), CASES)


@each_case
def test_over_http(http, op, inputs, attrs, outputs, dtype):
    body = {"op": op, "dtype": dtype, "attrs": attrs, "inputs": [{"data": x} for x in inputs]}
    answer = http.post("/v1/execute", json=body).json()
    assert [(x["dtype"], x["data"]) for x in answer["outputs"]] == [(dtype, x) for x in outputs]


@each_case
def test_on_the_command_line(cli, op, inputs, attrs, outputs, dtype):
    words = [*map(str, inputs), *(f"{name}={value}" for name, value in attrs.items())]
    cli(shlex.join(["run", op, *words, "--dtype", dtype, "--device", "cpu", "-o", "out.npz"]))
    with np.load("out.npz") as saved:
        assert [(x.dtype.name, x.tolist()) for x in saved.values()] == [(dtype, x) for x in outputs]


def test_indices_in_an_expression_keep_their_own_dtype(http, cli):
    inputs = [{"name": "x", "data": [1.5, 2.5]}, {"name": "i", "data": [1, 1]}]
    for expr in ("take(x, i)", "x.take(i)", "Gather(x, i)", "x[i]"):
        body = {"expr": expr, "dtype": "float32", "inputs": inputs}
        assert http.post("/v1/execute", json=body).json()["outputs"][0]["data"] == [2.5, 2.5]
    assert "2.5" in cli("run x[i] x=[1.5,2.5] i=[1] --dtype float32 --device cpu")


def test_a_compile_request_lists_no_operands(http):
    body = {"op": "GatherV2", "dtype": "float16", "shape": [4]}
    answer = http.post("/v1/compile", json=body).json()
    assert [x["dtype"] for x in answer["inputs"]] == ["float16", "int64"]
