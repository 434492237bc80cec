"""The store under kills, a huge upload and long use. Memory is read from /proc."""

import collections
import contextlib
import functools
import hashlib
import json
import os
import random
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import safetensors.numpy

from kernelmill import Client
from tests.fleet.rig import Rig, wait_for_workers
from tests.models.buckets import URL
from tests.models.dense import X, check_runs, expected, files_in, form, upload
from tests.processes import children_of, peak_mib, resident_mib, status_mib
from tests.servers import wait_until
from tests.service.calls import answer, raw_post

pytestmark = pytest.mark.sweep

MIB = 2**20
KILLS = 200
WEIGHTS = 40  # Enough that storing or collecting them takes long enough to be cut short.


def many_weights(seed):
    """Their sum shows the seed. Some are in every version, and the rest in this one alone."""
    values = [index if index % 4 == 0 else seed * 100 + index for index in range(WEIGHTS)]
    return {f"w{index}": np.full(5000, value, np.int32) for index, value in enumerate(values)}


def stored_versions(store):
    """Each version's seed, read as docs/model-store.md says. Each must be whole."""
    found = {}
    for path in (store / "model-store").glob("models/*/*.json"):
        if not (text := path.read_bytes()):
            continue
        sources = json.loads(text)["sources"]
        blobs = {}
        for entry in (sources["program"], *sources["arrays"]):
            blobs[entry["name"]] = content = (
                path.parents[2] / "blobs" / entry["blob"]
            ).read_bytes()
            assert hashlib.sha256(content).hexdigest() == entry["blob"]
        seed = int(np.frombuffer(blobs["w1"], np.int32)[0]) // 100
        assert all(blobs[name] == x.tobytes() for name, x in many_weights(seed).items())
        found[path.parent.name, int(path.stem)] = seed
    return found


def nth_start(server, count):
    """The process id and a client, once the service has started this many times."""

    def announced():
        assert server.process.poll() is None, server.log
        log = server.log
        found = re.findall(r"started process (\d+)", log), re.findall(r"serving on (\S+)\n", log)
        return min(map(len, found)) >= count and [one[count - 1] for one in found]

    pid, url = wait_until(announced, seconds=120)
    return int(pid), httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False)


def kill_during(pid, action, watched, draw):
    """At any moment, or just after a watched folder changes. Gives the answer if one came."""

    def state():
        with contextlib.suppress(FileNotFoundError):
            return [path.stat().st_mtime_ns for path in watched]

    before = state()
    with ThreadPoolExecutor(1) as threads:
        request = threads.submit(action)
        while watched and state() == before and not request.done():
            time.sleep(0.0002)
        time.sleep(draw.random() ** 3 * 0.04 if watched else draw.random() * 0.6)
        os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(httpx.TransportError):
        return request.result()


def test_kills_during_uploads_and_deletes_lose_and_tear_nothing(start_server, tmp_path):
    store, draw = tmp_path / "store", random.Random(0)
    program = " + ".join(many_weights(0))
    known, highest = {}, {"a": 0, "b": 0}
    outcomes = collections.Counter()
    server = start_server(store=store, command=[sys.executable, "-m", "tests.models.restarting"])
    pid, http = nth_start(server, 1)
    for seed in range(1, KILLS + 2):
        with contextlib.closing(http):
            index = answer(http.post("/v2/repository/index"))
            assert {(one["name"], int(one["version"])) for one in index} == known.keys()
            if seed % 25 == 1:
                for (name, version), its_seed in known.items():
                    ran = answer(http.post("/v1/execute", json={"model": f"{name}:{version}"}))
                    assert (
                        ran["outputs"][0]["data"] == sum(many_weights(its_seed).values()).tolist()
                    )
            if seed > KILLS:
                for name in {name for name, _ in known}:
                    http.delete(f"/v1/models/{name}")
                wait_until(lambda: not any(files_in(store).values()), what="an empty store")
                break

            name, doomed = draw.choice("ab"), set()
            blobs, manifests = store / "model-store/blobs", store / "model-store/models" / name
            if (own := [key for key in known if key[0] == name]) and draw.random() < 0.35:
                doomed = set(own) if draw.random() < 0.5 else {draw.choice(own)}
                reference = name if len(doomed) > 1 else f"{name}:{min(doomed)[1]}"
                action = functools.partial(http.delete, f"/v1/models/{reference}")
                watched = [draw.choice([blobs, manifests / f"{min(doomed)[1]}.json"])]
            else:
                weights = safetensors.numpy.save(many_weights(seed))
                files = {"program": ("p.py", program), "weights": ("w.safetensors", weights)}
                action = functools.partial(http.put, f"/v1/models/{name}", files=files)
                watched = draw.choice([[], [blobs], [blobs], [manifests]])
            response = kill_during(pid, action, watched, draw)

        pid, http = nth_start(server, seed + 1)
        now = stored_versions(store)
        assert {key: x for key, x in known.items() if key not in doomed}.items() <= now.items()
        added = {key: x for key, x in now.items() if key not in known}
        assert added in ({}, {(name, highest[name] + 1): seed})
        highest[name] += len(added)
        if response is not None:
            assert response.is_success, response.text
            assert not doomed & now.keys()
            assert doomed or (name, response.json()["version"]) in added
        kind = "delete" if doomed else "upload"
        outcomes[kind, "answered" if response else "done" if now != known else "not done"] += 1
        known = now
    print(dict(outcomes))
    assert outcomes["upload", "answered"] and outcomes["upload", "not done"]
    assert outcomes["delete", "done"]


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_2_gib_upload_adds_under_256_mib(start_server, tmp_path, request, place):
    count = 2**29
    header = {"w": {"dtype": "I32", "shape": [count], "data_offsets": [0, 4 * count]}}
    text = json.dumps(header).encode()
    with (tmp_path / "w.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + np.int32(5).tobytes())
        file.seek(4 * (count - 2), os.SEEK_CUR)
        file.write(np.int32(7).tobytes())
    (tmp_path / "ends.py").write_text("w[0] + w[-1]")
    options = {"store": URL, "env": request.getfixturevalue("seaweed").env} if place == "s3" else {}
    server = start_server(**options)
    pid = server.process.pid
    with Client(server.url) as mill, ThreadPoolExecutor(1) as threads:
        idle, compilers, child_peak = status_mib(pid, "VmRSS"), children_of(pid), 0
        started = time.monotonic()
        loading = threads.submit(
            mill.load, tmp_path / "ends.py", weights=tmp_path / "w.safetensors"
        )
        while not loading.done():
            time.sleep(0.05)
            with contextlib.suppress(OSError, TypeError):  # A process or thread that has ended.
                child_peak = max([child_peak, *map(peak_mib, children_of(pid) - compilers)])
        added = peak_mib(pid) - idle
        print(f"{time.monotonic() - started:.1f} s, {added:.0f} MiB + child {child_peak:.0f}")
        assert 0 < added + child_peak < 256
        assert loading.result()() == 12
        with Client(
            start_server(**options or {"store": server.log_path.parent / "store"}).url
        ) as other:
            assert other.model("ends")() == 12
        mill.delete_model("ends")


def test_replacing_models_leaves_memory_disk_and_redis_flat(tmp_path):
    columns = 400_000  # 8 MB of weights.
    with Rig(tmp_path, lease_seconds=20, store=tmp_path / "store") as rig:
        api, worker = rig.serve(), rig.worker()
        wait_for_workers(api, 1)
        pids = api.process.pid, worker.wait_for_starts(1)[0][1]
        history = []
        with Client(api.url) as mill:
            for seed in range(64):
                version = upload(api.http, name := f"m{seed % 2}", seed, columns)
                y, _ = mill.model(name)(mill.put(X), 2, keep=[1])
                assert np.array_equal(y, expected(seed, columns)[0])
                if version > 1:
                    mill.delete_model(f"{name}:{version - 1}")
                abandoned = api.http.build_request("PUT", "/", **form(seed, columns))
                headers = {
                    key: abandoned.headers[key] for key in ("Content-Type", "Content-Length")
                }
                with raw_post(api, abandoned.read()[:-99], headers, "/v1/models/m", "PUT"):
                    pass
                if seed % 8 == 7:
                    wait_until(lambda: not api.metric("bytes_in_flight"))
                    disk = files_in(tmp_path / "store")
                    redis_mib = rig.redis.client.info("memory")["used_memory"] / MIB
                    memory = [resident_mib(pid) for pid in pids]
                    descriptors = len(os.listdir(f"/proc/{pids[0]}/fd"))
                    history.append(
                        [sum(disk.values()) / MIB, len(disk), descriptors, redis_mib, *memory]
                    )
                    print(seed + 1, np.round(history[-1], 1), flush=True)
        rig.wait_until_clean()
        # A round uploads 61 MiB, and abandons as much.
        assert (history[-1] - np.max(history[:4], axis=0) < [1, 1, 4, 1, 24, 24]).all()


def test_model_requests_all_succeed_when_a_worker_is_killed(tmp_path):
    with Rig(tmp_path, lease_seconds=5) as rig:
        api, workers = rig.serve(), [rig.worker(), rig.worker()]
        wait_for_workers(api, 2)
        upload(api.http, "m", 1, 20_000)
        ran_on, has_enough = [], threading.Event()

        def load():
            while not has_enough.is_set():
                ran_on.append(check_runs(api.http, "m", 1, 20_000)["worker"])

        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(load) for _ in range(4)]
            try:
                wait_until(lambda: {worker.name for worker in workers} <= set(ran_on))
                workers[0].signal_all(signal.SIGKILL)
                wait_for_workers(api, 1)
                before = len(ran_on)
                wait_until(lambda: len(ran_on) > before + 20)
            finally:
                has_enough.set()
        assert [client.result() for client in clients] == [None] * 4
        assert set(ran_on[-10:]) == {workers[1].name}
