"""The functions that drawn programs call and NumPy lacks, written in NumPy. Images are NCHW."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _windows(x, size, stride, padding, fill):
    if padding == "SAME":
        totals = [(-(-n // stride) - 1) * stride + size - n for n in x.shape[2:]]
        sides = [(0, 0), (0, 0), *((n // 2, n - n // 2) for n in totals)]
        x = np.pad(x, sides, constant_values=fill)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def conv(x, w, strides, padding, data_format):
    if not x.shape[1]:
        raise ValueError("a convolution needs a channel")
    return np.einsum("nchwij,ijcf->nfhw", _windows(x, len(w), strides, padding, 0), w)


def max_pool(x, ksize, strides, padding, data_format):
    return _windows(x, ksize, strides, padding, -np.inf).max((4, 5))


def average_pool(x, ksize, strides, padding, data_format):
    return np.nanmean(_windows(x, ksize, strides, padding, np.nan), (4, 5))


NAMES = {"np": np, "softmax": softmax, "Conv2D": conv, "MaxPool": max_pool, "AvgPool": average_pool}
