"""Sliding windows over images."""

from compiler.dtypes import FLOAT, REAL
from compiler.errors import ProgramError
from compiler.ir import tensor
from compiler.ir.tensor import PoolAxis, Pooling
from compiler.ir.value import Value
from compiler.ops.attributes import DataFormat, Padding, Window
from compiler.ops.table import op
from compiler.request import Shape


@op("MaxPool", REAL, aliases=("MaxPoolV2", "max_pool2d"), elementwise=False)
def max_pool(
    input: Value,
    *,
    ksize: Window,
    strides: Window,
    padding: Padding,
    data_format: DataFormat = "NHWC",
) -> Value:
    """The largest value of each window. NaN propagates, and padding is never chosen."""
    return tensor.max_pool(input, _pooling(input.shape, ksize, strides, padding, data_format))


@op("MaxPoolGrad", FLOAT, aliases=("MaxPoolGradV2",), max_ulps=None, elementwise=False)
def max_pool_grad(
    orig_input: Value,
    orig_output: Value,
    grad: Value,
    *,
    ksize: Window,
    strides: Window,
    padding: Padding,
    data_format: DataFormat = "NHWC",
) -> Value:
    """Each window's gradient, sent to its first maximum. Overlapping windows add."""
    pooling = _pooling(orig_input.shape, ksize, strides, padding, data_format)
    pooled = pooling.output_shape(orig_input.shape)
    for name, operand in (("orig_output", orig_output), ("grad", grad)):
        if operand.shape != pooled:
            raise ProgramError(
                f"{name} must have the pooled shape {list(pooled)}, not {list(operand.shape)}"
            )
    return tensor.max_pool_grad(orig_input, grad, pooling)


def _pooling(
    shape: Shape, ksize: Shape, strides: Shape, padding: str | int, data_format: str
) -> Pooling:
    if len(shape) != 4:
        raise ProgramError(f"pooling needs rank 4, as {data_format}, not shape {list(shape)}")
    first = 1 if data_format == "NHWC" else 2

    def along_plane(name: str, sizes: Shape) -> Shape:
        if len(sizes) < 4:
            return sizes[0], sizes[-1]
        if {*sizes[:first], *sizes[first + 2 :]} != {1}:
            raise ProgramError(
                f"{name} {list(sizes)} must be 1 along the batch and the channels of {data_format}"
            )
        return sizes[first : first + 2]

    axes = zip(
        shape[first : first + 2],
        along_plane("ksize", ksize),
        along_plane("strides", strides),
        strict=True,
    )
    height, width = (_slide(size, window, stride, padding) for size, window, stride in axes)
    return Pooling(height, width, data_format == "NHWC")


def _slide(size: int, window: int, stride: int, padding: str | int) -> PoolAxis:
    if padding == "SAME":
        total = max(0, (-(-size // stride) - 1) * stride + window - size) if size else 0
        return PoolAxis(size, window, stride, total // 2, total - total // 2)
    pad = padding if isinstance(padding, int) else 0
    axis = PoolAxis(size, window, stride, pad, pad)
    if pad >= window or (size == 0 and axis.outputs):
        raise ProgramError(
            f"padding {pad} leaves a window of {window} with nothing but padding in it"
        )
    return axis
