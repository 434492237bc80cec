"""Tensors and weights that stay on workers, reached from two services on one Redis."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelmill import Client, RequestError, UnavailableError
from tests.fleet.rig import Rig, listed, wait_for_workers
from tests.ptx import StandInGpus
from tests.servers import wait_until

X = np.arange(40_000, dtype=np.int32)


def redis_bytes(rig):
    stats = rig.redis.client.info("stats")
    return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("fleet"), "--maxmemory", "32mb") as rig:
        rig.apis = [rig.serve(), rig.serve()]
        rig.gpus = StandInGpus(tmp_path_factory.mktemp("gpus"))
        rig.cpu, rig.gpu = rig.worker(), rig.worker("gpu", env=rig.gpus.environment)
        rig.mills = [rig.enter_context(Client(api.url)) for api in rig.apis]
        for api in rig.apis:
            wait_for_workers(api, 2)
        yield rig


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_either_service_runs_a_job_where_its_tensor_is(rig, device):
    first, second = rig.mills
    t, name = first.put(X, device), getattr(rig, device).name
    assert (t.device, t.worker) == (device, name)
    for mill in (second, first, second):
        execution = mill.execute("t + k", {"t": t, "k": 2}, keep=True)
        assert (execution.device, execution.worker) == (device, name)
        (t,) = execution.outputs
    assert np.array_equal(t.numpy(), X + 6)
    assert rig.apis[0].http.delete(f"/v1/tensors/{t.id}").status_code == 204
    with pytest.raises(RequestError, match=f"{t.id} was deleted"):
        t.numpy()


def test_a_step_on_a_large_tensor_moves_a_few_kib(rig):
    mill, steps = rig.mills[0], 50
    square = {"a": X[:4096, None], "b": X[:4096]}  # 64 MiB, which is twice what Redis holds.
    t = mill.evaluate("a + b", square, "cpu", keep=True)
    before = redis_bytes(rig)
    for _ in range(steps):
        t = mill.evaluate("t + 1", {"t": t}, keep=True)
    # Each byte enters Redis and leaves it, and polls and heartbeats are counted as well.
    assert (redis_bytes(rig) - before) / 2 / steps < 4096
    assert mill.evaluate("min(t), max(t)", {"t": t}) == (steps, 2 * 4095 + steps)
    with pytest.raises(RequestError, match="maxmemory"):
        t.numpy()


def test_operands_from_different_workers_are_brought_together(rig):
    mill = rig.mills[0]
    inputs = {"large": mill.put(X, "cpu"), "small": mill.put(np.int32(3), "gpu")}
    for device, worker in [("auto", rig.cpu), ("gpu", rig.gpu)]:
        execution = mill.execute("large * small", inputs, device=device)
        assert execution.worker == worker.name
        assert np.array_equal(execution.outputs[0], X * 3)
    rig.wait_until_clean()


def test_a_tensor_that_a_service_keeps_itself_is_open_to_the_others(rig):
    first, second = rig.mills
    t = first.put(np.ones(20 * 2**20, np.uint8), "cpu")  # More than can pass to a worker.
    assert t.worker == "local"
    peak = second.run("Max", t, keep=True)
    assert (":service" in peak.worker, peak.numpy()) == (True, 1)
    assert rig.apis[1].http.delete(f"/v1/tensors/{t.id}").status_code == 204
    assert rig.apis[0].metric("kept_bytes") < 2**20


def test_a_long_program_crosses_to_a_worker_once(rig):
    text = "x + 5  # " + "long " * 3000
    costs = []
    for mill in (*rig.mills, *rig.mills):
        before = redis_bytes(rig)
        assert mill.evaluate(text, {"x": X[:2]}, "cpu").tolist() == [5, 6]
        costs.append(redis_bytes(rig) - before)
    assert costs[0] > 2 * len(text) > min(costs[1:])


def test_a_sticky_error_loses_a_gpus_tensors_by_name(rig):
    mill = rig.mills[0]
    t = mill.put(X[:9], "gpu")
    rig.gpus.inject("sticky")
    for use in (lambda: mill.run("Neg", t), t.numpy):
        with pytest.raises(RequestError, match=f"{t.id} was lost") as caught:
            use()
        assert caught.value.status == 404
    assert mill.put(X[:9], "gpu").numpy().tolist() == X[:9].tolist()


@pytest.mark.sweep
def test_a_killed_worker_costs_its_tensors_a_404_and_other_requests_nothing(tmp_path):
    with Rig(tmp_path, lease_seconds=2) as rig, Client((api := rig.serve()).url) as mill:
        workers = [rig.worker(), rig.worker()]
        wait_for_workers(api, 2)
        kept = {}
        wait_until(lambda: kept.update({(t := mill.put(X)).worker: t}) or len(kept) == 2)
        victim, survivor = (worker.name for worker in workers)

        def count_until_lost(t):
            for step in range(1, 10**6):
                try:
                    t, top = mill.evaluate("t + 1, max(t + 1)", {"t": t}, keep=[0])
                except RequestError as error:
                    return error.status == 404 and t.id in error.detail
                assert top == X[-1] + step
                if step == 20:
                    workers[0].signal_all(signal.SIGKILL)

        with ThreadPoolExecutor(1) as threads:
            lost = threads.submit(count_until_lost, kept[victim])
            while not lost.done():
                assert np.array_equal(mill.run("AddV2", kept[survivor], X), 2 * X)
                assert np.array_equal(mill.run("Neg", X), -X)
            assert lost.result()
        assert listed(api) == [survivor]
        rig.wait_until_clean()

        rig.redis.stop()
        with pytest.raises(UnavailableError, match="Redis"):  # Not a 404, as it is still there.
            kept[survivor].numpy()
        rig.redis.start()
        wait_until(lambda: api.metric("redis_up") and listed(api))
        assert np.array_equal(kept[survivor].numpy(), X)
