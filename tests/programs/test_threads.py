"""The same request gives the same bits, whatever the number of threads."""

import pytest

from service.devices.cpu import CpuDevice
from service.engine import Engine
from tests.both_devices import as_tuple
from tests.programs.tensors import tensor
from tests.reference.errors import assert_same_bits

POOL = "ksize=3, strides=1, padding='SAME'"


@pytest.fixture(scope="module")
def engines():
    first = Engine(cpu=CpuDevice(threads=1))
    return [first, *(Engine(cpu=CpuDevice(threads=n), cache=first.cache) for n in (2, 3, 7))]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("sin(x * 1e4) + x", (2_000_003,)),
        ("sum(x)", (4_000_037,)),
        ("sum(x, axis=0), mean(x, axis=1)", (1531, 2049)),
        ("sum(x, axis=0)", (1_000_003, 3)),
        ("sum(x, axis=1), prod(1 + x / 999, axis=1)", (3, 1_000_003)),
        ("cumsum(x)", (1_000_003,)),
        ("cumsum(x, axis=0), cumprod(1 + x / 999, axis=0)", (200_003, 3)),
        ("UnsortedSegmentSum(x, Cast(abs(x) * 99, to='int32'), num_segments=999)", (1_000_003,)),
        ("softmax(x)", (1031, 2049)),
        ("matmul(x, x, transpose_b=True)", (389, 1531)),
        ("matmul(x, x, transpose_a=True)", (200_003, 5)),
        (f"max_pool_grad(x, x, max_pool(x, {POOL}), {POOL})", (4, 67, 67, 33)),
    ],
)
def test_the_thread_count_changes_no_bits(engines, text, shape):
    inputs = {"x": tensor(shape, "float32")}
    first, *others = (as_tuple(engine.evaluate(text, inputs, "cpu")) for engine in engines)
    for outputs in others:
        for got, expected in zip(outputs, first, strict=True):
            assert_same_bits(got, expected)
