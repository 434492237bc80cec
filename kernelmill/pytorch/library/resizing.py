"""Resizing with antialiasing. PyTorch decomposes the other kinds."""

from kernelmill.pytorch.library.indexing import back_by_taps, by_taps
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np


@helper
def filter_weights(distance: Tensor, radius: int) -> Tensor:
    """A triangle, or Keys's cubic with a slope of -1/2 at 1."""
    if radius == 1:
        return np.maximum(1 - distance, 0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


@helper
def antialiasing_taps(size: int, count: int, op: str, align_corners: bool, scale: float) -> Tensor:
    """The places and weights of each result. Where an image shrinks, the filter widens to match."""
    radius = 1 if op in ("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward") else 2
    step = 1 / scale if scale else size / count
    step = min(count - 1, 1) * (size - 1) / max(count - 1, 1) if align_corners else step
    centres, stretch = step * (np.arange(count)[:, None] + np.float64(0.5)), max(step, 1)
    first = np.maximum((centres - radius * stretch + 0.5).astype(np.int64), 0)
    places = first + np.arange(2 * radius * (size // max(count - 1, 1) + 1) + 1)
    weights = filter_weights(np.abs(places + 0.5 - centres) / stretch, radius)
    weights = np.where(places < size, weights, 0)
    return places, weights / np.sum(weights, 1, keepdims=True)


@implements("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default", ignores="output_size")
def antialiased(
    x: Tensor, op: str, align_corners: bool, scales_h: float, scales_w: float, shape: Sizes
) -> Tensor:
    assert x.dtype != np.uint8, "bytes, which PyTorch resizes in fixed point"
    for axis, scale in [(3, scales_w), (2, scales_h)]:
        if x.shape[axis] != shape[axis]:
            taps = antialiasing_taps(x.shape[axis], shape[axis], op, align_corners, scale)
            x = by_taps(x, axis, *taps)
    return x


@implements(
    "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward",
    ignores="output_size input_size",
)
def antialiased_gradient(
    x: Tensor, op: str, align_corners: bool, scales_h: float, scales_w: float, shape: Sizes
) -> Tensor:
    for axis, scale in [(2, scales_h), (3, scales_w)]:
        if x.shape[axis] != shape[axis]:
            places, weights = antialiasing_taps(
                shape[axis], x.shape[axis], op, align_corners, scale
            )
            x = back_by_taps(x, axis, places, weights, shape[axis])
    return x
