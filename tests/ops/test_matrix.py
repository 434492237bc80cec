"""Each op and dtype assembles, is within its bound on the CPU, and has the same bits on the GPU."""

import numpy as np
import pytest

from compiler.request import Operand, Program, Request
from tests.reference import REFERENCES
from tests.reference.errors import assert_same_bits, assert_within_bound
from tests.reference.formats import ALL, HALVES, bits, numpy_dtype
from tests.reference.inputs import operands_for

TARGETS = ("sm_75", "sm_90", "sm_120")

MATRIX = [
    (op, dtype, attrs)
    for op, by_dtype in REFERENCES.items()
    for dtype, reference in by_dtype.items()
    for attrs in reference.variants
]


def _quick_part():
    """Each op in float32 and in two dtypes that rotate, and a cast from and to each dtype."""
    chosen = []
    for turn, (op, by_dtype) in enumerate(REFERENCES.items()):
        dtypes = list(by_dtype)
        picks = {dtypes[turn % len(dtypes)], dtypes[-1 - turn % 2 % len(dtypes)], "float32"}
        chosen += [case for case in MATRIX if case[0] == op != "Cast" and case[1] in picks]
    return chosen + [("Cast", dtype, {"to": ALL[(7 * i + 9) % 15]}) for i, dtype in enumerate(ALL)]


def parameters(cases, quick):
    return [
        pytest.param(
            *case,
            id="-".join([*case[:2], *map(str, case[2].values())]),
            marks=() if case in quick else pytest.mark.sweep,
        )
        for case in cases
    ]


QUICK = _quick_part()


def test_the_quick_part_has_every_op_and_every_dtype():
    assert {op for op, _, _ in QUICK} == set(REFERENCES)
    assert {dtype for op, dtype, _ in QUICK if op != "Cast"} == set(ALL)
    assert {attrs["to"] for op, _, attrs in QUICK if op == "Cast"} == set(ALL)


@pytest.mark.parametrize(("op", "dtype", "attrs"), parameters(MATRIX, MATRIX))
def test_matches_its_reference(cpu_engine, op, dtype, attrs):
    reference = REFERENCES[op][dtype]
    operands = operands_for(op, reference, dtype, 601)
    got = cpu_engine.run(op, *operands, **attrs)
    assert_within_bound(reference, operands, got, attrs)


@pytest.mark.parametrize(("op", "dtype", "attrs"), parameters(MATRIX, QUICK))
def test_same_bits_on_the_gpu_in_any_order(devices, op, dtype, attrs):
    operands = operands_for(op, REFERENCES[op][dtype], dtype, 2501, seed=1)
    got = devices.run(op, *operands, **attrs)
    # New neighbours decide which rare paths a lane passes through, and must not change its result.
    order = np.argsort(bits(operands[-1].real), kind="stable")
    reordered = devices.engine.run(op, *(x[order] for x in operands), device="cpu", **attrs)
    assert_same_bits(reordered, got[order], [x[order] for x in operands])


@pytest.mark.parametrize(("op", "dtype", "attrs"), parameters(MATRIX, QUICK[::7]))
def test_the_unranked_kernel_assembles(cpu_engine, op, dtype, attrs):
    operands = (Operand(),) * REFERENCES[op][dtype].arity
    for target in TARGETS:
        request = Request(Program.of(op, attrs=attrs), operands, dtype)
        entry = cpu_engine.compile(request, target).entry
        assert entry.binary.startswith(b"\x7fELF")
        assert f".target {target}" in entry.ptx
        assert not [word for word in ("f32x2", ".approx", ".ftz", ".extern") if word in entry.ptx]


_NARROW = ("int8", "uint8", "int16", "uint16", *HALVES)
_UNARY = [case for case in MATRIX if case[1] in _NARROW and REFERENCES[case[0]][case[1]].arity == 1]


@pytest.mark.parametrize(("op", "dtype", "attrs"), parameters(_UNARY, _UNARY[::23]))
def test_every_narrow_input(devices, op, dtype, attrs):
    x = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))[: 1 << 16]
    assert_within_bound(REFERENCES[op][dtype], [x], devices.run(op, x, **attrs), attrs)


_BYTE_PAIRS = [c for c in MATRIX if c[1] in _NARROW[:2] and REFERENCES[c[0]][c[1]].arity == 2]


@pytest.mark.parametrize(("op", "dtype", "attrs"), parameters(_BYTE_PAIRS, _BYTE_PAIRS[::9]))
def test_every_pair_of_bytes(devices, op, dtype, attrs):
    operands = list(np.indices((256, 256)).astype(dtype))
    assert_within_bound(REFERENCES[op][dtype], operands, devices.run(op, *operands))


@pytest.mark.sweep
@pytest.mark.parametrize("to", HALVES)
def test_every_rounding_decision_of_a_cast_from_float32(cpu_engine, to):
    """Every sign, exponent and leading fraction, over low bits that are none, few, half or all."""
    high = np.arange(1 << 20, dtype=np.uint32)[:, None] << 12
    x = (high | np.array([0, 1, 0x800, 0xFFF], np.uint32)).view(np.float32)
    got = cpu_engine.run("Cast", x, to=to)
    assert_within_bound(REFERENCES["Cast"]["float32"], [x], got, {"to": to})
