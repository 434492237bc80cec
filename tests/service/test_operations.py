"""What an operator sees: health, metrics, logs, GPUs and shutting down."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.processes import children_of
from tests.ptx import StandInGpus
from tests.servers import wait_until
from tests.service.calls import answer, framed, problem, raw_post, status_of

NEG = {"op": "Neg", "dtype": "int8", "inputs": [{"data": [1, 2]}]}


def test_a_request_id_is_in_the_answer_and_the_log(server):
    response = server.http.post("/v1/compile", json={}, headers={"X-Request-ID": "trace-42"})
    assert response.headers["x-request-id"] == response.json()["request_id"] == "trace-42"
    wait_until(lambda: "[trace-42] POST /v1/compile 422" in server.log)
    replaced = server.http.get("/healthz", headers={"X-Request-ID": "] forged ["})
    assert replaced.headers["x-request-id"].isalnum()


def test_metrics_count_what_happened(server):
    def readings():
        return np.array(
            [
                server.metric("requests_total", route="/v1/execute", status="200"),
                server.metric("request_seconds_count", route="/v1/execute"),
                server.metric("stage_seconds_count", stage="run"),
                server.metric("cpu_fallbacks_total"),
            ]
        )

    before = readings()
    for device in ("auto", "cpu"):
        answer(server.http.post("/v1/execute", json={**NEG, "device": device}))
    assert (readings() - before).tolist()[:3] == [2, 2, 2]
    assert (readings() - before)[3] == (not server.metric("live_workers", device="gpu"))
    lines = server.http.get("/metrics").text.splitlines()
    assert all(line.startswith(("#", "kernelmill_")) for line in lines)


def test_with_no_gpu_only_the_cpu_answers_and_only_when_asked(start_server):
    http = start_server("--require-gpu", env={"CUDA_VISIBLE_DEVICES": ""}).http
    assert answer(http.get("/v1/workers")) == {"workers": []}
    assert answer(http.get("/healthz")) == {"status": "ok"}
    assert "no GPU is live" in problem(http.get("/readyz"), 503)
    for device in ("auto", "gpu"):
        assert "no GPU is live" in problem(
            http.post("/v1/execute", json={**NEG, "device": device}), 503
        )
    assert answer(http.post("/v1/execute", json={**NEG, "device": "cpu"}))["device"] == "cpu"


def test_a_local_gpu_takes_the_work_and_sets_the_default_target(start_server, tmp_path):
    gpus = StandInGpus(tmp_path, targets=["sm_89"])
    http = start_server("--require-gpu", env=gpus.environment).http
    assert answer(http.get("/readyz")) == {"status": "ok"}
    assert answer(http.get("/v1/targets"))["default"] == "sm_89"
    result = answer(http.post("/v1/execute", json=NEG))
    assert (result["device"], result["cached"]) == ("gpu", False)
    assert result["outputs"][0]["data"] == [-1, -2]
    assert answer(http.get(f"/v1/kernels/{result['kernel']}"))["target"] == "sm_89"
    gpus.inject("oom")
    assert "memory" in problem(http.post("/v1/execute", json=NEG), 503)
    assert answer(http.post("/v1/execute", json=NEG))["cached"]


def started_at(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19])


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds children in /proc")
def test_a_dead_compiler_costs_one_request_and_sigterm_lets_the_last_one_finish(start_server):
    server = start_server(env={"CUDA_VISIBLE_DEVICES": ""})
    slow = b'{"dtype": "float32", "expr": "%sx"}' % (b"x = exp(x)\\n" * 300)
    with raw_post(server, slow, {}, "/v1/compile") as connection:
        wait_until(lambda: server.metric("queue_depth", queue="compile"))
        compiler = min(children_of(server.process.pid), key=started_at)  # Any other is a spare.
        wait_until(lambda: ") R" in Path(f"/proc/{compiler}/stat").read_text())
        os.kill(compiler, signal.SIGKILL)
        assert status_of(connection) == 500
    answer(server.http.post("/v1/compile", json={"op": "Exp", "dtype": "float32"}))

    compilers = children_of(server.process.pid)
    request = framed({"op": "Abs", "inputs": [{"dtype": "int8", "shape": [9]}]}, np.ones(9, "i1"))
    headers = {**request["headers"], "Content-Length": len(request["content"])}
    with raw_post(server, request["content"][:-1], headers) as connection:
        wait_until(lambda: server.metric("bytes_in_flight"))
        server.process.terminate()
        connection.sendall(b"\1")
        assert status_of(connection) == 200
    assert server.process.wait(60) == 0
    assert compilers
    assert not any(map(is_running, compilers))
