"""The model store as an event loop uses it: models stay open, and slow work goes to threads."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import cachetools

from service.errors import BusyError, NotFoundError, UnavailableError
from service.model_store.importing import Upload
from service.model_store.store import ModelStore
from service.models.model import Model
from service.models.names import Reference
from service.scheduling.admission import WorkQueue
from service.system.deadline import Deadline

log = logging.getLogger(__name__)

# How long another service's upload or delete may go unnoticed here.
_FRESH_SECONDS = 1
# How often a bucket is asked about the open models that no request is using.
_BUCKET_WATCH_SECONDS = 30
_IDLE_SECONDS = 600
_MOST_OPEN = 256


class ModelRepository:
    """Keeps models open. It calls `free` with the digests of weights that none of them needs."""

    def __init__(
        self,
        store: ModelStore,
        max_queue_depth: int,
        free: Callable[[Sequence[str]], None],
    ) -> None:
        self.store = store
        self._free = free
        self.lookups = WorkQueue("store", 8, max_queue_depth)
        # Opening and importing start a child process, which may use much memory. Imports have their
        # own queue, so that they never hold up a request whose model is not open yet.
        self.opens = WorkQueue("open", 2, max_queue_depth)
        self.imports = WorkQueue("import", 2, max_queue_depth)
        # A survey reads much of the store. It has its own queue, as does work that waits for the
        # store's lock, so that neither holds up a lookup.
        self.surveys = WorkQueue("survey", 2, max_queue_depth)
        self._deletes = WorkQueue("delete", 2, max_queue_depth)
        self._collections = WorkQueue("collect", 1, max_queue_depth)
        self._probes = WorkQueue("probe", 1, max_queue_depth)
        self.queues = [self.lookups, self.opens, self.imports, self.surveys]
        self.queues += [self._deletes, self._collections, self._probes]
        self._collected_at = self._probed_at = -math.inf
        self._probe_failure: str | None = None
        self._open = cachetools.TTLCache[tuple[str, int], Model](_MOST_OPEN, _IDLE_SECONDS)
        # These outlast `_open`'s entries, as devices may still hold an idle model's weights.
        self._digests: dict[tuple[str, int], set[str]] = {}
        self._fresh = cachetools.TTLCache[Reference, Model](_MOST_OPEN, _FRESH_SECONDS)
        self._searches: dict[Reference, asyncio.Task[Model]] = {}
        self.unloaded: set[str] = set()  # Models that `unload` has closed, until they are opened.

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        threading.Thread(target=self.store.recover, daemon=True).start()
        watching = asyncio.create_task(self._keep_watching())
        try:
            yield
        finally:
            watching.cancel()

    async def probe(self) -> None:
        """Raise UnavailableError unless the store answers. It is asked once a second at most."""
        await self._probes.run(self._probe_if_due)
        if self._probe_failure:
            raise UnavailableError(self._probe_failure)

    @property
    def open_models(self) -> list[Model]:
        return [model for key in list(self._open) if (model := self._open.get(key))]

    def peek(self, reference: Reference) -> Model | None:
        """The model if it was looked up within the last second. It does no I/O."""
        return self._fresh.get(reference)

    async def get(self, reference: Reference) -> Model:
        """Find and open a model. Callers share one search, which goes on if they give up."""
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

    async def unload(self, name: str) -> None:
        """Close every version, and free the weights that no other open model has."""
        await self.lookups.run(self.store.versions, Reference(name))
        self._forget_searches(name)
        self._close(name, lambda _: True)
        self.unloaded.add(name)

    async def delete(self, reference: Reference) -> None:
        """Delete a model. The work goes on if the caller gives up, so its blobs are freed too."""
        await asyncio.shield(self._delete(reference))

    async def _delete(self, reference: Reference) -> None:
        try:
            versions = await self._deletes.run(self.store.delete, reference)
        finally:
            self._forget_searches(reference.name)
        self._close(reference.name, set(versions).__contains__)
        with contextlib.suppress(BusyError):  # A collection that is waiting will do.
            await self._collections.run(self._collect_once, time.monotonic())

    def _collect_once(self, deleted_at: float) -> None:
        """Collect unused blobs, unless a collection has begun since the delete."""
        if self._collected_at <= deleted_at:
            self._collected_at = time.monotonic()
            self.store.collect()

    def _probe_if_due(self) -> None:
        if time.monotonic() - self._probed_at > _FRESH_SECONDS:
            try:
                self.store.probe()
                self._probe_failure = None
            except UnavailableError as error:
                self._probe_failure = str(error)
            self._probed_at = time.monotonic()

    async def _keep_watching(self) -> None:
        """Close models that another service has deleted, as an open one pins its blobs on disk."""
        while True:
            await asyncio.sleep(_FRESH_SECONDS if self.store.is_local else _BUCKET_WATCH_SECONDS)
            try:
                await self._close_outdated()
            except (UnavailableError, BusyError):
                pass
            except Exception:
                log.exception("the open models could not be compared with the store")

    async def _close_outdated(self) -> None:
        self._drop_expired()
        if models := self.open_models:
            for model in await asyncio.to_thread(self.store.outdated, models):
                if self._open.get((model.name, model.version)) is model:
                    self._close(model.name, model.version.__eq__)

    async def _search(self, reference: Reference) -> Model:
        name, model = reference.name, None
        try:
            while model is None:  # The version may be deleted before it opens.
                record = await self.lookups.run(self.store.find, reference)
                model = self._open.get((name, record.version))
                if is_new := model is None or not self.store.is_current(model, record):
                    if model:
                        self._close(name, record.version.__eq__)
                    model = await self.opens.run(self.store.open, name, record.version)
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
        key = model.name, model.version
        if self._open.get(key) is not model:
            self._digests.setdefault(key, set()).update(x.digest for x in model.weights)
        self._open[key] = model
        self.unloaded.discard(model.name)
        if is_latest:  # The previous version stays open, as clients may still be using it.
            self._close(model.name, lambda version: version < model.version - 1)

    def _close(self, name: str, is_unwanted: Callable[[int], bool]) -> None:
        self._drop_expired()
        unused: set[str] = set()
        for key in [key for key in self._digests if key[0] == name and is_unwanted(key[1])]:
            self._open.pop(key, None)
            unused |= self._digests.pop(key)
        if unused and (unused := unused.difference(*self._digests.values())):
            self._free(list(unused))

    def _drop_expired(self) -> None:
        """Release expired entries, which a TTLCache hides but holds until something is added."""
        self._fresh.expire()
        self._open.expire()

    def _forget_searches(self, name: str) -> None:
        """Discard what was found of a model before this service changed it."""
        for found in (self._fresh, self._searches):
            for reference in [one for one in found if one.name == name]:
                with contextlib.suppress(KeyError):
                    del found[reference]
