"""The immutable, interned node that every stage's graph is made of."""

from __future__ import annotations

import math
import os
import struct
import threading
import weakref
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, Union

from compiler.dtypes import BOOLEAN, DType
from compiler.errors import CompilerError, ProgramError
from compiler.request import Shape
from compiler.stopping import checkpoint

Number = bool | int | float | complex
ValueLike = Union["Value", Number]

_FORMATS = {
    32: (struct.Struct("<f"), struct.Struct("<I")),
    64: (struct.Struct("<d"), struct.Struct("<Q")),
}
_interned: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()
# A weak dictionary's `setdefault` is not atomic. A forked child starts with a lock of its own.
_interning = threading.Lock()
if hasattr(os, "register_at_fork"):  # A client may be on Windows.
    os.register_at_fork(after_in_child=lambda: globals().update(_interning=threading.Lock()))


class Observer(Protocol):
    """It follows values through the passes, as `ir/provenance.py` does."""

    def rebuilt(self, old: Value, new: Value) -> None: ...
    def replaced(self, old: Value, new: Value) -> None: ...


observer = ContextVar[Observer | None]("observer", default=None)


class Value:
    """The result of one operation. Equal operations are one object, so `==` is identity.

    Operators build machine operations: integers wrap, `/` and `%` on integers truncate and need a
    divisor that is neither 0 nor an overflowing -1, and a shift count must be below the width.
    `>>` is arithmetic on signed types. A Python number takes the other operand's type.
    """

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape")
    __match_args__ = ("op", "args")

    op: str
    dtype: DType
    args: tuple[Value, ...]
    attr: Any
    shape: Shape

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> NoReturn:
        raise CompilerError("a Value has no truth value at compile time: use select or cond")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def number(self) -> Any:
        """A constant's value as a Python number."""
        if self.dtype.kind == "float":
            as_float, as_bits = _FORMATS[self.dtype.bits]
            return as_float.unpack(as_bits.pack(self.attr))[0]
        return self.attr - (1 << self.dtype.bits) if self.attr > self.dtype.max else self.attr

    def with_args(self, args: tuple[Value, ...]) -> Value:
        if args == self.args:
            return self
        new = node(self.op, self.dtype, args, self.attr, self.shape)
        if watching := observer.get():
            watching.rebuilt(self, new)
        return new

    def __add__(self, other: ValueLike) -> Value:
        return elementwise("add", self, other)

    def __radd__(self, other: Number) -> Value:
        return elementwise("add", other, self)

    def __sub__(self, other: ValueLike) -> Value:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: ValueLike) -> Value:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Number) -> Value:
        return elementwise("mul", other, self)

    def __truediv__(self, other: ValueLike) -> Value:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return elementwise("div", other, self)

    def __mod__(self, other: ValueLike) -> Value:
        return elementwise("rem", self, other)

    def __rmod__(self, other: Number) -> Value:
        return elementwise("rem", other, self)

    def __and__(self, other: ValueLike) -> Value:
        return elementwise("and", self, other)

    def __rand__(self, other: Number) -> Value:
        return elementwise("and", other, self)

    def __or__(self, other: ValueLike) -> Value:
        return elementwise("or", self, other)

    def __ror__(self, other: Number) -> Value:
        return elementwise("or", other, self)

    def __xor__(self, other: ValueLike) -> Value:
        return elementwise("xor", self, other)

    def __rxor__(self, other: Number) -> Value:
        return elementwise("xor", other, self)

    def __lshift__(self, other: ValueLike) -> Value:
        return elementwise("shl", self, other)

    def __rlshift__(self, other: Number) -> Value:
        return elementwise("shl", other, self)

    def __rshift__(self, other: ValueLike) -> Value:
        return elementwise("shr", self, other)

    def __rrshift__(self, other: Number) -> Value:
        return elementwise("shr", other, self)

    def __lt__(self, other: ValueLike) -> Value:
        return elementwise("lt", self, other, dtype=BOOLEAN)

    def __le__(self, other: ValueLike) -> Value:
        return elementwise("le", self, other, dtype=BOOLEAN)

    def __gt__(self, other: ValueLike) -> Value:
        return elementwise("lt", other, self, dtype=BOOLEAN)

    def __ge__(self, other: ValueLike) -> Value:
        return elementwise("le", other, self, dtype=BOOLEAN)

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __invert__(self) -> Value:
        return elementwise("not", self)

    def __abs__(self) -> Value:
        return elementwise("abs", self, dtype=self.dtype.part)


def node(
    op: str, dtype: DType, args: tuple[Value, ...] = (), attr: Hashable = None, shape: Shape = ()
) -> Value:
    """The one value with these fields, which is made if it does not exist yet."""
    key = (op, dtype, args, attr, shape)
    value = _interned.get(key)
    if value is None:
        checkpoint.get()()
        value = Value()
        value.op, value.dtype, value.args, value.attr, value.shape = key
        with _interning:
            value = _interned.setdefault(key, value)
    return value


def const(number: Number, dtype: DType, shape: Shape = ()) -> Value:
    """A constant, rounded or wrapped to `dtype` and keyed by its bits, so that -0.0 is not 0.0."""
    if dtype.kind == "complex":
        parts = (const(number.real, dtype.part, shape), const(number.imag, dtype.part, shape))
        return node("complex", dtype, parts, None, shape)
    return node("const", dtype, (), to_bits(number, dtype), shape)


def to_bits(number: Any, dtype: DType) -> int:
    if dtype is BOOLEAN:
        return int(bool(number))
    if dtype.is_integer:
        if number != int(number):
            raise CompilerError(f"{number} is no {dtype}")
        return int(number) & (1 << dtype.bits) - 1
    as_float, as_bits = _FORMATS[dtype.bits]
    try:
        packed = as_float.pack(number)
    except OverflowError:
        packed = as_float.pack(math.copysign(math.inf, number))
    bits: int = as_bits.unpack(packed)[0]
    return bits


def common_shape(shapes: list[Shape]) -> Shape:
    """The shape that NumPy would broadcast these to."""
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        pairs = list(zip(padded(result, rank), padded(shape, rank), strict=True))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ProgramError(
                f"shapes {list(result)} and {list(shape)} do not broadcast: from the last axis "
                "back, each pair of sizes must be equal or hold a 1"
            )
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def padded(shape: Shape, rank: int) -> Shape:
    """The shape with sizes of 1 before it, up to this rank."""
    return (1,) * (rank - len(shape)) + shape


def is_shape(x: Value, shape: Shape) -> bool:
    """Whether `x` has this shape.

    The ranks are compared first, as comparing unrelated sizes would add a guard that they differ.
    """
    return len(x.shape) == len(shape) and x.shape == shape


def broadcast(x: Value, shape: Shape) -> Value:
    """`x` repeated to `shape`, with their last axes aligned."""
    if is_shape(x, shape):
        return x
    if x.op == "const":
        return node("const", x.dtype, (), x.attr, shape)
    return node("broadcast", x.dtype, (x,), None, shape)


def unify(*operands: ValueLike) -> tuple[Value, ...]:
    """The operands as values of one type. At least one must be a Value already."""
    dtype = next(x.dtype for x in operands if isinstance(x, Value))
    values = tuple([x if isinstance(x, Value) else const(x, dtype) for x in operands])
    if any(value.dtype is not dtype for value in values):
        raise CompilerError(f"operands of different types: {values}")
    return values


def combine(op: str, dtype: DType, args: tuple[Value, ...], attr: Hashable = None) -> Value:
    """An elementwise node over `args`, with an explicit broadcast for each that needs one."""
    shape = args[0].shape
    if not all(is_shape(arg, shape) for arg in args):
        shape = common_shape([arg.shape for arg in args])
        args = tuple(broadcast(arg, shape) for arg in args)
    return node(op, dtype, args, attr, shape)


def elementwise(op: str, *operands: ValueLike, dtype: DType | None = None) -> Value:
    args = unify(*operands)
    return combine(op, dtype or args[0].dtype, args)
