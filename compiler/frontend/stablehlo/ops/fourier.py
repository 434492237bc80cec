"""Fourier transforms."""

from collections.abc import Sequence

from compiler.frontend.stablehlo.module import Type
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.tensors import broadcast_to, scalar
from compiler.frontend.tracing import op
from compiler.ir.value import Value


@rule("fft")
def fft(x: Value, *, fft_type: str, fft_length: Sequence[int], result: Type) -> Value:
    """The real transform is along the last axis. It comes first in RFFT, and last in IRFFT."""
    if 0 in fft_length:
        last = fft_length[-1] and result.shape[-1]
        return broadcast_to(scalar(0, result.dtype), (*x.shape[:-1], last or 0))
    x = op("RFFT", x, fft_length=fft_length[-1]) if fft_type == "RFFT" else x
    complex_op = "IFFT" if fft_type.startswith("I") else "FFT"
    for axis in range(-len(fft_length), -1 if fft_type.endswith("RFFT") else 0):
        x = op(complex_op, x, axis=axis)
    return op("IRFFT", x, fft_length=fft_length[-1]) if fft_type == "IRFFT" else x
