"""Running a model's examples on every device, so that no request waits for its first compile."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator
from typing import Any

from compiler.errors import ProgramError
from compiler.request import HOST, Request
from compiler.stopping import stopped_by
from service.devices.base import DeviceKind
from service.engine import Engine, as_planned
from service.errors import BusyError, NotFoundError, UnavailableError
from service.models.examples import calls
from service.models.model import Model
from service.models.names import Reference
from service.scheduling.admission import WorkQueue
from service.scheduling.jobs import Job
from service.scheduling.model_repository import ModelRepository
from service.scheduling.placement import Placement
from service.system.deadline import Deadline, DeadlineError

log = logging.getLogger(__name__)

# How soon a new worker, or a model that a request has opened, is noticed.
_WATCH_SECONDS = 1
_FAILURES = (BusyError, DeadlineError, NotFoundError, UnavailableError)

# A device, and the holder id of the process that has it.
_Place = tuple[DeviceKind, str]


class Warmer:
    """Warms the stored models at start-up, and open ones on new workers. Use it on the loop."""

    def __init__(
        self, engine: Engine, repository: ModelRepository, placement: Placement, seconds: float
    ) -> None:
        """`seconds` is what one example may take on one device."""
        self._engine, self._repository, self._placement = engine, repository, placement
        self._seconds = seconds
        # It has one thread, so that a store of many models leaves the GIL to requests.
        self.queue = WorkQueue("warm", 1, 2**16)
        self._tasks = weakref.WeakKeyDictionary[Model, dict[_Place, asyncio.Task[bool]]]()
        self.has_warmed_store = asyncio.Event()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._keep_watching())
        try:
            yield
        finally:
            for task in [watching, *(x for own in self._tasks.values() for x in own.values())]:
                task.cancel()

    async def warm(self, model: Model) -> bool:
        """Run the examples on every live device, and say whether all succeeded.

        The work goes on if the caller gives up.
        """
        tasks = self._start(model, retries=True)
        return all([await asyncio.shield(task) for task in tasks])

    def _start(self, model: Model, retries: bool) -> list[asyncio.Task[bool]]:
        if not model.signature.warm:
            return []
        earlier, tasks = self._tasks.get(model, {}), {}
        for place in self._placement.live_devices():
            task = earlier.get(place)
            if task is None or (retries and task.done() and not task.result()):
                task = asyncio.create_task(self._run_examples(model, *place))
            tasks[place] = task
        self._tasks[model] = tasks
        return list(tasks.values())

    async def _keep_watching(self) -> None:
        try:
            await self._warm_stored()
        finally:
            self.has_warmed_store.set()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._start_open_models()

    def _start_open_models(self) -> None:
        for model in self._repository.open_models:
            self._start(model, retries=False)

    async def _warm_stored(self) -> None:
        """Warm each stored model that has examples. One that fails holds up no other."""
        described = []
        with contextlib.suppress(*_FAILURES):
            described = await self._repository.surveys.run(self._repository.store.describe_all)
        for name in [x["name"] for x in described if x.get("warm")]:
            with contextlib.suppress(*_FAILURES):
                await self.warm(await self._repository.get(Reference(name)))

    async def _run_examples(self, model: Model, device: DeviceKind, holder: str) -> bool:
        try:
            for request, values in calls(model, model.signature.warm):
                # Made-up data may be refused, as an index of 1 may, but only once it is compiled.
                with contextlib.suppress(ProgramError):
                    job = await self.queue.run(self._job, request, values, device)
                    await self._placement.execute_at(job, holder)
        except Exception as error:
            log.warning("%s was not warmed on a %s: %s", model.reference, device.upper(), error)
            return False
        return True

    def _job(self, request: Request, values: list[Any], device: DeviceKind) -> Job:
        with stopped_by((deadline := Deadline(self._seconds)).check):
            plan = self._engine.plan_execution(request, HOST, dict(enumerate(values)))
        return Job(plan, as_planned(plan, values), device, deadline)
