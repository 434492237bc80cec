"""What a running service holds, and its choice of where a job goes."""

import collections
import contextlib
from collections.abc import AsyncIterator

from compiler.plan import Plan
from service.engine import DEFAULT_TARGET, Engine, Execution
from service.errors import NotTakenError, TooLargeError, UnavailableError
from service.scheduling.admission import ByteBudget, PlanningTimes, WorkQueue
from service.scheduling.jobs import DeviceKind, Fleet, Job, Worker
from service.scheduling.local import LocalExecutor
from service.settings import Settings
from service.system.metrics import Metrics


class Runtime:
    def __init__(
        self, settings: Settings, engine: Engine, metrics: Metrics, fleet: Fleet | None = None
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.metrics = metrics
        self.budget = ByteBudget(settings.max_bytes_in_flight)
        self.local = LocalExecutor(engine, settings.max_queue_depth)
        self.fleet = fleet
        self.has_run_a_kernel = False
        self.planning_times = PlanningTimes()
        self.planning = WorkQueue("plan", 2, settings.max_queue_depth)
        self.parsing = WorkQueue("parse", 2, settings.max_queue_depth)
        self.queues = [*self.local.queues, self.parsing, self.planning]
        self.queues += fleet.queues if fleet else []
        self._watch()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for queue in self.queues:
                stack.callback(queue.close)
            if self.fleet:
                await self.fleet.start()
                stack.push_async_callback(self.fleet.close)
            yield

    @property
    def workers(self) -> list[Worker]:
        """The fleet's live workers, and this machine's GPU."""
        own = [Worker("local", "gpu", self.engine.gpu.target)] if self.engine.gpu else []
        return [*(self.fleet.workers if self.fleet else ()), *own]

    @property
    def default_target(self) -> str:
        if self.settings.target:
            return self.settings.target
        # Sorted, so that every server breaks a tie the same way.
        targets = sorted(worker.target for worker in self.workers if worker.device == "gpu")
        return collections.Counter(targets).most_common(1)[0][0] if targets else DEFAULT_TARGET

    def choose_device(self, asked: str) -> DeviceKind:
        if asked == "cpu":
            return "cpu"
        if self.engine.gpu or self._fleet_has("gpu"):
            return "gpu"
        if asked == "gpu" or self.settings.require_gpu:
            because = "the request asks for one" if asked == "gpu" else "the service requires one"
            raise UnavailableError(
                f"no GPU is live, and {because}; start `kernelmill worker` on a machine that "
                'has a GPU, or ask for the device "cpu"'
            )
        return "cpu"

    def fleet_for(self, plan: Plan, device: DeviceKind) -> Fleet | None:
        """The fleet if it can take the plan, or None if this process can. Otherwise raises."""
        if self.fleet is None or not self._fleet_has(device):
            return None
        try:
            self.fleet.check_size(plan)
        except TooLargeError:
            if self._has_own(device):
                return None
            raise
        return self.fleet

    async def execute(self, job: Job) -> Execution:
        execution = None
        if fleet := self.fleet_for(job.plan, job.device):
            try:
                execution = await fleet.execute(job)
            except NotTakenError:
                if not self._has_own(job.device):
                    raise
        execution = execution or await self.local.execute(job)
        self.metrics.executions.labels(execution.device).inc()
        self.metrics.observe_stages(execution.timings_ms)
        return execution

    def _has_own(self, device: DeviceKind) -> bool:
        return device == "cpu" or self.engine.gpu is not None

    def _fleet_has(self, device: DeviceKind) -> bool:
        return self.fleet is not None and any(one.device == device for one in self.fleet.workers)

    def _watch(self) -> None:
        self.metrics.watch_counter(
            "cache_lookups",
            "Lookups in each tier of the kernel cache",
            ["tier", "outcome"],
            lambda: {(*key,): count for key, count in self.engine.cache.counts().items()},
        )
        self.metrics.watch_gauge(
            "live_workers",
            "Workers that can take a job",
            ["device"],
            lambda: {
                (kind,): sum(one.device == kind for one in self.workers) for kind in ("cpu", "gpu")
            },
        )
        self.metrics.watch_gauge(
            "queue_depth",
            "Calls that are waiting or running",
            ["queue"],
            lambda: {(queue.name,): queue.depth for queue in self.queues},
        )
        self.metrics.watch_gauge(
            "overdue_jobs",
            "Jobs that still run here over a second after they should have stopped",
            [],
            lambda: {(): self.local.overdue_jobs},
        )
        self.metrics.watch_gauge(
            "bytes_in_flight",
            "Memory reserved by requests",
            [],
            lambda: {(): self.budget.used_bytes},
        )
