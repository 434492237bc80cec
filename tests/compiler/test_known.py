"""What is worked out when planning, compared op by op with what the kernels give."""

import itertools
import zlib

import numpy as np
import pytest

from compiler.dtypes import COMPLEX, DTYPES, INT32, INT64, in_order, parse_dtype
from compiler.frontend.inputs import Input
from compiler.frontend.known import DependsOnData, Unknown, elements, if_known, known, whole_inputs
from compiler.frontend.tracing import TracingContext, op
from compiler.ir.sizes import SizeTrace
from compiler.ops.table import OPS, REQUIRED
from compiler.request import Limits
from service.engine import Engine
from tests.both_devices import as_tuple
from tests.reference.errors import assert_same_bits
from tests.reference.inputs import random_values, special_values

pytestmark = pytest.mark.sampled

LIMITS = Limits().for_models()
REAL = [dtype for dtype in DTYPES if dtype not in COMPLEX]


@pytest.fixture(scope="module")
def engine():
    return Engine()


def as_python(x):
    with np.errstate(all="ignore"):
        return (x if x.dtype.kind in "biu" else x.astype(np.float64)).ravel().tolist()


def planned(name, arrays, attrs):
    """The op's results, worked out from inputs whose values the plan is given."""
    inputs = [
        Input(at, "x", parse_dtype(x.dtype.name), x.shape, values=(*as_python(x),))
        for at, x in enumerate(arrays)
    ]
    tracing = TracingContext(LIMITS, inputs, None)
    with tracing.active():
        operands = [tracing.builder.input(x.position, x.dtype, x.shape) for x in inputs]
        return elements(tracing.builder.call_all(name, *operands, **attrs), "the result")


def compare(engine, name, *arrays, **attrs):
    outputs = as_tuple(engine.run(name, *arrays, **attrs))
    for found, output in zip(planned(name, arrays, attrs), outputs, strict=True):
        exact = np.array(found.tolist(), np.float64 if output.dtype.kind in "fV" else output.dtype)
        with np.errstate(all="ignore"):
            expected = output.astype(exact.dtype)
        assert_same_bits(exact.reshape(found.shape), expected, arrays * OPS[name].elementwise)


def operands_of(name, dtype, count):
    """Edge values in each pairing, at most `count` of them, and a few at random."""
    callee, rng = OPS[name], np.random.default_rng(zlib.crc32(f"{name} {dtype}".encode()))
    dtypes = ["bool" if at in callee.conditions else dtype.name for at in range(len(callee.inputs))]
    edges = [special_values(x) for x in dtypes]
    picks = rng.permutation([*itertools.product(*(range(len(x)) for x in edges))])[:count]
    pairs = zip(edges, picks.T, strict=True)
    return [np.concatenate([x[at], random_values(rng, x.dtype, count // 4)]) for x, at in pairs]


def elementwise_cases():
    """One in sixteen is in the default run. Ops that make complex numbers are not worked out."""
    for name, callee in OPS.items():
        needs_attrs = any(x.default is REQUIRED for x in callee.attrs)
        if callee.elementwise and not needs_attrs and name not in ("Complex", "Polar"):
            for dtype in in_order(callee.dtypes - COMPLEX):
                is_sampled = zlib.crc32(f"{name} {dtype}".encode()) % 16 == 0
                marks = () if is_sampled else pytest.mark.sweep
                yield pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype}")


@pytest.mark.parametrize(("name", "dtype"), [*elementwise_cases()])
def test_an_elementwise_op(engine, name, dtype):
    is_exact = OPS[name].max_ulps == 0
    operands = operands_of(name, dtype, 400 if is_exact else 40)
    compare(engine, name, *operands)
    if dtype.is_integer:
        # One element that wraps takes a whole tensor off the short cut for whole numbers.
        output = engine.run(name, *operands)
        for at in range(0, len(output), 3):
            assert planned(name, [x[at : at + 1] for x in operands], {})[0] == output[at].item()


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_casts(engine, dtype):
    (x,) = operands_of("Cast", dtype, 100)
    if dtype.bits >= 32:
        ties = [2**k + 2 ** (k - p) + d for k in (24, 30, 62) for p in (8, 11, 24) for d in (0, 1)]
        x = np.concatenate([x, np.array(ties).astype(x.dtype)])
    outputs = engine.evaluate(", ".join(f"cast(x, to='{to}')" for to in REAL), {"x": x})
    for to, output in zip(REAL, outputs, strict=True):
        (found,) = planned("Cast", [x], {"to": to})
        assert repr(found.tolist()) == repr(as_python(output)), to


X = np.array([[5, -128, 127], [100, 0, -3]], np.int8)
AT = np.array([[2, -1], [0, 1]])


@pytest.mark.parametrize(
    ("name", "operands", "attrs"),
    [
        ("Sum", [X], {"axis": 0}),
        ("Prod", [X], {"axis": 1, "keepdims": True}),
        ("Mean", [X], {}),
        ("ArgMax", [X], {"axis": 1}),
        ("All", [X > 0], {"axis": 0}),
        ("Sum", [np.float32([[0.5, 3, -7], [-0.0, -0.0, -0.0]])], {"axis": 1}),
        ("Prod", [np.float16([[0.5, 33, -77], [-0.0, 2, 1]])], {"axis": 1}),
        ("Max", [np.float32([[-0.0, 0], [0, -0.0], [1, np.nan], [np.nan, 1]])], {"axis": 1}),
        ("Min", [np.float32([[-0.0, 0], [0, -0.0], [1, np.nan], [np.nan, 1]])], {"axis": 1}),
        ("Transpose", [X], {"perm": [1, 0]}),
        ("ConcatV2", [X, X[:, :1], X[:, :0]], {"axis": -1}),
        ("Pack", [X, -X], {"axis": 1}),
        ("Tile", [X], {"multiples": [2, 2]}),
        ("PadV2", [X, np.int8(9)], {"paddings": [[1, 0], [0, 2]]}),
        ("StridedSlice", [X], {"begin": [1, None], "end": [0, None], "strides": [1, -2]}),
        ("StridedSlice", [X], {"begin": [1, 2], "end": [0, 0], "shrink_axis_mask": 3}),
        ("GatherV2", [X, AT], {"axis": 1}),
        ("GatherV2", [X, AT * 9], {"mode": "clip"}),
        ("TakeAlongAxis", [X, AT], {}),
        ("Range", [], {"start": 0.1, "limit": 1, "delta": 0.1, "to": "float32"}),
        ("Range", [], {"start": 7, "limit": -3, "delta": -2}),
        ("Bitcast", [np.float16([1.5, -np.inf])], {"to": "int16"}),
    ],
)
def test_an_op_that_moves_or_reduces(engine, name, operands, attrs):
    compare(engine, name, *operands, **attrs)


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "cause"),
    [
        ("Sum", [np.float32([1e8, 1, -1e8])], {}, "order of its terms"),
        ("GatherV2", [X, AT], {}, "out of range"),
        ("Bitcast", [np.float32([np.nan])], {"to": "int32"}, "NaN's bits"),
        ("MatMul", [np.ones((9, 9)), np.ones((9, 9))], {}, "MatMul is not worked out"),
        ("Neg", [np.ones(5000)], {}, "depends on an array's values"),
    ],
)
def test_what_has_no_single_answer_is_not_worked_out(name, operands, attrs, cause):
    with pytest.raises(Unknown, match=cause):
        planned(name, operands, attrs)


def test_sizes_stay_formulas_and_inputs_are_read_only_within_reach():
    trace, inputs = SizeTrace(), [Input(0, "k", INT64, (), values=(3,))]
    n, tracing = trace.symbol("n", 10, named=True), TracingContext(LIMITS, inputs, None)
    with tracing.active():
        size, k = tracing.builder.size(n), tracing.builder.input(0, INT64, ())
        shape = op("Pack", size, op("Div", op("Mul", size, 6), 2))
        picked = op("GatherV2", op("Cast", shape, to=INT32), tracing.builder.scalar(-1, INT32))
        assert known(picked, "a size") is n * 3
        assert known(op("Prod", shape), "a size") is n * n * 3
        assert not any(guard.pins for guard in trace.guards)
        assert if_known(op("AddV2", size, k)) is None
        assert if_known(op("AddV2", size, k), whole_inputs) is n + 3
        with pytest.raises(DependsOnData):
            known(op("Sum", tracing.builder.input(1, INT64, (5000,))), "a size")
