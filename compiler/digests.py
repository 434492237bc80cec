"""The digests in the ids of kernels and plans, which change with the compiler and its toolchain."""

import functools
import hashlib
from pathlib import Path

from compiler.backends import backend_for


def digest_of(target: str, *texts: str) -> str:
    """A digest of the texts, the compiler's source, and the target with its toolchain."""
    identity = [source_digest(), target, backend_for(target).toolchain, *texts]
    return hashlib.sha256("\0".join(identity).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """A digest of every Python file in the `compiler` package."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
