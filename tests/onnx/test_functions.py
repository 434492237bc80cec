"""A model's own functions, and the ops that ONNX defines as functions, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx.graphs import assert_close, model_of, normal, reference

X = np.float32([[-10, -1, 0.25], [2, -3, 7]])
LEAK = "Leak<alpha: float = 0.5>(p) => (q) { q = LeakyRelu<alpha: float = @alpha>(p) }"
PASSES_ON = "(p) => (q) { q = local.Leak<alpha: float = @slope>(p) }"
TRUE = "c = Constant<value = bool {1}>()"


def functions(*texts, opset=21):
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>'
    return " ".join(x if x.startswith("<") else f"{header} {x}" for x in texts)


def overload(name, text):
    return f'<domain: "local", overload: "{name}", opset_import: ["" : 21]> {text}'


def branches(call):
    return (
        f"<then_branch = t () => (float[2, 3] a) {{ a = {call} }}, "
        f"else_branch = e () => (float[2, 3] b) {{ b = {call} }}>"
    )


def leaky(*slopes):
    return np.where(X < 0, X * np.float32(np.prod(slopes)), X)


CASES = {
    "a default": ("y = local.Leak(x)", [LEAK], leaky(0.5)),
    "given, then left out": (
        "a = local.Leak<alpha = 3.0>(x) y = local.Leak(a)",
        [LEAK],
        leaky(3, 0.5),
    ),
    "the op's default": (
        "y = local.Leak(x)",
        [LEAK.replace("alpha: float = 0.5", "alpha")],
        leaky(0.01),
    ),
    "the outer default": (
        "y = local.Outer(x)",
        [LEAK, f"Outer<slope: float = 0.25>{PASSES_ON}"],
        leaky(0.25),
    ),
    "the inner default, for what the outer was not given": (
        "a = local.Outer(x) y = local.Outer<slope = 3.0>(a)",
        [LEAK, f"Outer<slope>{PASSES_ON}"],
        leaky(0.5, 3),
    ),
    "an attribute of the same name that is not passed on": (
        "y = local.Outer<alpha = 3.0>(x)",
        [LEAK, "Outer<alpha>(p) => (q) { q = local.Leak(p) }"],
        leaky(0.5),
    ),
    "a call in a branch": (f"{TRUE} y = If(c) {branches('local.Leak(x)')}", [LEAK], leaky(0.5)),
    "a reference in a branch": (
        "y = local.F(x)",
        [
            f"F<k: float = 0.5>(p) => (q) {{ {TRUE} q = If(c) "
            f"{branches('LeakyRelu<alpha: float = @k>(p)')} }}"
        ],
        leaky(0.5),
    ),
    "overloads": (
        "a = local.Leak:one(x) y = local.Leak:two(a)",
        [overload("one", LEAK), overload("two", LEAK.replace("0.5", "3.0"))],
        leaky(0.5, 3),
    ),
    "a tensor, a list, a string and an integer": (
        "y = local.F(x)",
        [
            'F<t: tensor = float[3] {1, 2, 3}, order: ints = [0, 1], mode: string = "edge", '
            "axis: int = 0>(p) => (q) { k = Constant<value: tensor = @t>() a = Mul(p, k) "
            "b = Transpose<perm: ints = @order>(a) n = Constant<value = int64[4] {0, 1, 0, 0}>() "
            "c = Pad<mode: string = @mode>(b, n) q = Hardmax<axis: int = @axis>(c) }"
        ],
        np.float32([[0, 0, 1, 0], [1, 1, 0, 1]]),
    ),
    "an input that is left out": (
        "y = local.F(x)",
        ["F(p, low) => (q) { q = Clip(p, low) }"],
        X,
    ),
    "an output that is left out": (
        "y = local.F(x)",
        ["F(p) => (q, r) { r = Neg(p) q = Abs(r) }"],
        abs(X),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_gets_its_attributes_and_inputs(engine, name):
    body, texts, expected = CASES[name]
    proto = model_of(f"(float[2, 3] x) => (y) {{ {body} }}", 21, functions(*texts))
    assert_close(engine.load(proto)(X), [expected])


@pytest.mark.parametrize(("inner", "outer"), [(11, 12), (13, 21), (11, 21)])
def test_an_op_has_the_defaults_of_its_functions_opset(engine, inner, outer):
    signature, x = "(float[2, 3, 4] x) => (y)", normal(2, 3, 4)
    text = functions("F(p) => (q) { q = Softmax(p) }", opset=inner)
    proto = model_of(f"{signature} {{ a = Neg(x) y = local.F(a) }}", outer, text)
    alone = model_of(f"{signature} {{ y = Softmax(x) }}", inner)
    assert_close(engine.load(proto)(x), reference(alone, {"x": -x}))


def test_a_small_weight_may_be_an_input_of_one_of_onnxs_functions(engine):
    proto = model_of("(float[2, 3] x) => (y) { y = CenterCropPad(x, s) }", s=np.int64([3, 2]))
    assert_close(engine.load(proto)(X), reference(proto, {"x": X}))
