"""XLA parses the `hlo` stage, runs it, and agrees with our CPU."""

import numpy as np
import pytest

from compiler.request import Program
from service.engine import Engine
from tests.both_devices import request_for
from tests.programs import ordering_cases
from tests.programs.random_programs import random_program
from tests.programs.tensors import few_values, tensor
from tests.reference import REFERENCES
from tests.reference.formats import finfo, group_of, widened
from tests.reference.inputs import operands_for

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def agree():
    jax = pytest.importorskip("jax")
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions

    engine, backend = Engine(), get_backend("cpu")
    device = backend.devices()[0]

    def check(program, inputs):
        request = request_for(program, inputs)
        arrays = list(inputs.values()) if isinstance(inputs, dict) else inputs
        text = engine.explain(request)["hlo"]
        print(text)
        with jax.enable_x64(True):
            executable = backend.compile_and_load(text, [device], CompileOptions())
            theirs = executable.execute([jax.device_put(x, device) for x in arrays])
        ours = engine.execute(request, arrays, "cpu").outputs
        for got, expected in zip(ours, map(np.asarray, theirs), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if group_of(got.dtype) in "BI":
                np.testing.assert_array_equal(got, expected)
            else:
                # XLA's functions and sums have errors of their own, larger than ours.
                tolerance = float(finfo(got.dtype).eps) * (2 if got.itemsize == 2 else 256)
                np.testing.assert_allclose(widened(got), widened(expected), tolerance, tolerance)

    return check


def _op_cases():
    for turn, (op, by_dtype) in enumerate(REFERENCES.items()):
        dtypes = list(by_dtype)
        quick = dtypes[turn % len(dtypes)]
        for dtype in dtypes:
            yield pytest.param(op, dtype, marks=() if dtype == quick else pytest.mark.sweep)


@pytest.mark.sampled
@pytest.mark.parametrize(("op", "dtype"), list(_op_cases()))
def test_an_elementwise_op(agree, op, dtype):
    reference = REFERENCES[op][dtype]
    if group_of(dtype) in "BI":
        operands = operands_for(op, reference, dtype, 99)
    else:
        # XLA flushes subnormals and has its own special values, so these are ordinary numbers.
        operands = [tensor((99,), dtype, seed) for seed in range(reference.arity)]
    if op == "SelectV2":
        operands[0] = tensor(operands[0].shape, "bool")
    if op == "Pow" and group_of(dtype) == "I":
        operands[1] &= 63  # XLA reads no more of an exponent than that.
    if op in ("Zeta", "Polygamma"):
        operands = [few_values([2, 3, 5], (99,), dtype), abs(operands[1])]
    if op in ("Lgamma", "Digamma"):
        operands = [abs(operands[0])]
    for attrs in reference.variants:
        agree(Program.of(op, attrs=attrs), operands)


_POOL = "ksize=3, strides=2, padding='SAME'"
_NCHW_POOL = "ksize=[2, 3], strides=1, padding=1, data_format='NCHW'"

PROGRAMS = [
    ("Cumsum(x, axis=1, reverse=True), Cumprod(x), Sort(x), ArgSort(x, axis=0)", {"x": (5, 9)}),
    ("where(x > 0, x, 0.1 * expm1(x))", {"x": (5, 7)}),
    ("0.5 * x * (1 + erf(x / sqrt(2.0)))", {"x": (33,)}),
    ("x * y + 1, x - y, cast(y, to='int8')", {"x": (4, 1, 3), "y": (5, 1)}),
    ("x + y", {"x": (0, 3), "y": ()}),
    ("maximum(x, -inf), minimum(x, nan), x * -0.0, x * 1e-30", {"x": (3,)}),
    ("softmax(x, axis=0)", {"x": (9, 5)}),
    (
        "d = x - mean(x, axis=-1, keepdims=True)\n"
        "d * rsqrt(mean(d * d, axis=-1, keepdims=True) + 1e-5) * g",
        {"x": (6, 33), "g": (33,)},
    ),
    ("sum(x), prod(x, axis=1), max(x, axis=[0, 2]), min(x, axis=-1)", {"x": (3, 4, 5)}),
    ("squeeze(expand_dims(reshape(x, shape=[-1, 2]), axis=0))", {"x": (3, 4)}),
    ("bias_add(x, b, data_format='NCHW'), bias_add_grad(x)", {"x": (2, 3, 4), "b": (3,)}),
    ("relu(a @ b + v), v @ matmul(b, b, transpose_a=True)", {"a": (7, 5), "b": (5, 3), "v": (3,)}),
    ("a @ b", {"a": (2, 1, 4, 5), "b": (3, 5, 2)}),
    (f"p = max_pool(x, {_POOL})\np, max_pool_grad(x, p, p + 1, {_POOL})", {"x": (2, 7, 6, 3)}),
    (f"p = max_pool(x, {_NCHW_POOL})\nmax_pool_grad(x, p, p, {_NCHW_POOL})", {"x": (1, 2, 5, 6)}),
]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("text", "shapes"), PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_program(agree, text, shapes, dtype):
    inputs = {name: tensor(shapes[name], dtype, seed) for seed, name in enumerate(shapes)}
    agree(Program.of(expr=text), inputs)


def test_the_gradient_of_a_tie_goes_to_the_same_place(agree):
    x, g = few_values([0, 1], (1, 7, 7, 2), "float32"), tensor((1, 4, 4, 2), "float32")
    agree(Program.of(expr=f"max_pool_grad(x, g, g, {_POOL})"), {"x": x, "g": g})


@pytest.mark.sampled
@pytest.mark.parametrize("op", ordering_cases.MAKERS)
def test_an_ordering_op(agree, op):
    """On integers, since XLA leaves the order of a scatter's updates open."""
    cases = ordering_cases.OrderingCases(np.random.default_rng(3), "int32")
    operands, attrs = ordering_cases.MAKERS[op](cases, cases.tensor((5, 300)))
    agree(Program.of(op, attrs=attrs), operands)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(15))
def test_a_random_program(agree, seed):
    text, inputs, _ = random_program(seed)
    agree(Program.of(expr=text), inputs)
