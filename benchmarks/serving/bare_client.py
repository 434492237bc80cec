"""An HTTP client on a bare socket with a reused buffer, so that the server is what is measured."""

import json
import re
import socket
from collections.abc import Mapping, Sequence

import numpy as np

from kernelmill import wire

MIB = 2**20

Message = Sequence[bytes | memoryview]


def message(line: str, headers: Mapping[str, str], *body: bytes | memoryview) -> Message:
    fields = {**headers, "Host": "localhost", "Content-Length": sum(map(len, body))}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    parts = [f"{line} HTTP/1.1\r\n{head}\r\n".encode(), *body]
    return parts if sum(map(len, body)) > MIB else [b"".join(parts)]


def execute_request(fields: Mapping[str, object], *arrays: np.ndarray) -> Message:
    """A binary request to /v1/execute, which asks for a binary answer."""
    text = json.dumps(fields).encode()
    headers = {"Content-Type": wire.MEDIA_TYPE, "Accept": wire.MEDIA_TYPE}
    headers[wire.HEADER_LENGTH] = str(len(text))
    return message("POST /v1/execute", headers, text, *map(wire.raw_bytes, arrays))


def exp_request(x: np.ndarray) -> Message:
    inputs = [{"dtype": "float32", "shape": x.shape}]
    return execute_request({"op": "Exp", "device": "cpu", "inputs": inputs}, x)


class Connection:
    def __init__(self, port: int, largest_answer: int = MIB) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = memoryview(bytearray(largest_answer))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, request: Message) -> None:
        for part in request:
            self._socket.sendall(part)

    def receive(self) -> memoryview:
        """The answer's body, until the next one overwrites it."""
        first = self._socket.recv(4096)
        head, _, start = first.partition(b"\r\n\r\n")
        if head.startswith(b"HTTP/1.1 200") and b"transfer-encoding: chunked" in head:
            return self._chunks(start)
        length = re.search(rb"\ncontent-length: (\d+)", head)
        if not (head.startswith(b"HTTP/1.1 200") and length):
            raise RuntimeError(f"the server answered {first!r}")
        body = self._buffer[: int(length[1])]
        body[: len(start)] = start
        if rest := body[len(start) :]:
            self._socket.recv_into(rest, flags=socket.MSG_WAITALL)
        return body

    def _chunks(self, data: bytes) -> memoryview:
        parts = []
        while True:
            line, ending, rest = data.partition(b"\r\n")
            if not ending or len(rest) < (size := int(line, 16)) + 2:
                if not (more := self._socket.recv(MIB // 16)):
                    raise RuntimeError("the server hung up")
                data += more
            elif size:
                parts.append(rest[:size])
                data = rest[size + 2 :]
            else:
                return memoryview(b"".join(parts))

    def ask(self, request: Message) -> memoryview:
        self.send(request)
        return self.receive()
