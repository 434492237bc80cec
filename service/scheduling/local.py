"""The engine as an event loop uses it: whatever could be slow goes to a bounded queue."""

from compiler.plan import Plan
from service.engine import Compiled, Execution
from service.executor.setups import has_weights_ready
from service.scheduling.admission import WorkQueue
from service.scheduling.jobs import Job, work_of
from service.scheduling.tensor_store import TensorStore
from service.system.deadline import Deadline
from service.system.resources import usable_cores

_OVERDUE_SECONDS = 1.0
# A job of this many instructions runs on the event loop. It takes half a millisecond at the very
# most, and usually less than a hop to a thread and back.
_INLINE_INSTRUCTIONS = 1_000_000


class LocalExecutor:
    def __init__(self, tensors: TensorStore, max_queue_depth: int) -> None:
        self._tensors = tensors
        self._engine = tensors.engine
        # These threads mostly wait: for the shared cache, for a lock or for a compile process.
        self.compiles = WorkQueue("compile", 64, max_queue_depth)
        self._runs = {
            "cpu": WorkQueue("cpu", max(4, usable_cores()), max_queue_depth),
            "gpu": WorkQueue("gpu", 2, max_queue_depth),
        }
        self.queues = [self.compiles, *self._runs.values()]
        self._running: list[Deadline] = []

    @property
    def overdue_jobs(self) -> int:
        """The number of jobs that should have stopped, and still hold a thread."""
        return sum(deadline.seconds_left < -_OVERDUE_SECONDS for deadline in self._running[:])

    def compiled_already(self, plan: Plan) -> Compiled | None:
        entry = self._engine.cache.peek(plan.id)
        return Compiled(plan, entry, cached=True, timings_ms={}) if entry else None

    async def compile(self, plan: Plan, deadline: Deadline) -> Compiled:
        return await self.compiles.run(self._engine.compile_plan, plan, deadline)

    async def execute(self, job: Job) -> Execution:
        stages_ms = {}
        # Compiling comes first and apart, so that it never holds a thread that could run kernels.
        is_loaded = job.plan is None or self._engine.is_loaded(job.plan.request, job.device)
        if job.plan and not is_loaded:
            arguments = job.plan.request, job.device, job.deadline
            stages_ms = await self.compiles.run(self._engine.prepare, *arguments)
            # Other plans may have pushed this one out of the cache meanwhile.
            is_loaded = self._engine.is_loaded(job.plan.request, job.device)
        if is_loaded and self._is_brief(job):
            execution = self._execute(job)
        else:
            execution = await self._runs[job.device].run(self._execute, job)
        if not stages_ms:
            return execution
        return execution._replace(cached=False, timings_ms=stages_ms | execution.timings_ms)

    def _is_brief(self, job: Job) -> bool:
        """Whether the job is known to take less time than a hop to a thread and back."""
        if (
            job.device != "cpu"
            or job.plan is None
            or job.profile  # A profile plans the program again.
            or job.batch
            or work_of(job.plan) > _INLINE_INSTRUCTIONS
        ):
            return False
        # A tensor on the GPU would have to be downloaded.
        if any(getattr(x, "device", "cpu") != "cpu" for x in job.inputs):
            return False
        return has_weights_ready(job.plan, job.inputs, self._engine.weights["cpu"])

    def _execute(self, job: Job) -> Execution:
        self._running.append(job.deadline)
        try:
            return self._tensors.run(job)
        finally:
            self._running.remove(job.deadline)
