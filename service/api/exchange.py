"""One request in progress: its body as it arrives, and whether its client still waits."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from kernelmill.wire import Filler
from service.admission import Reservation
from service.api.protocol import ARRIVED_KEY, FILLER_KEY
from service.devices.base import Deadline, DeadlineError
from service.runtime import Runtime

# Most work is over by then, and never pays for a second task.
_WATCH_AFTER_SECONDS = 0.01


class Exchange:
    def __init__(self, runtime: Runtime, scope: Scope, receive: Receive) -> None:
        self.runtime = runtime
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.reservation = Reservation(runtime.budget)
        self.started = time.perf_counter()
        self._scope = scope
        self._receive = receive
        self._more_body = True

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope["exchange"]
        return exchange

    @property
    def elapsed_ms(self) -> float:
        return round((time.perf_counter() - self.started) * 1e3, 3)

    async def next_chunk(self) -> bytes:
        """More of the body, or nothing at its end."""
        while self._more_body:
            if chunk := await self._receive_body():
                return chunk
        return b""

    async def fill(self, filler: Filler) -> bytes | memoryview:
        """Feed it the body until either runs out. Returns what was read beyond it."""
        rest: bytes | memoryview = b""
        try:
            while filler.missing_bytes and self._more_body:
                rest = filler.feed(await self._receive_body(filler))
                # Only now is nothing waiting in the server that the short cut could overtake.
                self._scope[FILLER_KEY] = filler
        finally:
            self._scope.pop(FILLER_KEY, None)
        return rest

    async def _receive_body(self, filler: Filler | None = None) -> bytes:
        has_arrived = ARRIVED_KEY in self._scope
        message = await (self._receive() if has_arrived else self._receive_unless_stalled(filler))
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._more_body = message.get("more_body", False)
        return bytes(message.get("body", b""))

    async def _receive_unless_stalled(self, filler: Filler | None) -> Message:
        seconds = self.runtime.settings.stall_seconds
        while True:
            missing_bytes = filler.missing_bytes if filler else 0
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._receive()
            if filler is None or filler.missing_bytes == missing_bytes:
                detail = f"no more of the body arrived for {seconds:g} s"
                raise HTTPException(408, detail, {"Connection": "close"})

    @contextlib.asynccontextmanager
    async def attending(self, seconds: float) -> AsyncIterator[Deadline]:
        """Work, once the body is read, that stops when its time is up or its client has gone."""
        deadline = Deadline(seconds)
        watchers: list[asyncio.Task[None]] = []
        timeout = asyncio.timeout(seconds)
        starter = asyncio.get_running_loop().call_later(
            _WATCH_AFTER_SECONDS, lambda: watchers.append(asyncio.create_task(self._watch(timeout)))
        )
        try:
            async with timeout:
                yield deadline
        except TimeoutError:
            if not timeout.expired():
                raise
            if watchers and watchers[0].done():
                raise ClientDisconnect from None
            raise DeadlineError(
                f"the work ran past its limit of {seconds:g} s, queueing included, and was stopped"
            ) from None
        finally:
            deadline.cancel()
            starter.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _watch(self, timeout: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not timeout.expired():
            timeout.reschedule(0)
