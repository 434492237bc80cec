"""Convolutions and their gradients. Images have their channels first."""

import math

from kernelmill.pytorch.library.axes import corner, per_axis
from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np, tf


@helper
def as_filter(weight: Tensor) -> Tensor:
    return tf.Transpose(weight, [*range(2, weight.ndim), 1, 0])


@helper
def convolved(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes) -> Tensor:
    return tf.Conv2D(
        x,
        as_filter(weight),
        strides=stride,
        padding="EXPLICIT",
        explicit_paddings=[[size, size] for size in padding],
        dilations=dilation,
        data_format="NCHW",
    )


@helper
def convolved_back(
    y: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, shape: Sizes
) -> Tensor:
    """The transpose of `convolved`, for an image of this shape."""
    return tf.Conv2DBackpropInput(
        as_filter(weight),
        y,
        input_sizes=shape,
        strides=stride,
        padding="EXPLICIT",
        explicit_paddings=[[size, size] for size in padding],
        dilations=dilation,
        data_format="NCHW",
    )


@implements("convolution", "result", ignores="groups")
def convolution_of(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    shape: Sizes,
) -> Tensor:
    stride, padding, dilation = [per_axis(one, x.ndim - 2) for one in (stride, padding, dilation)]
    if transposed:
        # An output padding of a whole stride makes room for a further pixel of `x`.
        more = [size // stride[at] for at, size in enumerate(per_axis(output_padding, x.ndim - 2))]
        x = tf.Pad(x, paddings=[[0, size] for size in [0, 0, *more]]) if max(more) else x
        y = convolved_back(x, weight, stride, padding, dilation, shape)
    else:
        y = convolved(x, weight, stride, padding, dilation)
    return y if bias is None else tf.BiasAdd(y, bias, data_format="NCHW")


@helper
def weight_gradient(
    x: Tensor, grad: Tensor, shape: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Tensor:
    """Of `convolved`: for each tap, the pixels under it times the gradients, summed over pixels."""
    groups = x.shape[1] // shape[1]
    pads = [[0, 0], *[[size, size] for size in padding], [0, 0]]
    windows = tf.ExtractWindows(
        tf.Pad(np.moveaxis(x, 1, -1), paddings=pads),
        window=[1, *shape[2:], 1],
        strides=[1, *stride, 1],
        dilations=[1, *dilation, 1],
    )
    # A transposed convolution's output padding leaves windows that no gradient meets.
    windows = corner(windows, [None, *grad.shape[2:]])
    pixels, taps = grad.shape[0] * math.prod(grad.shape[2:]), math.prod(shape[2:])
    left = windows.reshape(pixels, groups, shape[1], taps)
    right = np.moveaxis(grad, 1, -1).reshape(pixels, groups, shape[0] // groups)
    if shape[1] == 1 and groups > 1:
        sums = tf.Sum(left.transpose(0, 3, 1, 2) * right[:, None], axis=0)
        return sums.reshape(taps, shape[0]).T.reshape(shape)
    left = left.transpose(1, 3, 2, 0).reshape(groups, taps * shape[1], pixels)
    sums = tf.MatMul(left, right.transpose(1, 0, 2)).reshape(groups, taps, shape[1], -1)
    return sums.transpose(0, 3, 2, 1).reshape(shape)


@implements("convolution_backward", ignores="bias_sizes output_padding groups output_mask")
def convolution_gradients(
    x: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
) -> Tensor:
    """`x` is the result's gradient."""
    stride, padding, dilation = [per_axis(one, x.ndim - 2) for one in (stride, padding, dilation)]
    if transposed:
        of_input = corner(convolved(x, weight, stride, padding, dilation), input.shape)
        of_weight = weight_gradient(x, input, weight.shape, stride, padding, dilation)
    else:
        of_input = convolved_back(x, weight, stride, padding, dilation, input.shape)
        of_weight = weight_gradient(input, x, weight.shape, stride, padding, dilation)
    return of_input, of_weight, tf.Sum(x, axis=[0, *range(2, x.ndim)])
