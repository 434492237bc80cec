"""Working out, when planning, the small values that decide a shape, an attribute or a branch.

A value is either exactly what a kernel would give, or is not worked out. Each op is evaluated
through its own definition (`passes/scalar/evaluate.py`). Whole numbers take a short cut that
keeps the formulas of sizes, for as long as they fit their dtype.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.dtypes import HALF
from compiler.errors import ProgramError
from compiler.frontend.readings import Readings, current_readings
from compiler.frontend.tracing import MustUnroll, TracingContext, current
from compiler.frontend.whole_numbers import WHOLE_NUMBER_OPS, attempt
from compiler.ir.hlo.tensor import cast
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import Symbolic, computed, hint_of
from compiler.ir.value import Value, const, node
from compiler.ops.table import OPS
from compiler.passes.legalise import unrounded
from compiler.passes.scalar.cost import instructions
from compiler.passes.scalar.evaluate import (
    Elements,
    Undefined,
    as_elements,
    can_evaluate,
    element_of,
    evaluated,
    fitted,
)

# Enough for the paddings of any rank. Larger constants are weights.
FEW_ELEMENTS = 64
_MOST_ELEMENTS = 4096
# About this many scalar instructions take as long to evaluate as a step of tracing does.
_INSTRUCTIONS_PER_STEP = 8
_INPUTS = ("input", "number")

# A reach says which values may be worked out. Reading an input ties the plan to its elements.
Reach = Callable[[Value], bool]


def constants(x: Value) -> bool:
    """Reaches constants and sizes, but no tensor whose shape would tie the plan to a size."""
    return x.op not in _INPUTS and whole_inputs(x)


def whole_inputs(x: Value) -> bool:
    """Reaches integer and bool inputs too. A float input would seldom be the same twice."""
    return is_few(x) and not (x.op in _INPUTS and x.dtype.kind == "float")


def is_few(x: Value) -> bool:
    return all(type(size) is int for size in x.shape) and x.size <= FEW_ELEMENTS


def scalars(x: Value) -> bool:
    """Reaches scalars, including inputs of any real type."""
    return not x.shape


def given_scalars(x: Value) -> bool:
    """Reaches scalars, but only those inputs whose values the plan is tied to already."""
    return scalars(x) and (x.op not in _INPUTS or current().inputs[x.attr].values is not None)


def small_tensors(x: Value) -> bool:
    """Reaches tensors of up to 4,096 elements, including inputs of any real type."""
    return (
        x.op != "bounded" and math.prod([hint_of(size) or 1 for size in x.shape]) <= _MOST_ELEMENTS
    )


class Unknown(ProgramError):
    """A value that is needed when planning cannot be worked out then."""


class DependsOnData(Unknown):
    """A value that is needed when planning comes from a tensor that is out of reach."""


def known(x: Value, what: str, reach: Reach = small_tensors) -> Any:
    """The elements as a number or nested lists. `what` says, for an error, what they decide."""
    return elements([x], what, reach)[0].tolist()


def if_known(x: Value, reach: Reach = constants) -> Any:
    """The elements as `known` gives them, or None."""
    try:
        return known(x, "", reach)
    except (Unknown, MustUnroll):
        return None


def is_within_reach(x: Value, reach: Reach) -> bool:
    """Whether `known` could work the value out. No input is read."""
    try:
        _steps([x], "", reach, _memory())
    except (Unknown, MustUnroll):
        return False
    return True


def _memory() -> "_Memory":
    tracing = current()
    return _memories.get(tracing) or _memories.setdefault(tracing, _Memory({}, {}, {}))


def elements(
    roots: Sequence[Value],
    what: str,
    reach: Reach = small_tensors,
    given: Mapping[Value, Elements] | None = None,
) -> list[Elements]:
    """The roots' elements, as arrays of Python numbers and sizes.

    `given` holds the elements of placeholders, such as a loop's state. This raises `Unknown`, or
    `MustUnroll` if only a loop's state is in the way. If the program may be cut and `what` is not
    empty, elements that are out of reach come from a reading instead.
    """
    tracing, memory = current(), _memory()
    if given:
        memory = _Memory(dict(given), {}, memory.definitions)
    try:
        steps = _steps(roots, what, reach, memory)
    except (Unknown, MustUnroll):
        if given or not what or (readings := current_readings()) is None:
            raise
        if not _have_been_read(roots, what, reach, readings):
            raise
        steps = _steps(roots, what, reach, memory)
    tracing.spend(len(steps))
    # Floats that follow from sizes wait, as working one out would tie the plan to those sizes.
    waiting: set[Value] = set()
    for step in steps:
        if step.dtype.kind == "float" and _follows_sizes(step, waiting, memory):
            waiting.add(step)
        elif step.dtype.is_integer and is_few(step) and not waiting.isdisjoint(_operands(step)):
            memory.found[step] = _as_functions_of_sizes(step, what, memory)
        else:
            _work_out([step], what, memory)
        # A float that a later step has needed is no longer waiting.
        waiting -= memory.found.keys() & waiting
    _work_out(roots, what, memory)
    return [_as_output(x, memory.found[x]) for x in roots]


def _work_out(roots: Sequence[Value], what: str, memory: "_Memory") -> None:
    for step in walk(roots, memory.found, _operands):
        try:
            memory.found[step] = _worked_out(step, memory)
        except Undefined as error:
            name = _call(step).op
            raise Unknown(f"{what} must be known when planning, but in {name}, {error}") from None


def _follows_sizes(x: Value, waiting: set[Value], memory: "_Memory") -> bool:
    if _call(x) is not x or not all(map(is_few, (x, *x.args))):
        return False
    numbers = (number for y in x.args if y in memory.found for number in memory.found[y].flat)
    return not waiting.isdisjoint(x.args) or any(
        isinstance(number, Symbolic) and number.trace.takes_functions for number in numbers
    )


def _as_functions_of_sizes(x: Value, what: str, memory: "_Memory") -> Elements:
    """Whole numbers that come from sizes by way of floats, such as `floor(height * scale)`."""
    inner = walk([x], memory.found, _operands)
    leaves = list(dict.fromkeys(y for z in inner for y in _operands(z) if y in memory.found))
    inputs = {y: node("input", y.dtype, (), -1 - at, y.shape) for at, y in enumerate(leaves)}
    given = {inputs[y]: memory.found[y] for y in leaves}
    sizes = tuple(
        {id(n): n for y in given.values() for n in y.flat if isinstance(n, Symbolic)}.values()
    )
    (alone,), limits, definitions = substitute([x], inputs), current().limits, memory.definitions

    @functools.lru_cache(1)
    def numbers_for(*values: int) -> list[int]:
        by_size = dict(zip(map(id, sizes), values, strict=True))
        found = {
            y: as_elements([by_size.get(id(n), n) for n in numbers.flat], numbers.shape)
            for y, numbers in given.items()
        }
        with TracingContext(limits, (), None).active():
            _work_out([alone], what, _Memory(found, {}, definitions))
        return list(found[alone].flat)

    def number(at: int, *values: int) -> int:
        return numbers_for(*values)[at]

    results = [computed(functools.partial(number, at), *sizes) for at in range(x.size)]
    return as_elements(results, x.shape)


def _have_been_read(roots: Sequence[Value], what: str, reach: Reach, readings: Readings) -> bool:
    """Takes the values that are out of reach from a reading. Returns False if it cannot.

    Integer arithmetic on those values is not read, so that it stays a formula of sizes.
    """
    memory = _memory()

    def parts(x: Value) -> Sequence[Value]:
        is_formula = x.op in _SHORT_CUTS and x.dtype.is_integer and reach(x)
        return x.args if is_formula and all(y.dtype.is_integer and reach(y) for y in x.args) else ()

    leaves = [x for x in walk(roots, memory.found, parts) if not parts(x)]
    wanted = [x for x in leaves if not is_within_reach(x, reach)]
    is_small = all(x.dtype.kind != "complex" and is_few(x) for x in wanted)
    if not (is_small and current().builder.can_run_first(wanted)):
        return False
    for x, numbers in zip(wanted, readings.read(wanted, what), strict=True):
        memory.found[x] = as_elements(numbers, x.shape)
    memory.obstacles.clear()
    return True


class _Definition(NamedTuple):
    """An op in `hlo`, from its parameters through its steps to its result."""

    parameters: list[Value]
    steps: list[Value]
    result: Value


class _Memory(NamedTuple):
    """What one trace has worked out so far."""

    found: dict[Value, Elements]
    # For each reach, this maps a value to the one that keeps it from being worked out.
    obstacles: dict[Reach, dict[Value, Value]]
    definitions: dict[Value, _Definition | None]


# A Value is one object for all plans, so its elements are kept for each trace apart.
_memories = weakref.WeakKeyDictionary[TracingContext, _Memory]()


def _call(x: Value) -> Value:
    """The node that names the op and its operands, which for several results is their group."""
    return x.args[0] if x.op == "result" else x


def _operands(x: Value) -> Sequence[Value]:
    return _call(x).args


def _steps(roots: Sequence[Value], what: str, reach: Reach, memory: _Memory) -> list[Value]:
    """The values that are left to work out, in order. Raises if one is out of reach.

    This reads no input, so a failed attempt does not tie the plan to any.
    """
    loops, obstacles = current().flows, memory.obstacles.setdefault(reach, {})

    def is_state(x: Value) -> bool:
        return x in loops or x.op == "state"

    def parts(x: Value) -> Sequence[Value]:
        if x in obstacles or is_state(x) or not reach(x):
            obstacles.setdefault(x, x)
            return ()
        if not _has_rule(x, memory):
            obstacles[x] = x
        return _operands(x)

    def worst(values: Sequence[Value]) -> Value | None:
        """The obstacle to report: data first, and state last, as unrolling removes only that."""
        met = [obstacles[x] for x in values if x in obstacles and x not in memory.found]
        return min(met, key=lambda x: (reach(x), is_state(x)), default=None)

    steps = walk(roots, memory.found, parts)
    if obstacles.keys().isdisjoint(steps):
        return steps
    for x in steps:
        if not is_state(x) and (inherited := worst([x, *_operands(x)])) is not None:
            obstacles[x] = inherited
    obstacle = worst(roots)
    assert obstacle is not None
    if not reach(obstacle):
        raise DependsOnData(f"{what} must be known when planning, but depends on an array's values")
    if is_state(obstacle):
        raise MustUnroll(loops.get(obstacle, obstacle), f"{what} changes from trip to trip")
    name = "a complex number" if obstacle.dtype.kind == "complex" else _call(obstacle).op
    raise Unknown(f"{what} must be known when planning, but {name} is not worked out then")


_JOINS: dict[str, Callable[..., Elements]] = {"ConcatV2": np.concatenate, "Pack": np.stack}
# These ops are worked out here directly, and not through their definitions.
_SHORT_CUTS = {
    *(
        "literal",
        "count",
        "table",
        "implicit_cast",
        "located",
        "Cast",
        "Reshape",
        "Squeeze",
        "ExpandDims",
    ),
    *_INPUTS,
    *_JOINS,
    *WHOLE_NUMBER_OPS,
}


def _has_rule(x: Value, memory: _Memory) -> bool:
    if x.dtype.kind == "complex":
        return False
    return x.op in _SHORT_CUTS or (_call(x).op in OPS and _definition(x, memory) is not None)


def _definition(x: Value, memory: _Memory) -> _Definition | None:
    operands = tuple(node("input", y.dtype, (), at, y.shape) for at, y in enumerate(_operands(x)))
    call = _call(x).with_args(operands)
    alone = x.with_args((call,)) if x.op == "result" else call
    if alone not in memory.definitions:
        result, *parameters = unrounded([alone, *operands], in_body=True)
        steps = walk([result], set(parameters))
        is_evaluable = all(can_evaluate(step) and small_tensors(step) for step in steps)
        memory.definitions[alone] = _Definition(parameters, steps, result) if is_evaluable else None
    return memory.definitions[alone]


def _worked_out(x: Value, memory: _Memory) -> Elements:
    operands, shape = [memory.found[y] for y in _operands(x)], tuple(map(int, x.shape))
    match x.op:
        case "literal":
            return as_elements([element_of(x.attr)], ())
        case "count" | "table":
            return evaluated([x], {})[x]
        case "input" | "number":
            numbers = current().inputs[x.attr].known()
            return as_elements([_read(number, x) for number in numbers], shape)
        case "Reshape" | "Squeeze" | "ExpandDims" | "located":
            return operands[0].reshape(shape)
        case "Bitcast" if any(number != number for number in operands[0].flat):
            raise Undefined("a NaN's bits differ between devices")
        case name if name in _JOINS:
            return _JOINS[name](operands, dict(x.attr)["axis"])
    if (exact := _on_whole_numbers(x, operands, shape)) is not None:
        return exact
    if (definition := _definition(x, memory)) is None:
        raise Undefined("an operand is complex")
    work = sum(instructions(step) * hint_of(step.size) for step in definition.steps)
    current().spend(work // _INSTRUCTIONS_PER_STEP)
    given = dict(zip(definition.parameters, operands, strict=True))
    return evaluated(definition.steps, given)[definition.result]


def _read(number: Any, x: Value) -> Any:
    """An input's element. A bare number is converted to each dtype that it is used in."""
    if x.dtype.kind == "float":
        return const(float(number), x.dtype.carrier).number
    if (whole := fitted(number if isinstance(number, Symbolic) else int(number), x.dtype)) is None:
        raise ProgramError(f"{number:.6g} does not fit {x.dtype}")
    return whole


def _on_whole_numbers(x: Value, operands: list[Elements], shape: Sequence[int]) -> Elements | None:
    rule = WHOLE_NUMBER_OPS.get("Identity" if x.op in ("Cast", "implicit_cast") else x.op)
    if rule is None or any(y.dtype.kind == "float" for y in (x, *x.args)):
        return None
    places = [(y if y.shape == shape else np.broadcast_to(y, shape)).flat for y in operands]
    results = [fitted(attempt(rule, numbers), x.dtype) for numbers in zip(*places, strict=True)]
    return None if any(y is None for y in results) else as_elements(results, shape)


def _as_output(x: Value, found: Elements) -> Elements:
    """A half is computed as float32, and is rounded where it is an output."""
    if x.dtype not in HALF:
        return found
    wide = node("input", x.dtype.carrier, (), 0, found.shape)
    half = cast(wide, x.dtype)
    rounded = cast(half, wide.dtype)
    return evaluated([half, rounded], {wide: found})[rounded]
