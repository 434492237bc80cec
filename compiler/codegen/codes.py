"""Unpacking quantised weights in registers, the same way on both targets.

A code is a weight of a few bits. Several share a 32-bit word, and each block of them has a scale
and perhaps a zero point.
"""

from compiler.codegen.body import KernelBody, Out
from compiler.codegen.pointer import Pointer
from compiler.dtypes import FLOAT32, UINT32
from compiler.ir.hlo.codes import Codes
from compiler.ir.loops import accesses_under
from compiler.ir.machine import bitcast
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value, const, to_bits

# A code is taken from where it lies in one half of its word, which is within a float's fraction.
_HALF_WORD = 16


class BufferOperand:
    """An operand of a `custom_dot`: a buffer, and how its elements are widened."""

    def __init__(self, body: KernelBody[Out], value: Value) -> None:
        (access,) = accesses_under([value])
        self.pointer: Pointer = body.pointers[access.slot]
        self._value = value

    def widened(self, loaded: Value) -> Value:
        loads = {x: loaded for x in walk([self._value]) if x.op == "load"}
        return substitute([self._value], loads)[0]


class Unpacker:
    """The buffers of a product's quantised weights: their words, scales and any zero points."""

    def __init__(self, body: KernelBody[Out]) -> None:
        weight = body.nest.find("dequantise")[0]
        codes, *self.parameters = (BufferOperand(body, x) for x in weight.args)
        self.format: Codes = weight.attr
        self.words = codes.pointer._replace(dtype=UINT32)

    def centred(self, word: Value, number: int, zero: Value | None) -> Value:
        """One of a word's codes less its zero point, as a float32.

        The code is masked where it lies, under the exponent that makes its lowest bit count as 1.
        That is one instruction on most processors, where a shift and a conversion are three.
        """
        half, place = divmod(number * self.format.bits, _HALF_WORD)
        mask, offset = (1 << self.format.bits) - 1 << place, 2.0 ** (23 - place)
        masked = (word >> _HALF_WORD if half else word) & mask
        biased = bitcast(masked | const(to_bits(offset, FLOAT32), UINT32), FLOAT32)
        return biased - (offset + self.format.zero) if zero is None else biased - offset - zero
