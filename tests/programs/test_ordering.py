"""Scans, sorts and scatters, against their references on both devices."""

import math

import numpy as np
import pytest

from compiler.errors import ProgramError
from compiler.request import Program
from service.engine import Engine
from tests.both_devices import as_tuple, request_for
from tests.gpu.engines import on_each_device
from tests.programs.ordering_cases import MAKERS, OrderingCases, case, random_chain
from tests.programs.tensors import check, tensor
from tests.reference.errors import assert_same_bits

sweep = pytest.mark.sweep


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=sweep) for seed in range(quick, total))]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("seed", seeds(2, 45))
@pytest.mark.parametrize("op", MAKERS)
def test_an_op_matches_its_reference(devices, op, seed):
    operands, attrs = case(op, seed)
    check(devices, op, *operands, **attrs)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "attrs"),
    [
        ("Cumsum", "float32", (600_001,), {}),
        pytest.param("Cummax", "int16", (200_001, 3), {}, marks=sweep),
        pytest.param("Cumprod", "complex64", (2, 4500), {"axis": 1}, marks=sweep),
        ("Sort", "float32", (33_001,), {}),
        pytest.param("ArgSort", "float64", (2, 4501), {}, marks=sweep),
        ("TopKV2", "float32", (2, 9001), {"k": 3}),
        pytest.param("Cumprod", "float64", (600_001,), {}, marks=sweep),
        pytest.param("Cumsum", "complex128", (3, 1100, 70), {"axis": 1}, marks=sweep),
        pytest.param("Sort", "uint8", (2, 140_001), {}, marks=sweep),
        pytest.param("ArgSort", "float16", (70_001,), {"descending": True}, marks=sweep),
        pytest.param("TopKV2", "int64", (200_001,), {"k": 20}, marks=sweep),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_long_axis(devices, op, dtype, shape, attrs):
    cases = OrderingCases(np.random.default_rng(0), dtype)
    x = tensor(shape, dtype) if op.startswith("Cum") else cases.tied(shape)
    check(devices, op, 1 + x / 100 if op == "Cumprod" else x, **attrs)


_FUSED = [
    ("np.cumsum(x.T.ravel() * 3) + (x + y).T.ravel()", 1),
    ("np.cumsum(np.cumsum(x, 1) - y, 1) * x, np.maximum.accumulate(x, 1)", 1),
    ("np.cumsum(np.cumsum(x, 0), 1)", 2),
    ("y[np.cumsum(np.ones_like(x), 1) - 1]", 1),
    ("np.cumsum((x + y).reshape(-1, 2), 0).reshape(x.shape) - y", None),
    ("np.sort((x * y).ravel()).reshape(x.shape) + y", None),
    ("x.ravel()[np.argsort((x + y).ravel(), stable=True)]", None),
    ("np.sort(x[::-1, ::2] - 1, 1)[:, :3], np.sort(x, 0)", None),
    ("np.searchsorted(np.cumsum(abs(y)), x * 9)", None),
    ("z = x * 2\nnp.add.at(z, (x % 3, y), x + y)\nz, z, z.T + 1", None),
    ("z = np.zeros_like(x)\nz[x[:, 0] % 3] = x[::-1] * y\nz", None),
    ("z = x\nfor i in range(3):\n    z = np.sort(np.cumsum(z, 1) % 7, 0)\nz", None),
]


def _fused_inputs(shape):
    rng = np.random.default_rng(0)
    return {"x": rng.integers(-9, 9, shape), "y": rng.integers(-6, 6, shape[-1])}


def _by_numpy(text, inputs):
    *steps, last = text.splitlines()
    names = {"np": np} | inputs
    exec("\n".join(steps), names)
    return as_tuple(eval(last, names))


@pytest.mark.parametrize(
    "shape", [(19, 22), *(pytest.param(x, marks=sweep) for x in [(3, 6), (90, 400), (5, 14_000)])]
)
@pytest.mark.parametrize(("text", "launches"), _FUSED, ids=range(len(_FUSED)))
def test_work_around_them_fuses(devices, text, launches, shape):
    inputs = _fused_inputs(shape)
    for got, expected in zip(devices.evaluate(text, inputs), _by_numpy(text, inputs), strict=True):
        assert_same_bits(got, expected)
    if launches and shape[0] == 19:
        assert devices.launch_counts(text, inputs) == [launches] * 2


@pytest.mark.parametrize("named", [pytest.param(False, marks=sweep), True])
@pytest.mark.parametrize(
    "text",
    [
        text if at in (0, 9) else pytest.param(text, marks=sweep)
        for at, (text, _) in enumerate(_FUSED)
    ],
    ids=range(len(_FUSED)),
)
def test_one_plan_serves_many_shapes(text, named):
    engine = Engine()
    for shape in [(5, 8), (7, 10), (300, 6), (4, 150_002), (3, 170_000), (9, 40), (20_001, 30)]:
        inputs = _fused_inputs(shape)
        request = request_for(Program.of(expr=text), inputs)
        names = [("rows", "columns"), ("columns",)] if named else [(), ()]
        operands = [x._replace(size_names=y) for x, y in zip(request.operands, names, strict=True)]
        request = request._replace(operands=tuple(operands))
        assert engine.plan(request, "sm_80").launches
        outputs = engine.execute(request, list(inputs.values()), "cpu").outputs
        for got, expected in zip(outputs, _by_numpy(text, inputs), strict=True):
            assert_same_bits(got, expected)


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_a_random_chain(devices, seed):
    text, inputs, expected = random_chain(seed, 9000 if seed % 4 == 3 else 100)
    assert_same_bits(*devices.evaluate(text, inputs), expected)


@pytest.mark.parametrize("seed", seeds(0, 60))
def test_a_random_chain_of_large_tensors(seed):
    text, inputs, expected = random_chain(100 + seed, 600_000)
    assert_same_bits(Engine().evaluate(text, inputs, "cpu"), expected)


@pytest.mark.parametrize("shape", [(4_000_000,), (20_000, 300)])
def test_a_sums_error_does_not_grow_with_its_length(shape):
    x = np.full(shape, 0.1, np.float32)
    exact = np.cumsum(x, 0, np.float64)
    assert np.max(abs(Engine().run("Cumsum", x) - exact) / exact) < 16 * np.finfo(np.float32).eps


def test_a_product_is_not_lost_where_some_of_its_factors_overflow(devices):
    x = np.array([[1e-30, 1e30, 1e30, 1e-20, 1], [0, 1e30, 1e30, 1e30, 1e30]], np.float32)
    check(devices, "Cumprod", x, axis=1)


def test_a_sum_keeps_infinities_and_the_sign_of_zero(devices):
    x = np.array([[-0.0, -0.0, 1, np.inf, 1, -np.inf, 1]], np.float32).repeat(9, 1)
    with np.errstate(invalid="ignore"):
        assert_same_bits(devices.run("Cumsum", x, axis=1), np.cumsum(x, 1))


def test_a_small_k_sorts_little_of_its_row():
    request = request_for(Program.of("TopKV2", attrs={"k": 10}), [np.empty(10**7, np.float32)])
    launches = Engine().plan(request, "host").launches
    assert {(x.entry[:4], x.grid[0]) for x in launches if x.entry[:4] in ("sort", "merg")} == {
        ("sort", 1)
    }


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=sweep), "float32"])
@pytest.mark.parametrize(("rows", "columns"), [(7, ()), (90_000, ()), (3000, (70,)), (3, (9000,))])
def test_repeated_indices_add_as_numpy_does(rows, columns, dtype):
    count = 200_000 // math.prod(columns)
    x, updates = tensor((rows, *columns), dtype), tensor((count, *columns), dtype, 1)
    indices = np.random.default_rng(0).integers(-rows, rows, (count, 1))
    got = Engine().run("TensorScatterAdd", x, indices, updates)
    np.add.at(x, indices[:, 0], updates)
    assert_same_bits(got, x)


@sweep
def test_more_updates_than_one_launch_takes():
    ids = np.random.default_rng(0).integers(0, 99, 2**24 + 5, np.int8)
    got = Engine().run("UnsortedSegmentSum", ids.astype(np.int32), ids, num_segments=99)
    np.testing.assert_array_equal(got, np.bincount(ids) * np.arange(99))


@on_each_device
@pytest.mark.parametrize(("shape", "index"), [((5,), 5), ((5, 40), -6), ((5,), 2**32)])
def test_an_index_out_of_range_is_an_error(devices, device, shape, index):
    x, indices = tensor(shape, "float32"), np.zeros((37, 1), np.int64)
    indices[-1] = index
    with pytest.raises(ProgramError, match="out of range"):
        devices.engine.run("TensorScatterAdd", x, indices, x[0], device=device)
    with pytest.raises(ProgramError, match="out of range"):
        ids = abs(indices[-5:, 0])
        devices.engine.run("UnsortedSegmentSum", x, ids, num_segments=5, device=device)


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "words"),
    [
        ("Cumsum", [np.ones(3)], {"axis": 1}, "out of range"),
        ("Sort", [np.ones(3, complex)], {}, "does not take complex128"),
        ("TopKV2", [np.ones(3)], {"k": 4}, "from 0 to 3"),
        ("SearchSorted", [np.ones((2, 2)), np.ones(2)], {}, "a vector"),
        ("TensorScatterAdd", [np.ones(3), np.ones((2, 2), int), np.ones(2)], {}, "too many"),
        ("TensorScatterAdd", [np.ones(3), np.ones((2, 1), int), np.ones(3)], {}, "broadcast"),
        ("TensorScatterAdd", [np.ones(0), np.ones((2, 1), int), np.ones(2)], {}, "empty"),
        ("UnsortedSegmentSum", [np.ones(3), np.ones(2, int)], {"num_segments": 2}, "must start"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_makes_no_sense_is_refused(op, operands, attrs, words):
    with pytest.raises(ProgramError, match=words):
        Engine().run(op, *operands, **attrs)
