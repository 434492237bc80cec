"""`np.fft` and `scipy.fft`."""

from collections.abc import Callable
from typing import Any

from compiler.dtypes import FLOAT16, FLOAT64, sized
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axes,
    Axis,
    Flag,
    Size,
    Sizes,
    Word,
    choice,
)
from compiler.frontend.arrays.promotion import inexact
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import as_count
from compiler.frontend.functions.moving import roll
from compiler.frontend.functions.table import function
from compiler.frontend.functions.ufuncs import divide, multiply
from compiler.frontend.tensors import iota
from compiler.frontend.tracing import op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis

# The op that each transform applies to its last axis. A Hermitian transform is the real one in the
# other direction.
_OPS = {
    "fft": "FFT",
    "ifft": "IFFT",
    "rfft": "RFFT",
    "irfft": "IRFFT",
    "hfft": "IRFFT",
    "ihfft": "RFFT",
}
_OPPOSITE_NORMS = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _transformed(name: str, x: Value, sizes: Any, axes: Any, norm: str | None) -> Value:
    """The transform `name` over several axes. A size of None or -1 is the default for its axis."""
    norm = choice("backward" if norm is None else norm, f"{name}'s norm", *_OPPOSITE_NORMS)
    if axes is None:
        axes = range(-len(x.shape if sizes is None else sizes), 0)
    if sizes is not None and len(sizes) != len(axes):
        raise ProgramError(f"{name} needs as many sizes in s as there are axes")
    last, is_hermitian = _OPS[name], "h" in name
    if not axes:
        if "R" in last:
            raise ProgramError(f"{name} needs at least one axis")
        return x
    lengths = [
        x.shape[resolve_axis(axis, len(x.shape))] if size == -1 else size
        for axis, size in zip(axes, sizes or [None] * len(axes), strict=True)
    ]
    steps = [(last.replace("R", ""), *pair) for pair in zip(axes, lengths, strict=True)][:-1]
    steps.insert(len(steps) if last == "IRFFT" else 0, (last, axes[-1], lengths[-1]))
    x = inexact(x)
    if last == "RFFT" and x.dtype.kind == "complex":
        raise ProgramError(f"{name} takes real numbers, not {x.dtype}: use fft, or take .real")
    part = x.dtype.part.carrier
    x = implicit_cast(x, part if last == "RFFT" else sized("complex", 2 * part.bits))
    x = op("Conj", x) if name == "hfft" else x
    for step, axis, length in steps:
        scaling = _OPPOSITE_NORMS[norm] if is_hermitian else norm
        x = op(step, x, axis=axis, fft_length=length, norm=scaling)
    return op("Conj", x) if name == "ihfft" else x


def _add_transforms(name: str) -> None:
    """Adds NumPy's and SciPy's functions over one axis, two and any number.

    SciPy's `workers` and `overwrite_x` are accepted and ignored.
    """

    def on_one_axis(a: Value, n: int | None, axis: int, norm: str | None) -> Value:
        if n is not None and n < 1:
            raise ProgramError(f"{name}'s n must be at least 1, not {n}")
        return _transformed(name, a, [n], [axis], norm)

    def as_numpy_gives(result: Value, a: Value, count: int) -> Value:
        keeps_half = a.dtype is FLOAT16 and result.dtype.kind == "float" and count == 1
        return implicit_cast(result, FLOAT16) if keeps_half else result

    @function(f"np.fft.{name}")
    def in_numpy(
        a: Array, n: Size | None = None, axis: Axis = -1, norm: Word | None = None
    ) -> Value:
        return as_numpy_gives(on_one_axis(a, n, axis, norm), a, 1)

    @function(f"scipy.fft.{name}")
    def in_scipy(
        x: Array,
        n: Size | None = None,
        axis: Axis = -1,
        norm: Word | None = None,
        overwrite_x: Flag = False,
        workers: Size | None = None,
    ) -> Value:
        return on_one_axis(x, n, axis, norm)

    def add_several(suffix: str, default: tuple[int, ...] | None) -> None:
        def in_numpy(
            a: Array, s: Sizes | None = None, axes: Axes | None = default, norm: Word | None = None
        ) -> Value:
            count = len(axes or s or a.shape)
            return as_numpy_gives(_transformed(name, a, s, axes, norm), a, count)

        @function(f"scipy.fft.{name}{suffix}")
        def in_scipy(
            x: Array,
            s: Sizes | None = None,
            axes: Axes | None = default,
            norm: Word | None = None,
            overwrite_x: Flag = False,
            workers: Size | None = None,
        ) -> Value:
            return _transformed(name, x, s, axes, norm)

        if "h" not in name:
            function(f"np.fft.{name}{suffix}")(in_numpy)

    add_several("2", (-2, -1))
    add_several("n", None)


for _name in _OPS:
    _add_transforms(_name)


def _frequencies(n: int, d: Any, steps: Callable[[], Value]) -> Any:
    if n < 1:
        raise ProgramError(f"frequencies need a length n of at least 1, not {n}")
    return multiply(implicit_cast(steps(), FLOAT64), divide(1.0, multiply(as_count(n), d)))


@function("np.fft.fftfreq scipy.fft.fftfreq")
def fftfreq(n: Size, d: AnyOperand = 1.0) -> Any:
    return _frequencies(n, d, lambda: ifftshift(iota(n, -(n // 2))))


@function("np.fft.rfftfreq scipy.fft.rfftfreq")
def rfftfreq(n: Size, d: AnyOperand = 1.0) -> Any:
    return _frequencies(n, d, lambda: iota(n // 2 + 1))


def _shifted(x: Value, axes: Any, sign: int) -> Value:
    for axis in range(len(x.shape)) if axes is None else axes:
        x = roll(x, sign * (x.shape[resolve_axis(axis, len(x.shape))] // 2), (axis,))
    return x


@function("np.fft.fftshift scipy.fft.fftshift")
def fftshift(x: Array, axes: Axes | None = None) -> Value:
    return _shifted(x, axes, 1)


@function("np.fft.ifftshift scipy.fft.ifftshift")
def ifftshift(x: Array, axes: Axes | None = None) -> Value:
    return _shifted(x, axes, -1)
