"""Stores that releases have written. Never regenerate these fixtures: they stand for users' own."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from service.errors import UnavailableError
from service.model_store.manifest import Manifest
from tests.models.dense import upload
from tests.service.calls import answer, problem

FORMAT_1 = Path(__file__).parent / "store_format_1"
# A model of each kind, with weights in arrays, in the program's file, beside it, and to decode.
FORMAT_1_PROGRAMS = Path(__file__).parent / "store_format_1_programs"
FORMAT_2 = Path(__file__).parent / "store_format_2"


@pytest.fixture(scope="module")
def server(start_module_server):
    return start_module_server()


@pytest.fixture
def restore(server):
    """Makes a fixture the server's whole store, and gives its root."""

    def restore(fixture):
        for model in answer(server.http.get("/v1/models"))["models"]:
            server.http.delete(f"/v1/models/{model['name']}")
        shutil.rmtree(store := server.log_path.parent / "store", ignore_errors=True)
        return shutil.copytree(fixture, store) / "model-store"

    return restore


def run(http, reference, x=((1, 2),)):
    return http.post("/v1/execute", json={"model": reference, "inputs": [{"data": x}]})


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def with_checksum(fields):
    """As docs/model-store.md has it."""
    others = {key: value for key, value in fields.items() if key != "checksum"}
    text = json.dumps(others, sort_keys=True, separators=(",", ":"))
    return json.dumps(others | {"checksum": hashlib.sha256(text.encode()).hexdigest()}).encode()


@pytest.mark.parametrize(
    ("fixture", "answers"),
    [
        (FORMAT_1, {"Dense:1": [8, 12], "Dense": [17, 30]}),
        (FORMAT_2, {"Dense:1": [8, 12], "Dense": [17, 30], "shift": [6, 9]}),
    ],
    ids=["1", "2"],
)
def test_a_store_of_each_format_opens_whole_and_unchanged(start_server, tmp_path, fixture, answers):
    store = shutil.copytree(fixture, tmp_path / "store")
    http = start_server("--store", store).http
    listed = answer(http.get("/v1/models"))["models"][0]
    assert (listed["name"], listed["version"]) == ("Dense", 2)
    assert listed["outputs"][0] == {"name": "y", "dtype": "float32", "shape": ["N", 2]}
    for reference, y in answers.items():
        (output,) = answer(run(http, reference))["outputs"]
        assert (output["name"], output["data"]) == ("y", [y])
    assert {one["state"] for one in answer(http.post("/v2/repository/index"))} == {"READY"}
    assert contents(store) == contents(fixture)
    assert upload(http, "Dense") == 4  # Version 3 was deleted.


@pytest.mark.parametrize(
    "name", ["expression", "onnx", "external", pytest.param("stablehlo", marks=pytest.mark.xla)]
)
@pytest.mark.sweep
def test_each_kind_of_program_opens_from_format_1(server, restore, name):
    root = restore(FORMAT_1_PROGRAMS)
    assert answer(run(server.http, name))["outputs"][0]["data"] == [[12, 17]]
    assert contents(root.parent) == contents(FORMAT_1_PROGRAMS)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("expression", ("sources", "arrays", 0, "shape", 0), 1),
        ("expression", ("sources", "arrays", 1, "dtype"), "float12"),
        ("expression", ("sources", "declared_inputs", 0, "shape", 1), 3),
        ("onnx", ("inputs", 0, "shape", 1), 3),
        ("onnx", ("outputs", 0, "name"), "x"),
    ],
)
@pytest.mark.sweep
def test_damage_to_format_1_is_found_without_a_checksum(server, restore, name, place, value):
    path = restore(FORMAT_1_PROGRAMS) / f"models/{name}/1.json"
    fields = field = json.loads(path.read_text())
    for step in place[:-1]:
        field = field[step]
    field[place[-1]] = value
    path.write_text(json.dumps(fields))
    assert "is damaged" in problem(run(server.http, name), 503)


def test_every_flipped_bit_and_truncation_of_a_manifest_is_refused_or_harmless():
    text = (FORMAT_2 / "model-store/models/!dense/2.json").read_bytes()
    sound = Manifest.parse(text, "Dense", 2)
    assert json.loads(with_checksum(json.loads(text))) == json.loads(text)
    for at in range(len(text)):
        flips = [text[:at] + bytes([text[at] ^ 1 << bit]) + text[at + 1 :] for bit in range(8)]
        for damaged in (text[:at], *flips):
            try:
                assert Manifest.parse(damaged, "Dense", 2) == sound
            except UnavailableError as error:
                assert "Dense:2" in str(error)
    for damaged, version in ((text.replace(b'"format": 2', b'"format": 1'), 2), (text, 1)):
        with pytest.raises(UnavailableError, match="damaged"):
            Manifest.parse(damaged, "Dense", version)


def test_a_field_from_a_later_release_is_passed_over_unless_it_is_required():
    fields = json.loads((FORMAT_2 / "model-store/models/shift/1.json").read_text())
    fields["unheard_of"] = {"shapes": [[1, 2]], "share": 0.5}
    assert Manifest.parse(with_checksum(fields), "shift", 1).signature.inputs[0].name == "x"
    for later in (with_checksum(fields | {"requires": ["unheard_of"]}), b'{"format": 3}'):
        with pytest.raises(UnavailableError, match="later release"):
            Manifest.parse(later, "shift", 1)
