"""Ops that make a tensor of a given shape."""

from kernelmill.pytorch.library.elementwise import converted, is_whole
from kernelmill.pytorch.rules import DType, Sizes, Tensor, implements, np


@implements(
    """empty empty_strided empty_permuted zeros zeros_like
    new_zeros zero _efficientzerotensor prims.empty prims.empty_strided prims.empty_permuted""",
    ignores="*",
)
def all_zeros(shape: Sizes, dtype: DType) -> Tensor:
    return np.zeros(shape, dtype)


@implements("ones ones_like new_ones", ignores="*")
def all_ones(shape: Sizes, dtype: DType) -> Tensor:
    return np.ones(shape, dtype)


@implements("full full_like new_full prims.full prims.full_like", ignores="*")
def all_equal(fill_value: Tensor, shape: Sizes, dtype: DType) -> Tensor:
    if dtype == np.bool_:
        return np.full(shape, fill_value != 0, dtype)
    return np.full(shape, np.asarray(fill_value).astype(dtype), dtype)


@implements("fill prims.fill", ignores="*")
def refilled(value: Tensor, shape: Sizes, dtype: DType) -> Tensor:
    return all_equal(value, shape, dtype)


@implements("scalar_tensor prims.scalar_tensor")
def scalar_of(s: Tensor, dtype: DType) -> Tensor:
    return all_equal(s, (), dtype)


@implements("copy", ignores="*")
def copied_over(src: Tensor, shape: Sizes, dtype: DType) -> Tensor:
    return np.broadcast_to(converted(src, dtype), shape)


@implements("arange prims.iota", ignores="*")
def evenly_spaced(shape: Sizes, dtype: DType, start: float = 0, step: float = 1) -> Tensor:
    counts = np.arange(shape[0], dtype=np.int64)
    if is_whole(dtype):
        return (counts * int(step) + int(start)).astype(dtype)
    return (counts.astype(np.float64) * step + start).astype(dtype)
