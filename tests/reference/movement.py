"""Ops that move, make, pick and slide, from NumPy's indexing and plain loops."""

import itertools
import math

import numpy as np

from tests.reference.formats import finfo, widened
from tests.reference.registry import structured
from tests.reference.structured import SUM_EPSILONS, Accumulated, summed

_ALL = "B I F C"

structured("Transpose", _ALL)(lambda x, perm=None: np.transpose(x, perm))
structured("ReverseV2", _ALL)(lambda x, axis=None: np.flip(x, axis))
structured("BroadcastTo", _ALL)(np.broadcast_to)
structured("Tile", _ALL)(lambda x, multiples: np.tile(x, multiples))
structured("Diagonal", _ALL)(np.diagonal)
structured("ConcatV2", _ALL)(lambda *values, axis=0: np.concatenate(values, axis))
structured("Pack", _ALL)(lambda *values, axis=0: np.stack(values, axis))
structured("Fill", _ALL)(lambda value, dims: np.broadcast_to(value, dims))
structured("All", "B")(lambda x, axis=None, keepdims=False: x.all(axis, keepdims=keepdims))
structured("Any", "B")(lambda x, axis=None, keepdims=False: x.any(axis, keepdims=keepdims))


def _comparable(x):
    return x if x.dtype.kind in "biu" else widened(x)


@structured("ArgMax", "B I F")
def arg_max(x, axis=0, keepdims=False, to="int64"):
    return np.asarray(_comparable(x).argmax(axis, keepdims=keepdims), to)


@structured("ArgMin", "B I F")
def arg_min(x, axis=0, keepdims=False, to="int64"):
    return np.asarray(_comparable(x).argmin(axis, keepdims=keepdims), to)


@structured("Split", _ALL)
def split(x, axis=0, num_split=None, size_splits=None):
    return tuple(np.split(x, num_split or np.cumsum(size_splits[:-1], dtype=int), axis))


@structured("Pad", _ALL)
@structured("PadV2", _ALL)
def pad(x, fill=None, *, paddings):
    shape = [max(a, 0) + size + max(b, 0) for size, (a, b) in zip(x.shape, paddings, strict=True)]
    grown = np.zeros(shape, x.dtype) if fill is None else np.broadcast_to(fill, shape).copy()
    starts = [max(before, 0) for before, _ in paddings]
    grown[tuple(slice(at, at + size) for at, size in zip(starts, x.shape, strict=True))] = x
    crops = [slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(shape, paddings, strict=True)]
    return grown[(*crops, ...)]


@structured("MirrorPad", _ALL)
def mirror_pad(x, paddings, mode="REFLECT"):
    return np.pad(x, paddings, mode.lower()) if x.ndim else x


def _subscript(begin, end, strides=None, **masks):
    def entry(at, start, stop, step):
        marked = {name for name, mask in masks.items() if mask >> at & 1}
        if "ellipsis_mask" in marked:
            return ...
        if "new_axis_mask" in marked:
            return None
        if "shrink_axis_mask" in marked:
            return start
        start = None if "begin_mask" in marked else start
        return slice(start, None if "end_mask" in marked else stop, step)

    return tuple(map(entry, itertools.count(), begin, end, strides or itertools.repeat(1)))


@structured("StridedSlice", _ALL)
def strided_slice(x, **attrs):
    return x[_subscript(**attrs)]


@structured("TensorStridedSliceUpdate", _ALL)
def strided_slice_update(x, value, **attrs):
    updated = x.copy()
    updated[_subscript(**attrs)] = value
    return updated


@structured("ExtractWindows", _ALL)
def extract_windows(x, window, strides, dilations):
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, reach)
    return every[tuple(slice(None, None, step) for step in (*strides, *dilations))]


@structured("Bitcast", "I F C")
def bitcast(x, to):
    size = np.dtype(to).itemsize
    shape = x.shape[:-1] if size > x.itemsize else (*x.shape, x.itemsize // size)
    return np.frombuffer(x.tobytes(), to).reshape(x.shape if size == x.itemsize else shape)


@structured("Range", "I F")
def arange(limit, start=0, delta=1, to="int32"):
    length = max(0, math.ceil((limit - start) / delta))
    return np.array([start + i * delta for i in range(length)]).astype(to)


@structured("OneHot", _ALL)
def one_hot(indices, on, off, depth, axis=-1):
    is_on = indices.astype(object)[..., None] == np.arange(depth)
    return np.moveaxis(np.where(is_on.astype(bool), on, off), -1, axis)


def _positions(indices, size, mode):
    return np.clip(indices.astype(np.int64), 0, size - 1) if mode == "clip" else indices


@structured("GatherV2", _ALL)
def gather(x, indices, axis=0, batch_dims=0, mode="error"):
    axis %= x.ndim
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    result, indices = np.empty(shape, x.dtype), _positions(indices, x.shape[axis], mode)
    for batch in np.ndindex(x.shape[:batch_dims]):
        result[batch] = np.take(x[batch], np.asarray(indices[batch], np.int64), axis - batch_dims)
    return result


@structured("GatherNd", _ALL)
def gather_nd(x, indices, batch_dims=0):
    result = np.empty(indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :], x.dtype)
    for at in np.ndindex(indices.shape[:-1]):
        result[at] = x[(*at[:batch_dims], *indices[at].tolist())]
    return result


@structured("TakeAlongAxis", _ALL)
def take_along_axis(x, indices, axis=-1):
    return np.take_along_axis(x, indices.astype(np.int64), axis)


@structured("Einsum", "I F C")
def einsum(*operands, equation):
    return summed(lambda *wide: np.einsum(equation, *wide), *operands)


@structured("BatchMatMulV2", "I F C")
def batch_matmul(x, y, adj_x=False, adj_y=False):
    def adjoint(z):
        return (z.conj() if z.dtype.kind == "c" else z).mT

    return summed(np.matmul, adjoint(x) if adj_x else x, adjoint(y) if adj_y else y)


def _taps(sizes, window, strides, dilations, padding, explicit_paddings):
    """The positions of the results, and each (result, tap, input) that is not over padding."""
    counts, axes = [], []
    for axis, (size, length, stride, dilation) in enumerate(
        zip(sizes, window, strides, dilations, strict=True)
    ):
        reach = (length - 1) * dilation + 1
        before, after = explicit_paddings[axis] if explicit_paddings else (0, 0)
        count = max(0, (size + before + after - reach) // stride + 1)
        if padding == "SAME":
            count = -(-size // stride)
            before = max(0, (count - 1) * stride + reach - size) // 2
        places = itertools.product(range(count), range(length))
        triples = [(at, tap, at * stride + tap * dilation - before) for at, tap in places]
        counts.append(count)
        axes.append([triple for triple in triples if 0 <= triple[2] < size])
    return counts, [tuple(zip(*each, strict=True)) for each in itertools.product(*axes)]


def _in_format(function, data_format):
    """`function` takes and gives images with the batch and the channels last."""
    axes = (0, -1) if data_format == "NHWC" else (0, 1)
    return lambda x, *rest: np.moveaxis(
        function(np.moveaxis(x, axes, (-2, -1)), *rest), (-2, -1), axes
    )


def _dense(weights, channels):
    """A grouped filter as a full one, with zeros between the groups."""
    *window, depth, results = weights.shape
    dense, each = np.zeros((*window, channels, results), weights.dtype), results * depth // channels
    for group in range(channels // depth):
        own = slice(group * each, (group + 1) * each)
        dense[..., group * depth : (group + 1) * depth, own] = weights[..., own]
    return dense


@structured("Conv2D", "I F C")
def conv(x, weights, strides, dilations, padding, data_format, explicit_paddings=()):
    def convolve(x, weights):
        window, dense = weights.shape[:-2], _dense(weights, x.shape[-1])
        counts, taps = _taps(x.shape[:-2], window, strides, dilations, padding, explicit_paddings)
        result = np.zeros((*counts, x.shape[-2], weights.shape[-1]), x.dtype)
        for at, tap, source in taps:
            result[at] += x[source] @ dense[tap]
        return result

    return summed(_in_format(convolve, data_format), x, weights)


@structured("DepthwiseConv2dNative", "I F C")
def depthwise_conv(x, weights, **attrs):
    return conv(x, weights.reshape(*weights.shape[:-2], 1, -1), **attrs)


@structured("Conv2DBackpropInput", "I F C")
def conv_backprop_input(
    weights, grad, input_sizes, strides, dilations, padding, data_format, explicit_paddings=()
):
    channels, *sizes = np.roll(input_sizes[1:], 1 if data_format == "NHWC" else 0).tolist()

    def scatter(grad, weights):
        window, dense = weights.shape[:-2], _dense(weights, channels)
        result = np.zeros((*sizes, input_sizes[0], channels), grad.dtype)
        for at, tap, source in _taps(sizes, window, strides, dilations, padding, explicit_paddings)[
            1
        ]:
            result[source] += grad[at] @ dense[tap].T
        return result

    return summed(_in_format(scatter, data_format), grad, weights)


@structured("AvgPool", "F")
def avg_pool(x, ksize, strides, padding, data_format, explicit_paddings=()):
    def average(x):
        ones = [1] * len(ksize)
        counts, taps = _taps(x.shape[:-2], ksize, strides, ones, padding, explicit_paddings)
        total, terms = np.zeros((*counts, *x.shape[-2:]), x.dtype), np.zeros((*counts, 1, 1))
        for at, _, source in taps:
            total[at] += x[source]
            terms[at] += 1
        return total / terms

    return summed(_in_format(average, data_format), x)


def philox(counter, key):
    """Philox 4x32-10 on Python integers, as Salmon and others' paper gives it."""
    for _ in range(10):
        high0, low0 = divmod(counter[0] * 0xD2511F53, 2**32)
        high1, low1 = divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


@structured("Philox", "uint32")
def philox_words(*words):
    wide = [x.astype(np.uint64) for x in np.broadcast_arrays(*words)]
    return tuple(np.asarray(x, np.uint32) for x in philox(wide[:4], wide[4:]))


def _fractions(seed, count, dtype):
    """The stream's first numbers in [0, 1), exactly."""
    pair = [int(x) % 2**64 for x in [*seed.ravel().tolist(), 0][:2]]
    mixed = philox(
        [x >> shift & 2**32 - 1 for x in pair for shift in (0, 32)], [0x3EC8F720, 0x02461E29]
    )
    words = [x for block in range(count) for x in philox([block, 0, *mixed[2:]], mixed[:2])]
    if np.dtype(dtype).itemsize == 8:
        words = [high << 32 | low for high, low in zip(words[::2], words[1::2], strict=True)]
    scale = 2 ** int(finfo(np.dtype(dtype)).nmant)
    return np.array([word % scale / scale for word in words[:count]])


@structured("StatelessRandomUniform", "I")
def random_uniform(seed, shape, to="float32"):
    return _fractions(seed, math.prod(shape), to).astype(to).reshape(shape)


@structured("StatelessRandomNormal", "I")
def random_normal(seed, shape, to="float32"):
    size, carrier = math.prod(shape), "float64" if to == "float64" else "float32"
    first, second = (
        _fractions(seed, size + size % 2, carrier).astype(np.longdouble).reshape(-1, 2).T
    )
    radius = np.sqrt(-2 * np.log(np.maximum(first, np.finfo(carrier).eps / 2)))
    angle = 8 * np.arctan(np.longdouble(1)) * second
    value = np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).ravel()[:size]
    allowance = SUM_EPSILONS / 4 * radius.repeat(2)[:size]
    return Accumulated(np.dtype(to), value.reshape(shape), allowance.reshape(shape))
