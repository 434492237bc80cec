"""Each limit, at its default where that is cheap to reach, and as a setting."""

import re
import resource
import sys

import numpy as np
import pytest

from tests.service.calls import (
    BINARY,
    answer,
    endless_work,
    framed,
    in_chunks,
    problem,
    raw_post,
    status_of,
    unframed,
    wait_until_idle,
)


@pytest.fixture(scope="module")
def small(start_module_server):
    return start_module_server(
        max_json_bytes="10kB",
        max_binary_bytes="5MB",
        max_output_bytes="16MB",
        max_rank=3,
        max_operands=4,
        max_expression_bytes=200,
        max_expression_ops=10,
        max_scalar_instructions=400,
    )


def negate(count, accept=BINARY):
    request = {"op": "Neg", "inputs": [{"dtype": "int8", "shape": [count]}]}
    return framed(request, np.ones(count, np.int8), accept=accept)


def outer_sum(rows, columns, dtype, accept=BINARY):
    request = {"op": "Add", "dtype": dtype, "inputs": [{"shape": [rows, 1]}, {"shape": [columns]}]}
    return framed(request, np.ones(rows + columns, dtype), accept=accept)


@pytest.mark.parametrize("send", [dict, in_chunks])
@pytest.mark.parametrize("path", ["/v1/execute", "/v1/compile", "/v1/explain"])
def test_json_in_a_request(small, send, path):
    def post(size):
        return small.http.post(path, **send({"content": b'{"expr": "1 + 1"}'.ljust(size)}))

    assert post(10_000).status_code != 413
    assert "binary" in problem(post(10_001), 413)


def test_json_in_a_binary_request(small):
    request = framed({"op": "Neg", "dtype": "int8", "inputs": [{"data": [0] * 5000}]})
    assert "10,000 bytes" in problem(small.http.post("/v1/execute", **request), 413)


@pytest.mark.parametrize("count", [4_000, 1_000_000], ids=["found late", "known early"])
def test_json_in_an_answer(small, count):
    assert len(small.http.post("/v1/execute", **negate(3_000, "*/*")).content) < 10_000
    assert BINARY in problem(small.http.post("/v1/execute", **negate(count, "*/*")), 422)


@pytest.mark.parametrize("send", [dict, lambda keywords: in_chunks(keywords, 2**16)])
def test_a_binary_body(small, send):
    unframed(small.http.post("/v1/execute", **send(negate(4_999_000))))
    assert "5,000,000" in problem(small.http.post("/v1/execute", **send(negate(5_000_000))), 413)


def test_outputs(small):
    unframed(small.http.post("/v1/execute", **outer_sum(4000, 4000, "int8")))
    assert "16,000,000" in problem(
        small.http.post("/v1/execute", **outer_sum(4000, 4001, "int8")), 422
    )


def test_scratch_counts_with_the_outputs(small):
    inputs = [{"name": "a", "shape": [3000, 2]}, {"name": "b", "shape": [2, 3000]}]
    request = {"expr": "sum((a @ b) @ a)", "dtype": "float32", "inputs": inputs}
    response = small.http.post("/v1/execute", **framed(request, np.ones(12_000, np.float32)))
    assert "scratch" in problem(response, 422)


def sum_of(count):
    return "+".join(f"x{position}" for position in range(count))


@pytest.mark.parametrize(
    ("which", "within", "past", "limit"),
    [
        ("server", {"expr": "-x", "shape": [1] * 16}, {"expr": "-x", "shape": [1] * 17}, "16"),
        ("server", {"expr": sum_of(32)}, {"expr": sum_of(33)}, "32"),
        ("server", {"expr": "-x".ljust(16_384)}, {"expr": "-x".ljust(16_385)}, "16,?384|16 KiB"),
        ("server", {"expr": "x" + "+x" * 20}, {"expr": "x" + "+x" * 1001}, "1,?000"),
        ("server", {"expr": "x"}, {"expr": "x = sin(tan(x))\n" * 450 + "x"}, "20,?000"),
        ("small", {"expr": "-x", "shape": [1] * 3}, {"expr": "-x", "shape": [1] * 4}, "3"),
        ("small", {"expr": sum_of(4)}, {"expr": sum_of(5)}, "4"),
        ("small", {"expr": "-x".ljust(200)}, {"expr": "-x".ljust(201)}, "200"),
        ("small", {"expr": "x" + "+x" * 10}, {"expr": "x" + "+x" * 11}, "10"),
        ("small", {"expr": "exp(x)"}, {"expr": "tan(tan(tan(tan(tan(tan(x))))))"}, "400"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_programs(request, which, within, past, limit):
    http = request.getfixturevalue(which).http
    answer(http.post("/v1/compile", json={"dtype": "float32", **within}))
    assert re.search(
        limit, problem(http.post("/v1/compile", json={"dtype": "float32", **past}), 422)
    )


def test_nesting_past_the_rank(small):
    request = {"op": "Neg", "dtype": "int8", "inputs": [{"data": [[[[1]]]]}]}
    assert "rank" in problem(small.http.post("/v1/execute", json=request), 422)


@pytest.mark.parametrize(
    ("headers", "length"),
    [({}, 64 * 2**20 + 1), ({"Inference-Header-Content-Length": 9}, 2 * 2**30 + 1)],
)
def test_a_body_declared_too_large_is_refused_before_it_is_sent(server, headers, length):
    with raw_post(server, b"", {**headers, "Content-Length": length}) as connection:
        assert status_of(connection) == 413


@pytest.mark.parametrize("shape", [[0, 2**62, 2**62], [2**40, 0]])
def test_an_empty_tensor_cannot_be_used_to_make_a_huge_answer(http, shape):
    for data in ({}, {"data": []}):
        request = {"op": "Neg", "inputs": [{"dtype": "int32", "shape": shape, **data}]}
        problem(http.post("/v1/execute", json=request), 422)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory of another process")
def test_a_90_gb_broadcast_is_refused_under_a_memory_cap(start_server):
    server = start_server()
    unframed(server.http.post("/v1/execute", **outer_sum(1000, 1000, "float32")))
    with open(f"/proc/{server.process.pid}/statm") as statm:
        cap = int(statm.read().split()[0]) * resource.getpagesize() + 2**30
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
    for accept in (BINARY, "application/json"):
        response = server.http.post("/v1/execute", **outer_sum(150_000, 150_000, "float32", accept))
        assert "90,000,000,000 bytes" in problem(response, 422)
    # Within the limits but not within the cap.
    response = server.http.post("/v1/execute", **outer_sum(30_000, 30_000, "float32"))
    assert "out of memory" in problem(response, 503)
    unframed(server.http.post("/v1/execute", **outer_sum(1000, 1000, "float32")))


def test_an_execution_past_its_time_is_stopped(start_server):
    server = start_server(execute_seconds=0.5, cpu_threads=1)
    assert "0.5 s" in problem(server.http.post("/v1/execute", **endless_work()), 504)
    wait_until_idle(server)


def test_a_compile_past_its_time_is_stopped(start_server):
    server = start_server(compile_seconds=0.2)
    request = {"expr": "x = exp(x)\n" * 300 + "x", "dtype": "float32"}
    assert "limit" in problem(server.http.post("/v1/compile", json=request), 504)
    assert server.http.get("/healthz").status_code == 200
