"""Endless loops and faults in loops, through every way into a service: alone, and with workers."""

import json
import time

import numpy as np
import pytest

from kernelmill import Client, TensorType
from kernelmill.errors import DeadlineError, RequestError
from tests.fleet.rig import Rig, wait_for_workers
from tests.programs.endless import ENDLESS
from tests.programs.faulty import FAULTY, INDEX
from tests.ptx import StandInGpus
from tests.servers import wait_until
from tests.service.calls import raw_post

pytestmark = pytest.mark.sampled

SECONDS = 3
SETUPS = [
    "cpu",
    *(pytest.param(x, marks=pytest.mark.sweep) for x in ("gpu", "cpu worker", "gpu worker")),
]


@pytest.fixture(scope="module", params=SETUPS)
def rig(request, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("fleet")) as rig:
        rig.device, *worker = request.param.split()
        rig.gpus = StandInGpus(tmp_path_factory.mktemp("gpus"))
        env = rig.gpus.environment if rig.device == "gpu" else None
        rig.api = rig.serve(execute_seconds=SECONDS, env=None if worker else env)
        if worker:
            rig.worker(rig.device, env=env).wait_for_starts(1)
            wait_for_workers(rig.api, 1)
        with Client(rig.api.url) as rig.mill:
            yield rig


def patiently(call):
    """A first call compiles, which a busy machine may not finish within the service's limit."""
    for _ in range(10):
        try:
            return call()
        except DeadlineError:
            pass
    return call()


@pytest.mark.parametrize(
    "name", ["a nest", pytest.param("a nest among steps", marks=pytest.mark.sweep)]
)
def test_an_endless_loop_is_a_504_that_costs_nothing_else(rig, name):
    (text, x), mill, device = ENDLESS[name], rig.mill, rig.device
    x = x[:2048] if device == "gpu" else x
    kept = mill.put(x, device)
    patiently(lambda: mill.evaluate(text, {"x": -x}, device))
    with pytest.raises(DeadlineError) as caught:
        mill.evaluate(text, {"x": kept}, device)
    assert caught.value.status == 504
    np.testing.assert_array_equal(mill.run("Neg", kept, device=device), -x)
    assert rig.api.metric("overdue_jobs") == 0
    assert len(set(rig.gpus.launch_pids())) <= 1


@pytest.mark.sweep
def test_a_loop_leaves_the_service_free_and_stops_when_its_client_goes(rig):
    (text, x), mill, device = ENDLESS["a nest"], rig.mill, rig.device
    kept = mill.put(x, device)
    patiently(lambda: mill.evaluate(text, {"x": -x}, device))
    inputs = [{"name": "x", "dtype": "float32", "data": x.tolist()}]
    body = json.dumps({"expr": text, "inputs": inputs, "device": device}).encode()
    with raw_post(rig.api, body, {"Content-Type": "application/json"}) as connection:
        time.sleep(0.5)
        assert rig.api.http.get("/healthz").status_code == 200
        connection.setblocking(False)
        with pytest.raises(BlockingIOError):
            connection.recv(1)
    np.testing.assert_array_equal(patiently(lambda: mill.run("Neg", kept, device=device)), -x)
    wait_until(lambda: rig.api.metric("bytes_in_flight") == rig.api.metric("overdue_jobs") == 0)


def test_a_fault_names_its_line_through_each_way_in(rig, tmp_path):
    (text, line, _), mill = FAULTY["a write"], rig.mill
    inputs = {"x": np.ones(8), "k": np.array([1, 8])}
    (tmp_path / "faulty.py").write_text(text)
    types = {name: TensorType(x.dtype.name, ("N" + name,)) for name, x in inputs.items()}
    model = mill.load(tmp_path / "faulty.py", inputs=types)
    for call in (lambda: mill.evaluate(text, inputs, rig.device), lambda: model(inputs)):
        with pytest.raises(RequestError, match=INDEX) as caught:
            patiently(call)
        assert (caught.value.status, caught.value.line, caught.value.column) == (422, line, 5)
    tensors = [
        {"name": "x", "datatype": "FP64", "shape": [8], "data": [1] * 8},
        {"name": "k", "datatype": "INT64", "shape": [2], "data": [1, 8]},
    ]
    refused = rig.api.http.post("/v2/models/faulty/infer", json={"inputs": tensors})
    assert refused.status_code == 400
    assert refused.json()["error"].startswith(f"line {line}, column 5: {INDEX}")
