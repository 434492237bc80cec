"""The store in an S3 bucket, which several services share.

S3 has no locks, so adding and collecting keep apart as in Dekker's algorithm: each writes a marker
of its own, and only then looks for the other's. An upload's marker lists its blobs, which a
collection spares; an upload waits for the collections that may have missed its marker.
"""

import contextlib
import datetime
import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from service.errors import UnavailableError, UsageError
from service.models.backend import BLOBS, ROOT
from service.models.scratch import Scratch

log = logging.getLogger(__name__)

_UPLOADS, _COLLECTIONS = "uploads", "collections"
# A marker that is older than this belongs to a service that died.
_UPLOAD_SECONDS = 24 * 3600
_COLLECTION_SECONDS = 120
# A collection starts no delete after this long, which leaves its last one time to land.
_DELETING_SECONDS = 30
_RETRY_SECONDS = datetime.timedelta(seconds=5)
# Transfers at once, and parts at once in each: together they bound an upload's memory.
_TRANSFERS, _PARTS_AT_ONCE, _PART_BYTES = 4, 2, 8 * 2**20
_MOST_PARTS = 10_000


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        log.warning("the model store failed: %s", str(error).partition("\n")[0])
        raise UnavailableError(
            "the model store could not be reached, or refused; the service's log has the details"
        ) from None


class S3Backend:
    """The endpoint, region and credentials come from the usual AWS_ variables."""

    def __init__(self, url: str, scratch: Path) -> None:
        try:
            self._bucket = S3Store.from_url(
                f"{url.rstrip('/')}/{ROOT}",
                client_options={
                    "allow_http": True,  # Only an endpoint that was given as http:// uses it.
                    "timeout": "1d",  # It is for a whole request, and a blob may be large.
                    "read_timeout": "30s",
                },
                retry_config={"max_retries": 3, "retry_timeout": _RETRY_SECONDS},
            )
        except (BaseError, ValueError):
            raise UsageError("write the store's URL as s3://BUCKET or s3://BUCKET/PREFIX") from None
        self.scratch = Scratch(scratch)

    @_as_unavailable()
    def sizes(self, prefix: str) -> dict[str, int]:
        return {one["path"]: one["size"] for one in self._bucket.list(prefix).collect()}

    @_as_unavailable()
    def read(self, key: str) -> bytes:
        return bytes(self._bucket.get(key).bytes())

    @_as_unavailable()
    def create(self, key: str, content: bytes) -> bool:
        try:
            self._bucket.put(key, content, mode="create")
        except AlreadyExistsError:
            return False
        return True

    @_as_unavailable()
    def empty(self, key: str) -> None:
        self._bucket.put(key, b"")

    @_as_unavailable()
    def delete(self, key: str) -> None:
        self._bucket.delete(key)

    @contextlib.contextmanager
    def fetching(self, blobs: Collection[str]) -> Iterator[Path]:
        with self.scratch.folder() as folder:
            _transfer(lambda blob: self._download(folder / blob), blobs)
            yield folder

    @contextlib.contextmanager
    def adding(self, folder: Path, blobs: Collection[str]) -> Iterator[Path]:
        with _as_unavailable(), self._marker(_UPLOADS, "\n".join(blobs)) as now:
            running = self._live_markers(_COLLECTIONS, _COLLECTION_SECONDS, now)
            while running:
                time.sleep(0.1)
                running &= self._live_markers(_COLLECTIONS, _COLLECTION_SECONDS, now)
            _transfer(lambda blob: self._upload(folder / blob), blobs)
            yield folder

    @_as_unavailable()
    def collect(self, in_use: Callable[[], set[str]]) -> None:
        # Most often there is nothing to delete, and then no marker need hold up an upload.
        while unused := {key.rpartition("/")[2] for key in self.sizes(BLOBS)} - in_use():
            stop_at = time.monotonic() + _DELETING_SECONDS
            with self._marker(_COLLECTIONS, "") as now:
                # Markers first: an upload removes its own only after it has written its manifest.
                for key in self._live_markers(_UPLOADS, _UPLOAD_SECONDS, now):
                    with contextlib.suppress(FileNotFoundError):
                        unused -= set(self.read(key).decode().split())
                unused -= in_use()
                found = len(unused)
                while unused and time.monotonic() < stop_at:
                    batch = [unused.pop() for _ in range(min(len(unused), 100))]
                    self._bucket.delete([f"{BLOBS}/{blob}" for blob in batch])
            if len(unused) in (0, found):
                return

    @contextlib.contextmanager
    def _marker(self, prefix: str, content: str) -> Iterator[Callable[[], float]]:
        """Gives the time by the bucket's clock, which ours need not agree with."""
        key = f"{prefix}/{uuid.uuid4().hex}"
        self._bucket.put(key, content.encode(), use_multipart=False)
        try:
            offset = self._bucket.head(key)["last_modified"].timestamp() - time.monotonic()
            yield lambda: time.monotonic() + offset
        finally:
            with contextlib.suppress(BaseError):  # It expires.
                self._bucket.delete(key)

    def _live_markers(self, prefix: str, seconds: float, now: Callable[[], float]) -> set[str]:
        live = set()
        for marker in self._bucket.list(prefix).collect():
            if now() - marker["last_modified"].timestamp() < seconds:
                live.add(marker["path"])
            else:
                self._bucket.delete(marker["path"])
        return live

    def _upload(self, path: Path) -> None:
        key, size = f"{BLOBS}/{path.name}", path.stat().st_size
        with contextlib.suppress(FileNotFoundError):
            if self._bucket.head(key)["size"] == size:
                return
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS + 1)
        self._bucket.put(key, path, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    @_as_unavailable()
    def _download(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._bucket.get(f"{BLOBS}/{path.name}").stream(_PART_BYTES))


def _transfer(move: Callable[[str], None], blobs: Iterable[str]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as threads:
        list(threads.map(move, blobs))
