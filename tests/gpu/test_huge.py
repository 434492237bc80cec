"""Plans for more than 2^31 elements, of which the interpreter runs the first and last blocks."""

import numpy as np
import pytest

from compiler import pipeline
from compiler.errors import LimitError
from compiler.request import Operand, Program, Request
from tests.compiler.plans import built
from tests.ptx import SparseRun

RANDOM = np.random.default_rng(0).integers(-100, 100, 2**16, np.int8)


def planned(expr, *shapes):
    operands = tuple(
        Operand(name, "int8", shape) for name, shape in zip("xy", shapes, strict=False)
    )
    return pipeline.plan(Request(Program.of(expr=expr), operands), "sm_90")


def run_ends(expr, *shapes):
    """Each input ends as RANDOM does. Returns a function from a count to the output's end."""
    plan = planned(expr, *shapes)
    run = SparseRun(plan, built(plan).ptx)
    for buffer in run.inputs:
        buffer.write(RANDOM[-buffer.size :], max(0, buffer.size - len(RANDOM)))
    run.launch([0, -2, -1])
    (output,) = run.outputs
    return lambda count: output.read(np.int8, count, output.size - count)


def last(*shape):
    return RANDOM[-np.prod(shape) :].reshape(shape)


@pytest.mark.parametrize("count", [2**31 - 1, 2**31 + 5, 2**32 + 8197])
def test_a_map(count):
    np.testing.assert_array_equal(run_ends("-x", (count,))(5000), -last(5000))


@pytest.mark.parametrize("columns", [3, 48])
@pytest.mark.parametrize("elements", [2**31 - 2**20 - 1, 2**31, 2**33])
def test_a_broadcast(elements, columns):
    end = run_ends("x + y", (elements // columns, columns), (columns,))
    np.testing.assert_array_equal(end(50 * columns), (last(50, columns) + last(columns)).ravel())


def test_a_broadcast_output_of_small_inputs():
    end = run_ends("x - y", (70_001, 1), (65_535,))
    np.testing.assert_array_equal(end(3000), last(1) - last(3000))


def test_row_sums():
    end = run_ends("Sum(x, axis=1)", (2**26 + 3, 67))
    np.testing.assert_array_equal(end(5), last(5, 67).sum(1, np.int8))


def test_column_maxima():
    end = run_ends("max(x, axis=1)", (2**23 + 1, 20, 32))
    np.testing.assert_array_equal(end(64), last(2, 20, 32).max(1).ravel())


def test_matmul():
    end = run_ends("x @ y", (2**28 + 3, 17), (17, 24))
    np.testing.assert_array_equal(end(5 * 24), (last(5, 17) @ last(17, 24)).ravel())


def test_pooling():
    end = run_ends('max_pool(x, ksize=2, strides=2, padding="VALID")', (2**26 + 1, 4, 4, 16))
    np.testing.assert_array_equal(end(64), last(2, 2, 2, 2, 16).max((1, 3)).ravel())


def test_a_grid_that_no_gpu_can_launch_is_refused():
    with pytest.raises(LimitError, match="blocks in one launch"):
        planned("x @ y", (2**32, 2, 2), (2**32, 2, 17))
