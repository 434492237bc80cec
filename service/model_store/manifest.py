"""The record of one version, as docs/model-store.md has it. Every later release must read it."""

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from compiler.dtypes import DTYPES
from compiler.errors import ProgramError
from compiler.frontend.model import ModelDefinition, Size, TensorSpec
from compiler.request import Precision
from service.errors import UnavailableError
from service.model_store.blobs import DIGEST_PATTERN
from service.models.signature import Example, Signature

FORMAT = 2

# This is a blob's name, which the check makes safe in a path.
Digest = Annotated[str, Field(pattern=rf"^{DIGEST_PATTERN}$")]

_FORMAT_1_FIELDS = {"format", "sources", "inputs", "outputs"}
_ITEM_BYTES = {dtype.name: dtype.itemsize for dtype in DTYPES}


class ManifestError(UnavailableError):
    """A manifest is damaged, or needs a later release."""

    def __init__(self, name: str, version: int, *, is_later: bool = False) -> None:
        super().__init__(
            f"{name}:{version} was stored by a later release of Kernelmill"
            if is_later
            else f"the store's record of {name}:{version} is damaged; upload the model again"
        )
        self.version = version


class StoredFile(BaseModel):
    name: str
    blob: Digest


class StoredArray(BaseModel):
    name: str
    dtype: str
    shape: tuple[int, ...]
    blob: Digest


class StoredSpec(BaseModel):
    name: str
    dtype: str | None
    shape: tuple[Size, ...] | None


def stored_specs(specs: tuple[TensorSpec, ...]) -> list[StoredSpec]:
    return [StoredSpec(**spec._asdict()) for spec in specs]


def as_specs(specs: list[StoredSpec]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(spec.name, spec.dtype, spec.shape) for spec in specs)


class Sources(BaseModel):
    """What was uploaded. All that an importer makes of it is made anew when it is opened."""

    program: StoredFile
    declared_inputs: list[StoredSpec] | None
    arrays: list[StoredArray]
    files: list[StoredFile]

    @property
    def blobs(self) -> set[str]:
        return {self.program.blob, *(x.blob for x in self.arrays), *(x.blob for x in self.files)}


class Manifest(BaseModel):
    """A field that is added must have a default. Readers pass over the fields they do not know."""

    format: Literal[1, 2] = 2
    name: str = ""
    version: int = 0
    # This is random, so that an upload can tell its own manifest from another of the same files.
    upload: str = ""
    sources: Sources
    # The sizes of the blobs that are not arrays.
    file_bytes: dict[Digest, int] = {}
    inputs: list[StoredSpec]
    outputs: list[StoredSpec]
    precision: Precision = "highest"
    warm: tuple[Example, ...] = ()
    batching: bool | None = None
    # It is only ever shown. A service proves for itself that a batch may run.
    batch_obstacle: str | None = None
    # A reader may not pass over the fields named here, as they change answers or name blobs.
    requires: list[str] = []
    checksum: str = ""

    @classmethod
    def parse(cls, text: bytes, name: str, version: int) -> "Manifest":
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT:
                raise ManifestError(name, version, is_later=True)
            checksum = _checksum(fields)
            manifest = cls.model_validate(fields)
            if manifest.format == 1:
                is_sound = set(fields) == _FORMAT_1_FIELDS and manifest._agrees_with_itself()
            else:
                stated = manifest.name, manifest.version, manifest.checksum
                is_sound = stated == (name, version, checksum)
        except (ValueError, LookupError, TypeError, RecursionError):
            is_sound = False
        if not is_sound:
            raise ManifestError(name, version)
        if not set(manifest.requires) <= set(cls.model_fields):
            raise ManifestError(name, version, is_later=True)
        manifest.checksum = checksum
        return manifest

    def sealed(self, name: str, version: int) -> "Manifest":
        """The manifest as that version's, with its checksum."""
        requires = [] if self.precision == "highest" else ["precision"]
        placed = self.model_copy(update={"name": name, "version": version, "requires": requires})
        return placed.model_copy(update={"checksum": _checksum(placed.model_dump(mode="json"))})

    def text(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=1).encode()

    @property
    def signature(self) -> Signature:
        options = self.precision, self.warm, self.batching, self.batch_obstacle
        return Signature(as_specs(self.inputs), as_specs(self.outputs), *options)

    @property
    def blob_sizes(self) -> dict[str, int | None]:
        """Every blob, with its size where the manifest gives that."""
        files = (self.sources.program, *self.sources.files)
        sizes = {x.blob: self.file_bytes.get(x.blob) for x in files}
        return sizes | {x.blob: _nbytes(x) for x in self.sources.arrays}

    def check_describes(self, definition: ModelDefinition) -> None:
        """Raise if a manifest that has no checksum differs from the program that it names."""

        def outline(inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> object:
            return [_without_size_names(x) for x in inputs], [x.name for x in outputs]

        found = outline(definition.inputs, definition.outputs)
        if self.format == 1 and found != outline(self.signature.inputs, self.signature.outputs):
            raise ProgramError("the store's record of it is damaged; upload the model again")

    def _agrees_with_itself(self) -> bool:
        """Whether the things that format 1 says twice agree, as that format has no checksum."""
        sources, sizes = self.sources, self.blob_sizes
        is_expression = PurePath(sources.program.name).suffix.lower() == ".py"
        return (
            all(x.dtype in (None, *_ITEM_BYTES) for x in (*self.inputs, *self.outputs))
            and all(min(x.shape, default=0) >= 0 for x in sources.arrays)
            and all(sizes[x.blob] == _nbytes(x) for x in sources.arrays)
            and (not is_expression or self.inputs == (sources.declared_inputs or []))
        )


def _without_size_names(spec: TensorSpec) -> TensorSpec:
    return spec._replace(shape=tuple(x if isinstance(x, int) else None for x in spec.shape or ()))


def _nbytes(array: StoredArray) -> int:
    return math.prod(array.shape) * _ITEM_BYTES[array.dtype]


def _checksum(fields: dict[str, Any]) -> str:
    others = {key: value for key, value in fields.items() if key != "checksum"}
    text = json.dumps(others, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
