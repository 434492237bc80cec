"""The CPU's schedules at each size where they change, for registers of each width.

The values are small whole numbers, so every order of adding them is exact.
"""

import functools

import numpy as np
import pytest

from compiler.backends.cpu.backend import CpuBackend
from compiler.backends.cpu.processor import detect
from service.devices.buffers import pool
from service.engine import Engine
from tests.compiler.plans import use_backend
from tests.programs.fences import fenced
from tests.reference.errors import assert_same_bits
from tests.reference.formats import numpy_dtype

DTYPES = ["int8", "float16", "float32", "complex128"]
SOME_LENGTHS = [2, 3, 6, 8, 9, 21, 33, 67, 130, 257]


def _cases():
    """The native width with every dtype, and each other width with one."""
    native = detect().vector_bytes
    for vector_bytes in (16, 32, 64):
        for turn, dtype in enumerate(DTYPES):
            is_quick = vector_bytes == native or turn == vector_bytes // 32
            yield pytest.param(vector_bytes, dtype, marks=() if is_quick else pytest.mark.sweep)


pytestmark = pytest.mark.parametrize(("vector_bytes", "dtype"), list(_cases()))
lengths = pytest.mark.parametrize(
    "lengths",
    [SOME_LENGTHS, pytest.param([*range(2, 132), 255, 256, 511, 513], marks=pytest.mark.sweep)],
    ids=["some", "all"],
)


@pytest.fixture
def evaluate(monkeypatch, vector_bytes):
    """LLVM joins or splits registers to suit, so any width runs anywhere."""
    processor = detect()
    if vector_bytes != processor.vector_bytes:
        processor = processor._replace(vector_bytes=vector_bytes, has_avx512=False)
    use_backend(monkeypatch, CpuBackend(processor))
    monkeypatch.setattr(pool, "allocate", functools.partial(fenced, at_end=True))
    engine = Engine()
    return lambda text, **inputs: engine.evaluate(text, inputs, "cpu")


def whole_numbers(shape, dtype):
    rng, array = np.random.default_rng(shape), fenced(shape, numpy_dtype(dtype), at_end=True)
    array[...] = rng.integers(1, 6, shape)
    if array.dtype.kind == "c":
        array.imag = rng.integers(1, 6, shape)
    return array


def wide(x):
    return x.astype({"i": np.int64, "f": np.float64, "c": np.complex128}[x.dtype.kind])


@lengths
def test_broadcasts_along_rows(evaluate, dtype, lengths):
    for length in lengths:
        rows = 20_000 // length + 1
        x, y, z = (whole_numbers(s, dtype) for s in [(2, rows, length), (2, 1, length), (rows, 1)])
        assert_same_bits(evaluate("x * y + z", x=x, y=y, z=z), x * y + z)


@lengths
def test_sums_of_rows(evaluate, dtype, lengths):
    for length in lengths:
        rows = 9000 // length + 67
        x, y, z = (whole_numbers(s, dtype) for s in [(rows, length), (length,), (rows,)])
        expected = ((wide(x) * y).sum(axis=1) + z).astype(dtype)
        assert_same_bits(evaluate("Sum(x * y, axis=1) + z", x=x, y=y, z=z), expected)


@lengths
def test_several_passes_over_rows(evaluate, dtype, lengths):
    text = "d = Sum(x, axis=1, keepdims=True) + x\ntotal = Sum(d, axis=1, keepdims=True)\ntotal + d"
    for length in lengths:
        x = whole_numbers((131, length), dtype)
        d = wide(x).sum(axis=1, keepdims=True) + x
        with np.errstate(over="ignore"):
            expected = (d.sum(axis=1, keepdims=True) + d).astype(dtype)
        assert_same_bits(evaluate(text, x=x), expected)


def test_sums_down_wide_columns(evaluate, dtype):
    for shape in [(1, 7, 600), (3, 19, 2051), (1, 523, 1029), (1, 3, 140_003)]:
        x, y = whole_numbers(shape, dtype), whole_numbers((shape[1], 1), dtype)
        expected = (wide(x) * y).sum(axis=1).astype(dtype)
        assert_same_bits(evaluate("Sum(x * y, axis=1)", x=x, y=y), expected)


@pytest.mark.sampled(every=2)
def test_products_around_a_tile(evaluate, dtype):
    for columns in (3, 15, 17, 64, 65, 131, 517):
        a, b = whole_numbers((13, 101), dtype), whole_numbers((101, columns), dtype)
        expected = (wide(a) @ wide(b)).astype(dtype)
        assert_same_bits(evaluate("a @ b", a=a, b=b), expected)
        flipped = np.ascontiguousarray(b.T)
        assert_same_bits(evaluate("matmul(a, b, transpose_b=True)", a=a, b=flipped), expected)


def test_a_gather_from_a_table_of_any_size(evaluate, dtype):
    """The smallest are held in registers."""
    for size in (2, 16, 17, 32, 33, 64, 65, 255, 256, 257):
        table = whole_numbers((size,), dtype)
        indices = np.random.default_rng(0).integers(-size, size, 1001)
        assert_same_bits(evaluate("table[i]", table=table, i=indices), table[indices])


@pytest.mark.parametrize(("terms", "axis"), [(3, 2), (24, 2), (3, 1)])
def test_sums_over_pairs_of_points(evaluate, dtype, terms, axis):
    a, b = (whole_numbers((points, terms), dtype) for points in (7, 83))
    total = (wide(a)[:, None] * wide(b)).sum(axis).astype(dtype)
    assert_same_bits(evaluate(f"Sum(a[:, None] * b, axis={axis})", a=a, b=b), total)


def test_columns_are_interleaved(evaluate, dtype):
    for columns, rows in [(2, 8), (2, 67), (3, 2500), (4, 33)]:
        x, y = (whole_numbers(s, dtype) for s in [(3, columns, rows), (rows, columns)])
        got = evaluate("transpose(x, [0, 2, 1]) + y", x=x, y=y)
        assert_same_bits(got, x.transpose(0, 2, 1) + y)
