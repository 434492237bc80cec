"""CPU kernels touch no byte outside their buffers. The interpreter checks the GPU's as it runs."""

import functools

import pytest

from service.devices.buffers import pool
from service.engine import Engine
from tests.both_devices import as_tuple
from tests.programs.fences import fenced
from tests.programs.ordering_cases import MAKERS, case
from tests.programs.random_programs import random_program
from tests.programs.tensors import tensor
from tests.reference.errors import assert_same_bits

_POOL = "ksize=3, strides=2, padding='SAME'"
_PLANAR_POOL = "ksize=[2, 3], strides=1, padding=1, data_format='NCHW'"


@pytest.fixture
def check(monkeypatch):
    engine = Engine()

    def check(text, inputs):
        expected = as_tuple(engine.evaluate(text, inputs, "cpu"))
        for at_end in (True, False):
            allocate = functools.partial(fenced, at_end=at_end)
            monkeypatch.setattr(pool, "allocate", allocate)
            placed = {name: allocate(x.shape, x.dtype) for name, x in inputs.items()}
            for name, x in inputs.items():
                placed[name][...] = x
            outputs = as_tuple(engine.evaluate(text, placed, "cpu"))
            for got, unfenced in zip(outputs, expected, strict=True):
                assert_same_bits(got, unfenced)

    return check


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "complex128"])
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("x * y, x == y", [((1,), (1,)), ((67,), ()), ((5, 3), (3,)), ((67, 2), (67, 1))]),
        ("sum(x * y, axis=-1)", [((67, 3), (3,)), ((3, 67), (3, 1)), ((2, 9001), ())]),
        ("sum(x * y, axis=0)", [((67, 3), (3,)), ((3, 67), (3, 1)), ((9001, 2), ())]),
        ("x @ y", [((7, 5), (5, 3)), ((35, 67), (67,)), ((9,), (2, 9, 67))]),
        ("matmul(x, y, transpose_a=True, transpose_b=True)", [((19, 7), (35, 19))]),
    ],
    ids=["map", "rows", "columns", "product", "transposed"],
)
def test_two_operands(check, text, shapes, dtype):
    for left, right in shapes:
        check(text, {"x": tensor(left, dtype), "y": tensor(right, dtype, 1)})


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("attrs", [_POOL, _PLANAR_POOL])
def test_pooling(check, attrs, dtype):
    text = f"p = max_pool(x, {attrs})\np, max_pool_grad(x, p, p, {attrs})"
    for shape in [(1, 1, 1, 1), (2, 5, 7, 3), (1, 3, 6, 35)]:
        check(text, {"x": tensor(shape, dtype)})


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.sweep) for s in range(3, 9))]
)
@pytest.mark.parametrize("op", MAKERS)
def test_an_ordering_op(check, op, seed):
    operands, attrs = case(op, seed)
    inputs = dict(zip("xyz", operands, strict=False))
    arguments = [*inputs, *(f"{name}={value!r}" for name, value in attrs.items())]
    check(f"{op}({', '.join(arguments)})", inputs)


def test_long_scans_and_merges(check):
    check("cumsum(x), sort(x)", {"x": tensor((600_011,), "float32")})


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(10, 300))]
)
def test_a_random_program(check, seed):
    text, inputs, _ = random_program(seed)
    check(text, inputs)
