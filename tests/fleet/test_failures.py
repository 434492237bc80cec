"""Workers and Redis that die, freeze and come back."""

import random
import signal
import time

import numpy as np
import pytest

from kernelmill import Client, RequestError, UnavailableError
from tests.fleet.fragile import POISON, SLOW, STUCK
from tests.fleet.load import add, in_background, under_load
from tests.fleet.rig import FRAGILE, PASSWORD, Rig, listed, wait_for_workers
from tests.servers import wait_until
from tests.service.calls import answer, problem


def wait_for_answers_from(outcomes, *workers):
    since = time.monotonic()
    names = {worker.name for worker in workers}
    wait_until(lambda: names <= {one.text for one in outcomes if one.started > since})


def taker_of(request_id, workers):
    return wait_until(lambda: next((x for x in workers if f"[{request_id}]" in x.log), None))


@pytest.mark.sweep
def test_no_request_is_lost_to_a_redis_restart_or_a_killed_worker(tmp_path):
    """With the default lease, which is what the documented delays rest on."""
    with Rig(tmp_path) as rig:
        api = rig.serve()
        workers = [rig.worker(command=FRAGILE, log_level="DEBUG") for _ in range(2)]
        wait_for_workers(api, 2)
        with under_load(api) as outcomes:
            wait_for_answers_from(outcomes, *workers)
            running = in_background(add, api.http, 40_000, expr=SLOW, request_id="restarted")
            taker_of("restarted", workers)
            rig.redis.restart()
            outcomes.append(running.result())
            wait_for_answers_from(outcomes, *workers)

            running = in_background(add, api.http, 40_000, expr=SLOW, request_id="killed")
            victim = taker_of("killed", workers)
            (survivor,) = set(workers) - {victim}
            victim.stop()
            wait_until(lambda: listed(api) == [survivor.name], seconds=10)
            outcomes.append(running.result())
            assert running.result().text == survivor.name
            wait_for_answers_from(outcomes, survivor)
        assert {outcome.status for outcome in outcomes} == {200}
        assert "local" not in {outcome.text for outcome in outcomes}
        assert max(outcome.seconds for outcome in outcomes) < 15
        assert api.metric("retries_total") >= 2
        rig.wait_until_clean()


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("fleet"), "--maxmemory", "32mb", lease_seconds=2) as rig:
        rig.api = rig.serve(execute_seconds=20)
        rig.workers = []
        yield rig


@pytest.fixture
def rig(shared_rig):
    """With two live workers, whatever the last test did."""
    rig = shared_rig
    rig.workers = [worker for worker in rig.workers if worker.process.poll() is None]
    while len(rig.workers) < 2:
        rig.workers.append(rig.worker(command=FRAGILE, log_level="DEBUG", max_kept_bytes="1MiB"))
    wait_until(lambda: sorted(listed(rig.api)) == sorted(x.name for x in rig.workers))
    return rig


def test_a_job_that_kills_its_worker_is_tried_twice(rig):
    starts = sum(len(worker.started) for worker in rig.workers)
    retries = rig.api.metric("retries_total")
    size = 9 * 2**18  # Over half of the budget, so the first try must give its share back.
    outcome = add(rig.api.http, size, expr=POISON, request_id="poison")
    assert outcome.status == 503
    assert "lost twice" in outcome.text
    with under_load(rig.api) as outcomes:
        wait_for_answers_from(outcomes, *rig.workers)
    assert {outcome.status for outcome in outcomes} == {200}
    assert sum(worker.log.count("[poison]") for worker in rig.workers) == 2
    assert sum(len(worker.started) for worker in rig.workers) == starts + 2
    assert rig.api.metric("retries_total") == retries + 1
    rig.wait_until_clean()


def test_a_frozen_worker_loses_its_job_and_leaves_nothing_when_it_wakes(rig):
    running = in_background(add, rig.api.http, 40_000, expr=SLOW, request_id="frozen")
    sleeper = taker_of("frozen", rig.workers)
    sleeper.signal_all(signal.SIGSTOP)
    try:
        (other,) = set(rig.workers) - {sleeper}
        assert running.result()[:2] == (200, other.name)
    finally:
        sleeper.signal_all(signal.SIGCONT)
    wait_until(lambda: f"[frozen] {sleeper.name} dropped the job" in sleeper.log)
    assert not rig.redis.client.keys("kernelmill:tensor:*")


@pytest.fixture
def mill(rig):
    with Client(rig.api.url) as mill:
        yield mill


def holder_of(tensor, rig):
    return next(worker for worker in rig.workers if worker.name == tensor.worker)


def step(http, expr, tensor_id, request_id="step"):
    """A request that keeps its output and frees its input."""
    inputs = [{"name": "x", "tensor": tensor_id}]
    request = {"expr": expr, "inputs": inputs, "keep": True, "free": [tensor_id]}
    return http.post("/v1/execute", json=request, headers={"X-Request-ID": request_id})


def test_a_step_frees_its_own_input_only_once_it_has_succeeded(rig, mill):
    http, t = rig.api.http, mill.put(np.int32([5, 7]))
    assert "out of range" in problem(step(http, "x[x]", t.id), 422)
    assert t.numpy().tolist() == [5, 7]
    running = in_background(step, http, SLOW, t.id, "own-input")
    taker_of("own-input", rig.workers)
    rig.redis.restart()
    result = answer(running.result())["outputs"][0]["tensor"]
    assert "was deleted" in problem(http.get(f"/v1/tensors/{t.id}"), 404)
    assert answer(http.get(f"/v1/tensors/{result}"))["outputs"][0]["data"] == [893, 895]
    assert http.delete(f"/v1/tensors/{result}").is_success


def test_a_full_worker_passes_new_tensors_to_one_with_room(rig, mill):
    large, small = np.ones(1_000_000, np.uint8), np.arange(20_000, dtype=np.int32)
    filler = mill.put(large)
    for _ in range(6):
        for make in (mill.put, lambda x: mill.run("Identity", x, keep=True)):
            t = make(small)
            assert t.worker not in (filler.worker, "local")
            assert np.array_equal(t.numpy(), small)
            t.delete()
    doubled = mill.run("AddV2", filler, filler, keep=True)
    assert (doubled.worker != filler.worker, mill.run("Min", doubled)) == (True, 2)
    with pytest.raises(UnavailableError, match="the CPU is full"):
        mill.put(small)
    # A step needs no room for the input that it frees.
    tensor_id = filler.id
    for _ in range(3):
        tensor_id = answer(step(rig.api.http, "x + 1", tensor_id))["outputs"][0]["tensor"]
    assert rig.api.http.delete(f"/v1/tensors/{tensor_id}").is_success


def test_a_frozen_workers_tensor_is_called_lost_only_if_it_will_never_come_back(rig, mill):
    kept = mill.put([1])
    sleeper = holder_of(kept, rig)
    given_up, deleted = (mill.run("Neg", kept, keep=True) for _ in range(2))
    sleeper.signal_all(signal.SIGSTOP)
    try:
        for _ in range(2):  # First while the worker is still listed, and then while it is not.
            with pytest.raises(UnavailableError, match="is not answering"):
                kept.numpy()
        deleted.delete()
        # With its connections gone, nothing tells it from a worker that has died.
        rig.redis.client.client_kill_filter(_type="normal", skipme=True)
        wait_until(lambda: rig.api.http.get(f"/v1/tensors/{given_up.id}").status_code == 404)
    finally:
        sleeper.signal_all(signal.SIGCONT)
    wait_until(lambda: sleeper.name in listed(rig.api))
    assert kept.numpy().tolist() == [1]
    for gone in (given_up, deleted):
        with pytest.raises(RequestError, match=gone.id):
            gone.numpy()


def test_a_tensor_is_not_called_lost_while_its_worker_reconnects(rig, mill):
    t = mill.put([1])
    late = holder_of(t, rig)
    late.signal_all(signal.SIGSTOP)
    try:
        rig.redis.stop()
        wait_until(lambda: not listed(rig.api))
        rig.redis.start()
        wait_until(lambda: rig.api.metric("redis_up"))
        fetching = in_background(rig.api.http.get, f"/v1/tensors/{t.id}")
        time.sleep(0.4)
    finally:
        late.signal_all(signal.SIGCONT)
    assert fetching.result().status_code in (200, 503)
    wait_until(lambda: late.name in listed(rig.api))
    assert t.numpy().tolist() == [1]


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_a_long_outage_of_redis_gives_clear_answers_and_ends_by_itself(rig, fault):
    running = in_background(add, rig.api.http, expr=SLOW, request_id=fault + "-redis")
    taker_of(fault + "-redis", rig.workers)
    with under_load(rig.api) as outcomes:
        rig.redis.process.send_signal(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
        try:
            assert running.result()[:2] == (503, "the job was lost: Redis cannot be reached")
            assert listed(rig.api) == []
            assert rig.api.metric("redis_up") == 0
            assert add(rig.api.http)[:2] == (200, "local")
        finally:
            rig.redis.process.send_signal(signal.SIGCONT)
            if fault == "stopped":
                rig.redis.restart()
        wait_for_answers_from(outcomes, *rig.workers)
    for outcome in outcomes:
        assert outcome.status == 200 or (outcome.status == 503 and "Redis" in outcome.text)
        assert PASSWORD not in outcome.text
        assert outcome.seconds < 15
    rig.wait_until_clean()


def test_sigterm_drains_a_worker(rig):
    retries = rig.api.metric("retries_total")
    running = in_background(add, rig.api.http, expr=SLOW, request_id="drained")
    leaver = taker_of("drained", rig.workers)
    name = leaver.name
    with under_load(rig.api) as outcomes:
        leaver.process.terminate()
        assert running.result()[:2] == (200, name)
        assert leaver.process.wait(30) == 0
    assert name not in listed(rig.api)
    assert {outcome.status for outcome in outcomes} == {200}
    assert name not in {outcome.text for outcome in outcomes}
    assert rig.api.metric("retries_total") == retries


def test_a_job_queued_behind_the_last_worker_runs_in_the_service(rig):
    killed, last = rig.workers
    killed.process.kill()  # Only the command: the process that it started must notice.
    killed.process.wait()
    wait_for_workers(rig.api, 1)
    running = in_background(add, rig.api.http, expr=SLOW, request_id="last")
    taker_of("last", [last])
    queued = in_background(add, rig.api.http, 40_000)
    wait_until(lambda: rig.redis.client.llen("kernelmill:queue:cpu"))
    last.process.terminate()
    assert queued.result()[:2] == (200, "local")
    assert running.result().status == 200
    assert last.process.wait(30) == 0


@pytest.mark.sweep
def test_the_service_tells_of_workers_that_crash_as_they_start(tmp_path):
    with Rig(tmp_path) as rig:
        api = rig.serve()
        rig.worker(command=FRAGILE, env={"WORKERS_CRASH": "1"})
        wait_until(lambda: "is failing: its process ended (exit status 9)" in api.log)
        assert (api.metric("failing_workers", device="cpu"), listed(api)) == (1, [])


@pytest.mark.sweep
def test_stuck_work_shows_in_a_metric_and_does_not_outlive_sigterm(start_server):
    server = start_server(command=FRAGILE, execute_seconds=2)
    wait_until(
        lambda: add(server.http, 2**20, expr=STUCK).status == 504 and server.metric("overdue_jobs")
    )
    server.process.terminate()
    assert server.process.wait(60) == 1
    assert "without the work that has not stopped" in server.log


@pytest.mark.sweep
def test_a_process_that_is_deaf_to_its_deadline_is_replaced(rig):
    running = in_background(add, rig.api.http, expr=STUCK, request_id="stuck")
    worker = taker_of("stuck", rig.workers)
    starts = len(worker.started)
    assert running.result().status == 504
    worker.wait_for_starts(starts + 1)
    assert "stuck long past" in worker.log


@pytest.mark.sweep
def test_minutes_of_chaos_under_full_load(tmp_path):
    """One fault at a time, as a job that meets two may be refused."""
    faults = ["kill", "restart", "drain", "freeze"] * 4
    random.Random(5).shuffle(faults)
    with Rig(tmp_path) as rig:
        api, workers = rig.serve(), [rig.worker(), rig.worker()]
        wait_for_workers(api, 2)
        with under_load(api, clients=16, pause=0) as outcomes:
            for fault in faults:
                wait_for_answers_from(outcomes, *workers)
                name = workers[0].name
                if fault == "restart":
                    rig.redis.restart()
                elif fault == "freeze":
                    with rig.redis.frozen():
                        time.sleep(1)
                else:
                    workers[0].signal_all(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                    wait_until(lambda name=name: name not in listed(api), seconds=10)
                    workers = [workers[1], rig.worker()]
                time.sleep(6)
        slowest = max(outcome.seconds for outcome in outcomes)
        print(f"{len(outcomes)} requests, slowest {slowest:.1f} s,", api.metric("retries_total"))
        assert {outcome.status for outcome in outcomes} == {200}
        assert slowest < 15
        rig.wait_until_clean()
