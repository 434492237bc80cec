"""A model's inputs and outputs: as a user declares them, and as planning finds them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from compiler import pipeline
from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, SizesRefused, ValuesNeeded, quoted
from compiler.frontend.model import ModelDefinition, Size, TensorSpec
from compiler.plan import Plan, Tensor
from compiler.request import HOST, Limits, Operand, Request, Shape
from kernelmill.wire import numpy_dtype
from service.engine.deciding import Undecided, decided

_Word = Annotated[str, Field(min_length=1, max_length=256)]
_Sizes = Mapping[object, int]

# Sizes to try for those that vary, as the first and the step to each next one. Together they suit
# programs that need two sizes to be equal, small, large or a multiple of something.
_TRIALS = ((2, 1), (48, 48), (1, 0), (64, 0), (224, 32), (1024, 0))
_ENOUGH_TRIALS = 2


class DeclaredInput(BaseModel):
    """A size is a number; a name, which must agree wherever it occurs; or null or -1 for any."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: _Word
    dtype: _Word
    shape: list[Annotated[int, Field(ge=-1, lt=2**63)] | _Word | None] = Field(max_length=64)


_DECLARED = TypeAdapter(Annotated[list[DeclaredInput], Field(max_length=256)])


def parse_declared(text: str | bytes) -> tuple[TensorSpec, ...]:
    try:
        declared = _DECLARED.validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{quoted(step)}]" for step in first["loc"][:2])
        raise ProgramError(
            f"inputs{place}: {first['msg']}; declare them as in "
            '[{"name": "x", "dtype": "float32", "shape": ["N", 512]}]'
        ) from None
    return tuple(
        TensorSpec(one.name, parse_dtype(one.dtype).name, tuple(map(_size, one.shape)))
        for one in declared
    )


def _size(size: Size) -> Size:
    if isinstance(size, str) and size.removeprefix("-").isdecimal():
        raise ProgramError(f"the size {quoted(size)} would be a name: write it with no quotes")
    return None if size == -1 else size


def operand_for(spec: TensorSpec, shape: Shape) -> Operand:
    """A declared input at one of its shapes."""
    names = tuple(
        None if isinstance(size, int) else size or f"{spec.name}[{axis}]"
        for axis, size in enumerate(spec.shape or ())
    )
    return Operand(spec.name, spec.dtype, shape, size_names=names if any(names) else ())


def checked_outputs(
    definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
) -> tuple[TensorSpec, ...]:
    """Plan the model, which refuses what cannot be compiled, and give its outputs with types."""
    names = [*(spec.name for spec in definition.inputs), *definition.weights]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ProgramError(f"{quoted(twice)} names two inputs, or both an input and a weight")
    planned: list[tuple[_Sizes, tuple[Tensor, ...]]] = []
    failures, has_guessed = [], False
    for sizes in _trials(definition.inputs):
        inputs = [operand_for(spec, _shape(spec, sizes)) for spec in definition.inputs]
        guessed: list[int] = []
        try:
            plan = _plan(definition, (*inputs, *weights), limits, len(planned) + 1, guessed)
        except ProgramError as error:
            failures.append(error)
            has_guessed |= bool(guessed)
            continue
        planned.append((sizes, plan.outputs))
        if len(planned) == _ENOUGH_TRIALS or not (sizes or guessed):
            break
    outputs = definition.outputs
    if not planned:
        # The failure may lie in a guessed value alone, such as the shape for a reshape.
        # Or the program takes only sizes that we did not try.
        is_unlucky = has_guessed or all(isinstance(error, SizesRefused) for error in failures)
        is_unlucky |= len(set(map(str, failures))) > 1  # Each error is about the sizes tried.
        if is_unlucky and all(spec.dtype and spec.shape is not None for spec in outputs):
            return outputs
        raise min(failures, key=lambda error: isinstance(error, SizesRefused))
    if len(outputs) != (count := len(planned[0][1])):  # One name or call stood for a tuple.
        outputs = tuple(TensorSpec(f"output{position}") for position in range(count))
    return tuple(_inferred(spec, at, planned) for at, spec in enumerate(outputs))


def _plan(
    definition: ModelDefinition,
    operands: tuple[Operand, ...],
    limits: Limits,
    guess: int,
    guessed: list[int],
) -> Plan:
    """An input whose values decide the plan is filled with `guess`, and noted in `guessed`."""
    request = Request(definition.program, operands)
    while True:
        try:
            return pipeline.plan(request, HOST, limits)
        except ValuesNeeded as needed:
            name, dtype, shape, *_ = operands[needed.position]
            if needed.position < len(definition.inputs):
                guessed.append(needed.position)
                value = np.full(shape or (), guess, numpy_dtype(dtype or ""))
            else:
                value = np.asarray(definition.weights[name or ""])
            request = decided(Undecided.of(request, needed), {needed.position: value})


def _variables(spec: TensorSpec) -> list[object]:
    """For each axis its fixed size, or a key for the size that varies."""
    return [(spec.name, at) if size is None else size for at, size in enumerate(spec.shape or ())]


def _trials(inputs: Sequence[TensorSpec]) -> Iterator[_Sizes]:
    keys = dict.fromkeys(x for spec in inputs for x in _variables(spec) if not isinstance(x, int))
    for first, step in _TRIALS if keys else _TRIALS[:_ENOUGH_TRIALS]:
        yield dict(zip(keys, itertools.count(first, step), strict=False))


def _shape(spec: TensorSpec, sizes: _Sizes) -> Shape:
    return tuple(key if isinstance(key, int) else sizes[key] for key in _variables(spec))


def _inferred(
    spec: TensorSpec, position: int, planned: list[tuple[_Sizes, tuple[Tensor, ...]]]
) -> TensorSpec:
    """An axis has a name if it follows that size in every trial, and a number if it never moves."""
    dtype = planned[0][1][position].dtype.name
    if spec.shape is not None:
        return spec._replace(dtype=dtype)
    tried = [sizes for sizes, _ in planned]
    names = {tuple(one[key] for one in tried): key for key in tried[0] if isinstance(key, str)}
    shapes = [outputs[position].shape or () for _, outputs in planned]
    shape = [
        found[0] if len(set(found)) == 1 else names.get(found)
        for found in zip(*shapes, strict=False)
    ]
    return TensorSpec(spec.name, dtype, tuple(shape))
