"""Requests as a client with none of our code would make them."""

import contextlib
import json
import socket
import time

import numpy as np

from tests.servers import wait_until

BINARY = "application/octet-stream"
HEADER_LENGTH = "Inference-Header-Content-Length"


def framed(request, *arrays, accept=BINARY):
    """The keywords for httpx's post."""
    text = json.dumps(request).encode()
    headers = {"Content-Type": BINARY, "Accept": accept, HEADER_LENGTH: str(len(text))}
    return {"content": text + b"".join(array.tobytes() for array in arrays), "headers": headers}


def unframed(response):
    """The JSON, and the bytes after it."""
    assert response.status_code == 200, response.text
    length = int(response.headers[HEADER_LENGTH])
    return json.loads(response.content[:length]), response.content[length:]


def in_chunks(keywords, size=1000):
    """The same request with no Content-Length."""
    body = keywords["content"]
    return {**keywords, "content": (body[i : i + size] for i in range(0, len(body), size))}


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()


def problem(response, status):
    """The detail of a well-formed problem with this status."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


def endless_work():
    """A small request that would take a CPU many minutes, and little memory."""
    column = np.ones((2**19, 1), np.float32)
    inputs = [{"name": "a", "shape": [2**19, 1]}, {"name": "b", "shape": [2**19]}]
    return framed({"expr": "sum(sin(a + b))", "dtype": "float32", "inputs": inputs}, column, column)


@contextlib.contextmanager
def raw_post(server, content, headers, path="/v1/execute", method="POST"):
    """A socket that has sent a request, or the start of one, and has read nothing."""
    address = server.http.base_url
    headers = {"Host": "localhost", "Content-Length": len(content), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection((address.host, address.port), timeout=60) as connection:
        connection.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + content)
        yield connection


def status_of(connection):
    return int(connection.recv(4096).split()[1])


def wait_until_idle(server):
    """Until the server holds nothing for any request and has stopped using the CPU."""

    def is_idle():
        before = server.metric("process_cpu_seconds_total")
        time.sleep(0.5)
        return server.metric("process_cpu_seconds_total") - before < 0.03

    wait_until(is_idle, seconds=30, what="the work to stop")
    assert server.metric("queue_depth") == server.metric("bytes_in_flight") == 0
