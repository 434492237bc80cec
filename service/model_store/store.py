"""The durable store of models, which any number of processes share."""

import contextlib
import dataclasses
import errno
import logging
import math
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import CompilerError, ProgramError
from kernel_cache.cache import KernelCache
from service.errors import StoreFullError, UnavailableError
from service.model_store.audit import Audit, missing_blob
from service.model_store.backend import BLOBS, Backend, blob_key
from service.model_store.blobs import DamagedBlobError
from service.model_store.folder import FolderBackend
from service.model_store.import_cache import cache_import, cached_import
from service.model_store.importing import Imported, ImportJob, Upload, import_model
from service.model_store.manifest import Manifest, ManifestError, stored_specs
from service.model_store.versions import Record, Versions
from service.models.examples import check_examples
from service.models.model import Model
from service.models.names import Reference
from service.settings import Settings
from service.system.deadline import Deadline

log = logging.getLogger(__name__)

# This much is hashed to find damage early. Weights are checked in any case as they are read.
_BRIEF_AUDIT_BYTES = 16 * 2**20
_INDEX_AUDIT_BYTES = 2**30


class VersionState(NamedTuple):
    name: str
    version: int
    reason: str | None  # Why it cannot be run.


@contextlib.contextmanager
def explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise StoreFullError(
                "the model store's disk is full, and nothing was changed; delete some models or "
                "versions, or make room"
            ) from None
        if error.errno == errno.ENOMEM:
            raise
        log.warning("the model store failed: %s", error)
        raise UnavailableError(
            f"the model store's disk failed ({error.strerror}); the service's log has the details"
        ) from None


class ModelStore:
    """Thread-safe. A version exists once its manifest does, which is written after its blobs."""

    def __init__(self, settings: Settings, cache: KernelCache | None = None) -> None:
        self._cache = cache or KernelCache()
        self._settings = settings
        self._backend: Backend
        if settings.store.startswith("s3://"):
            from service.model_store.s3 import S3Backend

            self._backend = S3Backend(settings.store, settings.cache_dir / "model-scratch")
        else:
            self._backend = FolderBackend(Path(settings.store))
        self.scratch = self._backend.scratch
        self.is_local = self._backend.is_local
        self._versions = Versions(self._backend)
        self._audit = Audit(self._backend)
        # By its checksum, this says why a sound manifest did not open when it was last tried.
        self._refusals: dict[str, str] = {}

    @explaining_disk_errors()
    def probe(self) -> None:
        """Raise UnavailableError, within a few seconds, unless the store answers."""
        self._backend.probe()

    @explaining_disk_errors()
    def versions(self, reference: Reference) -> list[int]:
        """The versions that the reference covers, in order. There is at least one."""
        live = self._versions.listing(reference.name).live(reference.name)
        if not live or reference.version not in (None, *live):
            raise reference.not_found(live)
        return live if reference.version is None else [reference.version]

    @explaining_disk_errors()
    def all_versions(self) -> dict[str, list[int]]:
        listing = self._versions.listing()
        return {name: listing.live(name) for name in sorted(listing.numbers)}

    @explaining_disk_errors()
    def find(self, reference: Reference) -> Record:
        return self._versions.find(reference)

    def describe(self, reference: Reference) -> dict[str, Any]:
        return _described(self.find(reference))

    @explaining_disk_errors()
    def describe_all(self) -> list[dict[str, Any]]:
        """Each model's latest version whose manifest is sound."""
        listing, described = self._versions.listing(), []
        for name in listing.numbers:
            for record in self._versions.newest_first(listing, name):
                if isinstance(record, Record):
                    described.append(_described(record))
                    break
                log.warning("%s", record)
        return described

    @explaining_disk_errors()
    def states(self) -> list[VersionState]:
        """Every version of every model, in order."""
        listing, states, records = self._versions.listing(), [], []
        for name in listing.numbers:
            for record in self._versions.newest_first(listing, name):
                if isinstance(record, Record):
                    records.append(record)
                else:
                    states.append(VersionState(name, record.version, str(record)))
        most_bytes = _INDEX_AUDIT_BYTES if self.is_local else _BRIEF_AUDIT_BYTES
        reasons = self._audit.reasons(records, self._backend.listing(BLOBS), most_bytes)
        for record, reason in zip(records, reasons, strict=True):
            reason = reason or self._refusals.get(record.checksum)
            states.append(VersionState(record.name, record.version, reason))
        return sorted(states)

    @explaining_disk_errors()
    def outdated(self, models: Collection[Model]) -> list[Model]:
        """Those open models that have been deleted, replaced or found to be damaged."""
        listings = {name: self._versions.listing(name) for name in {x.name for x in models}}

        def is_current(model: Model) -> bool:
            try:
                record = self._versions.record(listings[model.name], model.name, model.version)
            except ManifestError:
                return False
            return record is not None and self.is_current(model, record)

        return [model for model in models if not is_current(model)]

    def is_current(self, model: Model, record: Record) -> bool:
        """Whether an open model may still answer for this version. It does no I/O."""
        if model.damaged_blobs:
            self._audit.suspect(model.damaged_blobs)
        return model.checksum == record.checksum and not model.damaged_blobs

    @explaining_disk_errors()
    def check(self, model: Model) -> None:
        """Raise UnavailableError if a file that the open model reads is damaged."""
        self._check_blobs(self.find(Reference(model.name, model.version)), math.inf)

    @explaining_disk_errors()
    def open(self, name: str, version: int) -> Model | None:
        """The version, ready to run, or None if it has been deleted."""
        if (manifest := self._versions.manifest(name, version)) is None:
            return None
        self._refusals.pop(manifest.checksum, None)
        try:
            self._check_blobs(Record.of(name, version, manifest), _BRIEF_AUDIT_BYTES)
            with self._backend.fetching(manifest.sources.blobs) as blobs:
                job = self._job(manifest, blobs)
                if (imported := cached_import(self._cache, manifest, job.limits)) is None:
                    imported = self._import_stored(job, manifest)
                    cache_import(self._cache, manifest, job.limits, imported)
                model = imported.as_model(name, version, blobs)
                return dataclasses.replace(model, checksum=manifest.checksum)
        except (FileNotFoundError, UnavailableError) as error:
            if isinstance(error, DamagedBlobError):
                self._audit.suspect(error.args)
            may_be_deleted = self.is_local or isinstance(error, FileNotFoundError)
            if may_be_deleted and self._versions.manifest(name, version) is None:
                return None
            if isinstance(error, UnavailableError):
                raise
            raise UnavailableError(missing_blob(name, version)) from None
        except (ProgramError, CompilerError) as error:
            reason = f"{name}:{version} cannot be opened here: {error}"
            log.warning("%s", "\n".join([reason, *getattr(error, "__notes__", ())]))
            self._refusals[manifest.checksum] = reason
            raise UnavailableError(reason) from None

    @explaining_disk_errors()
    def add(self, name: str, upload: Upload, folder: Path, deadline: Deadline) -> Model:
        """Check an upload, which is in a scratch folder, and store it as the next version."""
        job = self._job(upload, folder / "blobs")
        imported = import_model(job, deadline)
        sources = imported.sources
        files = [x.blob for x in (sources.program, *sources.files)]
        manifest = Manifest(
            upload=secrets.token_hex(16),
            sources=sources,
            file_bytes={blob: (job.blobs / blob).stat().st_size for blob in files},
            inputs=stored_specs(imported.signature.inputs),
            outputs=stored_specs(imported.signature.outputs),
            precision=upload.precision,
            warm=imported.signature.warm,
            batching=upload.batching,
            batch_obstacle=imported.signature.batch_obstacle,
        )
        cache_import(self._cache, manifest, job.limits, imported)
        try:
            with self._backend.adding(job.blobs, sources.blobs) as blobs:
                model = imported.as_model(name, 0, blobs)
                check_examples(model, model.signature.warm, job.limits, deadline)
                added = self._versions.add(name, manifest, deadline)
                return dataclasses.replace(model, version=added.version, checksum=added.checksum)
        except Exception:
            with _leaving_unused_files():
                self._backend.probe()  # A store that is down would be waited for all over again.
                self.collect()
            raise

    @explaining_disk_errors()
    def delete(self, reference: Reference) -> list[int]:
        """Delete versions and give their numbers. The oldest goes first, in case of a crash."""
        versions = self.versions(reference)
        self._versions.delete(reference.name, versions)
        return versions

    def recover(self) -> None:
        """Free what a crash has left. A store with no manifest at all may be a copy in progress."""
        with _leaving_unused_files():
            self.scratch.sweep()
            if self._versions.listing().numbers:
                self.collect()

    def collect(self) -> None:
        """Free what no version needs."""
        with _leaving_unused_files():
            self.scratch.sweep()
            self._backend.collect(self._blobs_in_use)

    def _blobs_in_use(self) -> set[str]:
        """All versions' blobs. It raises if a manifest is unreadable, as that may name any."""
        listing, blobs = self._versions.listing(), set[str]()
        for name in listing.numbers:
            for record in self._versions.newest_first(listing, name):
                if isinstance(record, ManifestError):
                    raise record
                blobs.update(record.blobs)
        return blobs

    def _check_blobs(self, record: Record, most_bytes: float) -> None:
        """Raise if a folder's blob is damaged. A bucket's are checked as they are fetched."""
        if self.is_local:
            stamps = self._backend.listing(BLOBS, list(map(blob_key, record.blobs)))
            if reason := self._audit.reasons([record], stamps, most_bytes)[0]:
                raise UnavailableError(reason)

    def _import_stored(self, job: ImportJob, manifest: Manifest) -> Imported:
        """The import checks its blobs and then parses them, so none may change in between."""

        def changes() -> dict[str, tuple[int, int]]:
            found = {blob: (job.blobs / blob).stat() for blob in manifest.sources.blobs}
            return {blob: (status.st_ino, status.st_ctime_ns) for blob, status in found.items()}

        before = changes()
        try:
            return import_model(job, Deadline(self._settings.import_seconds))
        finally:
            if changes() != before:
                raise UnavailableError("the model's blobs changed while it was opened; try again")

    def _job(self, model: Upload | Manifest, blobs: Path) -> ImportJob:
        limits, most = self._settings.limits.for_models(), self._settings.max_model_bytes
        return ImportJob(model, blobs, self.scratch.root, limits, int(most))


@contextlib.contextmanager
def _leaving_unused_files() -> Iterator[None]:
    """Only log a failure to clean up, since the next time finds whatever it leaves."""
    try:
        yield
    except (OSError, UnavailableError) as error:
        log.warning("unused files stay in the model store for now: %s", error)


def _described(record: Record) -> dict[str, Any]:
    return record.signature.describe(record.name, record.version)
