"""What NumPy cannot judge: launches, plans, names, and syntax that Python reads otherwise."""

import math

import numpy as np
import pytest
import scipy.special

from compiler import pipeline
from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.operands import input_names, output_names
from compiler.request import Limits, Program, Request
from tests.compiler.plans import plan_for, request_for
from tools import function_reference

X = np.float32([-1.5, 0.25, 0.5, 2])
ROWS = ("float32", (6, 8))


def kernels(plan):
    return [kernel.id for kernel in plan.kernels]


@pytest.mark.parametrize(
    "header",
    [
        "if (x[0] < 0 and\n    x[1] > 0):",
        "if x[0] < 0 and \\\n  x[1] > 0:",
        "for r in [\n  1]:  # once",
    ],
)
def test_a_blocks_header_may_run_over_several_lines(engine, header):
    np.testing.assert_array_equal(engine.evaluate(f"{header}\n  x = x + 1\nx", {"x": X}), X + 1)


def test_a_lambdas_default_may_be_an_input():
    assert input_names(Program(None, "f = lambda a, y=y: a + y\nf(x)"), Limits()) == ["y", "x"]


def test_a_keyword_in_another_case_still_names_the_array_that_is_written(engine):
    assert engine.evaluate("np.copyto(DST=x, SRC=1)\nx", {"x": X}).tolist() == [1] * 4


def test_logic_on_arrays_is_elementwise(engine):
    text = "0 < x < 1, x < 0 or x > 1, not x > 0, x > 0 and x < 0.4, (x if x > 0 else 0.5 * x)"
    got = [y.tolist() for y in engine.evaluate(text, {"x": X})]
    assert got == [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, 0], [-0.75, 0.25, 0.5, 2]]


def test_an_input_is_never_changed(engine):
    x = X.copy()
    assert engine.evaluate("x[0] = 9\nx += 1\nx.sort()\nx", {"x": x})[-1] == 10
    np.testing.assert_array_equal(x, X)


def test_jaxs_updates(engine):
    text = "x.at[0].set(7), x.at[i].add(1), x.at[1:].multiply(2), x.at[x < 0].max(0), x"
    got = [y.tolist() for y in engine.evaluate(text, {"x": X, "i": np.int32([1, 1])})]
    assert got[:2] == [[7, 0.25, 0.5, 2], [-1.5, 2.25, 0.5, 2]]
    assert got[2:] == [[-1.5, 0.5, 1, 4], [0, 0.25, 0.5, 2], X.tolist()]


def test_a_closing_def_is_the_program(engine):
    text = """
        import numpy as np

        @mill.jit
        def scale(x: np.ndarray, by=2, *, shift=0.0):
            y = x * by + shift
            return y, -y
    """
    assert engine.evaluate(text, {"x": X})[0].tolist() == (X * 2).tolist()
    assert engine.evaluate(text, {"x": X, "by": 3, "shift": 1})[1].tolist() == (-X * 3 - 1).tolist()


def test_a_block_on_one_line(engine):
    assert engine.evaluate("for _ in range(3): x = x * 2\nx", {"x": X}).tolist() == (X * 8).tolist()


def test_weights_are_inputs_by_any_name(engine):
    text = 'for n in range(2):\n  x = x * weights[f"layer.{n}.scale"]\nx + weights["a b"]'
    inputs = {"x": X, "layer.0.scale": X, "layer.1.scale": 2.0, "a b": X}
    np.testing.assert_array_equal(engine.evaluate(text, inputs), X * X * 2 + X)


@pytest.mark.parametrize(
    ("text", "inputs", "outputs"),
    [
        ("b * np.exp(a) + pi", ["b", "a"], (None,)),
        ("cast(x, to=int32) + sum(y, axis=k, keepdims=true)", ["x", "y", "k"], (None,)),
        ("max_pool(x, ksize=2, strides=2, padding=SAME).astype(float)", ["x"], (None,)),
        ("mean = mean(x)\nx = (x - mean) / std\nx, mean", ["x", "std"], ("x", "mean")),
        ("for r in range(n):\n  u += r * dt", ["n", "u", "dt"], ("u",)),
        (
            "def g(a):\n  return a * c\ndef f(y, x, s=2):\n  z = g(x)\n  return z",
            ["y", "x", "c"],
            ("z",),
        ),
        ("import numpy as xp\nxp.stack([q * w for q in (a, b)])", ["a", "b", "w"], (None,)),
        ('out[0] = weights["fc.w"] @ x', ["fc.w", "x", "out"], ("out",)),
    ],
)
def test_a_programs_names_need_no_shapes(text, inputs, outputs):
    assert input_names(Program(None, text), Limits()) == inputs
    assert output_names(Program(None, text), Limits()) == outputs


@pytest.mark.parametrize(
    "body",
    [
        "x = x - 0.1 * tanh(x)",
        "x += sin(x * r)",
        "y = x * x\n  x = where(y > 4, x, y + 0.25)",
        "x[x < 0] *= -0.5",
    ],
)
@pytest.mark.parametrize("target", ["host", "sm_90"])
def test_an_elementwise_loop_is_one_launch_and_one_kernel_for_any_count(body, target):
    few, many = (
        plan_for(f"for r in range({n}):\n  {body}\nx", target, x=ROWS) for n in (10, 10**6)
    )
    assert len(many.launches) == 1
    assert kernels(few) == kernels(many)


@pytest.mark.parametrize(
    "text",
    [
        "x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]",
        "tanh(x.T) * 2",
        "(x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)",
        "np.roll(x, 1, 0) + np.pad(x, 1)[1:-1, :-2] * np.arange(8, dtype=x.dtype)",
    ],
)
def test_moving_elements_costs_no_launch(text):
    assert len(plan_for(text, x=ROWS).launches) == 1


@pytest.mark.parametrize(
    "text",
    [
        "(x / len(x) + sqrt(x.shape[1] - 1))[: len(x) // 2].std(axis=1, ddof=1) * x.size",
        "np.linspace(0, 1, len(x))[:, None] * np.tril(x) < x.shape[1]",
        "for r in range(len(x) - 1, 0, -1):\n  x = x * r\nx + r",
    ],
)
def test_a_new_shape_compiles_nothing(text):
    first, second = (plan_for(text, "host", x=("float32", s)) for s in [(101, 203), (105, 207)])
    assert kernels(first) == kernels(second)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("for _ in range(n):\n  x = x * 2\nx", lambda n: X * 2**n),
        ("x[:n]", lambda n: X[:n]),
        ("zeros(n + 1, x.dtype)", lambda n: np.zeros(n + 1, np.float32)),
        ("x[int(ceil(n / 2)) :]", lambda n: X[math.ceil(n / 2) :]),
        ("if n > 2:\n  x = x[::-1]\nx", lambda n: X[::-1] if n > 2 else X),
    ],
)
def test_a_number_may_decide_a_shape_or_a_count(engine, client, text, expected):
    for mill in (engine, client):
        for n in (3, 1, np.int64(2), 3):
            got = mill.evaluate(text, {"x": X, "n": n})
            np.testing.assert_array_equal(got, expected(int(n)), strict=True)


def test_a_small_tensor_may_be_a_shape(engine, client):
    for mill in (engine, client):
        for shape in ([2, 2], [4, 1]):
            assert mill.evaluate("x.reshape(s)", {"x": X, "s": np.int32(shape)}).shape == (*shape,)
    assert engine.evaluate("x[:n]", {"x": X, "n": engine.put(np.int32(2))}).shape == (2,)
    with pytest.raises(ValueError, match="cannot be a kept tensor"):
        client.evaluate("x[:n]", {"x": X, "n": client.put(np.int32(2))})


def test_only_the_numbers_that_decide_are_in_the_plan(engine):
    request = request_for("x[k] * s + x[:n]", x=("float32", (4,)), k=1, s=0.5, n=2)
    with pytest.raises(ValuesNeeded, match="'n' decides a shape"):
        pipeline.plan(request, "host")
    plan = engine.plan_execution(request, "host", dict(enumerate([X, 1, 0.5, 2])))
    assert [x.values for x in plan.request.operands] == [None, None, None, (2,)]


def test_an_index_out_of_range_is_an_error(engine):
    for text in ("x[k]", "x[k] = 1", "x[[0, 4]]", "bincount([0, -1], minlength=2)"):
        with pytest.raises(ProgramError, match="out of range"):
            engine.evaluate(text, {"x": X, "k": 4})


def test_the_unranked_kernel_takes_what_is_elementwise():
    def plan(text):
        return pipeline.plan(Request(Program.of(expr=text), (), "float32"), "sm_90")

    for text in (
        "x[x < 0] = 0",
        "for r in range(9):\n  x = np.cos(x)\nx",
        "full_like(x, 2).clip(0, x)",
    ):
        assert plan(text).launches is None
    for text in ("x.T", "x * len(x)", "x[::-1]", "x * x.ndim", "x + [1]", "x + zeros(1)", "x @ x"):
        with pytest.raises(ProgramError, match="needs shapes"):
            plan(text)


def test_attention(engine):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 5, 4))
    keep = np.tri(5, dtype=bool)
    text = "attention(q, k, v, mask=keep, scale=s), attention(q, k, v, causal=True)"
    expected = scipy.special.softmax(np.where(keep, q @ k.mT / 2, -np.inf), axis=-1) @ v
    for got in engine.evaluate(text, {"q": q, "k": k, "v": v, "keep": keep, "s": 0.5}):
        np.testing.assert_allclose(got, expected, atol=1e-13)


def test_random_numbers_are_the_ops(engine):
    uniform, normal = engine.evaluate(
        "random_uniform(s, (2, 3)), random_normal(s + 1, 5)", {"s": 7}
    )
    seeds = np.int64(7), np.int64(8)
    np.testing.assert_array_equal(
        uniform, engine.run("StatelessRandomUniform", seeds[0], shape=[2, 3])
    )
    np.testing.assert_array_equal(normal, engine.run("StatelessRandomNormal", seeds[1], shape=[5]))


def test_ops_by_tensorflows_names(engine):
    text = """
    a, b = tf.split(x, num_split=2)
    values, places = TopKV2(x, k=2)
    tf.concat([b, a], 0), tf.gather(x, [3, 0]), values, places, tf.nn.leaky_relu(x, 0.5)
    """
    got = [y.tolist() for y in engine.evaluate(text, {"x": X})]
    assert got == [[0.5, 2, -1.5, 0.25], [2, -1.5], [2, 0.5], [3, 2], [-0.75, 0.25, 0.5, 2]]


def test_a_scalar_may_become_a_python_number(engine):
    text = "x[int(x.argmax()) - 1] * x[1].item(), int(x.sum() * 1e10), h * math.sqrt(x[3] * 2)"
    picked, total, scaled = engine.evaluate(text, {"x": X, "h": X.astype(np.float16)})
    assert (picked, total, total.dtype) == (0.125, int(X.sum() * 1e10), np.int64)
    np.testing.assert_array_equal(scaled, X.astype(np.float16) * 2, strict=True)
    assert engine.evaluate("u + int(x.sum())", {"x": X, "u": np.uint8([1])}) == 1 + int(X.sum())
    with pytest.raises(ProgramError, match="does not fit uint8"):
        engine.evaluate("u + int(x.sum())", {"x": -X, "u": np.uint8([1])})


def test_the_function_reference_is_up_to_date():
    page = function_reference.PAGE.read_text()
    assert page == function_reference.page_text(), "run `python -m tools.function_reference`"
