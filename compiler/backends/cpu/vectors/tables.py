"""Table lookups on the host: a permute where the table fits two registers, and loads otherwise.

Gathers are slow on many processors. So tables that share an index are stored side by side, each
lane loads 16 bytes of its row, and a transpose gives several lookups at once.
"""

import collections
import hashlib
from collections.abc import Sequence

from compiler.codegen.emitter import Emitter
from compiler.codegen.function import Lanes, llvm_type
from compiler.codegen.instructions import constant
from compiler.codegen.memory import shuffle
from compiler.dtypes import UINT8, UINT32, DType
from compiler.ir.machine import convert
from compiler.ir.value import Value

_LOAD_BYTES = 16
# One register of AVX-512 holds this many bytes.
_BYTES = 64

Table = tuple[int, ...]


class Tables:
    """The constant tables of a nest's lookups, grouped by the index that they share."""

    def __init__(self, out: Emitter, lookups: Sequence[Value]) -> None:
        self._out = out
        groups: dict[object, list[Table]] = collections.defaultdict(list)
        for x in lookups:
            groups[x.args, x.dtype, len(x.attr)].append(x.attr)
        self._group = {
            (x.dtype, x.attr): tuple(groups[x.args, x.dtype, len(x.attr)]) for x in lookups
        }

    def permuted(self, value: Value, lanes: Lanes, intrinsic: str) -> list[str]:
        """A lookup in a table that fits two registers."""
        out, entries, dtype, width = self._out, value.attr, value.dtype, lanes.width
        vector, indices = llvm_type(dtype, width), llvm_type(dtype.signed, width)
        items = [_item(dtype, entries[i % len(entries)]) for i in range(2 * width)]
        low, high = (f"{vector} <{', '.join(half)}>" for half in (items[:width], items[width:]))
        return [
            out.assign(f"call {vector} {intrinsic}({low}, {indices} {index}, {high})")
            for index in out.names(convert(value.args[0], dtype.signed), lanes)
        ]

    def loaded(self, value: Value, lanes: Lanes) -> list[str]:
        """A lookup by a load for each lane, which also serves the tables beside this one."""
        out, dtype, group = self._out, value.dtype, self._group[value.dtype, value.attr]
        span = min(lanes.width, _LOAD_BYTES // dtype.itemsize)
        column = group.index(value.attr)
        first, key = column - column % span, (group, value.args, lanes)
        if (key, column) not in out.bound:
            rows = self._rows(value, group, lanes)
            copies = [
                self._transposed(dtype, rows[start : start + lanes.width], first, span)
                for start in range(0, lanes.total, lanes.width)
            ]
            for number, names in enumerate(zip(*copies, strict=True), first):
                out.bind((key, number), list(names), lanes.width)
        return list(out.bound[key, column].names)

    def _rows(self, value: Value, group: tuple[Table, ...], lanes: Lanes) -> Sequence[str]:
        """The address of each lane's row of a group of tables."""
        out, dtype, key = self._out, value.dtype, (group, value.args, lanes)
        if key not in out.bound:
            # A load may pass the end of its row, and so of the last one.
            entries = [*(x for row in zip(*group, strict=True) for x in row), *[0] * _LOAD_BYTES]
            items = ", ".join(_item(dtype, entry) for entry in entries)
            table = f"@table_{hashlib.sha256(items.encode()).hexdigest()[:12]}"
            array = f"[{len(entries)} x {llvm_type(dtype)}] [{items}]"
            out.globals[table] = f"{table} = internal constant {array}, align 64"
            starts = (convert(value.args[0], UINT32) & len(value.attr) - 1) * len(group)
            each = [
                shuffle(out, UINT32, lanes.width, [name], [lane]) if lanes.width > 1 else name
                for name in out.names(starts, lanes)
                for lane in range(lanes.width)
            ]
            places = [out.assign(f"zext i32 {name} to i64") for name in each]
            step = f"getelementptr {llvm_type(dtype)}, ptr {table}, i64"
            out.bind(key, [out.assign(f"{step} {place}") for place in places], 1)
        return out.bound[key].names

    def _transposed(self, dtype: DType, rows: Sequence[str], first: int, span: int) -> list[str]:
        """`span` columns from `first` on. No shuffle leaves its 16 bytes, which keeps it cheap."""
        out, width = self._out, len(rows)

        def joined(addresses: Sequence[str]) -> str:
            if half := len(addresses) // 2:
                halves = joined(addresses[:half]), joined(addresses[half:])
                return shuffle(out, dtype, half * span, halves, range(2 * half * span))
            at = out.assign(f"getelementptr {llvm_type(dtype)}, ptr {addresses[0]}, i64 {first}")
            return out.assign(
                f"load {llvm_type(dtype, span)}, ptr {at}, align 1, !invariant.load !{{}}"
            )

        names = [joined(rows[start::span]) for start in range(span)]
        evens = [
            block + side + lane
            for block in range(0, width, span)
            for side in (0, width)
            for lane in range(0, span, 2)
        ]
        for _ in range(span.bit_length() - 1):
            names = [
                shuffle(out, dtype, width, pair, [pick + odd for pick in evens])
                for odd in (0, 1)
                for pair in zip(names[::2], names[1::2], strict=True)
            ]
        return names


def _item(dtype: DType, entry: int) -> str:
    return f"{llvm_type(dtype)} {constant(dtype, entry)}"


def permuted_bytes(out: Emitter, table: list[str], indices: list[str], width: int) -> list[str]:
    """Look bytes up in a table of 256, which is held in four registers.

    `indices` are registers of `width` bytes each, which together fit one whole register.
    """
    joined, size = list(indices), width
    while size < _BYTES:
        pairs = [joined[at : at + 2] for at in range(0, len(joined), 2)]
        joined, size = [shuffle(out, UINT8, size, x, range(2 * size)) for x in pairs], 2 * size
    vector, (index,) = llvm_type(UINT8, _BYTES), joined
    low, high = (
        out.assign(
            f"call {vector} @llvm.x86.avx512.vpermi2var.qi.512("
            f"{vector} {first}, {vector} {index}, {vector} {second})"
        )
        for first, second in (table[:2], table[2:])
    )
    is_high = out.assign(f"icmp slt {vector} {index}, zeroinitializer")
    found = out.assign(f"select <{_BYTES} x i1> {is_high}, {vector} {high}, {vector} {low}")
    starts = range(0, len(indices) * width, width)
    return [shuffle(out, UINT8, _BYTES, [found], range(at, at + width)) for at in starts]
