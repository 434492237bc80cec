"""Shape, reduction, window and contraction ops.

Each gives an array that must match bit for bit, or an `Accumulated` where the order of the
steps is the compiler's choice.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tests.reference.errors import assert_same_bits
from tests.reference.formats import carrier_of, finfo, group_of, spacing, widened
from tests.reference.registry import REFERENCES, structured

SUM_EPSILONS = 64


class Accumulated(NamedTuple):
    """A true value in a wider type, and how many epsilons of error it may have gathered."""

    dtype: np.dtype
    value: np.ndarray
    allowance: np.ndarray


@np.errstate(all="ignore")
def assert_matches(got, expected):
    if not isinstance(expected, Accumulated):
        return assert_same_bits(got, np.asarray(expected))
    dtype, value, allowance = expected
    assert (got.dtype, got.shape) == (dtype, np.shape(value))
    carrier = finfo(carrier_of(dtype))
    tolerance = allowance * float(carrier.eps) + SUM_EPSILONS * float(carrier.smallest_subnormal)
    if carrier_of(dtype) != dtype:
        tolerance = tolerance + spacing(abs(value) + tolerance, dtype) / 2
    wide, rounded = widened(got), widened(np.asarray(value).astype(dtype))
    close = (abs(wide - value) <= tolerance) & np.isfinite(value)
    good = close | (wide == rounded) | (np.isnan(wide) & np.isnan(value))
    at = tuple(np.argwhere(~good)[0].tolist()) if not good.all() else None
    assert at is None, f"{np.count_nonzero(~good)} wrong; at {at}, {got[at]} is not {value[at]}"


def summed(function, *operands):
    """Apply a sum of products: exactly, wrapping, on integers, and in a wider type otherwise."""
    dtype = operands[0].dtype
    if group_of(dtype) == "I":
        return np.asarray(function(*(x.astype(np.uint64) for x in operands))).astype(dtype)
    wide = [widened(x) for x in operands]
    magnitudes = function(*(abs(x) for x in wide))
    return Accumulated(dtype, np.asarray(function(*wide)), SUM_EPSILONS * magnitudes)


def _axes(x, axis):
    return tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).astype(int))


def _count(x, axis):
    return math.prod(x.shape[a] for a in _axes(x, axis))


@structured("Reshape", "B I F C")
def reshape(x, shape):
    return x.reshape(shape)


@structured("ExpandDims", "B I F C")
def expand_dims(x, axis):
    return np.expand_dims(x, axis)


@structured("Squeeze", "B I F C")
def squeeze(x, axis=None):
    return np.squeeze(x, None if axis is None else _axes(x, axis))


@structured("BiasAddV1", "I F C")
@structured("BiasAdd", "I F C")
def bias_add(x, bias, data_format="NHWC"):
    trailing = x.ndim - 2 if data_format == "NCHW" else 0
    return REFERENCES["AddV2"][x.dtype.name].compute(x, bias.reshape(bias.shape + (1,) * trailing))


@structured("BiasAddGrad", "I F C")
def bias_add_grad(x, data_format="NHWC"):
    channel = 1 if data_format == "NCHW" else x.ndim - 1
    return total(x, [a for a in range(x.ndim) if a != channel])


@structured("Sum", "I F C")
def total(x, axis=None, keepdims=False):
    return summed(lambda v: v.sum(_axes(x, axis), keepdims=keepdims), x)


@structured("Mean", "I F C")
def mean(x, axis=None, keepdims=False):
    if group_of(x.dtype) == "I":
        total = x.sum(_axes(x, axis), f"{x.dtype.kind}8", keepdims=keepdims)
        terms = total.dtype.type(_count(x, axis) or 1)
        return np.asarray((total - np.fmod(total, terms)) // terms).astype(x.dtype)
    return summed(lambda v: v.sum(_axes(x, axis), keepdims=keepdims) / _count(x, axis), x)


@structured("Prod", "I F C")
def product(x, axis=None, keepdims=False):
    if group_of(x.dtype) == "I":
        return np.asarray(x.astype(np.uint64).prod(_axes(x, axis), keepdims=keepdims)).astype(
            x.dtype
        )
    value = np.asarray(widened(x).prod(_axes(x, axis), keepdims=keepdims))
    # In any order, each factor brings one rounding: half an epsilon, or under 2 if complex.
    return Accumulated(
        x.dtype, value, abs(value) * _count(x, axis) * (2 if x.dtype.kind == "c" else 0.5)
    )


def _largest(x, axes, keepdims=False):
    if group_of(x.dtype) == "I":
        return np.asarray(x.max(axes, keepdims=keepdims))
    wide = widened(x)
    largest = wide.max(axes, keepdims=keepdims)
    all_negative = np.signbit(wide).all(axes, keepdims=keepdims)
    return np.where(largest == 0, np.where(all_negative, -0.0, 0.0), largest).astype(x.dtype)


@structured("Max", "I F")
def largest(x, axis=None, keepdims=False):
    return _largest(x, _axes(x, axis), keepdims)


@structured("Min", "I F")
def smallest(x, axis=None, keepdims=False):
    mirror = np.invert if group_of(x.dtype) == "I" else np.negative
    return np.asarray(mirror(largest(mirror(x), axis, keepdims)))


@structured("Softmax", "F")
def softmax(x, axis=-1):
    shifted = widened(x) - widened(x).max(axis, keepdims=True, initial=-np.inf)
    value = np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)
    # The rounding of the shift is magnified by exp; then come exp, the sum and the division.
    steps = np.nan_to_num(abs(shifted), posinf=0) + 4 + SUM_EPSILONS
    return Accumulated(x.dtype, value, value * steps)


def _spatial(sizes, data_format):
    sizes = np.atleast_1d(sizes).tolist()
    if len(sizes) == 4:
        return sizes[1:3] if data_format == "NHWC" else sizes[2:]
    return sizes * 2 if len(sizes) == 1 else sizes


def _windows(size, window, stride, padding):
    """The slices of one axis that the windows cover, padding left out."""
    if padding == "SAME":
        count = -(-size // stride)
        before = max((count - 1) * stride + window - size, 0) // 2
    else:
        before = 0 if padding == "VALID" else padding
        count = (size + 2 * before - window) // stride + 1
    starts = (i * stride - before for i in range(count))
    return [slice(max(start, 0), min(start + window, size)) for start in starts]


def _pooling(x, ksize, strides, padding, data_format):
    """The order of axes that gives NCHW, and the windows along H and along W."""
    order = (0, 3, 1, 2) if data_format == "NHWC" else (0, 1, 2, 3)
    sizes = x.transpose(order).shape[2:]
    axes = zip(sizes, _spatial(ksize, data_format), _spatial(strides, data_format), strict=True)
    return order, *(_windows(*axis, padding) for axis in axes)


@structured("MaxPool", "I F")
def max_pool(x, ksize, strides, padding, data_format="NHWC"):
    order, rows, columns = _pooling(x, ksize, strides, padding, data_format)
    x = x.transpose(order)
    pooled = np.empty((*x.shape[:2], len(rows), len(columns)), x.dtype)
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        pooled[:, :, i, j] = _largest(x[:, :, row, column], (2, 3))
    return pooled.transpose(np.argsort(order))


@structured("MaxPoolGrad", "F")
def max_pool_grad(x, pooled, grad, ksize, strides, padding, data_format="NHWC"):
    order, rows, columns = _pooling(x, ksize, strides, padding, data_format)
    x = widened(x.transpose(order))
    # argmax takes the first NaN, or else the first maximum. This puts -0 below +0 for it.
    x = np.where((x == 0) & np.signbit(x), -np.finfo(x.dtype).smallest_subnormal, x)
    batch, channel = np.indices(x.shape[:2])

    def scatter(grad):
        result = np.zeros(x.shape, grad.dtype)
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            window = x[:, :, row, column]
            flat = window.reshape(*x.shape[:2], math.prod(window.shape[2:]))
            down, across = divmod(flat.argmax(-1), window.shape[3])
            winner = batch, channel, row.start + down, column.start + across
            result[winner] += grad.transpose(order)[:, :, i, j]
        return result.transpose(np.argsort(order))

    return summed(scatter, grad)


@structured("MatMul", "I F C")
def matmul(a, b, transpose_a=False, transpose_b=False):
    return summed(np.matmul, a.mT if transpose_a else a, b.mT if transpose_b else b)


@structured("Attention", "F")
@structured("MaskedAttention", "F")
def attention(q, k, v, bias=None, causal=False, scale=None):
    """An error in a score is a relative error in its weight, and in the sum of the weights."""
    dtype, (q, k, v) = q.dtype, map(widened, (q, k, v))
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    bias = 0 if bias is None else widened(bias)
    scores = q @ k.mT * scale + bias
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = powers / powers.sum(-1, keepdims=True)
    errors = np.where(weights > 0, SUM_EPSILONS * abs(q * scale) @ abs(k).mT + 2 * abs(scores), 0)
    errors = errors + (weights * errors).sum(-1, keepdims=True) + 2 * SUM_EPSILONS
    # Tensor cores round the weights to the half.
    errors += float(finfo(dtype).eps) / float(finfo(carrier_of(dtype)).eps)
    return Accumulated(dtype, weights @ v, weights * errors @ abs(v))
