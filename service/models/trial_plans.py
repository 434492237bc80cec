"""Planning a model before any call, at sizes and with values of our own choosing.

A *region* is a set of values of the named sizes within which every comparison that planning makes
of them, a *guard*, has the same outcome.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from compiler import pipeline
from compiler.batching.proof import obstacle_for
from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.graph import Graph, build_graph
from compiler.frontend.model import ModelDefinition, TensorSpec
from compiler.ir.sizes import LEAST_SYMBOL, SizeTrace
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
from compiler.request import HOST, Limits, Operand, Request, Shape
from compiler.templates.families import with_symbols
from kernelmill.wire import numpy_dtype
from service.executor.deciding import Undecided, decided
from service.models.signature import leading_names, operand_for, seed_operands

Sizes = Mapping[str, int]
_T = TypeVar("_T", Plan, Graph)

# Each trial gives a value to the first named size, and a step from each to the next. Together they
# suit programs that need two sizes to be equal, small, large or a multiple of something.
_TRIALS = ((2, 1), (48, 48), (64, 0), (224, 32), (1024, 0), (1, 0), (48, 0))
# These are tried for a size that data decides. A size of 1 can change a rank, so it is last.
_READINGS = (2, 12, 1)
# Larger sizes than this are taken never to come, so a slice to 2^31 - 1 keeps its size's name.
_LARGEST_SIZE = 2**24
# The outputs' formulas are compared in this many regions, and as many more for each named size.
_REGIONS_READ = 4


class Formulas(NamedTuple):
    """The outputs' shapes in one region of the named sizes, in terms of those sizes."""

    sizes: Sizes
    # A size that data decides is None.
    shapes: list[tuple[Any, ...]]
    # This value was given to every element of the inputs that decide the plan.
    guess: int
    # Whether some size's own value was used, so that a number may stand for a formula.
    is_pinned: bool


class TrialPlanner:
    """Traces a model at sizes of our choosing. Values that decide the plan are guessed."""

    def __init__(
        self, definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
    ) -> None:
        self.definition, self.limits, self.has_guessed = definition, limits, False
        self._reading = _READINGS[0]
        # A try begins with as many sizes from data as the last one turned out to need.
        self._reading_lengths: list[int] = []
        operands = [operand_for(spec, _shape(spec)) for spec in definition.inputs]
        seed = seed_operands(definition.program, {x.name for x in (*operands, *weights)})
        constants = [x._replace(constant=True) for x in weights]
        self.request = Request(definition.program, (*operands, *seed, *constants))

    def outputs(self, sizes: Sizes) -> tuple[Tensor, ...]:
        """The outputs' types, for the first guess at sizes from data that can be planned."""
        for reading in _READINGS[:-1]:
            self._reading = reading
            try:
                return self._outputs(sizes)
            except ProgramError:
                if not self._reading_lengths:
                    raise
        self._reading = _READINGS[-1]
        return self._outputs(sizes)

    def _outputs(self, sizes: Sizes) -> tuple[Tensor, ...]:
        """Where it can, this plans a batch of 1, whose template a first call then finds."""

        def plan(request: Request) -> Any:
            """The parts after a cut would be planned for a guess, so they are only traced."""
            if request.readings:
                return build_graph(request, self.limits)
            return pipeline.plan(request, HOST, self.limits)

        request = with_sizes(self.request, sizes)
        single = {**sizes, **dict.fromkeys(leading_names(self.definition.inputs), 1)}
        if single != sizes:
            with contextlib.suppress(ProgramError):
                graph = self._guessing(lambda x: build_graph(x, self.limits), request, 1)
                if not graph.readings:
                    self._guessing(plan, with_sizes(self.request, single), 1)
                return graph.results
        found = self._guessing(plan, request, 1)
        results: tuple[Tensor, ...] = found.outputs if isinstance(found, Plan) else found.results
        return results

    def batch_obstacle(self, sizes: Sizes) -> str | None:
        request = with_sizes(self.request, sizes)
        while True:
            try:
                return obstacle_for(request, self.limits)
            except ValuesNeeded as needed:
                request = self._with_values(request, needed, 1)

    def traced(self, request: Request, trace: SizeTrace, guess: int = 1) -> Formulas:
        graph = self._guessing(
            lambda x: build_graph(with_symbols(x, trace), self.limits), request, guess
        )
        operands = with_symbols(request, trace).operands
        pairs = (zip(x.size_names, x.shape or (), strict=False) for x in operands)
        sizes = {name: size for name, size in itertools.chain(*pairs) if name}
        is_pinned = any(guard.pins for guard in trace.guards)
        return Formulas(sizes, [x.known_shape or () for x in graph.results], guess, is_pinned)

    def formulas(self, sizes: Sizes) -> Iterator[Formulas]:
        """The outputs' formulas in the region of these sizes, and in those around it.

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

    def at(self, sizes: Sizes, guess: int) -> Iterator[Formulas]:
        """The formulas in the region of these sizes alone, unless the model fails there."""
        with contextlib.suppress(ProgramError):
            yield self.traced(with_sizes(self.request, sizes), SizeTrace(), guess)

    def _guessing(self, attempt: Callable[[Request], _T], request: Request, guess: int) -> _T:
        """The attempt's result, once every value that it stops for has been guessed."""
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


def trial_sizes(planner: TrialPlanner, example: Sizes) -> Iterator[Sizes]:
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
    planner: TrialPlanner,
    points: Iterable[Point],
    around: Callable[[Region], Iterable[Point]],
    least: int,
) -> Iterator[Sizes]:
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
    """Distant points to try, since no guard leads on from a size whose own value was used."""
    for axis, factor in itertools.product(range(len(start)), (5, 2**12)):
        yield (*start[:axis], start[axis] * factor, *start[axis + 1 :])
    yield from (tuple(size * 5 for size in start), (1,) * len(start))


def _shape(spec: TensorSpec) -> Shape:
    return tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())


def batch_obstacle(
    definition: ModelDefinition, weights: Sequence[Operand], limits: Limits
) -> str | None:
    """A `Signature`'s `batch_obstacle`, at the first of the usual sizes that the model takes."""
    planner = TrialPlanner(definition, weights, limits)
    for first, step in _TRIALS:
        sizes = zip(size_names(planner.request), itertools.count(first, step), strict=False)
        with contextlib.suppress(Exception):  # A model that runs is never refused for this.
            return planner.batch_obstacle(dict(sizes)) or ""
    return None
