"""Operands for tests: every special value against every other, then hard and random ones."""

import functools
import itertools
import math

import mpmath
import numpy as np

from tests.reference.formats import (
    GROUPS,
    finfo,
    group_of,
    join,
    numpy_dtype,
    part_of,
    round_to,
    spacing,
    stepped,
    widened,
)


def special_values(dtype):
    dtype = numpy_dtype(dtype)
    match group_of(dtype):
        case "B":
            return np.array([False, True])
        case "I":
            info = np.iinfo(dtype)
            middle = info.max // 2
            values = [0, 1, -1, info.min, info.max, 2, -2, 3, -7, 6, 7, info.min + 1, info.max - 1]
            values += [middle, middle + 1, info.bits - 1, info.bits, info.bits + 1]
            return np.array([v for v in dict.fromkeys(values) if info.min <= v <= info.max], dtype)
        case "F":
            info = finfo(dtype)
            edges = [info.max, info.smallest_subnormal, info.smallest_normal]
            positive = [0, 1, math.inf, *map(float, edges), 0.5, 2, 3, 2.5]
            return round_to([math.nan] + [s * float(v) for v in positive for s in (1, -1)], dtype)
    parts = special_values(part_of(dtype))[:11]
    return join(*np.meshgrid(parts, parts)).ravel()


def log_uniform(rng, low, high, count):
    """Magnitudes from 2^low to 2^high, with every bit of the fraction random."""
    return np.ldexp(rng.uniform(1, 2, count), rng.integers(low, high, count).astype(np.int32))


def signs(rng, count):
    return rng.choice([-1.0, 1.0], count)


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()


def mixed(rng, *choices):
    """Each lane from one of the arrays."""
    return np.stack(choices)[
        rng.integers(len(choices), size=len(choices[0])), range(len(choices[0]))
    ]


def near(rng, centres, dtype):
    """The centres themselves, their neighbours, and values at every distance from them."""
    count = len(centres)
    reach = np.exp2(rng.uniform(-2, finfo(dtype).nmant - 1, count))
    reach = np.where(rng.random(count) < 0.3, rng.integers(0, 4, count), reach)
    return stepped(round_to(centres, dtype), (signs(rng, count) * reach).astype(np.int64))


def _seams(rng, dtype, count):
    """Where range reductions and piecewise fits tend to change over, and results to overflow."""
    info = finfo(dtype)
    ends = [math.log(float(v)) for v in (info.max, info.smallest_normal, info.smallest_subnormal)]
    thresholds = [end + k * math.log(2) for end in [*ends, math.log(info.eps)] for k in (-1, 0, 1)]
    multiples = np.floor(log_uniform(rng, 0, 11, count))
    centres = mixed(
        rng,
        multiples * rng.choice([math.log(2) / 2, math.pi / 4, 1 / 2, 1 / 16], count),
        rng.choice(thresholds, count) / rng.choice([1, 1, 2], count),
        np.ldexp(rng.choice([1, 1.5, math.sqrt(2)], count), rng.integers(-32, 64, count)),
        np.ldexp(1.0, rng.integers(info.minexp - info.nmant, info.maxexp, count)),
    )
    return near(rng, centres * signs(rng, count), dtype)


def random_values(rng, dtype, count, span=(-12, 12), landmarks=()):
    dtype = numpy_dtype(dtype)
    match group_of(dtype):
        case "B":
            return rng.random(count) < 0.5
        case "I":
            full = any_bits(rng, dtype, count)
            short = full >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype)
            return mixed(rng, full, short, rng.integers(-9, 10, count).astype(dtype))
        case "F":
            return mixed(
                rng,
                any_bits(rng, dtype, count),
                round_to(rng.uniform(*span, count), dtype),
                round_to(log_uniform(rng, -3, 3, count) * signs(rng, count), dtype),
                round_to(log_uniform(rng, -30, 30, count) * signs(rng, count), dtype),
                _seams(rng, dtype, count),
                near(rng, rng.choice([-1, 1, *landmarks], count), dtype),
            )
    return _random_complex(rng, dtype, count)


def _random_complex(rng, dtype, count):
    real, imag = (random_values(rng, part_of(dtype), count) for _ in range(2))
    circle = np.exp(1j * mixed(rng, rng.uniform(-4, 4, count), log_uniform(rng, -30, 0, count)))
    tiny = log_uniform(rng, -60, 0, count) * signs(rng, count)
    quarter_turns = near(rng, rng.integers(-9, 10, count) * np.pi / 2, part_of(dtype))
    with np.errstate(all="ignore"):
        choices = [
            join(real, imag),
            join(real, imag)[::-1],
            real * circle,
            join(*rng.normal(0, 2, (2, count))),
            circle - rng.integers(0, 2, count),
            mixed(rng, join(tiny, quarter_turns), join(quarter_turns, tiny)),
            mixed(rng, join(real, 0 * tiny), join(0 * tiny, imag)),
        ]
        return mixed(rng, *(z.astype(dtype) for z in choices))


def _special_operands(rng, dtype, arity):
    values = special_values(dtype)
    picks = np.array(list(itertools.product(range(len(values)), repeat=min(arity, 2))))
    if len(picks) > 1000:
        picks = rng.permutation(picks)[:1000]
    columns = [values[column] for column in picks.T]
    return columns + [rng.choice(values, len(picks)) for _ in range(arity - 2)]


def operands_for(name, reference, dtype, count, seed=0):
    """Flat operands: the special values, and then `count` more lanes."""
    rng, dtype = np.random.default_rng(seed), numpy_dtype(dtype)
    own = count // 2 if reference.draw else 0
    common = [
        random_values(rng, dtype, count - own, reference.span, reference.landmarks)
        for _ in range(reference.arity)
    ]
    if reference.arity > 1:
        common[-1][::16] = common[0][::16]
    groups = [_special_operands(rng, dtype, reference.arity), common]
    if reference.draw:
        with np.errstate(all="ignore"):
            groups.append(reference.draw(rng, dtype, own))
    operands = [np.concatenate(pieces) for pieces in zip(*groups, strict=True)]
    assert all(x.dtype == dtype for x in operands)
    if name == "SelectV2":
        operands[0] = rng.random(len(operands[0])) < 0.5
    return operands


def near_midpoints(rng, dtype, count):
    """Values on and beside the ties of narrower formats, and the ends of the integer types."""
    if dtype.kind == "b":
        return [random_values(rng, dtype, count)]
    if dtype.kind == "c":
        return [join(*(near_midpoints(rng, part_of(dtype), count)[0] for _ in range(2)))]
    centres = [np.ldexp(np.longdouble(1), rng.choice([7, 8, 15, 16, 31, 32, 63, 64], count))]
    for narrow in GROUPS["F"]:
        magnitudes = mixed(rng, log_uniform(rng, -26, 17, count), log_uniform(rng, 8, 64, count))
        edges = abs(widened(rng.choice(special_values(narrow), count)))
        grid = mixed(rng, edges, *[widened(round_to(magnitudes, narrow))] * 3).astype(np.longdouble)
        centres.append(grid + spacing(grid, narrow) / 2)
    centres, steps = mixed(rng, *centres) * signs(rng, count), rng.integers(-1, 2, count)
    if group_of(dtype) == "F":
        return [stepped(round_to(centres, dtype), steps)]
    info = np.iinfo(dtype)
    centres = np.nan_to_num(abs(centres) if info.min == 0 else centres)
    return [np.clip(centres + steps, info.min, info.max).astype(dtype)]


def near_multiples(rng, dtype, count):
    """Dividends on and beside a whole multiple of the divisor."""
    y, steps = random_values(rng, dtype, count), rng.integers(-1, 2, count)
    if group_of(dtype) == "I":
        quotient = random_values(rng, dtype, count) // np.where(y == 0, 1, y)
        return [quotient * y + steps.astype(dtype), y]
    quotient = np.floor(log_uniform(rng, 0, finfo(dtype).nmant + 4, count)) * signs(rng, count)
    return [stepped(round_to(quotient * widened(y), dtype), steps), y]


def shift_counts(rng, dtype, count):
    counts = rng.integers(-2, 8 * dtype.itemsize + 3, count)
    # A count whose low bits look small, which hardware would mask.
    counts += (rng.random(count) < 0.2) << rng.integers(3, 8 * dtype.itemsize - 1, count)
    return [any_bits(rng, dtype, count), counts.astype(dtype)]


def small_exponents(rng, dtype, count):
    return [random_values(rng, dtype, count), rng.integers(-4, 130, count).astype(dtype)]


@functools.cache
def _closest_to_quarter_turns(dtype):
    """In each binade, floats nearest a multiple of pi/2: convergents of 2^e / (pi/2)."""
    info, found = finfo(dtype), []
    with mpmath.workprec(1400):
        inverse = int(mpmath.ldexp(2 / mpmath.pi, 1350))
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        numerator, denominator = (inverse >> 1100 - exponent) % (1 << 250), 1 << 250
        before, best = 0, 1
        while (following := before + denominator // numerator * best) < 2 << info.nmant:
            before, best = best, following
            numerator, denominator = denominator % numerator, numerator
        found += [math.ldexp(best, exponent), math.ldexp(before, exponent)]
    return np.array(found)


def near_quarter_turns(rng, dtype, count):
    multiples = np.floor(log_uniform(rng, 0, 40, count)) * np.arccos(np.longdouble(0))
    closest = round_to(rng.choice(_closest_to_quarter_turns(dtype), count), dtype)
    x = mixed(rng, closest, near(rng, multiples, dtype), round_to(multiples, dtype))
    return [np.where(rng.random(count) < 0.5, x, -x)]
