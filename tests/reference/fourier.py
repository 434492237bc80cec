"""Fourier transforms, by NumPy in long double."""

import math

import numpy as np

from tests.reference.formats import part_of, widened
from tests.reference.registry import structured
from tests.reference.structured import Accumulated

# The bound on a transform's error, in epsilons of its root mean square.
EPSILONS = 8


def _reference(function, result_type):
    def compute(x, axis=-1, fft_length=None, norm="backward"):
        y = function(widened(x).astype(np.result_type(x, np.longdouble)), fft_length, axis, norm)
        spread = np.sqrt(np.mean(abs(y) ** 2, axis, keepdims=True))
        # One element may carry the whole of the error.
        allowance = EPSILONS * spread * math.sqrt(y.shape[axis])
        return Accumulated(np.dtype(result_type(x.dtype)), y, allowance)

    return compute


structured("FFT", "C")(_reference(np.fft.fft, np.dtype))
structured("IFFT", "C")(_reference(np.fft.ifft, np.dtype))
structured("RFFT", "float32 float64")(_reference(np.fft.rfft, lambda x: np.result_type(x, 1j)))
structured("IRFFT", "C")(_reference(np.fft.irfft, part_of))
