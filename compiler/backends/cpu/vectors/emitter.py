"""The host's side of emission: permutes, prefetching and vector forms of slow ops."""

from collections.abc import Callable, Sequence

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.vectors.masks import MaskingEmitter
from compiler.backends.cpu.vectors.tables import Tables, permuted_bytes
from compiler.codegen.function import UNIFORM, Lanes, llvm_type
from compiler.codegen.memory import Parts, address, read, shuffle
from compiler.codegen.pointer import Pointer
from compiler.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT16, UINT64
from compiler.ir.loops import Nest
from compiler.ir.machine import bitcast, convert, eq, select
from compiler.ir.serial import SerialNest
from compiler.ir.value import Value, const, node
from compiler.math.conversion import round_to_bfloat16, widen_bfloat16
from compiler.math.floats import scaled_by

CACHE_LINE = 64
# The fewest lanes that a vector is narrowed to.
LEAST_WIDTH = 4
# The attribute of a `convert` to bfloat16 by AVX-512's instruction, which makes subnormals 0.
FLUSHING = "flushing"
_SUFFIXES = {"float": "ps", "double": "pd", "i8": "qi", "i16": "hi", "i32": "d", "i64": "q"}


def _bounded(x: Value, bound: Value, is_floor: bool) -> Value:
    """The maximum or minimum of `x` and a constant, in a form that is one x86 instruction.

    It keeps a NaN in `x`. The comparison is inclusive only where the bound must replace the zero of
    the other sign.
    """
    replaces_zero = bound.number == 0 and (bound.attr == 0) == is_floor
    low, high = (x, bound) if is_floor else (bound, x)
    return select(low <= high if replaces_zero else low < high, bound, x)


class CpuEmitter(MaskingEmitter):
    def __init__(self, processor: Processor, nest: Nest | SerialNest) -> None:
        super().__init__(processor)
        self._tables = Tables(self, nest.find("lookup"))
        # LLVM's optimiser, which serial nests go through, does better with plain arithmetic.
        self._scales = processor.has_avx512 and isinstance(nest, Nest)

    def legal(self, value: Value) -> Value | None:
        match value:
            case Value("convert") if value.attr == FLUSHING:
                return None
            case Value("convert", (x,)) if BFLOAT16 in (x.dtype, value.dtype):
                return widen_bfloat16(x) if x.dtype is BFLOAT16 else round_to_bfloat16(x)
            case Value("div", (x, y)) if (
                x.dtype.is_integer and x.dtype.bits < 64 and y.op != "const"
            ):
                # No vector unit divides integers. A float this wide truncates to the same quotient.
                wide, whole = (FLOAT32, INT32) if x.dtype.bits < 32 else (FLOAT64, x.dtype)
                return convert(convert(convert(x, wide) / convert(y, wide), whole), x.dtype)
            case Value("mul") if self._scales and (parts := scaled_by(value)):
                return node("scale", value.dtype, parts)
            case Value("max" | "min", (x, Value("const") as y)) if (
                self.processor.is_x86 and x.dtype.kind == "float" and y.number == y.number
            ):
                return _bounded(x, y, is_floor=value.op == "max")
        return None

    def instruction(self, value: Value, operands: list[str], width: int) -> str:
        if value.op == "convert" and value.attr == FLUSHING:
            halves = "bfloat" if width == 1 else f"<{width} x bfloat>"
            narrow = self.assign(f"fptrunc {llvm_type(FLOAT32, width)} {operands[0]} to {halves}")
            return self.assign(f"bitcast {halves} {narrow} to {llvm_type(BFLOAT16, width)}")
        bits = value.dtype.bits * width
        if value.op == "scale":
            return self._scaled(value, operands, width)
        if value.op in ("max", "min") and value.dtype.kind == "float" and bits in (128, 256, 512):
            if self.processor.has_avx512:
                return self._extreme_by_range(value, operands, width)
            if self.processor.is_x86 and bits < 512:
                return self._extreme_both_ways(value, operands, width)
        return super().instruction(value, operands, width)

    def _scaled(self, value: Value, operands: list[str], width: int) -> str:
        """x * 2^n in one instruction, which takes 128 to 512 bits."""
        dtype, whole = value.dtype, max(width, 128 // value.dtype.bits)
        vector, bits = llvm_type(dtype, whole), dtype.bits * whole
        if bits > 512:
            half = width // 2
            halves = [
                self._scaled(value, [shuffle(self, dtype, width, [x], own) for x in operands], half)
                for own in (range(half), range(half, width))
            ]
            return shuffle(self, dtype, half, halves, range(width))
        if width == 1:
            operands = [self._splat(dtype, x, whole) for x in operands]
        elif width < whole:
            operands = [shuffle(self, dtype, width, [x], [*range(width)] * 2) for x in operands]
        name = f"@llvm.x86.avx512.mask.scalef.{_SUFFIXES[llvm_type(dtype)]}.{bits}"
        listed = ", ".join(f"{vector} {x}" for x in (*operands, "poison"))
        rounding = ", i32 4" * (bits == 512)
        found = self.assign(f"call {vector} {name}({listed}, i{max(8, whole)} -1{rounding})")
        return found if width == whole else shuffle(self, dtype, whole, [found], range(width))

    def _extreme_both_ways(self, value: Value, operands: list[str], width: int) -> str:
        """IEEE 754's maximum or minimum, without AVX-512.

        x86 gives its second operand for zeros and NaN, so the results of both orders are joined
        bitwise.
        """
        vector, words = llvm_type(value.dtype, width), llvm_type(value.dtype.signed, width)
        family = "avx" if value.dtype.bits * width == 256 else "sse" if width == 4 else "sse2"
        name = f"@llvm.x86.{family}.{value.op}.{_SUFFIXES[llvm_type(value.dtype)]}"
        name += ".256" * (family == "avx")
        one, other = (
            self.assign(f"bitcast {vector} {call} to {words}")
            for x, y in (operands, operands[::-1])
            for call in [self.assign(f"call {vector} {name}({vector} {x}, {vector} {y})")]
        )
        joined = self.assign(f"{'or' if value.op == 'min' else 'and'} {words} {one}, {other}")
        if value.op == "max":
            unordered = self.assign(f"fcmp uno {vector} {', '.join(operands)}")
            ones = self.assign(f"sext <{width} x i1> {unordered} to {words}")
            joined = self.assign(f"or {words} {joined}, {ones}")
        return self.assign(f"bitcast {words} {joined} to {vector}")

    def _extreme_by_range(self, value: Value, operands: list[str], width: int) -> str:
        """IEEE 754's maximum or minimum, by AVX-512's vrange.

        That orders the zeros itself and leaves only NaN to handle, which is half of LLVM's
        sequence.
        """
        bits = value.dtype.bits * width
        (x, y), vector = operands, llvm_type(value.dtype, width)
        name = f"@llvm.x86.avx512.mask.range.{_SUFFIXES[llvm_type(value.dtype)]}.{bits}"
        control = f"i32 {4 + (value.op == 'max')}, {vector} poison, i{max(8, width)} -1"
        rounding = ", i32 4" * (bits == 512)
        extreme = self.assign(
            f"call {vector} {name}({vector} {x}, {vector} {y}, {control}{rounding})"
        )
        unordered, nan = (self.assign(f"{op} {vector} {x}, {y}") for op in ("fcmp uno", "fadd"))
        return self.assign(f"select <{width} x i1> {unordered}, {vector} {nan}, {vector} {extreme}")

    def quotient(self, index: Value, divisor: str) -> Value:
        return bitcast(bitcast(index, UINT64) / bitcast(self.arguments[divisor], UINT64), INT64)

    def lookup(self, value: Value, lanes: Lanes) -> list[str]:
        fills_register = self.processor.has_avx512 and value.dtype.bits * lanes.width == 512
        if not fills_register or len(value.attr) > 2 * lanes.width:
            return self._tables.loaded(value, lanes)
        permute = f"@llvm.x86.avx512.vpermi2var.{_SUFFIXES[llvm_type(value.dtype)]}.512"
        return self._tables.permuted(value, lanes, permute)

    def byte_lookup(self, table: Pointer, index: Value) -> Value:
        lanes = self.lanes_of(index)
        if lanes == UNIFORM:
            return read(self, table, convert(bitcast(index, UINT8), INT64))[0]
        quarters = Lanes(CACHE_LINE, 4)
        registers = self.names(read(self, table, const(0, INT64), quarters)[0], quarters)
        names, together = self.names(index, lanes), CACHE_LINE // lanes.width
        with self.hoisted(self.depth_of(index)):
            found = [
                name
                for first in range(0, len(names), together)
                for name in permuted_bytes(self, registers, names[first:][:together], lanes.width)
            ]
            return self.register(table.dtype, found, lanes.width)

    def pick(self, value: Value, width: int, picks: Sequence[int]) -> Value:
        """Lanes of a one-register value, by constant numbers."""
        name = shuffle(self, value.dtype, width, self.names(value, Lanes(width)), picks)
        return self.register(value.dtype, [name], len(picks))

    def merged_lanes(
        self, values: Parts, width: int, merge: Callable[[Parts, Parts], Parts]
    ) -> Parts:
        """One-register values, each with all its lanes merged into one."""
        for distance in [width >> step for step in range(1, width.bit_length())]:
            lanes = range(max(distance, min(width, LEAST_WIDTH)))
            halves = (lanes, [lane ^ distance for lane in lanes])
            values = merge(*([self.pick(x, width, half) for x in values] for half in halves))
            width = len(lanes)
        return [self.pick(value, width, [0]) for value in values]

    def column(self, value: Value, rows: Lanes, column: int) -> Value:
        """One column of registers that hold `rows.width` rows of `rows.copies` elements."""
        names, dtype, width = self.names(value, rows), value.dtype, rows.width
        while len(names) % 2 == 0:
            alternate = range(column % 2, 2 * width, 2)
            pairs = zip(names[::2], names[1::2], strict=True)
            names = [shuffle(self, dtype, width, pair, alternate) for pair in pairs]
            column //= 2
        # With an odd length no two rows have the column in the same lane, so blends collect it.
        places, blended = range(column, len(names) * width, len(names)), names[0]
        for copy, name in enumerate(names[1:], 1):
            picks = [lane + width * (copy * width + lane in places) for lane in range(width)]
            blended = shuffle(self, dtype, width, [blended, name], picks)
        ordered = shuffle(self, dtype, width, [blended], [place % width for place in places])
        return self.register(dtype, [ordered], width)

    def permute(self, value: Value, picks: Value, lanes: Lanes) -> Value:
        """Lanes of a one-register value, by run-time numbers. LLVM makes this one instruction."""
        if value.dtype is FLOAT16:  # LLVM would move halves one at a time.
            return bitcast(self.permute(bitcast(value, UINT16), picks, lanes), FLOAT16)
        picks = convert(picks, value.dtype.unsigned) & lanes.width - 1
        vector, index = llvm_type(value.dtype, lanes.width), llvm_type(picks.dtype)
        with self.hoisted(self.depth_of(value, picks)):
            (source,), (numbers,) = self.names(value, lanes), self.names(picks, lanes)
            result = "poison"
            for lane in range(lanes.width):
                number = shuffle(self, picks.dtype, lanes.width, [numbers], [lane])
                picked = self.assign(f"extractelement {vector} {source}, {index} {number}")
                element = f"{llvm_type(value.dtype)} {picked}"
                result = self.assign(f"insertelement {vector} {result}, {element}, i32 {lane}")
            return self.register(value.dtype, [result], lanes.width)

    def transposed(self, registers: Sequence[Value]) -> list[Value]:
        """A square of registers, with lane i of register j as lane j of register i."""
        width, dtype = len(registers), registers[0].dtype
        words = dtype.unsigned if dtype is FLOAT16 else dtype  # LLVM moves halves one at a time.
        names = [self.names(bitcast(x, words), Lanes(width))[0] for x in registers]
        for _ in range(width.bit_length() - 1):
            names = [
                shuffle(self, words, width, pair, range(odd, 2 * width, 2))
                for odd in (0, 1)
                for pair in zip(names[::2], names[1::2], strict=True)
            ]
        return [bitcast(self.register(words, [name], width), dtype) for name in names]

    def stream(self, pointer: Pointer, store: str, size: int) -> None:
        def bypass(alignment: int) -> None:
            self.do(f"{store}, align {min(alignment, size)}, !nontemporal !{{i32 1}}")

        if not self.processor.is_exported:
            bypass(CACHE_LINE)
            return
        # malloc aligns to 16 bytes, which is the narrowest vector that can bypass the cache.
        start = self.register(INT64, [self.assign(f"ptrtoint ptr {pointer.name} to i64")])

        def in_parts() -> None:
            self.when(eq(start & 15, 0), lambda: bypass(16), lambda: self.do(f"{store}, align 1"))

        self.when(eq(start & (CACHE_LINE - 1), 0), lambda: bypass(CACHE_LINE), in_parts)

    def prefetch(
        self,
        pointer: Pointer,
        index: Value,
        elements: int,
        soon: bool = False,
        to_write: bool = False,
    ) -> None:
        """Prefetch a run of elements, to the nearest cache if they are wanted `soon`.

        The address may lie outside the buffer.
        """
        for skip in range(0, elements, CACHE_LINE // pointer.dtype.itemsize):
            line = address(self, pointer, index, skip)
            self.do(
                f"call void @llvm.prefetch(ptr {line}, i32 {to_write:d}, i32 {2 + soon}, i32 1)"
            )
