"""Laying a product's operands out for the host's kernel, as tensors and before fusion."""

from collections.abc import Container

from compiler.backends.cpu.matmul.byte_packing import of_bytes
from compiler.backends.cpu.matmul.groups import in_panels, is_scattered, only_moves
from compiler.backends.cpu.matmul.rounding import PAIR, as_words, in_pairs
from compiler.backends.cpu.processor import Processor
from compiler.codegen.function import Lanes
from compiler.codegen.products import repeats_elements
from compiler.dtypes import HALF, DType
from compiler.ir.hlo.movement import (
    Span,
    narrowed,
    permute,
    stored,
    stored_within,
    swapped,
    take_span,
)
from compiler.ir.hlo.tensor import DEEPEST_TILED, Panels, cast, dot, matrices, reduce, reshape
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import (
    ceil_div,
    power_of_two_for,
    smallest,
    surely_at_most,
    surely_equal,
    surely_multiple,
)
from compiler.ir.value import Value, node
from compiler.passes.products.lowering import in_integers

# Narrow integers wrap alike in any wider type, and multiply faster there.
LEAST_BITS = 16
# Padding is written out where that makes at most this many elements for each one read.
_MOST_PADDING = 2
# Up to this many registers of columns, it matters how full the last strip is.
_FEW_REGISTERS = 32
# These numbers of registers make a few strips of four, and an odd number, which two threads cannot
# share evenly. So they are cut into strips of three.
_ODD_IN_FOURS = (12, 36, 60)
# A deep product with this few results has too few tiles, and is split along its depth.
_FEW_RESULTS = 256 * 256
_SPLITS, _SHALLOWEST_SPLIT = 12, 1024
# Rounding an element in every call pays once it is multiplied this many times.
_LEAST_USES = 64
# Rounding for a product with weights pays from this depth and this many columns on.
_SHALLOWEST_ROUNDED, _FEWEST_ROUNDED = 16, 16
# Smaller matrices of a batch are read in place.
_LEAST_BATCHED = 32


def strip_lanes(columns: int, dtype: DType, processor: Processor, is_packed: bool) -> Lanes:
    """The columns whose sums are in registers together."""
    full_width = 8 * processor.vector_bytes // max(LEAST_BITS, dtype.part.bits)
    width = power_of_two_for(columns, 4, full_width)
    most = processor.vector_registers // (16 if dtype.kind == "complex" else 8)
    registers = ceil_div(columns, width)
    if most == 4 and is_packed and any(surely_equal(registers, n) for n in _ODD_IN_FOURS):
        return Lanes(width, 3)
    if (
        most == 4
        and is_packed
        and surely_at_most(5, registers)
        and surely_at_most(registers, _FEW_REGISTERS)
    ):
        # The last strip may be narrower, but one of a single register is slow.
        return Lanes(width, min((4, 3), key=lambda n: (registers % n == 1, -registers % n)))
    if most == 4 and (is_packed or surely_at_most(registers, 6)) and surely_multiple(registers, 3):
        return Lanes(width, 4 if surely_multiple(registers, 4) else 3)
    return Lanes(width, power_of_two_for(registers, 1, most))


def prepared(product: Value, packable: Container[Value], processor: Processor) -> Value | None:
    """A rewrite rule for `dot`. `packable` has the tensors that need be laid out only once."""
    a, b = product.args[0], matrices(product.args[1])
    depth, columns = b.shape[-2:]
    if processor.has_vnni and (exact := in_integers(product)) is not None:
        return exact
    may_round = product.attr.precision == "medium" and processor.has_bfloat16_products
    if may_round and _has_weights_on_the_left(product, packable):
        return swapped(dot(swapped(b), swapped(a), product.attr.precision))
    if 1 in (depth, columns) or depth > DEEPEST_TILED:
        return None
    is_packable = False
    if surely_equal(b.size, depth * columns):
        b = reshape(b, (depth, columns))
        is_packable = b in packable
        is_reused = is_packable or a.size != depth
        if is_reused and (words := of_bytes(a, b, is_packable, processor)) is not None:
            return reshape(words, product.shape)
    elif (
        b is product.args[1]
        and a.shape[-2] != 1
        and (words := of_bytes(a, b, b in packable, processor)) is not None
    ):
        return reshape(words, product.shape)
    elif b is product.args[1] and surely_at_most(_LEAST_BATCHED, smallest(depth, columns)):
        b = reshape(b, (b.size // (depth * columns), depth, columns))
        is_packable = b in packable
    else:
        a = _with_padding_stored(a)
        return None if a is product.args[0] else product.with_args((a, product.args[1]))
    if may_round and (pairs := _of_pairs(product, b, is_packable, processor)) is not None:
        return pairs
    a = _with_padding_stored(a)
    if not is_packable and _is_deep_and_small(product):
        return _split(a, b)
    # Each tile would gather such an operand anew, so a launch of its own packs it in every call.
    if not (is_packable or is_scattered(b)):
        return None if a is product.args[0] else product.with_args((a, product.args[1]))
    panels, half = (
        in_panels(b, strip_lanes(columns, b.dtype, processor, True), 1),
        narrowed(b, HALF),
    )
    panels = stored(
        panels if half is None or b.dtype is not half.dtype.carrier else cast(panels, half.dtype)
    )
    return node("packed_dot", b.dtype, (a, cast(panels, b.dtype)), Panels(1), product.shape)


def _has_weights_on_the_left(product: Value, packable: Container[Value]) -> bool:
    """Whether it is `w @ x` with few columns, whose time goes in reading the weights."""
    a = product.args[0]
    if len(a.shape) != 2 or a not in packable:
        return False
    is_thin = surely_at_most(product.shape[1], _LEAST_USES - 1)
    return is_thin and surely_at_most(_LEAST_USES, smallest(*a.shape))


def _is_deep_and_small(product: Value) -> bool:
    *batches, rows, columns = product.shape
    depth = product.args[0].shape[-1]
    is_deep = not batches and rows != 1 and surely_at_most(_SPLITS * _SHALLOWEST_SPLIT, depth)
    return is_deep and surely_at_most(rows * columns, _FEW_RESULTS)


def _split(a: Value, b: Value) -> Value:
    """A batch of products over ranges of the depth, which threads can share, and their sum."""
    (rows, depth), columns = a.shape, b.shape[1]
    length, rest = divmod(depth, _SPLITS)
    whole = Span(0, length * _SPLITS)
    left = permute(reshape(take_span(a, 1, whole), (rows, _SPLITS, length)), [1, 0, 2])
    total = reduce(
        dot(left, reshape(take_span(b, 0, whole), (_SPLITS, length, columns))), "add", (0,)
    )
    last = Span(whole.length, rest)
    return total + dot(take_span(a, 1, last), take_span(b, 0, last)) if rest else total


def _with_padding_stored(x: Value) -> Value:
    """A convolution's windows over a padded copy, so that they are read with no bounds test."""
    image = chain_end(x, only_moves)
    is_worth_it = image.op == "pad" and not surely_at_most(_MOST_PADDING * x.size, image.size)
    return stored_within(x, image) if is_worth_it else x


def _of_pairs(product: Value, b: Value, is_packable: bool, processor: Processor) -> Value | None:
    """A product of operands that are rounded to bfloat16, where that saves time."""
    a, (depth, columns) = product.args[0], b.shape[-2:]
    is_thin = any(surely_at_most(n, _LEAST_USES - 1) for n in (a.size * columns // b.size, columns))
    if not is_packable and (is_thin or repeats_elements(b) or _is_deep_and_small(product)):
        return None
    if surely_at_most(columns, _FEWEST_ROUNDED - 1) and not repeats_elements(a):
        return None
    if depth < _SHALLOWEST_ROUNDED or (left := in_pairs(a)) is None:
        return None
    panels = in_panels(as_words(b, is_packable), strip_lanes(columns, b.dtype, processor, True), 1)
    return node("packed_dot", b.dtype, (left, stored(panels)), Panels(PAIR), product.shape)
