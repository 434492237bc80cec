"""The durable store of models. It keeps nothing in memory, and any number of processes share it."""

import contextlib
import dataclasses
import errno
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compiler.errors import ProgramError
from kernel_cache.cache import KernelCache
from service.errors import StoreFullError, UnavailableError
from service.models.backend import Backend
from service.models.folder import FolderBackend
from service.models.importing import ImportJob, Upload, import_model
from service.models.manifest import Manifest, ManifestError
from service.models.model import Model
from service.models.names import NAME_PATTERN, VERSION_PATTERN, Reference
from service.models.recall import recall, remember
from service.settings import Settings
from service.system.deadline import Deadline

log = logging.getLogger(__name__)

_MODELS = "models"
_KEY = re.compile(rf"{_MODELS}/([^/]+)/({VERSION_PATTERN})\.json")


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
    """A version exists once its manifest does, and that is written after all its blobs.

    Deleting empties the manifest. The highest one stays, so no number ever means two models.
    """

    def __init__(self, settings: Settings, cache: KernelCache | None = None) -> None:
        self._cache = cache or KernelCache()
        self._settings = settings
        self._backend: Backend
        if settings.store.startswith("s3://"):
            from service.models.s3 import S3Backend

            self._backend = S3Backend(settings.store, settings.cache_dir / "model-scratch")
        else:
            self._backend = FolderBackend(Path(settings.store))
        self.scratch = self._backend.scratch

    @explaining_disk_errors()
    def versions(self, reference: Reference) -> list[int]:
        """Those that the reference covers, in order. There is at least one."""
        live = [version for version, size in self._sizes(reference.name).items() if size]
        if not live or reference.version not in (None, *live):
            raise reference.not_found(live)
        return live if reference.version is None else [reference.version]

    @explaining_disk_errors()
    def describe(self, reference: Reference) -> dict[str, Any]:
        while True:
            version = self.versions(reference)[-1]
            if manifest := self._manifest(reference.name, version):
                return manifest.signature.describe(reference.name, version)

    @explaining_disk_errors()
    def all_versions(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for name, version in sorted(self._live()):
            found.setdefault(name, []).append(version)
        return found

    @explaining_disk_errors()
    def describe_all(self) -> list[dict[str, Any]]:
        """Each model's latest version. One that is damaged hides no other."""
        described = []
        for name, versions in self.all_versions().items():
            try:
                if manifest := self._manifest(name, versions[-1]):
                    described.append(manifest.signature.describe(name, versions[-1]))
            except ManifestError as error:
                log.warning("%s", error)
        return described

    @explaining_disk_errors()
    def open(self, name: str, version: int) -> Model | None:
        """None if the version has been deleted."""
        if (manifest := self._manifest(name, version)) is None:
            return None
        try:
            with self._backend.fetching(manifest.sources.blobs) as blobs:
                job = self._job(manifest, blobs)
                if (imported := recall(self._cache, manifest, job.limits, blobs)) is None:
                    imported = import_model(job, Deadline(self._settings.import_seconds))
                    remember(self._cache, manifest, job.limits, imported)
                return imported.as_model(name, version, blobs)
        except FileNotFoundError:
            if self._manifest(name, version) is None:
                return None
            raise UnavailableError(
                f"a blob of {name}:{version} is missing from the store; upload the model again"
            ) from None
        except ProgramError as error:
            raise UnavailableError(f"{name}:{version} cannot be opened here: {error}") from None

    @explaining_disk_errors()
    def add(self, name: str, upload: Upload, folder: Path, deadline: Deadline) -> Model:
        """Check an upload, which is in a scratch folder, and store it as the next version."""
        job = self._job(upload, folder / "blobs")
        imported = import_model(job, deadline)
        manifest = Manifest.of(imported.sources, imported.signature)
        remember(self._cache, manifest, job.limits, imported)
        text = manifest.model_dump_json(indent=1).encode()
        try:
            with self._backend.adding(job.blobs, imported.sources.blobs) as blobs:
                model = imported.as_model(name, 0, blobs)
                while True:
                    deadline.check()
                    version = max(self._sizes(name), default=0) + 1
                    if self._backend.create(_key(name, version), text):
                        return dataclasses.replace(model, version=version)
        except Exception:
            self.collect()
            raise

    @explaining_disk_errors()
    def delete(self, reference: Reference) -> list[int]:
        """The oldest goes first, so that a crash part of the way leaves the latest as it was."""
        versions = self.versions(reference)
        for version in versions:
            self._backend.empty(_key(reference.name, version))
        for version, size in list(self._sizes(reference.name).items())[:-1]:
            if not size:
                self._backend.delete(_key(reference.name, version))
        self.collect()
        return versions

    def collect(self) -> None:
        """Free what no version needs. Whatever a failure leaves is found the next time."""
        try:
            self.scratch.sweep()
            self._backend.collect(self._blobs_in_use)
        except (OSError, UnavailableError) as error:
            log.warning("unused files stay in the model store for now: %s", error)

    def _blobs_in_use(self) -> set[str]:
        """Raises if any manifest cannot be read, since any blob might then be in use."""
        manifests = filter(None, (self._manifest(*each) for each in self._live()))
        return {blob for manifest in manifests for blob in manifest.sources.blobs}

    def _job(self, model: Upload | Manifest, blobs: Path) -> ImportJob:
        limits, most = self._settings.limits.for_models(), self._settings.max_model_bytes
        return ImportJob(model, blobs, self.scratch.root, limits, int(most))

    def _manifest(self, name: str, version: int) -> Manifest | None:
        try:
            text = self._backend.read(_key(name, version))
        except FileNotFoundError:
            return None
        return Manifest.parse(text, f"{name}:{version}") if text else None

    def _sizes(self, name: str) -> dict[int, int]:
        """Of the model's manifests, by version in order."""
        sizes = self._backend.sizes(_folder(name)).items()
        return dict(sorted((int(key[2]), size) for x, size in sizes if (key := _KEY.fullmatch(x))))

    def _live(self) -> Iterator[tuple[str, int]]:
        for key, size in self._backend.sizes(_MODELS).items():
            if size and (found := _KEY.fullmatch(key)):
                name = re.sub("!(.)", lambda escape: escape[1].upper(), found[1])
                if re.fullmatch(NAME_PATTERN, name):
                    yield name, int(found[2])


def _folder(name: str) -> str:
    """A capital becomes `!` and its small letter, as some file systems ignore case."""
    return f"{_MODELS}/" + re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", name)


def _key(name: str, version: int) -> str:
    return f"{_folder(name)}/{version}.json"
