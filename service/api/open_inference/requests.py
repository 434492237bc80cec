"""The Open Inference Protocol's request bodies, and their translation to those of /v1."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from compiler.dtypes import DTYPES, DType
from compiler.errors import ProgramError, quoted
from service.api.reading.requests import (
    Data,
    ExecuteInput,
    ExecuteRequest,
    JsonBody,
    Seed,
    Sizes,
    Word,
)
from service.models.model import Model
from service.models.signature import MOST_INPUTS

# The protocol has no complex numbers, so COMPLEX64 and COMPLEX128 are this service's own names.
DATATYPES = {
    dtype.name: dtype.name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    for dtype in DTYPES
}
_DTYPES = {DATATYPES[dtype.name]: dtype for dtype in DTYPES}
# These would change an answer's meaning, so they are refused. Other parameters are ignored.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


class _Lenient(JsonBody):
    """Clients add fields of their own, and some send null for each that they leave out."""

    model_config = ConfigDict(extra="ignore")


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    def check(self) -> None:
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise ProgramError(f"the parameter {name} is not supported")


class InferParameters(_Parameters):
    binary_data_output: bool | None = Field(
        default=None, description="Whether outputs follow the JSON as bytes."
    )
    device: Literal["auto", "cpu", "gpu"] | None = None
    seed: Seed = None


class InputParameters(_Parameters):
    binary_data_size: int | None = Field(
        default=None, description="Given if the bytes follow the JSON."
    )


class OutputParameters(_Parameters):
    binary_data: bool | None = None


_NO_INPUT_PARAMETERS = InputParameters()


class InferInput(_Lenient):
    name: Word
    shape: Sizes
    datatype: Word
    parameters: InputParameters | None = None
    data: Data = Field(default_factory=lambda: None)

    @property
    def dtype(self) -> DType:
        if self.datatype not in _DTYPES:
            raise ProgramError(
                f"input {quoted(self.name)} has the datatype {quoted(self.datatype)}; "
                f"the datatypes are {', '.join(_DTYPES)}"
            )
        return _DTYPES[self.datatype]

    def as_execute_input(self, model: Model) -> ExecuteInput:
        parameters, shape = self.parameters or _NO_INPUT_PARAMETERS, self.shape
        parameters.check()
        # MLServer's NumPy codec gives a scalar or a vector one more axis, of size 1.
        if (parameters.model_extra or {}).get("content_type") == "np" and shape[-1:] == [1]:
            ranks = [len(x.shape or ()) for x in model.signature.inputs if x.name == self.name]
            shape = shape[:-1] if ranks == [len(shape) - 1] and len(shape) <= 2 else shape
        translated = ExecuteInput(name=self.name, dtype=self.dtype.name, shape=shape)
        stated = parameters.binary_data_size
        if (stated is None) == (self.data is None):
            raise ProgramError(
                f'input {quoted(self.name)} needs one of "data" and the parameter binary_data_size'
            )
        if stated is None:
            translated.data, self.data = self.data, None
        elif stated != (needed := math.prod(self.shape) * self.dtype.itemsize):
            raise ProgramError(
                f"input {quoted(self.name)} has a binary_data_size of {quoted(stated)}, "
                f"but its shape and datatype take {quoted(needed)} bytes"
            )
        return translated


class RequestedOutput(_Lenient):
    name: Word
    parameters: OutputParameters | None = None


class InferRequest(_Lenient):
    """A model's inputs, and which of its outputs are wanted: by default, all."""

    id: Word | None = None
    parameters: InferParameters | None = None
    inputs: list[InferInput] = Field(max_length=MOST_INPUTS)
    outputs: list[RequestedOutput] | None = Field(default=None, max_length=MOST_INPUTS)

    @property
    def device(self) -> str:
        return (self.parameters and self.parameters.device) or "auto"

    def as_execute_request(self, model: Model) -> ExecuteRequest:
        if self.parameters:
            self.parameters.check()
        # A parameter that a model has no use for is ignored, whatever it holds.
        seed = self.parameters.seed if self.parameters and model.program.takes_seed else None
        return ExecuteRequest(
            inputs=[one.as_execute_input(model) for one in self.inputs], seed=seed
        )

    def wanted_outputs(self, model: Model) -> dict[int, bool]:
        """The positions of the outputs to give, in order, and whether each goes as bytes."""
        names = model.output_names
        positions = {name: at for at, name in enumerate(names)} if self.outputs else {}
        default = bool(self.parameters and self.parameters.binary_data_output)
        wanted = {}
        for output in self.outputs or ():
            if output.parameters:
                output.parameters.check()
            if output.name not in positions:
                raise ProgramError(
                    f"the model has no output {quoted(output.name)}; it has {quoted(names, 200)}"
                )
            is_binary = output.parameters.binary_data if output.parameters else None
            wanted[positions[output.name]] = default if is_binary is None else is_binary
        return wanted or dict.fromkeys(range(len(names)), default)


class IndexRequest(_Lenient):
    ready: bool | None = Field(default=None, description="Whether to list only what is ready.")


class ControlRequest(_Lenient):
    """The body of a load or an unload, which may be left out."""

    parameters: dict[str, Any] | None = None

    def check(self) -> None:
        for name, value in (self.parameters or {}).items():
            if value is not None and (name == "config" or name.startswith("file:")):
                raise ProgramError(
                    "a model is loaded as it is stored, with no config or files: to change it, "
                    "upload a new version"
                )
