"""What an import gave, kept in the kernel cache so that opening a model need not parse it again."""

import functools
import hashlib
import json
from pathlib import Path

from compiler.digests import source_digest
from compiler.request import Limits, Operand, Program
from kernel_cache.cache import KernelCache
from kernel_cache.entry import Entry
from service import models
from service.model_store.importing import Imported, WeightLocation
from service.model_store.manifest import Manifest


def cache_import(
    cache: KernelCache, manifest: Manifest, limits: Limits, imported: Imported
) -> None:
    """Keep the import's result, unless a weight had to be decoded and so is in no blob."""
    if imported.decoded is None:
        weights = [(x.name, x.dtype, x.shape) for x in imported.weights]
        program = imported.program._asdict()
        text = json.dumps([program, weights, imported.locations]).encode()
        entry = Entry(_key(manifest, limits), text, "", {})
        cache.get_or_build(entry.id, lambda: entry)


def cached_import(cache: KernelCache, manifest: Manifest, limits: Limits) -> Imported | None:
    if (entry := cache.get(_key(manifest, limits))) is None:
        return None
    program, weights, locations = json.loads(entry.binary)
    return Imported(
        manifest.sources,
        Program(**program | {"attrs": ()}),
        manifest.signature,
        tuple(Operand(name, dtype, tuple(shape)) for name, dtype, shape in weights),
        tuple(map(WeightLocation._make, locations)),
    )


def _key(manifest: Manifest, limits: Limits) -> str:
    """The key differs between releases, and is shared by versions of the same files."""
    content = manifest.model_dump_json(include={"sources", "inputs", "outputs"})
    identity = f"{source_digest()} {_own_digest()} {limits} {content}"
    return f"model-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


@functools.cache
def _own_digest() -> str:
    """A digest of the service's own code that takes part in an import."""
    folders = Path(__file__).parent, Path(models.__file__).parent
    sources = [path for folder in folders for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
