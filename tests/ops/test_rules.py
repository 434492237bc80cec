"""The edge-case rules as literal values, across ops and dtypes.

The matrix holds every op to its reference on special values. These state the answers outright, so
that a reference and the compiler cannot share a misreading.
"""

import math
from math import inf, nan

import numpy as np
import pytest

from compiler.request import Program
from service.system.deadline import Deadline
from tests.both_devices import request_for
from tests.reference import REFERENCES
from tests.reference.errors import assert_same_bits
from tests.reference.formats import GROUPS, finfo, numpy_dtype, round_to, stepped, widened
from tests.reference.inputs import any_bits, special_values

_AT_ZERO_X = [(0.0, y, 0.0) for y in (nan, inf, -inf, 0.0, -1, -3)] + [(-0.0, 2, 0.0)]
_AT_ZERO_Y = [(y, x, result) for x, y, result in _AT_ZERO_X]
_TIES = [(0.5, 0.0), (1.5, 2), (2.5, 2), (-0.5, -0.0), (-0.0, -0.0), (-3.5, -4)]
_ODD_ZEROS = [(0.0, 0.0), (-0.0, -0.0)]

# For each op, rows of operands followed by the result.
FLOAT_RULES = {
    "Maximum": [(nan, 1, nan), (1, nan, nan), (-0.0, 0.0, 0.0), (0.0, -0.0, 0.0)],
    "Minimum": [(nan, 1, nan), (1, nan, nan), (-0.0, 0.0, -0.0), (0.0, -0.0, -0.0)],
    "ClipByValue": [(nan, 0, 1, nan), (0, nan, 1, nan), (0, 0, nan, nan), (5, 3, 1, 3)],
    "Relu": [(nan, nan), (-0.0, 0.0), (-inf, 0.0)],
    "Relu6": [(nan, nan), (-0.0, 0.0), (inf, 6)],
    "Sign": [*_ODD_ZEROS, (nan, nan), (-inf, -1)],
    "Round": _TIES,
    "Rint": _TIES,
    "FloorDiv": [(1, 0.0, inf), (-1, 4, -1), (7, -2, -4), (0.0, 0.0, nan)],
    "FloorMod": [(-1, 4, 3), (1, -4, -3), (1, 0.0, nan), (inf, 2, nan), (3, inf, 3)],
    "TruncateMod": [(-1, 4, -1), (-4, 2, -0.0), (1, 0.0, nan), (-3, inf, -3)],
    "Xlogy": _AT_ZERO_X,
    "Xlog1py": _AT_ZERO_X,
    "Xdivy": _AT_ZERO_X,
    "DivNoNan": _AT_ZERO_Y,
    "MulNoNan": _AT_ZERO_Y,
    "Pow": [
        *[(1, nan, 1), (nan, 0.0, 1), (-1, inf, 1), (-1, 3, -1), (-2, 0.5, nan)],
        *[(-0.0, -3, -inf), (-0.0, 3, -0.0), (-inf, 0.5, inf), (0.5, -inf, inf), (3, -0.0, 1)],
    ],
    "Exp": [(0.0, 1), (-inf, 0.0), (inf, inf)],
    "Expm1": [*_ODD_ZEROS, (-inf, -1)],
    "Log": [(1, 0.0), (-0.0, -inf), (-1, nan)],
    "Cos": [(0.0, 1), (inf, nan)],
    "Cosh": [(0.0, 1), (-inf, inf)],
    "Tanh": [*_ODD_ZEROS, (inf, 1), (-inf, -1)],
    "Rsqrt": [(0.0, inf), (-0.0, -inf), (inf, 0.0)],
    "Sigmoid": [(inf, 1), (-inf, 0.0), (0.0, 0.5)],
    "Erf": [*_ODD_ZEROS, (inf, 1), (-inf, -1)],
    "Erfc": [(inf, 0.0), (-inf, 2)],
    "Erfinv": [*_ODD_ZEROS, (1, inf), (-1, -inf), (2, nan)],
    "Ndtri": [(0.0, -inf), (1, inf), (0.5, 0.0), (-1, nan)],
    "Lgamma": [(1, 0.0), (2, 0.0), (0.0, inf), (-3, inf), (-inf, inf)],
    "Digamma": [(0.0, -inf), (-0.0, inf), (-1, nan), (-2048, nan), (inf, inf)],
    "Zeta": [
        *[
            (1, 2, inf),
            (1, -2.5, inf),
            (0.5, 2, nan),
            (-3, 2, nan),
            (3, inf, 0.0),
            (2.5, -1.5, nan),
        ],
        *[(2, 0.0, inf), (4, -3, inf), (3, -3, nan), (3, 0.0, nan), (2.5, -2, nan), (32, -4, inf)],
    ],
    "Polygamma": [
        *[(1.5, 2, nan), (-1, 2, nan), (0, 0.0, -inf), (0, -0.0, inf), (0, -2, nan)],
        *[(1, 0.0, inf), (3, -2, inf), (2, -2, nan), (2, 0.0, nan), (17, -5, inf), (1, inf, 0.0)],
    ],
}


def integer_rules(dtype):
    info = np.iinfo(dtype)
    low, high, width, signed = info.min, info.max, info.bits, info.min < 0
    ones = -1 if signed else high
    quotients = [(7, 0, ones), (0, 0, ones), (high, 2, high // 2)] + [(low, -1, low)] * signed
    remainders = [(7, 0, 7), (high, 0, high), (high, 2, 1)] + [(low, -1, 0)] * signed
    counts = (width, width + 1, high, ones)
    return {
        "AddV2": [(high, 1, low)],
        "Less": [(high, 1, 0), (low, high, 1)],
        "Maximum": [(high, 1, high)],
        "Div": quotients + [(-7, 2, -3)] * signed,
        "TruncateDiv": quotients,
        "FloorDiv": quotients + [(-7, 2, -4), (-7, 0, -1)] * signed,
        "TruncateMod": remainders + [(-7, 2, -1)] * signed,
        "FloorMod": remainders + [(-7, 2, 1), (-7, 0, -7)] * signed,
        "Reciprocal": [(0, ones), (1, 1), (2, 0)] + [(-1, -1)] * signed,
        "Pow": [(2, width, 0), (1, high, 1), (0, 0, 1), (ones, high, ones)]
        + [(2, -1, 0), (0, -1, 0), (1, low, 1), (-1, low, 1), (-1, -3, -1)] * signed,
        "LeftShift": [(1, count, 0) for count in counts],
        "RightShift": [(ones, count, -signed) for count in counts],
        "ShiftRightArithmetic": [(ones, count, ones) for count in counts],
        "ShiftRightLogical": [(ones, width - 1, 1)] + [(ones, count, 0) for count in counts],
    }


def check_rows(cpu_engine, op, dtype, rows):
    *operands, expected = (
        np.resize(np.array(column, dtype), 131) for column in zip(*rows, strict=True)
    )
    got = cpu_engine.run(op, *operands)
    assert_same_bits(got, expected.astype(got.dtype), operands)


@pytest.mark.parametrize("dtype", GROUPS["F"])
@pytest.mark.parametrize("op", FLOAT_RULES)
def test_float_rule(cpu_engine, op, dtype):
    check_rows(cpu_engine, op, numpy_dtype(dtype), FLOAT_RULES[op])


@pytest.mark.parametrize("dtype", GROUPS["I"])
def test_integer_rules(cpu_engine, dtype):
    for op, rows in integer_rules(dtype).items():
        check_rows(cpu_engine, op, dtype, rows)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floor_div_floors_the_rounded_quotient(cpu_engine, dtype):
    check_rows(cpu_engine, "FloorDiv", dtype, [(1, 0.1, 10)])


@pytest.mark.parametrize("source", GROUPS["F"])
@pytest.mark.parametrize("to", GROUPS["I"])
def test_a_cast_to_an_integer_saturates(cpu_engine, source, to):
    x = np.array([nan, inf, -inf, 7.9, -0.9, -300], numpy_dtype(source))
    info = np.iinfo(to)
    got = cpu_engine.run("Cast", x, to=to)
    assert got.tolist() == [0, info.max, info.min, 7, 0, max(-300, info.min)]


@pytest.mark.parametrize(
    ("source", "value", "to", "expected"),
    [
        ("float64", 1 + 2**-8 + 2**-40, "bfloat16", 1 + 2**-7),
        ("float64", 2**-25 + 2**-70, "float16", 2**-24),
        ("int32", 2**30 + 2**22 + 1, "bfloat16", 2**30 + 2**23),
        ("int64", 2**62 + 2**38 + 1, "float32", 2**62 + 2**39),
        ("uint64", 2**63 + 2**55 + 1, "bfloat16", 2**63 + 2**56),
        ("complex128", 2049 + 2**-30 + 5j, "float16", 2050),
        ("complex64", 1j, "bool", True),
    ],
)
def test_a_cast_rounds_once(devices, source, value, to, expected):
    assert (devices.run("Cast", np.full(67, value, source), to=to).astype(float) == expected).all()


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
def test_an_integer_of_any_length_rounds_once_to_bfloat16(devices, source):
    info, cases = np.iinfo(source), []
    for top in range(9, info.max.bit_length()):
        step = 2 ** (top - 7)
        for steps in (128, 129, 254, 255):
            below, tie = steps * step, steps * step + step // 2
            cases += [(tie, below + steps % 2 * step)]
            for nudge in (2**bit for bit in range(top - 8)):
                cases += [(tie - nudge, below), (tie + nudge, below + step)]
    if info.min:
        cases += [(-x, -y) for x, y in cases] + [(info.min, info.min)]
    values, expected = zip(*cases, strict=True)
    got = devices.run("Cast", np.array(values, source), to="bfloat16")
    assert got.astype(float).tolist() == list(expected)


RANGES = {
    "Tanh": (-1, 1),
    "Erf": (-1, 1),
    "Softsign": (-1, 1),
    "Sigmoid": (0, 1),
    "Erfc": (0, 2),
    "Expm1": (-1, inf),
    "Elu": (-1, inf),
    "Cosh": (1, inf),
    "Sin": (-1, 1),
    "Cos": (-1, 1),
    "BesselI0e": (0, 1),
    "Softplus": (0, inf),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", RANGES)
def test_a_bounded_function_never_overshoots(cpu_engine, op, dtype):
    peaks = stepped(round_to(np.arange(999) * math.pi / 2, dtype)[:, None], np.arange(-9, 10))
    top = float(finfo(dtype).max)
    x = np.r_[np.linspace(0, 45, 100_001), np.geomspace(1e-20, top / 2, 20_000), peaks.ravel()]
    got = cpu_engine.run(op, np.r_[x, -x].astype(dtype))
    low, high = RANGES[op]
    assert low <= got.min() and got.max() <= high


# The ops whose obvious form divides, shifts, or loops as long as an operand is large.
HAZARDS = (
    *("Div", "FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod", "Reciprocal", "Pow"),
    *("LeftShift", "RightShift", "Sin", "Tan", "Lgamma", "Digamma", "Zeta", "Polygamma"),
)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, d) for op in HAZARDS for d in ("int64", "float32", "float64") if d in REFERENCES[op]],
)
def test_no_value_crashes_or_stalls_a_kernel(devices, op, dtype):
    """A loop that counted up to one of these values would run for days."""
    extremes = np.array([-1e15, -1e15 + 0.5, -4e6 + 0.5, 1e15, 1e18, -1e18, 2**31]).astype(dtype)
    noise = any_bits(np.random.default_rng(0), np.dtype(dtype), 20)
    values = np.r_[special_values(dtype), extremes, noise]
    operands = [x.ravel() for x in np.meshgrid(*[values] * REFERENCES[op][dtype].arity)]
    request = request_for(Program.of(op), operands)
    on_cpu, on_gpu = (
        devices.engine.execute(request, operands, kind, Deadline(120)).outputs[0]
        for kind in ("cpu", "gpu")
    )
    assert_same_bits(on_gpu, on_cpu, operands)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zeta_far_below_zero_is_the_whole_series(devices, dtype):
    q = -(2.0 ** (finfo(dtype).nmant - 3)) + 0.5
    got = devices.run("Zeta", np.array([2, 2], dtype), np.array([q, -1e15], dtype))
    assert widened(got[0]) == pytest.approx(
        math.pi**2 + 1 / (q - 0.5), rel=16 * float(finfo(dtype).eps)
    )
    assert got[1] == inf


@pytest.mark.parametrize("op", ["SqrtGrad", "RsqrtGrad"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_the_gradient_of_a_root_is_zero_where_dy_is(devices, op, dtype):
    y = np.array([0, np.inf, np.nan, 2], dtype)
    for dy in (np.zeros_like(y), -np.zeros_like(y)):
        assert devices.run(op, y, dy).tobytes() == bytes(y.nbytes)
