"""The inputs that a user declares for a model, as JSON."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Size, TensorSpec
from service.models.signature import MOST_INPUTS, operand_for

_Word = Annotated[str, Field(min_length=1, max_length=256)]


class DeclaredInput(BaseModel):
    """A size is a number; a name, which must agree wherever it occurs; or null or -1 for any."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: _Word
    dtype: _Word
    shape: list[Annotated[int, Field(ge=-1, lt=2**63)] | _Word | None] = Field(max_length=64)
    # A shape that the model is known to take, for the upload's check to try first.
    example: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(default=[], max_length=64)


_DECLARED = TypeAdapter(Annotated[list[DeclaredInput], Field(max_length=MOST_INPUTS)])


def parse_declared(text: str | bytes) -> tuple[TensorSpec, ...]:
    return tuple(map(_spec, _validated(text)))


def example_sizes(text: str | bytes) -> dict[str, int]:
    """The values that the declared inputs' examples give to their named sizes."""
    sizes: dict[str, int] = {}
    for one in _validated(text):
        if one.example and len(one.example) != len(one.shape):
            raise ProgramError(f"the example of input {quoted(one.name)} is not of its rank")
        pairs = zip(operand_for(_spec(one), ()).size_names, one.example, strict=False)
        sizes |= {name: size for name, size in pairs if name}
    return sizes


def _validated(text: str | bytes) -> list[DeclaredInput]:
    try:
        return _DECLARED.validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{quoted(step)}]" for step in first["loc"][:2])
        raise ProgramError(
            f"inputs{place}: {first['msg']}; declare them as in "
            '[{"name": "x", "dtype": "float32", "shape": ["N", 512]}]'
        ) from None


def _spec(declared: DeclaredInput) -> TensorSpec:
    shape = tuple(map(_size, declared.shape))
    return TensorSpec(declared.name, parse_dtype(declared.dtype).name, shape)


def _size(size: Size) -> Size:
    if isinstance(size, str) and size.removeprefix("-").isdecimal():
        raise ProgramError(f"the size {quoted(size)} would be a name: write it with no quotes")
    return None if size == -1 else size
