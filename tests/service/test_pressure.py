"""A service with more asked of it than it can hold, and clients that stall or leave."""

import asyncio
import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.servers import wait_until
from tests.service.calls import (
    answer,
    endless_work,
    framed,
    problem,
    raw_post,
    status_of,
    unframed,
    wait_until_idle,
)

TINY = {"op": "Neg", "dtype": "int8", "inputs": [{"data": [1, 2, 3]}]}


@pytest.fixture(scope="module")
def tight(start_module_server):
    return start_module_server(max_queue_depth=1, max_bytes_in_flight="40MB", cpu_threads=1)


@pytest.fixture(scope="module")
def impatient(start_module_server):
    return start_module_server(stall_seconds=2)


def add_one(count, value=0):
    request = {"op": "Add", "inputs": [{"dtype": "int32", "shape": [count]}, {"data": 1}]}
    return framed(request, np.full(count, value, np.int32))


def half_sent(server, request, sent=1000):
    headers = {**request["headers"], "Content-Length": len(request["content"])}
    return raw_post(server, request["content"][:sent], headers)


def test_a_full_queue_is_a_429_and_work_stops_when_its_client_goes(tight):
    with raw_post(tight, **endless_work()):
        wait_until(lambda: tight.metric("queue_depth", queue="cpu"))
        refused = tight.http.post("/v1/execute", **endless_work())
        assert "queue is full" in problem(refused, 429)
        assert refused.headers["retry-after"] == "1"
        assert answer(tight.http.post("/v1/execute", json=TINY))["outputs"][0]["data"] == [
            -1,
            -2,
            -3,
        ]
    wait_until_idle(tight)
    assert tight.metric("requests_total", route="/v1/execute", status="499") >= 1


def test_too_many_bytes_in_flight_are_a_429(tight):
    with half_sent(tight, add_one(8_000_000), sent=31_000_000):
        wait_until(lambda: tight.metric("bytes_in_flight") >= 31_000_000)
        assert "in flight" in problem(tight.http.post("/v1/execute", **add_one(2_000_000)), 429)
    wait_until(lambda: tight.metric("bytes_in_flight") == 0)
    # Alone, a request may be larger than the whole budget.
    unframed(tight.http.post("/v1/execute", **add_one(6_000_000)))


def test_two_hundred_clients_get_their_own_answer_or_a_429(tight):
    async def ask(client, value):
        response = await client.post("/v1/execute", **add_one(50_000, value))
        if response.status_code != 429:
            assert unframed(response)[1] == np.full(50_000, value + 1, np.int32).tobytes()
        return response.status_code

    async def crowd():
        limits = httpx.Limits(max_connections=200, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=tight.url, limits=limits, timeout=120, trust_env=False
        ) as client:
            return await asyncio.gather(*(ask(client, value) for value in range(200)))

    assert 200 in asyncio.run(crowd())
    wait_until(lambda: tight.metric("bytes_in_flight") == 0)


def test_compiling_does_not_hold_up_other_requests(tight):
    answer(tight.http.post("/v1/execute", json=TINY))
    slow = b'{"dtype": "float32", "expr": "%sx"}' % (b"x = exp(x)\\n" * 300)
    with raw_post(tight, slow, {}, "/v1/compile"):
        wait_until(lambda: tight.metric("queue_depth", queue="compile"))
        answer(tight.http.post("/v1/execute", json=TINY))
        assert tight.metric("queue_depth", queue="compile") == 1
    wait_until(lambda: tight.metric("requests_total", route="/v1/compile", status="499"))


def test_a_body_that_stalls_is_a_408(impatient):
    with half_sent(impatient, add_one(100_000)) as connection:
        assert status_of(connection) == 408
    assert impatient.metric("bytes_in_flight") == 0


@pytest.mark.parametrize("is_binary", [True, False])
def test_a_declared_size_holds_up_no_one(tight, is_binary):
    request = add_one(9_000_000) if is_binary else {"content": b" " * 2_000_000, "headers": {}}
    with half_sent(tight, request):
        wait_until(lambda: tight.metric("bytes_in_flight"))
        assert tight.metric("bytes_in_flight") < 200_000
        for count in (2_000_000, 6_000_000):  # The second is larger than the whole budget.
            unframed(tight.http.post("/v1/execute", **add_one(count)))
    wait_until(lambda: tight.metric("bytes_in_flight") == 0)


def is_answered_while_trickling(connection):
    """Whether the server answers or hangs up within 20 s of a byte every tenth of a second."""
    for _ in range(200):
        if select.select([connection], [], [], 0.1)[0]:
            return True
        try:
            connection.sendall(b"a")
        except ConnectionError:
            return True
    return False


def test_no_connection_stays_open_on_silence_or_a_trickle(impatient):
    def connect(start):
        connection = socket.create_connection(("127.0.0.1", impatient.http.base_url.port), 20)
        connection.sendall(start)
        return connection

    def silent(start):
        with connect(start) as connection:
            return connection.recv(1) == b""

    def trickling_a_header():
        with connect(b"GET /healthz HTTP/1.1\r\nX-Slow: ") as connection:
            return is_answered_while_trickling(connection)

    def trickling_after_an_answer(start):
        with connect(start) as connection:
            answered = b""
            while not answered.endswith(b"}"):
                answered += connection.recv(4096)
            return is_answered_while_trickling(connection)

    def trickling_a_body(request):
        with half_sent(impatient, request) as connection:
            return is_answered_while_trickling(connection) and status_of(connection) == 408

    host = b" HTTP/1.1\r\nHost: localhost\r\n"
    clients = [
        (silent, b""),
        (silent, b"POST /v1/exe"),
        (trickling_a_header,),
        (trickling_after_an_answer, b"GET /healthz" + host + b"\r\nGET /"),
        (trickling_after_an_answer, b"PUT /nowhere" + host + b"Content-Length: 9999\r\n\r\n"),
        (trickling_a_body, add_one(100_000)),
        (trickling_a_body, {"content": b" " * 100_000, "headers": {}}),
    ]
    with ThreadPoolExecutor(len(clients)) as threads:
        outcomes = [threads.submit(*client) for client in clients]
    assert [outcome.result() for outcome in outcomes] == [True] * len(clients)


@pytest.mark.sweep
def test_a_client_that_reads_below_the_minimum_rate_is_dropped(start_server):
    server = start_server(stall_seconds=1, min_bytes_per_second="1GB")
    request = {"op": "Add", "dtype": "int8", "inputs": [{"shape": [8000, 1]}, {"shape": [8000]}]}
    received = 0
    with raw_post(server, **framed(request, np.ones(16_000, np.int8))) as connection:
        connection.recv(1)
        while server.metric("bytes_in_flight") and received < 20_000_000:
            received += len(connection.recv(2**16))
            time.sleep(0.1)
    assert received < 20_000_000


def test_a_slow_body_that_keeps_coming_is_not_cut_off(impatient):
    request = add_one(100_000)
    with half_sent(impatient, request) as connection:
        for start in range(1000, len(request["content"]), 30_000):
            time.sleep(0.2)
            connection.sendall(request["content"][start : start + 30_000])
        assert status_of(connection) == 200


def test_a_short_body_takes_no_bytes_from_the_request_behind_it(server):
    def chunked(request, cut):
        fields = {**request["headers"], "Host": "localhost", "Transfer-Encoding": "chunked"}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        body = request["content"][:cut]
        start = f"POST /v1/execute HTTP/1.1\r\n{head}\r\n{len(body):x}\r\n"
        return start.encode() + body + b"\r\n0\r\n\r\n"

    both = chunked(add_one(1000), cut=-8) + chunked(add_one(2, 41), cut=None)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        connection.sendall(both[:1000])
        wait_until(lambda: server.metric("bytes_in_flight") >= 4000)
        connection.sendall(both[1000:])
        answers = b""
        while not answers.endswith(np.full(2, 42, np.int32).tobytes()):
            answers += connection.recv(4096) or pytest.fail(f"closed after {answers}")
    assert answers.startswith(b"HTTP/1.1 422")


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_client_that_stops_reading_is_dropped(impatient):
    request = {"op": "Add", "dtype": "int8", "inputs": [{"shape": [8000, 1]}, {"shape": [8000]}]}
    with raw_post(impatient, **framed(request, np.ones(16_000, np.int8))) as connection:
        assert status_of(connection) == 200
        wait_until(lambda: impatient.metric("bytes_in_flight") == 0, seconds=20)
