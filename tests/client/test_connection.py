"""The client against a server that gives scripted answers: full, broken, or not ours."""

import http.server
import json
import threading
import time

import numpy as np
import pytest

import kernelmill
from kernelmill import Client, wire
from tests.servers import free_port

RESULT = np.float32([1, 2])
FACTS = {"device": "cpu", "worker": "local", "kernel": None, "cached": True, "timings_ms": {}}
FRAME = wire.Frame({"outputs": [{"dtype": "float32", "shape": [2]}], **FACTS}, [RESULT])
SUCCESS = (200, FRAME.http_headers, b"".join(FRAME))


def problem(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    body = json.dumps({"detail": "the reason"}).encode()
    return status, {"Content-Type": "application/problem+json", **headers}, body


class Scripted(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.path, body))
        if (answer := self.server.answers.pop(0)) is None:
            self.rfile.read()  # Silence, until the client leaves.
            return
        self.send_response(answer[0])
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer[2])

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.answers, server.received = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def run(url, **options):
    with Client(url, **options) as mill:
        return mill.run("Neg", np.arange(2**15, dtype=np.float32))


def test_it_waits_as_long_as_it_is_told_and_sends_the_whole_body_again(scripted):
    scripted.answers += [problem(429, Retry_After="1"), problem(503, Retry_After="0"), SUCCESS]
    started = time.monotonic()
    assert run(scripted.url).tolist() == [1, 2]
    assert time.monotonic() - started >= 1
    assert scripted.received == [scripted.received[0]] * 3


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (problem(429, Retry_After="3600"), kernelmill.BusyError, "the reason"),
        (problem(413), kernelmill.RequestError, "the reason"),
        (problem(500), kernelmill.ServiceError, "the reason"),
        (problem(503), kernelmill.UnavailableError, "the reason"),
        (problem(504), kernelmill.DeadlineError, "the reason"),
        ((502, {}, b"<html>"), kernelmill.UnavailableError, "answered 502 Bad Gateway"),
        ((308, {"Location": "/new"}, b""), kernelmill.ServiceError, "308 .* to /new"),
        ((200, {}, b"<html>"), kernelmill.ServiceError, "not Kernelmill's"),
        ((*SUCCESS[:2], SUCCESS[2][:-1]), kernelmill.TransportError, "broke"),
    ],
)
def test_each_failure_has_its_type(scripted, answer, error, words):
    scripted.answers.append(answer)
    with pytest.raises(error, match=words):
        run(scripted.url)


def test_silence_times_out(scripted):
    scripted.answers.append(None)
    with pytest.raises(kernelmill.DeadlineError, match=r"silent for 0\.5 s"):
        run(scripted.url, timeout=0.5)


def test_a_url_may_have_a_prefix_and_loopback_skips_the_proxy(scripted, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    scripted.answers += [SUCCESS, SUCCESS]
    run(f"{scripted.url}/mill")
    run(f" {scripted.url.removeprefix('http://')}/ ")
    assert [path for path, _ in scripted.received] == ["/mill/v1/execute", "/v1/execute"]


def test_no_error_repeats_a_secret():
    with pytest.raises(kernelmill.TransportError, match="kernelmill serve") as unreachable:
        run(f"http://me:secret@127.0.0.1:{free_port()}", api_key="secret")
    with pytest.raises(ValueError, match="API key") as bad_key:
        Client(api_key="secret\nkey")
    with pytest.raises(ValueError, match="URL") as bad_url:
        Client("redis://:secret@127.0.0.1")
    assert "secret" not in f"{unreachable.value}{bad_key.value}{bad_url.value}"
