"""A worker's handling of one job, from its id to its reply."""

import contextlib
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
        logs.request_id.set("-")
        try:
            if claimed := self._leases.claim(job_id):
                order, seconds = claimed
                with self._heartbeat.running(job_id, seconds) as deadline:
                    self._answer(job_id, *Order.decode(order), deadline)
        except redis.RedisError as error:
            log.warning("dropped a job, as Redis failed: %s", error)

    def _answer(self, job_id: str, order: Order, inline: memoryview, deadline: Deadline) -> None:
        started = time.perf_counter()
        logs.request_id.set(order.request_id)
        log.debug("%s took the job", self._worker.name)
        with contextlib.ExitStack() as unless_delivered:
            try:
                self._engine.limits = order.limits
                plan = self._engine.plan(order.request, self._worker.target)
                inputs = Parcel(job_id, "in", plan.inputs).receive(self._client, inline, deadline)
                execution = self._engine.execute(
                    order.request, inputs, self._worker.device, deadline
                )
                summary = execution._replace(worker=self._worker.name)._asdict()
                parcel = Parcel(job_id, "out", plan.outputs)
                if keys := parcel.keys():
                    unless_delivered.callback(self._client.unlink, *keys)
                outputs = parcel.send(self._client, summary.pop("outputs"), deadline)
                reply, outcome = Reply(job_id, summary).encode(outputs), f"ran {plan.id}"
            except Exception as error:
                reply, outcome = (
                    Reply.of_failure(job_id, _for_user(error)).encode([]),
                    f"failed: {error}",
                )
            if self._leases.reply(job_id, order.reply_to, reply):
                unless_delivered.pop_all()
            else:
                outcome = "dropped the job, which nobody waits for"
        log.info(
            "%s %s (%.1f ms)", self._worker.name, outcome, (time.perf_counter() - started) * 1e3
        )


def _for_user(error: Exception) -> Exception:
    match error:
        case GpuLostError():
            return JobLostError(str(error))  # The fault may be this GPU's and not the job's.
        case redis.OutOfMemoryError():
            return UnavailableError("Redis is too full for the outputs")
        case redis.RedisError():
            return JobLostError("Redis failed")
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return UnavailableError("the worker ran out of memory; send smaller tensors")
        case ProgramError() | UnavailableError() | DeadlineError():
            return error
    log.error("the job failed", exc_info=error)
    return error
