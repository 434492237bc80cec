"""Laying the operands of a product of bytes out, so that each 32-bit word is a group of steps."""

import math

from compiler.backends.cpu.matmul.groups import (
    in_groups,
    in_panels,
    lies_along_rows,
    only_moves,
    padded_to,
)
from compiler.backends.cpu.processor import Processor
from compiler.codegen.function import Lanes
from compiler.dtypes import INT8, INT16, INT32, UINT8, DType
from compiler.ir.hlo.movement import (
    Coordinate,
    Span,
    iota,
    narrowed,
    permute,
    stored,
    swapped,
    take_span,
    view,
)
from compiler.ir.hlo.tensor import Panels, cast, dot, reduce, reshape
from compiler.ir.hlo.windows import Slides, with_padding
from compiler.ir.machine import bitcast, convert, eq, select
from compiler.ir.rewrite import walk
from compiler.ir.sizes import (
    ceil_div,
    power_of_two_for,
    surely_at_most,
    surely_equal,
    surely_multiple,
)
from compiler.ir.value import Value, node
from compiler.passes.fusion.fuse import source_of
from compiler.passes.products.lowering import ByteConvolution

WORD = 4


def byte_strip_lanes(columns: int, processor: Processor) -> Lanes:
    """The columns whose sums are in registers together, so that the fewest lanes are wasted."""
    width = power_of_two_for(columns, 4, processor.vector_bytes // INT32.itemsize)
    registers, choices = ceil_div(columns, width), (4, 3, 5) if processor.has_avx512 else (2,)
    if fitting := [n for n in range(1, max(choices) + 1) if surely_at_most(registers, n)]:
        return Lanes(width, fitting[0])
    spare = ((n, extra) for extra in range(2) for n in choices)
    return Lanes(
        width, next((n for n, x in spare if surely_multiple(registers + x, n)), choices[0])
    )


def of_bytes(a: Value, b: Value, is_packable: bool, processor: Processor) -> Value | None:
    """A product of widened bytes, by the instructions that multiply several pairs and add them.

    `b` is one matrix, or has one for each of `a`'s.
    """
    left, right = (narrowed(x, (INT8, UINT8)) for x in (a, b))
    if a.dtype is not INT32 or left is None or right is None or not processor.is_x86:
        return None
    *batch, depth, columns = b.shape
    lanes = byte_strip_lanes(columns, processor)
    if depth <= WORD or (lanes.width > 8 and not processor.has_avx512):
        return None
    if processor.has_vnni and left.dtype is INT8:
        # VNNI has an unsigned left and a signed right operand. The 128s become zero points.
        return dot(cast(bitcast(left, UINT8) ^ 128, INT32) - 128, b)
    if processor.has_vnni and right.dtype is UINT8:
        return dot(a, cast(bitcast(right ^ 128, INT8), INT32) - (-128))
    # Without VNNI, pairs of int16 are multiplied.
    dtypes = (UINT8, INT8) if processor.has_vnni else (INT16, INT16)
    group, rows, count = WORD // dtypes[0].itemsize, left.size // depth, math.prod(batch)
    left, right = _in_words(reshape(left, (rows, depth)), dtypes[0], group), cast(right, dtypes[1])
    if is_packable:
        panels = in_panels(right, lanes, group)
    elif lies_along_rows(swapped(right)):
        # A transposition of whole words is quick, where picking out single bytes is not.
        panels = in_panels(swapped(stored(_joined(swapped(right), -1))), lanes, 1)
    else:
        panels = in_panels(_joined(right, -2), lanes, 1)
    panels = reshape(panels, (*[count] * bool(batch), *panels.shape[-4:]))
    shape = (count, rows // count, columns) if batch else (rows, columns)
    return node("packed_dot", INT32, (left, stored(panels)), Panels(group), shape)


def _joined(x: Value, axis: int) -> Value:
    """Each group of neighbours along an axis as one word. Shifts fill every lane of a vector."""
    group, axis = WORD // x.dtype.itemsize, axis % len(x.shape)
    unsigned = bitcast(padded_to(x, axis, group), x.dtype.unsigned)
    spans = [Span(at, unsigned.shape[axis] // group, group) for at in range(group)]
    first, *others = (convert(take_span(unsigned, axis, span), INT32) for span in spans)
    return sum((part << at * x.dtype.bits for at, part in enumerate(others, 1)), first)


def _in_words(a: Value, dtype: DType, group: int) -> Value:
    """A matrix whose groups lie side by side: where they are now if they do, or else in a copy.

    The copy is made after the fewest moves that will do, such as an image's before its windows'.
    """
    for source in walk([a], children=lambda x: x.args if only_moves(x) else ()):
        elements = cast(source, dtype)
        is_copied = source_of(elements) is not elements
        found = in_groups(a, source, group, stored(elements) if is_copied else elements)
        if found is None:
            continue
        has_one_word = is_copied and found.op == "reshape" and surely_equal(source.shape[-1], group)
        return _of_whole_words(found, elements) if has_one_word else found
    return stored(padded_to(cast(a, dtype), 1, group))


def _of_whole_words(a: Value, image: Value) -> Value:
    """The view `a`, read from an image that has one word for each pixel, such as RGBA."""
    group, moved, words = image.shape[-1], a.args[0], _joined(image, -1)
    if moved.op != "view":
        return a
    (*outer, (last, _)), start = moved.attr.coordinates[0]
    if not all(surely_multiple(n, group) for n in (start, *(step for _, step in outer))):
        return a
    steps = *((at, step // group) for at, step in outer), (last, 1)
    shape = (*moved.shape[:-1], moved.shape[-1] // group)
    words = view(reshape(stored(words), (words.size,)), shape, [Coordinate(steps, start // group)])
    return reshape(words, (*a.shape[:-1], a.shape[-1] // group))


def grouped(operands: ByteConvolution, slides: Slides, processor: Processor) -> Value | None:
    """A convolution in groups, as one product whose columns come in a block for each group.

    Groups too narrow to fill a register are joined, with weights of zero between them.
    """
    image, zero, weights = operands
    *window, depth, results = weights.shape
    count, width = image.shape[-1] // depth, processor.vector_bytes // WORD
    joined = math.gcd(count, width // math.gcd(width, results // count))
    joined = joined if results // count < width else 1
    blocks, run, taps = count // joined, joined * depth, math.prod(window)
    if not processor.has_vnni or run % WORD or run == WORD or depth < WORD:
        return None
    by_group = reshape(weights, (taps, 1, depth, blocks, joined, results // count))
    if joined > 1:
        places = (taps, joined, *by_group.shape[2:])
        by_group = select(eq(iota(places, 1), iota(places, 4)), by_group, 0)
    b = permute(reshape(by_group, (taps * run, blocks, results // blocks)), [1, 0, 2])
    panels = stored(in_panels(b, byte_strip_lanes(b.shape[-1], processor), WORD))
    padded = stored(with_padding(image, slides, cast(zero, UINT8)))
    positions, rank = [slide.positions for slide in slides.values()], len(slides)
    coordinates = [
        Coordinate.along(0),
        *(Coordinate(((at, x.stride), (rank + 1 + at, x.dilation))) for at, x in slides.items()),
        Coordinate(((rank + 1, run), (2 * rank + 2, 1))),
    ]
    a = view(padded, (image.shape[0], *positions, blocks, *window, run), coordinates)
    rows = image.shape[0] * math.prod(positions)
    arguments = reshape(a, (rows, blocks, taps * run)), panels
    total = node("packed_dot", INT32, arguments, Panels(WORD, blocks), (rows, results))
    total -= zero * reduce(cast(weights, INT32), "add", tuple(range(rank + 1)))
    return reshape(total, (image.shape[0], *positions, results))
