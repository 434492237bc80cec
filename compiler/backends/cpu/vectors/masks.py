"""Partial vectors on the host: their masks, their loads and stores, and loops that end in one.

Only AVX-512 has masked accesses that are fast for every width of element. Elsewhere a load takes
all that lies within its buffer, and a store goes in pieces whose sizes are powers of two.
"""

import functools
from collections.abc import Callable

from compiler.backends.cpu.processor import Processor
from compiler.codegen.accumulators import pairwise
from compiler.codegen.emitter import Emitter, State
from compiler.codegen.function import Bundle, Lanes, llvm_type
from compiler.codegen.memory import Parts, address, read
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64, UINT64, DType, sized
from compiler.ir.machine import bitcast, convert, maximum, minimum, ne, popcount
from compiler.ir.value import Value, node


class MaskingEmitter(Emitter):
    """An emitter with arrays on the stack, and with masks of a register's first lanes."""

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self.processor = processor
        # For each mask, how many of the first lanes it has.
        self.mask_counts: dict[Value, Value] = {}

    def stack(self, dtype: DType, elements: int) -> Pointer:
        """A new array on the stack, which starts at a cache line."""
        name = self.fresh()
        self.scopes[0].lines.insert(
            0, f"  {name} = alloca [{elements * dtype.itemsize} x i8], align 64"
        )
        return Pointer(name, dtype)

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

    def count(self, mask: Value, lanes: Lanes) -> Value:
        """How many lanes are true."""
        counts = []
        for name in self.names(mask, lanes):
            bits = self.assign(
                f"bitcast {llvm_type(mask.dtype, lanes.width)} {name} to i{lanes.width}"
            )
            word = bits if lanes.width == 64 else self.assign(f"zext i{lanes.width} {bits} to i64")
            counts.append(popcount(self.register(INT64, [word])))
        return pairwise(counts, Value.__add__)

    def masked_load(
        self, pointer: Pointer, index: Value, lanes: Lanes, mask: Value, copy: int
    ) -> str:
        width, skip = lanes.width, copy * lanes.width
        start, parts = address(self, pointer, index, skip), Lanes(width * pointer.parts)
        vector = llvm_type(pointer.part, parts.width)
        if self.processor.has_avx512:
            operands = f"ptr align 1 {start}, {self._active(pointer, lanes, mask, copy)}"
            return self.assign(
                f"call {vector} @llvm.masked.load({operands}, {vector} zeroinitializer)"
            )
        source = self._loadable(pointer, index + skip, width)
        return self.assign(f"load {vector}, ptr {source.name}, align 1")

    def read_anywhere(self, pointer: Pointer, index: Value, lanes: Lanes) -> Parts:
        """Adjacent elements from any index. Those outside the buffer are 0, and are not touched."""
        source = self._loadable(pointer, index, lanes.total)
        # With a constant index, the address would be hoisted above its pointer.
        return read(self, source, self.register(INT64, ["0"]), lanes)

    def within(self, pointer: Pointer, index: Value) -> Value:
        """The index if it is in the buffer, and otherwise some other that is."""
        assert pointer.elements is not None
        last = bitcast(pointer.elements - 1, UINT64)
        return bitcast(minimum(bitcast(index, UINT64), last), INT64)

    def _loadable(self, pointer: Pointer, first: Value, count: int) -> Pointer:
        """A run of elements or, if it overhangs the buffer, a copy of it on the stack."""
        assert pointer.elements is not None
        elements = pointer.elements

        def as_number(name: str) -> State:
            return [self.register(INT64, [self.assign(f"ptrtoint ptr {name} to i64")])]

        def at_an_end() -> State:
            slot = self.stack(pointer.dtype, count)
            size = count * pointer.dtype.itemsize
            self.do(f"store <{size} x i8> zeroinitializer, ptr {slot.name}, align 1")
            start, stop = maximum(first, 0), minimum(first + count, elements)
            self.loop(
                start,
                stop,
                1,
                lambda at: self._copy(pointer, at, slot, at - first, 1),
                compact=True,
            )
            return as_number(slot.name)

        # As unsigned, a negative index is past the end too.
        is_outside = bitcast(first, UINT64) >= bitcast(maximum(elements - (count - 1), 0), UINT64)
        (start,) = self.when(
            is_outside, at_an_end, lambda: as_number(address(self, pointer, first)), likely=False
        )
        return Pointer(self.assign(f"inttoptr {self.typed(start)} to ptr"), pointer.dtype)

    def masked_store(
        self, pointer: Pointer, index: Value, value: str, lanes: Lanes, mask: Value, copy: int
    ) -> None:
        width, skip = lanes.width, copy * lanes.width
        start = address(self, pointer, index, skip)
        typed = f"{llvm_type(pointer.part, width * pointer.parts)} {value}"
        if self.processor.has_avx512:
            active = self._active(pointer, lanes, mask, copy)
            self.do(f"call void @llvm.masked.store({typed}, ptr align 1 {start}, {active})")
            return
        count = maximum(self.mask_counts[mask] - skip, 0)

        def in_pieces() -> None:
            slot = self.stack(pointer.dtype, width)
            self.do(f"store {typed}, ptr {slot.name}")
            for size in [width >> step for step in range(1, width.bit_length())]:
                done = count & -2 * size
                piece = functools.partial(
                    self._copy, slot, done, pointer, index + skip + done, size
                )
                self.when(ne(count & size, 0), piece)

        self.when(count < width, in_pieces, lambda: self.do(f"store {typed}, ptr {start}, align 1"))

    def _active(self, pointer: Pointer, lanes: Lanes, mask: Value, copy: int) -> str:
        """A masked access's operand, which has a lane for each part of a complex number."""
        if pointer.parts == 2:
            lanes = Lanes(2 * lanes.width, lanes.copies)
            mask = self.first_lanes(2 * self.mask_counts[mask], lanes)
        return f"<{lanes.width} x i1> {self.names(mask, lanes)[copy]}"

    def _copy(self, source: Pointer, at: Value, target: Pointer, to: Value, elements: int) -> None:
        kind = f"<{elements * source.dtype.itemsize} x i8>"
        loaded = self.assign(f"load {kind}, ptr {address(self, source, at)}, align 1")
        self.do(f"store {kind} {loaded}, ptr {address(self, target, to)}, align 1")

    def sweep(
        self,
        start: Value,
        stop: Value,
        lanes: Lanes,
        visit: Callable[..., State | None],
        state: State = (),
    ) -> State:
        """Write `state = visit(index, lanes, mask, *state)` over a range, in vectors.

        Whole vectors go first, and then masked ones. The state is one register wide. With one copy
        there is only the masked loop, for less code.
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
