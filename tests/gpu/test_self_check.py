"""A GPU that gives wrong results takes no jobs."""

import pickle

import pytest

from compiler import pipeline
from compiler.request import Operand, Program, Request
from service.engine import Engine
from service.engine.self_check import CASES, check_gpu
from service.errors import UnavailableError
from tests.fleet.rig import Rig
from tests.gpu.checks import schedule_checks
from tests.gpu.engines import gpu_engine
from tests.ptx import StandInGpus, interpreted_gpu, machine
from tests.ptx.parser import parse
from tests.servers import Server, wait_until
from tests.service.calls import answer

__all__ = ["gpu_engine"]


def test_a_sound_gpu_passes(gpu_engine):
    check_gpu(gpu_engine)


@pytest.mark.parametrize(
    ("old", "new", "family"),
    [
        (".x4.trans", ".x4", "float16 products"),
        pytest.param(", 25632;", ", 30001;", "int8 products", marks=pytest.mark.sweep),
        pytest.param("ex2.approx.ftz.f32", "abs.f32", "float16 attention", marks=pytest.mark.sweep),
    ],
)
def test_a_misread_instruction_is_named(gpu_engine, monkeypatch, old, new, family):
    monkeypatch.setattr(machine, "parse", lambda ptx, *rest: parse(ptx.replace(old, new), *rest))
    with pytest.raises(UnavailableError, match=f"of {family} .* differ from the CPU's"):
        check_gpu(Engine(gpu=interpreted_gpu(), cache=gpu_engine.cache))


def schedules(cases):
    found = set()
    for case in cases:
        named = zip("xyz", case.shapes, strict=False)
        operands = tuple(Operand(name, str(case.dtype), shape) for name, shape in named)
        plan = pipeline.plan(Request(Program.of(expr=case.expr), operands), "sm_90")
        found |= {type(pickle.loads(kernel.definition).schedule) for kernel in plan.kernels}
    return found


@pytest.mark.sweep
def test_it_covers_every_family_of_schedules():
    assert schedules(list(schedule_checks())[::3]) <= schedules(CASES)


@pytest.fixture
def faulty(tmp_path):
    gpus = StandInGpus(tmp_path / "gpus", self_check=True)
    gpus.misread("mul.rn.f32", "add.rn.f32")
    return gpus


def test_a_worker_refuses_to_start(tmp_path, faulty):
    with Rig(tmp_path) as rig:
        worker = rig.worker("gpu", env=faulty.environment)
        wait_until(
            lambda: "cannot start: the GPU failed its self-check of elementwise" in worker.log
        )
        assert not worker.started


@pytest.mark.sweep
def test_a_service_runs_without_its_gpu(tmp_path, faulty):
    server = Server(tmp_path, env=faulty.environment)
    try:
        request = {"op": "Neg", "dtype": "int32", "inputs": [{"data": [1, 2]}]}
        assert answer(server.http.post("/v1/execute", json=request))["device"] == "cpu"
        assert "running without a GPU: the GPU failed its self-check of elementwise" in server.log
    finally:
        server.stop()


@pytest.mark.sweep
def test_a_sound_worker_starts(tmp_path):
    gpus = StandInGpus(tmp_path / "gpus", ["sm_75"], self_check=True)
    with Rig(tmp_path) as rig:
        rig.worker("gpu", env=gpus.environment).wait_for_starts(1)
    assert len(gpus.launch_pids()) > len(CASES)
