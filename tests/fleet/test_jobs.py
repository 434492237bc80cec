"""A healthy fleet: what passes through it, what it refuses, and what it leaves behind."""

import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelmill import Client, RequestError
from service.fleet.budget import TensorBudget
from service.fleet.chunks import CHUNK_BYTES, INLINE_BYTES
from tests.fleet.load import add, client_of, in_background
from tests.fleet.rig import PASSWORD, Rig, wait_for_workers
from tests.onnx.graphs import model_of
from tests.servers import KERNELMILL, ROOT, environment, wait_until
from tests.service.calls import answer, endless_work, framed, problem, raw_post, unframed

MIB = 2**20


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("fleet"), "--maxmemory", "32mb", lease_seconds=3) as rig:
        rig.api = rig.serve(max_queue_depth=64)
        rig.hasty = rig.serve(execute_seconds=2)
        # Its own limits are tighter than the service's, and must not apply.
        rig.cpu = rig.worker(log_level="DEBUG", max_rank=1, max_output_bytes=8, cpu_threads=1)
        wait_for_workers(rig.api, 1)
        wait_for_workers(rig.hasty, 1)
        yield rig


def test_the_worker_is_listed_and_preferred(rig):
    name = rig.cpu.name
    assert name.startswith(f"{socket.gethostname()}:cpu")
    assert answer(rig.api.http.get("/v1/workers")) == {
        "workers": [{"name": name, "device": "cpu", "target": "host"}]
    }
    fallbacks = rig.api.metric("cpu_fallbacks_total")
    assert add(rig.api.http, device="auto")[:2] == (200, name)
    assert rig.api.metric("cpu_fallbacks_total") == fallbacks + 1
    assert rig.api.metric("live_workers", device="cpu") == rig.api.metric("redis_up") == 1
    assert add(rig.api.http, device="gpu").status == 503


@pytest.mark.parametrize(
    "nbytes",
    [0, INLINE_BYTES, INLINE_BYTES + 4, CHUNK_BYTES, CHUNK_BYTES + 4, 2 * CHUNK_BYTES, 9 * MIB],
)
def test_tensors_of_every_size_pass_and_are_deleted(rig, nbytes):
    assert add(rig.api.http, nbytes // 4, seed=nbytes)[:2] == (200, rig.cpu.name)
    assert not rig.redis.client.keys("kernelmill:tensor:*")
    assert not rig.redis.client.exists("kernelmill:budget")


def test_several_tensors_of_mixed_sizes_and_dtypes(rig):
    column = np.arange(700, dtype=np.int64).reshape(700, 1) - 2**62
    row = np.arange(500, dtype=np.int64)
    inputs = [
        {"name": "a", "dtype": "int64", "shape": [700, 1]},
        {"name": "none", "dtype": "bfloat16", "shape": [0, 3]},
        {"name": "b", "dtype": "int64", "shape": [500]},
        {"name": "k", "data": 3},
    ]
    request = {"expr": "a + b, -none, b > k, max(b, axis=0)", "inputs": inputs}
    header, data = unframed(rig.api.http.post("/v1/execute", **framed(request, column, row)))
    assert header["worker"] == rig.cpu.name
    assert data == b"".join(x.tobytes() for x in (column + row, row > 3, row.max()))
    assert min(header["timings_ms"].values()) >= 0


def test_attributes_reach_the_worker(rig):
    request = {"op": "Sum", "attrs": {"axis": [0], "keepdims": True}, "dtype": "float16"}
    request["inputs"] = [{"data": [[1, "inf"], [2.5, 4]]}]
    first, second = (answer(rig.api.http.post("/v1/execute", json=request)) for _ in range(2))
    assert first["outputs"] == [{"dtype": "float16", "shape": [1, 2], "data": [[3.5, "inf"]]}]
    assert (first["worker"], first["cached"], second["cached"]) == (rig.cpu.name, False, True)


def test_the_request_id_follows_the_job(rig):
    add(rig.api.http, request_id="follow-me")
    wait_until(lambda: f"[follow-me] {rig.cpu.name} ran expr-int32-host" in rig.cpu.log)
    wait_until(lambda: "[follow-me] POST /v1/execute 200" in rig.api.log)


def test_jobs_stop_when_their_clients_go(rig):
    def post(request_id):
        work = endless_work()
        return raw_post(rig.api, work["content"], work["headers"] | {"X-Request-ID": request_id})

    with post("running"):
        wait_until(lambda: "[running]" in rig.cpu.log)
        with post("queued"):
            wait_until(lambda: rig.redis.client.llen("kernelmill:queue:cpu"))
            assert rig.api.metric("worker_jobs", device="cpu") == 2
            assert rig.redis.client.keys("kernelmill:tensor:*")
        wait_until(lambda: not rig.redis.client.keys("kernelmill:tensor:*"), seconds=20)
    assert add(rig.api.http).seconds < 20
    wait_until(lambda: f"[running] {rig.cpu.name} dropped the job" in rig.cpu.log, seconds=20)
    assert "[queued]" not in rig.cpu.log
    rig.wait_until_clean()


def test_a_job_past_its_time_is_stopped_and_not_sent_again(rig):
    assert "2 s" in problem(rig.hasty.http.post("/v1/execute", **endless_work()), 504)
    assert add(rig.api.http).seconds < 20
    assert rig.hasty.metric("retries_total") == rig.hasty.metric("worker_jobs") == 0


def test_a_message_that_a_dying_worker_took_is_queued_again(rig):
    work = endless_work()
    with raw_post(rig.api, work["content"], work["headers"] | {"X-Request-ID": "blocker"}):
        wait_until(lambda: "[blocker]" in rig.cpu.log)
        # The loop puts it in the blocker's lane. A busy worker would take another lane's job.
        looping = "while x[0] < 0:\n    x = -x\nx + 1"
        waiting = in_background(add, rig.api.http, expr=looping)
        wait_until(lambda: rig.redis.client.rpop("kernelmill:queue:cpu"))
    assert waiting.result()[:2] == (200, rig.cpu.name)
    assert rig.api.metric("retries_total") == 0


def test_tensor_bytes_are_admitted_against_a_budget_that_services_share(rig):
    other_service = TensorBudget(rig.redis.client)
    other_service.set_limit(rig.redis.client.info("memory")["maxmemory"])
    assert other_service.limit_bytes == 16 * MIB
    other_service.reserve("0o.other", 15 * MIB, 60_000)
    try:
        refused = add(rig.api.http, 2 * MIB // 4)
        assert refused.status == 429
        assert "16,777,216 bytes" in refused.text
        assert add(rig.api.http).status == add(rig.api.http, MIB // 4).status == 200
    finally:
        other_service.release("0o.other", 15 * MIB)
    assert add(rig.api.http, 2 * MIB // 4)[:2] == (200, rig.cpu.name)


def test_a_cpu_job_too_large_for_redis_runs_in_the_service(rig):
    assert add(rig.api.http, 17 * MIB // 4)[:2] == (200, "local")


@pytest.mark.sweep
def test_200_clients_get_right_answers_or_a_429(rig):
    start = threading.Barrier(200)

    def ask(client):
        start.wait()
        sizes = [5, 100_000 if client % 4 == 0 else 1000, 17_000]
        return [add(http, size, seed=client * 1000 + size) for size in sizes]

    with client_of(rig.api) as http, ThreadPoolExecutor(200) as threads:
        outcomes = [one for some in threads.map(ask, range(200)) for one in some]
    assert {outcome.status for outcome in outcomes} <= {200, 429}
    assert sum(outcome[:2] == (200, rig.cpu.name) for outcome in outcomes) >= 64
    assert rig.api.metric("worker_jobs") == rig.api.metric("bytes_in_flight") == 0
    rig.wait_until_clean()


def run_worker(*arguments):
    command = [*KERNELMILL, "worker", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=60
    )


@pytest.mark.sweep
def test_mistakes_in_the_command_get_one_line_and_show_no_password(rig):
    wrong = rig.redis.url.replace(PASSWORD, "not-the-secret")
    for arguments, words in [
        ([], "give --redis URL"),
        (["--device", "tpu"], "gpu or cpu"),
        (["--redis", wrong, "--device", "cpu"], "Redis refuses the user, password"),
        (["--redis", rig.redis.url, "--check"], "no GPU worker"),
    ]:
        result = run_worker(*arguments)
        assert result.returncode == 1
        assert words in result.stderr
        assert result.stderr.count("\n") == 1
        assert "not-the-secret" not in result.stderr
        assert PASSWORD not in result.stderr


@pytest.mark.sampled
@pytest.mark.parametrize("count", [MIB // 4, 0, 5])
def test_an_output_travels_at_the_size_that_data_gives_it(rig, count):
    """Its bound is more than could pass through this Redis."""
    inputs = {"x": np.arange(3000, dtype=np.int32), "k": np.array([count])}
    with Client(rig.api.url) as client:
        done = client.execute("y = (x[:, None] * 3000 + x).ravel()\ny[y < k[0]]", inputs)
    assert done.worker == rig.cpu.name
    assert np.array_equal(done.outputs[0], np.arange(count))
    rig.wait_until_clean()


def test_a_worker_draws_from_the_requests_seed_and_cuts_a_model(rig):
    proto = model_of(
        "(float[1] x) => (y) { u = RandomUniformLike<low = 50.0, high = 99.0>(x) "
        "n = Cast<to = 7>(u) z = ConstantOfShape(n) y = RandomNormalLike(z) }"
    )
    with Client(rig.api.url) as client:
        model = client.load(proto, name="drawn")
        runs = [client.execute(model, [np.float32([0])], seed=seed) for seed in (3, 3, None)]
        model.delete()
    assert {x.worker for x in runs} == {rig.cpu.name}
    first, same, other = (x.outputs[0].tolist() for x in runs)
    assert first == same != other


def test_a_worker_runs_every_part_of_a_program_that_is_cut(rig):
    i = np.array([3, 40_000, 3])
    with Client(rig.api.url) as client:
        done = client.execute("np.bincount(i), np.repeat(i, i % 7)", {"i": i}, keep=[1])
        assert done.worker == rig.cpu.name
        assert np.array_equal(done.outputs[0], np.bincount(i))
        assert np.array_equal(done.outputs[1].numpy(), np.repeat(i, i % 7))


def test_a_worker_gives_a_profile_and_the_place_of_a_fault(rig):
    text, x = "y = x[i] * 2\nnp.cumsum(y)", np.arange(5.0)
    with Client(rig.api.url) as client:
        done = client.execute(text, {"x": x, "i": np.array([1, 3])}, profile=True)
        with pytest.raises(RequestError, match="line 1, column 5: an index is out of range"):
            client.execute(text, {"x": x, "i": np.array([1, 5])}, profile=True)
    assert (done.worker, done.outputs[0].tolist()) == (rig.cpu.name, [2, 8])
    assert {x.line for kernel in done.profile for x in kernel.sources} == {1, 2}
    assert all(kernel.calls == 1 and kernel.ms > 0 for kernel in done.profile)
