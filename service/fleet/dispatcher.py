"""The service's side of the fleet: send a job, wait for its reply, and send it again if lost."""

import asyncio
import collections
import contextlib
import copy
import logging
import threading
import time
from collections.abc import Iterator

import kombu.exceptions
import redis

from kernelmill.arrays import Array
from kernelmill.profiles import Profile
from service.engine import Execution
from service.errors import BusyError, NotTakenError, TooLargeError, UnavailableError
from service.fleet import absence
from service.fleet.chunks import INLINE_BYTES, TensorChunks
from service.fleet.messages import JobLostError, Reply, from_pairs
from service.fleet.peer import Peer
from service.fleet.registry import FAILURE_SECONDS
from service.fleet.transport import Attempt, RedisTransport
from service.scheduling.admission import Allowance, WorkQueue
from service.scheduling.jobs import Job, Worker
from service.scheduling.references import TensorRef
from service.scheduling.tensor_store import TensorStore
from service.settings import Settings
from service.system.metrics import Metrics

log = logging.getLogger(__name__)

_REDIS_ERRORS = (redis.RedisError, kombu.exceptions.OperationalError, OSError)
_POLLS_PER_LEASE = 20

_Outcome = tuple[Reply, memoryview] | JobLostError


class _NeverStartedError(JobLostError):
    """The attempt ended before any worker began it."""


class Dispatcher:
    """The `Fleet` on Redis. The event loop owns its state, and its threads only talk to Redis."""

    def __init__(self, settings: Settings, tensors: TensorStore, metrics: Metrics) -> None:
        self._transport = RedisTransport(settings, tensors.holder)
        self._peer = Peer(tensors, self._transport.client, settings.lease_seconds)
        self._retries = metrics.retries
        self._max_depth = settings.max_queue_depth
        self._lease_seconds = settings.lease_seconds
        self._poll_seconds = settings.lease_seconds / _POLLS_PER_LEASE
        # There are two queues, so that a small job never waits behind a large one's tensors.
        self._publishing = WorkQueue("publish", 2, self._max_depth)
        self._transfers = WorkQueue("transfer", 4, self._max_depth)
        self.queues = [self._publishing, self._transfers]
        self._depths = {"cpu": 0, "gpu": 0}
        self._jobs = Allowance(self._max_depth)
        self._pending: dict[str, tuple[Attempt, asyncio.Queue[_Outcome]]] = {}
        self._abandoned: collections.deque[Attempt] = collections.deque(maxlen=self._max_depth * 4)
        self._known_workers: set[str] = set()
        self._is_redis_up = True
        # After Redis was away, holders of tensors have until this time to be listed again.
        self._reconnecting_until = 0.0
        self._idle_seconds = settings.tensor_idle_seconds
        self._is_closed = False
        self._next_poll = asyncio.Event()
        metrics.watch_gauge(
            "worker_jobs",
            "Jobs that wait for a worker or run on one",
            ["device"],
            lambda: {(device,): depth for device, depth in self._depths.items()},
        )
        metrics.watch_gauge(
            "failing_workers",
            f"Workers that crashed or could not take jobs in the last {FAILURE_SECONDS} s",
            ["device"],
            lambda: {(device,): len(self._failing(device)) for device in self._depths},
        )
        metrics.watch_gauge(
            "redis_up", "Whether Redis answers", [], lambda: {(): self._is_redis_up}
        )

    async def start(self) -> None:
        await self._poll()
        self._polling = asyncio.create_task(self._keep_polling())
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read_replies, args=[loop], name="reply", daemon=True).start()

    async def close(self) -> None:
        self._is_closed = True
        await self._polling  # Its last round erases what the last requests left.
        await asyncio.to_thread(self._peer.leave)

    @property
    def workers(self) -> list[Worker]:
        return self._transport.registry.live

    @property
    def holders(self) -> list[str]:
        return self._transport.registry.holders

    def worker_holders(self, device: str) -> list[str]:
        return self._transport.registry.worker_holders(device)

    def check_size(self, travelling_bytes: int) -> None:
        limit = self._transport.budget.limit_bytes
        if travelling_bytes > max(limit, INLINE_BYTES):
            raise TooLargeError(
                f"the inputs or the outputs take {travelling_bytes:,} bytes, and at most {limit:,} "
                "can pass to or from a worker; send less at a time, or raise Redis's maxmemory"
            )

    async def execute(self, job: Job, holder: str | None = None) -> Execution:
        if holder:
            if not await self._is_live(holder):
                return await self._end_without_holder(job, holder)
            self.check_size(job.travelling_bytes)
        if not self._jobs.fits(lane := job.deadline.lane):
            raise BusyError(f"the workers' queue is full, at {self._max_depth}; try again soon")
        self._depths[job.device] += 1
        self._jobs.add(lane)
        try:
            return await self._attempt_twice(job, holder)
        finally:
            self._depths[job.device] -= 1
            self._jobs.add(lane, -1)

    async def _is_live(self, holder: str) -> bool:
        """Whether the holder is listed. It waits for a fresh poll, in case it has just joined."""
        polls = 0  # The first poll may have begun before this call, so it takes two.
        while holder not in self.holders and self._is_redis_up:
            if polls >= 2 and time.monotonic() > self._reconnecting_until:
                break
            await self._next_poll.wait()
            polls += 1
        return holder in self.holders

    async def _end_without_holder(self, job: Job, holder: str) -> Execution:
        """End a job whose holder is not listed. A tensor that this calls lost stays lost."""
        kept = [x for x in job.inputs if type(x) is TensorRef and x.holder == holder]
        if not (kept or job.only_frees):
            raise NotTakenError("no worker could take the job: its worker has left")
        if not self._is_redis_up:
            raise UnavailableError("the tensors are kept elsewhere, and Redis cannot be reached")
        client, unwanted = self._transport.client, job.free if job.only_frees else [kept[0].id]
        with self._noticing_failure(JobLostError):
            may_return = await self._publishing.run(absence.is_connected, client, holder)
            if job.only_frees or not may_return:
                arguments = client, holder, unwanted, self._idle_seconds
                await self._publishing.run(absence.give_up, *arguments)
        if kept and not may_return:
            raise kept[0].orphaned()
        if not job.only_frees:
            raise kept[0].out_of_reach()
        return Execution([], job.device, None, True, {})

    async def _attempt_twice(self, job: Job, holder: str | None) -> Execution:
        """Send a lost job again, but only once, as one that kills workers would visit them all."""
        lost: list[Attempt] = []
        was_started, why = False, ""
        while not lost or (len(lost) < 2 and await self._await_redis(job.device, holder)):
            if lost:
                self._retries.inc()
                log.warning("sending the job again: %s", why)
            attempt = Attempt(job, holder, self._transport.registry.redis_seconds, lost[:])
            try:
                return await self._run(attempt, job)
            except JobLostError as error:
                lost.append(attempt)
                was_started |= not isinstance(error, _NeverStartedError)
                why = str(error)
        if holder and not await self._is_live(holder):
            return await self._end_without_holder(job, holder)
        why = why if self._is_redis_up else "Redis cannot be reached"
        if not was_started:
            raise NotTakenError(f"no worker could take the job: {why}")
        how = "was lost twice, and is not sent again" if len(lost) == 2 else "was lost"
        raise UnavailableError(f"the job {how}: {why}")

    async def _await_redis(self, device: str, holder: str | None) -> bool:
        """Wait out a short absence of Redis. Returns False once no listed process is left."""
        while self._has_live_process(device, holder):
            if self._is_redis_up:
                return True
            await asyncio.sleep(self._poll_seconds)
        return False

    async def _run(self, attempt: Attempt, job: Job) -> Execution:
        started = time.perf_counter()
        outcomes = asyncio.Queue[_Outcome]()
        self._pending[attempt.id] = attempt, outcomes
        try:
            threads = self._publishing if attempt.inputs.is_inline else self._transfers
            with self._noticing_failure(_NeverStartedError):
                await threads.run(self._send, attempt, job)
            reply, inline = await _next_reply(outcomes)
            while reply.wanted is not None:
                with self._noticing_failure(JobLostError):
                    await self._transfers.run(self._supply, attempt, job, reply.wanted)
                reply, inline = await _next_reply(outcomes)
            summary = reply.result()
            # Each output is a kept tensor's id, or the type of an array that is sent back.
            described = summary.pop("outputs")
            types = from_pairs(x for x in described if not isinstance(x, str))
            attempt.outputs = TensorChunks(attempt.id, "out", types)
            self.check_size(attempt.outputs.nbytes)
            arrays = iter(await self._collect(attempt, inline))
        except BaseException:
            attempt.deadline.cancel()
            self._abandoned.append(attempt)
            raise
        finally:
            del self._pending[attempt.id]
        outputs = [TensorRef.parse(x) if isinstance(x, str) else next(arrays) for x in described]
        timings_ms = summary["timings_ms"]
        timings_ms["dispatch"] = (time.perf_counter() - started) * 1e3 - sum(timings_ms.values())
        if summary["profile"] is not None:
            summary["profile"] = Profile.of(summary["profile"])
        return Execution(outputs, **summary)

    def _send(self, attempt: Attempt, job: Job) -> None:
        if not self._is_redis_up:  # Fail now, so that queued jobs do not each time out.
            raise _NeverStartedError("Redis could not be reached")
        with self._writing(attempt):
            self._transport.send(attempt, job)

    def _supply(self, attempt: Attempt, job: Job, position: int) -> None:
        with self._writing(attempt):
            self._transport.supply(attempt, job, position)

    @contextlib.contextmanager
    def _writing(self, attempt: Attempt) -> Iterator[None]:
        """Have the attempt erased again if it was abandoned while the block wrote its keys."""
        try:
            yield
        finally:
            if attempt.deadline.seconds_left <= 0:
                self._abandoned.append(attempt)

    async def _collect(self, attempt: Attempt, inline: memoryview) -> list[Array]:
        if attempt.outputs.is_inline and not attempt.budget_bytes:
            return self._transport.collect(attempt, inline)
        with self._noticing_failure(JobLostError):
            return await self._transfers.run(self._transport.collect, attempt, inline)

    @contextlib.contextmanager
    def _noticing_failure(self, kind: type[JobLostError]) -> Iterator[None]:
        """Turn Redis's errors into `kind`. Their text names its address, so it is only logged."""
        try:
            yield
        except redis.OutOfMemoryError:
            raise kind("Redis is full") from None
        except _REDIS_ERRORS as error:
            self._note_redis(error)
            raise kind("Redis failed") from None

    def _note_redis(self, error: Exception | None) -> None:
        if error and self._is_redis_up:
            log.warning("Redis has failed, so workers are out of reach: %s", error)
        elif not (error or self._is_redis_up):
            log.info("Redis answers again")
            self._reconnecting_until = time.monotonic() + self._lease_seconds
        self._is_redis_up = error is None

    def _failing(self, device: str) -> set[str]:
        return {one.name for one in self._transport.registry.failures if one.device == device}

    def _note_workers(self) -> None:
        live = {worker.name for worker in self.workers}
        for name in sorted(live - self._known_workers):
            log.info("the worker %s has joined", name)
        for name in sorted(self._known_workers - live):
            log.warning("the worker %s has left; %d remain", name, len(live))
        self._known_workers = live

    def _has_live_process(self, device: str, holder: str | None) -> bool:
        """Whether the holder is listed or, with none given, any worker that has the device."""
        if holder:
            return holder in self.holders
        return any(worker.device == device for worker in self.workers)

    def _read_replies(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closed:
            try:
                received = self._transport.next_reply(self._lease_seconds / 5)
                if isinstance(received, bytes):
                    self._peer.wake()
                elif received:
                    loop.call_soon_threadsafe(self._resolve, received[0].job_id, received)
            except _REDIS_ERRORS:
                time.sleep(self._poll_seconds / 4)
            except Exception:
                log.exception("a reply could not be read")

    def _resolve(self, job_id: str, outcome: _Outcome) -> None:
        if job_id in self._pending:
            self._pending[job_id][1].put_nowait(outcome)

    async def _keep_polling(self) -> None:
        while not self._is_closed:
            await asyncio.sleep(self._poll_seconds)
            await self._poll()

    async def _poll(self) -> None:
        """Refresh the list of workers, and look for losses among the jobs that are taking long."""
        before = time.monotonic() - self._poll_seconds
        slow = [
            attempt
            for attempt, _ in self._pending.values()
            if attempt.queued_at and attempt.queued_at < before
        ]
        try:
            losses = await asyncio.to_thread(self._find_losses, slow)
            self._note_redis(None)
        except Exception as error:  # Whatever it is, the polls must go on.
            self._note_redis(error)
            stranded = [one for one in slow if not self._has_live_process(one.device, one.holder)]
            losses = {attempt.id: JobLostError("Redis failed") for attempt in stranded}
        self._note_workers()
        for job_id, loss in losses.items():
            self._resolve(job_id, loss)
        self._next_poll.set()
        self._next_poll = asyncio.Event()

    def _find_losses(self, slow: list[Attempt]) -> dict[str, JobLostError]:
        self._peer.stay_listed()
        self._transport.refresh()
        self._erase_abandoned()
        waiting, lost = self._transport.waiting_and_lost(slow)
        losses = {one.id: JobLostError("its worker died, or Redis restarted") for one in lost}
        for attempt in waiting:
            if not self._has_live_process(attempt.device, attempt.holder):
                losses[attempt.id] = _NeverStartedError(
                    f"no {attempt.device.upper()} worker is left"
                )
        self._transport.requeue_dropped([one for one in waiting if one.id not in losses])
        return losses

    def _erase_abandoned(self) -> None:
        """Erase abandoned attempts' keys. If Redis fails, the rest wait for the next poll."""
        while self._abandoned:
            self._transport.erase(self._abandoned[0])
            self._abandoned.popleft()


async def _next_reply(outcomes: asyncio.Queue[_Outcome]) -> tuple[Reply, memoryview]:
    if isinstance(outcome := await outcomes.get(), JobLostError):
        raise copy.copy(outcome)  # The original would hold the inputs in a cycle.
    return outcome
