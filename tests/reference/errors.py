"""How far a result is from its reference, by the rules of the op reference."""

from typing import NamedTuple

import mpmath as mp
import numpy as np

from tests.reference.formats import (
    finfo,
    join,
    ordinal,
    part_of,
    round_to,
    same_bits,
    spacing,
    widened,
)
from tests.reference.registry import Exact

_LONG_DOUBLE = np.finfo(np.longdouble)
assert _LONG_DOUBLE.nmant >= 63, "the references need a long double that is wider than float64"


class Errors(NamedTuple):
    """Lane by lane. A wrong NaN, infinity or sign of zero is infinitely far away."""

    expected: np.ndarray
    # In representable values from the correctly rounded result: what the bounds count.
    distance: np.ndarray
    # In spacings from the true result, so that a correctly rounded one has up to 1/2.
    error: np.ndarray
    promised: np.ndarray
    bound: int

    @property
    def failing(self):
        return self.promised & ~(self.distance <= self.bound)


def _to_long_double(number):
    """Rounded to odd, so that rounding it again gives what rounding the number itself would."""
    sign, mantissa, exponent, width = mp.mpf(number)._mpf_
    excess = max(width - _LONG_DOUBLE.nmant - 1, 0)
    kept = int(mantissa) >> excess | bool(excess)
    magnitude = np.ldexp(np.longdouble(kept), max(-9999, min(exponent + excess, 9999)))
    return -magnitude if sign else magnitude


def _to_mpmath(value):
    if value.dtype.kind != "c":
        return mp.mpf(float(value))
    z = complex(value)
    # mpmath has no -0 to say which side of a branch cut is meant.
    below_cut = z.imag == 0 and np.signbit(z.imag) and z.real < 0
    return mp.mpc(z.real, -(mp.mpf(2) ** -5000) if below_cut else z.imag)


def _refined(reference, operands, truth, lanes, attrs):
    """`truth`, with mpmath's value in those of `lanes` where the function is finite."""
    truth = truth.astype(np.result_type(truth, np.longdouble))
    ordinary = np.logical_and.reduce([np.isfinite(x) for x in operands])
    ordinary &= ~(np.isinf(truth) if truth.dtype.kind == "c" else np.isnan(truth))
    if reference.long_double:
        ordinary &= np.logical_and.reduce([x != 0 for x in operands])
    with mp.workprec(256 if operands[0].dtype.kind == "c" else 128):
        for lane in lanes[ordinary[lanes]]:
            try:
                value = reference.precise(*(_to_mpmath(x[lane]) for x in operands), **attrs)
            except (ZeroDivisionError, ValueError):  # A pole.
                continue
            if not mp.isfinite(value) or value == 0:
                continue
            if truth.dtype.kind == "c":
                parts = zip((value.real, value.imag), (truth.real, truth.imag), strict=True)
                for part, into in parts:
                    # A part that is zero takes its sign from the wider type.
                    if into[lane] != 0 or abs(part) > abs(value) * 2.0**-200:
                        into[lane] = _to_long_double(part)
            else:
                truth[lane] = _to_long_double(value)
    return truth


def _steps_between(a, b):
    low, high = np.minimum(ordinal(a), ordinal(b)), np.maximum(ordinal(a), ordinal(b))
    return (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)


def _real_errors(got, truth, scale):
    expected = round_to(truth, got.dtype)
    wide, nearest = widened(got), widened(expected)
    distance = _steps_between(got, expected)
    offset = np.nan_to_num((truth - nearest) / spacing(truth, got.dtype), posinf=0, neginf=0)
    error = abs(np.where(wide < nearest, -distance, distance) - offset)
    cancels = np.isfinite(wide) & np.isfinite(nearest) & np.isfinite(scale) & (scale > abs(truth))
    if cancels.any():
        unit = spacing(np.where(cancels, scale, 1), got.dtype)
        distance = np.where(cancels, abs(wide - nearest) / unit, distance)
        error = np.where(cancels, abs(wide - truth) / unit, error)
    special = ~np.isfinite(truth) | np.isnan(wide) | (~cancels & (truth == 0))
    special |= ~cancels & (wide == 0) & (nearest == 0)
    verdict = np.where(same_bits(got, expected), 0, np.inf)
    return expected, np.where(special, verdict, distance), np.where(special, verdict, error)


def _complex_class(z):
    return np.select([np.isinf(z), np.isnan(z), z == 0], [0, 1, 2], 3)


def _complex_errors(reference, operands, got, truth, scale):
    expected = round_to(truth, got.dtype)
    wide, top = widened(got), float(finfo(got.dtype).max)

    def clamped(z):
        return join(np.clip(z.real, -top, top), np.clip(z.imag, -top, top))

    magnitude = np.fmin(np.fmax(abs(truth), scale), np.finfo(truth.dtype).max)
    unit = spacing(magnitude, got.dtype)
    distance, error = (abs(clamped(wide) - clamped(z)) / unit for z in (widened(expected), truth))
    # However large the true magnitude, an overflow must show as an infinity of the right sign.
    overflows = magnitude > 2 * widened(np.array(top, part_of(got.dtype)))
    real_shows = (abs(truth.real) >= abs(truth.imag)) & (wide.real * truth.real > 0)
    imag_shows = (abs(truth.imag) >= abs(truth.real)) & (wide.imag * truth.imag > 0)
    wrong = overflows & ~(np.isinf(wide) & (real_shows | imag_shows))

    finite = np.logical_and.reduce([np.isfinite(x) for x in operands])
    singular = ~finite | np.isnan(truth)
    if reference.annex_g == "parts":
        singular |= np.isinf(truth) & (abs(operands[0]) <= 1)
        # Annex G leaves signs open beside a NaN, and where an angle is infinite.
        (z,) = operands
        sign_is_open = np.isnan(truth) | np.isnan(z) | (np.isinf(z.real) & np.isinf(z.imag))
        on_axis = (z.real == 0) | (z.imag == 0)
        apart = np.zeros(len(got))
        for ours, theirs in ((wide.real, truth.real), (wide.imag, truth.imag)):
            free = sign_is_open & ((theirs == 0) | np.isinf(theirs))
            ours = np.where(free, np.copysign(ours, theirs), ours).astype(part_of(got.dtype))
            part_distance = _real_errors(ours, theirs, 0)[1]
            apart = np.maximum(apart, part_distance)
            wrong |= on_axis & (theirs == 0) & (ours == 0) & (part_distance > 0)
    else:
        singular |= np.isinf(truth) & np.logical_or.reduce([x == 0 for x in operands])
        agrees = _complex_class(wide) == _complex_class(truth)
        # A result that is open may be an infinity, if an operand has both a number and a NaN.
        half_nan = np.logical_or.reduce([np.isnan(x.real) != np.isnan(x.imag) for x in operands])
        agrees |= np.isnan(truth) & ~np.isinf(truth) & np.isinf(wide) & half_nan
        apart = np.where(agrees | (reference.annex_g is None), 0, np.inf)
    return expected, *(
        np.where(singular, apart, np.where(wrong | np.isnan(wide), np.inf, figure))
        for figure in (distance, error)
    )


def wide_operands(reference, operands):
    return [widened(x) if reference.long_double else x.astype(np.float64) for x in operands]


def compare(reference, operands, got, truth, attrs):
    """The errors of `got`, given the true values in a wider type."""
    wide, dtype = wide_operands(reference, operands), operands[0].dtype
    scale = reference.scale(*wide, **attrs) if reference.scale else 0
    if got.dtype.kind == "c":
        expected, distance, error = _complex_errors(reference, wide, got, truth, scale)
    else:
        expected, distance, error = _real_errors(got, truth, scale)
    slack = reference.slack(*wide) if reference.slack else 1
    promised = reference.promised(dtype, *wide) if reference.promised else np.ones(len(got), bool)
    distance, error = (
        np.fmin(figure / slack, figure).astype(float) for figure in (distance, error)
    )
    return Errors(expected, distance, error, promised, reference.bound(dtype))


@np.errstate(all="ignore")
def measure(reference, operands, got, attrs=None, precise=False):
    """The errors of a result. With `precise`, every ordinary lane is judged by mpmath.

    Otherwise the wider type judges them all, and mpmath has the last word on the worst.
    """
    attrs = attrs or {}
    assert got.shape == np.broadcast_shapes(*(x.shape for x in operands))
    operands, got = [np.broadcast_to(x, got.shape).flatten() for x in operands], got.ravel()
    if isinstance(reference, Exact):
        expected = np.asarray(reference.compute(*operands, **attrs))
        assert got.dtype == expected.dtype, f"expected {expected.dtype}, got {got.dtype}"
        distance = np.where(same_bits(got, expected), 0, np.inf)
        return Errors(expected, distance, distance, np.ones(len(got), bool), 0)

    dtype, wide = operands[0].dtype, wide_operands(reference, operands)
    truth = reference.wide(*wide, **attrs)
    assert got.dtype == (dtype if truth.dtype.kind == "c" else part_of(dtype))
    if precise or (dtype == np.float64 and not reference.long_double):
        truth = _refined(reference, wide, truth, np.arange(len(got)), attrs)
        return compare(reference, operands, got, truth, attrs)
    errors = compare(reference, operands, got, truth, attrs)
    suspect = errors.promised | bool(reference.elsewhere)
    largest = np.argsort(np.where(suspect, -errors.error, 0))[:4]
    past_bound = np.flatnonzero(suspect & (errors.distance > errors.bound))[:20_000]
    truth = _refined(reference, wide, truth, np.union1d(largest, past_bound), attrs)
    return compare(reference, operands, got, truth, attrs)


def describe(operands, got, errors, lanes):
    """One line for each of `lanes`, with values that read back exactly."""
    flat = [np.broadcast_to(x, got.shape).ravel() for x in operands]
    return [
        f"({', '.join(repr(x[lane].item()) for x in flat)}) gave {got.ravel()[lane].item()!r}, "
        f"expected {errors.expected[lane].item()!r}: "
        f"distance {errors.distance[lane]:.3g}, error {errors.error[lane]:.3f}"
        for lane in lanes
    ]


def assert_within_bound(reference, operands, got, attrs=None, precise=False):
    errors = measure(reference, operands, got, attrs, precise)
    failing = np.flatnonzero(errors.failing)
    lines = describe(operands, got, errors, failing[:8])
    assert not lines, f"{len(failing)} of {got.size} past {errors.bound}:\n" + "\n".join(lines)


def assert_same_bits(got, expected, operands=()):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    differing = np.argwhere(~same_bits(got, expected))
    lines = [
        f"at {list(at)}: {got[at].item()!r} is not {expected[at].item()!r}; "
        f"operands {[np.broadcast_to(x, got.shape)[at].item() for x in operands]}"
        for at in map(tuple, differing[:6].tolist())
    ]
    assert not lines, f"{len(differing)} of {got.size} differ:\n" + "\n".join(lines)
