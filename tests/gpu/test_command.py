"""The logic of `python -m benchmarks.gpu`, on the interpreter. Its timings here mean nothing."""

import json
import subprocess
import sys
import types

import pytest

from benchmarks import gpu, gpu_peers
from benchmarks.gpu_cases import ELEMENTWISE, cases
from benchmarks.peer_kernels import input_names, python_function
from compiler.frontend.names import all_ops
from compiler.request import Operand, Program, Request
from service.devices.cuda.device import GpuExecutable
from service.engine import Engine
from tests.gpu.checks import all_checks, difference, huge_checks, mismatch
from tests.ptx import interpreted_engine, machine
from tests.ptx.parser import parse
from tests.servers import ROOT

CHECKS = list(all_checks())
CASES = cases(4096)


def on_the_host(case, arrays):
    if case.name == "AddV2":
        return lambda: python_function(case.expr, {})(*arrays)
    return None


def missing(case, arrays):
    raise ModuleNotFoundError("No module named 'absent'")


PEERS = {"cupy": on_the_host}


def run_command(engine, checks, chosen, folder, peers=PEERS):
    def compile_and_note(request):
        compiled = engine.compile(request)
        cuda.sources[compiled.entry.binary] = compiled.entry.ptx
        return compiled

    cuda, compiler = (
        engine.gpu.cuda,
        types.SimpleNamespace(compile=compile_and_note, evaluate=engine.evaluate, put=engine.put),
    )
    bench = gpu.Bench(compiler, cuda, peers)
    passed = gpu.run(engine, bench, "the interpreter", checks, chosen, folder, rounds=1)
    return passed, json.loads((folder / "gpu.json").read_text())


def test_it_checks_times_and_writes_its_figures(tmp_path):
    engine = interpreted_engine()
    names = ["AddV2", "AddV2, column", "softmax", "MatMul"]
    chosen = [case for case in CASES if case.name in names and case.dtype == "float32"]
    passed, results = run_command(engine, CHECKS[::97], chosen, tmp_path)
    assert passed and results["summary"]["checks passed"] == len(CHECKS[::97])
    tables = results["tables"]
    rows = {row["case"]: row for row in tables["Kernels, ms"]}
    assert rows.keys() == set(names)
    add = rows["AddV2"]
    assert add["vs fastest"] == pytest.approx(add["cupy"] / add["kernelmill"], rel=0.01)
    assert tables["Targets"][1]["worst"] == add["vs fastest"]
    assert "Left out" not in tables


@pytest.mark.parametrize("kind", ["tensor", pytest.param("model", marks=pytest.mark.sweep)])
def test_it_checks_and_times_programs_of_halves(tmp_path, kind):
    case = next(case for case in CASES if case.kind == kind)
    passed, results = run_command(interpreted_engine(), [], [case], tmp_path)
    assert passed and results["tables"]["Kernels, ms"][0]["kernelmill"] > 0


@pytest.mark.sweep
def test_pytorch_is_given_the_same_work(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(gpu_peers, "TORCH_DEVICE", "cpu")
    for case in (case for case in cases(2**16) if case.kind not in ELEMENTWISE):
        arrays = case.arrays()
        expected = Engine().evaluate(
            case.expr, dict(zip(input_names(case.expr), arrays, strict=True))
        )
        got = gpu_peers.on_host(gpu_peers.PEERS["torch"](case, arrays)(), expected)
        assert not mismatch(got, expected, case.peer_tolerance), case.name


def test_a_peer_that_is_missing_or_always_wrong_fails_it(tmp_path):
    peers = {"absent": missing, "wrong": lambda case, arrays: lambda: arrays[0], **PEERS}
    chosen = [case for case in CASES if (case.name, case.dtype) == ("AddV2", "float32")]
    passed, results = run_command(interpreted_engine(), [], chosen, tmp_path, peers)
    tables = results["tables"]
    assert not passed
    assert [row["failure"].split()[0] for row in tables["Failures"]] == ["absent", "wrong"]
    assert tables["Kernels, ms"][0].keys() & peers.keys() == {"cupy"}


@pytest.mark.parametrize("name", ["AddV2", "Sum, rows", "MatMul"])
def test_a_timed_kernel_with_a_wrong_output_fails_it(tmp_path, monkeypatch, name):
    def damaged(ptx, *rest):
        return parse(ptx.replace("add.rn.f32", "sub.rn.f32"), *rest)

    monkeypatch.setattr(machine, "parse", damaged)
    chosen = [case for case in CASES if (case.name, case.dtype) == (name, "float32")]
    passed, results = run_command(interpreted_engine(), [], chosen, tmp_path)
    assert not passed and "differ" in results["tables"]["Failures"][0]["failure"]
    assert "Kernels, ms" not in results["tables"]


def test_each_target_is_judged_by_its_worst_case():
    rows = [
        {"case": "a", "dtype": "int8", "kind": "memory", "of copy": 0.95, "vs fastest": 1.0},
        {"case": "b", "dtype": "int8", "kind": "memory", "of copy": 0.8, "vs fastest": 1.1},
        {"case": "c", "dtype": "int8", "kind": "matmul", "vs fastest": 0.6, "vs eager": 0.6},
    ]
    assert [(row["met"], row.get("in")) for row in gpu.targets(rows)] == [
        ("no", "b int8"),
        ("yes", "a int8"),
        ("not measured", None),
        ("yes", "c int8"),
        *[("not measured", None)] * 2,
    ]


def test_a_wrong_result_or_a_lost_gpu_fails_it_and_is_still_written(tmp_path, monkeypatch):
    engine, faults = interpreted_engine(), iter([None, "sticky"])
    engine.gpu.cuda.next_fault = lambda: next(faults)
    run = GpuExecutable.run
    monkeypatch.setattr(GpuExecutable, "run", lambda *job: [~output for output in run(*job)])
    passed, results = run_command(engine, CHECKS[:2], CASES[:1], tmp_path)
    wrong, lost, untimed = (row["failure"] for row in results["tables"]["Failures"])
    assert not passed and "differ" in wrong and "Illegal" in lost and "Illegal" in untimed


def test_it_keeps_to_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(gpu, "_TOTAL_SECONDS", 0)
    passed, results = run_command(interpreted_engine(), CHECKS, CASES, tmp_path)
    assert not passed and results["summary"]["checks there was no time for"] == len(CHECKS)
    assert [row["why"] for row in results["tables"]["Left out"]] == ["out of time"] * len(CASES)


def test_every_request_is_valid_and_every_op_is_checked_on_every_dtype():
    engine = interpreted_engine()
    for case in [*cases(gpu.OPERAND_BYTES), *CHECKS, *huge_checks()]:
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
    script = f"import sys, benchmarks.gpu; assert not sys.modules.keys() & {others}"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.sweep
def test_every_check_passes_on_the_interpreter():
    engine = interpreted_engine()
    assert [found for check in CHECKS if (found := difference(engine, check))] == []


@pytest.mark.sweep
def test_every_timed_case_passes_on_the_interpreter(tmp_path):
    passed, results = run_command(interpreted_engine(), [], CASES, tmp_path)
    assert passed, results["tables"]["Failures"]
