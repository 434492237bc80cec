"""Matrices of weights that have 2, 4 or 8 bits each, and products whose kernels unpack them.

A weight is `(code - zero) * scale`. Each block of steps along a column's depth has a scale and a
zero point of its own. Codes lie side by side along the depth, the first in a byte's lowest bits.
"""

from collections.abc import Hashable
from typing import NamedTuple

from compiler.dtypes import HALF
from compiler.ir.hlo.movement import narrowed
from compiler.ir.hlo.tensor import cast
from compiler.ir.value import Value, node

WORD_BITS = 32
# Every block is a multiple of this many steps, and so is whole words.
LEAST_BLOCK = 16


class Codes(NamedTuple):
    """The attribute of a `custom_dot` whose operands are `a`, codes, scales and any zero points."""

    bits: int
    block: int
    # The zero point of every block, if there is no tensor of them.
    zero: int

    @property
    def group(self) -> int:
        """As for `Panels`: an instruction multiplies one step of the depth."""
        return 1

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def block_words(self) -> int:
        return self.block // self.per_word


def custom_dot(a: Value, buffers: list[Value], layout: Hashable, columns: int) -> Value:
    """The matrix `a` times one that a kernel finds in these buffers, which it is given whole."""
    return node("custom_dot", a.dtype, (a, *buffers), layout, (a.shape[0], columns))


def as_given(parameter: Value) -> Value:
    """Scales or zero points in the type that they were widened from, so that they stay small."""
    half = narrowed(parameter, HALF)
    return parameter if half is None else half


def weight_of(product: Value, loads: tuple[Value, ...]) -> Value:
    """The right operand of a `custom_dot` in a nest, from the loads of its buffers."""
    if not isinstance(product.attr, Codes):
        return loads[0]
    codes, *parameters = loads
    operands = codes, *(cast(x, product.dtype) for x in parameters)
    return node("dequantise", product.dtype, operands, product.attr)
