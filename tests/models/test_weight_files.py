"""Shards, arrays that no kernel takes, shapes that no array has, and models with many inputs."""

import io
import json
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from compiler.errors import ProgramError
from kernelmill import RequestError, TensorType
from service.engine import Engine
from tests.onnx.graphs import model_of

INPUTS = {"x": TensorType("float32", (2,))}
DECLARED = {"inputs": json.dumps([{"name": "x", "dtype": "float32", "shape": [2]}])}
W, B = np.float32([2, 3]), np.float32([10, 20])
REFUSED = (ProgramError, RequestError)


@pytest.fixture(params=["engine", pytest.param("client", marks=pytest.mark.sweep)])
def mill(request):
    return Engine() if request.param == "engine" else request.getfixturevalue("client")


def program(folder, text, name="weighted.py"):
    (folder / name).write_text(text)
    return folder / name


def sharded(folder):
    shards = {name: f"model-0000{at}-of-00002.safetensors" for at, name in enumerate("wb", 1)}
    for (name, shard), array in zip(shards.items(), (W, B), strict=True):
        save_file({name: array}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 16}, "weight_map": shards}))
    return index, *(folder / shard for shard in shards.values())


def test_an_index_brings_its_shards(mill, tmp_path):
    index, first, second = sharded(tmp_path)
    source = program(tmp_path, "x * w + b")
    for weights in (index, [first, index, second]):
        assert mill.load(source, weights=weights, inputs=INPUTS)([1, 1]).tolist() == [12, 23]
    second.unlink()
    with pytest.raises(REFUSED, match=f"the weight 'b' in '{second.name}', but no file has it"):
        mill.load(source, weights=index, inputs=INPUTS)


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": 3}', '{"weight_map": {"w": 1}}'])
def test_other_json_is_not_an_index(tmp_path, text):
    with pytest.raises(ProgramError, match=r"'config\.json' is not an index"):
        Engine().load(program(tmp_path, "1"), weights=program(tmp_path, text, "config.json"))


def test_an_index_does_not_lead_out_of_its_folder(tmp_path):
    _, first, _ = sharded(tmp_path)
    (folder := tmp_path / "model").mkdir()
    for shard in (f"../{first.name}", str(first)):
        index = program(folder, json.dumps({"weight_map": {"w": shard}}), "index.json")
        with pytest.raises(ProgramError, match="but no file has it"):
            Engine().load(program(folder, "w"), weights=index)


def with_odd_members(folder):
    narrow = np.zeros(2, ml_dtypes.float8_e4m3fn)
    save_file({"w": W, "narrow.0": narrow, "pi": narrow}, folder / "w.safetensors")
    nameless = np.zeros(2, ml_dtypes.bfloat16)
    np.savez(folder / "b.npz", labels=["cat"], config={"a": 1}, nameless=nameless, b=B)
    return [folder / "w.safetensors", folder / "b.npz"]


def test_an_array_of_an_unknown_dtype_matters_only_if_it_is_used(mill, tmp_path):
    weights = with_odd_members(tmp_path)
    model = mill.load(program(tmp_path, "x * w + b"), weights=weights, inputs=INPUTS)
    assert model([1, 1]).tolist() == [12, 23]
    with pytest.raises(REFUSED, match=r"'narrow\.0' has the dtype F8_E4M3"):
        mill.load(program(tmp_path, 'weights[f"narrow.{0}"] * x'), weights=weights, inputs=INPUTS)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pi", "F8_E4M3"), ("labels", "<U3"), ("config", "never unpickled"), ("nameless", "bfloat16")],
)
def test_using_such_an_array_names_its_dtype(tmp_path, name, cause):
    source = program(tmp_path, f"x * {name}")
    with pytest.raises(ProgramError, match=cause):
        Engine().load(source, weights=with_odd_members(tmp_path), inputs=INPUTS)


def test_such_an_array_does_not_become_an_input_of_a_module(tmp_path):
    pytest.importorskip("jaxlib")
    text = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
    np.savez(tmp_path / "w.npz", input0=["a", "b"])
    with pytest.raises(ProgramError, match="input0 has the dtype <U1"):
        Engine().load(program(tmp_path, text, "m.mlir"), weights=tmp_path / "w.npz")


ODD_SHAPES = [[1] * 70, [0, 2**62, 2], [0, 2**63], [0, 2**40, 2**40], [2**62, 0, 2], [1] * 17]


def elements_of(shape):
    return bytes(0 if 0 in shape else 4)


def safetensors_file(shape):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, len(elements_of(shape))]}
    header = json.dumps({"w": entry}).encode()
    return "w.safetensors", len(header).to_bytes(8, "little") + header + elements_of(shape)


def npy_file(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return "w.npy", file.getvalue() + elements_of(shape)


def npz_file(shape, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr(*npy_file(shape))
    return "w.npz", file.getvalue()


def onnx_file(shape):
    model = model_of("(float[2] x) => (y, z) { y = Neg(x) z = Neg(w) }")
    dims = [min(size, 2**63 - 1) for size in shape]
    data = {"data_type": onnx.TensorProto.FLOAT, "raw_data": elements_of(shape)}
    model.graph.initializer.add(name="w", dims=dims, **data)
    return "m.onnx", model.SerializeToString()


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=lambda shape: f"{len(shape)}-{max(shape)}")
@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("write", [safetensors_file, npy_file, npz_file, onnx_file])
def test_a_shape_that_no_array_has_is_refused(cli, tmp_path, write, shape):
    name, data = write(shape)
    (tmp_path / name).write_bytes(data)
    program(tmp_path, "-w")
    if write is onnx_file:
        cli.fails("run m.onnx [1,2]")
    else:
        cli.fails(f"run weighted.py --weights {name}")
        cli.fails(f"run Neg {name}")


@pytest.mark.parametrize("shape", ODD_SHAPES[:2], ids=len)
def test_a_modules_constant_of_such_a_shape_is_refused(shape):
    pytest.importorskip("jax")
    from tests.stablehlo.modules import run

    type = f"tensor<{'x'.join(map(str, shape))}xf32>"
    constant = f"stablehlo.constant dense<{'' if 0 in shape else 1.0}> : {type}"
    with pytest.raises(ProgramError, match="over the limit"):
        run(f"func.func @main() -> {type} {{ %c = {constant} return %c : {type} }}")


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damage_under_any_compression_is_named(tmp_path, compression):
    name, data = npz_file([1], compression)
    (tmp_path / name).write_bytes(data[:44] + b"\xff" * 8 + data[52:])
    with pytest.raises(ProgramError, match=r"'w\.npz' is damaged"):
        Engine().load(program(tmp_path, "-w"), weights=tmp_path / name)


@pytest.mark.parametrize("shape", ODD_SHAPES[:2], ids=len)
def test_an_upload_of_such_a_shape_is_a_422(http, shape):
    files = {"program": ("m.py", "x + w.sum()"), "weights": safetensors_file(shape)}
    answer = http.put("/v1/models/odd-shape", files=files, data=DECLARED)
    assert answer.status_code == 422
    assert "the weight 'w'" in answer.json()["detail"]


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=lambda shape: f"{len(shape)}-{max(shape)}")
def test_a_body_with_such_a_shape_is_a_422(http, shape):
    given = {"name": "x", "dtype": "float32", "shape": shape}
    for path, body in (("execute", {"expr": "x.sum()"}), ("tensors", {})):
        inputs = [given | {"data": [] if 0 in shape else [1]}]
        assert http.post(f"/v1/{path}", json=body | {"inputs": inputs}).status_code == 422
        text = json.dumps(body | {"inputs": [given]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(text))}
        answer = http.post(f"/v1/{path}", content=text + elements_of(shape), headers=headers)
        assert answer.status_code == 422


def test_a_model_with_300_inputs_and_outputs_can_be_called(client, http):
    numbers = range(300)
    inputs, outputs = (", ".join(f"float[N] {stem}{n}" for n in numbers) for stem in "xy")
    body = " ".join(f"y{n} = Neg(x{n})" for n in numbers)
    model = client.load(model_of(f"({inputs}) => ({outputs}) {{ {body} }}"), name="wide")
    kept = model(*[[n] for n in numbers], keep=True)
    assert [y.tolist() for y in model(*kept)] == [[n] for n in numbers]
    tensors = [{"name": f"x{n}", "datatype": "FP32", "shape": [1], "data": [n]} for n in numbers]
    asked = {"inputs": tensors[::-1], "outputs": [{"name": f"y{n}"} for n in numbers]}
    answer = http.post("/v2/models/wide/infer", json=asked).json()
    assert [y["data"] for y in answer["outputs"]] == [[-n] for n in numbers]


def test_an_expression_may_declare_300_inputs(tmp_path):
    inputs = {f"x{n}": TensorType("float32", (1,)) for n in range(300)}
    model = Engine().load(program(tmp_path, "x299 - x1"), inputs=inputs)
    assert model(*[[n] for n in range(300)]).tolist() == [298]


@pytest.mark.sweep
def test_a_model_with_more_inputs_than_a_call_may_have_is_refused(client):
    inputs = ", ".join(f"float[1] x{n}" for n in range(4097))
    with pytest.raises(RequestError, match="over the limit of 4,096 inputs"):
        client.load(model_of(f"({inputs}) => (y) {{ y = Neg(x0) }}"), name="too-wide")
