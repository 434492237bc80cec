import os
import random
import subprocess
import sys

import pytest

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError
from compiler.frontend.names import find_op
from compiler.ops.table import OPS
from compiler.request import HOST
from compiler.steps import Buffer
from compiler.targets import parse_target
from tests.compiler.plans import built, plan_for

ROWS = ("float32", (512, 1024))
ROW = ("float32", (1024,))
LAYER_NORM = """
d = x - mean(x, axis=-1, keepdims=True)
d * rsqrt(mean(d * d, axis=-1, keepdims=True) + 1e-5) * g + g
"""
BOTH_TARGETS = pytest.mark.parametrize("target", [HOST, "sm_90"])


@BOTH_TARGETS
@pytest.mark.parametrize(
    ("expr", "launches"),
    [
        ("tanh(x * g + g), x + g", 1),
        ("softmax(x)", 1),
        (LAYER_NORM, 1),
        ("sqrt(sum(exp(x) * g, axis=1)) + 1", 1),
        ("min(x, axis=1), max(x, axis=1), x / sum(x, axis=1, keepdims=True)", 1),
        ("relu((g + x)[:, :256] @ x[:256] + 1)", 2),
        ("t = x[:, :256] @ x[:256]\nt, gelu(t)", 1),
        ("reshape(x + g, shape=[-1]) * reshape(x, shape=[-1])", 1),
        ("sum(x * x)", 2),
    ],
)
def test_what_shares_a_launch(target, expr, launches):
    assert len(plan_for(expr, target, x=ROWS, g=ROW).launches) == launches


STENCIL = """
v = x.copy()
v[1:-1, 1:-1] += 0.1 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1])
v
"""


@BOTH_TARGETS
@pytest.mark.parametrize("expr", [STENCIL, "tanh(x.T) * 2", "x = x[ids] + g" + LAYER_NORM])
def test_moving_elements_copies_nothing(target, expr):
    plan = plan_for(expr, target, x=ROWS, g=ROW, ids=("int64", (8, 30)))
    assert len(plan.launches) == 1
    status_bytes = 16 if target == HOST else 4
    assert plan.scratch_bytes == ((status_bytes,) if "ids" in expr else ())


@BOTH_TARGETS
def test_programs_share_kernels_whatever_their_names_and_orders(target):
    square = ("float32", (64, 64))
    parts = [plan_for(text, target, b=square, a=square) for text in ("tanh(a @ b)", "softmax(b)")]
    whole = plan_for("softmax(tanh(tanh(x @ w) @ x))", target, w=square, x=square)
    assert set(whole.kernels) == {kernel for plan in parts for kernel in plan.kernels}


@BOTH_TARGETS
def test_a_body_past_the_budget_is_cut_into_kernels(target):
    text = "".join(f"x = sin(tan(x) + {n})\n" for n in range(300))
    assert 1 < len(plan_for(text, target, x=ROW).launches) < 6


@BOTH_TARGETS
def test_a_chain_of_products_reuses_two_scratch_buffers_and_one_entry(target):
    square = ("float32", (64, 64))
    plan = plan_for("t = x\n" + "t = tanh(t @ w)\n" * 9, target, x=square, w=square)
    assert (len(plan.launches), plan.scratch_bytes) == (9, (64 * 64 * 4,) * 2)
    assert len(plan.entries) <= 2
    for launch in plan.launches:
        buffers = [arg for arg in launch.args if isinstance(arg, Buffer)]
        assert len(set(buffers)) == len(buffers)


@BOTH_TARGETS
def test_a_long_chain_of_reductions_stays_within_the_limits(target):
    steps = "x = x - mean(x, axis=0)\nx = x - mean(x, axis=1, keepdims=True)\n" * 100
    assert len(plan_for(steps, target, x=("float32", (32, 48))).launches) <= 240


def test_views_that_would_multiply_exponentially_are_stored():
    generator = random.Random(0)

    def spread(bits):
        return (
            f"reshape(reshape(x, shape=[{2 ** generator.randint(0, bits)}, 1, -1]) * c, shape=-1)"
        )

    steps = "".join(f"x = {spread(bits)} + {spread(bits)}\n" for bits in range(1, 36))
    assert 1 < len(plan_for(steps, x=("float32", (2,)), c=("float32", (2, 1))).launches) <= 35


@BOTH_TARGETS
def test_sizes_are_not_in_the_kernel(target):
    generator = random.Random(1)
    shapes = [
        tuple(generator.choices([0, 1, 2, 3, 17, 64, 250], k=generator.randint(0, 4)))
        for _ in range(200)
    ]
    assert len({plan_for("exp(x)", target, x=("float16", shape)).id for shape in shapes}) <= 3
    means = {plan_for("mean(x, axis=1)", target, x=("float32", (n, 4 * n))).id for n in (300, 500)}
    assert len(means) == 1


def test_the_id_is_the_same_in_every_process():
    program = (
        "from tests.compiler.plans import plan_for\n"
        f"plan = plan_for({LAYER_NORM!r}, x={ROWS}, g={ROW})\n"
        "print(plan.id)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == plan_for(LAYER_NORM, x=ROWS, g=ROW).id


def test_an_empty_result_has_no_launches_and_still_assembles():
    plan = plan_for("exp(x)", x=("float32", (0, 3)))
    assert plan.launches == ()
    assert built(plan).binary.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        ("floor_div tf.FloorDiv FLOORDIV tf.math.floordiv", "FloorDiv"),
        ("add Add AddV2 tf.raw_ops.AddV2", "AddV2"),
        ("Mod tf.raw_ops.Mod rem", "TruncateMod"),
        ("where select", "SelectV2"),
        ("shift_left", "LeftShift"),
        ("copy", "Identity"),
        ("convert", "Cast"),
        ("not", "Invert"),
        ("arctan2", "Atan2"),
        ("gammaln", "Lgamma"),
    ],
)
def test_op_spellings(spellings, name):
    assert {find_op(spelling).name for spelling in spellings.split()} == {name}


def test_no_spelling_names_two_ops():
    assert all(find_op(name) is op for op in OPS.values() for name in (op.name, *op.aliases))


def test_dtype_and_target_spellings():
    spellings = ["f16", "bf16", "i8", "ui16", "FP32", "DT_HALF", "tf.float32", " torch.bfloat16"]
    names = ["float16", "bfloat16", "int8", "uint16", "float32", "float16", "float32", "bfloat16"]
    assert [parse_dtype(spelling).name for spelling in spellings] == names
    assert {parse_target(spelling) for spelling in ["sm_90", "SM90", "9.0", "compute_90"]} == {
        "sm_90"
    }
    for parse, word in [(parse_dtype, "float"), (parse_dtype, "int"), (find_op, "mod")]:
        with pytest.raises(ProgramError, match="ambiguous"):
            parse(word)
    with pytest.raises(ProgramError, match="sm_75"):
        parse_target("sm_70")
