"""Clients that check every answer."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import numpy as np

from tests.service.calls import framed, unframed


class Outcome(NamedTuple):
    status: int
    text: str  # The worker's name, or the problem's detail.
    started: float
    seconds: float


def add(http, size=3, *, seed=0, expr="x + 1", device="cpu", request_id=None):
    """Ask for `x + N` on values of this call's own. A wrong result fails the test."""
    x = np.arange(seed, seed + size, dtype=np.int32)
    inputs = [{"name": "x", "dtype": "int32", "shape": [size]}]
    keywords = framed({"expr": expr, "inputs": inputs, "device": device}, x)
    if request_id:
        keywords["headers"]["X-Request-ID"] = request_id
    started = time.monotonic()
    response = http.post("/v1/execute", **keywords)
    seconds = time.monotonic() - started
    if response.status_code != 200:
        return Outcome(response.status_code, response.json()["detail"], started, seconds)
    header, data = unframed(response)
    assert data == (x + int(expr.split()[-1])).tobytes()
    return Outcome(200, header["worker"], started, seconds)


def client_of(server):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.Client(base_url=server.url, timeout=120, trust_env=False, limits=limits)


@contextlib.contextmanager
def under_load(server, *, clients=4, pause=0.04, device="cpu"):
    """Small and chunked requests all the while. Gives the growing list of their outcomes."""
    outcomes, seeds, done = [], itertools.count(), threading.Event()

    def keep_asking():
        while not done.wait(pause):
            seed = next(seeds)
            size = 40_000 if seed % 3 == 0 and device == "cpu" else 100
            outcomes.append(add(http, size, seed=seed, device=device))

    with client_of(server) as http, ThreadPoolExecutor(clients) as threads:
        futures = [threads.submit(keep_asking) for _ in range(clients)]
        try:
            yield outcomes
        finally:
            done.set()
        for future in futures:
            future.result()


def in_background(call, *arguments, **keywords):
    threads = ThreadPoolExecutor(1)
    future = threads.submit(call, *arguments, **keywords)
    threads.shutdown(wait=False)
    return future
