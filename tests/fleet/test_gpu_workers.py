"""A worker for each GPU, with faults injected where CuPy would report them."""

import socket

import pytest

from tests.fleet.load import add
from tests.fleet.rig import Rig, wait_for_workers
from tests.ptx import StandInGpus
from tests.servers import wait_until
from tests.service.calls import answer, problem

HOST = socket.gethostname()


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("fleet"), "--maxmemory", "32mb", lease_seconds=3) as rig:
        rig.api = rig.serve("--require-gpu", execute_seconds=6)
        rig.gpus = StandInGpus(tmp_path_factory.mktemp("gpus"), targets=["sm_90", "sm_90"])
        rig.command = rig.worker("gpu", env=rig.gpus.environment)
        rig.starts = 2
        yield rig


@pytest.fixture
def http(rig):
    """Once both workers are ready, as a new process launches a test kernel."""
    rig.command.wait_for_starts(rig.starts)
    wait_for_workers(rig.api, 2)
    wait_until(lambda: add(rig.api.http, device="gpu").status == 200)
    return rig.api.http


def wait_for_replacements(rig, count):
    rig.starts += count
    started = rig.command.wait_for_starts(rig.starts)
    assert len(started) == rig.starts
    return dict(started)


def test_each_gpu_has_a_worker_that_compiles_for_it_through_the_shared_cache(rig, http):
    workers = [{"name": f"{HOST}:{i}", "device": "gpu", "target": "sm_90"} for i in range(2)]
    assert answer(http.get("/v1/workers")) == {"workers": workers}
    assert answer(http.get("/v1/targets"))["default"] == "sm_90"
    assert http.get("/readyz").status_code == 200
    request = {"op": "Maximum", "dtype": "uint32", "inputs": [{"data": [1, 2**32 - 1]}] * 2}
    ran = answer(http.post("/v1/execute", json=request))
    assert (ran["outputs"][0]["data"], ran["device"]) == ([1, 2**32 - 1], "gpu")
    assert ran["worker"] in (f"{HOST}:0", f"{HOST}:1")
    assert http.get(f"/v1/kernels/{ran['kernel']}/cubin").content.startswith(b"\x7fELF")
    compiled = answer(http.post("/v1/compile", json={**request, "inputs": [], "shape": [2]}))
    assert (compiled["id"], compiled["cached"]) == (ran["kernel"], True)
    (kernel,) = answer(http.post("/v1/execute", json=request | {"profile": True}))["profile"]
    assert (kernel["calls"], kernel["sources"]) == (1, [{"node": "Maximum"}])
    assert add(http, 20_000, device="gpu").status == 200
    assert add(http, device="cpu")[:2] == (200, "local")


def test_a_sticky_error_replaces_the_process_and_the_job_is_sent_again(rig, http):
    before, retries = dict(rig.command.started), rig.api.metric("retries_total")
    launches = len(rig.gpus.launch_pids())
    rig.gpus.inject("sticky")
    assert add(http, device="gpu").status == 200
    broken = rig.gpus.launch_pids()[launches]
    after = wait_for_replacements(rig, 1)
    assert set(before.values()) - set(after.values()) == {broken}
    assert after.keys() == before.keys()
    assert broken not in rig.gpus.launch_pids()[launches + 1 :]
    assert rig.api.metric("retries_total") == retries + 1


@pytest.mark.sweep
def test_an_overrun_is_a_504_and_replaces_the_process(rig, http):
    retries = rig.api.metric("retries_total")
    rig.gpus.inject("hang")
    assert add(http, device="gpu").status == 504
    hung = rig.gpus.launch_pids()[-1]
    assert hung not in wait_for_replacements(rig, 1).values()
    assert rig.api.metric("retries_total") == retries


def test_out_of_memory_is_a_503_that_is_not_retried(rig, http):
    launches = len(rig.gpus.launch_pids())
    rig.gpus.inject("oom")
    outcome = add(http, device="gpu")
    assert outcome.status == 503
    assert "out of memory" in outcome.text
    assert len(rig.gpus.launch_pids()) == launches + 1
    assert add(http, device="gpu").status == 200
    assert len(rig.command.started) == rig.starts


def test_tensors_that_redis_could_never_hold_are_refused(http):
    outcome = add(http, 17 * 2**18, device="gpu")
    assert outcome.status == 413
    assert "maxmemory" in outcome.text


def test_a_full_redis_is_a_503(rig, http):
    rig.redis.client.config_set("maxmemory", 1)
    try:
        outcome = add(http, device="gpu")
        assert outcome.status == 503
        assert "Redis is full" in outcome.text
    finally:
        rig.redis.client.config_set("maxmemory", "32mb")
    assert add(http, device="gpu").status == 200


def test_an_outage_does_not_hide_behind_the_cpu(rig, http):
    rig.command.process.terminate()
    assert rig.command.process.wait(30) == 0
    wait_for_workers(rig.api, 0)
    assert "no GPU is live" in problem(http.get("/readyz"), 503)
    assert add(http, device="auto").status == 503
    assert answer(http.get("/v1/targets"))["default"] == "sm_80"

    rig.gpus.set_targets([])
    without_gpus = rig.worker("gpu", env=rig.gpus.environment)
    assert without_gpus.process.wait(60) == 1
    assert "--device cpu" in without_gpus.log

    rig.gpus.set_targets(["sm_90", "sm_90"])
    rig.command, rig.starts = rig.worker("gpu", env=rig.gpus.environment), 2
