"""HTTP as clients other than ours speak it, well or badly."""

import http.client
import json
import socket

import numpy as np
import pytest

from tests.service.calls import answer, framed, in_chunks, problem, raw_post, status_of, unframed

NEG = {"op": "Neg", "dtype": "int8", "inputs": [{"data": [1]}]}
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


@pytest.mark.parametrize("offer", [H2C, {"Connection": "upgrade", "Upgrade": "websocket"}])
@pytest.mark.parametrize("send", [dict, lambda request: in_chunks(request, 2**16)])
def test_an_offer_to_upgrade_is_ignored(http, offer, send):
    values = np.arange(300_000, dtype=np.int32)
    request = framed({"op": "Neg", "inputs": [{"dtype": "int32", "shape": [300_000]}]}, values)
    request["headers"] |= offer
    assert unframed(http.post("/v1/execute", **send(request)))[1] == (-values).tobytes()
    answer(http.get("/healthz", headers=offer))


def test_the_body_may_share_a_packet_with_an_offer_to_upgrade(server):
    with raw_post(server, json.dumps(NEG).encode(), H2C) as connection:
        assert status_of(connection) == 200


@pytest.mark.parametrize("size", [70_000, 30 * 2**20])
@pytest.mark.parametrize("head", [b"GET /%s HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\nA: %s\r\n\r\n"])
def test_a_huge_head_is_a_431(server, head, size):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        connection.sendall(head % (b"a" * size))
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == json.loads(response.read())["status"] == 431


def test_a_head_is_measured_apart_from_its_body(server):
    with raw_post(server, json.dumps(NEG).encode().ljust(10**6), {"A": "a" * 60_000}) as connection:
        assert status_of(connection) == 200


def test_endless_trailers_are_cut_off(server):
    head = b"POST /v1/execute HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        connection.sendall(head + b"1\r\n{\r\n0\r\n")
        with pytest.raises(ConnectionError):
            connection.sendall(b"A: " + b"a" * 30 * 2**20)


@pytest.mark.parametrize("length", ["0" * 5000 + "2", "9" * 30, "-2", "2.0"], ids=len)
def test_a_content_length_that_is_no_plain_number_is_a_400(server, length):
    with raw_post(server, b"{}", {"Content-Length": length}) as connection:
        assert status_of(connection) == 400
    problem(server.http.post("/v1/execute", content=b"{"), 400)
