"""Ops that move, make, pick and slide, against their references on both devices."""

import numpy as np
import pytest

from compiler.errors import ProgramError
from tests.gpu.engines import on_each_device
from tests.programs.structured_cases import OPS, case
from tests.programs.tensors import check, tensor
from tests.reference.movement import philox


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(4, 45))]
)
@pytest.mark.parametrize("op", OPS)
def test_an_op_matches_its_reference(devices, op, seed):
    operands, attrs = case(op, seed)
    check(devices, op, *operands, **attrs)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
def test_a_transpose_of_several_tiles(devices, dtype):
    check(devices, "Transpose", tensor((2, 70, 131), dtype), perm=[0, 2, 1])


def test_the_reference_generator_gives_the_published_answer():
    """The known answer for all-ones words, from the Random123 library's test vectors."""
    assert philox([2**32 - 1] * 4, [2**32 - 1] * 2) == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


@on_each_device
@pytest.mark.parametrize(
    ("shape", "index"),
    [((5, 40), 5), ((5, 40), -6), ((5,), 2**32), ((5,), -(2**63)), ((1, 3), 1), ((300,), 2**31)],
)
def test_an_index_out_of_range_is_an_error(devices, device, shape, index):
    x, indices = tensor(shape, "float32"), np.zeros(37, np.int64)
    indices[-1] = index
    for text in (
        "Gather(x, i)",
        "Sum(Gather(x, i))",
        "Pad(Reshape(Gather(x, i), shape=-1), paddings=[2, 2])",
    ):
        with pytest.raises(ProgramError, match="out of range"):
            devices.engine.evaluate(text, {"x": x, "i": indices}, device)
    got = devices.engine.run("GatherV2", x, indices[:-1], device=device)
    np.testing.assert_array_equal(got, x[indices[:-1]])


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "words"),
    [
        ("Transpose", [(2, 3)], {"perm": [0]}, "each axis"),
        ("StridedSlice", [(4,)], {"begin": [0], "end": [4], "strides": [0]}, "step"),
        ("StridedSlice", [(4,)], {"begin": [4], "end": [5], "shrink_axis_mask": 1}, "out of range"),
        ("StridedSlice", [(4,)], {"begin": [0, 0], "end": [1, 1]}, "too many"),
        ("ConcatV2", [(2, 3), (3, 2)], {}, "cannot join"),
        ("Split", [(5,)], {"num_split": 2}, "equal parts"),
        ("Pad", [(2, 2)], {"paddings": [[1, 1]]}, "each axis"),
        ("MirrorPad", [(2,)], {"paddings": [[2, 0]]}, "from 0 to 1"),
        ("BroadcastTo", [(2, 3)], {"shape": [3]}, "cannot broadcast"),
        ("Bitcast", [(3,)], {"to": "float64"}, "must end in 2"),
        ("Range", [], {"limit": 300, "to": "uint8"}, "does not fit"),
        ("GatherV2", [(3,), (2,)], {}, "integers"),
        ("ArgMax", [(0,)], {}, "empty"),
        ("Einsum", [(2, 3), (4, 2)], {"equation": "ij,jk"}, "sizes 3 and 4"),
        ("Conv2D", [(1, 4, 4, 3), (2, 2, 2, 4)], {"padding": "SAME"}, "equal groups"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_makes_no_sense_is_refused(cpu_engine, op, shapes, attrs, words):
    with pytest.raises(ProgramError, match=words):
        cpu_engine.run(op, *(tensor(shape, "float32") for shape in shapes), **attrs)
