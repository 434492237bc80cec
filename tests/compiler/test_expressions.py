import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler import pipeline
from compiler.errors import LimitError, ProgramError
from compiler.request import Operand, Program, Request
from service.engine import Engine
from tests.compiler.plans import plan_for

F32 = ("float32", (4,))
INPUTS = {"x": F32, "y": F32, "i": ("int32", (4,)), "u": ("uint8", (4,)), "h": ("float16", (4,))}
X = np.array([-2.5, 0.1, 1.0, 3.0], np.float32)


@pytest.fixture(scope="module")
def engine():
    return Engine()


@pytest.mark.parametrize(
    ("expr", "line", "column", "words"),
    [
        ("x + z", 1, 5, "'z' is not defined"),
        ("t = x + 1\n  t * epx(t)", 2, 7, "did you mean exp"),
        ("é = x\né + Mul(é, i)", 2, 5, 'cast(..., to="float32")'),
        ("é = x\né + Exp(i)", 2, 5, "it takes float16, bfloat16, float32, float64"),
        ("x ^ 2", 1, 1, "**"),
        ("x > 0 & y", 1, 5, "(a < x) & (x < b)"),
        ("max(x, 0)", 1, 1, "maximum(x, y)"),
        ("Max(x, 0)", 1, 1, "maximum(x, y)"),
        ("sum([x, y])", 1, 1, "np.sum(arrays, axis=0)"),
        ("sum(x, over=0)", 1, 1, "it takes (a, axis, dtype, keepdims=, where=)"),
        ("x + 2x", 1, 5, "2 * x"),
        ("x * 1e400", 1, 5, "too large"),
        ("sum(x, axis=1)", 1, 1, "out of range for rank 1"),
        ("sum(x, axis=np.outer(x, x))", 1, 1, "must be known when planning"),
        ("sum(x, keepdims=1, keep_dims=0)", 1, 1, "twice"),
        ("cast(x)", 1, 1, "needs the attribute to"),
        ("cast(x, to='float')", 1, 1, "ambiguous"),
        ("cast(x, to=float)", 1, 1, "ambiguous"),
        ("tf.math.mod(x, y)", 1, 1, "FloorMod"),
        ("tf.divide(i, i)", 1, 1, "x / y"),
        ("u + 300", 1, 1, "300 does not fit uint8"),
        ("u + -1", 1, 1, "-1 does not fit uint8"),
        ("u + where(x > 0, 1, 300)", 1, 1, "300 does not fit uint8"),
        ("Mul(i, 1.5)", 1, 1, "1.5 does not fit int32"),
        ("Mul(i, sqrt(2))", 1, 1, "does not fit int32"),
        ("x * 1e39", 1, 1, "does not fit float32"),
        ("SelectV2(x, x, y)", 1, 1, "must be bool"),
        ("x +", 1, 4, "invalid syntax"),
        ("x \u2264 y", 1, 3, "invalid character"),
        ("x if y else y", 1, 1, "x != 0"),
        ("if x > 0:\n  x = -x\nx", 1, 4, "where("),
        ("while x > 0:\n  x = -x\nx", 1, 7, "any() or all()"),
        ("def f(x):\n  return 1 + f(x)", 2, 14, "recursion"),
        ("i += 0.5", 1, 1, "x = x + y"),
        ("x + y[4]", 1, 5, "index 4 is out of range"),
        ("x + y[0.5]", 1, 5, "made of integers"),
        ("x\ny", 1, 1, "name = value"),
    ],
)
def test_an_error_gives_its_place_and_its_fix(expr, line, column, words):
    with pytest.raises(ProgramError) as raised:
        plan_for(expr, **INPUTS)
    assert (raised.value.line, raised.value.column) == (line, column)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "expr",
    [
        *("", "# nothing", "import os", "__import__('os').system('true')", "lambda: x", "()"),
        *("{x}", "'x'", "f'{x}'", "(t := x)", "del x", "...", "x.__class__", "np.load('f')"),
        *("None", "exp(**x)", "x is y", "x in y", "await x", "x\0", "from os import system"),
        *("def f(): x", "not x", "(x, (x, y))", "\ud800", "x + " + "9" * 5000, "class C: pass"),
        *("x + 0x" + "f" * 4000, "i + (1 << 10**18)", "exp()"),
        "sum(x, axis=0x" + "f" * 4000 + ")",
    ],
    ids=lambda expr: ascii(expr[:30]),
)
def test_other_syntax_is_refused(expr):
    with pytest.raises(ProgramError):
        plan_for(expr, **INPUTS)


@pytest.mark.parametrize(
    ("expr", "words"),
    [
        ("x" + " " * 16384, "16384 bytes"),
        ("x" + "+x" * 1001, "1000 ops"),
        ("x" + "+x" * 8000, "too deeply"),
        ("-" * 16000 + "x", "too deeply"),
        ("x" + "**x" * 5000, "too deeply"),
        ("".join(f"x=zeta(x,{n})\n" for n in range(1000)), "scalar instructions"),
        (",".join("x" * 33), "33 outputs"),
        ("reshape(x, shape=[4" + ", 1" * 16 + "])", "rank 17"),
    ],
    ids=lambda text: text[:16],
)
def test_limits_are_met_while_planning(expr, words):
    with pytest.raises(LimitError, match=words):
        plan_for(expr, x=F32)


def test_deep_brackets_are_refused():
    with pytest.raises(ProgramError, match="nested"):
        plan_for("(" * 5000 + "x" + ")" * 5000, x=F32)


def test_a_sum_of_a_thousand_terms_runs(engine):
    x = np.arange(5, dtype=np.int32)
    assert engine.evaluate("x" + "+x" * 1000, {"x": x}).tolist() == (1001 * x).tolist()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(
        st.sampled_from(
            "x i u h s 1 2 0 0.5 1e400 2j True pi ( ( ) ) , + - * / // % ** @ < == & ~ << \n t= t "
            "sum( where( exp( cast( abs( nextafter( popcount( complex( ,axis=0 ,to='i8'".split(" ")
        ),
        max_size=9,
    )
)
def test_any_text_plans_or_is_refused(tokens):
    try:
        plan = plan_for(" ".join(tokens), s=0.5, **INPUTS)
    except ProgramError as error:
        assert error.cause
    else:
        assert plan.launches


def test_spelling_does_not_change_the_id():
    spellings = [
        ("tanh(x * w + 1)", "x", "w"),
        (
            "\ufeff  t=a*b  # product\r\n\tu = t+1.0\r\n  tf_unused = exp(a)\r\n  Tanh( u )\r\n",
            "a",
            "b",
        ),
        ("tanh(x\u00a0\u00d7 w + (2 \u2212 1))", "x", "w"),
        ("out = TANH(add(multiply(µ, e), 2 - 1))", "µ", "e"),
    ]
    assert len({plan_for(expr, **{a: F32, b: F32}).id for expr, a, b in spellings}) == 1
    assert plan_for("x * 0.0", x=F32).id != plan_for("x * -0.0", x=F32).id


def test_an_op_and_its_expression_are_one_kernel():
    op = pipeline.plan(Request(Program.of("tf.maximum"), dtype="ui32", shape=(9, 7)), "SM90")
    assert op.id.startswith("maximum-uint32-sm_90-")
    assert op.id == plan_for("maximum(a, b)", a=("uint32", (5,)), b=("uint32", (5,))).id


def test_a_common_subexpression_is_computed_once():
    stages = pipeline.explain(plan_for("t = log(x)\nexp(x) * exp(x)", x=F32))
    assert stages["lhlo"].count("= exp") == 1
    assert "log" not in stages["lhlo"]


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ("x * (1 - 0.999)", X * np.float32(1 - 0.999)),
        ("x * sqrt(2 / pi)", X * np.float32(math.sqrt(2 / math.pi))),
        ("x * log(10) + 2**-1", X * np.float32(math.log(10)) + np.float32(0.5)),
        ("x**2 + x**3 + x**4.0", X * X + X * X * X + (X * X) * (X * X)),
        ("x + 1 / 0", X + np.inf),
        ("where(x > 0, 1, 0)", (X > 0).astype(np.int32)),
        ("where(x > 0, 1, 0.5)", np.where(X > 0, 1, 0.5).astype(np.float32)),
        ("cast(x, to=float64) * 0.1", X.astype(np.float64) * 0.1),
        ("cast(x, to='int64') + (2**62 + 1)", X.astype(np.int64) + (2**62 + 1)),
        ("cast(x > 0, to='uint64') * (2**64 - 1)", (X > 0) * np.uint64(2**64 - 1)),
        ("cast(0.1, to='float64')", np.float64(0.1)),
        ("7 // 2", np.int32(3)),
        ("7 / 2", np.float32(3.5)),
        ("2 < 3", np.True_),
        ("nextafter(1.0, 2.0)", np.nextafter(np.float32(1), np.float32(2))),
    ],
)
def test_literals_fold_wide_then_take_their_neighbours_type(engine, expr, expected):
    np.testing.assert_array_equal(engine.evaluate(expr, {"x": X}), expected, strict=True)


def test_an_input_hides_a_constant(engine):
    np.testing.assert_array_equal(engine.evaluate("e + pi", {"e": X}), X + np.float32(math.pi))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_a_bare_input_gives_the_bits_of_the_same_literal(engine, dtype):
    x = X.astype(dtype)
    template = "x * (1 - {b}) / (1 - {b}**{t}) + {b} + x * {tiny} * 1e8"
    bare = engine.evaluate(
        template.format(b="b", t="t", tiny="tiny"), {"x": x, "b": 0.999, "t": 3, "tiny": 1e-8}
    )
    literal = engine.evaluate(template.format(b=0.999, t=3, tiny=1e-8), {"x": x})
    assert bare.dtype == dtype
    assert bare.tobytes() == literal.tobytes()


def test_a_bare_input_is_one_kernel_whole_or_not():
    assert plan_for("x * (1 - lr)", x=F32, lr=1).id == plan_for("x * (1 - lr)", x=F32, lr=0.5).id


def test_a_bare_input_can_meet_several_types(engine):
    inputs = {"x": X, "u": np.uint8([1, 2]), "n": 7}
    scaled, shifted = engine.evaluate("x * n, u + n", inputs)
    assert (scaled.tolist(), shifted.tolist()) == ((X * 7).tolist(), [8, 9])
    with pytest.raises(ProgramError, match="uint8"):
        engine.evaluate("x * n, u + n", inputs | {"n": 300})


def test_the_default_dtype_skips_conditions_and_spares_small_numbers():
    operands = (Operand("c"), Operand("x"), Operand("tiny", None, (), "float"))
    request = Request(Program.of(expr="where(c, x, tiny)"), operands, "float16", (3,))
    assert [x.dtype.name for x in pipeline.plan(request, "sm_90").inputs] == [
        "bool",
        "float16",
        "float32",
    ]


def test_the_unranked_kernel_takes_every_input_then_the_count():
    operands = (Operand("unused"), Operand("x"), Operand("s", shape=()))
    plan = pipeline.plan(Request(Program.of(expr="x * s, x"), operands, "float32"), "sm_90")
    assert plan.launches is None
    assert [x.shape for x in plan.outputs] == [None, None]
    assert pipeline.explain(plan)["ptx"].count(".param .u64") == 3 + 2 + 1
    for expr, words in [("sum(x)", "needs shapes"), ("x, s", "give shapes")]:
        with pytest.raises(ProgramError, match=words):
            pipeline.plan(Request(Program.of(expr=expr), operands, "float32"), "sm_90")
