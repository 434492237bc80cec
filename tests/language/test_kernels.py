"""Numerical kernels give NumPy's results and leave NumPy's arguments."""

import numpy as np
import pytest

from tests.language.kernels import KERNELS
from tests.language.oracle import assert_agrees

pytestmark = pytest.mark.sampled

# Past this size, loops are cut into strips and shared among threads. NumPy is slow on some.
LARGE = dict.fromkeys(KERNELS, 70) | {"couple_neighbours": 13, "relax_until_steady": 30}
LARGE |= {"filter_rows": 700, "alternating_sweeps": 150, "sieve": 10**5, "diffuse_3d": 40}
BY_DEFAULT = ("filter_rows", "column_solver", "eliminate", "best_folding", "swap_buffers", "sieve")


def check(jit, name, size):
    function, arguments = KERNELS[name]
    ours, theirs = arguments(size), arguments(size)
    got, expected = jit(function)(*ours), function(*theirs)
    assert (got is None) == (expected is None)
    results = [(got, expected)] * (expected is not None)
    for one, other in (*results, *zip(ours, theirs, strict=True)):
        # Solvers magnify the rounding of sums that are taken in another order.
        assert_agrees(one, other, 100 * np.finfo(float).eps)


def cases(names):
    return [x if x in names else pytest.param(x, marks=pytest.mark.sweep) for x in KERNELS]


@pytest.mark.parametrize("name", KERNELS)
def test_a_small_kernel(engine, name):
    check(engine.jit, name, 9)


@pytest.mark.parametrize("name", cases(BY_DEFAULT))
def test_a_large_kernel(engine, name):
    check(engine.jit, name, LARGE[name])


@pytest.mark.parametrize("name", cases(BY_DEFAULT[2:]))
def test_a_kernel_on_a_gpu(gpu_engine, name):
    check(lambda function: gpu_engine.jit(function, device="gpu"), name, 5)
