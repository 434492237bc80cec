"""A worker's handling of one job, from its id to its reply."""

import errno
import logging
import time
from typing import Any

import redis

from compiler.errors import ProgramError
from service import logs
from service.devices.base import Deadline, DeadlineError
from service.devices.cuda import GpuLostError
from service.engine import Engine
from service.errors import UnavailableError
from service.fleet.heartbeat import Heartbeat
from service.fleet.messages import JobLostError, Order, Reply
from service.fleet.parcels import Parcel
from service.fleet.tickets import Leases
from service.jobs import Worker

log = logging.getLogger(__name__)

_UNWANTED = "dropped the job, which nobody waits for"


class Runner:
    def __init__(
        self, worker: Worker, engine: Engine, client: Any, leases: Leases, heartbeat: Heartbeat
    ) -> None:
        self._worker = worker
        self._engine = engine
        self._client = client
        self._leases = leases
        self._heartbeat = heartbeat

    def run(self, job_id: str) -> None:
        """If Redis fails meanwhile, the lease lapses and the service sends the job again."""
        started = time.perf_counter()
        try:
            if not (claimed := self._leases.claim(job_id)):
                return
            order, inline = Order.decode(claimed[0])
            logs.request_id.set(order.request_id)
            log.debug("%s took the job", self._worker.name)
            with self._heartbeat.running(job_id, claimed[1]) as deadline:
                outcome = self._answer(job_id, order, inline, deadline)
            milliseconds = (time.perf_counter() - started) * 1e3
            log.info("%s %s (%.1f ms)", self._worker.name, outcome, milliseconds)
        except redis.RedisError as error:
            log.warning("%s dropped a job, as Redis failed: %s", self._worker.name, error)
            if not isinstance(error, redis.OutOfMemoryError):
                self._heartbeat.note_failure(error)
        finally:
            logs.request_id.set("-")

    def _answer(self, job_id: str, order: Order, inline: memoryview, deadline: Deadline) -> str:
        """Returns what became of the job, for the log."""
        try:
            self._engine.limits = order.limits
            plan = self._engine.plan(order.request, self._worker.target)
            inputs = Parcel(job_id, "in", plan.inputs).receive(
                self._client, inline, deadline, self._leases.seconds
            )
            execution = self._engine.execute(order.request, inputs, self._worker.device, deadline)
        except Exception as error:
            failure = Reply.of_failure(job_id, _for_user(error)).encode([])
            is_wanted = self._leases.reply(job_id, order.reply_to, failure)
            return f"failed: {error}" if is_wanted else _UNWANTED
        summary = execution._replace(worker=self._worker.name)._asdict()
        outputs, parcel = summary.pop("outputs"), Parcel(job_id, "out", plan.outputs)
        reply = Reply(job_id, summary).encode(parcel.inline(outputs))
        if not self._leases.reply(job_id, order.reply_to, reply):
            return _UNWANTED
        is_wanted = parcel.is_inline
        try:
            parcel.stream(self._client, outputs, deadline)
            is_wanted = is_wanted or self._leases.renew(job_id)
        except DeadlineError:
            pass
        finally:
            if not is_wanted:  # The service may have erased the job before its last chunk came.
                self._client.unlink(*parcel.keys())
        return f"ran {plan.id}" if is_wanted else _UNWANTED


def _for_user(error: Exception) -> Exception:
    match error:
        case GpuLostError():
            return JobLostError(str(error))  # The fault may be this GPU's and not the job's.
        case redis.RedisError():
            return JobLostError("Redis failed")
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return UnavailableError("the worker ran out of memory; send smaller tensors")
        case ProgramError() | UnavailableError() | DeadlineError():
            return error
    log.error("the job failed", exc_info=error)
    return error
