"""Marks the products that a request's precision allows to be less exact.

Only the `dot`s in the definition of a product op, such as MatMul or Conv2D, are marked. Those of a
Fourier transform or a solver stay as they are, because those ops state bounds of their own.
"""

from collections.abc import Callable, Sequence

from compiler.dtypes import FLOAT32, HALF, INT8, UINT8
from compiler.ir.hlo.movement import narrowed
from compiler.ir.hlo.tensor import dot
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, node
from compiler.request import Precision

# A product of these is exact in float32, and a device multiplies them as they are.
_NARROW = (*HALF, INT8, UINT8)
_EXACT = "exact"


def exact(factor: Value) -> Value:
    """In `tf`, an operand that keeps its product at the highest precision."""
    if factor.dtype is not FLOAT32:
        return factor
    return node("implicit_cast", factor.dtype, (factor,), _EXACT, factor.shape)


class Permission:
    """Gives a precision to the products of one program's ops, taken in order.

    `convolution` is a backend's less exact definition of Conv2D, which may give None.
    """

    def __init__(self, precision: Precision, convolution: Callable[..., Value | None]) -> None:
        self._precision, self._convolution = precision, convolution
        self._earlier: set[Value] = set()

    def applied(self, op: Value, operands: Sequence[Value], result: Value) -> Value:
        """A product op's definition, with the precision on each of its own products."""
        if self._precision == "highest" or op.dtype is not FLOAT32 or not result.size:
            return result
        if any(x.op == "implicit_cast" and x.attr == _EXACT for x in op.args):
            return result
        if all(narrowed(x, _NARROW) is not None for x in operands):
            return result
        if op.op == "Conv2D":
            quicker = self._convolution(*operands, **dict(op.attr))
            result = result if quicker is None else quicker
        # A definition may reach past an operand, as when it merges two reshapes.
        self._earlier.update(walk(operands, self._earlier))
        new: dict[Value, Value] = {}
        for x in walk([result], self._earlier):
            args = tuple([new.get(arg, arg) for arg in x.args])
            new[x] = dot(args[0], args[1], self._precision) if x.op == "dot" else x.with_args(args)
        return new.get(result, result)
