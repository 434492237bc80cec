"""Mixed models, lengths and keys, while workers are killed and Redis restarts.

KERNELMILL_TEST_LOAD_SECONDS says for how long. Memory is read from /proc, so this needs Linux.
"""

import collections
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.batching.crowds import ENCODER, MIXER, WORDS, call, reference, texts, upload
from tests.fleet.load import client_of
from tests.fleet.rig import Rig, wait_for_workers
from tests.processes import resident_mib
from tests.service.calls import unframed

pytestmark = pytest.mark.sweep

SECONDS = float(os.environ.get("KERNELMILL_TEST_LOAD_SECONDS", "90"))
CLIENTS, FAULT_SECONDS = 16, 8
KEYS = ["first-key-0123456789", "second-key-0123456789", "third-key-0123456789"]
# By name: the program, the width, and the upload's `batching`.
MODELS = {
    "encoder": (ENCODER, 256, None),
    "loose": (ENCODER, 128, True),
    "off": (ENCODER, 64, False),
    "mixer": (MIXER, 128, True),
}
SHAPES = [(1, 6)] * 8 + [(1, 1), (3, 6), (1, 17), (2, 300)]


def auth(key):
    return {"Authorization": f"Bearer {key}"}


def first_answers(http):
    """For each model and shape, some inputs with the bytes that they give alone."""
    known = {}
    for name, (rows, length) in itertools.product(MODELS, set(SHAPES)):
        known[name, rows, length] = []
        for ids in texts(4, length, rows):
            path, content, headers = call(name, ids)
            _, data = unframed(http.post(path, content=content, headers=headers | auth(KEYS[0])))
            expected = reference(*MODELS[name][:2], ids).ravel()
            np.testing.assert_allclose(np.frombuffer(data, "f4"), expected, atol=2e-3)
            known[name, rows, length].append((ids, data))
    return known


def ask(http, known, rng):
    """What became of one request. A wrong answer fails the test."""
    name = rng.choices(list(MODELS), [9, 2, 1, 2])[0]
    ids, expected = rng.choice(known[name, *rng.choice(SHAPES)])
    is_bad, is_open = rng.random() < 0.02, rng.random() < 0.3
    path, content, headers = call(name, ids + WORDS * is_bad, open_inference=is_open)
    response = http.post(path, content=content, headers=headers | auth(rng.choice(KEYS)))
    if response.status_code == 503:  # Its job was lost twice.
        return "lost"
    if is_bad:
        assert (response.status_code, "range" in response.text) == (400 if is_open else 422, True)
        return "refused"
    header, data = unframed(response)
    if name == "loose":
        np.testing.assert_allclose(*(np.frombuffer(x, "f4") for x in (data, expected)), atol=1e-4)
    else:
        assert data == expected
    assert "batch_size" not in header or name in ("encoder", "loose")
    if "batch_size" in header:
        return "batched here" if header["worker"] == "local" else "batched on a worker"
    return "answered"


def test_no_answer_is_wrong_and_memory_is_flat(tmp_path):
    with Rig(tmp_path, "--maxmemory", "256mb", lease_seconds=3) as rig:
        api = rig.serve(api_keys=KEYS[0], run_keys=",".join(KEYS[1:]))
        api.http.headers.update(auth(KEYS[0]))
        steady, victim = (rig.worker(cache_dir=tmp_path / "cache") for _ in range(2))
        wait_for_workers(api, 2)
        for name, (text, width, batching) in MODELS.items():
            upload(api, tmp_path, name, text, width, KEYS[0], batching=batching)
        pids = {"service": api.process.pid, "worker": steady.wait_for_starts(1)[0][1]}
        known, history, done = first_answers(api.http), [], threading.Event()

        def keep_asking(seed):
            rng, outcomes = random.Random(seed), collections.Counter()
            try:
                while not done.is_set():
                    outcomes[ask(http, known, rng)] += 1
            finally:
                done.set()
            return outcomes

        def kill_a_worker():
            os.kill(victim.wait_for_starts(next(starts))[-1][1], signal.SIGKILL)

        starts, faults = itertools.count(1), itertools.cycle([kill_a_worker, rig.redis.restart])
        with client_of(api) as http, ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(keep_asking, seed) for seed in range(CLIENTS)]
            end = time.monotonic() + SECONDS
            try:
                while not done.wait(FAULT_SECONDS):
                    history.append({name: resident_mib(pid) for name, pid in pids.items()})
                    history[-1]["redis"] = rig.redis.client.info("memory")["used_memory"] / 2**20
                    print({name: round(mib) for name, mib in history[-1].items()}, flush=True)
                    if time.monotonic() > end:
                        break
                    next(faults)()
            finally:
                done.set()
            outcomes = sum((x.result() for x in clients), collections.Counter())
        print(dict(outcomes))
        assert outcomes["batched on a worker"] and outcomes["refused"]
        assert outcomes["lost"] <= outcomes.total() / 50
        assert (len(steady.started), api.metric("bytes_in_flight")) == (1, 0)
        rig.wait_until_clean()
        # Plans, weights and buffers fill their caches in the first half.
        for name, last in history[-1].items():
            assert last < max(x[name] for x in history[: len(history) // 2 + 1]) + 24, name
