"""The inner loop of every product: a tile of sums that stays in registers."""

from collections.abc import Callable

from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.codegen.accumulators import multiply_add
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes, llvm_type
from compiler.codegen.memory import Parts, address, read, shuffle
from compiler.codegen.pointer import Pointer
from compiler.dtypes import FLOAT32, INT32, INT64, UINT16, DType
from compiler.ir.loops import Access
from compiler.ir.value import Value, const


def outer_products(
    out: CpuEmitter,
    sums: State,
    rows: int,
    lanes: Lanes,
    length: Value | int,
    a: Callable[[int, Value], Parts],
    b: Callable[[Value], Parts],
    add: Callable[[Parts, Parts, Parts], Parts] | None = None,
    after_step: Callable[[Value], None] | None = None,
) -> State:
    """Each row's parts of `sums`, plus `a(row, k) * b(k)` for each k below `length`.

    `a` gives a scalar, and `b` has lanes. With an int for `length` there is no loop.
    """
    parts = len(sums) // rows

    def step(k: Value, *state: Value) -> State:
        vector = b(k)
        after: list[Value] = []
        for row in range(rows):
            after += (add or multiply_add)(state[row * parts :][:parts], a(row, k), vector)
            out.emit(after)  # Row by row, so that one element of `a` is live at a time.
        if after_step:
            after_step(k)
        return after

    if isinstance(length, int):
        for k in range(length):
            sums = step(const(k, INT64), *sums)
        return sums
    return out.loop(0, length, 1, step, sums, lanes)


def pointer_to(out: CpuEmitter, array: Pointer, index: Value) -> Pointer:
    """A pointer to an element, for a loop to index from.

    LLVM cannot see through it, and so keeps it in a register and adds only the loop's own index.
    """
    start = address(out, array, index)
    with out.hoisted(out.depth_of(index)):
        return array._replace(name=out.assign(f'call ptr asm "", "=r,0"(ptr {start}) memory(none)'))


def stepped(
    body: CpuBody, values: Parts, at: Coordinates, loop: int, k: Value, word: DType | None = None
) -> Parts:
    """`values` at one point, `k` steps along a loop from `at`. With `word`, read as that type."""
    cursor = Cursor(body, {**at, loop: at[loop] + k})

    def load(access: Access, displacement: Value | None) -> Parts:
        if displacement is not None or (access.strided and access.strided.limit):
            return cursor.read(access, displacement)
        first = pointer_to(body.out, body.pointers[access.slot], body.offset(access, at, INT64))
        if word is not None:
            return read(body.out, first._replace(dtype=word), k)
        if access.step(loop) == 0:
            return cursor.read(access)
        zero, one = (
            body.offset(access, dict.fromkeys(at, const(0, INT64)) | {loop: const(x, INT64)}, INT64)
            for x in (0, 1)
        )
        return read(body.out, first, k if access.step(loop) == 1 else k * (one - zero))

    return body.instantiate(values, cursor, read=load)


def multiply_add_groups(out: CpuEmitter, group: int, total: Parts, a: Parts, b: Parts) -> Parts:
    """`total` plus the dot product of each 32-bit word of `a` with that of `b`.

    A word is a group of two int16s, or of four uint8s in `a` and four int8s in `b`. For a total of
    float32 it is two bfloat16s.
    """
    if total[0].dtype is FLOAT32:
        return multiply_add_pairs(out, total, a, b)
    lanes = out.lanes_of(*b)
    words, bits = llvm_type(INT32, lanes.width), 32 * lanes.width
    narrow = f"<{group * lanes.width} x i{32 // group}>"
    family = {512: "avx512.pmaddw.d.512", 256: "avx2.pmadd.wd", 128: "sse2.pmadd.wd"}[bits]
    names = []
    for before, *pair in zip(*(out.names(x[0], lanes) for x in (total, a, b)), strict=True):
        x, y = (f"{narrow} {out.assign(f'bitcast {words} {name} to {narrow}')}" for name in pair)
        if group == 4:
            call = f"call {words} @llvm.x86.avx512.vpdpbusd.{bits}({words} {before}, {x}, {y})"
            names.append(out.assign(call))
        else:
            products = out.assign(f"call {words} @llvm.x86.{family}({x}, {y})")
            names.append(out.assign(f"add {words} {before}, {products}"))
    return [out.register(INT32, names, lanes.width)]


def multiply_add_pairs(out: CpuEmitter, total: Parts, a: Parts, b: Parts) -> Parts:
    """As `multiply_add_groups`, for words of two bfloat16s. Subnormal numbers count as 0."""
    lanes = out.lanes_of(*b)
    sums, pairs = llvm_type(FLOAT32, lanes.width), f"<{2 * lanes.width} x bfloat>"
    function, names = f"@llvm.x86.avx512bf16.dpbf16ps.{32 * lanes.width}", []
    words = [llvm_type(x[0].dtype, lanes.width) for x in (a, b)]
    for before, *both in zip(*(out.names(x[0], lanes) for x in (total, a, b)), strict=True):
        x, y = (
            out.assign(f"bitcast {word} {name} to {pairs}")
            for word, name in zip(words, both, strict=True)
        )
        names.append(
            out.assign(f"call {sums} {function}({sums} {before}, {pairs} {x}, {pairs} {y})")
        )
    return [out.register(FLOAT32, names, lanes.width)]


def as_pairs(out: CpuEmitter, low: Value, high: Value, lanes: Lanes) -> Value:
    """Two float32s in each lane of whole registers, rounded to bfloat16 and joined as one word."""
    width, names = lanes.width, []
    floats, halves = llvm_type(FLOAT32, width), f"<{2 * width} x bfloat>"
    function = f"@llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * width}"
    for x, y in zip(out.names(low, lanes), out.names(high, lanes), strict=True):
        both = out.assign(f"call {halves} {function}({floats} {y}, {floats} {x})")
        both = out.assign(f"bitcast {halves} {both} to {llvm_type(UINT16, 2 * width)}")
        picks = (lane + side for lane in range(width) for side in (0, width))
        mixed = shuffle(out, UINT16, 2 * width, [both], picks)
        names.append(out.assign(f"bitcast {llvm_type(UINT16, 2 * width)} {mixed} to {floats}"))
    return out.register(FLOAT32, names, width)
