"""A worker's handling of one job, from its id to its reply."""

import errno
import logging
import time
from typing import Any

import redis

from compiler.errors import ProgramError
from service.devices.cuda.device import GpuLostError
from service.engine import Engine
from service.errors import UnavailableError
from service.fleet.chunks import TensorChunks
from service.fleet.heartbeat import Heartbeat
from service.fleet.leases import Leases
from service.fleet.messages import JobLostError, JobMessage, Reply
from service.scheduling.jobs import Worker
from service.system import logs
from service.system.deadline import Deadline, DeadlineError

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
            message, inline = JobMessage.decode(claimed[0])
            logs.request_id.set(message.request_id)
            log.debug("%s took the job", self._worker.name)
            with self._heartbeat.running(job_id, claimed[1]) as deadline:
                outcome = self._answer(job_id, message, inline, deadline)
            milliseconds = (time.perf_counter() - started) * 1e3
            log.info("%s %s (%.1f ms)", self._worker.name, outcome, milliseconds)
        except redis.RedisError as error:
            log.warning("%s dropped a job, as Redis failed: %s", self._worker.name, error)
            if not isinstance(error, redis.OutOfMemoryError):
                self._heartbeat.note_failure(error)
        finally:
            logs.request_id.set("-")

    def _answer(
        self, job_id: str, message: JobMessage, inline: memoryview, deadline: Deadline
    ) -> str:
        """Returns what became of the job, for the log."""
        try:
            self._engine.limits = message.limits
            plan = self._engine.plan(message.request, self._worker.target)
            inputs = TensorChunks(job_id, "in", plan.inputs).receive(
                self._client, inline, deadline, self._leases.seconds
            )
            execution = self._engine.execute(message.request, inputs, self._worker.device, deadline)
        except Exception as error:
            failure = Reply.of_failure(job_id, _for_user(error)).encode([])
            is_wanted = self._leases.reply(job_id, message.reply_to, failure)
            return f"failed: {error}" if is_wanted else _UNWANTED
        summary = execution._replace(worker=self._worker.name)._asdict()
        outputs, chunks = summary.pop("outputs"), TensorChunks(job_id, "out", plan.outputs)
        reply = Reply(job_id, summary).encode(chunks.inline(outputs))
        if not self._leases.reply(job_id, message.reply_to, reply):
            return _UNWANTED
        is_wanted = chunks.is_inline
        try:
            chunks.stream(self._client, outputs, deadline)
            is_wanted = is_wanted or self._leases.renew(job_id)
        except DeadlineError:
            pass
        finally:
            if not is_wanted:  # The service may have erased the job before its last chunk came.
                self._client.unlink(*chunks.keys())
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
