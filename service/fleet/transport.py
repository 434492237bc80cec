"""The service's dealings with Redis. They block, so call them from threads."""

import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelmill.arrays import Array
from service.errors import UnavailableError
from service.fleet import inspection
from service.fleet.budget import TensorBudget
from service.fleet.chunks import TensorChunks, expiry_ms
from service.fleet.connections import TASK, make_celery, open_redis, queue_name
from service.fleet.leases import LEASED, job_key, new_job_id, replies_key, waiting_key
from service.fleet.messages import REQUEST_TEXT, JobMessage, Reply, request_text
from service.fleet.registry import WorkerRegistry
from service.scheduling.jobs import Job, type_of
from service.scheduling.references import is_worker
from service.settings import Settings
from service.system import logs
from service.system.deadline import Deadline

log = logging.getLogger(__name__)


# This item in a service's list of replies says that another service has a job for it.
JOB_WAITS = b"!"


class Attempt:
    """One sending of a job. It holds no tensor, and shares no key with another attempt."""

    def __init__(
        self, job: Job, holder: str | None, redis_seconds: float, replaces: Sequence["Attempt"]
    ) -> None:
        self.replaces = replaces
        self.id = new_job_id(job.deadline.lane, redis_seconds)
        self.device = job.device
        self.holder = holder
        self.address = holder or job.device
        self.deadline = Deadline(job.deadline.seconds_left)
        self.inputs = TensorChunks(self.id, "in", list(map(type_of, job.sent)))
        self.outputs = TensorChunks(self.id, "out", [x.least for x in job.returned_types])
        # The most that is in Redis at once: the inputs leave it before the outputs arrive.
        self.budget_bytes = max(self.inputs.streamed_bytes, self.outputs.streamed_bytes)
        self.wanted: TensorChunks | None = None
        self.queued_at: float | None = None
        self.times_queued = 0

    @property
    def is_for_a_service(self) -> bool:
        return self.holder is not None and not is_worker(self.holder)

    @property
    def queue(self) -> str:
        return (replies_key if self.is_for_a_service else queue_name)(self.address)


class RedisTransport:
    def __init__(self, settings: Settings, holder: str) -> None:
        self.client = open_redis(settings)
        self._celery = make_celery(settings)
        self._waking_message = functools.lru_cache(1024)(self._new_waking_message)
        self._holder = holder
        self._lease_seconds = settings.lease_seconds
        self._is_inspected = False
        self.registry = WorkerRegistry(self.client)
        self.budget = TensorBudget(self.client)

    def send(self, attempt: Attempt, job: Job) -> None:
        deadline = attempt.deadline
        message = JobMessage.of(job, logs.request_id.get(), self._holder)
        for lost in attempt.replaces:  # A lost attempt still holds a share of the budget.
            self.erase(lost)
        if attempt.budget_bytes:
            self.budget.reserve(attempt.id, attempt.budget_bytes, expiry_ms(deadline))
        inline = attempt.inputs.inline(job.sent)
        pipeline = self.client.pipeline(transaction=False)
        pipeline.set(job_key(attempt.id), message.encode(inline), px=expiry_ms(deadline))
        pipeline.zadd(waiting_key(attempt.address), {attempt.id: 0}).execute()
        self._enqueue(attempt)
        attempt.inputs.stream(self.client, job.sent, deadline)

    def supply(self, attempt: Attempt, job: Job, position: int) -> None:
        """Send what the job's worker has asked for: a weight, or the text of a long request."""
        if position == REQUEST_TEXT and job.plan:
            array = np.frombuffer(request_text(job.plan.request, job.plan.limits), np.uint8)
        else:
            try:
                array = job.inputs[position].value()
            except UnavailableError:
                tensor = type_of(job.inputs[position])
                TensorChunks.on_demand(attempt.id, position, tensor).refuse(
                    self.client, attempt.deadline
                )
                raise
        attempt.wanted = TensorChunks.on_demand(attempt.id, position, type_of(array))
        attempt.wanted.stream_as_read(self.client, array, attempt.deadline, job_key(attempt.id))

    def next_reply(self, seconds: float) -> tuple[Reply, memoryview] | bytes | None:
        """A reply, or JOB_WAITS for a job on this service's tensors, or None if neither came."""
        if not (popped := self.client.blpop([replies_key(self._holder)], seconds)):
            return None
        data: bytes = popped[1]
        return data if data == JOB_WAITS else Reply.decode(data)

    def collect(self, attempt: Attempt, inline: memoryview) -> list[Array]:
        """Read the outputs. It blocks only if they are streamed, or have a share of the budget."""
        if (nbytes := attempt.outputs.streamed_bytes) > attempt.budget_bytes:
            # Data has decided their size, so only now can they have their share.
            self.budget.release(attempt.id, attempt.budget_bytes)
            attempt.budget_bytes = nbytes
            self.budget.reserve(attempt.id, nbytes, expiry_ms(attempt.deadline))
        outputs = attempt.outputs.receive(
            self.client, inline, attempt.deadline, self._lease_seconds
        )
        if attempt.budget_bytes:
            self.budget.release(attempt.id, attempt.budget_bytes)
        return outputs

    def erase(self, attempt: Attempt) -> None:
        """Delete an attempt's keys. A worker that runs it finds its lease gone, and stops."""
        self.client.unlink(job_key(attempt.id))
        self.client.zrem(waiting_key(attempt.address), attempt.id)
        for chunks in filter(None, (attempt.inputs, attempt.outputs, attempt.wanted)):
            chunks.erase(self.client)
        if attempt.holder and attempt.holder not in self.registry.holders:
            self.client.unlink(attempt.queue)
        self.budget.release(attempt.id, attempt.budget_bytes)

    def refresh(self) -> None:
        self.budget.set_limit(inspection.memory_bytes(self.client))
        known = self.registry.failures
        self.registry.refresh()
        for failure in self.registry.failures - known:
            log.warning("the worker %s is failing: %s", failure.name, failure.reason)
        if not self._is_inspected:
            inspection.warn_of_risks(self.client)
            self._is_inspected = True

    def waiting_and_lost(self, attempts: Sequence[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
        """The attempts that no worker has claimed yet, and those whose key is gone."""
        pipeline = self.client.pipeline(transaction=False)
        for attempt in attempts:
            pipeline.getrange(job_key(attempt.id), 0, 0)
        states = dict(zip(attempts, pipeline.execute(), strict=True))
        waiting = [attempt for attempt, state in states.items() if state and state != LEASED]
        return waiting, [attempt for attempt, state in states.items() if not state]

    def requeue_dropped(self, waiting: Sequence[Attempt]) -> None:
        """Wake workers again for unclaimed jobs, as one may die between a message and its claim.

        The message is surely lost once the queue is empty. Until then it is repeated ever more
        rarely, which does no harm, as a job can be claimed only once.
        """
        emptied = {queue for queue in {x.queue for x in waiting} if not self.client.llen(queue)}
        for attempt in waiting:
            waited = time.monotonic() - (attempt.queued_at or 0)
            if attempt.queue in emptied or waited > self._lease_seconds * attempt.times_queued:
                self._enqueue(attempt)

    def _enqueue(self, attempt: Attempt) -> None:
        if attempt.is_for_a_service:
            pipeline = self.client.pipeline().rpush(attempt.queue, JOB_WAITS)
            pipeline.pexpire(attempt.queue, round(self._lease_seconds * 1000)).execute()
        else:
            self._wake_a_worker(attempt)
        attempt.queued_at = time.monotonic()
        attempt.times_queued += 1

    def _wake_a_worker(self, attempt: Attempt) -> None:
        """Publish the address's Celery message. Making it only once halves Celery's time."""
        message = self._waking_message(attempt.address)
        with self._celery.producer_pool.acquire(block=True) as producer:
            producer.publish(
                message.body,
                exchange="",
                routing_key=attempt.queue,
                headers=message.headers,
                serializer="json",
                retry=True,
                retry_policy=self._celery.conf.task_publish_retry_policy,
            )

    def _new_waking_message(self, address: str) -> Any:
        return self._celery.amqp.create_task_message(address, TASK, [address], ignore_result=True)
