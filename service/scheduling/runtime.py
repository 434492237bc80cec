"""The parts of a running service, which the routes reach through one object."""

import collections
import contextlib
from collections.abc import AsyncIterator

from service.engine import DEFAULT_TARGET, Execution
from service.model_store.store import ModelStore
from service.models.model import Model
from service.scheduling.admission import Allowance, WorkQueue
from service.scheduling.batching import Batcher
from service.scheduling.jobs import Fleet, Job, Worker
from service.scheduling.local import LocalExecutor
from service.scheduling.model_repository import ModelRepository
from service.scheduling.placement import Placement
from service.scheduling.statistics import Statistics
from service.scheduling.tensor_store import TensorStore
from service.scheduling.warming import Warmer
from service.settings import Settings
from service.system.metrics import Metrics


class Runtime:
    def __init__(
        self, settings: Settings, tensors: TensorStore, metrics: Metrics, fleet: Fleet | None = None
    ) -> None:
        self.settings = settings
        self.engine = tensors.engine
        self.metrics = metrics
        self.statistics = Statistics()
        self.budget = Allowance(settings.max_bytes_in_flight)
        self.local = LocalExecutor(tensors, settings.max_queue_depth)
        self.fleet = fleet
        self.placement = Placement(tensors, self.local, fleet, self.budget, settings.require_gpu)
        self.batcher = Batcher(self.placement.execute, self.placement.jobs_to_fill)
        self.has_run_a_kernel = False
        # Planning holds the GIL, but with several threads a slow plan does not block the others.
        self.planning = WorkQueue("plan", 8, settings.max_queue_depth)
        self.parsing = WorkQueue("parse", 2, settings.max_queue_depth)
        self.queues = [*self.local.queues, self.parsing, self.planning]
        store = ModelStore(settings, self.engine.cache)
        self.models = ModelRepository(store, settings.max_queue_depth, self.placement.free_weights)
        self.warmer = Warmer(self.engine, self.models, self.placement, settings.import_seconds)
        self.queues += [*self.models.queues, self.warmer.queue]
        self.queues += fleet.queues if fleet else []
        self._register_metrics()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for queue in self.queues:
                stack.callback(queue.close)
            if self.fleet:
                await self.fleet.start()
                stack.push_async_callback(self.fleet.close)
            await stack.enter_async_context(self.models.running())
            await stack.enter_async_context(self.warmer.running())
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
        # They are sorted, so that every server breaks a tie the same way.
        targets = sorted(worker.target for worker in self.workers if worker.device == "gpu")
        return collections.Counter(targets).most_common(1)[0][0] if targets else DEFAULT_TARGET

    async def execute(self, job: Job, model: Model | None = None) -> Execution:
        """Run a job. One for a model may wait for others of its kind, and run in their batch."""
        execution = await (
            self.batcher.execute(job, model) if model else self.placement.execute(job)
        )
        if job.plan:
            self.metrics.executions.labels(execution.device).inc()
            self.metrics.observe_stages(execution.timings_ms)
        return execution

    def _register_metrics(self) -> None:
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
            "kept_bytes",
            "Memory that kept tensors take in this process",
            ["device"],
            lambda: {(kind,): one.kept_bytes for kind, one in self.engine.weights.items()},
        )
        self.metrics.watch_gauge(
            "bytes_in_flight",
            "Memory reserved by requests",
            [],
            lambda: {(): self.budget.used},
        )
