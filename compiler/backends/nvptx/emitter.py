"""The GPU's side of emission: thread numbers, shared memory, shuffles and index division."""

from collections.abc import Sequence

from compiler.backends.nvptx.fast_path import fast_path
from compiler.codegen.emitter import Emitter, State
from compiler.codegen.function import UNIFORM, Lanes, llvm_type
from compiler.codegen.instructions import constant
from compiler.codegen.pointer import Pointer
from compiler.dtypes import BFLOAT16, BOOLEAN, FLOAT32, UINT32, UINT64, DType
from compiler.ir.control import eager_operands
from compiler.ir.machine import bitcast, convert, mul_high
from compiler.ir.rewrite import walk
from compiler.ir.value import Value
from compiler.math.conversion import round_to_bfloat16, widen_bfloat16
from compiler.math.floats import bits_of, sign_mask

GLOBAL = "addrspace(1)"
SHARED = "addrspace(3)"
# The area of shared memory that a launch may supply.
TILES = "tiles"

# Past this many instructions over all lanes, a body is written once, in a loop over the lanes.
# Assembling takes time in proportion to the PTX, and a long body hides the loop's own cost.
_LONGEST_UNROLLED = 900
# The kinds of register in inline assembly, where that is not a word's.
_CONSTRAINTS = {BOOLEAN: "b", FLOAT32: "f", UINT64: "l"}


class PtxEmitter(Emitter):
    def __init__(self, entry: str, capability: int, dynamic_bytes: int = 0) -> None:
        super().__init__()
        self.entry = entry
        self.capability = capability
        self._dynamic_bytes = dynamic_bytes
        self._shared_bytes: dict[str, int] = {}
        # For each dtype, where each table starts in the one array that holds them all.
        self._tables: dict[DType, dict[tuple[int, ...], int]] = {}

    def legal(self, value: Value) -> Value | None:
        match value:
            case Value("convert", (x,)) if x.dtype is BFLOAT16:
                return widen_bfloat16(x)
            case Value("convert", (x,)) if value.dtype is BFLOAT16 and self.capability < 80:
                return round_to_bfloat16(x)
            case Value("copysign", (x, Value("convert") as y)):
                # LLVM would take the sign from the narrow value, at four instructions more.
                sign = sign_mask(x.dtype)
                return bitcast(bits_of(x) & sign - 1 | bits_of(y) & sign, x.dtype)
        return None

    def instruction(self, value: Value, operands: list[str], width: int) -> str:
        if value.op == "convert" and value.dtype is BFLOAT16:
            rounded = self.assign(f"call bfloat @llvm.nvvm.f2bf16.rn(float {operands[0]})")
            return self.assign(f"bitcast bfloat {rounded} to i16")
        return super().instruction(value, operands, width)

    def lookup(self, value: Value, lanes: Lanes) -> list[str]:
        """Load from a constant table. Lookups by one index differ only in the load's offset."""
        dtype, starts = value.dtype, self._tables.setdefault(value.dtype, {})
        symbol, element = f"@{self.entry}_{dtype}_tables", llvm_type(dtype)
        if value.attr not in starts:
            starts[value.attr] = sum(map(len, starts))
            items = [f"{element} {constant(dtype, entry)}" for table in starts for entry in table]
            array = f"[{len(items)} x {element}] [{', '.join(items)}]"
            self.globals[symbol] = f"{symbol} = internal {GLOBAL} constant {array}, align 128"
        index = convert(convert(value.args[0], UINT32) & len(value.attr) - 1, UINT64)
        pointer = f"ptr {GLOBAL}"
        if (symbol, index) not in self.bound:
            steps = [
                f"getelementptr {element}, {pointer} {symbol}, i64 {name}"
                for name in self.names(index, lanes)
            ]
            self.bind((symbol, index), list(map(self.assign, steps)), 1)
        names = []
        for row in self.bound[symbol, index].names:
            at = self.assign(f"getelementptr {element}, {pointer} {row}, i64 {starts[value.attr]}")
            names.append(self.assign(f"load {element}, {pointer} {at}, !invariant.load !{{}}"))
        return names

    def compute(self, values: State) -> State:
        lanes = UNIFORM
        for value in [*values, *(arg for x in walk(values, self.bound) for arg in x.args)]:
            lanes = lanes.covering(self.bound[value].lanes) if value in self.bound else lanes
        if lanes.copies > 1 and self._is_long(values, lanes.copies):
            self._emit_uniform(values)
            if self._is_long(values, lanes.copies):
                values = self.rolled(values, lanes)
        return super().compute(values)

    def _emit_uniform(self, values: State) -> None:
        """Write the steps that are the same in every copy, since those are written only once."""
        order, varying = walk(values, self.bound), set[Value]()
        for x in order:
            sources = (y for y in x.args if y in self.bound and len(self.bound[y].names) > 1)
            if x.op == "carried" or not varying.isdisjoint(x.args) or any(True for _ in sources):
                varying.add(x)
        self.emit(x for x in walk(values, self.bound, eager_operands) if x not in varying)

    def _is_long(self, values: State, copies: int) -> bool:
        if self.size(values) * copies <= _LONGEST_UNROLLED:
            return False
        # A loop holds the state of all its lanes at once, which would spill.
        return self.usual_size(values) * copies > _LONGEST_UNROLLED or fast_path(values) is None

    def quotient(self, index: Value, divisor: str) -> Value:
        """Divide by multiplying with the constants that the launch passes beside the divisor."""
        magic, shift = (self.arguments[f"{divisor}_{part}"] for part in ("magic", "shift"))
        return mul_high(index, magic) + index >> shift

    def special(self, name: str, dtype: DType) -> Value:
        """A special register, such as tid.x."""
        read = self.assign(f"call i32 @llvm.nvvm.read.ptx.sreg.{name}()")
        return convert(self.register(UINT32, [read]), dtype)

    def shared(self, name: str, dtype: DType, elements: int) -> Pointer:
        """An array in shared memory. All uses of a name share one, as large as the largest asks."""
        symbol = f"@{self.entry}_{name}"
        size = max(elements * dtype.itemsize, self._shared_bytes.get(name, 0))
        self._shared_bytes[name] = size
        if name == TILES and self._dynamic_bytes:
            assert size <= self._dynamic_bytes, "the schedule has stated what its tiles take"
            declaration = f"external {SHARED} global [0 x i8], align 16"
        else:
            declaration = f"internal {SHARED} global [{size} x i8] undef, align 16"
        self.globals[symbol] = f"{symbol} = {declaration}"
        return Pointer(symbol, dtype, SHARED, aligned=True)

    def barrier(self) -> None:
        self.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")

    def address_of(self, pointer: Pointer) -> Value:
        dtype, key = UINT32 if pointer.space == SHARED else UINT64, ("address", pointer.name)
        with self.hoisted(0):
            if key not in self.bound:
                text = f"ptrtoint ptr {pointer.space} {pointer.name} to {llvm_type(dtype)}"
                self.bind(key, [self.assign(text)], 1)
            return self.register(dtype, list(self.bound[key].names))

    def assembly(
        self,
        text: str,
        results: Sequence[DType] = (),
        operands: Sequence[Value] = (),
    ) -> list[Value]:
        """PTX that stays where it is written. `$0` is the first result, and the operands follow.

        LLVM aborts on an intrinsic that the target lacks, where the assembler reports an error.
        """
        kinds = [f"=&{_CONSTRAINTS.get(dtype, 'r')}" for dtype in results]
        kinds += [*(_CONSTRAINTS.get(x.dtype, "r") for x in operands), "~{memory}"]
        types = ", ".join(map(llvm_type, results))
        returned = f"{{{types}}}" if len(results) > 1 else types or "void"
        arguments = ", ".join(map(self.typed, operands))
        call = (
            f'call {returned} asm sideeffect "{text}", "{",".join(kinds)}"({arguments}) convergent'
        )
        if not results:
            self.do(call)
            return []
        names = [self.assign(call)]
        if len(results) > 1:
            names = [
                self.assign(f"extractvalue {returned} {names[0]}, {at}")
                for at in range(len(results))
            ]
        return [self.register(dtype, [name]) for dtype, name in zip(results, names, strict=True)]

    def pin(self, values: State) -> None:
        """Compute uniform values here. LLVM would move the work to where they are used."""
        for value in values:
            word, kind = (UINT64, "l") if value.dtype.bits == 64 else (UINT32, "r")
            operand = self.typed(convert(bitcast(value, value.dtype.unsigned), word))
            self.do(f'call void asm sideeffect "", "{kind}"({operand})')

    def vote(self, condition: Value) -> Value:
        """Whether the condition holds anywhere in the warp, all of whose threads must be here."""
        own = self.typed(self.any(condition))
        found = self.assign(f"call i1 @llvm.nvvm.vote.any.sync(i32 -1, {own})")
        return self.register(BOOLEAN, [found])

    def shuffle_xor(self, value: Value, partner: int) -> Value:
        """The value of the thread whose number in the warp differs by the bits of `partner`."""
        dtype = value.dtype
        bits = bitcast(value, dtype.unsigned)
        if dtype.bits == 64:
            low, high = (self.shuffle_xor(convert(x, UINT32), partner) for x in (bits, bits >> 32))
            return bitcast(convert(high, UINT64) << 32 | convert(low, UINT64), dtype)
        word = convert(bits, UINT32)
        names = [
            self.assign(
                f"call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 {name}, i32 {partner}, i32 31)"
            )
            for name in self.names(word, self.lanes_of(word))
        ]
        return bitcast(convert(self.register(UINT32, names), dtype.unsigned), dtype)
