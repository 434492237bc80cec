"""Working out a small `hlo` graph at compile time, to the bits that its kernels would give.

An elementwise node is expanded to the scalar code that a kernel would hold, and that code runs on
constants, so no op's meaning is written a second time here. Where a kernel's result depends on the
device or the schedule, as a rounded sum does on the order of its terms, there is no answer.

A tensor is an array of Python numbers, in which a size may stay a formula. Elements of a half
type are their bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.dtypes import BFLOAT16, BOOLEAN, FLOAT16, HALF, DType
from compiler.ir.control import Branch, Loop, eager_operands
from compiler.ir.kinds import MOVEMENTS, SOURCES, is_elementwise
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.sizes import Symbolic, is_size, largest, smallest
from compiler.ir.value import Value, const, node
from compiler.math.conversion import round_to_bfloat16, widen_bfloat16
from compiler.passes.scalar.constants import fold_constants
from compiler.passes.scalar.scalarise import expand

Elements = NDArray[Any]

# These keep a size's formula. They are the machine's ops for as long as the result is in range.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": largest,
    "min": smallest,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "cast": operator.pos,
    "convert": operator.pos,
}
_COMBINERS = ("add", "mul", "max", "min")


class Undefined(Exception):
    """A kernel would report an error, or its result would depend on where it runs."""


def can_evaluate(value: Value) -> bool:
    if value.dtype.kind == "complex":
        return False
    if value.op == "reduce":
        return value.attr.combiner in _COMBINERS
    return value.op in SOURCES or value.op in MOVEMENTS or is_elementwise(value.op)


def evaluated(steps: Sequence[Value], given: Mapping[Value, Elements]) -> dict[Value, Elements]:
    """The elements of the `given` values and of each step, whose operands come before it."""
    found = dict(given)
    for step in steps:
        found[step] = _evaluated(step, [found[x] for x in step.args])
    return found


def as_elements(numbers: Any, shape: Sequence[int]) -> Elements:
    return np.fromiter(numbers, object).reshape(shape)


def fitted(result: Any, dtype: DType) -> Any:
    """An exact whole result as an element of `dtype`, or None if the machine's would differ."""
    if not is_size(result):
        return None
    if dtype is BOOLEAN:
        return bool(result)
    return result + 0 if dtype.is_integer and dtype.min <= result <= dtype.max else None


def _evaluated(value: Value, operands: list[Elements]) -> Elements:
    shape = tuple(map(int, value.shape))
    match value.op:
        case "const":
            return np.full(shape, element_of(value), object)
        case "count":
            size = fitted(value.attr, value.dtype)
            return as_elements([_as_const(value.attr, value).number if size is None else size], ())
        case "table":
            entries = (node("const", value.dtype, (), bits) for bits in value.attr)
            return as_elements(map(element_of, entries), shape)
        case "iota":
            return as_elements(range(shape[0]), shape)
        case "reshape" | "copy":
            return operands[0].reshape(shape)
        case "broadcast":
            return np.broadcast_to(operands[0], shape)
        case "view":
            at = np.indices(shape, sparse=True)
            coordinates = [
                sum((at[axis] * int(step) for axis, step in x.steps), int(x.start))
                for x in value.attr.coordinates
            ]
            return _taken(operands[0], coordinates, shape)
        case "gather":
            at, tensors = np.indices(shape, sparse=True), iter(operands[1:])
            positions = [next(tensors) if axis is None else at[axis] for axis in value.attr]
            return _taken(operands[0], positions, shape)
        case "select" | "pad":
            return np.where(operands[0].astype(bool), *operands[1:])
        case "check":
            if operands[1].any():
                raise Undefined("an index is out of range")
            return operands[0]
        case "reduce":
            (x,), axes = operands, value.attr.axes
            rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
            return as_elements((_reduced(value, row.tolist()) for row in rows), shape)
    return as_elements(map(functools.partial(_applied, value), *(x.flat for x in operands)), shape)


def _taken(x: Elements, positions: Sequence[Any], shape: tuple[int, ...]) -> Elements:
    """A position outside its axis gives an element that a select or a check then discards."""
    inside = [np.clip(at, 0, size - 1) for at, size in zip(positions, x.shape, strict=True)]
    index = tuple(np.broadcast_to(at, shape).astype(np.int64) for at in inside)
    return np.asarray(x[index], object)


def _reduced(reduction: Value, terms: list[Any]) -> Any:
    combiner, dtype = reduction.attr.combiner, reduction.dtype
    if dtype.kind == "float" and combiner in ("add", "mul"):
        if not _is_exact_in_any_order(combiner, terms, dtype):
            raise Undefined("it rounds, and so depends on the order of its terms")
        terms = [0.0, *terms] if combiner == "add" else terms
    step = node(combiner, dtype, (const(0, dtype),) * 2)
    return functools.reduce(functools.partial(_applied, step), terms)


def _is_exact_in_any_order(combiner: str, terms: list[float], dtype: DType) -> bool:
    if not all(map(math.isfinite, terms)):
        return False
    magnitudes, most = [abs(Fraction(x)) for x in terms if x], 2 << dtype.fraction_bits
    if combiner == "add":
        return sum(magnitudes) * max((x.denominator for x in magnitudes), default=1) <= most
    return all(math.prod(x.as_integer_ratio()[part] for x in magnitudes) <= most for part in (0, 1))


def _applied(value: Value, *numbers: Any) -> Any:
    """One element of an elementwise node."""
    dtypes = tuple([x.dtype for x in value.args])
    if value.op in _ON_SIZES and dtypes[0].kind != "float":
        exact = fitted(_ON_SIZES[value.op](*numbers), value.dtype)
        if exact is not None:
            return exact
    parameters, result = _scalar_code(value.op, value.dtype, dtypes, value.attr)
    found: dict[Value, Any] = dict(
        zip(parameters, map(_as_const, numbers, parameters), strict=True)
    )
    if (constant := _run(result, found)) is None:
        raise Undefined("its result differs between devices")
    return element_of(constant)


def _as_const(number: Any, like: Value) -> Value:
    if like.dtype in HALF:
        return node("const", like.dtype, (), number)
    return const(int(number) if isinstance(number, Symbolic) else number, like.dtype)


def element_of(constant: Value) -> Any:
    if constant.dtype in HALF:
        return constant.attr
    return bool(constant.attr) if constant.dtype is BOOLEAN else constant.number


@functools.lru_cache(maxsize=1024)
def _scalar_code(
    op: str, dtype: DType, operands: tuple[DType, ...], attr: Any
) -> tuple[tuple[Value, ...], Value]:
    parameters = tuple(node("input", x, (), at) for at, x in enumerate(operands))
    return parameters, rewrite([node(op, dtype, parameters, attr)], expand)[0]


def _run(result: Value, found: dict[Value, Any]) -> Any:
    """The constant that scalar code gives. None stands for a value that the machine leaves open."""
    for step in walk([result], found, eager_operands):
        if step not in found:  # A rare path that ran earlier may have needed it.
            found[step] = _step(step, found)
    return found[result]


def _step(step: Value, found: dict[Value, Any]) -> Any:
    match step.op:
        case "const":
            return step
        case "cond":
            condition, rare, usual = Branch.of(step)
            if found[condition] is None:
                return [None] * len(usual)
            return [_run(x, found) for x in (rare if found[condition].attr else usual)]
        case "loop":
            return _looped(step, found)
        case "result":
            return found[step.args[0]][step.attr]
        case "select" if found[step.args[0]] is not None:
            return found[step.args[1 if found[step.args[0]].attr else 2]]
    operands = tuple([found[x] for x in step.args])
    if None in operands:
        return None
    if step.op == "convert" and (step.dtype in HALF or operands[0].dtype in HALF):
        return _converted_half(operands[0], step.dtype)
    return fold_constants(step.with_args(operands))


def _looped(step: Value, found: dict[Value, Any]) -> list[Any]:
    loop = Loop.of(step)
    state = [found[x] for x in loop.initial]
    for trip in range(step.attr):
        inside = found | dict(zip(loop.carried, state, strict=True))
        inside[loop.trip] = const(trip, loop.trip.dtype)
        if (going := _run(loop.going, inside)) is None:
            return [None] * len(state)
        if not going.attr:
            break
        state = [_run(x, inside) for x in loop.following]
    return state


def _converted_half(x: Value, dtype: DType) -> Any:
    """The machine's conversion from float32 to a half, or back."""
    if BFLOAT16 in (x.dtype, dtype):
        return _run(round_to_bfloat16(x) if dtype is BFLOAT16 else widen_bfloat16(x), {})
    if dtype is not FLOAT16:
        return const(float(np.uint16(x.attr).view(np.float16)), dtype)
    with np.errstate(all="ignore"):
        return node("const", dtype, (), int(np.float16(x.number).view(np.uint16)))
