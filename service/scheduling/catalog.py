"""The model store as an event loop uses it: models stay open, and slow work goes to threads."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import cachetools

from service.errors import NotFoundError
from service.models.importing import Upload
from service.models.model import Model
from service.models.names import Reference
from service.models.store import ModelStore
from service.scheduling.admission import WorkQueue
from service.system.deadline import Deadline

# How long another service's upload or delete may go unnoticed here.
_FRESH_SECONDS = 1
_IDLE_SECONDS = 600
_MOST_OPEN = 256


class Catalog:
    """`free` is given the digests of weights that no model in use has any longer."""

    def __init__(
        self,
        store: ModelStore,
        max_queue_depth: int,
        free: Callable[[Sequence[str]], None],
    ) -> None:
        self.store = store
        self._free = free
        self.lookups = WorkQueue("store", 8, max_queue_depth)
        # A call in these has a child process, which may use much memory. Uploads have their own
        # queue, so that they never hold up a request whose model is not open yet.
        self.opens = WorkQueue("open", 2, max_queue_depth)
        self.imports = WorkQueue("import", 2, max_queue_depth)
        # A version's number is never used again, so what is open can go stale only by deletion.
        self._open = cachetools.TTLCache[tuple[str, int], Model](_MOST_OPEN, _IDLE_SECONDS)
        # Devices may still hold the weights of a model that has been idle too long to be open.
        self._digests: dict[tuple[str, int], set[str]] = {}
        self._fresh = cachetools.TTLCache[Reference, Model](_MOST_OPEN, _FRESH_SECONDS)
        self._searches: dict[Reference, asyncio.Task[Model]] = {}

    def peek(self, reference: Reference) -> Model | None:
        return self._fresh.get(reference)

    async def get(self, reference: Reference) -> Model:
        """Callers share one search, which goes on without them: opening may take a while."""
        if reference not in self._searches:
            search = self._searches[reference] = asyncio.create_task(self._search(reference))
            search.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._searches[reference])

    async def add(self, name: str, upload: Upload, folder: Path, deadline: Deadline) -> Model:
        try:
            model = await self.imports.run(self.store.add, name, upload, folder, deadline)
        finally:
            self._forget_searches(name)
        self._keep(model, is_latest=True)
        return model

    async def delete(self, reference: Reference) -> None:
        try:
            versions = await self.lookups.run(self.store.delete, reference)
        finally:
            self._forget_searches(reference.name)
        self._close(reference.name, versions.__contains__)

    async def _search(self, reference: Reference) -> Model:
        name, model = reference.name, None
        try:
            while model is None:  # The version may be deleted before it opens.
                versions = await self.lookups.run(self.store.versions, reference)
                model = self._open.get((name, versions[-1]))
                if is_new := model is None:
                    model = await self.opens.run(self.store.open, name, versions[-1])
        except NotFoundError:
            self._close(name, lambda version: reference.version in (None, version))
            raise
        finally:
            is_current = self._searches.get(reference) is asyncio.current_task()
            if is_current:
                del self._searches[reference]
        self._keep(model, is_latest=is_new and reference.version is None)
        if is_current:
            self._fresh[reference] = model
        return model

    def _keep(self, model: Model, *, is_latest: bool) -> None:
        self._open[model.name, model.version] = model
        if (model.name, model.version) not in self._digests:
            self._digests[model.name, model.version] = {weight.digest for weight in model.weights}
        if is_latest:  # Clients may still be using the one before it.
            self._close(model.name, lambda version: version < model.version - 1)

    def _close(self, name: str, is_unwanted: Callable[[int], bool]) -> None:
        unused: set[str] = set()
        for key in [key for key in self._digests if key[0] == name and is_unwanted(key[1])]:
            self._open.pop(key, None)
            unused |= self._digests.pop(key)
        if unused and (unused := unused.difference(*self._digests.values())):
            self._free(list(unused))

    def _forget_searches(self, name: str) -> None:
        """What was found before this service changed the model must not be used after it."""
        for found in (self._fresh, self._searches):
            for reference in [one for one in found if one.name == name]:
                with contextlib.suppress(KeyError):
                    del found[reference]
