import itertools
import math

import numpy as np
import pytest

from compiler.errors import ProgramError
from tests.programs.tensors import check, tensor
from tests.reference import STRUCTURED
from tests.reference.errors import assert_same_bits
from tests.reference.formats import HALVES, numpy_dtype

SHAPES = [
    ((1, 1), (1, 1)),
    ((3, 5), (5, 7)),
    ((64, 32), (32, 64)),
    ((65, 33), (33, 129)),
    ((131, 3), (3, 67)),
    ((7, 517), (517, 5)),
    ((259, 1), (1, 2)),
    ((67,), (67,)),
    ((67,), (67, 35)),
    ((35, 67), (67,)),
    ((5, 3, 4), (5, 4, 2)),
    ((3, 17, 9), (9, 19)),
    ((17, 9), (3, 9, 19)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((9,), (2, 3, 9, 4)),
    ((2, 3, 4, 9), (9,)),
    ((0, 5), (5, 3)),
    ((3, 5), (5, 0)),
    ((3, 0), (0, 5)),
    ((0,), (0,)),
    ((0, 3, 4), (4, 2)),
]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_shapes(devices, left, right, dtype):
    check(devices, "MatMul", tensor(left, dtype), tensor(right, dtype, 1))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", STRUCTURED["MatMul"].dtypes)
def test_every_dtype(devices, dtype):
    check(devices, "MatMul", tensor((35, 37), dtype), tensor((37, 67), dtype, 1))


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"), [((), 67, 19, 35), ((), 32, 16, 64), ((3,), 5, 9, 7), ((), 1, 33, 9)]
)
def test_transposes(devices, batch, m, k, n, flip_a, flip_b):
    a = tensor((*batch, *((k, m) if flip_a else (m, k))), "float32")
    b = tensor((*batch, *((n, k) if flip_b else (k, n))), "float32", 1)
    check(devices, "MatMul", a, b, transpose_a=flip_a, transpose_b=flip_b)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int8", "complex64"])
def test_sizes_past_the_cache_blocks(cpu_engine, dtype):
    """Small whole numbers make every sum exact, in any order."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (301, 1103)).astype(float), rng.integers(-2, 3, (1103, 1061)) / 1
    dtype = numpy_dtype(dtype)
    got = cpu_engine.run("MatMul", a.astype(dtype), b.astype(dtype))
    assert np.array_equal(got, (a @ b).astype(np.int32).astype(dtype))


def test_a_special_value_spoils_only_its_own_row_or_column(devices):
    a, b = abs(tensor((35, 37), "float32")), abs(tensor((37, 67), "float32", 1))
    a[34, 36], a[7, 0], b[36, 66], b[0, 3] = math.inf, math.nan, math.inf, -math.inf
    check(devices, "MatMul", a, b)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_accumulate_in_float32(devices, dtype):
    a = np.ones((3, 4096), numpy_dtype(dtype))
    for got in devices.run_each("MatMul", a, a, transpose_b=True):
        assert (got == 4096).all()


@pytest.mark.parametrize("k", [200, 1000, 5000])
def test_small_terms_after_a_large_one_are_not_all_lost(devices, k):
    a = np.full((9, k), 2.0**-24, np.float32)
    a[:, 0] = 1
    check(devices, "MatMul", a, np.ones((k, 17), np.float32))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 2**23, 1), (3, 2**21, 2), (17, 2**18, 33)])
def test_a_long_sum_stays_within_64_epsilons(cpu_engine, m, k, n):
    a, b = np.full((m, k), 0.1, np.float32), np.ones((k, n), np.float32)
    got = cpu_engine.run("MatMul", a, b)
    np.testing.assert_allclose(got, float(a[0, 0]) * k, rtol=64 * 2.0**-23)


@pytest.mark.sweep
def test_a_long_sum_on_both_devices(devices):
    k = 2**16
    check(devices, "MatMul", np.full((17, k), 0.1, np.float32), np.ones((k, 33), np.float32))


def test_consumers_fuse_into_the_product(devices):
    shapes = {"a": (35, 19), "b": (19, 67), "bias": (67,), "gain": (35, 1)}
    inputs = {name: tensor(shapes[name], "int32", seed) for seed, name in enumerate(shapes)}
    a, b, bias, gain = inputs.values()
    text = "relu(a @ b + bias) * gain"
    assert_same_bits(devices.evaluate(text, inputs)[0], np.maximum(a @ b + bias, 0) * gain)
    assert devices.launch_counts(text, inputs) == devices.launch_counts("a @ b", {"a": a, "b": b})


@pytest.mark.parametrize(
    ("left", "right"), [((3, 4), (5, 3)), ((3, 1), (4, 3)), ((), (3,)), ((2, 3, 4), (3, 4, 5))]
)
def test_shapes_that_do_not_multiply_are_refused(devices, left, right):
    with pytest.raises(ProgramError):
        devices.run_each("MatMul", tensor(left, "float32"), tensor(right, "float32"))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_deep_product_with_few_results_is_shared_out(cpu_engine, transposed):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (30011, size)).astype(np.float32) for size in (5, 19))
    inputs, text = ({"a": a, "b": b}, "a.T @ b") if transposed else ({"a": a.T, "b": b}, "a @ b")
    assert np.array_equal(cpu_engine.evaluate(text, inputs), a.T @ b)


@pytest.mark.parametrize(("depth", "columns"), [(101, 33), (1603, 600)])
def test_a_row_has_the_same_bits_among_few_rows_as_among_many(cpu_engine, depth, columns):
    a, b = tensor((300, depth), "float32"), tensor((depth, columns), "float32", 1)
    whole = cpu_engine.run("MatMul", a, b)
    for rows in (2, 7, 18, 19):
        assert_same_bits(cpu_engine.run("MatMul", a[:rows], b), whole[:rows])
