"""A model's inputs and outputs: as a user declares them, and as planning finds them."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from compiler import pipeline
from compiler.batching.proof import obstacle_for
from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, SizesRefused, ValuesNeeded, quoted
from compiler.float_mode import in_default_float_mode
from compiler.frontend.graph import Graph, build_graph
from compiler.frontend.model import ModelDefinition, Size, TensorSpec
from compiler.ir.sizes import LEAST_SYMBOL, SizeTrace, Symbolic, hint_of, is_from_data
from compiler.plan import Plan, Tensor
from compiler.regions import (
    MOST_NAMES,
    MOST_REGIONS,
    Point,
    Region,
    explore,
    first_points,
    size_names,
    with_sizes,
)
from compiler.request import HOST, Limits, Operand, Program, Request, Shape
from compiler.templates.families import with_symbols
from kernelmill.wire import numpy_dtype
from service.executor.deciding import Undecided, decided

# Of a model on a service. Every request's list of inputs has room for this many.
MOST_INPUTS = 4096

_Word = Annotated[str, Field(min_length=1, max_length=256)]
_Sizes = Mapping[str, int]
_T = TypeVar("_T", Plan, Graph)

# Sizes to try for those that vary, as the first and the step to each next one. Together they suit
# programs that need two sizes to be equal, small, large or a multiple of something.
_TRIALS = ((2, 1), (48, 48), (64, 0), (224, 32), (1024, 0), (1, 0), (48, 0))
# Values to try for a size that data decides. A size of 1 can change a rank, so it is not first.
_READINGS = (2, 12, 1)
# Larger sizes than this are taken never to come, so a slice to 2^31 - 1 keeps its size's name.
_LARGEST_SIZE = 2**24
# The outputs' formulas are compared in this many regions, and as many more for each named size.
_REGIONS_READ = 4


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


def operand_for(spec: TensorSpec, shape: Shape) -> Operand:
    """A declared input at one of its shapes."""
    names = tuple(
        None if isinstance(size, int) else size or f"{spec.name}[{axis}]"
        for axis, size in enumerate(spec.shape or ())
    )
    return Operand(spec.name, spec.dtype, shape, size_names=names if any(names) else ())


def seed_operands(program: Program, names: Container[str | None]) -> tuple[Operand, ...]:
    """The seed, if the program takes one, under a name that no input or weight has."""
    name = next(x for x in ("seed" + "_" * n for n in itertools.count()) if x not in names)
    return (Operand(name, "uint64", ()),) * program.takes_seed


@in_default_float_mode
def checked_outputs(
    definition: ModelDefinition, weights: Sequence[Operand], limits: Limits, example: _Sizes
) -> tuple[TensorSpec, ...]:
    """Plan the model, which refuses what cannot be compiled, and give its outputs with types."""
    names = [*(spec.name for spec in definition.inputs), *definition.weights]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ProgramError(f"{quoted(twice)} names two inputs, or both an input and a weight")
    planner, outputs, failures = _Planner(definition, weights, limits), definition.outputs, []
    for sizes in _trials(planner, example):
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
    if all(map(_is_settled, outputs, found)):
        pairs = zip(outputs, found, strict=True)
        return tuple(TensorSpec(spec.name, x.dtype.name, x.known_shape) for spec, x in pairs)
    ranks = [len(x.shape or ()) for x in found]
    is_declared = planner.has_guessed and all(spec.shape is not None for spec in outputs)
    formulas = planner.at(sizes, guess=1) if is_declared else planner.formulas(sizes)
    seen = [x for x in formulas if list(map(len, x.shapes)) == ranks]
    return tuple(
        _inferred(spec._replace(dtype=x.dtype.name), at, seen, planner.has_guessed)
        for at, (spec, x) in enumerate(zip(outputs, found, strict=True))
    )


def batch_obstacle(
    definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
) -> str | None:
    """For a `Signature`, from the first of the usual sizes that the model takes."""
    planner = _Planner(definition, weights, limits)
    for first, step in _TRIALS:
        sizes = zip(size_names(planner.request), itertools.count(first, step), strict=False)
        with contextlib.suppress(Exception):  # A model that runs is never refused for this.
            return planner.batch_obstacle(dict(sizes)) or ""
    return None


def _is_settled(spec: TensorSpec, found: Tensor) -> bool:
    """Whether each size is from data, or is the number that the file gives, as a detector's are."""
    shape = found.known_shape or ()
    if not found.varying or spec.shape is None or len(spec.shape) != len(shape):
        return False
    return all(size in (None, given) for size, given in zip(shape, spec.shape, strict=True))


class _Formulas(NamedTuple):
    """The outputs' shapes in one region of the named sizes, in terms of those sizes."""

    sizes: _Sizes
    # A size that data decides is None.
    shapes: list[tuple[Any, ...]]
    guess: int
    # Whether some size's own value was used, so that a number may stand for a formula.
    is_pinned: bool


class _Planner:
    """Traces a model at sizes of our choosing. Values that decide the plan are guessed."""

    def __init__(
        self, definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
    ) -> None:
        self.definition, self.limits, self.has_guessed = definition, limits, False
        self._reading = _READINGS[0]
        # Those of the last try, with which the next one begins.
        self._reading_lengths: list[int] = []
        operands = [operand_for(spec, _shape(spec)) for spec in definition.inputs]
        seed = seed_operands(definition.program, {x.name for x in (*operands, *weights)})
        constants = [x._replace(constant=True) for x in weights]
        self.request = Request(definition.program, (*operands, *seed, *constants))

    def outputs(self, sizes: _Sizes) -> tuple[Tensor, ...]:
        """For the first guess at the sizes from data with which the model can be planned."""
        for reading in _READINGS[:-1]:
            self._reading = reading
            try:
                return self._outputs(sizes)
            except ProgramError:
                if not self._reading_lengths:
                    raise
        self._reading = _READINGS[-1]
        return self._outputs(sizes)

    def _outputs(self, sizes: _Sizes) -> tuple[Tensor, ...]:
        """If it can, it plans a batch of 1, whose template the usual first call then finds."""

        def plan(request: Request) -> Any:
            """The parts after a cut would be planned for a guess, so they are only traced."""
            if request.readings:
                return build_graph(request, self.limits)
            return pipeline.plan(request, HOST, self.limits)

        request = with_sizes(self.request, sizes)
        single = {**sizes, **dict.fromkeys(leading_names(self.definition.inputs), 1)}
        if single != sizes:
            with contextlib.suppress(ProgramError):
                graph = self._tried(lambda x: build_graph(x, self.limits), request, 1)
                if not graph.readings:
                    self._tried(plan, with_sizes(self.request, single), 1)
                return graph.results
        found = self._tried(plan, request, 1)
        results: tuple[Tensor, ...] = found.outputs if isinstance(found, Plan) else found.results
        return results

    def batch_obstacle(self, sizes: _Sizes) -> str | None:
        request = with_sizes(self.request, sizes)
        while True:
            try:
                return obstacle_for(request, self.limits)
            except ValuesNeeded as needed:
                request = self._with_values(request, needed, 1)

    def traced(self, request: Request, trace: SizeTrace, guess: int = 1) -> _Formulas:
        graph = self._tried(
            lambda x: build_graph(with_symbols(x, trace), self.limits), request, guess
        )
        operands = with_symbols(request, trace).operands
        pairs = (zip(x.size_names, x.shape or (), strict=False) for x in operands)
        sizes = {name: size for name, size in itertools.chain(*pairs) if name}
        is_pinned = any(guard.pins for guard in trace.guards)
        return _Formulas(sizes, [x.known_shape or () for x in graph.results], guess, is_pinned)

    def formulas(self, sizes: _Sizes) -> Iterator[_Formulas]:
        """For the region of these sizes, and for those beyond its guards.

        A formula may hold in one region only: `x[:512]` has the length of `x` up to 512.
        """
        start = tuple(sizes.values())

        def around(region: Region) -> Iterable[Point]:
            if len(start) > MOST_NAMES:
                return _multiples(start) if region.point == start else ()
            near = () if region.is_pinned else region.surroundings()
            return [x for x in (*near, *_multiples(start)) if max(x, default=0) <= _LARGEST_SIZE]

        regions = explore(self.request, self.traced, [start], around, least=1)
        for _, found in itertools.islice(regions, _REGIONS_READ * (1 + len(start))):
            if not isinstance(found, ProgramError):
                yield found
        if self.has_guessed:
            yield from self.at(sizes, guess=2)

    def at(self, sizes: _Sizes, guess: int) -> Iterator[_Formulas]:
        """For the region of these sizes alone, unless the model fails there."""
        with contextlib.suppress(ProgramError):
            yield self.traced(with_sizes(self.request, sizes), SizeTrace(), guess)

    def _tried(self, attempt: Callable[[Request], _T], request: Request, guess: int) -> _T:
        number = self._reading + guess - 1
        request = request._replace(readings=tuple((number,) * n for n in self._reading_lengths))
        while True:
            try:
                if (found := attempt(request)).refusal is None:
                    return found
                self.has_guessed = True
                used: int = len(found.earlier if isinstance(found, Plan) else found.readings)
                reading = (number,) * (found.outputs[0].shape or ())[0]
                request = request._replace(readings=(*request.readings[:used], reading))
                self._reading_lengths = list(map(len, request.readings))
            except ValuesNeeded as needed:
                request = self._with_values(request, needed, guess)

    def _with_values(self, request: Request, needed: ValuesNeeded, guess: int) -> Request:
        name, dtype, shape, *_ = request.operands[needed.position]
        if needed.position < len(self.definition.inputs):
            self.has_guessed = True
            value = np.full(shape or (), guess, numpy_dtype(dtype or ""))
        else:
            value = np.asarray(self.definition.weights[name or ""])
        return decided(Undecided.of(request, needed), {needed.position: value})


def _trials(planner: _Planner, example: _Sizes) -> Iterator[_Sizes]:
    """The usual sizes, and then those that the guards of failed plans point to."""
    names = size_names(planner.request)
    if names and example.keys() >= set(names):
        # A size of 1 would be planned as a plain number, and show no formula.
        yield {name: max(example[name], LEAST_SYMBOL) for name in names}
        yield {name: example[name] for name in names}
    for first, step in _TRIALS if names else _TRIALS[:1]:
        yield dict(zip(names, itertools.count(first, step), strict=False))
    if 0 < len(names) <= MOST_NAMES:
        yield from _explored(planner, first_points(len(names)), Region.surroundings, LEAST_SYMBOL)
        # Some sizes may have to be 1 while others are not. That comes last, as a 1 also broadcasts.
        with_ones = _with_ones(first_points(len(names)))
        yield from _explored(planner, with_ones, lambda x: _with_ones(x.surroundings()), 1)


def _explored(
    planner: _Planner,
    points: Iterable[Point],
    around: Callable[[Region], Iterable[Point]],
    least: int,
) -> Iterator[_Sizes]:
    """A point of each region in which the model can be traced."""
    regions = explore(planner.request, planner.traced, points, around, least)
    for region, found in itertools.islice(regions, MOST_REGIONS):
        if not isinstance(found, ProgramError):
            yield dict(zip(region.names, region.point, strict=True))
        if region.is_pinned:
            return


def _with_ones(points: Iterable[Point]) -> list[Point]:
    return [point for point in points if 1 in point]


def _multiples(start: Point) -> Iterator[Point]:
    """Far points, for where a size's own value was used and so no guard shows the way."""
    for axis, factor in itertools.product(range(len(start)), (5, 2**12)):
        yield (*start[:axis], start[axis] * factor, *start[axis + 1 :])
    yield from (tuple(size * 5 for size in start), (1,) * len(start))


def leading_names(inputs: Sequence[TensorSpec]) -> set[str]:
    """The named sizes that probably count a batch's rows."""
    names = [operand_for(spec, ()).size_names for spec in inputs]
    return {x[0] for x in names if len(x) > 1 and x[0]}


def _shape(spec: TensorSpec) -> Shape:
    return tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())


def _inferred(
    spec: TensorSpec, position: int, seen: Sequence[_Formulas], has_guessed: bool
) -> TensorSpec:
    """An axis has a name or a number if that is its formula in every region."""
    if not seen:
        return spec
    if spec.shape is not None and has_guessed:
        found = seen[-1].shapes[position]
        if len(found) != len(spec.shape):
            return spec
        declared_sizes = zip(spec.shape, found, strict=True)
        return spec._replace(
            shape=tuple(None if b is None or is_from_data(b) else a for a, b in declared_sizes)
        )
    # What held for one guess at an input's values may not hold for another.
    is_sure = not has_guessed or any(x.guess != 1 for x in seen)
    if any(x.is_pinned for x in seen):
        is_sure &= all(len({hint_of(x.sizes[n]) for x in seen}) > 1 for n in seen[0].sizes)
    names = [name for name in seen[0].sizes if "[" not in name]
    shape: list[Size] = []
    for axis, sizes in enumerate(zip(*(x.shapes[position] for x in seen), strict=True)):
        declared = spec.shape[axis] if spec.shape and axis < len(spec.shape) else None
        pairs = list(zip(sizes, seen, strict=True))
        if any(size is None for size in sizes):
            shape.append(None)
            continue
        followed = [n for n in names if all(_is_equal(size, x.sizes[n]) for size, x in pairs)]
        if followed:
            shape.append(declared if declared in followed else followed[0])
        elif all(not isinstance(size, Symbolic) and size == sizes[0] for size in sizes):
            shape.append(sizes[0] if is_sure else declared)
        else:
            is_own_name = isinstance(declared, str) and declared not in seen[0].sizes
            shape.append(declared if is_own_name else None)
    return spec._replace(shape=tuple(shape))


def _is_equal(size: int, other: int) -> bool:
    """Whether they are equal all over their region: by formula, or because a guard says so."""
    difference = size - other
    if not isinstance(difference, Symbolic):
        return difference == 0
    return any(difference.trace.proves(x, "==") for x in (difference, -difference))  # type: ignore[arg-type]
