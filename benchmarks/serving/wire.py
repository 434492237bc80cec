"""What HTTP costs: cached compiles, large tensors, peak memory and starting up.

The client is a bare socket with reused buffers, so that the servers are what is measured.
Memory is read from /proc, so this needs Linux.
"""

import contextlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, interleaved, report
from benchmarks.serving.bare_client import MIB, Connection, exp_request, message
from benchmarks.serving.servers import running, service
from kernelmill import wire

CONNECTIONS = 8
# The service remembers plans for fewer shapes than this, so each request is planned afresh.
SHAPES = 50_000
EMPTY, CACHED = "empty FastAPI route", "cached /v1/compile, a new shape each time"


def peer() -> contextlib.AbstractContextManager[tuple[int, int]]:
    command = [sys.executable, "-m", "uvicorn", "benchmarks.serving.wire_peer:app"]
    return running([*command, "--no-access-log", "--timeout-keep-alive", "600"], "/openapi.json")


def compile_request(rows: int) -> object:
    inputs = [{"shape": [rows, 512]}, {"shape": [512]}]
    return {"op": "Maximum", "dtype": "uint32", "inputs": inputs, "target": "sm_90"}


def many_at_once(port: int, path: str) -> Callable[[], None]:
    """One request on each connection, each with another shape."""
    connections = [Connection(port) for _ in range(CONNECTIONS)]
    bodies = [json.dumps(compile_request(1024 + extra)).encode() for extra in range(SHAPES)]
    headers = {"Content-Type": "application/json"}
    requests = itertools.cycle([message(f"POST {path}", headers, body) for body in bodies])

    def call() -> None:
        for connection in connections:
            connection.send(next(requests))
        for connection in connections:
            connection.receive()

    return call


def request_rates(our_port: int, peer_port: int) -> dict[str, float]:
    contenders = {
        EMPTY: many_at_once(peer_port, "/empty"),
        CACHED: many_at_once(our_port, "/v1/compile"),
    }
    seconds = interleaved(contenders, rounds=15, sample_seconds=0.1)
    return {name: CONNECTIONS / each for name, each in seconds.items()}


def exp_times(our_port: int, peer_port: int, mebibytes: int) -> Row:
    x = np.random.default_rng(0).standard_normal(mebibytes * MIB // 4, np.float32)
    ours, theirs = (Connection(port, x.nbytes + MIB) for port in (our_port, peer_port))
    our_request, their_request = exp_request(x), message("POST /exp", {}, wire.raw_bytes(x))
    calls = {
        "kernelmill": lambda: ours.ask(our_request),
        "fastapi": lambda: theirs.ask(their_request),
    }
    results = [np.frombuffer(call()[-x.nbytes :], np.float32) for call in calls.values()]
    np.testing.assert_allclose(results[0], results[1], rtol=1e-6)
    seconds = interleaved(calls, rounds=11)
    return {
        "MiB": mebibytes,
        "kernelmill ms": seconds["kernelmill"] * 1e3,
        "FastAPI + NumPy ms": seconds["fastapi"] * 1e3,
        "speedup": seconds["fastapi"] / seconds["kernelmill"],
    }


def resident_mebibytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def peak_memory(mebibytes: int) -> dict[str, float]:
    """What three requests in a row add to a new server's memory, at the worst moment."""
    x = np.ones(mebibytes * MIB // 4, np.float32)
    with service() as (port, pid):
        idle = resident_mebibytes(pid, "VmRSS")
        connection = Connection(port, x.nbytes + MIB)
        for _ in range(3):
            connection.ask(exp_request(x))
        added = resident_mebibytes(pid, "VmHWM") - idle
    return {
        "inputs + outputs MiB": 2 * mebibytes,
        "idle MiB": idle,
        "added at peak MiB": added,
        "ratio": added / (2 * mebibytes),
    }


def seconds_until_ready() -> float:
    started = time.perf_counter()
    with service():
        return time.perf_counter() - started


def main() -> None:
    ready = statistics.median(seconds_until_ready() for _ in range(3))
    with service() as (our_port, _), peer() as (peer_port, _):
        rates = request_rates(our_port, peer_port)
        times = {size: exp_times(our_port, peer_port, size) for size in (1, 16, 64, 256)}
    memory = [peak_memory(size) for size in (64, 640)]
    rate_rows = [
        {"route": name, "per second": rate, "ratio": rate / rates[EMPTY]}
        for name, rate in rates.items()
    ]
    tables = {
        f"Requests on {CONNECTIONS} connections": rate_rows,
        "float32 Exp, there and back": list(times.values()),
        "Memory of the API process": memory,
    }
    summary = {
        "new-shape compile rate over an empty route's": rates[CACHED] / rates[EMPTY],
        "64 MiB Exp speedup": times[64]["speedup"],
        "peak memory over inputs plus outputs": max(row["ratio"] for row in memory),
        "seconds until ready": ready,
    }
    report("wire", tables, summary)


if __name__ == "__main__":
    main()
