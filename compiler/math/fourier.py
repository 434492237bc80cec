"""Discrete Fourier transforms in `hlo`, in O(n log n) steps at every length.

Each function takes a tensor of shape [batches, length, inner], transforms its middle axis, and
scales nothing. `sign` is that of the exponent: -1 forward and 1 backward.

Cooley and Tukey's splitting makes a pass for each factor of the length. A pass is a product with
that factor's small matrix of roots of unity, so it runs in the kernels for matrix products, and its
twiddle factors are fused into it. A length with a large prime factor becomes a convolution at a
longer length that has none, by Bluestein's method.
"""

import math

from compiler.dtypes import FLOAT64, INT32, INT64, DType, sized
from compiler.ir.hlo.movement import (
    Span,
    concatenate,
    iota,
    pad,
    permute,
    reverse,
    stored,
    take_span,
)
from compiler.ir.hlo.tensor import cast, count, dot, reshape
from compiler.ir.machine import (
    conjugate,
    convert,
    eq,
    imag,
    make_complex,
    minimum,
    real,
    rint,
    select,
)
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const
from compiler.math.complex.arithmetic import plain_times
from compiler.math.trig import cos, sin
from compiler.request import Shape

# Up to about this radix, a pass is bound by its trip through memory and not by its arithmetic.
_BEST_RADIX = 32
# Up to this length one pass is quicker than two.
_LONGEST_DIRECT = 48
# Past this, a prime factor's own pass costs more than a convolution does.
_LARGEST_PRIME = 127
# A longer row of twiddle factors is the product of two short ones, which saves their sines.
_LONGEST_TWIDDLES = 1024


def transform(x: Value, sign: int, kept: int | None = None) -> Value:
    """The transform of a complex tensor. With `kept`, only that many frequencies are computed."""
    batches, length, inner = x.shape
    kept = kept or length
    if length == 1:
        return x
    if (radices := _radices(length)) is None:
        return _by_convolution(x, sign, kept)
    *first, last = radices
    rest = length
    for at, radix in enumerate(first):
        rows, rest = batches * (length // rest), rest // radix
        matrix = _matrix((radix, radix), radix, sign, x.dtype)
        x = dot(matrix, reshape(x, (rows, radix, rest * inner)))
        x = _twiddled(reshape(x, (rows, radix, rest, inner)), radices[at + 1 :], sign)
    if not first and inner == 1:
        matrix = _matrix((length, kept), length, sign, x.dtype)
        return reshape(dot(reshape(x, (batches, length)), matrix), (batches, kept, 1))
    # Each pass has left its digit of the frequency after the ones before, which is backwards.
    digits, lower = reshape(x, (batches, *radices, inner)), length // last
    columns = permute(digits, [0, *range(len(radices), 0, -1), len(radices) + 1])
    matrix = _matrix((ceil_div(kept, lower), last), last, sign, x.dtype)
    x = dot(matrix, reshape(columns, (batches, last, lower * inner)))
    return take_span(reshape(x, (batches, x.shape[1] * lower, inner)), 1, Span(0, kept))


def real_transform(x: Value) -> Value:
    """The forward transform of a real tensor, up to the frequency that is half its length."""
    length, dtype = x.shape[1], sized("complex", 2 * x.dtype.bits)
    half = length // 2
    if length % 2 or length <= _LONGEST_DIRECT:
        return transform(cast(x, dtype), -1, half + 1)
    # The even and the odd samples are transformed together, as the parts of complex numbers.
    z = transform(make_complex(*(take_span(x, 1, Span(at, half, 2)) for at in (0, 1))), -1)
    z = concatenate([z, take_span(z, 1, Span(0, 1))], 1)
    return scaled(_untangled(z, conjugate(reverse(z, [1])), length, -1), 0.5)


def transform_to_real(x: Value, length: int) -> Value:
    """The backward transform of a symmetric spectrum, given up to half of `length`."""
    (batches, _, inner), half = x.shape, length // 2
    # Symmetry makes the first frequency real, and at an even length the last.
    frequencies = iota(x.shape, 1, INT64)
    is_real = eq(frequencies, 0) | eq(frequencies * 2, count(length))
    x = make_complex(real(x), select(is_real, 0, imag(x)))
    if length % 2 or length <= _LONGEST_DIRECT:
        mirrored = conjugate(take_span(x, 1, Span((length - 1) // 2, (length - 1) // 2, -1)))
        return real(transform(concatenate([x, mirrored], 1), 1))
    rising, falling = take_span(x, 1, Span(0, half)), take_span(x, 1, Span(half, half, -1))
    z = transform(_untangled(rising, conjugate(falling), length, 1), 1)
    z = reshape(z, (batches, half, 1, inner))
    is_even = eq(iota((2, inner), 0), 0)
    return reshape(select(is_even, real(z), imag(z)), (batches, length, inner))


def _untangled(z: Value, mirrored: Value, length: int, sign: int) -> Value:
    """Converts between a real signal's spectrum and that of its even + i * odd samples."""
    roots = stored(_roots(iota(z.shape, 1, INT64), length, sign, z.dtype))
    odd = plain_times(z - mirrored, roots)
    return z + mirrored + make_complex(imag(odd) * -sign, real(odd) * sign)


def _radices(length: int) -> list[int] | None:
    """The radix of each pass, or None if a prime factor is too large."""
    if length <= _LONGEST_DIRECT:
        return [length]
    primes, rest = [], length
    for factor in range(2, _LARGEST_PRIME + 1):
        while rest % factor == 0:
            primes.append(factor)
            rest //= factor
    if rest > 1:
        return None
    large = [x for x in primes if x > _BEST_RADIX]
    small = primes[: len(primes) - len(large)]
    passes = math.ceil(math.log2(math.prod(small)) / math.log2(_BEST_RADIX + 2))
    radices = [1] * passes
    for factor in reversed(small):
        radices[radices.index(min(radices))] *= factor
    # The pass before the last has as many columns as the last radix, so the largest goes last.
    return sorted(radices + large)


def _twiddled(x: Value, later: list[int], sign: int) -> Value:
    """Multiply [rows, radix, rest, inner] by the roots for each pair of its middle positions."""
    rows, radix, rest, inner = x.shape
    low = rest if rest <= _LONGEST_TWIDDLES else math.prod(later[len(later) // 2 :])
    shape = (radix, rest // low, low, inner)
    x, digits = reshape(x, (rows, *shape)), iota(shape, 0, INT64)
    places = [iota(shape, 2, INT64), *[iota(shape, 1, INT64) * count(low)] * (low < rest)]
    for place in places:
        x = plain_times(x, stored(_roots(digits * place, radix * rest, sign, x.dtype)))
    return x


def _by_convolution(x: Value, sign: int, kept: int) -> Value:
    """As j * k is (j^2 + k^2 - (k - j)^2) / 2, a transform is a convolution with a chirp."""
    length = x.shape[1]
    longer = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 7, 9))
    places = iota((1, longer, 1), 1, INT64)
    distances = minimum(places, count(longer) - places)
    turns = distances * distances % count(2 * length)
    chirp = stored(reshape(_roots(turns, 2 * length, sign, x.dtype), (1, longer, 1)))
    near = take_span(chirp, 1, Span(0, length))
    signal = pad(plain_times(x, near), [(0, 0), (0, longer - length), (0, 0)], const(0, x.dtype))
    response = stored(scaled(transform(conjugate(chirp), -1), 1 / longer))
    convolved = transform(plain_times(transform(stored(signal), -1), response), 1, kept)
    return plain_times(convolved, take_span(chirp, 1, Span(0, kept)))


def _matrix(shape: Shape, radix: int, sign: int, dtype: DType) -> Value:
    return _roots(iota(shape, 0, INT64) * iota(shape, 1, INT64), radix, sign, dtype)


def _roots(steps: Value, period: int, sign: int, dtype: DType) -> Value:
    """exp(2 pi i sign steps / period). Whole quarter turns are taken out first, exactly."""
    quarters, whole = convert(steps, FLOAT64) * 4, convert(count(period), FLOAT64)
    quadrant = rint(quarters / whole)
    angle = (quarters - quadrant * whole) / whole * (math.pi / 2)
    x, y, turns = cos(angle), sin(angle), convert(quadrant, INT32)
    is_even, is_first_half = eq(turns & 1, 0), eq(turns & 2, 0)
    x, y = select(is_even, x, 0 - y), select(is_even, y, x)
    x, y = select(is_first_half, x, 0 - x), select(is_first_half, y, 0 - y)
    return cast(make_complex(x, y * convert(count(sign), FLOAT64)), dtype)


def scaled(x: Value, factor: Value | float) -> Value:
    if x.dtype.kind != "complex":
        return x * factor
    return make_complex(real(x) * factor, imag(x) * factor)
