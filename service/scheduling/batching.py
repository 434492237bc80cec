"""Dynamic batching: requests that wait for one model are joined into one job, on the event loop.

A request waits here only behind a job that it could have shared, and only while its model has
enough jobs running to keep the device busy. When one of those ends, the waiting requests that are
alike go on together. The process that has the device may refuse the batch (`batch_runs.py`), and
then each request runs alone.
"""

import asyncio
import collections
import contextvars
import functools
import itertools
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

from compiler.ir.hlo.rows import batched_inputs
from compiler.plan import Plan
from service.devices.base import DeviceKind
from service.engine import Execution, Weight, output_bytes
from service.errors import NotBatchedError
from service.models.model import Model
from service.models.signature import batch_fields
from service.scheduling.jobs import Batch, Job, may_be_long, split_outputs, work_of
from service.system.deadline import Deadline
from service.system.lanes import current_lane

MOST_REQUESTS = 64
# These bound a batch's inputs and outputs, the same with its scratch space, and its instructions.
_MOST_TRAVELLING_BYTES = 32 * 2**20
_MOST_BYTES = 256 * 2**20
_MOST_WORK = {"cpu": 2**33, "gpu": 2**37}
# Inputs that have no rows must be equal throughout a batch, and larger ones are not compared.
_MOST_SHARED_BYTES = 4096
# A wait is cut short, as the job ahead may be compiling, or be on a worker that has died.
_LONGEST_WAIT_SECONDS = 0.25
_REMEMBERED = 4096
# Lanes with no more requests than this in a group go first, and not in a flood's large batch.
_FEW_REQUESTS = 4


class _RequestSize(NamedTuple):
    """What batching needs to know of one request's plan."""

    # The positions of the inputs that have rows, and of those that a batch's requests share.
    positions: tuple[int, ...]
    shared: tuple[int, ...]
    rows: int
    # The inputs' shapes, without the axis of rows.
    shapes: Hashable
    # By device, the most rows of a batch of such requests.
    most_rows: dict[str, int]

    @classmethod
    def of(cls, plan: Plan) -> "_RequestSize":
        operands, positions = plan.request.operands, batched_inputs(plan.request)
        given = [at for at, x in enumerate(operands) if not x.constant]
        shared = tuple(at for at in given if at not in positions)
        rows = (operands[positions[0]].shape or ())[0] if positions else 0
        shapes = tuple((operands[at].shape or ())[at in positions :] for at in given)
        if sum(plan.inputs[at].nbytes for at in shared) > _MOST_SHARED_BYTES:
            return cls(positions, shared, rows, shapes, dict.fromkeys(_MOST_WORK, 0))
        sent = sum(plan.inputs[at].nbytes for at in positions)
        times = min(
            _MOST_TRAVELLING_BYTES / (1 + sent + sum(x.nbytes for x in plan.outputs)),
            _MOST_BYTES / (1 + sent + output_bytes(plan)),
        )
        work = 1 + work_of(plan)
        most = {kind: int(rows * min(times, x / work)) for kind, x in _MOST_WORK.items()}
        return cls(positions, shared, rows, shapes, most)


class _Kind(NamedTuple):
    """Requests of one kind may share a batch, if their inputs that have no rows are equal."""

    model: str
    checksum: str
    device: DeviceKind
    precision: str
    shapes: Hashable
    # The row count that all its requests must have, or 0 if counts may be mixed.
    rows: int

    @property
    def queue_key(self) -> Hashable:
        return self[:3]


# Requests that can be joined: their kind, and the bytes of the inputs that they share.
_Group = tuple[_Kind, bytes]


class _Waiting(NamedTuple):
    job: Job
    size: _RequestSize
    answer: "asyncio.Future[Execution]"
    context: contextvars.Context


class _ModelQueue:
    """One model's running jobs and waiting requests on one device."""

    def __init__(self, model: Model) -> None:
        self.is_exact = model.signature.batching is None
        self.running: list[_Group] = []
        # The group that has waited longest is first.
        self.waiting: dict[_Group, collections.deque[_Waiting]] = {}
        self.timer: asyncio.TimerHandle | None = None


class Batcher:
    """`jobs_to_fill` gives the number of jobs that it takes to keep a device busy."""

    def __init__(
        self, run: Callable[[Job], Awaitable[Execution]], jobs_to_fill: Callable[[DeviceKind], int]
    ) -> None:
        self._run, self._jobs_to_fill = run, jobs_to_fill
        self._sizes = weakref.WeakKeyDictionary[Plan, _RequestSize]()
        self._queues: dict[Hashable, _ModelQueue] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # What refusals have taught: the most rows of a kind, and which kinds need equal rows.
        self._most_rows = cachetools.LRUCache[_Kind, int](_REMEMBERED)
        self._needs_equal_rows = cachetools.LRUCache[_Kind, bool](_REMEMBERED)
        # Why each model, by its reference, cannot be batched. It is "" once any batch has run.
        self._obstacles = cachetools.LRUCache[str, str](_REMEMBERED)

    def describe(self, described: dict[str, Any]) -> dict[str, Any]:
        """A model's description, with what its batches have shown since it was uploaded."""
        obstacle = self._obstacles.get(f"{described['name']}:{described['version']}")
        if obstacle is None:
            return described
        others = {key: x for key, x in described.items() if key != "unbatched_reason"}
        return others | batch_fields(obstacle)

    async def execute(self, job: Job, model: Model) -> Execution:
        if (found := self._kind_of(job, model)) is None:
            return await self._run(job)
        size, kind = found
        group = kind, b"".join([job.inputs[at].tobytes() for at in size.shared])
        if (queue := self._queues.get(kind.queue_key)) is None:
            queue = self._queues[kind.queue_key] = _ModelQueue(model)
        if group not in queue.waiting and self._may_start(queue, group):
            queue.running.append(group)
            try:
                return await self._run(job)
            finally:
                self._end(queue, group)
        loop = asyncio.get_running_loop()
        waiting = _Waiting(job, size, loop.create_future(), contextvars.copy_context())
        queue.waiting.setdefault(group, collections.deque()).append(waiting)
        queue.timer = queue.timer or loop.call_later(_LONGEST_WAIT_SECONDS, self._start_all, queue)
        return await waiting.answer

    def _kind_of(self, job: Job, model: Model) -> tuple[_RequestSize, _Kind] | None:
        """What decides which batches the job can join, or None if it must run alone."""
        plan = job.plan
        if plan is None or model.signature.batching is False or not job.is_plain:
            return None
        if (size := self._sizes.get(plan)) is None:
            size = self._sizes[plan] = _RequestSize.of(plan)
        if not size.rows or not {np.ndarray, Weight}.issuperset(map(type, job.inputs)):
            return None
        precision = plan.request.precision
        kind = _Kind(model.reference, model.checksum, job.device, precision, size.shapes, 0)
        kind = kind._replace(rows=size.rows) if kind in self._needs_equal_rows else kind
        return (size, kind) if 2 * size.rows <= self._row_limit(size, kind) else None

    def _row_limit(self, size: _RequestSize, kind: _Kind) -> int:
        most = size.most_rows[kind.device]
        return min(most, self._most_rows[kind]) if kind in self._most_rows else most

    def _may_start(self, queue: _ModelQueue, group: _Group) -> bool:
        running, device = queue.running, group[0].device
        return group not in running or len(running) < self._jobs_to_fill(device)

    def _end(self, queue: _ModelQueue, ended: _Group) -> None:
        queue.running.remove(ended)
        for group in list(queue.waiting):
            if self._may_start(queue, group):
                self._start(queue, group)
        if queue.timer and not queue.waiting:
            queue.timer.cancel()
            queue.timer = None
        if not queue.running:
            del self._queues[ended[0].queue_key]

    def _start_all(self, queue: _ModelQueue) -> None:
        queue.timer = None
        while queue.waiting:
            self._start(queue, next(iter(queue.waiting)))

    def _start(self, queue: _ModelQueue, group: _Group) -> None:
        """Start as many of a group's requests as fit a batch. The rest go behind other groups."""
        pending = collections.deque(x for x in queue.waiting.pop(group) if not x.answer.done())
        if not pending:
            return
        counts = collections.Counter(x.job.deadline.lane for x in pending)
        of_quiet_lanes = [x for x in pending if counts[x.job.deadline.lane] <= _FEW_REQUESTS]
        first = of_quiet_lanes or list(pending)
        limit = self._row_limit(first[0].size, group[0])
        totals = itertools.accumulate(x.size.rows for x in first[:MOST_REQUESTS])
        members = first[: max(1, sum(x <= limit for x in totals))]
        taken = {x.answer for x in members}
        if rest := collections.deque(x for x in pending if x.answer not in taken):
            queue.waiting[group] = rest
        queue.running.append(group)
        work = self._run_members(members, group[0], queue.is_exact)
        self._spawn(work, members).add_done_callback(lambda _: self._end(queue, group))

    def _spawn(
        self, work: Coroutine[Any, Any, None], members: Sequence[_Waiting]
    ) -> "asyncio.Task[None]":
        """Start a task, which is cancelled once none of the members waits for it."""
        # It runs in the lane with the fewest members, so that a flood delays no other key.
        lanes = [x.job.deadline.lane for x in members]
        context = members[lanes.index(min(lanes, key=lanes.count))].context
        task = asyncio.create_task(work, context=context.copy())
        answers = [x.answer for x in members]

        def cancel_if_unwanted(_: object) -> None:
            if all(answer.cancelled() for answer in answers):
                task.cancel()

        def forget(_: object) -> None:
            self._tasks.remove(task)
            for answer in answers:
                answer.remove_done_callback(cancel_if_unwanted)

        for answer in answers:
            answer.add_done_callback(cancel_if_unwanted)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task

    async def _run_members(self, members: list[_Waiting], kind: _Kind, is_exact: bool) -> None:
        """Run a batch. If it fails, each request runs alone, and so meets only its own failure."""
        if len(members) == 1:
            return await self._run_alone(members[0])
        rows = tuple(x.size.rows for x in members)
        if (plan := members[0].job.plan) and may_be_long(plan, len(members)):
            current_lane.set(current_lane.get().long)
        deadline = Deadline(max(x.job.deadline.seconds_left for x in members))
        try:
            batch = Batch(rows, members[0].size.positions, is_exact)
            execution = await self._run(_joined(members, batch, deadline))
        except Exception as error:
            if isinstance(error, NotBatchedError):
                self._learn(error, kind, rows)
        else:
            self._obstacles[kind.model] = ""
            return _answer_each(execution, members)
        finally:
            deadline.cancel()
        tasks = [self._spawn(self._run_alone(x), [x]) for x in members if not x.answer.done()]
        if tasks:
            await asyncio.wait(tasks)

    async def _run_alone(self, waiting: _Waiting) -> None:
        job, _, answer, _ = waiting
        try:
            finish = functools.partial(answer.set_result, await self._run(job))
        except Exception as error:
            finish = functools.partial(answer.set_exception, error)
        if not answer.done():
            finish()
        del finish, answer, waiting  # An error's traceback has this frame, and so would be a cycle.

    def _learn(self, refusal: NotBatchedError, kind: _Kind, rows: tuple[int, ...]) -> None:
        """Narrow later batches after a refusal, as equal or fewer rows may have other plans."""
        reason, scope = refusal.args
        if scope == "size" and len(set(rows)) > 1:
            self._needs_equal_rows[kind] = True
        elif scope == "size" and len(rows) > 2:
            self._most_rows[kind] = max(2, len(rows) * 2 // 3) * rows[0]
        elif scope != "moment":
            self._most_rows[kind] = 0
            self._obstacles.setdefault(kind.model, reason)


def _joined(members: Sequence[_Waiting], batch: Batch, deadline: Deadline) -> Job:
    first = members[0].job
    inputs = list(first.inputs)
    for at in batch.positions:
        inputs[at] = np.concatenate([x.job.inputs[at] for x in members])
    return first._replace(inputs=inputs, deadline=deadline, batch=batch)


def _answer_each(execution: Execution, members: Sequence[_Waiting]) -> None:
    types, rows = members[0].job.output_types, [x.size.rows for x in members]
    for member, outputs in zip(members, split_outputs(execution.outputs, types, rows), strict=True):
        if not member.answer.done():
            timings_ms = dict(execution.timings_ms)
            own = execution._replace(outputs=outputs, timings_ms=timings_ms, batch_size=len(rows))
            member.answer.set_result(own)
