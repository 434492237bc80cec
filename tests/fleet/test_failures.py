"""Workers and Redis that die, freeze and come back."""

import random
import signal
import time

import pytest

from tests.fleet.fragile import POISON, SLOW, STUCK
from tests.fleet.load import add, in_background, under_load
from tests.fleet.rig import FRAGILE, PASSWORD, Rig, listed, wait_for_workers
from tests.servers import wait_until


def wait_for_answers_from(outcomes, *workers):
    since = time.monotonic()
    names = {worker.name for worker in workers}
    wait_until(lambda: names <= {one.text for one in outcomes if one.started > since})


def taker_of(request_id, workers):
    return wait_until(lambda: next((x for x in workers if f"[{request_id}]" in x.log), None))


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
        rig.workers.append(rig.worker(command=FRAGILE, log_level="DEBUG"))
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


def test_the_service_tells_of_workers_that_crash_as_they_start(tmp_path):
    with Rig(tmp_path) as rig:
        api = rig.serve()
        rig.worker(command=FRAGILE, env={"WORKERS_CRASH": "1"})
        wait_until(lambda: "is failing: its process ended (exit status 9)" in api.log)
        assert (api.metric("failing_workers", device="cpu"), listed(api)) == (1, [])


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
