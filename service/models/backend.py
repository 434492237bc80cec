"""What the store asks of the place that holds it: a folder or an S3 bucket."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from service.models.scratch import Scratch

# Everything is under this name, so that nothing else in a folder or bucket is ever touched.
ROOT = "model-store"
BLOBS = "blobs"


class Backend(Protocol):
    """A key is a path with slashes. A change is atomic, and durable once its call returns."""

    scratch: Scratch

    def sizes(self, prefix: str) -> dict[str, int]:
        """Every key under a folder, with its size."""

    def read(self, key: str) -> bytes:
        """Raises FileNotFoundError."""

    def create(self, key: str, content: bytes) -> bool:
        """False, with nothing changed, if the key exists."""

    def empty(self, key: str) -> None:
        """Leave the key with no content. This works on a full disk."""

    def delete(self, key: str) -> None: ...

    def fetching(self, blobs: Collection[str]) -> AbstractContextManager[Path]:
        """A local folder with these blobs. Raises FileNotFoundError if it finds one missing."""

    def adding(self, folder: Path, blobs: Collection[str]) -> AbstractContextManager[Path]:
        """Store these blobs from a scratch folder, and give a local folder that has them.

        No process collects them before the block ends, by when a manifest must name them.
        """

    def collect(self, in_use: Callable[[], set[str]]) -> None:
        """Delete the blobs that are neither in use nor being added."""
