"""The error, gamma, zeta and Bessel families."""

import functools

import mpmath as mp
import numpy as np
from scipy import special

from tests.reference.formats import finfo, round_to
from tests.reference.inputs import log_uniform, mixed, near, random_values
from tests.reference.registry import approximate

declare = functools.partial(approximate, long_double=False)


def odd(function):
    """SciPy drops the sign of a zero."""
    return lambda x: np.copysign(function(x), x)


def precise_ndtr(x):
    return precise_erfc(-x / mp.sqrt(2)) / 2


def precise_erfc(x):
    return mp.erfc(min(max(x, -200), 200))


def _inverse(function, slope, target, guess):
    """Newton's method from a guess that is already good to about ten digits."""
    for _ in range(2):
        guess -= (function(guess) - target) / slope(guess)
    return guess


def precise_erfinv(x):
    if abs(x) == 1:
        return x * mp.inf
    guess = mp.mpf(float(special.erfinv(float(x))))
    return _inverse(mp.erf, lambda t: 2 / mp.sqrt(mp.pi) * mp.exp(-t * t), x, guess)


def precise_ndtri(p):
    if p in (0, 1):
        return mp.inf
    return _inverse(mp.ncdf, mp.npdf, p, mp.mpf(float(special.ndtri(float(p)))))


def probabilities(rng, dtype, count):
    info = finfo(dtype)
    tail = log_uniform(rng, info.minexp - info.nmant, 0, count)
    close = log_uniform(rng, -info.nmant - 1, 0, count)
    return [round_to(mixed(rng, tail, close, 1 - close, rng.random(count)), dtype)]


def lgamma(x):
    tiny = abs(x) < 1e-300
    return np.where(np.isinf(x), np.inf, np.where(tiny, -np.log(abs(x)), special.gammaln(x)))


def lgamma_largest_term(x):
    """Of log(pi) - log|sin(pi x)| - lgamma(1 - x), for negative x."""
    sine = abs(np.log(abs(np.sin(np.pi * (x - np.rint(x))))))
    return np.where(x < 0, np.fmax(np.fmax(sine, np.log(np.pi)), special.gammaln(1 - x)), 0)


def _reflected_digamma_terms(x):
    return special.digamma(1 - x), np.pi / np.tan(np.pi * (x - np.rint(x)))


def digamma(x):
    result = special.digamma(x)
    if (negative := x < 0).any():
        result[negative] = np.subtract(*_reflected_digamma_terms(x[negative]))
    return np.where(negative & (x == np.floor(x)), np.nan, np.where(x == 0, -1 / x, result))


def digamma_largest_term(x):
    """Of digamma(1 - x) - pi cot(pi x), for negative x."""
    return np.where(x < 0, np.fmax(*map(abs, _reflected_digamma_terms(x))), 0)


def precise_digamma(x):
    return mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x) if x < 0 else mp.digamma(x)


def near_gamma_poles(rng, dtype, count):
    poles = -np.floor(log_uniform(rng, 0, finfo(dtype).nmant, count))
    x = round_to(rng.uniform(-20, 20, count), dtype)
    return [
        mixed(rng, near(rng, poles, dtype), near(rng, rng.integers(-20, 4, count) / 1, dtype), x)
    ]


def _reflected_zeta(zeta_of, s, q, whole_part, sign):
    """The terms below zero are those from 1 - fraction up to -q, with the sign of (-1)^s."""
    fraction, complement = q - whole_part, (whole_part + 1) - q
    # In this order, as the first two cancel exactly for an odd s at a half-integer.
    return (zeta_of(s, fraction) + sign * zeta_of(s, complement)) - sign * zeta_of(s, 1 - q)


def _zeta_of_positive(s, q):
    # SciPy's series gives NaN once its first term has overflowed or vanished.
    first = np.power(q, -s)
    usual = special.zeta(s, np.where(q > 0, q, np.nan))
    return np.where(np.isinf(q), 0, np.where((s > 1e4) | np.isnan(usual), first, usual))


def zeta(s, q):
    even = (s % 2 == 0) | np.isinf(s)
    at_pole = np.where(s % 2 == 0, np.inf, np.nan)
    reflected = _reflected_zeta(_zeta_of_positive, s, q, np.floor(q), np.where(even, 1, -1))
    return np.select(
        [np.isnan(s) | np.isnan(q) | (s < 1), s == 1, q > 0, q == np.floor(q), s != np.floor(s)],
        [np.nan, np.inf, _zeta_of_positive(s, q), at_pole, np.nan],
        np.where(np.isnan(reflected), np.inf, reflected),
    )


def precise_zeta(s, q):
    """Euler-Maclaurin. mpmath's own is accurate in absolute terms only, and slow below zero."""
    if s == 1 or (q <= 0 and q == mp.floor(q)):
        return mp.inf
    if q < 0:
        return _reflected_zeta(precise_zeta, s, q, mp.floor(q), -1 if s % 2 else 1)
    if s > 1e20:
        return q**-s
    total = 0
    while q < s + 24:
        total += (term := q**-s)
        q += 1
        if term < total * 2.0**-80 and s > 16:
            return total
    power = q**-s
    total += power * (q / (s - 1) + 0.5)
    factor = power * s / q
    for k in range(2, 30, 2):
        total += factor * mp.bernoulli(k) / mp.factorial(k)
        factor *= (s + k - 1) * (s + k) / (q * q)
    return total


def zeta_largest_term(s, q):
    return np.where(q < 0, abs(q - np.rint(q)) ** -s, 0)


def _second_operands(rng, dtype, count):
    moderate = round_to(
        mixed(rng, log_uniform(rng, -8, 12, count), rng.uniform(0, 20, count)), dtype
    )
    anywhere = abs(random_values(rng, dtype, count))
    return mixed(rng, moderate, moderate[::-1], anywhere, near_gamma_poles(rng, dtype, count)[0])


def zeta_operands(rng, dtype, count):
    s = mixed(
        rng,
        *rng.uniform(1, 16, (2, count)),
        *rng.integers(2, 17, (2, count)),
        1 + log_uniform(rng, -finfo(dtype).nmant, 0, count),
        np.floor(log_uniform(rng, 4, 9, count)),
    )
    return [round_to(s, dtype), _second_operands(rng, dtype, count)]


def polygamma(n, x):
    whole = (n >= 0) & (n == np.floor(n)) & np.isfinite(n)
    odd = n % 2 == 1
    series = zeta(n + 1, x)
    value = np.where(odd, 1, -1) * np.where(series == 0, 0, special.gamma(n + 1) * series)
    value = np.where((x <= 0) & (x == np.floor(x)), np.where(odd, np.inf, np.nan), value)
    return np.where(whole, np.where(n == 0, digamma(x), value), np.nan)


def precise_polygamma(n, x):
    if n == 0:
        return precise_digamma(x)
    return (1 if n % 2 else -1) * mp.factorial(n) * precise_zeta(mp.fadd(n, 1, exact=True), x)


def polygamma_largest_term(n, x):
    term = np.exp(special.gammaln(n + 1) - (n + 1) * np.log(abs(x - np.rint(x))))
    return np.where(n == 0, digamma_largest_term(x), np.where(x < 0, term, 0))


def polygamma_operands(rng, dtype, count):
    n = mixed(rng, *rng.integers(0, 16, (5, count)), np.floor(log_uniform(rng, 4, 9, count)))
    return [round_to(n, dtype), _second_operands(rng, dtype, count)]


def scaled_bessel(order):
    return lambda x: mp.besseli(order, abs(x)) * mp.exp(-abs(x)) * (-1 if x < 0 else 1) ** order


declare("Erf", "F", special.erf, lambda x: mp.erf(min(max(x, -9), 9)), 1, parity=-1, span=(-6, 6))
declare("Erfc", "F", special.erfc, precise_erfc, 4, span=(-6, 28), landmarks=(9.2, 10, 26.5, 27.2))
declare("Ndtr", "F", special.ndtr, precise_ndtr, 4, span=(-40, 9), landmarks=(-13, -14, -38.4))
declare(
    "Erfinv",
    "F",
    odd(special.erfinv),
    precise_erfinv,
    4,
    parity=-1,
    span=(-1, 1),
    draw=probabilities,
)
declare(
    "Ndtri", "F", special.ndtri, precise_ndtri, 4, span=(0, 1), landmarks=(0.5,), draw=probabilities
)
declare(
    "Lgamma",
    "F",
    lgamma,
    lambda x: mp.log(abs(mp.gamma(x))) if x < 0 else mp.loggamma(x),
    4,
    scale=lgamma_largest_term,
    span=(0, 4),
    landmarks=(
        1,
        2,
        1.4616321449683623,
        -2.457024738220801,
        -2.747682646727413,
        4.085e36,
        2.56e305,
    ),
    draw=near_gamma_poles,
)
declare(
    "Digamma",
    "F",
    digamma,
    precise_digamma,
    4,
    scale=digamma_largest_term,
    span=(0, 4),
    landmarks=(1.4616321449683623, -0.5040830082644554, -0.4616321449683623, -1.5734984731623904),
    draw=near_gamma_poles,
)
declare("BesselI0e", "F", special.i0e, scaled_bessel(0), 4, parity=1, span=(-40, 40))
declare("BesselI1e", "F", odd(special.i1e), scaled_bessel(1), 4, parity=-1, span=(-40, 40))
declare(
    "Zeta",
    "F",
    zeta,
    precise_zeta,
    16,
    arity=2,
    draw=zeta_operands,
    scale=zeta_largest_term,
    promised=lambda dtype, s, q: ~((q < 0) | (s > 16)),
    elsewhere="q < 0 or x > 16",
)
declare(
    "Polygamma",
    "F",
    polygamma,
    precise_polygamma,
    16,
    arity=2,
    draw=polygamma_operands,
    scale=polygamma_largest_term,
    promised=lambda dtype, n, x: ~((x < 0) | (n > 15)),
    elsewhere="x < 0 or n > 15",
)
