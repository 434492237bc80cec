"""A model's inputs and outputs: as a user declares them, and as planning finds them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from compiler import pipeline
from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, SizesRefused, ValuesNeeded, quoted
from compiler.export.variants import search, size_names, with_sizes
from compiler.float_mode import in_default_float_mode
from compiler.frontend.graph import build_graph
from compiler.frontend.model import ModelDefinition, Size, TensorSpec
from compiler.ir.sizes import LEAST_SYMBOL, hint_of
from compiler.plan import Tensor
from compiler.request import HOST, Limits, Operand, Request, Shape
from kernelmill.wire import numpy_dtype
from service.engine.deciding import Undecided, decided

# Of a model on a service. Every request's list of inputs has room for this many.
MOST_INPUTS = 4096

_Word = Annotated[str, Field(min_length=1, max_length=256)]
_Sizes = Mapping[str, int]
_T = TypeVar("_T")

# Sizes to try for those that vary, as the first and the step to each next one. Together they suit
# programs that need two sizes to be equal, small, large or a multiple of something.
_TRIALS = ((2, 1), (48, 48), (64, 0), (224, 32), (1024, 0), (1, 0))
# Multiples keep whatever divided a size. The second is past the ends that slices are given.
_FACTORS = (5, 2**16)


class DeclaredInput(BaseModel):
    """A size is a number; a name, which must agree wherever it occurs; or null or -1 for any."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: _Word
    dtype: _Word
    shape: list[Annotated[int, Field(ge=-1, lt=2**63)] | _Word | None] = Field(max_length=64)


_DECLARED = TypeAdapter(Annotated[list[DeclaredInput], Field(max_length=MOST_INPUTS)])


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


@in_default_float_mode
def checked_outputs(
    definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
) -> tuple[TensorSpec, ...]:
    """Plan the model, which refuses what cannot be compiled, and give its outputs with types."""
    names = [*(spec.name for spec in definition.inputs), *definition.weights]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ProgramError(f"{quoted(twice)} names two inputs, or both an input and a weight")
    planner, outputs, failures = _Planner(definition, weights, limits), definition.outputs, []
    for sizes in _trials(planner):
        try:
            found = planner.outputs(sizes)
            break
        except ProgramError as error:
            failures.append(error)
    else:
        # The failure may lie in a guessed value alone, such as the shape for a reshape.
        # Or the program takes only sizes that we did not try.
        is_unlucky = planner.has_guessed or all(isinstance(x, SizesRefused) for x in failures)
        is_unlucky |= len(set(map(str, failures))) > 1  # Each error is about the sizes tried.
        if is_unlucky and all(spec.dtype and spec.shape is not None for spec in outputs):
            return outputs
        raise min(failures, key=lambda error: isinstance(error, SizesRefused))
    if len(outputs) != len(found):  # One name or call stood for a tuple.
        outputs = tuple(TensorSpec(f"output{position}") for position in range(len(found)))
    ranks = [len(x.shape or ()) for x in found]
    shapes = [(sizes, [x.shape or () for x in found])]
    shapes += [x for x in planner.shapes_around(sizes) if list(map(len, x[1])) == ranks]
    return tuple(
        _inferred(spec._replace(dtype=x.dtype.name), at, shapes, planner.has_guessed)
        for at, (spec, x) in enumerate(zip(outputs, found, strict=True))
    )


class _Planner:
    """Tries a model at sizes of our choosing. An input whose values decide the plan is guessed."""

    def __init__(
        self, definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
    ) -> None:
        self.definition, self.limits, self.has_guessed = definition, limits, False
        operands = [operand_for(spec, _shape(spec)) for spec in definition.inputs]
        self.request = Request(definition.program, (*operands, *weights))

    def outputs(self, sizes: _Sizes) -> tuple[Tensor, ...]:
        return self._tried(lambda x: pipeline.plan(x, HOST, self.limits), sizes, 1).outputs

    def shapes_around(self, sizes: _Sizes) -> Iterator[tuple[_Sizes, list[Shape]]]:
        """The outputs' shapes with each size larger, and with all of them larger, or 1."""
        others = [{**sizes, name: sizes[name] * factor} for name in sizes for factor in _FACTORS]
        others += [{name: size * _FACTORS[0] for name, size in sizes.items()}] * (len(sizes) > 1)
        for other in [*others, dict.fromkeys(sizes, 1)] if sizes or self.has_guessed else ():
            with contextlib.suppress(ProgramError):
                graph = self._tried(lambda x: build_graph(x, self.limits), other, 2)
                yield other, [x.shape for x in graph.outputs]

    def _tried(self, attempt: Callable[[Request], _T], sizes: _Sizes, guess: int) -> _T:
        request = with_sizes(self.request, sizes)
        while True:
            try:
                return attempt(request)
            except ValuesNeeded as needed:
                name, dtype, shape, *_ = request.operands[needed.position]
                if needed.position < len(self.definition.inputs):
                    self.has_guessed = True
                    value = np.full(shape or (), guess, numpy_dtype(dtype or ""))
                else:
                    value = np.asarray(self.definition.weights[name or ""])
                request = decided(Undecided.of(request, needed), {needed.position: value})


def _trials(planner: _Planner) -> Iterator[_Sizes]:
    """The usual sizes, and then those that the guards of failed plans point to."""
    names = size_names(planner.request)
    for first, step in _TRIALS if names else _TRIALS[:1]:
        yield dict(zip(names, itertools.count(first, step), strict=False))
    with contextlib.suppress(ProgramError):
        for variant in search(planner.request, HOST, planner.limits, LEAST_SYMBOL) if names else ():
            if variant.is_general:
                yield dict(zip(names, map(hint_of, variant.sizes), strict=True))


def _shape(spec: TensorSpec) -> Shape:
    return tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())


def _inferred(
    spec: TensorSpec, position: int, shapes: list[tuple[_Sizes, list[Shape]]], has_guessed: bool
) -> TensorSpec:
    """An axis has a name if it follows that size in every trial, and a number if it never moves."""
    tried = [sizes for sizes, _ in shapes]
    if spec.shape is not None and has_guessed:
        return spec
    moves = {name: tuple(one[name] for one in tried) for name in tried[0]}
    names = {values: name for name, values in moves.items() if "[" not in name}
    # What did not move may yet follow a size that could not be moved alone.
    is_sure = all(len(set(x)) > 1 for x in moves.values()) and len(tried) > has_guessed
    shape: list[Size] = []
    for axis, found in enumerate(zip(*(all_[position] for _, all_ in shapes), strict=True)):
        declared = spec.shape[axis] if spec.shape and axis < len(spec.shape) else None
        if len(set(found)) == 1:
            shape.append(found[0] if is_sure else declared)
        else:
            is_own_name = isinstance(declared, str) and declared not in moves
            shape.append(names.get(found, declared if is_own_name else None))
    return spec._replace(shape=tuple(shape))
