"""The one command for a machine with a GPU: checks its results, then times it against the peers.

Kernels are timed with CUDA events on data that is already on the GPU. The run keeps to eight
minutes: what it has no time for, and each peer that fails on a case, is listed in the results.
The output of whatever is timed is compared with the CPU's.
"""

import argparse
import functools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_cases import Case, cases
from benchmarks.gpu_peers import PEERS, Peer, on_host
from benchmarks.harness import RESULTS, Call, against_fastest, interleaved, report
from benchmarks.peer_kernels import input_names
from compiler.request import Operand, Program, Request
from kernelmill.arrays import Array
from service.devices.cuda.context import bind_launches, import_cuda, load_entries
from service.devices.cuda.device import CudaDevice
from service.engine import Engine
from service.errors import UnavailableError
from service.system.deadline import Deadline
from tests.gpu import checks

OPERAND_BYTES = 256 * 2**20  # An H100's L2 cache holds 50 MB.
_CHECK_SECONDS = 180
_TOTAL_SECONDS = 450
_PEER_SAMPLE = 1_000_003

Row = dict[str, Any]


class Bench:
    """Times on the default stream. `cuda` is the module `cupy.cuda`."""

    def __init__(self, engine: Engine, cuda: Any, peers: Mapping[str, Peer]) -> None:
        self._engine, self._cuda, self._peers = engine, cuda, peers
        self._stream = cuda.get_current_stream()
        self._memory = cuda.MemoryPool()
        self._failed_peers: set[str] = set()
        self._timed_peers: set[str] = set()
        self.left_out: list[Row] = []

    @property
    def lost_peers(self) -> list[str]:
        """Those that failed on every case that they were meant for."""
        return sorted(self._failed_peers - self._timed_peers)

    def measure(self, case: Case, rounds: int) -> Row:
        arrays = case.arrays()
        inputs = dict(zip(input_names(case.expr), arrays, strict=True))
        expected = self._engine.evaluate(case.expr, inputs, "cpu")
        if case.kind == "model":
            # Its launches are replayed as a graph, so it is timed as users call it.
            kept = {name: self._engine.put(array, "gpu") for name, array in inputs.items()}
            ours: Call = functools.partial(self._engine.evaluate, case.expr, kept, "gpu", keep=True)
            got = ours().numpy()  # type: ignore[attr-defined]
        else:
            ours = self._kernelmill(case, arrays)
            got = self._downloaded(ours(), expected)
        moved_bytes = sum(array.nbytes for array in [*arrays, expected])
        if found := checks.mismatch(got, expected, case.tolerance):
            raise RuntimeError(found)
        calls = {"kernelmill": ours, "copy": self._copy(arrays[0])}
        for name, prepare in self._peers.items():
            try:
                if call := prepare(case, arrays):
                    _check_peer(case, on_host(call(), expected), expected)
                    calls[name] = call
                    self._timed_peers.add(name)
            except Exception as error:  # A peer may be missing, lack the dtype, or be wrong.
                self._failed_peers.add(name)
                why = f"{type(error).__name__}: {error}".splitlines()[0][:100]
                self.left_out.append({"what": f"{name}: {case.name} {case.dtype}", "why": why})
        seconds = interleaved(calls, rounds=rounds, clock=self._clock)
        copy_rate = 2 * arrays[0].nbytes / seconds.pop("copy")
        rate = moved_bytes / seconds["kernelmill"]
        row: Row = {"case": case.name, "dtype": case.dtype, "kind": case.kind}
        row |= {"GB/s": rate / 1e9, "of copy": rate / copy_rate}
        row |= {name: 1e3 * each for name, each in seconds.items()}
        # From arrays on the host to an array on the host, by the host's clock.
        request = functools.partial(self._engine.evaluate, case.expr, inputs, "gpu")
        whole = interleaved({"request": request}, rounds=min(rounds, 3), sample_seconds=0)
        row["whole request"] = 1e3 * whole["request"]
        for title, peers in [("vs fastest", list(self._peers)), ("vs eager", ["cupy", "torch"])]:
            if seconds.keys() & peers:
                row[title] = against_fastest(seconds, peers=peers)[1]
        return row

    def _clock(self, call: Call, repeats: int) -> float:
        start, end = self._cuda.Event(), self._cuda.Event()
        start.record(self._stream)
        for _ in range(repeats):
            call()
        end.record(self._stream)
        end.synchronize()
        return float(self._cuda.get_elapsed_time(start, end)) / 1e3

    def _uploaded(self, array: Array) -> Any:
        pointer = self._memory.malloc(array.nbytes)
        pointer.copy_from_host(array.ctypes.data, array.nbytes)
        return pointer

    def _downloaded(self, pointer: Any, like: Array) -> Array:
        array = np.empty_like(like)
        pointer.copy_to_host_async(array.ctypes.data, array.nbytes, self._stream)
        self._stream.synchronize()
        return array

    def _copy(self, array: Array) -> Call:
        copy = self._memory.malloc(array.nbytes).copy_from_device_async
        return functools.partial(copy, self._uploaded(array), array.nbytes, self._stream)

    def _kernelmill(self, case: Case, arrays: list[Array]) -> Call:
        named = zip(input_names(case.expr), case.shapes, strict=True)
        operands = tuple(Operand(name, case.dtype, shape) for name, shape in named)
        compiled = self._engine.compile(Request(Program.of(expr=case.expr), operands))
        plan = compiled.plan
        entries = load_entries(self._cuda, plan.entries, compiled.entry.binary)
        inputs = [self._uploaded(array) for array in arrays]

        def call() -> Any:
            buffers = {
                "input": inputs,
                "output": [self._memory.malloc(output.nbytes) for output in plan.outputs],
                "scratch": [self._memory.malloc(size) for size in plan.scratch_bytes],
            }
            addresses = {kind: [each.ptr for each in kept] for kind, kept in buffers.items()}
            for launch in bind_launches(plan.launches or (), entries, addresses):
                launch(self._stream)
            return buffers["output"][0]

        return call


def _check_peer(case: Case, got: Array, expected: Array) -> None:
    """A sample shows whether it does the same work, and takes little of the run's time."""
    samples = (x.ravel()[:: 1 + x.size // _PEER_SAMPLE] for x in (got, expected))
    if found := checks.mismatch(*samples, case.peer_tolerance):
        raise ValueError(found)


def targets(rows: list[Row]) -> list[Row]:
    """The worst case for each goal that was set for an H100."""
    goals = [
        ("memory-bound kernels, of a copy's bandwidth", ("memory",), "of copy", 0.9),
        (
            "against the fastest peer",
            ("memory", "function", "fused", "reduction"),
            "vs fastest",
            0.95,
        ),
        ("fused expressions, against eager CuPy and PyTorch", ("fused",), "vs eager", 2.0),
        ("float32 MatMul, against cuBLAS", ("matmul",), "vs eager", 0.5),
        ("large MatMul of halves, against cuBLAS", ("tensor",), "vs eager", 0.6),
        ("MiniLM at batch 1, against eager PyTorch", ("model",), "vs eager", 2.0),
    ]
    verdicts = []
    for title, kinds, column, goal in goals:
        verdict: Row = {"target": title, "goal": goal, "met": "not measured"}
        if measured := [row for row in rows if row["kind"] in kinds and column in row]:
            worst = min(measured, key=lambda row: row[column])
            verdict["met"] = "yes" if worst[column] >= goal else "no"
            verdict |= {"worst": worst[column], "in": f"{worst['case']} {worst['dtype']}"}
        verdicts.append(verdict)
    return verdicts


def run(
    engine: Engine,
    bench: Bench,
    gpu_name: str,
    chosen_checks: Iterable[Any],
    chosen_cases: Iterable[Case],
    folder: Path,
    rounds: int = 7,
) -> bool:
    """Writes `<folder>/gpu.json`, and says whether every check passed and every peer ran."""
    end, end_of_checks = Deadline(_TOTAL_SECONDS), Deadline(_CHECK_SECONDS)
    outcomes, unchecked, rows = [], 0, []
    for check in chosen_checks:
        if end_of_checks.seconds_left <= 0:
            unchecked += 1
            continue
        try:
            outcomes.append(checks.difference(engine, check))
        except UnavailableError as error:
            outcomes.append(f"{check}: {error}")
    failures = [{"failure": outcome} for outcome in outcomes if outcome]
    for case in chosen_cases:
        why = "out of time"
        try:
            if end.seconds_left > 0:
                rows.append(bench.measure(case, rounds))
                continue
        except (RuntimeError, MemoryError) as error:  # What has been found must still be written.
            why = str(error)
            failures.append({"failure": f"{case.name} {case.dtype}: {error}"})
        bench.left_out.append({"what": f"{case.name} {case.dtype}", "why": why})
    failures += [{"failure": f"{peer} ran no case: see Left out"} for peer in bench.lost_peers]
    tables = {
        "Kernels, ms": sorted(rows, key=lambda row: row["kind"]),
        "Targets": targets(rows),
        "Left out": bench.left_out,
        "Failures": failures,
    }
    summary = {
        "gpu": gpu_name,
        "checks passed": outcomes.count(None),
        "checks there was no time for": unchecked,
        "failures": len(failures),
    }
    report("gpu", {title: table for title, table in tables.items() if table}, summary, folder)
    return not failures and not unchecked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=RESULTS, help="the results' folder")
    folder = parser.parse_args().output
    try:
        device = CudaDevice()
    except UnavailableError as error:
        sys.exit(f"This needs a GPU: {error}")
    engine = Engine(gpu=device)
    bench = Bench(engine, import_cuda(), PEERS)
    name = f"{device.gpu.name} ({device.target})"
    every_check = [*checks.huge_checks(), *checks.all_checks()]
    sys.exit(not run(engine, bench, name, every_check, cases(OPERAND_BYTES), folder))


if __name__ == "__main__":
    main()
