"""Normalisations. A variance is the mean square of the deviations, which avoids cancellation."""

from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.graph import dtype_of
from compiler.frontend.onnx.ops.common import add, div, equal, mul, sub
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import broadcast_to, on_axis, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.sizes import surely_equal, surely_multiple
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis


def _mean(x: Value, axes: list[int]) -> Value:
    return op("Mean", x, axis=axes, keepdims=True)


def _moments(x: Value, axes: list[int]) -> tuple[Value, Value]:
    mean = _mean(x, axes)
    return mean, _mean(op("Square", sub(x, mean)), axes)


def _standardised(x: Value, axes: list[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The standardised tensor, its mean, and the inverse of its standard deviation."""
    mean, variance = _moments(x, axes)
    inverse = op("Rsqrt", add(variance, epsilon))
    return mul(sub(x, mean), inverse), mean, inverse


def _per_channel(x: Value, like: Value) -> Value:
    return implicit_cast(on_axis(x, 1, len(like.shape)), like.dtype)


def _axes_from(axis: int, x: Value) -> list[int]:
    return list(range(resolve_axis(axis, len(x.shape)), len(x.shape)))


@onnx_op("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    y, *statistics = _standardised(x, _axes_from(axis, x), epsilon)
    y = mul(y, scale) if bias is None else add(mul(y, scale), bias)
    return [y, *(implicit_cast(one, dtype_of(stash_type)) for one in statistics)]


@onnx_op("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    inverse = op("Rsqrt", add(_mean(mul(x, x), _axes_from(axis, x)), epsilon))
    return mul(implicit_cast(mul(x, inverse), scale.dtype), scale)


@onnx_op("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    if (image := _ungrouped(x)) is not None:
        return reshaped(_in_groups(image, x.shape[1], scale, bias, epsilon), x.shape)
    y = _standardised(x, list(range(2, len(x.shape))), epsilon)[0]
    return add(mul(y, _per_channel(scale, x)), _per_channel(bias, x))


def _ungrouped(x: Value) -> Value | None:
    """The image behind a group norm, which PyTorch exports as a reshape and an instance norm."""
    if x.op != "Reshape" or len(x.shape) != 3 or len((image := x.args[0]).shape) < 3:
        return None
    (batch, channels, *_), groups = image.shape, x.shape[1]
    is_whole = type(groups) is int and groups > 0 and surely_multiple(channels, groups)
    return image if is_whole and surely_equal(batch, x.shape[0]) else None


def _in_groups(x: Value, groups: int, scale: Value, bias: Value, epsilon: float) -> Value:
    """Standardises each group of channels. The scale and bias are by channel or by group.

    A group's moments are put together from its channels', so the image keeps its axes, and may lie
    in memory with its channels first or last.
    """
    if not x.size:
        return x
    mean, variance = _moments(x, list(range(2, len(x.shape))))
    grouped = (x.shape[0], groups, x.shape[1] // groups)
    means, variances = reshaped(mean, grouped), reshaped(variance, grouped)
    scale, bias = (
        implicit_cast(reshaped(one, (groups, one.size // groups)), x.dtype) for one in (scale, bias)
    )
    shift = sub(means, _mean(means, [2]))
    factor = mul(op("Rsqrt", add(_mean(add(variances, op("Square", shift)), [2]), epsilon)), scale)
    factor, offset = broadcast_to(factor, grouped), add(mul(shift, factor), bias)
    return add(mul(sub(x, mean), reshaped(factor, mean.shape)), reshaped(offset, mean.shape))


@onnx_op("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Value:
    """The scale and the bias are for each group in opset 18, and later for each channel."""
    channels = x.shape[1]
    if channels % num_groups or scale.size not in (channels, num_groups):
        raise ProgramError(
            f"{channels} channels and {scale.size} scales fit no {num_groups} groups"
        )
    return _in_groups(x, num_groups, scale, bias, epsilon)


@onnx_op("BatchNormalization")
def batch_norm(
    x: Value,
    *parameters: Value,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    channels = x if len(x.shape) > 1 else reshaped(x, (x.size, 1))
    scale, bias, mean, variance = (
        _per_channel(one, channels) if spatial else one for one in parameters
    )
    running = []
    if training_mode:
        mean, variance = _moments(channels, [0, *range(2, len(x.shape))])
        for old, new in zip(parameters[2:], (mean, variance), strict=True):
            new = implicit_cast(reshaped(new, old.shape), old.dtype)
            running.append(add(mul(old, momentum), mul(new, 1 - momentum)))
    factor = mul(scale, op("Rsqrt", add(variance, epsilon)))
    return [reshaped(add(mul(sub(channels, mean), factor), bias), x.shape), *running]


@onnx_op("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(x, axes)
    return div(sub(x, mean), add(op("Sqrt", variance), epsilon))


def p_norm(x: Value, p: int, axes: list[int]) -> Value:
    """The p-norm over the axes, which are kept with size 1."""
    terms = op("Abs", x) if p == 1 else mul(x, x) if p == 2 else op("Pow", op("Abs", x), p)
    total = op("Sum", terms, axis=axes, keepdims=True)
    return total if p == 1 else op("Sqrt", total) if p == 2 else op("Pow", total, 1 / p)


@onnx_op("LpNormalization")
def lp_norm(x: Value, *, axis: int, p: int) -> Value:
    norm = p_norm(x, p, [axis])
    return select(equal(norm, 0), 0, div(x, norm))


@onnx_op("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    others = len(x.shape) - 2
    padded = op(
        "Pad", mul(x, x), paddings=[(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * others]
    )
    windows = op("ExtractWindows", padded, window=[1, size, *[1] * others])
    total = op("Sum", reshaped(windows, (*x.shape, size)), axis=-1)
    return div(x, op("Pow", add(mul(total, alpha / size), bias), beta))
