"""uvicorn's HTTP protocol, with limits on slow or oversized heads and a short cut for bodies.

ASGI copies a body twice more and wakes a task for every chunk, which takes longer than the socket
and the kernel together, so tensors are written straight into their arrays.
"""

import asyncio
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from kernelmill.wire import Filler
from service.api.problems import problem_for
from service.settings import Settings

# While a request's scope has a Filler under this key, its body goes there and not to `receive`.
FILLER_KEY = "kernelmill.filler"
# A request's scope has this key once the whole body is in. Reading it then needs no timer.
ARRIVED_KEY = "kernelmill.arrived"

MAX_HEAD_BYTES = 64 * 1024
_HEAD_TOO_LARGE = HTTPException(431, f"the URL and headers are over {MAX_HEAD_BYTES:,} bytes")
_MALFORMED = HTTPException(400, "the request is not valid HTTP/1.1")


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, settings: Settings, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._settings = settings
        # Bytes received since the parser last gave a whole head or some body.
        self._head_bytes = 0
        self._offers_upgrade = False
        self._refusal: HTTPException | None = None
        self._head_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._head_timer, self._write_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(_MALFORMED)
                data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                return self._refuse(self._refusal or _MALFORMED)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(_HEAD_TOO_LARGE)
        elif not self._is_answering():
            self._await_head()

    def on_headers_complete(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:  # The count may include the start of the body.
            fields = sum(len(name) + len(value) + 4 for name, value in self.headers)
            if len(self.url) + fields > MAX_HEAD_BYTES:
                self._refusal = _HEAD_TOO_LARGE
                raise ValueError  # An exception in a callback stops the parser.
        self._head_bytes = 0
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        self._offers_upgrade = self.parser.should_upgrade()
        if not self._offers_upgrade:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        filler = self.scope.get(FILLER_KEY)
        if isinstance(filler, Filler):
            body = bytes(filler.feed(body))
            if filler.missing_bytes:
                return
        super().on_body(body)  # Even when empty, this wakes `receive`.

    def on_message_complete(self) -> None:
        if not self._offers_upgrade:
            self.scope[ARRIVED_KEY] = True  # type: ignore[literal-required]
            super().on_message_complete()

    def pause_writing(self) -> None:
        """A client that reads too slowly is dropped, and with it the memory of its answer."""
        super().pause_writing()
        sending = self.transport.get_write_buffer_size() / self._settings.min_bytes_per_second
        seconds = self._settings.stall_seconds + sending
        self._write_timer = self.loop.call_later(seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_head(self) -> None:
        """Start the head's timer. Later bytes do not restart it, so a trickle cannot outlast it."""
        if self._head_timer is None:
            seconds = self._settings.stall_seconds
            self._head_timer = self.loop.call_later(seconds, self.transport.close)

    def _restart_without_upgrade(self) -> bytes:
        """Make a new parser, and return the head for it without the Upgrade header.

        httptools skips the body of a request that has that header.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        fields = [b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(fields))

    def _refuse(self, refusal: HTTPException) -> None:
        self._refusal = refusal
        if not (self._is_answering() and self.cycle.response_started):
            problem = problem_for(refusal)
            fields = b"".join(b"%s: %s\r\n" % field for field in problem.raw_headers)
            head = STATUS_LINE[problem.status_code] + fields + b"connection: close\r\n\r\n"
            self.transport.write(head + problem.body)
        if self._is_answering():
            self.transport.close()
        else:
            # Closing while the client still sends would reset the connection and lose the answer.
            self.transport.write_eof()
            self._await_head()
