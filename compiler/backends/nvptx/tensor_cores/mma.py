"""The tensor cores' `mma.sync`, after the PTX ISA's "Matrix Fragments".

Every operand is made of fragments, each one register in every thread of a warp. A fragment holds 8
rows of A, or 8 columns of B, by 16 bytes of the depth: thread t has word t % 4 of line t // 4. One
of each gives 8 by 8 sums, of which thread t has columns 2 (t % 4) and the next, in row t // 4.
"""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends.nvptx.emitter import PtxEmitter
from compiler.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32, DType
from compiler.ir.machine import bitcast, convert
from compiler.ir.value import Value, const
from compiler.request import Precision

# A fragment's rows or columns, and the bytes of the depth in one step: two fragments.
LINES, STEP_BYTES = 8, 32

# Fragments by their line, then by their depth.
Fragments = Sequence[Sequence[Value]]

_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", INT8: "s8", UINT8: "u8"}


class TensorCore(NamedTuple):
    """The instruction for two types of operand."""

    a: DType
    b: DType
    # From sm_80 on, one instruction takes a whole step, and copies to shared memory need no wait.
    is_ampere: bool

    @classmethod
    def of(
        cls, a: DType, b: DType, sums: DType, capability: int, precision: Precision = "highest"
    ) -> "TensorCore | None":
        """The instruction for these types, or None if there is none that is exact enough.

        Every product must be exact, unless the precision lets float32 become TF32.
        """
        if {a, b} <= {INT8, UINT8}:
            fits = sums.is_integer and sums.bits <= INT32.bits
        elif a is b is sums is FLOAT32:
            fits = precision != "highest" and capability >= 80
        else:
            is_known = a is FLOAT16 or (a is BFLOAT16 and capability >= 80)
            fits = is_known and a is b and sums is FLOAT32
        return cls(a, b, capability >= 80) if fits else None

    @property
    def sums(self) -> DType:
        return INT32 if self.a.is_integer else FLOAT32

    @property
    def types(self) -> str:
        """The types of the sums, A and B, as an instruction spells them."""
        return f"{'s32' if self.a.is_integer else 'f32'}.{_NAMES[self.a]}.{_NAMES[self.b]}"

    def rounded(self, out: PtxEmitter, fragments: Fragments) -> Fragments:
        """Round float32 fragments to TF32. The tensor cores would truncate, at twice the error."""
        if self.a is not FLOAT32:
            return fragments
        text = f"cvt.{'rn' if out.capability >= 90 else 'rna'}.tf32.f32 $0, $1;"
        return [
            [out.assembly(text, [UINT32], [bitcast(word, FLOAT32)])[0] for word in line]
            for line in fragments
        ]

    def multiply(
        self, out: PtxEmitter, a: Fragments, b: Sequence[Value], sums: Sequence[Value] = ()
    ) -> list[Value]:
        """Add 16 rows times 8 columns to a thread's four sums: two of the upper rows, two below."""
        sums, (upper, lower) = list(sums or [const(0, self.sums)] * 4), a
        if self.is_ampere:
            for at in range(0, len(b), 2):
                rows = [upper[at], lower[at], upper[at + 1], lower[at + 1]]
                sums = self._mma(out, rows, b[at : at + 2], sums)
            return sums
        for above, below, column in zip(upper, lower, b, strict=True):
            if self.a.is_integer:
                halves = ([above], sums[:2]), ([below], sums[2:])
                sums = [x for row, own in halves for x in self._mma(out, row, [column], own)]
            else:
                sums = self._mma(out, [above, below], [column], sums)
        return sums

    def _mma(
        self, out: PtxEmitter, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        shape = f"m{4 * len(sums)}n8k{16 * len(b) // self.a.itemsize}"
        numbers = iter(range(2 * len(sums) + len(a) + len(b)))
        operands = ", ".join(
            "{" + ", ".join(f"${next(numbers)}" for _ in group) + "}"
            for group in (sums, a, b, sums)
        )
        text = f"mma.sync.aligned.{shape}.row.col.{self.types}.{self.types[:3]} {operands};"
        return out.assembly(text, [self.sums] * len(sums), [*a, *b, *sums])

    def pack(self, out: PtxEmitter, low: Value, high: Value) -> Value:
        """Two float32 values, rounded, as a word of a fragment of A."""
        if self.is_ampere:
            text = f"cvt.rn.{_NAMES[self.a]}x2.f32 $0, $1, $2;"
            return out.assembly(text, [UINT32], [high, low])[0]
        words = [convert(bitcast(convert(x, self.a), self.a.unsigned), UINT32) for x in (low, high)]
        return words[0] | words[1] << 16
