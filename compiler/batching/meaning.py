"""A value's *meaning*: a digest of what it computes for one row, whatever the batch's size.

A batch of 1 is traced apart from larger ones, and a program may treat it differently, as `squeeze`
does. Equal meanings show that it does not. Axes of 1 come and go between the two traces, so an op
is described by the flat indices that it reads, and a move that changes none of them is left out.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

from compiler.ir.hlo.rows import Batch
from compiler.ir.kinds import is_elementwise
from compiler.ir.sizes import Symbolic, is_same_formula
from compiler.ir.value import Value, padded
from compiler.request import Shape


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(_plain(parts)).encode(), digest_size=16).hexdigest()


def _plain(part: object) -> object:
    """Replaces each symbolic size by its formula in the symbols' names, as any trace has it."""
    if isinstance(part, tuple | list):
        return list(map(_plain, part))
    if not isinstance(part, Symbolic):
        return part
    atoms = part.trace.atoms
    return sorted(
        repr([factor, *sorted(digest(*atoms[number][:2]) for number in monomial)])
        for monomial, factor in part.terms.items()
    )


def constant(bits: int) -> str:
    """The meaning of a constant of any shape. Its dtype is in the meaning of what reads it."""
    return f"={bits}"


ZERO = constant(0)


def meaning_of(value: Value, operands: Sequence[str], batch: Batch) -> str:
    """A value's meaning from those of its operands, for any op but an input, loop or branch."""
    shape = batch.row_shape(value.shape)
    source = batch.row_shape(value.args[0].shape) if value.args else ()
    details: object
    match value.op:
        case "const":
            return constant(value.attr)
        case "count" | "iota":
            details = batch.for_one(value.attr) if value.op == "count" else shape[0]
            if value.op == "iota" and is_same_formula(shape[0], 1):
                return ZERO
        case "reshape" | "copy":
            return operands[0]
        case "check" if operands[1] == ZERO:
            return operands[0]
        case "broadcast" | "view":
            return _moved(value, operands[0], source, shape)
        case "gather":
            return _gathered(value, operands, source, shape)
        case "reduce":
            axes = [(size, at in value.attr.axes) for at, size in enumerate(source)]
            details = value.attr.combiner, _without_units(axes)
        case "dot":
            details = source[-2:], shape[-1]
        case "scatter":
            details = value.attr, source
        case "scan" | "sort":
            axis = value.attr.axis if value.op == "scan" else len(shape) - 1
            details = value.attr and value.attr.combiner, shape[axis], _strides(shape)[axis]
        case "cast" | "convert" | "bitcast" | "mul" if ZERO in operands and _are_integers(value):
            return ZERO
        case "add" if ZERO in operands and _are_integers(value):
            return operands[operands[0] == ZERO]
        case op if is_elementwise(op):
            details = None if op == "check" else value.attr, [x.dtype.name for x in value.args]
        case _:
            details = value.attr, shape, [x.shape for x in value.args]
    return digest(value.op, value.dtype.name, details, operands)


def _are_integers(value: Value) -> bool:
    return all(x.dtype.is_integer for x in (value, *value.args))


def _strides(shape: Shape) -> list[int]:
    """The strides of a dense tensor, with 0 for an axis of 1."""
    return [
        0 if is_same_formula(size, 1) else math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    ]


def _without_units(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    return [axis for axis in axes if not is_same_formula(axis[0], 1)]


def _moved(value: Value, operand: str, source: Shape, shape: Shape) -> str:
    if operand.startswith("="):
        return operand
    offset, strides = 0, _strides(padded(source, len(shape)))
    if value.op == "view":
        strides = [0] * len(shape)
        for stride, (steps, start) in zip(_strides(source), value.attr.coordinates, strict=True):
            offset += start * stride
            for axis, step in steps:
                strides[axis] += step * stride
    loops: list[tuple[int, int]] = []
    for size, stride in _without_units(zip(shape, strides, strict=True)):
        if loops and loops[-1][1] == size * stride:
            size *= loops.pop()[0]
        loops.append((size, stride))
    whole = _without_units([(math.prod(source), 1)])
    is_identity = offset == 0 and loops == whole
    return operand if is_identity else digest("move", offset, loops, operand)


def _gathered(value: Value, operands: Sequence[str], source: Shape, shape: Shape) -> str:
    positions, strides = iter(operands[1:]), _strides(shape)
    follows = [next(positions) if along is None else strides[along] for along in value.attr]
    axes = [x for x in zip(source, follows, strict=True) if not is_same_formula(x[0], 1)]
    return digest("gather", axes, math.prod(shape), operands[0])
