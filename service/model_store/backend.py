"""What the store asks of the place that holds it: a folder or an S3 bucket."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from service.model_store.scratch import Scratch

# Everything is under this name, so that nothing else in a folder or bucket is ever touched.
ROOT = "model-store"
BLOBS = "blobs"


class Stamp(NamedTuple):
    """While a key's stamp stays equal, nothing has been written to it."""

    size: int
    change: object


Listing = Mapping[str, Stamp]


def blob_key(blob: str) -> str:
    return f"{BLOBS}/{blob}"


class Backend(Protocol):
    """A key is a path with slashes. A change is atomic, and durable once its call returns."""

    scratch: Scratch
    # Whether open models use the store's own files, and reading those costs no money.
    is_local: bool

    def probe(self) -> None:
        """Raise, within a few seconds, unless the store can be listed."""

    def listing(self, prefix: str, only: Collection[str] | None = None) -> Listing:
        """The keys under a folder, or those of them that are in `only`."""

    def chunks(self, key: str) -> Iterator[bytes]:
        """The key's content. Raises FileNotFoundError."""

    def create(self, key: str, content: bytes) -> bool:
        """Write a new key. If the key exists, change nothing and give False."""

    def empty(self, key: str) -> None:
        """Leave the key with no content. This works on a full disk."""

    def delete(self, key: str) -> None: ...

    def fetching(self, blobs: Collection[str]) -> AbstractContextManager[Path]:
        """A local folder with these blobs. It may raise FileNotFoundError or DamagedBlobError."""

    def adding(self, folder: Path, blobs: Collection[str]) -> AbstractContextManager[Path]:
        """Store these blobs from a scratch folder, and give a local folder that has them.

        No process collects them before the block ends, by when a manifest must name them.
        """

    def collect(self, in_use: Callable[[], set[str]]) -> None:
        """Delete the blobs that are neither in use nor being added."""
