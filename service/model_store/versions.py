"""The store's versions: their manifests' keys, and the order in which those are written.

A version has a manifest and a receipt, which is an empty file. Deleting removes the receipt and
empties the manifest. So a manifest that is empty or missing beside a receipt was not deleted but
damaged, or is being copied over.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from service.errors import UnavailableError
from service.model_store.backend import Backend, Listing, Stamp
from service.model_store.manifest import Manifest, ManifestError
from service.models.names import NAME_PATTERN, VERSION_PATTERN, Reference
from service.models.signature import Signature
from service.system.deadline import Deadline

log = logging.getLogger(__name__)

MODELS = "models"
_MANIFEST, _RECEIPT = "json", "stored"
_KEY = re.compile(rf"{MODELS}/([^/]+)/({VERSION_PATTERN})\.(?:{_MANIFEST}|{_RECEIPT})")


class Record(NamedTuple):
    """What is remembered of a manifest, so that it is parsed again only once its file changes."""

    name: str
    version: int
    checksum: str
    signature: Signature
    blobs: tuple[str, ...]
    blob_sizes: tuple[int | None, ...]

    @classmethod
    def of(cls, name: str, version: int, manifest: Manifest) -> "Record":
        sizes = manifest.blob_sizes
        blobs = tuple(map(sys.intern, sizes))  # Versions share most of their blobs.
        return cls(name, version, manifest.checksum, manifest.signature, blobs, (*sizes.values(),))


class Versions:
    """Thread-safe."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Each manifest's key has its state in the listing from which its record was read.
        self._records: dict[str, tuple[tuple[Stamp, bool], Record]] = {}
        # A backup that is put back may lack numbers that have been given out since it was made.
        self._highest: dict[str, int] = {}

    def listing(self, name: str | None = None) -> "VersionListing":
        """The versions of one model, or of all."""
        keys = self._backend.listing(MODELS if name is None else _folder(name))
        listing = VersionListing(keys)
        for model, numbers in listing.numbers.items():
            self._highest[model] = max(numbers[-1], self._highest.get(model, 0))
        if name is None:
            for key in set(self._records).difference(keys):
                self._records.pop(key, None)
        return listing

    def find(self, reference: Reference) -> Record:
        """The latest version, or the one named. Raises ManifestError if that one is damaged."""
        listing = self.listing(name := reference.name)
        for version in listing.numbers.get(name, [])[::-1]:
            if reference.version in (None, version) and (
                record := self.record(listing, name, version)
            ):
                return record
        raise reference.not_found(listing.live(name))

    def record(self, listing: "VersionListing", name: str, version: int) -> Record | None:
        """The version's record, or None if it has been deleted."""
        key, state = _key(name, version), listing.state(name, version)
        if (known := self._records.get(key)) and known[0] == state:
            return known[1]
        manifest = self.manifest(name, version) if listing.is_live(name, version) else None
        if manifest is None:
            self._records.pop(key, None)
            return None
        self._records[key] = state, (record := Record.of(name, version, manifest))
        return record

    def newest_first(
        self, listing: "VersionListing", name: str
    ) -> Iterator[Record | ManifestError]:
        for version in listing.numbers[name][::-1]:
            try:
                if record := self.record(listing, name, version):
                    yield record
            except ManifestError as error:
                yield error

    def manifest(self, name: str, version: int) -> Manifest | None:
        """The version's manifest, or None if it has been deleted."""
        key = _key(name, version)
        text = self._read(key)
        manifest = Manifest.parse(text, name, version) if text else None
        expects_no_receipt = manifest is None or manifest.format == 1
        if expects_no_receipt and self._backend.listing(
            _folder(name), [_key(name, version, _RECEIPT)]
        ):
            # An upload may have written both files since the first read.
            manifest = Manifest.parse(self._read(key), name, version)
            if manifest.format == 1:
                raise ManifestError(name, version)
        return manifest

    def add(self, name: str, manifest: Manifest, deadline: Deadline) -> Manifest:
        """Store the manifest under the next number, and give it as it was stored."""
        while True:
            deadline.check()
            self.listing(name)
            version = self._highest.get(name, 0) + 1
            sealed = manifest.sealed(name, version)
            if self._backend.create(_key(name, version), sealed.text()):
                break
        self._highest[name] = max(version, self._highest.get(name, 0))
        try:
            self._backend.create(receipt := _key(name, version, _RECEIPT), b"")
            if not self._read(_key(name, version)):  # It has been deleted meanwhile.
                self._backend.delete(receipt)
        except (OSError, UnavailableError) as error:  # The version is whole without it.
            log.warning("%s:%d has no receipt: %s", name, version, error)
        return sealed

    def delete(self, name: str, versions: Iterable[int]) -> None:
        """Delete versions. The highest manifest stays, empty, so that its number is not reused."""
        for version in (versions := list(versions)):
            self._backend.delete(_key(name, version, _RECEIPT))
            self._backend.empty(_key(name, version))
        listing = self.listing(name)
        for version in versions:
            if listing.state(name, version)[1]:  # Its upload has written it meanwhile.
                self._backend.delete(_key(name, version, _RECEIPT))
        for version in listing.numbers.get(name, [])[:-1]:
            if not listing.is_live(name, version):
                self._backend.delete(_key(name, version))

    def _read(self, key: str) -> bytes:
        try:
            return b"".join(self._backend.chunks(key))
        except FileNotFoundError:
            return b""


class VersionListing:
    """`numbers` has each model's versions in order, with the deleted ones that have left a file."""

    def __init__(self, keys: Listing) -> None:
        self._keys = keys
        by_folder: dict[str, set[int]] = {}
        for found in filter(None, map(_KEY.fullmatch, keys)):
            by_folder.setdefault(found[1], set()).add(int(found[2]))
        named = {_name_of(folder): numbers for folder, numbers in by_folder.items()}
        self.numbers = {
            name: sorted(named[name]) for name in sorted(named) if re.fullmatch(NAME_PATTERN, name)
        }

    def state(self, name: str, version: int) -> tuple[Stamp, bool]:
        """The manifest's stamp, and whether it has a receipt."""
        stamp = self._keys.get(_key(name, version), Stamp(0, None))
        return stamp, _key(name, version, _RECEIPT) in self._keys

    def is_live(self, name: str, version: int) -> bool:
        return _key(name, version, _RECEIPT) in self._keys or self.state(name, version)[0].size > 0

    def live(self, name: str) -> list[int]:
        return [version for version in self.numbers.get(name, []) if self.is_live(name, version)]


def _folder(name: str) -> str:
    """A capital becomes `!` and its small letter, as some file systems ignore case."""
    return f"{MODELS}/" + re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", name)


def _name_of(folder: str) -> str:
    return re.sub("!(.)", lambda escape: escape[1].upper(), folder)


def _key(name: str, version: int, ending: str = _MANIFEST) -> str:
    return f"{_folder(name)}/{version}.{ending}"
