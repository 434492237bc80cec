"""A caller's arguments as the JSON of a request."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, SupportsIndex

from kernelmill.arrays import Array, Number, as_attribute, as_operand, has_type, holds_numbers
from kernelmill.tensors import Keep, KeptTensor

Json = dict[str, Any]
# In an export, a size that varies is a name.
ShapeLike = SupportsIndex | Iterable[SupportsIndex | str]
# An op's inputs go by position, and an expression's by name.
Inputs = Sequence[object] | Mapping[str, object]
Attrs = Mapping[str, object]

_ONE_WORD = re.compile(r"\s*[A-Za-z_][\w.]*\s*")


class TensorType(NamedTuple):
    """An operand or a result, without its values. In a request, None is the request's default."""

    dtype: Any = None
    shape: tuple[Any, ...] | None = None


class StoredProgram(Protocol):
    @property
    def reference(self) -> str: ...


# A program is given as an op's name, an expression, or a model.
ProgramLike = str | StoredProgram


def is_op(program: str, inputs: Inputs) -> bool:
    """One word is an op's name, unless the inputs go by name."""
    return bool(_ONE_WORD.fullmatch(program)) and not isinstance(inputs, Mapping)


def compile_body(
    program: ProgramLike,
    inputs: Inputs = (),
    *,
    dtype: object = None,
    shape: ShapeLike | None = None,
    attrs: Attrs | None = None,
    target: str | None = None,
    precision: str | None = None,
) -> Json:
    described = [_given(name=name, **_type_of(value)) for name, value in named(inputs)]
    return _given(
        **program_fields(program, inputs, attrs),
        inputs=described,
        dtype=as_attribute(dtype),
        shape=_sizes(shape),
        target=target,
        precision=precision,
    )


def export_body(
    program: ProgramLike,
    inputs: Inputs = (),
    *,
    name: str | None = None,
    targets: str | Sequence[str] | None = None,
    dtype: object = None,
    shape: ShapeLike | None = None,
    attrs: Attrs | None = None,
    precision: str | None = None,
) -> Json:
    if hasattr(program, "standalone"):  # A function under `jit`.
        alone = program.standalone(inputs, dtype, shape)
        program, inputs = alone.text_without_weights(), alone.inputs
        precision = alone.precision if precision is None else precision
    targets = [targets] if isinstance(targets, str) else targets and list(targets)
    body = compile_body(program, inputs, dtype=dtype, shape=shape, attrs=attrs, precision=precision)
    return body | _given(name=name, targets=targets)


def execute_body(
    program: ProgramLike,
    inputs: Inputs,
    *,
    dtype: object = None,
    attrs: Attrs | None = None,
    device: str = "auto",
    keep: Keep = False,
    precision: str | None = None,
) -> tuple[Json, list[Array]]:
    """The JSON, and the arrays whose bytes follow it."""
    described, arrays = [], []
    for name, value in named(inputs):
        if isinstance(value, KeptTensor) and value.id:
            described.append(_given(name=name, tensor=value.id))
            continue
        operand = as_operand(value)
        if isinstance(operand, Number):
            data = repr(operand) if isinstance(operand, complex) else operand
            described.append(_given(name=name, data=data))
        elif not holds_numbers(operand):
            raise TypeError(
                f"input {name or len(described)!r} must be a number or an array of numbers, "
                f"not {type(value).__name__} (as an array, its dtype is {operand.dtype})"
            )
        else:
            described.append(_given(name=name, dtype=operand.dtype.name, shape=operand.shape))
            arrays.append(operand)
    fields = program_fields(program, inputs, attrs)
    fields |= {"device": device, "keep": None if keep is False else as_attribute(keep)}
    return _given(
        **fields, inputs=described, dtype=as_attribute(dtype), precision=precision
    ), arrays


def program_fields(program: ProgramLike, inputs: Inputs, attrs: Attrs | None) -> Json:
    if not isinstance(program, str):
        return {"model": program.reference, "attrs": attrs or None}
    return {
        "op" if is_op(program, inputs) else "expr": program,
        "attrs": {name: as_attribute(value) for name, value in attrs.items()} if attrs else None,
    }


def named(inputs: Inputs) -> Iterable[tuple[str | None, Any]]:
    if isinstance(inputs, Mapping):
        return inputs.items()
    if not isinstance(inputs, list | tuple) or isinstance(inputs, TensorType):
        raise TypeError(
            f"inputs must be a list for an op, or a dict of names for an expression, "
            f"not {type(inputs).__name__}"
        )
    return ((None, value) for value in inputs)


def _type_of(value: Any) -> Json:
    if not has_type(value):
        raise TypeError(
            f"to compile, an input is an array or a TensorType(dtype, shape), not {value!r:.60}; "
            "a scalar is TensorType(shape=())"
        )
    return {"dtype": as_attribute(value.dtype), "shape": _sizes(value.shape)}


def _sizes(shape: ShapeLike | None) -> list[int | str] | None:
    if shape is None:
        return None
    sizes = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    return [size if isinstance(size, str) else operator.index(size) for size in sizes]


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
