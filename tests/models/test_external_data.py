"""ONNX's external data is found by its location, however the model is loaded."""

import os
import resource

import numpy as np
import onnx
import pytest

from compiler.errors import ProgramError
from service.engine import Engine
from tests.onnx.graphs import model_of

X = np.ones(20, np.float32)
A, B = np.arange(20, dtype=np.float32), np.arange(100, 120, dtype=np.float32)
EXPECTED = (X * A + B).tolist()


def affine():
    return model_of("(float[20] x) => (y) { p = Mul(x, a) y = Add(p, b) }", a=A, b=B)


def saved(folder, *locations, writes=True):
    """The path of a model whose two weights are in files at these locations."""
    model = affine()
    folder.mkdir(parents=True, exist_ok=True)
    for tensor, location in zip(model.graph.initializer, locations, strict=True):
        if writes:
            path = folder / location.replace("\\", "/")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.fixture(params=["engine", pytest.param("client", marks=pytest.mark.sweep)])
def mill(request):
    return Engine() if request.param == "engine" else request.getfixturevalue("client")


@pytest.mark.parametrize(
    "locations",
    [
        ("m.onnx.data", "b/m.onnx.data"),
        ("model.onnx_data", "model.onnx_data_1"),
        ("./a/é w.safetensors", "b\\w.json"),
    ],
)
def test_each_location_is_followed(mill, tmp_path, locations):
    assert mill.load(saved(tmp_path / "b", *locations))(X).tolist() == EXPECTED


@pytest.mark.parametrize("in_one", [True, False])
def test_what_onnx_saves(tmp_path, in_one):
    model = model_of(
        "(float[20] x, bool c) => (y) { p = Mul(x, a) y = If(c) <then_branch = t () => (float q) "
        "{ k = Constant<value = float[1] {0}>() q = Add(p, k) }, "
        "else_branch = e () => (float r) { r = Neg(p) }> }",
        a=A,
    )
    constant = model.graph.node[1].attribute[0].g.node[0].attribute[0].t
    constant.CopyFrom(onnx.numpy_helper.from_array(B, "k"))
    options = {"all_tensors_to_one_file": in_one, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "old.onnx", save_as_external_data=True, **options)
    renamed = (tmp_path / "old.onnx").rename(tmp_path / "new.onnx")
    assert Engine().load(renamed)(X, True).tolist() == EXPECTED


def test_from_the_command_line(either_cli, tmp_path):
    saved(tmp_path / "model", "w", "b/w")
    np.save("x.npy", X)
    either_cli("run model/m.onnx x.npy -o y.npy")
    assert np.load("y.npy").tolist() == EXPECTED


@pytest.mark.parametrize("folder", ["b", "elsewhere"])
def test_given_files_go_by_their_paths(tmp_path, folder):
    saved(tmp_path / folder, "w", "b/w")
    model = saved(tmp_path / "b", "w", "b/w", writes=False)
    weights = [tmp_path / folder / "b/w", tmp_path / folder / "w"]
    assert Engine().load(model, weights=weights)(X).tolist() == EXPECTED


def test_one_file_never_stands_for_two_locations(http, tmp_path):
    program = ("program", ("m.onnx", saved(tmp_path, "w", "b/w").read_bytes()))
    first, second = (("weights", (x, (tmp_path / x).read_bytes())) for x in ("w", "b/w"))
    answer = http.put("/v1/models/located", files=[program, first])
    assert answer.status_code == 422
    assert "'w' could be any of the model's ['b/w', 'w']" in answer.json()["detail"]
    assert http.put("/v1/models/located", files=[program, second, first]).is_success
    body = {"model": "located", "inputs": [{"data": X.tolist()}]}
    assert http.post("/v1/execute", json=body).json()["outputs"][0]["data"] == EXPECTED


def test_nothing_outside_the_folder_is_read(tmp_path):
    (secret := tmp_path / "secret").write_bytes(B.tobytes())
    model = saved(tmp_path / "model", "a", "m.onnx.data")
    (link := model.with_name("m.onnx.data")).unlink()
    link.symlink_to(secret)
    os.mkfifo(model.with_name("pipe"))
    for location in ("../secret", str(secret), "m.onnx.data", "pipe", "missing", "\0", "x" * 999):
        saved(model.parent, "a", location, writes=False)
        with pytest.raises(ProgramError, match=r"leaves the upload|send that file too"):
            Engine().load(model)


def test_links_into_one_folder_of_blobs_are_followed(tmp_path):
    """That is how Hugging Face's cache holds a model."""
    blobs = saved(tmp_path / "blobs", "a", "b").parent
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "a", "b"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"digest-of-{name}"))
    assert Engine().load(snapshot / "m.onnx")(X).tolist() == EXPECTED


def test_more_files_than_may_be_open(client, tmp_path):
    weights = {f"w{number}": np.full(20, number, np.float32) for number in range(100)}
    model = model_of(f"(float[20] x) => (y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "many.onnx", save_as_external_data=True, **options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        loaded = client.load(tmp_path / "many.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert loaded(X).tolist() == (X + 4950).tolist()
