"""Which way a matrix product runs on the GPU."""

from collections.abc import Container

from compiler.backends.nvptx.matmul import codes, tensor_matmul, thin, tiled
from compiler.backends.nvptx.matmul.geometry import ProductSizes
from compiler.backends.nvptx.tensor_cores.mma import TensorCore
from compiler.backends.nvptx.tensor_cores.shared_tiles import CHUNK
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.products import repeats_elements
from compiler.dtypes import BFLOAT16, FLOAT32
from compiler.ir.hlo.movement import half_factor, pad, stored, stored_within, swapped
from compiler.ir.hlo.tensor import cast, dot, is_zero, matrices
from compiler.ir.loops import Fusion
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import round_up, surely_at_most, surely_equal, surely_multiple
from compiler.ir.value import Value, broadcast, combine, const
from compiler.passes.fusion.fuse import source_of
from compiler.passes.products.lowering import as_reduction, in_integers
from compiler.passes.split import split_product

# An element that is used this often is worth a launch that copies it to an aligned row.
_WORTH_A_COPY = 1024
# Rounding usually joins the kernel that makes the operand, so it pays sooner.
_WORTH_ROUNDING = 256


def prepared(product: Value, packable: Container[Value], capability: int) -> Value | None:
    """The product with operands that are quick to copy. None for a reduction."""
    if (few_rows := thin.prepared(product, packable)) is not None:
        return few_rows
    (a, b), (depth, columns) = product.args, product.args[1].shape[-2:]
    if 1 in (a.shape[-2], depth, columns):
        return None
    if (exact := in_integers(product)) is not None:
        return exact
    if not _suits_tensor_cores(product, capability) or ProductSizes.of(product).is_tiny:
        return product
    if _is_worth_rounding(product, packable):
        halves = dot(half_factor(matrices(a), BFLOAT16), half_factor(matrices(b), BFLOAT16))
        laid_out = prepared(halves, packable, capability)
        return broadcast(halves if laid_out is None else laid_out, product.shape)
    # With its depth last, each operand is lines that the other uses once for each of its own.
    operands, uses = (matrices(a), swapped(matrices(b))), (columns, a.shape[-2])
    wanted = [
        _is_awkward(x) and (x in packable or _has_odd_source(x, count))
        for x, count in zip(operands, uses, strict=True)
    ]
    whole = CHUNK // source_of(a).dtype.itemsize
    extra = 0 if surely_multiple(depth, whole) else round_up(depth, whole) - depth
    if not any(wanted) or (not surely_equal(extra, 0) and any(map(repeats_elements, operands))):
        return dot(_with_fill_stored(a), b, product.attr.precision)
    a, b = (_laid_out(x, extra, copies) for x, copies in zip(operands, wanted, strict=True))
    return broadcast(dot(_with_fill_stored(a), swapped(b), product.attr.precision), product.shape)


def _is_worth_rounding(product: Value, packable: Container[Value]) -> bool:
    """Whether bfloat16 copies pay. TF32 needs none, but multiplies at half the rate."""
    (a, b), columns = map(matrices, product.args), product.shape[-1]
    if product.attr.precision != "medium" or source_of(a).dtype is not FLOAT32:
        return False
    return all(
        x in packable or (surely_at_most(_WORTH_ROUNDING, uses) and _is_mostly_read(x))
        for x, uses in [(a, columns), (b, ProductSizes.of(product).rows)]
    )


def _is_mostly_read(x: Value) -> bool:
    return surely_at_most(source_of(x).size, 4 * x.size)


def _suits_tensor_cores(product: Value, capability: int) -> bool:
    a, b = (source_of(operand).dtype for operand in product.args)
    return TensorCore.of(a, b, product.dtype, capability, product.attr.precision) is not None


def _is_awkward(x: Value) -> bool:
    """Whether wide copies may not take it as it lies, either way round."""
    source = source_of(x)

    def is_ready(x: Value) -> bool:
        return _has_wide_rows(x) and all(step.op != "view" for step in _steps(x))

    return source.op != "copy" and not (is_ready(x) or is_ready(swapped(x)) or repeats_elements(x))


def _has_wide_rows(x: Value) -> bool:
    return surely_multiple((x.shape or (1,))[-1] * source_of(x).dtype.itemsize, CHUNK // 2)


def _has_odd_source(x: Value, uses: int) -> bool:
    """Whether a copy in every call pays. A view of aligned rows is nearly always aligned too."""
    return surely_at_most(_WORTH_A_COPY, uses) and not _has_wide_rows(source_of(x))


def _steps(x: Value) -> list[Value]:
    """The ops between an operand and the tensor that it is loaded from."""
    steps, source = [], source_of(x)
    while x is not source:
        steps.append(x)
        x = x.args[x.op == "pad"]
    return steps


def _laid_out(x: Value, extra: int, copies: bool) -> Value:
    """An operand with `extra` zeros after its depth, and in a buffer of its own if it `copies`."""
    dtype = source_of(x).dtype
    if not surely_equal(extra, 0):
        x = pad(x, [*[(0, 0)] * (len(x.shape) - 1), (0, extra)], const(0, x.dtype))
    if not copies:
        return x
    copy = stored(cast(x, dtype))
    return copy if dtype is x.dtype else combine("cast", x.dtype, (copy,), _widening(x))


def _widening(x: Value) -> str | None:
    """HALF_FACTOR if the operand is of a product of halves."""
    return next((step.attr for step in _steps(x) if step.op == "cast"), None)


def _with_fill_stored(x: Value) -> Value:
    """An operand whose padding is stored first if it is not zero, as a zero point may not be.

    A copy to shared memory can pad only with zeros.
    """

    def is_loaded_through(y: Value) -> bool:
        return y.op in ("reshape", "broadcast", "view") or (
            y.op == "cast" and y is not source_of(y)
        )

    image = chain_end(x, is_loaded_through)
    has_fill = image.op == "pad" and image.dtype.bits == 8 and not is_zero(image.args[2])
    return stored_within(x, image) if has_fill else x


def rewrite(product: Value, capability: int) -> Value | None:
    """A tiny product as a reduction, so that a block holds many, or a deep one split in ranges."""
    if product.attr.splits is not None:
        return None
    sizes = ProductSizes.of(product)
    if sizes.is_tiny:
        return as_reduction(product)
    splits = sizes.splits(_suits_tensor_cores(product, capability))
    return split_product(product, splits) if splits > 1 else None


def schedule(fusion: Fusion, capability: int) -> LaunchConfig:
    if (layout := fusion.nest.find("dot")[0].attr.of) is not None:
        return thin.schedule(fusion) if isinstance(layout, thin.Dense) else codes.schedule(fusion)
    return tensor_matmul.schedule(fusion, capability) or tiled.schedule(fusion)
