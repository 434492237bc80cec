"""What HTTP costs: cached compiles, large tensors, peak memory and starting up.

The client is a bare socket with reused buffers, so that the servers are what is measured.
Memory is read from /proc, so this needs Linux.
"""

import contextlib
import itertools
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, interleaved, report
from kernelmill import wire
from tests.servers import KERNELMILL, environment, free_port, wait_until

MIB = 2**20
CONNECTIONS = 8
# More than the service remembers plans for, so that each request is planned afresh.
SHAPES = 50_000
EMPTY, CACHED = "empty FastAPI route", "cached /v1/compile, a new shape each time"

Message = Sequence[bytes | memoryview]


def message(line: str, headers: Mapping[str, str], *body: bytes | memoryview) -> Message:
    fields = {**headers, "Host": "localhost", "Content-Length": sum(map(len, body))}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    parts = [f"{line} HTTP/1.1\r\n{head}\r\n".encode(), *body]
    return parts if sum(map(len, body)) > MIB else [b"".join(parts)]


class Connection:
    def __init__(self, port: int, largest_answer: int = MIB) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = memoryview(bytearray(largest_answer))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, request: Message) -> None:
        for part in request:
            self._socket.sendall(part)

    def receive(self) -> memoryview:
        """The answer's body, until the next one overwrites it."""
        first = self._socket.recv(4096)
        head, _, start = first.partition(b"\r\n\r\n")
        if head.startswith(b"HTTP/1.1 200") and b"transfer-encoding: chunked" in head:
            return self._chunks(start)
        length = re.search(rb"\ncontent-length: (\d+)", head)
        if not (head.startswith(b"HTTP/1.1 200") and length):
            raise RuntimeError(f"the server answered {first!r}")
        body = self._buffer[: int(length[1])]
        body[: len(start)] = start
        if rest := body[len(start) :]:
            self._socket.recv_into(rest, flags=socket.MSG_WAITALL)
        return body

    def _chunks(self, data: bytes) -> memoryview:
        parts = []
        while True:
            line, ending, rest = data.partition(b"\r\n")
            if not ending or len(rest) < (size := int(line, 16)) + 2:
                if not (more := self._socket.recv(MIB // 16)):
                    raise RuntimeError("the server hung up")
                data += more
            elif size:
                parts.append(rest[:size])
                data = rest[size + 2 :]
            else:
                return memoryview(b"".join(parts))

    def ask(self, request: Message) -> memoryview:
        self.send(request)
        return self.receive()


@contextlib.contextmanager
def running(command: Sequence[str], ready_path: str) -> Iterator[tuple[int, int]]:
    """A server's port and process id, once it answers."""
    port = free_port()

    def answers() -> bool:
        with contextlib.suppress(ConnectionRefusedError):
            return bool(Connection(port).ask(message(f"GET {ready_path}", {})))
        return False

    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        env = environment(cache_dir=folder, store=Path(folder, "store"))
        with subprocess.Popen([*command, "--port", str(port)], env=env, stderr=log) as process:
            try:
                wait_until(answers)
                yield port, process.pid
            finally:
                process.terminate()


def service() -> contextlib.AbstractContextManager[tuple[int, int]]:
    """With its defaults, which log every request."""
    return running([*KERNELMILL, "serve"], "/readyz")


def peer() -> contextlib.AbstractContextManager[tuple[int, int]]:
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "benchmarks.serving.wire_peer:app",
        "--no-access-log",
    ]
    return running([*command, "--timeout-keep-alive", "600"], "/openapi.json")


def exp_request(x: np.ndarray) -> Message:
    request = {"op": "Exp", "device": "cpu", "inputs": [{"dtype": "float32", "shape": x.shape}]}
    frame = wire.Frame(request, [x])
    headers = {**frame.http_headers, "Accept": wire.MEDIA_TYPE}
    return message("POST /v1/execute", headers, json.dumps(request).encode(), wire.raw_bytes(x))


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
