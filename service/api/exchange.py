"""One request in progress: its body as it arrives, and whether its client still waits."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from service.admission import Reservation
from service.devices.base import Deadline, DeadlineError
from service.runtime import Runtime

# Most work is over by then, and never pays for a second task.
_WATCH_AFTER_SECONDS = 0.01


class Exchange:
    def __init__(
        self,
        runtime: Runtime,
        headers: Mapping[bytes, bytes],
        receive: Receive,
        reservation: Reservation,
    ) -> None:
        self.runtime = runtime
        self.headers = headers
        self.reservation = reservation
        self.started = time.perf_counter()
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
        seconds = self.runtime.settings.stall_seconds
        while self._more_body:
            try:
                async with asyncio.timeout(seconds):
                    message = await self._receive()
            except TimeoutError:
                detail = f"no more of the body arrived for {seconds:g} s"
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._more_body = message.get("more_body", False)
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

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
