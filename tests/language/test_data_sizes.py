"""Sizes that data decides: as results, and as inputs to more work."""

import numpy as np
import pytest

from compiler.errors import ProgramError
from compiler.request import Program
from service.engine.answers import describe_compiled
from tests.both_devices import as_tuple, request_for
from tests.language.oracle import assert_agrees, by_numpy, used_by

INPUTS = {
    "x": np.array([3.0, -1, 4, -1, 5, -9, 2]),
    "i": np.array([2, 0, 3, 3, 1]),
    "A": np.arange(20.0).reshape(4, 5) - 6,
}
RESULTS = [
    "x[x > 0], x.sum(), x[x > 9]",
    "A[A[:, 0] > 0], A[:, A[0] < -3], A[: i[0], : i[2]], np.nonzero(A > 7)[1]",
]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("text", RESULTS)
def test_a_result_has_its_true_shape_whether_or_not_it_is_kept(gpu_engine, device, text):
    inputs = used_by(text, INPUTS)
    expected = by_numpy(text, inputs)
    assert_agrees(gpu_engine.evaluate(text, inputs, device), expected)
    kept = as_tuple(gpu_engine.evaluate(text, inputs, device, keep=True))
    assert_agrees(tuple(x.numpy() for x in kept), expected)


def test_a_result_holds_no_memory_of_its_bound(engine):
    found = engine.evaluate("x[x < 3]", {"x": np.arange(2.0**16)})
    assert found.tolist() == [0, 1, 2] and found.base is None


def test_a_compile_answer_gives_null_and_the_bound(engine):
    compiled = engine.compile(request_for(Program.of(expr="A[A[:, 0] > 0]"), {"A": INPUTS["A"]}))
    expected = {"dtype": "float64", "shape": (None, 5), "bound": (4, 5)}
    assert describe_compiled(compiled)["outputs"] == [expected]


def test_an_assertion_fails_even_if_the_result_is_empty(engine):
    with pytest.raises(ProgramError, match=r"line 1.*assertion fails"):
        engine.evaluate("assert x.sum() > 99\nx[x > 99]", {"x": INPUTS["x"]})


def test_export_refuses_such_a_result_by_name(engine):
    with pytest.raises(ProgramError, match="output 0 has a size that data decides"):
        engine.export("x[x > 0]", {"x": INPUTS["x"]})


def test_over_http(client, http):
    x = INPUTS["x"]
    assert_agrees(client.evaluate("x[x > 0]", {"x": x}), x[x > 0])
    kept = client.evaluate("x[x < 0]", {"x": x}, keep=True)
    assert kept.shape == (3,) and kept.numpy().tolist() == [-1, -1, -9]
    body = {"expr": "x[x > 3]", "dtype": "float32", "inputs": [{"name": "x", "data": x.tolist()}]}
    expected = {"dtype": "float32", "shape": [2], "data": [4, 5]}
    assert http.post("/v1/execute", json=body).json()["outputs"] == [expected]
