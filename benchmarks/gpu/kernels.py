"""Times one case on a GPU, in turns with a device copy and the peers.

Kernels are timed with CUDA events on data that is already on the GPU. The output of whatever is
timed is first compared with the CPU's.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.gpu.cases import Case
from benchmarks.gpu.peer_kernels import input_names
from benchmarks.gpu.peers import Peer, on_host
from benchmarks.harness import Call, against_fastest, interleaved
from compiler.request import Operand, Program, Request
from kernelmill.arrays import Array
from service.devices.cuda.kernels import allow_shared_memory, bind_launches, load_entries
from service.engine import Engine
from tests.gpu import checks

_PEER_SAMPLE = 1_000_003

Row = dict[str, Any]


class WrongResultError(Exception):
    """The GPU's result differs from the CPU's, though the GPU still works."""


class Bench:
    """Times kernels on the default stream. `cuda` is the module `cupy.cuda`."""

    def __init__(self, engine: Engine, cuda: Any) -> None:
        self._engine, self._cuda = engine, cuda
        self._stream = cuda.get_current_stream()
        self._memory = cuda.MemoryPool()

    def measure(self, case: Case, peers: Mapping[str, Peer], rounds: int) -> tuple[Row, Row]:
        """The case's figures, and the reason for which each peer that has none was left out."""
        self._memory.free_all_blocks()
        left_out: Row = {}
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
            raise WrongResultError(found)
        calls = {"kernelmill": ours, "copy": self._copy(arrays[0])}
        for name, prepare in peers.items():
            try:
                if call := prepare(case, arrays):
                    _check_peer(case, on_host(call(), expected), expected)
                    calls[name] = call
            except Exception as error:  # A peer may be missing, lack the dtype, or be wrong.
                left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0][:100]
        seconds = interleaved(calls, rounds=rounds, clock=self._clock)
        copy_rate = 2 * arrays[0].nbytes / seconds.pop("copy")
        rate = moved_bytes / seconds["kernelmill"]
        row: Row = {"kind": case.kind}
        row |= {"GB/s": rate / 1e9, "of copy": rate / copy_rate}
        row |= {name: 1e3 * each for name, each in seconds.items()}
        # A whole request goes from arrays on the host to an array there, by the host's clock.
        request = functools.partial(
            self._engine.evaluate, case.expr, inputs, "gpu", precision=case.precision
        )
        whole = interleaved({"request": request}, rounds=min(rounds, 3), sample_seconds=0)
        row["whole request"] = 1e3 * whole["request"]
        for title, named in [("vs fastest", list(peers)), ("vs eager", ["cupy", "torch"])]:
            if seconds.keys() & named:
                row[title] = against_fastest(seconds, peers=named)[1]
        return row, left_out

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
        request = Request(Program.of(expr=case.expr), operands, precision=case.precision)
        plan = self._engine.plan(request, self._engine.device("gpu").target)
        compiled = self._engine.compile_plan(plan)
        entries = load_entries(self._cuda, plan.entries, compiled.entry.binary)
        allow_shared_memory(self._cuda, entries, plan.launches or ())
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
    """Compare only a sample, which is enough to show that the peer does the same work."""
    samples = (x.ravel()[:: 1 + x.size // _PEER_SAMPLE] for x in (got, expected))
    if found := checks.mismatch(*samples, case.peer_tolerance):
        raise ValueError(found)
