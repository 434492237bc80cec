import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from compiler.errors import LimitError, ProgramError
from compiler.planning.planner import make_plan
from compiler.request import Operand, Program, Request
from compiler.targets import parse_target
from service.engine import Engine
from service.errors import UnavailableError
from tests.servers import ROOT

GRID = np.arange(24, dtype=np.int32).reshape(4, 6)


@pytest.fixture(scope="module")
def engine():
    return Engine()


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[::-1, ::2],
        GRID.astype(">i4"),
        np.asfortranarray(GRID.astype(">i4")),
        np.broadcast_to(GRID[0], (3, 6)),
        np.frombuffer(b"\0" + GRID.tobytes(), np.int32, offset=1),
        np.array(7, ">i4"),
        np.int32(7),
        GRID[:0],
    ],
)
def test_any_layout_gives_the_same_values(engine, array):
    result = engine.run("Neg", array)
    np.testing.assert_array_equal(result, np.asarray(-array.astype(np.int32)), strict=True)


def test_a_masked_array_is_refused(engine):
    with pytest.raises(TypeError, match="filled"):
        engine.run("Neg", np.ma.masked_less(GRID, 3))


def test_several_outputs_come_as_a_tuple(engine):
    total, same = engine.evaluate("x + y, x == y", {"y": GRID, "x": GRID})
    np.testing.assert_array_equal(total, 2 * GRID, strict=True)
    assert same.all()


@pytest.mark.parametrize("to", [np.float16, np.dtype("float16"), "f16"])
def test_a_dtype_attribute_may_be_numpys(engine, to):
    np.testing.assert_array_equal(engine.run("Cast", GRID, to=to), GRID.astype("f2"), strict=True)


def test_a_new_number_compiles_nothing():
    engine, x = Engine(), np.ones(3, ml_dtypes.bfloat16)
    results = [engine.evaluate("x * rate", {"x": x, "rate": rate}) for rate in (0.5, 0.25, 3)]
    assert [result.tolist() for result in results] == [[0.5] * 3, [0.25] * 3, [3] * 3]
    assert engine.cache.counts()["memory", "miss"] == 1


@pytest.mark.parametrize(
    ("dtype", "number"),
    [("uint8", 300), ("uint8", -1), ("float16", 1e39), ("float32", 1e39), ("float64", 10**400)],
    ids=range(5),
)
def test_a_number_must_fit_its_dtype(engine, dtype, number):
    with pytest.raises(ProgramError, match=r"'n' is .* cannot hold"):
        engine.evaluate("x + n", {"x": np.ones(2, dtype), "n": number})


def test_a_numpy_scalar_keeps_its_dtype(engine):
    x, n = np.ones(2, np.float32), np.float64(0.1)
    np.testing.assert_array_equal(engine.evaluate("x + n", {"x": x, "n": n}), x + n, strict=True)


def test_a_gpu_is_never_replaced_by_the_cpu(engine):
    with pytest.raises(UnavailableError):
        engine.run("Neg", GRID, device="gpu")


def test_inputs_that_differ_from_the_request_never_reach_a_kernel(engine):
    request = Request(Program.of("Neg"), (Operand(None, "int32", (4, 6)),))
    for wrong in ([GRID[:2]], [GRID.astype(np.int8)], [np.asfortranarray(GRID)], []):
        with pytest.raises(ProgramError):
            engine.execute(request, wrong)


def test_outputs_past_the_limit_are_refused(engine):
    row = np.zeros(150_000, np.float32)
    with pytest.raises(LimitError, match="90,000,000,000 bytes"):
        engine.run("Add", row, row[:, None])


@pytest.mark.parametrize("target", ["sm_90", "host"])
def test_many_shapes_share_a_few_kernels(engine, target):
    rng = random.Random(0)
    shapes = [tuple(rng.randint(1, 300) for _ in range(rng.randint(0, 4))) for _ in range(200)]
    requests = [Request(Program.of("Exp"), dtype="float32", shape=shape) for shape in shapes]
    assert len({engine.plan(request, target).id for request in requests}) <= 3


def test_the_engine_imports_without_the_services_dependencies():
    script = "import sys, service.engine; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"fastapi", "starlette", "pydantic", "redis", "celery", "typer"} & set(modules)


def test_a_single_ops_new_shape_is_found_without_planning_and_is_the_same_plan():
    def request(rows):
        operands = Operand(shape=(rows, 512)), Operand(shape=(512,))
        return Request(Program.of("Minimum"), operands, "uint16")

    engine = Engine()
    for rows in (1000, 1001):
        engine.plan(request(rows), "sm_90")
    found, planned = (
        engine.cached_plan(request(1777), "sm_90"),
        make_plan(request(1777), parse_target("sm_90"), engine.limits),
    )
    assert (found.launches, found.outputs) == (planned.launches, planned.outputs)
    assert engine.cached_plan(request(0), "sm_90") is None


def test_a_numpy_scalar_is_checked_as_a_python_number_is(engine):
    def doubled(number, dtype):
        request = Request(Program.of(expr="x + x"), (Operand("x", dtype, ()),))
        return engine.execute(request, [number]).outputs[0]

    assert doubled(np.float32("inf"), "float32") == np.inf
    with pytest.raises(ProgramError, match="not a whole number"):
        doubled(np.float32(2.5), "int32")
