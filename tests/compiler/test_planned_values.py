"""A value that decides a shape or a branch is the value that a kernel gives as an output."""

import numpy as np
import pytest

from compiler.errors import ProgramError
from service.engine import Engine
from tests.onnx.graphs import model_of

# Each computes `v` from `a`. The model gives `v` as an output, and uses it as a size.
ONNX_CASES = {
    "saturating cast": ("float", 300.0, "v = Cast<to = 3>(a)", 127),
    "cast of a negative float": ("float", -3.0, "v = Cast<to = 2>(a)", 0),
    "cast of NaN": ("float", 0.0, "q = Div(a, a) v = Cast<to = 6>(q)", 0),
    "cast of infinity": ("float", 0.0, "q = Reciprocal(a) v = Cast<to = 3>(q)", 127),
    "rounding to float16": ("float", 2049.0, "v = Cast<to = 10>(a)", 2048),
    "rounding to bfloat16": ("float", 257.0, "h = Cast<to = 16>(a) v = Cast<to = 1>(h)", 256),
    "wrapping": ("int8", 100, "b = Add(a, a) v = Add(b, a)", 44),
    "division by zero": ("uint8", 7, "z = Sub(a, a) v = Div(a, z)", 255),
    "shift by the width": ("uint8", 8, 'v = BitShift<direction = "LEFT">(a, a)', 0),
    "maximum with NaN": (
        "float",
        5.0,
        "z = Sub(a, a) q = Div(z, z) m = Max(a, q) v = Cast<to = 6>(m)",
        0,
    ),
}


@pytest.fixture(scope="module")
def engine():
    return Engine()


@pytest.mark.parametrize("case", ONNX_CASES)
def test_an_onnx_size_equals_the_output(engine, case):
    dtype, number, nodes, expected = ONNX_CASES[case]
    model = model_of(
        f"(float[1] x) => (n, y) {{ a = Constant<value = {dtype}[1] {{{number}}}>() {nodes} "
        "n = Cast<to = 7>(v) y = Expand(x, n) }"
    )
    n, y = engine.load(model)(np.ones(1, np.float32))
    assert (n.item(), y.size) == (expected, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cast(f, to=int8)", 127),
        ("cast(cast(f * 7 - 51, to=float16), to=int32)", 2048),
        ("cast(float32(16777216) + f / 300, to=int32) - 16777210", 6),
        ("cast(float32(f) * 0.01, to=int32)", 3),
        ("i + i + i", 44),
        ("(i << i) + 1", 1),
        ("Div(i, i - i) + 2", 1),
        ("cast(maximum(f, (f - f) / (f - f)), to=int32)", 0),
    ],
)
def test_an_expressions_size_equals_the_output(engine, text, expected):
    inputs = {"f": np.float32(300), "i": np.int8(100)}
    n, y = engine.evaluate(f"n = {text}\nn + 0 * cast(f + i, to=int8), np.zeros(n)", inputs)
    assert (n.item(), y.size) == (expected, expected)


@pytest.mark.parametrize("text", ["k * k * k * k - 2", "int(k * 1e30)", "k // (k - k)", "-k << 70"])
def test_a_python_whole_number_never_wraps_into_a_size(engine, text):
    with pytest.raises(ProgramError, match=r"int64|64 bits|has no result"):
        engine.evaluate(f"np.zeros({text})", {"k": 2**16})


@pytest.mark.xla
@pytest.mark.parametrize(
    ("dtype", "number", "op", "expected"),
    [("f32", "nan", "maximum", 0), ("ui8", "0", "divide", 255), ("i8", "8", "shift_left", 0)],
)
def test_a_stablehlo_size_equals_the_output(dtype, number, op, expected):
    first, second = ("5.0", "0x7FC00000") if number == "nan" else ("5", number)
    modules = pytest.importorskip("tests.stablehlo.modules", reason="needs the `xla` extra")
    n, y = modules.run(
        f"""func.func @main() -> (tensor<1xi32>, tensor<?xi32>) {{
        %a = stablehlo.constant dense<{first}> : tensor<1x{dtype}>
        %b = stablehlo.constant dense<{second}> : tensor<1x{dtype}>
        %v = stablehlo.{op} %a, %b : tensor<1x{dtype}>
        %n = stablehlo.convert %v : (tensor<1x{dtype}>) -> tensor<1xi32>
        %y = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
        return %n, %y : tensor<1xi32>, tensor<?xi32> }}"""
    )
    assert (n.item(), y.size) == (expected, expected)
