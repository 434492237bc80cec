"""Each `mma` shape and `ldmatrix` form, with every element placed as the PTX ISA's tables say."""

import numpy as np
import pytest

from tests.ptx.kernels import ptx_kernel, run
from tests.ptx.values import TYPES

WARPS = 2
LANE = np.arange(32)[:, None]
GROUP, PLACE = LANE >> 2, LANE % 4


def sums(i):
    return GROUP + 8 * (i >= 2), PLACE * 2 + (i & 1)


# For element i of each thread: its row and column in A, and its row in B, whose column is GROUP.
HALVES = {
    "m16n8k8": (sums, lambda i: PLACE * 2 + i),
    "m16n8k16": (
        lambda i: (GROUP + 8 * np.isin(i, [2, 3, 6, 7]), PLACE * 2 + (i & 1) + 8 * (i >= 4)),
        lambda i: PLACE * 2 + (i & 1) + 8 * (i >= 2),
    ),
}
BYTES = {
    "m8n8k16": (lambda i: (GROUP, PLACE * 4 + i), lambda i: PLACE * 4 + i),
    "m16n8k16": (lambda i: (GROUP + 8 * (i >= 4), PLACE * 4 + (i & 3)), lambda i: PLACE * 4 + i),
    "m16n8k32": (
        lambda i: (GROUP + 8 * (i % 8 >= 4), PLACE * 4 + (i & 3) + 16 * (i >= 8)),
        lambda i: PLACE * 4 + (i & 3) + 16 * (i >= 4),
    ),
}


def in_registers(instruction, operands, results):
    """Each thread's result words, given its operands as [warp, thread, element]."""
    words = [np.ascontiguousarray(x).view(np.uint32).reshape(WARPS * 32, -1) for x in operands]
    source, names = np.hstack(words), (f"%r{n}" for n in range(2, 19))
    groups = [[next(names) for _ in range(n)] for n in (results, *(x.shape[1] for x in words))]
    loaded = [name for group in groups[1:] for name in group]
    body = [
        f"mad.wide.u32 %rd0, %r0, {4 * len(loaded)}, %rd0;",
        f"mad.wide.u32 %rd1, %r0, {4 * results}, %rd1;",
        *(f"ld.global.b32 {name}, [%rd0+{4 * i}];" for i, name in enumerate(loaded)),
        instruction.format(*("{" + ", ".join(group) + "}" for group in groups)),
        *(f"st.global.b32 [%rd1+{4 * i}], {name};" for i, name in enumerate(groups[0])),
    ]
    ptx = ptx_kernel("\n".join(body), ".shared .align 16 .b8 tile[1024];")
    return run(ptx, source, np.uint32, WARPS * 32 * results, threads=WARPS * 32)


def multiply(shape, types, a, b, c, modifier=""):
    """The sums, and where in the result each belongs."""
    in_a, row_in_b = (BYTES if types[0] == "s32" else HALVES)[shape]
    places = [
        in_a(np.arange(a[0].size // 32)),
        (row_in_b(np.arange(b[0].size // 32)), GROUP),
        sums(np.arange(c[0].size // 32)),
    ]
    named = zip((a, b, c), (*types[1:], types[0]), places, strict=True)
    operands = [x.astype(TYPES[name])[:, *place] for x, name, place in named]
    opcode = f"mma.sync.aligned.{shape}.row.col{modifier}.{'.'.join(types)}.{types[0]}"
    words = in_registers(opcode + " {}, {}, {}, {};", operands, operands[2][0, 0].nbytes // 4)
    result = np.empty(c.shape)
    result[:, *places[2]] = words.view(TYPES[types[0]]).reshape(WARPS, 32, -1)
    return result


@pytest.mark.parametrize(
    ("shape", "types"),
    [
        *(
            (x, (c, a, a))
            for x in HALVES
            for c, a in [("f32", "f16"), ("f16", "f16"), ("f32", "bf16")]
        ),
        *((x, ("s32", a, b)) for x in BYTES for a, b in [("s8", "s8"), ("u8", "s8"), ("s8", "u8")]),
    ],
    ids=str,
)
def test_a_product(shape, types):
    rows, depth = map(int, shape[1:].split("n8k"))
    ranges = {"s8": (-128, 128), "u8": (0, 256)}
    rng, sizes = np.random.default_rng(0), [(rows, 8), (rows, depth), (depth, 8)]
    c, a, b = (
        rng.integers(*ranges.get(name, (-9, 10)), (WARPS, *size))
        for name, size in zip(types, sizes, strict=True)
    )
    np.testing.assert_array_equal(multiply(shape, types, a, b, c), a @ b + c)


@pytest.mark.parametrize(("modifier", "expected"), [("", 14 - 2**31), (".satfinite", 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(modifier, expected):
    a, b, c = np.ones((WARPS, 16, 16)), np.ones((WARPS, 16, 8)), np.full((WARPS, 16, 8), 2**31 - 2)
    assert (multiply("m16n8k16", ("s32", "s8", "s8"), a, b, c, modifier) == expected).all()


def test_float_sums_are_cut_towards_zero():
    a, b = np.full((WARPS, 16, 8), 2.0**-14), np.full((WARPS, 8, 8), -0.9 * 2.0**-12)
    assert (multiply("m16n8k8", ("f32", "f16", "f16"), a, b, -np.ones(a.shape)) == -1).all()


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_loading_matrices(count, trans):
    """Each thread stores a row and gives the address of the row opposite in its warp."""
    rows = np.arange(WARPS * 32 * 8, dtype=np.uint16).reshape(WARPS, 32, 8)
    instruction = f"""mov.b32 %r17, tile; mad.lo.s32 %r17, %r0, 16, %r17;
        st.shared.v4.b32 [%r17], {{1}}; bar.warp.sync -1; xor.b32 %r17, %r17, 496;
        ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{0}}, [%r17];"""
    got = in_registers(instruction, [rows], count).view(np.uint16).reshape(WARPS, 32, count, 2)
    row, column = sums(np.arange(2))[:: -1 if trans else 1]
    for matrix in range(count):
        np.testing.assert_array_equal(got[:, :, matrix], rows[:, ::-1][:, 8 * matrix + row, column])
