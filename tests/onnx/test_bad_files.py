"""Damaged, foreign and oversized files get an error that names the cause."""

import contextlib
import copy
import random
import re

import numpy as np
import onnx
import pytest

from compiler.errors import LimitError, ProgramError
from compiler.frontend.onnx.ops import ONNX_OPS
from compiler.frontend.onnx.reading.protobuf import parse_model
from kernelmill import TensorType
from tests.onnx.graphs import model_of, normal, read
from tests.onnx.node_cases import node_cases
from tests.onnx.test_networks import cnn, transformer


def with_external_data(**entries):
    model = model_of("(float[20] x) => (y) { y = Add(x, w) }", w=normal(20))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def doubling_functions(depth):
    return " ".join(
        f'<domain: "local", opset_import: ["" : 21, "local" : 1]> F{n}(a) => (c) '
        + (f"{{ b = local.F{n - 1}(a) c = local.F{n - 1}(b) }}" if n else "{ c = Neg(a) }")
        for n in range(depth + 1)
    )


def unary(body, opset=21, functions=""):
    return model_of(f"(float[2, 3] x) => (y) {{ {body} }}", opset, functions)


BAD = {
    "empty": (b"", "not an ONNX model"),
    "truncated": (cnn().SerializeToString()[:-500], "truncated.*ends 4.. bytes early"),
    "a zip": (b"PK\x03\x04" + bytes(50), "not an ONNX model"),
    "a large file's pointer": (b"version 1\noid sha256:00\nsize 9\n", "not an ONNX model"),
    "no weights": (with_external_data(location="w.bin"), "'w.bin': send that file too"),
    "parent": (with_external_data(location="a/../../data"), "leaves the upload"),
    "absolute": (with_external_data(location="/data"), "leaves the upload"),
    "drive": (with_external_data(location="C:\\data"), "leaves the upload"),
    "short data": (with_external_data(location="data", offset=40), "'data' is truncated"),
    "odd length": (with_external_data(location="data", length=8), "does not fit float32 .20."),
    "negative offset": (with_external_data(location="data", offset=-4), "has the offset '-4'"),
    "unsupported ops": (
        unary("a = ImageDecoder(x) b = local.Mine(a) c = RegexFullMatch(b) y = Cast<to = 17>(c)"),
        "not supported: ImageDecoder, RegexFullMatch, local.Mine; Cast: the element type float8",
    ),
    "an op's name that is not UTF-8": (
        unary("y = Neg(x)").SerializeToString().replace(b"Neg", b"\x9deg"),
        r"not supported: b'.x9deg'",
    ),
    "old opset": (unary("y = Add(x, x)", 6), "Add of opset 6"),
    "future opset": (unary("y = Add(x, x)", 99), "Add of opset 99"),
    "a cycle": (unary("a = Neg(y) y = Neg(a)"), "depends on itself"),
    "undefined": (unary("y = Neg(z)"), "reads 'z', which nothing defines"),
    "twice": (unary("y = Neg(x) y = Abs(x)"), "defines 'y' twice"),
    "wrong attribute": (unary("y = Softmax<axis = 1.5>(x)"), "Softmax: it has no attribute 'axis'"),
    "missing input": (unary('y = Add(x, "")'), "Add: it needs its input B"),
    "wrong rank": (unary("y = DepthToSpace<blocksize = 2>(x)"), r"inputs \(float32 \[2, 3\]\)"),
    "wrong type": (unary("a = Cast<to = 6>(x) y = LeakyRelu(a)"), "0.01 is not a whole number"),
    "indices wider than the data": (
        unary(
            "a = ReduceMax<axes = [0]>(x) i = Cast<to = 7>(x) y = GatherElements<axis = 1>(a, i)",
            13,
        ),
        "GatherElements.*longer than the data",
    ),
    "huge": (
        unary("s = Constant<value = int64[2] {9999999, 9999999}>() y = ConstantOfShape(s)"),
        r"over the limit of 2\^38",
    ),
    "recursion": (
        unary("y = local.F1(x)", 21, doubling_functions(1).replace("Neg", "local.F1")),
        "calls itself",
    ),
    "a trillion ops": (unary("y = local.F40(x)", 21, doubling_functions(40)), "of 50,000 ops"),
}


@pytest.mark.parametrize("name", BAD)
def test_the_error_names_the_cause(name):
    file, cause = BAD[name]
    with pytest.raises(ProgramError, match=cause):
        read(file, data=bytes(100))


def test_one_error_lists_all_that_a_file_needs():
    model = model_of(
        """(float[2] x, string[2] words, bool c) => (y, z, u, v, w) {
        y = If(c) <then_branch = t () => (p) { p = ImageDecoder(x) },
            else_branch = e () => (q) { q = Cast<to = 17>(x) }>
        z = local.Mine(x) u = Softmax<colour = 1, size = 2>(x) v = ai.onnx.ml.Binarizer(x)
        a = com.microsoft.RotaryEmbedding<scale = 2.0, is_packed_batching = 1>(x, x, x, x)
        b = Mish(z) w = Add(a, b) }""",
        functions='<domain: "local", opset_import: ["" : 21]> Mine(a) => (b) '
        "{ b = RegexFullMatch(a) }",
    )
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ProgramError) as raised:
        read(model)
    needs = "ImageDecoder RegexFullMatch ai.onnx.ml.Binarizer float8e4m3fn string 'colour' 'size'"
    for need in [*needs.split(), "its scale", "its is_packed_batching", "'x' no dtype or rank"]:
        assert need in str(raised.value)
    assert "Mish" not in str(raised.value)


def test_a_service_answers_422_and_lives(http):
    for name in ("truncated", "parent", "unsupported ops"):
        file, cause = BAD[name]
        file = file if isinstance(file, bytes) else file.SerializeToString()
        answer = http.put("/v1/models/onnx-bad", files={"program": ("model.onnx", file)})
        assert answer.status_code == 422
        assert re.search(cause, answer.json()["detail"])
    assert http.get("/v1/models/onnx-bad").status_code == 404


def test_a_graph_past_the_limit():
    model = unary("y = Neg(x)")
    model.graph.node.extend([model.graph.node[0]] * 50_000)
    with pytest.raises(LimitError, match="over the limit of 50,000 ops"):
        read(model)


def test_external_data_in_a_folder_is_found_by_its_files_name():
    model = with_external_data(location="./parts/data", offset=4, length=80)
    weights = read(model, data=bytes(4) + normal(20).tobytes()).weights
    np.testing.assert_array_equal(weights["w"], normal(20))


def test_an_input_of_unknown_rank_must_be_declared(engine):
    model = unary("y = Neg(x)")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ProgramError, match="input 'x' no dtype or rank: declare it"):
        engine.load(model)
    assert engine.load(model, inputs={"x": TensorType("float32", ("N",))})([2]).tolist() == [-2]


def damaged(file, random):
    data = bytearray(file)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data))
        data[at : at + random.choice((0, 1, 1, 1, 1, 2))] = [
            random.choice((random.randrange(256), random.randrange(8), data[at] ^ 1))
        ]
    return bytes(data)


def altered(model, random):
    """Still well formed, but with another attribute, size, rank, type or op."""
    model, odd = copy.deepcopy(model), random.choice((-(2**63), -3, -1, 0, 1, 2, 5, 2**31, 2**62))
    node = random.choice(model.graph.node)
    tensors = [x.type.tensor_type for x in model.graph.input] or [onnx.TypeProto.Tensor()]
    tensor = random.choice(tensors)
    match random.randrange(6):
        case 0 | 1 if node.attribute:
            attribute = random.choice(node.attribute)
            attribute.i, attribute.f = odd, random.choice((0, -1, np.nan, np.inf, 1e38))
            attribute.ints[random.randint(0, 3) :] = [odd] * random.randrange(3)
        case 2:
            del tensor.shape.dim[-1:]
        case 3 if tensor.shape.dim:
            random.choice(tensor.shape.dim).dim_value = odd
        case 4:
            tensor.elem_type = random.randint(1, 16)
        case _:
            node.op_type = random.choice(sorted(ONNX_OPS))
    return model.SerializeToString()


def test_our_parser_agrees_with_protobufs():
    seeded, file = random.Random(0), with_external_data().SerializeToString()
    for data in (damaged(x, seeded) for x in [file, cnn().SerializeToString()] * 500):
        with contextlib.suppress(ProgramError):
            ours, initializers = parse_model(memoryview(data))
            for tensor, raw in initializers:
                tensor.MergeFrom(onnx.TensorProto(raw_data=None if raw is None else bytes(raw)))
                ours.graph.initializer.append(tensor)
            assert ours.SerializeToString() == onnx.load_from_string(data).SerializeToString()


@pytest.mark.parametrize("count", [20, pytest.param(20_000, marks=pytest.mark.sweep)])
def test_a_damaged_model_plans_or_is_refused(count):
    seeded = random.Random(count)
    models = [transformer(1), cnn(), *(case.model for case in node_cases().values())]
    for _ in range(count):
        with contextlib.suppress(ProgramError):
            read(damaged(seeded.choice(models).SerializeToString(), seeded))
        with contextlib.suppress(ProgramError):
            read(altered(seeded.choice(models), seeded))
