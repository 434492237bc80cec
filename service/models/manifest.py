"""The record of one version, as docs/model-store.md has it. Every later release must read it."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from compiler.frontend.model import Size, TensorSpec
from service.errors import UnavailableError
from service.models.model import Signature

FORMAT = 1

# A blob's name. Being checked, it is safe in a path.
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class ManifestError(UnavailableError):
    """A manifest is damaged, or has a later format."""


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


def stored(specs: tuple[TensorSpec, ...]) -> list[StoredSpec]:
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
    format: Literal[1]
    sources: Sources
    inputs: list[StoredSpec]
    outputs: list[StoredSpec]

    @classmethod
    def of(cls, sources: Sources, signature: Signature) -> "Manifest":
        inputs, outputs = map(stored, signature)
        return cls(format=1, sources=sources, inputs=inputs, outputs=outputs)

    @classmethod
    def parse(cls, text: bytes, label: str) -> "Manifest":
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT:
                raise ManifestError(f"{label} was stored by a later release of Kernelmill")
            return cls.model_validate(fields)
        except (ValueError, LookupError, TypeError):
            raise ManifestError(f"the store's record of {label} is damaged") from None

    @property
    def signature(self) -> Signature:
        return Signature(as_specs(self.inputs), as_specs(self.outputs))
