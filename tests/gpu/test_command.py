"""The logic of `python -m benchmarks.gpu`, on the interpreter. Its timings here mean nothing."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

from benchmarks.gpu import peers as gpu_peers
from benchmarks.gpu.cases import ELEMENTWISE, cases
from benchmarks.gpu.command import OPERAND_BYTES, main
from benchmarks.gpu.kernels import Bench, WrongResultError
from benchmarks.gpu.peer_kernels import input_names, python_function
from benchmarks.gpu.results import Results, targets
from benchmarks.gpu.steps import Options, steps
from compiler.frontend.names import all_ops
from compiler.request import Operand, Program, Request
from service.engine import Engine
from tests.gpu.checks import all_checks, difference, huge_checks, mismatch
from tests.ptx import StandInGpus, interpreted_engine, machine
from tests.ptx.devices import noting_kernels
from tests.ptx.parser import parse
from tests.servers import ROOT, wait_until

CHECKS = list(all_checks())
CASES = {case.title: case for case in cases(4096)}
SMALL = ["--operand-bytes=4096", "--rounds=1"]
ALONE = [*SMALL, *(f"--without={name}" for name in gpu_peers.PEERS)]


def on_the_host(case, arrays):
    return lambda: python_function(case.expr, {})(*arrays)


def missing(case, arrays):
    raise ModuleNotFoundError("No module named 'absent'")


@pytest.fixture
def bench(monkeypatch):
    engine = interpreted_engine()
    monkeypatch.setattr(Engine, "compile_plan", noting_kernels(engine.gpu.cuda))
    return Bench(engine, engine.gpu.cuda)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """The processes that this one starts find a stand-in."""
    gpus = StandInGpus(tmp_path / "gpus")
    for name, value in gpus.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(gpus.import_path)
    return gpus


def run_command(folder, *arguments):
    """Whether it succeeded, and the tables that it saved."""
    with pytest.raises(SystemExit) as caught:
        main(["-o", str(folder), *arguments])
    return not caught.value.code, saved_tables(folder)


def saved_tables(folder):
    return json.loads((folder / "gpu.json").read_text())["tables"]


def outcomes(tables):
    return {row["step"]: row["outcome"] for row in tables["Steps"]}


def test_the_most_telling_steps_come_first_and_none_is_missing():
    names = [step.name for step in steps(Options(OPERAND_BYTES, 1, list(gpu_peers.PEERS)))]
    assert names[:7] == [
        "op request",
        "AddV2 float32",
        "softmax float32",
        "layer norm float32",
        "MatMul float16",
        "Attention, heads of 64 float16",
        "MiniLM's architecture with seeded weights, 1x128 float16",
    ]
    assert len(set(names)) == len(names)
    assert {case.title for case in cases(OPERAND_BYTES)} <= set(names)


@pytest.mark.sweep
def test_the_steps_that_time_the_runtime(gpus, tmp_path):
    passed, tables = run_command(tmp_path, *ALONE, "decoding", "transfers", "latency")
    assert passed and len(tables["Transfers, GB/s"]) == 6
    assert tables["A decoder's step, ms"][0]["kernelmill"] > 0
    assert tables["A call of MiniLM, ms"][0]["kernelmill"] > 0


def test_a_sticky_error_costs_one_step_which_a_resumed_run_takes_alone(gpus, tmp_path):
    chosen = ["layer norm float32", "AddV2 float32"]
    gpus.inject("sticky")
    passed, tables = run_command(tmp_path, *ALONE, *chosen)
    assert not passed and "Illegal" in tables["Steps"][0]["why"]
    assert outcomes(tables) == {"AddV2 float32": "failed", "layer norm float32": "passed"}
    (timed,) = tables["Kernels, ms"]

    passed, tables = run_command(tmp_path, *ALONE, *chosen, "--resume")
    assert passed and set(outcomes(tables).values()) == {"passed"}
    assert tables["Kernels, ms"][0] == timed and tables["Kernels, ms"][1]["kernelmill"] > 0
    assert tables["Targets"][0]["met"] in ("partly measured", "no")


@pytest.mark.sweep
@pytest.mark.parametrize(("fault", "why"), [("hang", "did not end"), ("crash", "process ended")])
def test_a_hang_or_a_crash_costs_one_step(gpus, tmp_path, fault, why):
    gpus.inject(fault)
    passed, tables = run_command(tmp_path, *ALONE, "--step-seconds=20", "checks 0000", "Sum, all")
    assert not passed and why in tables["Steps"][0]["why"]
    assert outcomes(tables) == {"checks 0000": "failed", "Sum, all float32": "passed"}


@pytest.mark.sweep
def test_what_there_is_no_time_for_is_left_out_and_fails_it(gpus, tmp_path):
    gpus.inject("hang")
    passed, tables = run_command(tmp_path, *ALONE, "--seconds=20", "checks 0000", "Sum, all")
    assert not passed and list(outcomes(tables).values()) == ["left out"] * 2


@pytest.mark.sweep
def test_a_run_that_is_killed_has_saved_its_steps(gpus, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "-o", tmp_path, *ALONE, "float32"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(lambda: (tmp_path / "gpu.json").exists())
            wait_until(lambda: "Kernels, ms" in saved_tables(tmp_path))
        finally:
            process.kill()
    assert set(outcomes(saved_tables(tmp_path)).values()) == {"passed", "left out"}


@pytest.mark.sweep
def test_a_peer_that_runs_no_case_fails_it(gpus, tmp_path):
    """The stand-in for CuPy has no arrays."""
    others = [f"--without={name}" for name in gpu_peers.PEERS if name != "cupy"]
    passed, tables = run_command(tmp_path, *SMALL, *others, "AddV2 float32")
    assert not passed and outcomes(tables) == {"AddV2 float32": "passed"}
    assert [row["peer"] for row in tables["Peers left out"]] == ["cupy"]


def test_figures_from_two_cards_are_not_joined(tmp_path):
    Results(tmp_path, [], {"gpu": "one"}).save()
    with pytest.raises(ValueError, match="has 'one' for gpu, and this run 'other'"):
        Results(tmp_path, [], {"gpu": "other"}).resume()


def test_a_word_that_chooses_no_step_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["softmax", "sofmax"])
    assert "no step has 'sofmax'" in capsys.readouterr().err


def test_a_peer_that_is_missing_or_wrong_is_left_out_of_the_ratio(bench):
    peers = {"absent": missing, "wrong": lambda _, arrays: lambda: arrays[0], "cupy": on_the_host}
    row, left_out = bench.measure(CASES["AddV2 float32"], peers, rounds=1)
    assert row.keys() & peers.keys() == {"cupy"} and list(left_out) == ["absent", "wrong"]
    assert row["vs fastest"] == pytest.approx(row["cupy"] / row["kernelmill"])


@pytest.mark.parametrize("peer", ["cupy", "cupy.fuse"])
@pytest.mark.parametrize("name", ["Erf", "SwiGLU", "RMS norm"])
def test_cupy_is_given_the_same_work_in_halves(monkeypatch, peer, name):
    """NumPy and SciPy stand in. Like CuPy, they have no `rsqrt` and widen in special functions."""
    modules = {
        "cupy": SimpleNamespace(**vars(np), fuse=lambda function: function),
        "cupyx": SimpleNamespace(rsqrt=lambda x: 1 / np.sqrt(x)),
        "cupyx.scipy.special": scipy.special,
    }
    monkeypatch.setattr(gpu_peers, "importlib", SimpleNamespace(import_module=modules.get))
    case = CASES[f"{name} float16"]
    call = gpu_peers.PEERS[peer](case, arrays := case.arrays())
    if peer == "cupy.fuse" and case.kind not in ELEMENTWISE:
        assert call is None
        return
    expected = Engine().evaluate(case.expr, dict(zip(input_names(case.expr), arrays, strict=True)))
    assert not mismatch(gpu_peers.on_host(call(), expected), expected, case.peer_tolerance)


@pytest.mark.sweep
def test_pytorch_is_given_the_same_work(monkeypatch, request):
    torch = pytest.importorskip("torch")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    monkeypatch.setattr(gpu_peers, "TORCH_DEVICE", "cpu")
    for case in (case for case in cases(2**16) if case.kind not in ELEMENTWISE):
        arrays = case.arrays()
        expected = Engine().evaluate(
            case.expr, dict(zip(input_names(case.expr), arrays, strict=True))
        )
        got = gpu_peers.on_host(gpu_peers.PEERS["torch"](case, arrays)(), expected)
        assert not mismatch(got, expected, case.peer_tolerance), case.name


@pytest.mark.parametrize("name", ["AddV2", "Sum, rows", "MatMul"])
def test_a_kernel_with_a_wrong_output_is_not_timed(bench, monkeypatch, name):
    def damaged(ptx, *rest):
        return parse(ptx.replace("add.rn.f32", "sub.rn.f32"), *rest)

    monkeypatch.setattr(machine, "parse", damaged)
    with pytest.raises(WrongResultError, match="differ"):
        bench.measure(CASES[f"{name} float32"], {}, rounds=1)


def test_each_target_is_judged_by_its_worst_case():
    rows = [
        {"step": "a", "kind": "memory", "of copy": 0.95, "vs fastest": 1.0},
        {"step": "b", "kind": "memory", "of copy": 0.8, "vs fastest": 1.1},
        {"step": "c", "kind": "matmul", "vs fastest": 0.6, "vs eager": 0.6},
    ]
    assert [(row["met"], row.get("in")) for row in targets(rows, untimed_kinds={"fused"})] == [
        ("no", "b"),
        ("not measured", None),
        ("partly measured", "a"),
        ("not measured", None),
        ("yes", "c"),
        *[("not measured", None)] * 2,
    ]


@pytest.mark.sweep
def test_every_request_is_valid_and_every_op_is_checked_on_every_dtype():
    engine = interpreted_engine()
    for case in [*cases(OPERAND_BYTES), *CHECKS, *huge_checks()]:
        named = zip(input_names(case.expr), case.shapes, strict=True)
        operands = tuple(Operand(name, str(case.dtype), shape) for name, shape in named)
        assert engine.plan(Request(Program.of(expr=case.expr), operands), "sm_90").launches
    checked = {(check.expr.partition("(")[0], check.dtype) for check in CHECKS}
    scheduled = ["Sum", "Mean", "Prod", "Max", "Min", "Softmax", "MatMul", "MaxPool", "MaxPoolGrad"]
    ops = [op for op in all_ops() if op.elementwise or op.name in scheduled]
    assert {(op.name, dtype) for op in ops for dtype in op.dtypes} <= checked


def test_it_needs_only_the_engines_dependencies():
    others = [
        "celery",
        "fastapi",
        "mpmath",
        "pydantic",
        "pytest",
        "redis",
        "rich",
        "scipy",
        "typer",
        "uvicorn",
    ]
    script = f"import sys, benchmarks.gpu.command; assert not sys.modules.keys() & {others}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.sweep
def test_every_check_passes_on_the_interpreter():
    engine = interpreted_engine()
    assert [found for check in CHECKS if (found := difference(engine, check))] == []


@pytest.mark.sweep
def test_every_timed_case_passes_on_the_interpreter(gpus, tmp_path):
    passed, tables = run_command(tmp_path, *ALONE, "op request", *CASES)
    assert passed, [row for row in tables["Steps"] if row["why"]]
    assert len(tables["Kernels, ms"]) == len(CASES)
    assert all(row["through a worker"] > 0 for row in tables["Maximum of uint32, ms"])
