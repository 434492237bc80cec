"""Which way a matrix product runs on the GPU."""

from compiler.backends.nvptx import matmul, tensor_matmul
from compiler.backends.nvptx.geometry import Sizes
from compiler.backends.nvptx.tensor_cores import TensorCore
from compiler.codegen.kernel import LaunchConfig
from compiler.ir.loops import Fusion
from compiler.ir.value import Value
from compiler.passes.fuse import source_of
from compiler.passes.products import as_reduction
from compiler.passes.split import split_product


def rewrite(product: Value, capability: int) -> Value | None:
    """A tiny product gives each thread a result, so a block holds many. A deep one is split."""
    if product.attr is not None:
        return None
    sizes = Sizes.of(product)
    if sizes.is_tiny:
        return as_reduction(product)
    a, b = (source_of(operand).dtype for operand in product.args)
    splits = sizes.splits(TensorCore.of(a, b, product.dtype, capability) is not None)
    return split_product(product, splits) if splits > 1 else None


def schedule(fusion: Fusion, capability: int) -> LaunchConfig:
    return tensor_matmul.schedule(fusion, capability) or matmul.schedule(fusion)
