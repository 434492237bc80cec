"""Memory over tens of thousands of requests."""

import functools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelmill import Client
from tests.fleet.load import add, client_of
from tests.fleet.rig import Rig, wait_for_workers
from tests.processes import children_of, resident_mib
from tests.service.calls import answer, framed, problem, raw_post

KERNELS = 2000
ROUNDS, ROUND_REQUESTS = 13, 5000
# By then every cache has been filled, and each of malloc's arenas has served a large request.
SETTLED_ROUND = 6
MIB = 2**20


def program(kernel):
    return f"x + {kernel % KERNELS}"


def compile_kernel(http, kernel):
    request = {"expr": program(kernel), "dtype": "int32", "shape": [4096], "target": "sm_90"}
    return answer(http.post("/v1/compile", json=request))


def one_request(api, http, number):
    if number < 3 * KERNELS:  # First each kernel for the GPU, on a worker, and in the service.
        kernel, chance = number // 3, (0.0, 0.5, 0.8)[number % 3]
    else:
        kernel, chance = random.Random(number).randrange(KERNELS), random.Random(-number).random()
    size = 100 + number % 4000
    if chance < 0.15:
        compile_kernel(http, kernel)
    elif chance < 0.70:
        outcome = add(http, size, seed=number, expr=program(kernel))
        assert outcome.status == 200
        assert outcome.text != "local"
    elif chance < 0.88:
        inputs = [{"name": "x", "dtype": "int32", "data": list(range(size % 50 + 2))}]
        ran = answer(http.post("/v1/execute", json={"expr": program(kernel), "inputs": inputs}))
        assert ran["outputs"][0]["data"] == [value + kernel for value in inputs[0]["data"]]
    elif chance < 0.95:
        size *= 100 if chance > 0.94 else 10
        assert add(http, 20_000 + size, seed=number, expr=program(kernel)).status == 200
    elif chance < 0.99:
        problem(http.post("/v1/execute", json={"expr": f"f{number}(1)"}), 422)
    else:  # A client that does not wait.
        request = {"expr": program(kernel), "dtype": "int32"}
        request["inputs"] = [{"name": "x", "shape": [100_000]}]
        keywords = framed(request, np.zeros(100_000, np.int32))
        with raw_post(api, keywords["content"], keywords["headers"]):
            pass


@pytest.mark.sweep
def test_memory_is_flat_and_no_tensor_is_left(tmp_path):
    with Rig(tmp_path, "--maxmemory", "512mb", lease_seconds=20) as rig:
        api, workers = rig.serve(), [rig.worker(), rig.worker()]
        wait_for_workers(api, 2)
        pids = {"api": api.process.pid}
        pids |= {f"worker {i}": x.wait_for_starts(1)[0][1] for i, x in enumerate(workers)}
        history = []
        with client_of(api) as http, ThreadPoolExecutor(6) as threads:
            for first in range(0, ROUNDS * ROUND_REQUESTS, ROUND_REQUESTS):
                numbers = range(first, first + ROUND_REQUESTS)
                list(threads.map(lambda number: one_request(api, http, number), numbers))
                memory = {"redis": rig.redis.client.info("memory")["used_memory"] / MIB}
                for name, pid in pids.items():
                    memory[name] = resident_mib(pid)
                    memory[f"{name}'s compiler"] = sum(map(resident_mib, children_of(pid)))
                history.append(memory)
                print(
                    numbers.stop, {name: round(mib, 1) for name, mib in memory.items()}, flush=True
                )
        rig.wait_until_clean()
        assert len(rig.redis.client.keys("kernelmill:*:expr-int32-sm_90-*")) >= KERNELS
        assert api.metric("retries_total") == 0
        assert [len(worker.started) for worker in workers] == [1, 1]
        for name, settled in history[SETTLED_ROUND].items():
            # 8 MiB over the last 30,000 requests would be 280 bytes each.
            assert history[-1][name] < settled + 8, name


def one_visit(api, http, number):
    """A client keeps and replaces tensors, and then frees them or just goes."""
    size = random.Random(number).choice([10, 5000, 50_000, 300_000])
    x = np.arange(number, number + size, dtype=np.int32)
    if number % 4 == 0:
        upload = framed({"inputs": [{"dtype": "int32", "shape": [size]}]}, x)
        (kept,) = answer(http.post("/v1/tensors", **upload))["tensors"]
        step = {"op": "Neg", "inputs": [{"tensor": kept["tensor"]}], "keep": True}
        answer(http.post("/v1/execute", json=step))
        with raw_post(api, upload["content"], upload["headers"]):
            pass
        with raw_post(api, json.dumps(step).encode(), {}):
            return
    with Client(api.url) as mill:
        t, other = mill.put(x), mill.put(np.int32(1))
        for _ in range(6):
            t = mill.run("AddV2", t, other, keep=True)
        assert np.array_equal(t.numpy(), x + 6)


@pytest.mark.sweep
def test_kept_abandoned_and_replaced_tensors_leave_memory_and_redis_flat(tmp_path):
    visits = 250
    with Rig(tmp_path, lease_seconds=20, tensor_idle_seconds=5) as rig:
        apis, workers = [rig.serve(), rig.serve()], [rig.worker(), rig.worker()]
        pids = [api.process.pid for api in apis] + [x.wait_for_starts(1)[0][1] for x in workers]
        history = []
        with ThreadPoolExecutor(4) as threads:
            for first in range(0, 8 * visits, visits):
                wait_for_workers(api := apis[first // visits % 2], 2)
                visit = functools.partial(one_visit, api, api.http)
                list(threads.map(visit, range(first, first + visits)))
                time.sleep(7)  # For what was abandoned to expire.
                redis_mib = rig.redis.client.info("memory")["used_memory"] / MIB
                history.append([redis_mib, *(resident_mib(pid) for pid in pids)])
                print(first + visits, np.round(history[-1], 1), flush=True)
        rig.wait_until_clean()
        assert [len(worker.started) for worker in workers] == [1, 1]
        # One round abandons some 45 MiB. Idle buffers and malloc's arenas vary by less.
        assert (np.array(history[-1]) < np.max(history[:4], axis=0) + 16).all()
