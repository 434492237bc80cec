"""Many clients from one thread and bare sockets, so that the server is what is measured."""

import selectors
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.processes import cpu_seconds
from benchmarks.serving.bare_client import Connection, Message


class Round(NamedTuple):
    seconds: float
    # The CPU time of the server's process, on all its threads.
    cpu_seconds: float
    latencies: list[float]


def crowd(
    port: int,
    pid: int,
    requests: Sequence[Message],
    seconds: float,
    check: Callable[[int, memoryview], None],
) -> Round:
    """Run a client for each request. It sends it again as soon as `check` has had the answer."""
    connections, latencies = [Connection(port) for _ in requests], []
    with selectors.DefaultSelector() as waiting:
        started, cpu_before = time.perf_counter(), cpu_seconds(pid)
        sent_at = [started] * len(requests)
        for client, connection in enumerate(connections):
            connection.send(requests[client])
            waiting.register(connection, selectors.EVENT_READ, client)
        while waiting.get_map():
            for (_, _, _, client), _ in waiting.select():
                check(client, connections[client].receive())
                latencies.append((now := time.perf_counter()) - sent_at[client])
                if now < started + seconds:
                    sent_at[client] = now
                    connections[client].send(requests[client])
                else:
                    waiting.unregister(connections[client])
    return Round(time.perf_counter() - started, cpu_seconds(pid) - cpu_before, latencies)
