"""The service's dealings with Redis. They block, and so are for threads."""

import logging
import secrets
import time
from collections.abc import Sequence

from compiler.plan import Plan
from service.devices.base import Array
from service.fleet import inspection
from service.fleet.budget import TensorBudget
from service.fleet.chunks import TensorChunks, expiry_ms
from service.fleet.connections import TASK, celery_queue, make_celery, open_redis, queue_name
from service.fleet.leases import LEASED, job_key, replies_key
from service.fleet.messages import JobMessage, Reply
from service.fleet.registry import WorkerRegistry
from service.scheduling.jobs import DeviceKind, Job
from service.settings import Settings
from service.system import logs
from service.system.deadline import Deadline

log = logging.getLogger(__name__)


class Attempt:
    """One sending of a job. It holds no tensor, and shares no key with another attempt."""

    def __init__(
        self, plan: Plan, device: DeviceKind, seconds: float, replaces: Sequence["Attempt"] = ()
    ) -> None:
        self.replaces = replaces
        self.id = secrets.token_hex(12)
        self.device = device
        self.deadline = Deadline(seconds)
        self.inputs = TensorChunks(self.id, "in", plan.inputs)
        self.outputs = TensorChunks(self.id, "out", plan.outputs)
        self.queued_at: float | None = None
        self.times_queued = 0

    @property
    def budget_bytes(self) -> int:
        """The most that is in Redis at once: the inputs leave it before the outputs arrive."""
        return max(0 if one.is_inline else one.nbytes for one in (self.inputs, self.outputs))


class RedisTransport:
    def __init__(self, settings: Settings) -> None:
        self._client = open_redis(settings)
        self._celery = make_celery(settings)
        self._id = secrets.token_hex(12)
        self._patience = settings.lease_seconds
        self._is_inspected = False
        self.registry = WorkerRegistry(self._client)
        self.budget = TensorBudget(self._client)

    def send(self, attempt: Attempt, job: Job) -> None:
        deadline = attempt.deadline
        message = JobMessage(job.plan.request, job.plan.limits, logs.request_id.get(), self._id)
        for lost in attempt.replaces:  # A lost attempt still holds a share of the budget.
            self.erase(lost)
        if attempt.budget_bytes:
            self.budget.reserve(attempt.id, attempt.budget_bytes, expiry_ms(deadline))
        inline = attempt.inputs.inline(job.inputs)
        self._client.set(job_key(attempt.id), message.encode(inline), px=expiry_ms(deadline))
        self._enqueue(attempt)
        attempt.inputs.stream(self._client, job.inputs, deadline)

    def next_reply(self, seconds: float) -> tuple[Reply, memoryview] | None:
        popped = self._client.blpop([replies_key(self._id)], seconds)
        return Reply.decode(popped[1]) if popped else None

    def collect(self, attempt: Attempt, inline: memoryview) -> list[Array]:
        """The outputs. It blocks only for an attempt that has a share of the budget."""
        outputs = attempt.outputs.receive(self._client, inline, attempt.deadline, self._patience)
        if attempt.budget_bytes:
            self.budget.release(attempt.id, attempt.budget_bytes)
        return outputs

    def erase(self, attempt: Attempt) -> None:
        """Delete an attempt's keys. A worker that runs it finds its lease gone, and stops."""
        self._client.unlink(job_key(attempt.id), *attempt.inputs.keys(), *attempt.outputs.keys())
        self.budget.release(attempt.id, attempt.budget_bytes)

    def refresh(self) -> None:
        self.budget.fit(inspection.memory_bytes(self._client))
        known = self.registry.failures
        self.registry.refresh()
        for failure in self.registry.failures - known:
            log.warning("the worker %s is failing: %s", failure.name, failure.reason)
        if not self._is_inspected:
            inspection.warn_of_risks(self._client)
            self._is_inspected = True

    def trace(self, attempts: Sequence[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
        """The attempts that no worker has claimed yet, and those whose key is gone."""
        pipeline = self._client.pipeline(transaction=False)
        for attempt in attempts:
            pipeline.getrange(job_key(attempt.id), 0, 0)
        states = dict(zip(attempts, pipeline.execute(), strict=True))
        waiting = [attempt for attempt, state in states.items() if state and state != LEASED]
        return waiting, [attempt for attempt, state in states.items() if not state]

    def requeue_dropped(self, waiting: Sequence[Attempt]) -> None:
        """A worker may die between taking a message and claiming its job, which never ran.

        That is certain once the queue is empty. Until then the message is repeated ever more
        rarely, which does no harm, as a job can be claimed only once.
        """
        devices = {attempt.device for attempt in waiting}
        emptied = {device for device in devices if not self._client.llen(queue_name(device))}
        for attempt in waiting:
            waited = time.monotonic() - (attempt.queued_at or 0)
            if attempt.device in emptied or waited > self._patience * attempt.times_queued:
                self._enqueue(attempt)

    def _enqueue(self, attempt: Attempt) -> None:
        self._celery.send_task(
            TASK,
            [attempt.id],
            task_id=attempt.id,
            queue=celery_queue(queue_name(attempt.device)),
            ignore_result=True,
            # Together these spare a third of Celery's time.
            declare=[],
            argsrepr="",
            kwargsrepr="",
        )
        attempt.queued_at = time.monotonic()
        attempt.times_queued += 1
