"""On a GPU, a few rows times a matrix are one launch, whichever way the matrix lies."""

import ml_dtypes
import numpy as np
import pytest

from compiler.request import Operand, Program, Request

sweep = pytest.mark.sweep


@pytest.mark.parametrize("expr", ["x @ w", "x @ w.T", "w @ x[0]", "w.T @ x[0]"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_product_with_a_vector_is_one_launch(gpu_engine, expr, dtype):
    operands = Operand("x", dtype, (1, 4096)), Operand("w", dtype, (4096, 4096))
    assert len(gpu_engine.plan(Request(Program.of(expr=expr), operands), "sm_90").launches) == 1


def test_a_named_batch_of_a_few_rows_is_one_launch_with_a_large_matrix(gpu_engine):
    rows = Operand("x", "float16", (3, 2048), size_names=("B", None))
    request = Request(Program.of(expr="x @ w"), (rows, Operand("w", "float16", (2048, 2048))))
    assert len(gpu_engine.plan(request, "sm_90").launches) == 1


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        (1, 264, 40, np.float16),
        pytest.param(3, 131, 33, np.float32, marks=sweep),
        pytest.param(7, 130, 70, ml_dtypes.bfloat16, marks=sweep),
        pytest.param(2, 512, 2048, np.float32, marks=sweep),
        pytest.param(1, 16401, 260, np.float32, marks=sweep),
    ],
)
def test_few_rows_keep_the_bound_of_a_product(
    gpu_engine, monkeypatch, rows, depth, columns, dtype, is_turned
):
    monkeypatch.setattr("compiler.backends.nvptx.matmul.thin.LARGE_B", 0)
    random = np.random.default_rng(depth)
    x, w, bias = (
        random.random(n).astype(dtype) for n in [(rows, depth), (depth, columns), columns]
    )
    w[-1, 0] = np.inf  # A thread that repeats a load past the end must not add it, even times 0.
    inputs = {"x": x, "w": np.ascontiguousarray(w.T) if is_turned else w, "bias": bias}
    found = gpu_engine.evaluate(f"x @ w{'.T' * is_turned} + bias", inputs, "gpu")
    exact = x.astype(float) @ w.astype(float) + bias.astype(float)
    bound = max(64 * 2.0**-23, float(ml_dtypes.finfo(dtype).eps))
    np.testing.assert_allclose(found.astype(float), exact, bound)
