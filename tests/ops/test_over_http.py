"""The ops as a user reaches them: a real server, and the PTX and launches that it hands out."""

import pytest

from compiler.dtypes import parse_dtype
from compiler.plan import Code, Kernel, Plan, Tensor
from compiler.steps import Buffer, Launch, Scalar
from kernelmill import wire
from service.system.deadline import Deadline
from tests.ptx.devices import interpreted_gpu
from tests.reference import REFERENCES, STRUCTURED
from tests.reference.errors import assert_same_bits, assert_within_bound
from tests.reference.formats import dtype_names
from tests.reference.inputs import operands_for

CORE_OPS = (
    *("Maximum", "Minimum", "AddV2", "Sub", "Mul", "Div", "Abs", "Neg", "Ceil", "Floor", "Sqrt"),
    *("Rsqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "SelectV2", "Cast"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
)
_REAL = dtype_names("B I F")
_PAIRS = [(op, dtype) for op in CORE_OPS for dtype in _REAL if dtype in REFERENCES[op]]


def described(op, operands, attrs):
    inputs = [{"dtype": x.dtype.name, "shape": x.shape} for x in operands]
    return {"op": op, "attrs": attrs, "inputs": inputs}


def execute(http, op, operands, attrs):
    frame = wire.Frame(described(op, operands, attrs) | {"device": "cpu"}, operands)
    headers = frame.http_headers | {"Accept": wire.MEDIA_TYPE}
    answer = http.post("/v1/execute", content=b"".join(frame), headers=headers).raise_for_status()
    return wire.read_answer(int(answer.headers[wire.HEADER_LENGTH]), [answer.content])[1][0]


def _argument(arg):
    if arg["kind"] == "scalar":
        return Scalar(parse_dtype(arg["dtype"]), arg["value"])
    return Buffer(arg["kind"], arg["index"])


def interpret(http, gpu, op, operands, attrs):
    """Run what /v1/compile returns, knowing nothing that its answer does not say."""
    request = described(op, operands, attrs) | {"target": gpu.target}
    answer = http.post("/v1/compile", json=request).raise_for_status().json()
    launches = tuple(
        Launch(
            launch["entry"],
            tuple(launch["grid"]),
            tuple(launch["block"]),
            tuple(map(_argument, launch["args"])),
            launch["shared_bytes"],
        )
        for launch in answer["launches"]
    )
    inputs, outputs = (
        tuple(Tensor(parse_dtype(x["dtype"]), tuple(x["shape"])) for x in tensors)
        for tensors in (request["inputs"], answer["outputs"])
    )
    kernels = tuple(Kernel("", launch.entry, gpu.target, b"") for launch in launches)
    buffers = inputs, outputs, answer["scratch_bytes"]
    plan = Plan(None, gpu.target, None, answer["id"], kernels, *buffers, launches, None, None)

    def fetch(*_):
        cubin, ptx = (http.get(answer["artifacts"][kind]) for kind in ("cubin", "ptx"))
        return [Code(cubin.content, ptx.text)]

    return gpu.load(plan, fetch).run(operands, (), Deadline())[0]


@pytest.fixture(scope="module")
def gpu():
    return interpreted_gpu("sm_90")


def edge_sizes(http, op, dtype, attrs):
    """Around a 16-byte access, the widest host vector and its unrolling, and the GPU's block."""
    request = {"op": op, "attrs": attrs, "dtype": dtype, "target": "sm_90"}
    abi = http.post("/v1/compile", json=request).raise_for_status().json()["abi"]
    per_access = 16 // parse_dtype(dtype).itemsize
    edges = (per_access, 4 * per_access, 16 * per_access, abi["elements_per_block"])
    return sorted({0, 1, 2 * edges[-1] + 3, *(edge + k for edge in edges for k in (-1, 0, 1))})


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize(("op", "dtype"), _PAIRS)
def test_sizes_around_the_vector_and_block_edges(http, gpu, op, dtype):
    reference = REFERENCES[op][dtype]
    attrs = {"to": _REAL[(5 * _REAL.index(dtype) + 9) % len(_REAL)]} if op == "Cast" else {}
    sizes = edge_sizes(http, op, dtype, attrs)
    whole = [x[: sizes[-1]] for x in operands_for(op, reference, dtype, sizes[-1])]
    expected = execute(http, op, whole, attrs)
    assert_within_bound(reference, whole, expected, attrs)
    for size in sizes:
        # From the end, where the values are random: a lane left unwritten cannot pass by chance.
        lanes = slice(sizes[-1] - size, None)
        operands = [x[lanes].copy() for x in whole]
        assert_same_bits(execute(http, op, operands, attrs), expected[lanes], operands)
        assert_same_bits(interpret(http, gpu, op, operands, attrs), expected[lanes], operands)


def test_the_listed_ops_and_dtypes_are_those_with_references(http):
    listed = {op["name"]: set(op["dtypes"]) for op in http.get("/v1/ops").json()["ops"]}
    expected = {name: set(by_dtype) for name, by_dtype in REFERENCES.items()}
    assert listed == expected | {name: set(op.dtypes) for name, op in STRUCTURED.items()}
