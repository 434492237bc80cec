"""Our own `hlo` stage loads back, and gives the values of the program that it came from."""

import numpy as np
import pytest

from compiler.frontend.graph import build_graph
from compiler.ir.printing.stablehlo import print_stablehlo
from compiler.ops.table import OPS
from compiler.passes.legalise import legalise
from compiler.planning.planner import input_values
from compiler.request import Limits, Program
from tests.both_devices import request_for
from tests.programs import structured_cases
from tests.programs.random_programs import random_program
from tests.programs.tensors import few_values, tensor
from tests.programs.test_xla import PROGRAMS
from tests.reference import REFERENCES
from tests.reference.formats import group_of
from tests.reference.inputs import operands_for
from tests.stablehlo.modules import assert_close, cpu_engine, run

pytestmark = pytest.mark.xla

_ORDERING = {"x": (5, 40), "v": (40,)}
_MORE_PROGRAMS = [
    ("IRFFT(IFFT(FFT(RFFT(Cast(x, to='float64')))))", {"x": (3, 100)}),
    (
        "y = Cast(x, to='float64')\np = y @ y.T + 9 * eye(4)\n"
        "MatrixTriangularSolve(Cholesky(p), y), LuFactor(y)[0], MatrixDeterminant(p / 16), "
        "LogMatrixDeterminant(p)[1]",
        {"x": (4, 6)},
    ),
    (
        "Cumsum(x, axis=1, reverse=True), Cumprod(x, exclusive=True), Cummax(x), Cummin(v)",
        _ORDERING,
    ),
    (
        "Sort(x), ArgSort(v, descending=True), TopKV2(x, k=3)[1], SearchSorted(Sort(v), x)",
        _ORDERING,
    ),
    (
        "i = Reshape(ArgMax(x, axis=0), shape=[40, 1])\n"
        + ", ".join(f"TensorScatter{kind}(v, i, -v)" for kind in "Update Add Mul Min Max".split())
        + ", UnsortedSegmentSum(v, ArgMin(x, axis=0), num_segments=5)",
        _ORDERING,
    ),
    ("Attention(x, x, x, causal=True), MaskedAttention(x, x, x, x[:, :5])", {"x": (5, 8)}),
    ("for i in range(30):\n    x = x / 2 + np.roll(x, 1) / 4 + v\nx", _ORDERING),
    (
        "k = 0\nwhile abs(v).max() > 0.1:\n    if v[k] > 0:\n        v[k : k + 2] *= 0.25\n"
        "    else:\n        for i in range(1, k % 5):\n            x[i] += x[i - 1]\n"
        "            x[i, :k] *= 0.5\n    v = v / 2\n    k += 1\nx, v",
        _ORDERING,
    ),
    ("BiasAddV1(x, v), Mean(x), Softmax(x), MatMul(x, v), Prod(x, axis=0)", _ORDERING),
]


def check(program, inputs, epsilons=16):
    """Some functions print as formulas, whose last bits may differ."""
    request = request_for(program, inputs)
    arrays = list(inputs.values()) if isinstance(inputs, dict) else inputs
    graph = build_graph(request, Limits())
    text = print_stablehlo(legalise(graph.outputs), input_values(graph))
    assert_close(run(text, *arrays), cpu_engine().execute(request, arrays, "cpu").outputs, epsilons)


@pytest.mark.sampled(every=173)
@pytest.mark.parametrize(
    ("op", "dtype"), [(op, dtype) for op in REFERENCES for dtype in REFERENCES[op]]
)
def test_an_elementwise_op(op, dtype):
    reference = REFERENCES[op][dtype]
    if group_of(dtype) in "BI":
        operands = operands_for(op, reference, dtype, 99)
    else:
        operands = [tensor((99,), dtype, seed) for seed in range(reference.arity)]
    if op == "SelectV2":
        operands[0] = tensor(operands[0].shape, "bool")
    if op in ("Zeta", "Polygamma"):
        operands = [few_values([2, 3, 5], (99,), dtype), abs(operands[1])]
    for attrs in reference.variants:
        check(Program.of(op, attrs=attrs), operands)


@pytest.mark.sampled(every=47)
@pytest.mark.parametrize(
    ("op", "seed"), [(op, seed) for op in structured_cases.OPS for seed in range(6)]
)
def test_a_structured_op(op, seed):
    operands, attrs = structured_cases.case(op, seed)
    check(Program.of(op, attrs=attrs), [np.asarray(x, order="C") for x in operands])


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.sweep), "float32"])
@pytest.mark.parametrize(("text", "shapes"), [*_MORE_PROGRAMS, *PROGRAMS])
def test_a_program(text, shapes, dtype):
    inputs = {name: tensor(shapes[name], dtype, seed) for seed, name in enumerate(shapes)}
    check(Program.of(expr=text), inputs)


@pytest.mark.sampled(every=60)
@pytest.mark.parametrize("seed", range(120))
def test_a_random_program(seed):
    text, inputs, _ = random_program(seed)
    check(Program.of(expr=text), inputs, 256)


def test_every_op_is_tried():
    texts = " ".join(text for text, _ in [*_MORE_PROGRAMS, *PROGRAMS]).lower().replace("_", "")
    others = OPS.keys() - REFERENCES.keys() - set(structured_cases.OPS)
    assert [op for op in others if op.lower().removeprefix("tensorscatter") not in texts] == []
