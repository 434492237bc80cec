"""The handling of one job that has come through Redis, from its claim to its reply."""

import errno
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import redis

from compiler.dtypes import UINT8
from compiler.errors import ProgramError
from compiler.plan import Plan, Tensor
from compiler.request import Limits, Request
from kernel_cache.lru import Lru
from kernelmill.arrays import Array
from service.devices.cuda.context import GpuLostError
from service.engine import Weight
from service.errors import NotBatchedError, NotFoundError, UnavailableError
from service.fleet.chunks import TensorChunks
from service.fleet.leases import Claim, Leases
from service.fleet.messages import (
    REQUEST_TEXT,
    JobLostError,
    JobMessage,
    Reply,
    as_pair,
    from_pairs,
    read_request,
)
from service.numbers import NUMPY_DTYPES
from service.scheduling.jobs import Job, type_of
from service.scheduling.references import TensorRef
from service.scheduling.tensor_store import TensorStore
from service.system import logs
from service.system.deadline import Deadline, DeadlineError
from service.system.lanes import lane_named
from service.system.planning import planning

log = logging.getLogger(__name__)

_UNWANTED = "dropped the job, which nobody waits for"
_REQUEST_TEXT_BYTES = 8 * 2**20

# Gets from the service an input that the message only names, given its position and its type.
_Fetch = Callable[[int, Tensor], Array]


class JobRunner:
    """Runs claimed jobs in this process. It is thread-safe."""

    def __init__(self, name: str, tensors: TensorStore, client: Any, leases: Leases) -> None:
        self._name = name
        self._tensors = tensors
        self._client = client
        self._leases = leases
        # Parsed requests by their text or digest, each with the size that it counts as.
        self._requests = Lru[str, tuple[Request, Limits, int]](_REQUEST_TEXT_BYTES, lambda x: x[2])

    def run(self, claim: Claim) -> redis.RedisError | None:
        """Run a job and reply. Returns any error of Redis's, after which the job is sent again."""
        started, lane = time.perf_counter(), lane_named(claim.lane)
        lane.enter()
        try:
            message, inline = JobMessage.decode(claim.message)
            logs.request_id.set(message.request_id)
            log.debug("%s took the job", self._name)
            with self._leases.holding(claim.job_id, claim.seconds_left) as deadline:
                outcome = self._answer(claim.job_id, message, inline, deadline)
            milliseconds = (time.perf_counter() - started) * 1e3
            log.info("%s %s (%.1f ms)", self._name, outcome, milliseconds)
        except redis.RedisError as error:
            log.warning("%s dropped a job, as Redis failed: %s", self._name, error)
            return error
        finally:
            lane.leave()
            logs.request_id.set("-")
        return None

    def _answer(
        self, job_id: str, message: JobMessage, inline: memoryview, deadline: Deadline
    ) -> str:
        """Run the job, and send its outputs or its error. Returns the outcome, for the log."""
        try:
            job = self._receive(job_id, message, inline, deadline)
            execution = self._tensors.run(job)
        except Exception as error:
            failure = Reply.of_failure(job_id, _for_user(error)).encode([])
            is_wanted = self._leases.reply(job_id, message.reply_to, failure)
            return f"failed: {error}" if is_wanted else _UNWANTED
        outputs = [x.id if type(x) is TensorRef else as_pair(x) for x in execution.outputs]
        arrays = [x for x in execution.outputs if type(x) is not TensorRef]
        summary = execution._replace(outputs=outputs, worker=self._name)._asdict()
        summary["profile"] = execution.profile and execution.profile.as_json()
        chunks = TensorChunks(job_id, "out", list(map(type_of, arrays)))
        is_wanted = False
        try:
            reply = Reply(job_id, summary).encode(chunks.inline(arrays))
            if self._leases.reply(job_id, message.reply_to, reply):
                chunks.stream(self._client, arrays, deadline)
                is_wanted = chunks.is_inline or self._leases.renew(job_id)
        except DeadlineError:
            pass
        finally:
            if not is_wanted:
                self._tensors.free([x for x in outputs if isinstance(x, str)])
                chunks.erase(self._client)  # The service may have erased them before the last one.
        if not is_wanted:
            return _UNWANTED
        return f"ran {job.plan.id}" if job.plan else "moved or freed tensors"

    def _receive(
        self, job_id: str, message: JobMessage, inline: memoryview, deadline: Deadline
    ) -> Job:
        chunks = TensorChunks(job_id, "in", from_pairs(message.sent_types))
        sent = iter(chunks.receive(self._client, inline, deadline, self._leases.seconds))

        def fetch(position: int, tensor: Tensor) -> Array:
            asking = Reply(job_id, wanted=position).encode([])
            if not self._leases.reply(job_id, message.reply_to, asking):
                raise JobLostError("nobody waits for it")
            wanted = TensorChunks.on_demand(job_id, position, tensor)
            return wanted.receive(self._client, memoryview(b""), deadline, deadline.seconds_left)[0]

        with planning(deadline):
            plan = self._plan(message, fetch)
        inputs: list[Any] = []
        for position, source in enumerate(message.sources):
            if source is None:
                inputs.append(next(sent))
            elif isinstance(source, str):
                inputs.append(TensorRef.parse(source))
            elif plan:
                tensor = plan.inputs[position]
                read = functools.partial(fetch, position, tensor)
                inputs.append(
                    Weight(source[0], NUMPY_DTYPES[tensor.dtype], tensor.shape or (), read)
                )
        return Job(
            plan,
            inputs,
            message.device,
            deadline,
            keep=frozenset(message.keep),
            free=message.free,
            spent=message.spent,
            only_frees=message.only_frees,
            profile=message.profile,
            batch=message.as_batch,
        )

    def _plan(self, message: JobMessage, fetch: _Fetch) -> Plan | None:
        if message.request is None:
            return None
        if (known := self._requests.get(message.request)) is None:
            text = message.request.encode()
            if message.long_request_bytes:
                text = fetch(REQUEST_TEXT, Tensor(UINT8, (message.long_request_bytes,))).tobytes()
            known = self._requests.put(message.request, (*read_request(text), len(text) + 1024))
        engine, (request, limits, _) = self._tensors.engine, known
        return engine.plan(request, engine.device(message.device).target, limits)


def _for_user(error: Exception) -> Exception:
    """The error to send back in this one's place. An unexpected one is logged."""
    match error:
        case GpuLostError():
            return JobLostError(str(error))  # The fault may be this GPU's and not the job's.
        case redis.RedisError():
            return JobLostError("Redis failed")
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return UnavailableError("the worker ran out of memory; send smaller tensors")
        case NotBatchedError():  # This is routine, and the service runs the requests alone.
            return error
        case ProgramError() | NotFoundError() | UnavailableError() | DeadlineError():
            return error
    log.error("the job failed", exc_info=error)
    return error
