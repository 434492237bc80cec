"""The fleet's messages and keys, one at a time, against a real Redis."""

import math
import subprocess
import tempfile
import time
from urllib.parse import quote

import kombu.exceptions
import kombu.pools
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.dtypes import parse_dtype
from compiler.errors import CompilerError, LimitError, ProgramError
from compiler.plan import Tensor
from compiler.request import Limits, Operand, Program, Request
from service.devices.cuda.context import GpuMemoryError, GpuOverrunError
from service.errors import BusyError, UnavailableError
from service.fleet.budget import TensorBudget
from service.fleet.chunks import CHUNK_BYTES, TensorChunks
from service.fleet.connections import TASK, make_celery, open_redis
from service.fleet.leases import Leases, job_key, replies_key, waiting_key
from service.fleet.messages import JobLostError, Reply, read_request, request_text
from service.fleet.registry import Listing, WorkerRegistry
from service.scheduling.jobs import Worker
from service.settings import Settings
from service.system.deadline import Deadline, DeadlineError
from tests.servers import free_port, wait_until

texts = st.text(st.characters(), max_size=8)
shapes = st.none() | st.lists(st.integers(0, 2**63), max_size=3).map(tuple)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
programs = st.builds(Program.of, expr=texts) | st.builds(
    Program.of, texts, attrs=st.dictionaries(texts, scalars | st.lists(scalars, max_size=3))
)
operands = st.builds(Operand, st.none() | texts, texts, shapes, st.sampled_from([None, "float"]))
requests = st.builds(Request, programs, st.lists(operands, max_size=3).map(tuple), texts, shapes)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(requests)
def test_a_request_survives_exactly(request):
    sent = request, Limits(rank=3)
    received = read_request(request_text(*sent))
    assert ascii(received) == ascii(sent)  # NaN and -0.0 too, and 1 apart from 1.0 and True.


@pytest.mark.parametrize(
    ("raised", "received", "message"),
    [
        (ProgramError("no", 2, 3), ProgramError, "line 2, column 3: no"),
        (LimitError("too long"), LimitError, "too long"),
        (GpuMemoryError("full"), UnavailableError, "full"),
        (GpuOverrunError("late"), DeadlineError, "late"),
        (JobLostError("gone"), JobLostError, "gone"),
        (KeyError("a secret"), CompilerError, "a worker failed"),
    ],
)
def test_a_failure_keeps_its_kind(raised, received, message):
    reply, _ = Reply.decode(Reply.of_failure("job", raised).encode([]))
    with pytest.raises(received) as caught:
        reply.result()
    assert (type(caught.value), str(caught.value)) == (received, message)


@pytest.fixture
def client(redis_server):
    return open_redis(Settings.load(redis=redis_server.url))


def submit(client, *ids):
    for job_id in ids:
        client.set(job_key(job_id), b"[message]", ex=600)
        client.zadd(waiting_key("cpu"), {job_id: 0})


def test_lanes_take_turns_and_freeing_goes_first(client):
    leases = Leases(client, 60)
    submit(client, "al.1", "al.2", "al.3", "al.4", "ao.5", "bo.6", "bo.7", "bo.8")
    client.delete(job_key("bo.6"))
    order = [leases.claim("cpu").job_id for _ in range(2)]
    submit(client, "!o.9")
    order += [claim.job_id for claim in iter(lambda: leases.claim("cpu"), None)]
    assert order == ["al.1", "ao.5", "!o.9", "bo.7", "al.2", "bo.8", "al.3", "al.4"]


def test_a_busy_worker_takes_only_another_lanes_job_that_no_idle_one_will(client):
    leases = Leases(client, 60)
    submit(client, "al.1", "bo.2")
    assert leases.claim("cpu", busy_lanes=["al"]) is None
    client.rpush("kernelmill:queue:cpu", "one", "two")
    assert leases.claim("cpu", busy_lanes=["al"]).job_id == "bo.2"
    assert leases.claim("cpu", busy_lanes=["al"]) is None
    assert client.llen("kernelmill:queue:cpu") == 1


def test_a_key_that_fills_the_budget_leaves_another_a_share(client):
    budget = TensorBudget(client)
    budget.limit_bytes = 400
    budget.reserve("al.1", 400, 60_000)
    for job_id, nbytes in [("al.2", 1), ("ao.3", 1), ("bo.4", 101)]:
        with pytest.raises(BusyError):
            budget.reserve(job_id, nbytes, 60_000)
    budget.reserve("bo.5", 100, 60_000)


def test_a_job_is_claimed_once_and_its_deletion_cancels_the_job(client):
    leases = Leases(client, 60)
    client.zadd(waiting_key("cpu"), {"expired": 0})
    assert leases.claim("cpu") is None
    submit(client, "job")
    _, message, seconds = leases.claim("cpu")
    assert (message, 540 < seconds <= 600) == (b"[message]", True)
    assert leases.claim("cpu") is None
    assert 0 < client.ttl(job_key("job")) <= 60
    assert leases.renew("job")
    assert leases.reply("job", "service", b"first")
    client.delete(job_key("job"))
    assert not leases.renew("job")
    assert not leases.reply("job", "service", b"second")
    assert client.lrange(replies_key("service"), 0, -1) == [b"first"]
    assert client.ttl(replies_key("service")) > 0


def test_a_full_redis_lets_workers_finish_their_jobs_and_stay_listed(client):
    leases, registry = Leases(client, 60), WorkerRegistry(client)
    submit(client, "job")
    client.config_set("maxmemory", 1)
    assert leases.claim("cpu")
    assert leases.reply("job", "service", b"done")
    Listing(client, Worker("a:0", "gpu", "sm_90"), "w0").extend(60)
    registry.refresh()
    assert registry.live == [("a:0", "gpu", "sm_90")]


def test_a_worker_outlasts_an_emptied_redis_but_not_its_own_time(client):
    registry, worker = WorkerRegistry(client), Worker("a:0", "gpu", "sm_90")
    first, namesake = Listing(client, worker, "w1"), Listing(client, worker, "w2")
    first.extend(60)
    namesake.extend(60)
    registry.refresh()
    client.flushall()
    registry.refresh()
    assert registry.live == [worker, worker]
    first.extend(0)
    registry.refresh()
    assert registry.live == [worker]
    namesake.extend(0.05)
    registry.refresh()
    wait_until(lambda: not registry.live, seconds=10)


def test_the_share_of_a_service_that_died_comes_back(client):
    budget = TensorBudget(client)
    budget.limit_bytes = 3 * 2**32
    budget.reserve("alive", 2**32, 60_000)
    budget.reserve("dead", 2**33, 50)
    time.sleep(0.1)
    budget.reserve("next", 2**33, 60_000)
    with pytest.raises(BusyError):
        budget.reserve("one too many", 1, 60_000)


@pytest.mark.parametrize("damage", ["repeated", "missing", "short"])
def test_damaged_chunks_never_give_wrong_bytes(client, damage):
    x = np.random.default_rng(0).integers(256, size=3 * CHUNK_BYTES, dtype=np.uint8)
    chunks = TensorChunks("job", "in", [Tensor(parse_dtype("uint8"), x.shape)])
    chunks.stream(client, [x], Deadline(60))
    key = chunks.keys()[1]
    assert all(0 < client.ttl(one) <= 61 for one in chunks.keys())  # noqa: SIM118
    assert len(client.lindex(key, 0)) <= 2**20

    def receive():
        return chunks.receive(client, memoryview(b""), Deadline(math.inf), patience_seconds=0)

    if damage == "repeated":
        client.rpush(key, client.lindex(key, 0))
        assert np.array_equal(receive()[0], x)
    else:
        client.lset(key, 0, b"short") if damage == "short" else client.delete(key)
        with pytest.raises(JobLostError):
            receive()


def send_through_celery(url):
    """How many messages the direct client then sees, so both must reach the same database."""
    loaded = Settings.load(redis=url, lease_seconds=60)
    kombu.pools.reset()  # They are shared by address, whatever the TLS options.
    with make_celery(loaded) as app:
        assert "s3cr" not in app.connection_for_write().as_uri()
        app.send_task(TASK, ["job"], queue="queue", ignore_result=True)
    return open_redis(loaded).llen("queue")


def test_celery_reads_a_url_as_redis_py_does(start_redis, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.setenv("CELERY_BROKER_WRITE_URL", "memory://")
    password = "s3cr t@:/?#%é"
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        server = start_redis("--unixsocket", f"{folder}/redis.sock")
        server.client.acl_setuser(
            "mill", True, passwords=f"+{password}", keys="*", categories=["+@all"]
        )
        server.client.config_set("requirepass", password)
        secret = quote(password, safe="")
        for url in [
            f"redis://:{secret}@127.0.0.1:{server.port}",
            f"redis://mill:{secret}@127.0.0.1:{server.port}/1",
            f"redis://127.0.0.1:{server.port}?db=2&password={secret}",
            f"unix://:{secret}@{folder}/redis.sock?db=3",
        ]:
            assert send_through_celery(url) == 1


def test_celery_checks_the_certificate_of_a_redis_over_tls(start_redis, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    files = "--tls-cert-file", certificate, "--tls-key-file", key
    start_redis("--tls-port", str(port), "--tls-auth-clients", "no", *files)
    with pytest.raises(kombu.exceptions.OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        send_through_celery(f"rediss://127.0.0.1:{port}")
    assert send_through_celery(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}") == 1
