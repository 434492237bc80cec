"""Work of unknown length never runs on the event loop, and work that is known to be brief does."""

import asyncio
import json
import threading

import httpx
import pytest

from compiler import pipeline
from compiler.planning import planner
from compiler.request import Limits
from service.api.app import create_app
from service.devices.cpu.device import CpuExecutable
from service.engine import Engine, answers
from service.scheduling.admission import WorkQueue
from service.scheduling.runtime import Runtime
from service.scheduling.tensor_store import TensorStore
from service.settings import Settings
from service.system.metrics import Metrics
from tests.service.calls import answer, framed, problem, wait_until_idle

UNROLLED = "y = sum(stack([sin(x[i]) * i for i in range(len(x))]))"


@pytest.fixture
def runtime(tmp_path):
    tensors = TensorStore(Engine(limits=Limits().for_models()), "s" + "0" * 12, 600)
    return Runtime(Settings(store=str(tmp_path)), tensors, Metrics())


@pytest.fixture
def post(runtime):
    """Requests to a service whose event loop is on the test's own thread."""
    transport = httpx.ASGITransport(create_app(runtime))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    async def together(path, copies, keywords):
        return await asyncio.gather(*(client.post(path, **keywords) for _ in range(copies)))

    with asyncio.Runner() as loop:
        yield lambda path, copies=1, **keywords: loop.run(together(path, copies, keywords))[-1]
    for queue in runtime.queues:
        queue.close()


@pytest.fixture
def spy(monkeypatch):
    """spy(owner, name) gives a list that tells, for each call, whether it was on the event loop."""

    def watch(owner, name):
        calls, original = [], getattr(owner, name)

        def watched(*arguments, **keywords):
            calls.append(threading.current_thread() is threading.main_thread())
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


def as_json(size, **program):
    inputs = [{"name": "x", "data": [1] * size}]
    if ":n]" in program.get("expr", ""):
        inputs.append({"name": "n", "data": 1})
    return {"json": {**program, "dtype": "int8", "inputs": inputs}}


def as_types(size, **program):
    return {"json": {**program, "dtype": "int8", "shape": [size]}}


def as_bytes(size, **program):
    return framed(as_types(size, **program)["json"], memoryview(bytes(size)))


REQUESTS = pytest.mark.parametrize(
    ("path", "form", "program"),
    [
        ("/v1/execute", as_json, {"op": "Neg"}),
        ("/v1/execute", as_json, {"expr": "-x"}),
        ("/v1/execute", as_json, {"expr": "-x[:n]"}),
        ("/v1/execute", as_bytes, {"op": "Neg"}),
        ("/v1/compile", as_types, {"op": "Neg"}),
        ("/v1/compile", as_types, {"expr": "-x"}),
    ],
)


@REQUESTS
def test_a_new_shape_is_planned_on_a_thread_and_a_cached_request_uses_none(
    post, spy, path, form, program
):
    planned = spy(pipeline, "plan")
    for size in (2, 3, 4):
        assert post(path, **form(size, **program)).is_success
    assert planned and not any(planned)
    hops = spy(WorkQueue, "run")
    assert post(path, **form(3, **program)).is_success
    assert not hops


def test_requests_that_come_together_share_one_planning(post, spy):
    planned = spy(pipeline, "plan")
    assert post("/v1/execute", copies=8, **as_json(50, expr="x[0] + x[1:] * x[:-1]")).is_success
    assert planned == [False]


@pytest.mark.parametrize("body", ["x = x * 3 + 1", "x = x[::-1] * 3 + x"])
def test_a_long_loop_over_a_tiny_tensor_runs_on_a_thread(post, spy, body):
    ran = spy(CpuExecutable, "run")
    assert post("/v1/execute", **as_json(2, expr=f"for _ in range(500000): {body}\nx")).is_success
    assert ran == [False]


def test_too_many_launches_to_list_are_not_written_out(post, monkeypatch):
    monkeypatch.setattr(answers, "written_out", None)
    request = as_types(9000, expr="for _ in range(500000): x = x[::-1] * 3 + x\nx")
    assert answer(post("/v1/compile", **request))["launches"] is None


def test_planning_stops_at_the_deadline(post, runtime, spy):
    def call(size):
        inputs = [{"name": "x", "dtype": "float32", "data": [1] * size}]
        return post("/v1/execute", json={"expr": UNROLLED, "inputs": inputs})

    for _ in range(2):
        answer(call(2))
    runtime.settings = runtime.settings.model_copy(update={"execute_seconds": 0.3})
    finished = spy(planner, "_check_size")
    assert "past its limit of 0.3 s" in problem(call(11_000), 504)
    runtime.planning._threads.shutdown()
    assert not finished


@pytest.mark.sweep
def test_a_model_that_was_quick_to_plan_is_stopped_at_its_deadline_on_a_longer_input(start_server):
    server = start_server(execute_seconds=1)
    declared = json.dumps([{"name": "x", "dtype": "float32", "shape": ["N"]}])
    form = {"files": {"program": ("unrolled.py", UNROLLED)}, "data": {"inputs": declared}}
    answer(server.http.put("/v1/models/unrolled", **form))

    def call(size):
        request = {"model": "unrolled", "inputs": [{"data": [1] * size}]}
        return server.http.post("/v1/execute", json=request)

    while call(2).status_code == 504:  # Opening and compiling may be slow on a busy machine.
        pass
    before = server.metric("process_cpu_seconds_total")
    assert "past its limit of 1 s" in problem(call(11_000), 504)
    wait_until_idle(server)
    assert server.metric("process_cpu_seconds_total") - before < 2.5  # The plan takes over 5 s.
