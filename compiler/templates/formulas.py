"""A plan as a formula in its sizes. It is data, so it can be stored, and nothing is generated.

A template works on one list of values: the sizes, the request, its constants, and then the result
of each instruction in turn. An instruction applies a function to some earlier values.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from compiler.errors import ValuesNeeded
from compiler.ir.sizes import LEAST_SYMBOL, SizeTrace, Symbolic, has_symbols
from compiler.plan import Form, Placeholder, Plan, Sequel
from compiler.request import Request
from compiler.steps import Repeat, Steps, each_launch, each_step

# One of `FUNCTIONS`, a type of tuple to build, or a function of sizes that has no formula.
Function = str | type | Callable[..., int]


class Instruction(NamedTuple):
    function: Function
    # Positions in the list of values.
    operands: tuple[int, ...]


class ValueRequest(NamedTuple):
    """What a template gives for sizes at which the plan depends on an input's values."""

    position: int
    details: tuple[Any, ...]

    def error(self) -> ValuesNeeded:
        needed = ValuesNeeded(*self.details)
        needed.position = self.position
        return needed


class _Refused(Exception):
    """The sizes fail a guard."""


def _guard(relation: Callable[[int, int], bool]) -> Callable[[Sequence[int]], None]:
    def check(pair: Sequence[int]) -> None:
        if not relation(*pair):
            raise _Refused

    return check


# Each takes its operands as one sequence, which spares most of them a call in Python.
FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "sum": sum,
    "product": math.prod,
    "min": min,
    "max": max,
    "floordiv": lambda x: x[0] // x[1],
    "mod": lambda x: x[0] % x[1],
    "bit_length": lambda x: x[0].bit_length(),
    "power_of_two": lambda x: 1 << x[0],
    ">=": _guard(operator.ge),
    "==": _guard(operator.eq),
    "!=": _guard(operator.ne),
    "plan": lambda x: Plan(*x),
    "in_form": lambda x: x[0].in_form(x[1], x[2]),
}


class Template:
    """Instructions that make a plan from a request's sizes. The last one gives the result."""

    def __init__(self, constants: Sequence[Any], instructions: Sequence[Instruction]) -> None:
        self.constants, self.instructions = constants, instructions
        self._steps = [(_callable(x), _getter(operands)) for x, operands in instructions]

    def __call__(self, request: Request, sizes: Sequence[int]) -> Any:
        """The result for these sizes, or None if they fail a guard."""
        values: list[Any] = [*sizes, request, *self.constants]
        append = values.append
        try:
            for function, operands in self._steps:
                append(function(operands(values)))
        except _Refused:
            return None
        return values[-1]

    @classmethod
    def of(cls, result: Plan | ValueRequest, sizes: Sequence[int], trace: SizeTrace) -> "Template":
        """The template of what was planned for these sizes, which may be the trace's symbols."""
        builder = _Builder(trace, len(sizes))
        builder.check(sizes)
        if isinstance(result, ValueRequest):
            builder.apply(ValueRequest, map(builder.constant, result))
        else:
            builder.formula(result)
        return builder.template()

    @classmethod
    def of_guards(cls, sizes: Sequence[int], trace: SizeTrace) -> "Template":
        """A template that gives an empty tuple for the sizes that pass the trace's guards."""
        builder = _Builder(trace, len(sizes))
        builder.check(sizes)
        builder.apply(tuple, ())
        return builder.template()


@functools.lru_cache(256)
def _callable(function: Function) -> Callable[[Any], Any]:
    if isinstance(function, str):
        return FUNCTIONS[function]
    if isinstance(function, type):
        return tuple if function is tuple else functools.partial(tuple.__new__, function)
    return lambda operands: function(*operands)


def _getter(positions: tuple[int, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Builder:
    """Writes a template.

    Until the constants have been counted, an instruction's result has a negative position.
    """

    def __init__(self, trace: SizeTrace, size_count: int) -> None:
        self._trace, self._request = trace, size_count
        self._constants: list[Any] = []
        self._positions: dict[Hashable, int] = {}
        # A model's layers have many formulas alike, and each is worked out once.
        self._instructions: dict[Instruction, int] = {}
        self._sizes: dict[int, int] = {}
        self._atoms: dict[int, int] = {}

    def template(self) -> Template:
        last = self._request + len(self._constants)
        instructions = [
            Instruction(function, tuple([last - x if x < 0 else x for x in operands]))
            for function, operands in self._instructions
        ]
        return Template(self._constants, instructions)

    def constant(self, value: object) -> int:
        key = value if type(value) is int else (id(value),)
        if key not in self._positions:
            self._constants.append(value)
            self._positions[key] = self._request + len(self._constants)
        return self._positions[key]

    def apply(self, function: Function, operands: Iterable[int]) -> int:
        instruction = Instruction(function, tuple(operands))
        return self._instructions.setdefault(instruction, -1 - len(self._instructions))

    def check(self, sizes: Sequence[int]) -> None:
        """Binds the symbols among the sizes, and adds an instruction for each guard."""
        for place, size in enumerate(sizes):
            if isinstance(size, Symbolic) and id(size) not in self._sizes:
                (((number,), _),) = size.terms.items()
                self._sizes[id(size)] = self._atoms[number] = place
                self.apply(">=", [place, self.constant(LEAST_SYMBOL)])
            else:
                self.apply("==", [place, self._size(size)])
        for guard in self._trace.guards:
            self.apply(guard.relation, [self._size(guard.size), self.constant(0)])

    def formula(self, value: object) -> int | None:
        """The instruction that rebuilds a value from the sizes, or None if it holds none."""
        if isinstance(value, Symbolic):
            return self._size(value)
        if isinstance(value, Plan):
            return self._in_form(self.plan(value), value)
        if not isinstance(value, tuple):
            return None
        formulas = list(map(self.formula, value))
        if formulas.count(None) == len(formulas):
            return None
        return self.apply(type(value), self._each(value, formulas))

    def _each(self, values: Sequence[object], formulas: Sequence[int | None]) -> list[int]:
        pairs = zip(values, formulas, strict=True)
        return [self.constant(value) if found is None else found for value, found in pairs]

    def _size(self, size: int) -> int:
        if not isinstance(size, Symbolic):
            return self.constant(size)
        if id(size) not in self._sizes:
            terms = []
            for monomial, factor in size.terms.items():
                coefficient = [self.constant(factor)] * (factor != 1 or not monomial)
                terms.append(self._joined("product", [*map(self._atom, monomial), *coefficient]))
            self._sizes[id(size)] = self._joined("sum", terms)
        return self._sizes[id(size)]

    def _joined(self, function: str, operands: list[int]) -> int:
        return operands[0] if len(operands) == 1 else self.apply(function, operands)

    def _atom(self, number: int) -> int:
        for needed in self._trace.needed_for(number, self._atoms):
            atom = self._trace.atoms[needed]
            self._atoms[needed] = self.apply(atom.function, list(map(self._size, atom.operands)))
        return self._atoms[number]

    def _in_form(self, built: int, plan: Plan) -> int:
        """Gives a plan its form, unless sizes decide more of it than its numbers."""
        counts = tuple(x.times for x, _ in each_step(plan.steps) if isinstance(x, Repeat))
        shared = tuple(launch.shared_bytes for launch in each_launch(plan.steps))
        if has_symbols((counts, shared, plan.setups)):
            return built
        positions: dict[int, int] = {}
        numbers: list[int] = []

        def with_placeholders(value: Any) -> Any:
            if isinstance(value, Symbolic):
                if positions.setdefault(id(value), len(numbers)) == len(numbers):
                    numbers.append(value)
                return Placeholder(positions[id(value)])
            if isinstance(value, tuple):
                return tuple.__new__(type(value), map(with_placeholders, value))
            return value

        steps = with_placeholders(plan.steps or ())
        form = Form(steps, _sequel(plan, steps, numbers, self._trace))
        return self.apply("in_form", [built, self.constant(form), self.sizes(numbers)])

    def sizes(self, sizes: Sequence[int]) -> int:
        return self.apply(tuple, list(map(self._size, sizes)))

    def plan(self, plan: Plan) -> int:
        fields = [getattr(plan, field.name) for field in dataclasses.fields(Plan)[1:]]
        parts = self._each(fields, list(map(self.formula, fields)))
        return self.apply("plan", [self._request, *parts])


def _sequel(plan: Plan, steps: Steps, numbers: Sequence[int], trace: SizeTrace) -> Sequel | None:
    """The short template for a decoder's later steps, if the plan grows inputs in place.

    Inputs that grow and have one shape keep one shape, so it takes the sizes of only the first.
    """
    request, alike = plan.request, dict[object, int]()
    if not (plan.growth and request.room) or any(has_symbols(x.values) for x in request.operands):
        return None
    axes = {x.input: x.axis for x in plan.growth.appends}
    for at, x in enumerate(request.operands):
        if not x.constant:
            # Comparing two formulas would add a guard.
            shape = [(id(n),) if isinstance(n, Symbolic) else n for n in x.shape or ()]
            alike.setdefault((axes[at], *shape) if at in axes else at, at)
    sizes = [*(n for at in alike.values() for n in request.operands[at].shape or ()), request.room]
    pairs = zip(plan.inputs, request.operands, strict=True)
    inputs = tuple(x if operand.constant else x._replace(name=None) for x, operand in pairs)
    builder = _Builder(trace, len(sizes))
    builder.check(sizes)
    bare = builder.plan(dataclasses.replace(plan, inputs=inputs, steps=steps))
    builder.apply(tuple, [bare, builder.sizes(numbers)])
    return Sequel(tuple(alike.values()), builder.template())
