"""Random numbers that depend only on a seed and a position, so every device gives the same bits.

The generator is Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). One counter gives four words,
and an element computes its own counter's words and takes those that are its share.
"""

import math
from collections.abc import Sequence

from compiler.dtypes import FLOAT, FLOAT32, FLOAT64, INT64, INTEGER, UINT32, UINT64, DType
from compiler.errors import ProgramError
from compiler.ir.hlo.movement import Span, iota, take_span
from compiler.ir.hlo.tensor import cast, reshape
from compiler.ir.machine import bitcast, convert, eq, maximum, mul_high, select, sqrt
from compiler.ir.value import Value, const
from compiler.math.log import log
from compiler.math.trig import cos, sin
from compiler.ops.attributes import Numbers, ResultType, checked_sizes
from compiler.ops.table import op

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
# The seed passes through the generator under this key first, so that near seeds are unrelated.
_SEED_KEY = (0x3EC8F720, 0x02461E29)


@op("StatelessRandomUniform", INTEGER, elementwise=False)
def random_uniform(seed: Value, *, shape: Numbers, to: ResultType = FLOAT32) -> Value:
    """Floats in [0, 1), from a seed of one or two integers. One integer s stands for [s, 0]."""
    positions = _positions(shape, to)
    words = _words_for(seed, positions, 2 if to is FLOAT64 else 1)
    return reshape(cast(_unit_float(words, to), to), shape)


@op("StatelessRandomNormal", INTEGER, max_ulps=None, elementwise=False)
def random_normal(seed: Value, *, shape: Numbers, to: ResultType = FLOAT32) -> Value:
    """Floats of mean 0 and variance 1, by Box and Muller's transform, from such a seed."""
    positions, half = _positions(shape, to), 2 if to is FLOAT64 else 1
    words = _words_for(seed, positions >> 1, 2 * half)
    first, second = _unit_float(words[:half], to.carrier), _unit_float(words[half:], to.carrier)
    radius = sqrt(-2 * log(maximum(first, to.carrier.epsilon / 2)))
    angle = second * (2 * math.pi)
    return reshape(cast(radius * select(eq(positions & 1, 0), sin(angle), cos(angle)), to), shape)


@op("Philox", frozenset({UINT32}), elementwise=False)
def philox(c0: Value, c1: Value, c2: Value, c3: Value, k0: Value, k1: Value) -> tuple[Value, ...]:
    """The four words of Philox 4x32-10, for a counter of four words and a key of two."""
    return tuple(_philox([c0, c1, c2, c3], [k0, k1]))


def _positions(shape: Numbers, dtype: DType) -> Value:
    if dtype not in FLOAT:
        raise ProgramError(f"random numbers are floats, not {dtype}: scale and cast them")
    positions = iota((math.prod(checked_sizes("shape", shape)),), 0)
    return bitcast(positions, positions.dtype.unsigned)


def _words_for(seed: Value, number: Value, count: int) -> list[Value]:
    """The words of the stream from `number * count` on, for a count of 1, 2 or 4."""
    if seed.shape not in ((), (1,), (2,)):
        raise ProgramError(f"a seed is one integer or two, not shape {list(seed.shape)}")
    seeds = [take_span(reshape(seed, (seed.size,)), 0, Span(at, 1)) for at in range(seed.size)]
    seeds = [reshape(x, ()) for x in seeds] + [const(0, INT64)] * (2 - len(seeds))
    key = [const(word, UINT32) for word in _SEED_KEY]
    mixed = _philox([word for x in seeds for word in _as_words(x)], key)
    shares = 4 // count
    words = _philox([*_as_words(number >> shares.bit_length() - 1), *mixed[2:]], mixed[:2])
    for bit in range(shares.bit_length() - 1)[::-1]:
        is_first, middle = eq(number & 1 << bit, 0), len(words) // 2
        words = [select(is_first, *pair) for pair in zip(words, words[middle:], strict=False)]
    return words


def _as_words(x: Value) -> list[Value]:
    if x.dtype is UINT32:
        return [x, const(0, UINT32)]
    return [convert(x, UINT32), convert(convert(x, UINT64) >> 32, UINT32)]


def _philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        a, b, c, d = (
            mul_high(c, _MULTIPLIERS[1]) ^ b ^ key[0],
            c * _MULTIPLIERS[1],
            mul_high(a, _MULTIPLIERS[0]) ^ d ^ key[1],
            a * _MULTIPLIERS[0],
        )
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _unit_float(words: Sequence[Value], dtype: DType) -> Value:
    """A float in [0, 1), from the words' low bits. A half is given as float32.

    The bits become the fraction of a float in [1, 2), from which 1 is taken.
    """
    carrier, bits = dtype.carrier, words[0]
    if len(words) == 2:
        bits = convert(words[0], UINT64) << 32 | convert(words[1], UINT64)
    fraction = (
        bits & (1 << dtype.fraction_bits) - 1
    ) << carrier.fraction_bits - dtype.fraction_bits
    return bitcast(fraction | carrier.exponent_bias << carrier.fraction_bits, carrier) - 1
