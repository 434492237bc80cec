"""Matrix products, and the sums of products or of distances that PyTorch does not decompose."""

from kernelmill.pytorch.library.elementwise import times
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, same_as, tf

same_as({"mm bmm _int_mm": "tf.MatMul"}, "x mat2", "result")


@helper
def plus_scaled(product: Tensor, alpha: float, x: Tensor, beta: float) -> Tensor:
    """With a beta of 0, a NaN in `x` does not reach the result."""
    return times(product, alpha) if beta == 0 else times(product, alpha) + times(x, beta)


@implements("addmm", "result")
def plus_product(x: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Tensor:
    return plus_scaled(tf.MatMul(mat1, mat2), alpha, x, beta)


@implements("baddbmm", "result")
def plus_products(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    return plus_scaled(tf.MatMul(batch1, batch2), alpha, x, beta)


@implements("addbmm", "result")
def plus_summed_products(
    x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float
) -> Tensor:
    return plus_scaled(tf.Einsum(batch1, batch2, equation="bik,bkj->ij"), alpha, x, beta)


@implements("_trilinear")
def trilinear(
    x: Tensor, i2: Tensor, i3: Tensor, expand1: Sizes, expand2: Sizes, expand3: Sizes, sumdim: Sizes
) -> Tensor:
    """The sum over some axes of a product of three tensors, each of which lacks some axes."""
    rank = x.ndim + len(expand1)
    words = [letters_without(axes, rank) for axes in (expand1, expand2, expand3, sumdim)]
    return np.einsum(f"{words[0]},{words[1]},{words[2]}->{words[3]}", x, i2, i3)


@helper
def letters_without(axes: Sizes, rank: int) -> str:
    word, left_out = "", [axis % rank for axis in axes]
    for axis in [axis for axis in range(rank) if axis not in left_out]:
        word = word + ("a", "b", "c", "d", "e", "f", "g", "h")[axis]
    return word


@helper
def norm_of_last(x: Tensor, p: float) -> Tensor:
    x = np.abs(x)
    if p == 0:
        return np.sum((x != 0).astype(x.dtype), -1)
    if p == np.inf:
        return np.max(x, -1, initial=0)
    if p == 2:
        return np.sqrt(np.sum(x * x, -1))
    return np.sum(x, -1) if p == 1 else np.sum(x**p, -1) ** (1 / p)


@implements("_cdist_forward", ignores="compute_mode")
def distances(x: Tensor, x2: Tensor, p: float) -> Tensor:
    return norm_of_last(x[..., :, None, :] - x2[..., None, :, :], p)


@implements("_pdist_forward")
def distances_of_pairs(x: Tensor, p: float, shape: Sizes) -> Tensor:
    """Of each row to each later one."""
    pairs, ends = np.arange(shape[0]), np.cumsum(x.shape[0] - 1 - np.arange(x.shape[0]))
    first = np.searchsorted(ends, pairs, "right")
    return norm_of_last(x[first] - x[pairs - ends[first] + x.shape[0]], p)
