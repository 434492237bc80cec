"""The engine as an event loop uses it: whatever could be slow goes to a bounded queue."""

from compiler.plan import Plan
from service.engine import Compiled, Engine, Execution
from service.scheduling.admission import WorkQueue
from service.scheduling.jobs import Job
from service.system.deadline import Deadline
from service.system.resources import usable_cores

# Up to about 50 µs of work, which is what a hop to a thread and back would cost.
_INLINE_INSTRUCTIONS = 100_000
_OVERDUE_SECONDS = 1.0


class LocalExecutor:
    def __init__(self, engine: Engine, max_queue_depth: int) -> None:
        self._engine = engine
        # These threads mostly wait: for the store, for a lock or for a compile process.
        self.compiles = WorkQueue("compile", 64, max_queue_depth)
        self._runs = {
            "cpu": WorkQueue("cpu", max(4, usable_cores()), max_queue_depth),
            "gpu": WorkQueue("gpu", 2, max_queue_depth),
        }
        self.queues = [self.compiles, *self._runs.values()]
        self._running: list[Deadline] = []

    @property
    def overdue_jobs(self) -> int:
        """Those that should have stopped, and still hold a thread."""
        return sum(deadline.seconds_left < -_OVERDUE_SECONDS for deadline in self._running[:])

    def compiled_already(self, plan: Plan) -> Compiled | None:
        entry = self._engine.cache.peek(plan.id)
        return Compiled(plan, entry, cached=True, timings_ms={}) if entry else None

    async def compile(self, plan: Plan, deadline: Deadline) -> Compiled:
        return await self.compiles.run(self._engine.compile_plan, plan, deadline)

    async def execute(self, job: Job) -> Execution:
        if job.device == "gpu":
            return await self._runs["gpu"].run(self._execute, job)
        launches = job.plan.launches or ()
        # Compiling comes first and apart, so that it never holds a thread that could run kernels.
        compiled = None
        if launches and not self.compiled_already(job.plan):
            compiled = await self.compile(job.plan, job.deadline)
        if sum(launch.grid[0] * launch.task_cost for launch in launches) <= _INLINE_INSTRUCTIONS:
            execution = self._execute(job)
        else:
            execution = await self._runs["cpu"].run(self._execute, job)
        if compiled is None:
            return execution
        timings_ms = {**compiled.timings_ms, **execution.timings_ms}
        return execution._replace(cached=compiled.cached, timings_ms=timings_ms)

    def _execute(self, job: Job) -> Execution:
        self._running.append(job.deadline)
        try:
            return self._engine.execute(job.plan.request, job.inputs, job.device, job.deadline)
        finally:
            self._running.remove(job.deadline)
