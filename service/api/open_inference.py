"""The Open Inference Protocol's bodies, and their meaning in our own terms."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from compiler.dtypes import DTYPES, DType
from compiler.errors import ProgramError, quoted
from service.api.requests import Data, ExecuteInput, ExecuteRequest, JsonBody, Sizes, Word
from service.engine.answers import Json
from service.models.model import Model
from service.models.signature import MOST_INPUTS

# The protocol has no complex numbers, so theirs are our own names.
DATATYPES = {
    dtype.name: dtype.name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    for dtype in DTYPES
}
_DTYPES = {DATATYPES[dtype.name]: dtype for dtype in DTYPES}
# These would change an answer's meaning, so they are refused. Other parameters are ignored.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    def check(self) -> None:
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise ProgramError(f"the parameter {name} is not supported")


class InferParameters(_Parameters):
    binary_data_output: bool = Field(
        default=False, description="Whether outputs follow the JSON as bytes."
    )
    device: Literal["auto", "cpu", "gpu"] = "auto"


class InputParameters(_Parameters):
    binary_data_size: int | None = Field(
        default=None, description="Given if the bytes follow the JSON."
    )


class OutputParameters(_Parameters):
    binary_data: bool | None = None


class InferInput(JsonBody):
    name: Word
    shape: Sizes
    datatype: Word
    parameters: InputParameters = Field(default_factory=InputParameters)
    data: Data = Field(default_factory=lambda: None)

    @property
    def dtype(self) -> DType:
        if self.datatype not in _DTYPES:
            raise ProgramError(
                f"input {quoted(self.name)} has the datatype {quoted(self.datatype)}; "
                f"the datatypes are {', '.join(_DTYPES)}"
            )
        return _DTYPES[self.datatype]

    def as_ours(self) -> ExecuteInput:
        self.parameters.check()
        ours = ExecuteInput(name=self.name, dtype=self.dtype.name, shape=self.shape)
        stated = self.parameters.binary_data_size
        if (stated is None) == (self.data is None):
            raise ProgramError(
                f'input {quoted(self.name)} needs one of "data" and the parameter binary_data_size'
            )
        if stated is None:
            ours.data, self.data = self.data, None
        elif stated != (needed := math.prod(self.shape) * self.dtype.itemsize):
            raise ProgramError(
                f"input {quoted(self.name)} has a binary_data_size of {quoted(stated)}, "
                f"but its shape and datatype take {quoted(needed)} bytes"
            )
        return ours


class RequestedOutput(JsonBody):
    name: Word
    parameters: OutputParameters = Field(default_factory=OutputParameters)


class InferRequest(JsonBody):
    """A model's inputs, and which of its outputs are wanted: by default, all."""

    id: Word | None = None
    parameters: InferParameters = Field(default_factory=InferParameters)
    inputs: list[InferInput] = Field(max_length=MOST_INPUTS)
    outputs: list[RequestedOutput] = Field(default_factory=list, max_length=MOST_INPUTS)

    def as_ours(self) -> ExecuteRequest:
        self.parameters.check()
        return ExecuteRequest(inputs=[one.as_ours() for one in self.inputs])

    def wanted(self, model: Model) -> dict[int, bool]:
        """The positions of the outputs to give, in order, and whether each goes as bytes."""
        names = model.output_names
        default = self.parameters.binary_data_output
        wanted = {}
        for output in self.outputs:
            output.parameters.check()
            if output.name not in names:
                raise ProgramError(
                    f"the model has no output {quoted(output.name)}; it has {quoted(names, 200)}"
                )
            is_binary = output.parameters.binary_data
            wanted[names.index(output.name)] = default if is_binary is None else is_binary
        return wanted or dict.fromkeys(range(len(names)), default)

    @classmethod
    def fields_at(cls, steps: tuple[int | str, ...]) -> list[str]:
        kinds: dict[int | str, type[BaseModel]] = {"inputs": InferInput, "outputs": RequestedOutput}
        return list((kinds[steps[0]] if steps else cls).model_fields)


def tensor_metadata(spec: Json) -> Json:
    shape = [size if isinstance(size, int) else -1 for size in spec["shape"]]
    return {"name": spec["name"], "datatype": DATATYPES[spec["dtype"]], "shape": shape}


def tensor_config(spec: Json) -> Json:
    name, datatype, shape = tensor_metadata(spec).values()
    return {"name": name, "data_type": f"TYPE_{datatype}", "dims": shape}


class InferenceError(BaseModel):
    error: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: Literal[0]
    input: list[TensorConfig]
    output: list[TensorConfig]


class InferOutput(TensorMetadata):
    parameters: InputParameters | None = None
    data: list[Any] | None = Field(
        default=None, description="Flat, unless the bytes follow the JSON."
    )


class InferAnswer(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferOutput]


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str
