"""The bodies that the API accepts, and their meaning to the compiler."""

import difflib
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.request import Limits, Operand, Precision, Program, Request, as_shape
from service.api.reading.json_input import read_array
from service.api.reading.json_text import parse_json
from service.models.exporting import DEFAULT_NAME
from service.models.model import Model
from service.models.names import Reference
from service.models.signature import MOST_INPUTS
from service.scheduling.references import TensorRef
from service.system.deadline import Deadline


def _whole(size: object) -> object:
    """Take 2.0 for the integer 2, as JSON does."""
    return int(size) if isinstance(size, float) and size.is_integer() else size


# These caps only keep absurd requests from costing time. The limits proper are the compiler's.
Word = Annotated[str, Field(max_length=256)]
Size = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Sizes = Annotated[list[Size], Field(max_length=64)]
NamedSizes = Annotated[list[Size | Word], Field(max_length=64)]
_UNION_MEMBER = re.compile(r"function-before\[_whole\(|constrained-str$")
_MOST_DECIDING_VALUES = 256
_MOST_ATTRIBUTE_CHARACTERS = 4096
_MOST_OTHER_CHARACTERS = 2**20

_JSON_NUMBER = {"type": ["number", "boolean", "string"]}

# The executor checks this field, with one message where a union would give one for each type.
Keep = Annotated[
    Any, WithJsonSchema({"type": ["boolean", "array"], "items": {"type": "integer", "minimum": 0}})
]
# The model checks this field, so that every interface gives the same message.
Seed = Annotated[
    Any,
    WithJsonSchema({"type": ["integer", "null"]}),
    Field(description="For a model's random ops, in 64 bits. Left out, each request has its own."),
]
Data = Annotated[
    Any,
    WithJsonSchema({"type": ["array", "number", "boolean", "string"], "items": {}}),
    Field(
        description="A number, nested lists, or a flat list beside `shape`. Non-finite floats are "
        '"nan", "inf" and "-inf", and a complex number is [re, im]. Left out, the bytes follow '
        "the JSON in a binary body."
    ),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Input(_Strict):
    """An operand: by position for an op, by name for an expression."""

    name: Word | None = None
    dtype: Word | None = None
    shape: Sizes | None = None

    def operand(self) -> Operand:
        return Operand(self.name, self.dtype, as_shape(self.shape))


class CompileInput(Input):
    """An operand, with its values if the plan depends on them."""

    values: list[Annotated[Any, WithJsonSchema(_JSON_NUMBER)]] | None = Field(
        default=None,
        max_length=_MOST_DECIDING_VALUES,
        description="A flat list, for an input that decides a shape, a count or a branch. It needs "
        "the input's own `dtype` and `shape`, and the plan holds for these values only.",
    )

    def operand_at(self, position: int) -> Operand:
        operand, place = self.operand(), f"inputs[{position}].values"
        if self.values is None:
            return operand
        if operand.dtype is None or operand.shape is None:
            raise ProgramError(f'{place} needs a "dtype" and a "shape" beside it')
        array = read_array(self.values, parse_dtype(operand.dtype), operand.shape, place, 1)
        return operand._replace(values=tuple(array.ravel().tolist()))


class InputWithData(Input):
    """An operand and its values."""

    data: Data = Field(default_factory=lambda: None)

    @property
    def has_data(self) -> bool:
        return "data" in self.model_fields_set


class ExecuteInput(InputWithData):
    """An operand and its values, or a kept tensor."""

    tensor: Annotated[str, Field(max_length=1024)] | None = Field(
        default=None, description="A kept tensor's id, in place of `data`."
    )


class JsonBody(_Strict):
    @classmethod
    def parse(cls, text: bytearray, limits: Limits, deadline: Deadline) -> Self:
        # An escape such as \u000a takes six characters for one byte of an expression.
        most_besides_data = _MOST_OTHER_CHARACTERS + 6 * limits.expression_bytes
        try:
            return cls.model_validate(parse_json(text, most_besides_data, deadline))
        except ValidationError as error:
            raise ProgramError("; ".join(map(cls._explain, error.errors()[:3]))) from None

    @classmethod
    def _explain(cls, error: ErrorDetails) -> str:
        # Pydantic names the member of a union that it tried, which is no place in the request.
        steps = tuple(x for x in error["loc"] if not _UNION_MEMBER.match(str(x)))
        if error["type"] == "extra_forbidden":
            fields = cls._fields_at(steps[:-1])
            near = difflib.get_close_matches(str(steps[-1])[:60].lower(), fields, n=1)
            fix = f"did you mean {near[0]!r}?" if near else f"the fields are {', '.join(fields)}"
            return f"{_place(steps[:-1])} has an unknown field {quoted(steps[-1])}: {fix}"
        if error["type"] == "missing":
            return f"{_place(steps)} is missing"
        if error["type"] == "model_type":
            return f"{_place(steps)} must be a JSON object, not {quoted(error['input'])}"
        if error["type"] == "too_long":
            return f"{_place(steps)} has {len(error['input']):,} items, far over the limit"
        reason = error["msg"].replace("Input should", "it should")
        return f"{_place(steps)} is {quoted(error['input'])}, but {reason[0].lower()}{reason[1:]}"

    @classmethod
    def _fields_at(cls, steps: tuple[int | str, ...]) -> list[str]:
        """The fields of the body itself or, at any deeper place, of one of its inputs."""
        schema = get_args(cls.model_fields["inputs"].annotation)[0] if steps else cls
        return list(schema.model_fields)


class _ProgramBody(JsonBody):
    op: Word | None = Field(default=None, description="An op's name. Give this, `expr` or `model`.")
    attrs: dict[Word, Any] | None = Field(default=None, description="The op's attributes.")
    expr: str | None = Field(default=None, description="An expression in Python's syntax.")
    model: Word | None = Field(
        default=None, description="A stored model: `NAME` or `NAME:VERSION`."
    )
    dtype: Word | None = Field(default=None, description="The dtype of each input that gives none.")
    shape: Sizes | None = Field(
        default=None, description="The shape of each input that gives none."
    )
    precision: Precision | None = Field(
        default=None,
        description="How exact products of float32 must be. By default it is a model's own, or "
        "else `highest`. `high` allows TF32 and Winograd's method, and `medium` bfloat16.",
    )

    @property
    def program(self) -> Program:
        if self.attrs and len(repr(self.attrs)) > _MOST_ATTRIBUTE_CHARACTERS:
            raise ProgramError(f"attrs is longer than {_MOST_ATTRIBUTE_CHARACTERS} characters")
        return Program.of(self.op, self.expr, self.attrs)

    @property
    def reference(self) -> Reference | None:
        if self.model is None:
            return None
        if (self.op, self.expr, self.attrs or None) != (None, None, None):
            raise ProgramError('"model" takes the place of "op", "attrs" and "expr": give it alone')
        return Reference.parse(self.model)

    def request_for(self, operands: Sequence[Operand], model: Model | None) -> Request:
        if model:
            return model.request(operands, as_shape(self.shape), self.precision)
        shape, precision = as_shape(self.shape), self.precision or "highest"
        return Request(self.program, tuple(operands), self.dtype, shape, precision=precision)


class CompileRequest(_ProgramBody):
    """A program and its operands' types. With no shapes, it asks for the unranked kernel."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"op": "Maximum", "dtype": "uint32", "shape": [1024, 512], "target": "sm_90"},
                {"expr": "tanh(x * w + b)", "dtype": "float16"},
            ]
        }
    )

    inputs: list[CompileInput] = Field(default_factory=list, max_length=MOST_INPUTS)
    target: Word | None = Field(default=None, description="A GPU architecture, such as `sm_90`.")

    def request(self, model: Model | None) -> Request:
        return self.request_for([x.operand_at(at) for at, x in enumerate(self.inputs)], model)


class ExportInput(_Strict):
    """An operand, in whose shape a size that varies is a name."""

    name: Word | None = None
    dtype: Word | None = None
    shape: NamedSizes | None = None


class ExportRequest(_ProgramBody):
    """A program and its operands' types. A model's inputs default to its own."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"op": "Softmax", "dtype": "float32", "shape": ["N", 512], "name": "rows"}]
        }
    )

    inputs: list[ExportInput] = Field(default_factory=list, max_length=MOST_INPUTS)
    shape: NamedSizes | None = Field(  # type: ignore[assignment]
        default=None, description="The shape of each input that gives none."
    )
    name: Word = Field(default=DEFAULT_NAME, description="The start of the library's C names.")
    targets: list[Word] = Field(
        default=["cpu"], max_length=32, description="`cpu`, or GPU architectures such as `sm_90`."
    )


class _DeviceBody(JsonBody):
    device: Literal["auto", "cpu", "gpu"] = Field(
        default="auto", description="`gpu` never falls back."
    )
    free: list[Annotated[str, Field(max_length=1024)]] = Field(
        default_factory=list,
        max_length=MOST_INPUTS,
        description="Kept tensors to delete on the way. Any that are gone already are passed over.",
    )

    def ids_to_free(self) -> list[str]:
        return [TensorRef.parse(text).id for text in self.free]


class TensorsRequest(_DeviceBody):
    """Tensors to keep on a device."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"inputs": [{"dtype": "float32", "data": [1, 2.5]}]}]}
    )

    inputs: list[InputWithData] = Field(min_length=1, max_length=MOST_INPUTS)
    dtype: Word | None = Field(default=None, description="The dtype of each input that gives none.")
    shape: Sizes | None = Field(
        default=None, description="The shape of each input that gives none."
    )
    beside: str | None = Field(
        default=None, description="A kept tensor's id. Its worker keeps these too, if it can."
    )


class ExecuteRequest(_DeviceBody, _ProgramBody):
    """A program and its operands' values."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"op": "Maximum", "dtype": "uint32", "inputs": [{"data": [1, 7]}, {"data": 5}]},
                {"expr": "exp(x)", "dtype": "float32", "inputs": [{"name": "x", "data": [0, 1]}]},
            ]
        }
    )

    inputs: list[ExecuteInput] = Field(default_factory=list, max_length=MOST_INPUTS)
    keep: Keep = Field(
        default=False, description="The outputs that stay on the device: all, or by position."
    )
    seed: Seed = None
    profile: bool = Field(
        default=False, description="Whether the answer has each kernel's time and sources."
    )


def _place(steps: tuple[int | str, ...]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in steps)
    return path.removeprefix(".") or "the request"
