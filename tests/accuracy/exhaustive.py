"""Errors on every float32 input of a function of one operand.

A block of neighbouring inputs only has to yield its worst lanes, which are then measured in full.
"""

import numpy as np

from tests.reference.errors import compare, measure
from tests.reference.formats import same_bits
from tests.reference.registry import Exact

_BLOCK = 1 << 16
_SIGN = 1 << 31
_EXTRA_BITS = 52 - 23
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_PROBES = np.r_[0:_BLOCK:4093, _BLOCK - 1]


def _is_plain(case, x, got):
    """Whether the block is right because the function is one value on it, or is the identity.

    That is so where a function saturates, is undefined, or has a tiny operand. It is monotonic
    there, and so is its distance from x, so the block's two ends decide. The probes between them
    guard against ends that agree by chance.
    """
    got_bits = got.view(np.uint32)
    if got_bits[0] == x.view(np.uint32)[0]:
        plain = np.array_equal(got_bits, x.view(np.uint32))
    elif np.isnan(got[0]):
        plain = np.isnan(got).all()
    else:
        plain = got_bits[0] == got_bits[-1] and got_bits.min() == got_bits.max()
    if not plain:
        return False
    truth = case.reference.wide(x[_PROBES].astype(np.float64), **case.attrs)
    return same_bits(truth.astype(np.float32), got[_PROBES]).all()


def _worst_lanes(case, x, got, truth):
    """The lanes with the largest error, among them one of the failures if there are any."""
    reference = case.reference
    gap = got.astype(np.float64).view(np.int64)
    gap -= truth.view(np.int64)
    # As bit patterns, float64s are counted as float32s are, 2^29 times finer. That overstates the
    # error of a subnormal, of a special value and under a relative rule, and never understates.
    lanes = np.array([gap.argmin(), gap.argmax()])
    cancels = reference.scale is not None and x[0] < 0
    too_far = abs(gap[lanes].astype(np.float64)) >= (reference.ulps + 0.5) * (1 << _EXTRA_BITS)
    if not cancels and not too_far.any() and (abs(truth[lanes]) >= _SMALLEST_NORMAL).all():
        return lanes
    lanes = np.flatnonzero(~same_bits(got, truth.astype(np.float32)))
    if not len(lanes):
        return lanes
    errors = compare(reference, [x[lanes]], got[lanes], truth[lanes], case.attrs)
    return lanes[[errors.error.argmax(), errors.distance.argmax()]]


def _suspects(engine, case, magnitudes):
    """The worst inputs among these magnitudes' bit patterns and among their negatives."""
    reference, truth = case.reference, None
    for x in (magnitudes.view(np.float32), (magnitudes | _SIGN).view(np.float32)):
        got = case.run(engine, x)
        if isinstance(reference, Exact):
            expected = reference.compute(x)
            if not np.array_equal(got.view(np.uint32), expected.view(np.uint32)):
                yield x[~same_bits(got, expected)][:1]
        elif not _is_plain(case, x, got):
            if truth is None or not reference.parity:
                truth = reference.wide(x.astype(np.float64), **case.attrs)
            elif reference.parity < 0:
                np.negative(truth, out=truth)
            yield x[_worst_lanes(case, x, got, truth)]


@np.errstate(all="ignore")
def measure_every_float32(engine, case, worst, stride=1):
    """Measure every `stride`-th input, and give the largest error by sign and binade."""
    np.empty(1 << 24, np.uint8)  # Once freed, this stops malloc from returning our blocks' pages.
    offsets = np.arange(_BLOCK, dtype=np.uint32) * np.uint32(stride)
    suspects = [np.zeros(1, np.float32)]
    for start in range(0, _SIGN, _BLOCK * stride):
        magnitudes = offsets + np.uint32(start)
        if magnitudes[-1] >= _SIGN:
            magnitudes = np.minimum(magnitudes, _SIGN - 1)
        suspects += _suspects(engine, case, magnitudes)
    x = np.concatenate(suspects)
    got = case.run(engine, x)
    errors = measure(case.reference, [x], got, case.attrs)
    worst.add([x], got, errors)
    by_binade = np.zeros(512)
    np.maximum.at(by_binade, x.view(np.uint32) >> 23, errors.error)
    return by_binade
