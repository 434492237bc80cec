import numpy as np
import pytest

from compiler.errors import ProgramError
from tests.programs.tensors import tensor
from tests.reference import REFERENCES
from tests.reference.errors import assert_within_bound
from tests.reference.formats import ALL


def check(devices, op, dtype, *shapes):
    operands = [tensor(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    if op == "SelectV2":
        operands[0] = tensor(shapes[0], "bool")
    assert_within_bound(REFERENCES[op][dtype], operands, devices.run(op, *operands))


PAIRS = [
    ((), ()),
    ((), (1,)),
    ((), (1031,)),
    ((37, 19), ()),
    ((1, 1), (5, 1, 7)),
    ((33, 64), (64,)),
    ((33, 67), (67,)),
    ((1500, 3), (3,)),
    ((1500, 2), (1500, 1)),
    ((5, 1031), (5, 1)),
    ((48, 1), (1, 80)),
    ((41, 1), (1, 7)),
    ((3, 5, 8, 8), (5, 1, 1)),
    ((3, 1, 7, 1), (1, 5, 1, 9)),
    ((4, 9, 32), (4, 1, 32)),
    ((2, 1) * 6, (1, 2) * 6),
    ((1,) * 15 + (3,), (2,) + (1,) * 15),
    ((0,), ()),
    ((0, 3), (3,)),
    ((4, 1), (0,)),
    ((2, 0, 1), (1, 5)),
]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_two_operands(devices, dtype, left, right):
    check(devices, "Sub", dtype, left, right)


def test_sixteen_axes_that_cannot_be_collapsed(devices):
    check(devices, "Sub", "int32", (2, 1) * 8, (1, 2) * 8)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(30))
def test_three_operands_of_random_shapes(devices, seed):
    rng = np.random.default_rng(seed)
    full = rng.choice([1, 2, 3, 4, 5, 16, 17], rng.integers(1, 7))
    while full.prod() > 20_000:
        full = full[1:]
    shapes = [
        tuple(np.where(rng.random(len(full)) < 0.6, full, 1)[rng.integers(2) :].tolist())
        for _ in range(3)
    ]
    check(devices, "SelectV2", ALL[seed % len(ALL)], *shapes)


@pytest.mark.parametrize(("left", "right"), [((300_001, 3), (3,)), ((701, 1), (1, 1501))], ids=str)
def test_a_broadcast_large_enough_for_threads(cpu_engine, left, right):
    x, y = tensor(left, "float32"), tensor(right, "float32", 1)
    assert np.array_equal(cpu_engine.run("Sub", x, y), x - y)


def test_outputs_of_different_shapes(devices):
    x, y, z = tensor((7, 1), "float32"), tensor((33,), "float32", 1), tensor((0, 1), "float32")
    outputs = devices.evaluate("x + y, -x, y * y, z * y, x", {"x": x, "y": y, "z": z})
    for got, expected in zip(outputs, [x + y, -x, y * y, z * y, x], strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(("left", "right"), [((3,), (4,)), ((0,), (2,)), ((2, 3), (3, 2))])
def test_shapes_that_do_not_broadcast_are_named(devices, left, right):
    with pytest.raises(ProgramError) as raised:
        devices.run("AddV2", tensor(left, "float32"), tensor(right, "float32"))
    assert str(list(left)) in str(raised.value) and str(list(right)) in str(raised.value)
