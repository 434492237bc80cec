"""One request in progress: its body as it arrives, and whether its client still waits."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from kernelmill.wire import Filler
from service.api.access import Caller
from service.api.http_protocol import ARRIVED_KEY, FILLER_KEY
from service.models.model import Model
from service.models.names import Reference
from service.scheduling.admission import Reservation, WorkQueue
from service.scheduling.runtime import Runtime
from service.scheduling.statistics import JobTimes
from service.system.deadline import NO_DEADLINE, Deadline, DeadlineError
from service.system.lanes import Lane
from service.system.planning import planning

Result = TypeVar("Result")

# A task watches for a disconnection only after this long, so most requests never pay for one.
_WATCH_AFTER_SECONDS = 0.01


class Exchange:
    """The gateway makes one for each request, and a route finds it with `Exchange.of`."""

    def __init__(self, runtime: Runtime, scope: Scope, receive: Receive) -> None:
        self.runtime = runtime
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._lane: Lane | None = None
        self.started = time.perf_counter()
        self.job_times: JobTimes | None = None
        self._scope = scope
        self._receive = receive
        self._more_body = True
        self._has_gone = False
        # Waiting for the body uses this up, and its bytes earn it back at the minimum rate.
        self._patience_seconds = runtime.settings.stall_seconds
        # This bounds all the work on the request together, but not the time that its bytes travel.
        self.limit_seconds = runtime.settings.execute_seconds
        self._worked_seconds = 0.0

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope["exchange"]
        return exchange

    def begin(self, caller: Caller) -> None:
        self.caller, self._lane = caller, caller.lane
        caller.lane.enter()
        self.reservation = Reservation(self.runtime.budget)

    def count_as_long(self) -> None:
        """Do the rest of the work in the key's long lane, where it holds up no small request."""
        if self._lane:
            self._lane.leave()
            self._lane = self._lane.long
            self._lane.enter()

    def end(self) -> None:
        if self._lane:
            self._lane.leave()
            self.reservation.release()

    @property
    def elapsed_ms(self) -> float:
        return round((time.perf_counter() - self.started) * 1e3, 3)

    def refuse_compression(self) -> None:
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise HTTPException(415, "compressed bodies are not accepted; send it as it is")

    def content_length(self) -> int | None:
        stated = self.headers.get(b"content-length")
        if stated is not None and len(stated) > 20:
            raise HTTPException(400, "Content-Length has more than 20 digits")
        return None if stated is None else int(stated)

    async def next_chunk(self) -> bytes:
        """More of the body, or nothing at its end."""
        while self._more_body:
            if chunk := await self._receive_body():
                return chunk
        return b""

    async def fill(self, filler: Filler) -> bytes | memoryview:
        """Feed the body to the filler until either runs out. Returns any bytes beyond its end."""
        rest: bytes | memoryview = b""
        try:
            while filler.missing_bytes and self._more_body:
                rest = filler.feed(await self._receive_body(filler))
                # The server may now write straight to the filler, as it holds no earlier bytes.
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
        settings = self.runtime.settings
        while self._patience_seconds > 0:
            message: Message = {}
            missing_bytes = filler.missing_bytes if filler else 0
            started = time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._patience_seconds):
                    message = await self._receive()
            arrived = len(message.get("body", b""))
            arrived += missing_bytes - filler.missing_bytes if filler else 0
            earned = arrived / settings.min_bytes_per_second - (time.monotonic() - started)
            self._patience_seconds = min(self._patience_seconds + earned, settings.stall_seconds)
            if message:
                return message
        detail = (
            f"the body stopped, or fell {settings.stall_seconds:g} s behind the minimum rate of "
            f"{settings.min_bytes_per_second:,} bytes a second"
        )
        raise HTTPException(408, detail, {"Connection": "close"})

    async def offload_if(self, is_long: bool, call: Callable[[Deadline], Result]) -> Result:
        """Make the call on a thread if it is long, so that the event loop stays free."""
        return await self.run(self.runtime.parsing, call) if is_long else call(NO_DEADLINE)

    async def open_model(self, reference: Reference) -> Model:
        if model := self.runtime.models.peek(reference):
            return model
        async with self.with_deadline():
            return await self.runtime.models.get(reference)

    async def describe_model(self, reference: Reference) -> dict[str, Any]:
        models = self.runtime.models
        return await self.run(models.lookups, lambda _: models.store.describe(reference))

    async def model_versions(self, reference: Reference) -> list[int]:
        models = self.runtime.models
        return await self.run(models.lookups, lambda _: models.store.versions(reference))

    @contextlib.contextmanager
    def counted_for(self, model: Model) -> Iterator[None]:
        """Count this request for the model, as a failure if the block raises."""
        counts = self.runtime.statistics.of(model.name, model.version)
        metrics = self.runtime.metrics.models
        try:
            yield
        except BaseException:
            counts.note_failure(self.started)
            metrics.note_failure(model.name)
            raise
        if job := self.job_times:
            counts.note_success(self.started, job)
            metrics.note_success(model.name, job.queue_seconds, job.run_seconds, job.batch_size)

    async def plan(self, key: Hashable, call: Callable[[], Result]) -> Result:
        """Plan on a thread, as a program that was quick to plan may take minutes at another shape.

        Calls with equal keys take turns, so that the later ones find the plan cached.
        """
        async with self.with_deadline() as deadline:
            with planning(deadline):  # The thread runs in a copy of this context.
                return await self.runtime.planning.run_in_turn(key, call)

    async def run(self, queue: WorkQueue, call: Callable[[Deadline], Result]) -> Result:
        """Make the call on one of the queue's threads, within the request's time limit."""
        async with self.with_deadline() as deadline:
            return await queue.run(call, deadline)

    @contextlib.asynccontextmanager
    async def with_deadline(self) -> AsyncIterator[Deadline]:
        """Stop the block's work when the request's time is up or its client has gone."""
        started = time.monotonic()
        seconds = self.limit_seconds - self._worked_seconds
        deadline = Deadline(seconds)
        watchers: list[asyncio.Task[None]] = []
        timeout = asyncio.timeout(seconds)
        starter = asyncio.get_running_loop().call_later(
            _WATCH_AFTER_SECONDS,
            lambda: watchers.append(asyncio.create_task(self._expire_on_disconnect(timeout))),
        )
        try:
            async with timeout:
                yield deadline
        except (TimeoutError, DeadlineError):
            if not timeout.expired() and deadline.seconds_left > 0:
                raise
            if self._has_gone:
                raise ClientDisconnect from None
            raise DeadlineError(
                f"the work ran past its limit of {self.limit_seconds:g} s, queueing included, "
                "and was stopped"
            ) from None
        finally:
            self._worked_seconds += time.monotonic() - started
            deadline.cancel()
            starter.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _expire_on_disconnect(self, timeout: asyncio.Timeout) -> None:
        if self._more_body:  # Listening for the disconnection would swallow the body.
            return
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._has_gone = True
        if not timeout.expired():
            timeout.reschedule(0)
