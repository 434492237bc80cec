"""Loads on the host with an index for each lane.

A gather instruction takes over a cycle for each lane. AVX-512 can instead pick from two registers
at once, which is quicker for a buffer of up to a few pairs of them, such as a palette.
"""

from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.codegen.function import Lanes, llvm_type
from compiler.codegen.memory import Parts, read, write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import BOOLEAN, INT64, UINT32, DType
from compiler.ir.machine import bitcast, convert, eq, select
from compiler.ir.value import Value, const


def gather(out: CpuEmitter, pointer: Pointer, index: Value, lanes: Lanes) -> Parts:
    """The element at each lane's own index, or any element for one outside the buffer."""
    words = UINT32 if pointer.part.bits < 32 else pointer.part.unsigned
    fills_register = words.bits * lanes.width in (256, 512)
    if not (out.processor.has_avx512 and fills_register and pointer.parts == 1):
        return gather_from_memory(out, pointer, index, lanes)
    assert pointer.elements is not None
    # The permutes then take about half the time that a gather would.
    most = lanes.width**2
    table = _copied(out, pointer, words, most, lanes.single)
    out.emit([index])

    def among(count: int) -> Parts:
        found = _picked(out, table, 0, count, convert(index, words), lanes)
        return [bitcast(convert(found, pointer.part.unsigned), pointer.part)]

    fits_a_pair = pointer.elements <= 2 * lanes.width
    return out.when(
        pointer.elements <= most,
        lambda: out.when(fits_a_pair, lambda: among(2 * lanes.width), lambda: among(most), lanes),
        lambda: gather_from_memory(out, pointer, index, lanes),
        lanes,
    )


def read_spaced(out: CpuEmitter, pointer: Pointer, index: Value, step: int, lanes: Lanes) -> Parts:
    """Elements that lie backwards or a few apart, picked out of whole registers."""
    (width, copies), single = lanes, lanes.single
    span = Lanes(width, copies * abs(step))
    parts = out.read_anywhere(pointer, index if step > 0 else index - (span.total - 1), span)

    def picked(registers: list[Value]) -> list[Value]:
        if step < 0:
            return [out.pick(x, width, range(width)[::-1]) for x in reversed(registers)]
        runs = [out.join(registers[i : i + step], single) for i in range(0, span.copies, step)]
        return [out.column(run, Lanes(width, step), 0) for run in runs]

    return [out.join(picked(out.pieces(part, span)), single) for part in parts]


def gather_from_memory(out: CpuEmitter, pointer: Pointer, index: Value, lanes: Lanes) -> Parts:
    """As `gather`, for a buffer that may change while the kernel runs."""
    width, words, safe = lanes.width, pointer.part.unsigned, out.within(pointer, index)
    vector, element = llvm_type(words, width), llvm_type(words)

    def load(name: str) -> str:
        places = out.assign(f"getelementptr {element}, ptr {pointer.name}, <{width} x i64> {name}")
        operands = f"<{width} x ptr> align 1 {places}, <{width} x i1> splat (i1 true)"
        return out.assign(f"call {vector} @llvm.masked.gather({operands}, {vector} poison)")

    indices = [safe * 2, safe * 2 + 1] if pointer.parts == 2 else [safe]
    registers = [out.register(words, list(map(load, out.names(x, lanes))), width) for x in indices]
    return [bitcast(x, pointer.part) for x in registers]


def _copied(out: CpuEmitter, pointer: Pointer, words: DType, most: int, lanes: Lanes) -> Pointer:
    """A small buffer on the stack, as whole registers of words. It is copied outside all loops."""
    key, elements = ("copied", pointer, lanes), pointer.elements
    assert elements is not None
    if key not in out.bound:
        table = out.stack(words, most)

        def copy(at: Value) -> None:
            (values,) = read(out, pointer, at, lanes, out.first_lanes(elements - at, lanes))
            write(out, table, at, [convert(bitcast(values, pointer.part.unsigned), words)], lanes)

        with out.hoisted(0):
            out.loop(0, select(elements <= most, elements, 0), lanes.width, copy)
            out.bind(key, [table.name], 1)
    return Pointer(out.bound[key].names[0], words)


def _picked(
    out: CpuEmitter, table: Pointer, first: int, count: int, index: Value, lanes: Lanes
) -> Value:
    """A lookup among `count` elements of the table from `first` on, by the index's low bits."""
    words, width = table.dtype, lanes.width
    if count > 2 * width:
        half = count // 2
        low, high = (_picked(out, table, at, half, index, lanes) for at in (first, first + half))
        return select(eq(index & half, 0), low, high)
    vector, pair = llvm_type(words, width), Lanes(width, 2)
    permute = f"@llvm.x86.avx512.vpermi2var.{'d' if words.bits == 32 else 'q'}.{words.bits * width}"
    x, y = out.names(read(out, table, const(first, INT64), pair)[0], pair)
    calls = [
        f"call {vector} {permute}({vector} {x}, {vector} {name}, {vector} {y})"
        for name in out.names(index, lanes)
    ]
    return out.register(words, list(map(out.assign, calls)), width)


def scatter_to_memory(
    out: CpuEmitter, pointer: Pointer, index: Value, values: Parts, lanes: Lanes, mask: Value | None
) -> None:
    """Store each lane of the mask at its own index."""
    width, words = lanes.width, pointer.part.unsigned
    masks = out.names(const(True, BOOLEAN) if mask is None else mask, lanes)
    for part, value in enumerate(values):
        indices = out.names(index * 2 + part if len(values) == 2 else index, lanes)
        for at, word, active in zip(
            indices, out.names(bitcast(value, words), lanes), masks, strict=True
        ):
            places = out.assign(
                f"getelementptr {llvm_type(words)}, ptr {pointer.name}, <{width} x i64> {at}"
            )
            operands = f"<{width} x ptr> align 1 {places}, <{width} x i1> {active}"
            out.do(f"call void @llvm.masked.scatter({llvm_type(words, width)} {word}, {operands})")
