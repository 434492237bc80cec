"""Any text plans or is refused, in bounded time, and a refusal's advice is right."""

import re

import numpy as np
import pytest
import scipy.special

from compiler import pipeline
from compiler.errors import LimitError, ProgramError
from compiler.frontend.expression.namespaces import Module, callee, member
from compiler.frontend.functions.table import FUNCTIONS
from compiler.frontend.graph import build_graph
from compiler.frontend.names import find_op
from compiler.request import Limits
from tests.compiler.plans import request_for
from tests.language.oracle import assert_agrees, by_numpy, inputs_for, used_by

INPUTS = {
    "x": ("float32", (4,)),
    "A": ("float64", (4, 4)),
    "i": ("int32", (4,)),
    "m": ("bool", (4,)),
    "z": ("complex64", (2, 1, 4)),
    "none": ("float16", (0, 3)),
    "one": ("uint8", ()),
    "s": 0.5,
}
ARGUMENTS = [
    *INPUTS,
    *("x", "A", "x", "A", "0", "1", "-1", "2", "7", "2.5", "-0.5", "1j", "nan", "inf", "True"),
    *("2**70", "10**9", "-10**9", "None", "...", "'same'", "'ij'", "np.int8", "float", "np", "()"),
    *("[]", "[[]]", "(0, 1)", "(-1, 2)", "[x, x]", "[x, A]", "[1, [2]]", "[None]", "x[m]", "[1j]"),
    *("range(3)", "slice(1)", "lambda: 0", "where(m, 1, 2)", "np.add", "[2**70, -1]", "[True]"),
]
KEYWORDS = "axis dtype keepdims out where mode shape ddof weights initial".split()


def graph_of(text, **inputs):
    return build_graph(request_for(text, **(inputs or INPUTS)), Limits())


def plans_or_is_refused(text):
    try:
        pipeline.plan(request_for(text, **INPUTS), "host")
    except ProgramError as error:
        assert error.cause and len(error.cause) < 400
    except Exception as error:
        error.add_note(text)
        raise


@pytest.mark.parametrize("tries", [6, pytest.param(400, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_any_arguments_plan_or_are_refused(name, tries):
    rng = np.random.default_rng(list(name.encode()))
    for _ in range(tries):
        args = [str(x) for x in rng.choice(ARGUMENTS, rng.integers(1, 5))]
        args[0] = str(rng.choice(["x", "A", args[0], args[0]]))
        if len(args) > 1 and rng.random() < 0.3:
            args[-1] = f"{rng.choice(KEYWORDS)}={args[-1]}"
        owner = f"({args.pop(0)})" if name.startswith(".") else ""
        plans_or_is_refused(f"{owner}{name}({', '.join(args)})")


@pytest.mark.parametrize("tries", [600, pytest.param(20_000, marks=pytest.mark.sweep)])
def test_any_operands_plan_or_are_refused(tries):
    forms = [
        *(f"({{}}) {symbol} ({{}})" for symbol in "+ * / // % ** @ < == & << and or in is".split()),
        *("({})[{}]", "({})[{}, {}]", "A[{}:{}]", "x[::{}]", "-({})", "not ({})", "({})({})"),
        *("({}) if ({}) else ({})", "({}).T", "({}).shape", "({}).at[{}].add({})", "({}).item()"),
        *("t = {}\nt[{}] = {}\nt", "t = {}\nt += {}\nt", "t = {}\nt[{}] *= {}\nt", "a, *b = {}\na"),
        *("t = {}\nfor r in ({}):\n  t = t + r\nt", "[r for r in ({}) if ({})]", "f'{{({})}}'"),
        *("t = {}\nfor r in range(4):\n  t = {}\nt", "np.add.at({}, {}, {})\nx", "Sum({}, {})"),
        *("ConcatV2({}, {})", "Gather({}, {})", "Mul({}, {})", "cast({}, {})", "Range(limit={})"),
    ]
    rng = np.random.default_rng(0)
    for _ in range(tries):
        plans_or_is_refused(str(rng.choice(forms)).format(*rng.choice(ARGUMENTS, 3)))


GROWING = "t = []\nwhile x.sum() > 1:\n  x = x / 2\n  t.append(x.copy())\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("import strict\nmax()", "needs its argument"),
        ("import strict\nmax(A)", "write np.max"),
        ("t = [x, x]\nt.pop(slice(1))", "pop's index must be a number"),
        ("np.meshgrid()", "an output cannot be a tuple"),
        (GROWING + "np.stack(t, 0, 1)", "cannot join"),
        (GROWING + "np.stack(t, name=1)", "cannot join"),
        (GROWING + "np.vstack(t, 1)", "cannot join"),
        ("np.lib.stride_tricks.as_strided(x[::2], (2,), (4,))", "contiguous"),
        ("np.lib.stride_tricks.as_strided(A[:, 0], (2,), (8,))", "contiguous"),
        ("np.lib.stride_tricks.as_strided(A.T[0], (2,), (8,))", "contiguous"),
    ],
)
def test_a_call_with_no_right_answer_is_refused(text, cause):
    with pytest.raises(ProgramError, match=cause):
        graph_of(text)


def _nested(depth):
    heads = "".join(f"{' ' * at}for r{at} in range(9):\n" for at in range(depth))
    return f"{heads}{' ' * depth}i = i / 2\ni"


@pytest.mark.sampled
@pytest.mark.parametrize(
    "text",
    [
        "t = (x, x)\n" + "t = (t, t)\n" * 60 + "np.array(t)",
        "t = (1, 1)\n" + "t = (t, t)\n" * 60 + "x * (t == t)",
        "t = (1, 1)\n" + "t = (t, t)\n" * 60 + "Reshape(x, shape=t)",
        "t = (x, x)\n" + "t = (t, t)\n" * 60 + "for r in range(5):\n  t = t\nx",
        "t = [0] * 10**15",
        "t = 'ab'\n" + "t = t + t\n" * 60 + "x",
        "t = 'ab'\n" + "t = f'{t}{t}'\n" * 60 + "x",
        "t = [1]\nfor r in range(10**12):\n  t[0] = r\nx",
        "sum(r for r in range(10**12))",
        "def f0(): return 1\n"
        + "".join(f"def f{n + 1}(): return f{n}() + f{n}()\n" for n in range(60))
        + "x * f60()",
        "np.diff(np.zeros(10**9), 10**8)",
        "np.split(np.zeros(10**9), 10**9)",
        "np.polyval(np.zeros(10**9), x)",
        "np.stack([x] * 50000)",
        "np.zeros((10**9, 10**9))",
        "t = []\nt.append(t)\nnp.array(t)",
        _nested(60),
    ],
    ids=lambda text: text[-28:],
)
def test_a_text_that_would_take_long_meets_a_limit(text):
    with pytest.raises(LimitError):
        graph_of(text)


def test_an_unrolled_loop_says_why_when_it_meets_the_limit():
    with pytest.raises(LimitError, match=r"1000 ops.*unrolled, because it changes a list"):
        graph_of("t = [x]\nfor r in range(2000):\n  t[0] = t[0] + x\nx")


def test_no_real_function_is_taken_for_a_misspelling():
    torch = "clamp_min logit mish hardtanh softmin rrelu log_sigmoid erfcx bessel_k0e bessel_i0"
    for name in {*np.__all__, *np.linalg.__all__, *scipy.special.__all__, *torch.split()}:
        for attempt in (find_op, callee, lambda word: member(Module("np"), word)):
            try:
                attempt(name)
            except ProgramError as error:
                hint = re.search(r"did you mean (\w+)", error.cause)
                assert not hint or hint[1].lower() == name.lower(), error.cause


@pytest.mark.parametrize(
    ("refused", "advice", "advised"),
    [
        ("sum([x, y])", "np.sum(arrays, axis=0)", "np.sum([x, y], axis=0)"),
        ("print(x + 1)", "drop the call", "x + 1"),
        ("float(x[:1])", "x.astype(float)", "x[0].astype(float)"),
    ],
)
def test_advice_that_is_followed_gives_numpys_answer(engine, refused, advice, advised):
    inputs = used_by(refused, inputs_for())
    with pytest.raises(ProgramError, match=re.escape(advice)):
        engine.evaluate(refused, inputs)
    meant = advised if refused.startswith(("float", "print")) else refused
    assert_agrees(engine.evaluate(advised, inputs), by_numpy(meant, inputs))


@pytest.mark.parametrize(
    "text",
    [
        "flat = A.reshape(-1)\nflat[0] = 1\nA",
        "flat = A.ravel()\nA[0] = 1\nflat",
    ],
)
def test_memory_that_numpy_may_share_is_not_read_stale(text):
    with pytest.raises(ProgramError, match=r"\.copy\(\)"):
        graph_of(text)


@pytest.mark.parametrize(
    ("op", "operands", "advised"),
    [
        ("divide", [np.int32([7]), np.int32([2])], "Div"),
        ("np.floor_divide", [np.float32([1]), np.float32([0.1])], "ExactFloorDiv"),
        ("dot", [np.ones((2, 2, 2)), np.ones((2, 2, 2))], "MatMul"),
    ],
)
def test_an_op_is_refused_under_a_name_that_would_mislead(engine, op, operands, advised):
    with pytest.raises(ProgramError, match=f"would mislead.*{advised}"):
        engine.run(op, *operands)
