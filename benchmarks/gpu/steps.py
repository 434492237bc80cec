"""The GPU benchmark's steps in order of worth, and the child process that takes them."""

import functools
import itertools
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu import runtime
from benchmarks.gpu.cases import Case, cases
from benchmarks.gpu.decoder import Decoder
from benchmarks.gpu.kernels import Bench, Row, WrongResultError
from benchmarks.gpu.peers import PEERS
from benchmarks.harness import interleaved, wall_clock
from service.devices.cuda.device import CudaDevice
from service.devices.cuda.discovery import import_cuda
from service.engine import Engine
from service.errors import UnavailableError
from tests.gpu import checks

# These cases go first. Each is given by the start of its name, its kind and its dtype.
_MOST_TELLING = (
    ("AddV2", "memory", "float32"),
    ("softmax", "rows", "float32"),
    ("layer norm", "rows", "float32"),
    ("MatMul", "tensor", "float16"),
    ("Attention", "attention", "float16"),
    ("MiniLM", "model", "float16"),
)
# This peer can take longer to compile one case than it takes to time all of those.
_SLOW_PEER = "torch.compile"
_CHECKS_PER_STEP = 40


class Options(NamedTuple):
    operand_bytes: int
    rounds: int
    peers: Sequence[str]


class Step(NamedTuple):
    name: str
    # It takes a `Machine`, and gives rows by their table's title.
    take: Callable[["Machine"], dict[str, list[Row]]]
    kind: str | None = None  # The kind of the case that it times, if any.


class Machine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.engine = Engine(gpu=CudaDevice())
        self.bench = Bench(self.engine, import_cuda())


def steps(options: Options) -> list[Step]:
    """After the most telling cases, the rest take turns with the checks of correctness."""

    def timed(case: Case, suffix: str = "", peers: Sequence[str] = options.peers) -> Step:
        return Step(case.title + suffix, functools.partial(_time_case, case, peers), case.kind)

    others = cases(options.operand_bytes)
    telling = [
        next(x for x in others if x.name.startswith(name) and (x.kind, x.dtype) == (kind, dtype))
        for name, kind, dtype in _MOST_TELLING
    ]
    quick_peers = [name for name in options.peers if name != _SLOW_PEER]
    first = [Step("op request", _time_requests), *(timed(x, "", quick_peers) for x in telling)]
    first += [Step("decoding", _time_decoding), Step("transfers", _time_transfers)]
    again = [Step("latency", functools.partial(_time_latency, telling[-1]))]
    again += [timed(x, f", with {_SLOW_PEER}") for x in telling if _SLOW_PEER in options.peers]
    every_check = list(checks.all_checks())
    groups = {"huge": list(checks.huge_checks())} | {
        f"{start:04}": every_check[start : start + _CHECKS_PER_STEP]
        for start in range(0, len(every_check), _CHECKS_PER_STEP)
    }
    checked = [Step(f"checks {name}", functools.partial(_check, x)) for name, x in groups.items()]
    turns = itertools.zip_longest(checked, again + [timed(x) for x in others if x not in telling])
    return first + [step for turn in turns for step in turn if step]


def _time_case(case: Case, peers: Sequence[str], machine: Machine) -> dict[str, list[Row]]:
    named = {name: PEERS[name] for name in peers}
    row, left_out = machine.bench.measure(case, named, machine.options.rounds)
    return {
        "Kernels, ms": [row],
        "Peers left out": [{"peer": name, "why": why} for name, why in left_out.items()],
    }


def _time_decoding(machine: Machine) -> dict[str, list[Row]]:
    operand_bytes, rounds, peers = machine.options
    # A run with small operands, as on the interpreter, gets a small model too.
    decoder = Decoder() if operand_bytes >= 2**20 else Decoder("float16", 1, 2, 8, 16, 32)
    return {"A decoder's step, ms": [runtime.decoding(machine.engine, decoder, peers, rounds)]}


def _time_transfers(machine: Machine) -> dict[str, list[Row]]:
    return {"Transfers, GB/s": runtime.transfers(machine.engine, *machine.options)}


def _time_latency(case: Case, machine: Machine) -> dict[str, list[Row]]:
    _, rounds, peers = machine.options
    return {"A call of MiniLM, ms": [runtime.latency(machine.engine, case, peers, rounds)]}


def _check(group: Sequence[Any], machine: Machine) -> dict[str, list[Row]]:
    if wrong := [found for check in group if (found := checks.difference(machine.engine, check))]:
        raise WrongResultError("; ".join(wrong))
    return {}


def _time_requests(machine: Machine) -> dict[str, list[Row]]:
    """Maximum through a service, Redis and a GPU worker, beside the same call in this process."""
    from tests.gpu.main_job import fleet  # No other step needs the service's packages.

    rows, rounds = [], machine.options.rounds
    with tempfile.TemporaryDirectory() as folder, fleet(folder) as (_, client):
        for count in (16, machine.options.operand_bytes // 256):
            x, y = np.random.default_rng(0).integers(0, 2**32, (2, count), np.uint32)
            kept = [client.put(array, "gpu") for array in (x, y)]
            calls = {
                "through a worker": functools.partial(client.run, "Maximum", x, y, device="gpu"),
                "on kept tensors": functools.partial(client.run, "Maximum", *kept, keep=True),
                "in process": functools.partial(machine.engine.run, "Maximum", x, y, device="gpu"),
            }
            seconds = {"first request": wall_clock(calls["through a worker"], 1)}
            for name, call in calls.items():
                got = call().numpy() if name == "on kept tensors" else call()
                if found := checks.mismatch(got, np.maximum(x, y)):
                    raise WrongResultError(f"{name}: {found}")
            seconds |= interleaved(calls, rounds=rounds, sample_seconds=0.02)
            rows.append({"elements": count} | {name: 1e3 * each for name, each in seconds.items()})
    return {"Maximum of uint32, ms": rows}


def serve(connection: Connection) -> None:
    """Name the GPU. Then answer each step's name with its tables, or with its error."""
    options = connection.recv()
    try:
        machine = Machine(options)
    except UnavailableError as error:
        return connection.send(error)
    gpu = machine.engine.gpu.gpu
    connection.send(f"{gpu.name} ({gpu.target})")
    by_name = {step.name: step for step in steps(options)}
    while True:
        step = by_name[connection.recv()]
        try:
            connection.send(step.take(machine))
        except WrongResultError as error:
            connection.send(error)
        except Exception as error:  # CuPy's and PyTorch's errors may not survive pickling.
            traceback.print_exc()
            connection.send(RuntimeError(f"{type(error).__name__}: {error}"))
