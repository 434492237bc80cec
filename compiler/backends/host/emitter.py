"""The host's side of emission: masks, permutes, stack memory and vector forms of slow ops."""

import hashlib
from collections.abc import Callable, Sequence

from compiler.backends.emitter import Emitter, State
from compiler.backends.function import Bundle, Lanes, llvm_type
from compiler.backends.host.processor import Processor
from compiler.backends.instructions import constant
from compiler.backends.memory import Pointer, address, shuffle
from compiler.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType, sized
from compiler.ir.machine import bitcast, convert, maximum, minimum
from compiler.ir.value import Value, node
from compiler.math.conversion import round_to_bfloat16, widen_bfloat16

_CACHE_LINE = 64
_SUFFIXES = {"float": "ps", "double": "pd", "i8": "qi", "i16": "hi", "i32": "d", "i64": "q"}


class HostEmitter(Emitter):
    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self.processor = processor
        self.mask_counts: dict[Value, Value] = {}

    def legal(self, value: Value) -> Value | None:
        match value:
            case Value("convert", (x,)) if BFLOAT16 in (x.dtype, value.dtype):
                return widen_bfloat16(x) if x.dtype is BFLOAT16 else round_to_bfloat16(x)
            case Value("div", (x, y)) if (
                x.dtype.is_integer and x.dtype.bits < 64 and y.op != "const"
            ):
                # No vector unit divides integers. A float this wide truncates to the same quotient.
                wide, whole = (FLOAT32, INT32) if x.dtype.bits < 32 else (FLOAT64, x.dtype)
                return convert(convert(convert(x, wide) / convert(y, wide), whole), x.dtype)
        return None

    def instruction(self, value: Value, operands: list[str], width: int) -> str:
        bits = value.dtype.bits * width
        is_float_extreme = value.op in ("max", "min") and value.dtype.kind == "float"
        if not (is_float_extreme and self.processor.has_avx512 and bits in (128, 256, 512)):
            return super().instruction(value, operands, width)
        # vrange orders the zeros itself, which leaves only NaN to mend: half of LLVM's sequence.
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
        entries, dtype, width = value.attr, value.dtype, lanes.width
        if not (
            self.processor.has_avx512 and dtype.bits * width == 512 and len(entries) <= 2 * width
        ):
            return self._gather(value, lanes)
        vector, indices = llvm_type(dtype, width), llvm_type(dtype.signed, width)
        items = [
            f"{llvm_type(dtype)} {constant(dtype, entries[i % len(entries)])}"
            for i in range(2 * width)
        ]
        low, high = (f"{vector} <{', '.join(half)}>" for half in (items[:width], items[width:]))
        permute = f"@llvm.x86.avx512.vpermi2var.{_SUFFIXES[llvm_type(dtype)]}.512"
        return [
            self.assign(f"call {vector} {permute}({low}, {indices} {index}, {high})")
            for index in self.names(convert(value.args[0], dtype.signed), lanes)
        ]

    def _gather(self, value: Value, lanes: Lanes) -> list[str]:
        entries, element, width = value.attr, llvm_type(value.dtype), lanes.width
        items = ", ".join(f"{element} {constant(value.dtype, entry)}" for entry in entries)
        table = f"@table_{hashlib.sha256(items.encode()).hexdigest()[:12]}"
        self.globals[table] = f"{table} = internal constant [{len(entries)} x {element}] [{items}]"
        vector, names = llvm_type(value.dtype, width), []
        for index in self.names(convert(value.args[0], UINT32) & len(entries) - 1, lanes):
            at = self.assign(
                f"getelementptr {element}, ptr {table}, {llvm_type(INT32, width)} {index}"
            )
            operands = f"<{width} x ptr> {at}, <{width} x i1> splat (i1 1), {vector} poison"
            gather = f"call {vector} @llvm.masked.gather({operands})"
            names.append(self.assign(gather if width > 1 else f"load {element}, ptr {at}"))
        return names

    def lane_numbers(self, lanes: Lanes, dtype: DType) -> Value:
        element, width = llvm_type(dtype), lanes.width
        copies = [range(start, start + width) for start in range(0, lanes.total, width)]
        names = [f"<{', '.join(f'{element} {lane}' for lane in copy)}>" for copy in copies]
        numbers = node("register", dtype, (), lanes)
        # Constants need no instruction, so they belong to no scope.
        self.bound[numbers] = Bundle(tuple(names), width, depth=0)
        return numbers

    def first_lanes(self, count: Value, lanes: Lanes) -> Value:
        """A mask of the first `count` lanes, for any `count`."""
        fitting = 8 * self.processor.vector_bytes // lanes.width
        dtype = sized("signed", min(32, max(8 if lanes.total < 128 else 16, fitting)))
        bounded = convert(maximum(minimum(count, lanes.total), 0), dtype)
        mask = self.lane_numbers(lanes, dtype) < bounded
        self.mask_counts[mask] = count
        return mask

    def mask_of_parts(self, mask: Value, lanes: Lanes) -> list[str]:
        doubled = Lanes(2 * lanes.width, lanes.copies)
        return self.names(self.first_lanes(2 * self.mask_counts[mask], doubled), doubled)

    def pick(self, value: Value, width: int, picks: Sequence[int]) -> Value:
        """Lanes of a one-register value, by constant numbers."""
        name = shuffle(self, value.dtype, width, self.names(value, Lanes(width)), picks)
        return self.register(value.dtype, [name], len(picks))

    def permute(self, value: Value, picks: Value, lanes: Lanes) -> Value:
        """Lanes of a one-register value, by run-time numbers. LLVM makes this one instruction."""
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

    def stack(self, dtype: DType, elements: int) -> Pointer:
        name = self.fresh()
        self.scopes[0].lines.insert(
            0, f"  {name} = alloca [{elements * dtype.itemsize} x i8], align 64"
        )
        return Pointer(name, dtype)

    def prefetch(self, pointer: Pointer, index: Value, elements: int) -> None:
        """Start fetching a run of elements. The address need not be valid."""
        for skip in range(0, elements, _CACHE_LINE // pointer.dtype.itemsize):
            line = address(self, pointer, index, skip)
            self.do(f"call void @llvm.prefetch(ptr {line}, i32 0, i32 2, i32 1)")

    def sweep(
        self,
        start: Value,
        stop: Value,
        lanes: Lanes,
        visit: Callable[..., State | None],
        state: State = (),
    ) -> State:
        """`state = visit(index, lanes, mask, *state)` over a range: whole, then masked at the end.

        The state is one register wide. With one copy there is only the masked loop, for less code.
        """
        single = lanes.single
        if lanes.copies > 1:
            whole_end = start + (stop - start & -lanes.total)
            state = self.loop(
                start,
                whole_end,
                lanes.total,
                lambda i, *s: visit(i, lanes, None, *s),
                state,
                single,
            )
            start = whole_end

        def masked(index: Value, *state: Value) -> State | None:
            return visit(index, single, self.first_lanes(stop - index, single), *state)

        return self.loop(start, stop, single.total, masked, state, single)
