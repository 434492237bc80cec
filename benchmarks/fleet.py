"""What a worker costs: the same requests to a service with one and to a service without.

The client is a bare socket with reused buffers, so that the servers are what is measured.
It then measures what one API key's flood of requests costs another key.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Row, interleaved, report
from benchmarks.serving.bare_client import MIB, Connection, execute_request
from kernelmill import wire
from service.system.resources import usable_cores
from tests.fleet import floods
from tests.fleet.rig import Rig, wait_for_workers
from tests.servers import Server

SIZES = {"4 KiB": 4096, "64 KiB": 2**16, "1 MiB": MIB, "16 MiB": 16 * MIB, "128 MiB": 128 * MIB}
CONNECTIONS = 8
FLOODS = (
    floods.loops,
    floods.products,
    floods.first_runs,
    floods.exports,
    floods.plans,
    floods.uploads,
)


def negating(server: Server, x: np.ndarray, connections: int = 1) -> Callable[[], None]:
    """A call that sends a request for Neg on each connection at once, and awaits the answers."""
    body = {"op": "Neg", "dtype": "float32", "shape": x.shape, "inputs": [{}]}
    request = execute_request(body, x)
    port = server.http.base_url.port
    opened = [Connection(port, x.nbytes + MIB) for _ in range(connections)]
    if opened[0].ask(request)[-x.nbytes :] != wire.raw_bytes(-x):
        raise RuntimeError("the server's answer is wrong")

    def call() -> None:
        for connection in opened:
            connection.send(request)
        for connection in opened:
            connection.receive()

    return call


def there_and_back(client: Any, x: np.ndarray, chunk_bytes: int) -> Callable[[], None]:
    """A call that moves the bytes through Redis twice, as a job's inputs and outputs do."""
    data = x.tobytes()
    chunks = [data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes)]

    def call() -> None:
        for _ in range(2):
            for key, chunk in enumerate(chunks):
                client.set(key, chunk)
            for key in range(len(chunks)):
                client.getdel(key)

    return call


def latency(rig: Rig, alone: Server, with_worker: Server, size: str, run_seconds: float = 0) -> Row:
    """Requests come singly, which finds the caches cold, or in runs of `run_seconds`."""
    x = np.random.default_rng(0).standard_normal(SIZES[size] // 4, np.float32)
    contenders = {
        "in process": negating(alone, x),
        "worker": negating(with_worker, x),
        "whole": there_and_back(rig.redis.client, x, x.nbytes),
        "chunked": there_and_back(rig.redis.client, x, MIB),
    }
    rounds = 5 if x.nbytes > 16 * MIB else 41
    seconds = interleaved(contenders, rounds=rounds, sample_seconds=run_seconds)
    ms = {name: s * 1e3 for name, s in seconds.items()}
    raw = min(ms["whole"], ms["chunked"])
    return {
        "tensor": f"{size}, back to back" if run_seconds else size,
        "in process, ms": ms["in process"],
        "through a worker, ms": ms["worker"],
        "extra, ms": ms["worker"] - ms["in process"],
        "raw Redis, ms": raw,
        "worker / raw": ms["worker"] / raw,
    }


def small_jobs(server: Server, count: int = 9) -> tuple[list[float], list[float]]:
    """The milliseconds of warm and of cold small jobs, sent about five times a second."""
    warm, cold = [], []
    for _ in range(count):
        for times in (warm, cold):
            times.append(floods.small_job(server, is_cold=times is cold) * 1e3)
            time.sleep(0.15)
    return warm, cold


def flooded(workers: int, kinds: tuple[Any, ...] = FLOODS) -> list[Row]:
    """Eight clients of one key keep sending. The workers divide the machine's cores."""
    rows = []
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        server = rig.serve(api_keys=floods.KEYS, compile_processes=min(usable_cores(), 4))
        server.http.headers.update(floods.bearer(floods.OTHER))
        for _ in range(workers):
            rig.worker(cpu_threads=max(1, usable_cores() // workers))
        wait_for_workers(server, workers)
        small_jobs(server, 2)
        for kind in kinds:
            usual = statistics.median(small_jobs(server, 5)[1])
            with floods.flood(server, kind):
                time.sleep(2)
                warm, cold = small_jobs(server)
            time.sleep(1)
            rows.append(
                {
                    "flood": kind.__name__.replace("_", " "),
                    "workers": workers,
                    "small job, median ms": statistics.median(warm),
                    "small job, worst ms": max(warm),
                    "cold, median ms": statistics.median(cold),
                    "cold, worst ms": max(cold),
                    "cold / usual": statistics.median(cold) / usual,
                }
            )
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        alone, with_worker, _ = rig.serve(redis=""), rig.serve(), rig.worker()
        wait_for_workers(with_worker, 1)
        rows = {size: latency(rig, alone, with_worker, size) for size in SIZES}
        rows["run"] = latency(rig, alone, with_worker, "4 KiB", run_seconds=0.05)
        x = np.ones(1024, np.float32)
        busy = interleaved({"worker": negating(with_worker, x, CONNECTIONS)}, sample_seconds=0.2)
    during = [*flooded(0), *flooded(2)]
    summary = {
        "4 KiB through a worker, extra ms (at most 3)": rows["4 KiB"]["extra, ms"],
        "the same, back to back": rows["run"]["extra, ms"],
        "16 MiB through a worker / raw Redis (at most 1.5)": rows["16 MiB"]["worker / raw"],
        "4 KiB jobs a second through one service and one worker": CONNECTIONS / busy["worker"],
        "a small job during a flood, worst ms (at most 1000)": max(
            x["small job, worst ms"] for x in during
        ),
        "a cold compile during the worst flood / usual (at most 2)": max(
            x["cold / usual"] for x in during
        ),
    }
    tables = {
        "One request: Neg of float32": list(rows.values()),
        "During another key's flood": during,
    }
    report("fleet", tables, summary)


if __name__ == "__main__":
    main()
