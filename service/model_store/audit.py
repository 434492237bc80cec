"""Whether a version's blobs are sound, found with as little reading as possible."""

import hashlib
import threading
import weakref
from collections.abc import Iterable

import cachetools

from service.model_store.backend import Backend, Listing, Stamp, blob_key
from service.model_store.blobs import DamagedBlobError
from service.model_store.versions import Record

_REMEMBERED_BLOBS = 2**17


class Audit:
    """Thread-safe. A blob is hashed again only when its stamp changes, or a read of it fails."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._verdicts = cachetools.LRUCache[str, tuple[Stamp, bool]](_REMEMBERED_BLOBS)
        self._suspects: set[str] = set()
        self._lock = threading.Lock()
        self._turns = weakref.WeakValueDictionary[str, threading.Lock]()

    def suspect(self, blobs: Iterable[str]) -> None:
        """Have these blobs hashed whenever they change, whatever their size, until they pass."""
        with self._lock:
            for blob in set(blobs) - self._suspects:
                self._verdicts.pop(blob, None)
                self._suspects.add(blob)

    def reasons(
        self, records: list[Record], stamps: Listing, most_bytes: float
    ) -> list[str | None]:
        """Why each version cannot be run, or None if nothing is found wrong with it.

        Blobs that have no verdict are hashed from the smallest up, to `most_bytes` in all.
        """
        blobs = {blob for record in records for blob in record.blobs}
        found = {blob: stamp for blob in blobs if (stamp := stamps.get(blob_key(blob)))}
        damaged = set()
        for blob, stamp in sorted(found.items(), key=lambda item: item[1].size):
            is_sound = self._verdict(blob, stamp)
            if is_sound is None and (stamp.size <= most_bytes or blob in self._suspects):
                most_bytes -= stamp.size
                is_sound = self._hash(blob, stamp)
            if is_sound is False:
                damaged.add(blob)

        def reason(record: Record) -> str | None:
            for blob, size in zip(record.blobs, record.blob_sizes, strict=True):
                if blob not in found:
                    return missing_blob(record.name, record.version)
                if blob in damaged or size not in (None, found[blob].size):
                    return str(DamagedBlobError(blob))
            return None

        return list(map(reason, records))

    def _verdict(self, blob: str, stamp: Stamp) -> bool | None:
        with self._lock:
            known = self._verdicts.get(blob)
        return known[1] if known and known[0] == stamp else None

    def _hash(self, blob: str, stamp: Stamp) -> bool:
        with self._lock:
            turn = self._turns.setdefault(blob, threading.Lock())
        with turn:
            if (is_sound := self._verdict(blob, stamp)) is not None:
                return is_sound
            digest = hashlib.sha256()
            try:
                for chunk in self._backend.chunks(blob_key(blob)):
                    digest.update(chunk)
            except FileNotFoundError:
                return False
            with self._lock:
                self._verdicts[blob] = stamp, (is_sound := digest.hexdigest() == blob)
                if is_sound:
                    self._suspects.discard(blob)
            return is_sound


def missing_blob(name: str, version: int) -> str:
    return f"a blob of {name}:{version} is missing from the store; upload the model again"
