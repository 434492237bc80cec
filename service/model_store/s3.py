"""The store in an S3 bucket, which several services share.

S3 has no locks, so adding and collecting keep apart as in Dekker's algorithm: each writes a marker
of its own, and only then looks for the other's. An upload's marker lists its blobs, which a
collection spares; an upload waits for the collections that may have missed its marker.
"""

import contextlib
import datetime
import hashlib
import logging
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from kernelmill.wire import CHUNK_BYTES
from service.errors import UnavailableError, UsageError
from service.model_store.backend import BLOBS, ROOT, Listing, Stamp, blob_key
from service.model_store.blobs import DamagedBlobError
from service.model_store.scratch import Scratch

log = logging.getLogger(__name__)

_UPLOADS, _COLLECTIONS = "uploads", "collections"
# A marker that is older than this belongs to a service that died.
_UPLOAD_SECONDS = 24 * 3600
_COLLECTION_SECONDS = 120
# A collection starts no delete after this long, which leaves its last one time to land.
_DELETING_SECONDS = 30
# The transfers at once, the parts at once in each, and a part's size bound an upload's memory.
_TRANSFERS, _PARTS_AT_ONCE, _PART_BYTES = 4, 2, 8 * 2**20
_MOST_PARTS = 10_000


class _Patience(NamedTuple):
    retries: int
    # A request is not sent again once this long has passed since its first sending.
    retry_seconds: float
    # This limits the wait for an answer's start, sending included, and then for each piece.
    silence_seconds: float


_PROBING = _Patience(retries=1, retry_seconds=1, silence_seconds=2)
_ASKING = _Patience(retries=40, retry_seconds=15, silence_seconds=10)
# A retry is not signed again, and a signature lasts five minutes.
_FETCHING = _Patience(retries=20, retry_seconds=280, silence_seconds=30)
_SENDING = _Patience(retries=20, retry_seconds=280, silence_seconds=240)

_EXPLANATIONS = {
    "NoSuchBucket": "its bucket does not exist",
    "AccessDenied": "it lacks a permission that the manual's page on the store lists",
    "SlowDown": "it is asked too often",
}


@contextlib.contextmanager
def _as_unavailable(*, may_be_missing: bool = False) -> Iterator[None]:
    """Turn the library's errors into ours. Its FileNotFoundError may be for the whole bucket."""
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        text = str(error).partition("Debug source:")[0]
        code = found[1] if (found := re.search(r"<Code>(\w{1,64})</Code>", text)) else None
        if may_be_missing and isinstance(error, FileNotFoundError) and code != "NoSuchBucket":
            raise
        # The rest of an error's body may repeat the request's credentials.
        message = found[1] if (found := re.search(r"<Message>([^<]{0,300})", text)) else ""
        request = " ".join(text.partition("<")[0].split())
        log.warning("the model store failed: %s %s %s", request, code or "", message)
        cause = f"refused ({code})" if code else "could not be reached, or refused"
        cause += f": {_EXPLANATIONS[code]}" if code in _EXPLANATIONS else ""
        raise UnavailableError(
            f"the model store {cause}; the service's log has the details"
        ) from None


def _connect(url: str, patience: _Patience) -> S3Store:
    second = datetime.timedelta(seconds=1)
    return S3Store.from_url(
        f"{url.rstrip('/')}/{ROOT}",
        client_options={
            "allow_http": True,  # Only an endpoint that was given as http:// uses it.
            "timeout": "1d",  # It is for a whole request, and a blob may be large.
            "read_timeout": patience.silence_seconds * second,
        },
        retry_config={
            "max_retries": patience.retries,
            "retry_timeout": patience.retry_seconds * second,
            "backoff": {"init_backoff": second / 5, "max_backoff": 2 * second, "base": 3},
        },
    )


class S3Backend:
    """The endpoint, region and credentials come from the usual AWS_ variables."""

    is_local = False

    def __init__(self, url: str, scratch: Path) -> None:
        try:
            self._bucket, self._probing, self._fetching, self._sending = (
                _connect(url, patience) for patience in (_ASKING, _PROBING, _FETCHING, _SENDING)
            )
        except (BaseError, ValueError):
            raise UsageError("write the store's URL as s3://BUCKET or s3://BUCKET/PREFIX") from None
        self.scratch = Scratch(scratch)
        self._fails_fast_until = 0.0

    @_as_unavailable()
    def probe(self) -> None:
        self._probing.list(_COLLECTIONS).collect()

    @_as_unavailable()
    def listing(self, prefix: str, only: Collection[str] | None = None) -> Listing:
        """After one listing has timed out, others fail quickly for a while, so none pile up."""
        started = time.monotonic()
        try:
            bucket = self._probing if started < self._fails_fast_until else self._bucket
            found = bucket.list(prefix).collect()
        except BaseError:
            if time.monotonic() - started > _ASKING.retry_seconds:
                self._fails_fast_until = time.monotonic() + _ASKING.retry_seconds
            raise
        return {
            one["path"]: Stamp(one["size"], (one["e_tag"], one["last_modified"]))
            for one in found
            if only is None or one["path"] in only
        }

    def chunks(self, key: str) -> Iterator[bytes]:
        bucket = self._fetching if key.startswith(BLOBS) else self._bucket
        with _as_unavailable(may_be_missing=True):
            yield from map(bytes, bucket.get(key).stream(CHUNK_BYTES))

    @_as_unavailable()
    def create(self, key: str, content: bytes) -> bool:
        try:
            self._bucket.put(key, content, mode="create", use_multipart=False)
        except BaseError as error:
            # A write may land and yet be answered with an error. Its retry is then refused.
            with contextlib.suppress(FileNotFoundError):
                return b"".join(self.chunks(key)) == content
            if isinstance(error, AlreadyExistsError):  # Another's write is still on its way.
                return False
            raise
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
        while unused := {key.rpartition("/")[2] for key in self.listing(BLOBS)} - in_use():
            stop_at = time.monotonic() + _DELETING_SECONDS
            with self._marker(_COLLECTIONS, "") as now:
                # Markers first: an upload removes its own only after it has written its manifest.
                for key in self._live_markers(_UPLOADS, _UPLOAD_SECONDS, now):
                    with contextlib.suppress(FileNotFoundError):
                        unused -= set(b"".join(self.chunks(key)).decode().split())
                unused -= in_use()
                found = len(unused)
                while unused and time.monotonic() < stop_at:
                    batch = [unused.pop() for _ in range(min(len(unused), 100))]
                    self._bucket.delete(list(map(blob_key, batch)))
            if len(unused) in (0, found):
                return

    @contextlib.contextmanager
    def _marker(self, prefix: str, content: str) -> Iterator[Callable[[], float]]:
        """Keep a marker in the bucket, and give the bucket's clock, which may differ from ours."""
        key = f"{prefix}/{uuid.uuid4().hex}"
        self._bucket.put(key, content.encode(), use_multipart=False)
        try:
            offset = self._bucket.head(key)["last_modified"].timestamp() - time.monotonic()
            yield lambda: time.monotonic() + offset
        finally:
            with contextlib.suppress(BaseError, FileNotFoundError):  # It expires.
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
        """A blob that is there already is written again, since nothing shows that it is sound."""
        part_bytes = max(_PART_BYTES, path.stat().st_size // _MOST_PARTS + 1)

        def put() -> None:
            key = blob_key(path.name)
            self._sending.put(key, path, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

        try:
            put()
        except FileNotFoundError:  # A retry that joins the parts finds none if the first landed.
            put()

    def _download(self, path: Path) -> None:
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for chunk in self.chunks(blob_key(path.name)):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != path.name:
            raise DamagedBlobError(path.name)


def _transfer(move: Callable[[str], None], blobs: Iterable[str]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as threads:
        list(threads.map(move, blobs))
