"""A precision through each way in. A convolution shows it on any CPU, as Winograd's method spreads
a NaN to rows that the exact convolution leaves finite."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from compiler.request import Limits, Program, Request
from kernelmill import Client, TensorType
from kernelmill.errors import RequestError
from service.engine import Engine
from service.fleet.messages import read_request, request_text
from service.model_store.manifest import Manifest
from tests.models.dense import form
from tests.service.calls import answer, problem

TEXT = "conv(x, w, padding='SAME')"
X, W = np.ones((1, 1024, 80), np.float32), np.ones((3, 80, 80), np.float32)
X[0, 5] = np.nan
STORE = Path(__file__).parent / "store_format_2_precision"


def is_exact(y):
    np.testing.assert_allclose(y[0, 16:-4], 240, rtol=1e-5)
    return np.isnan(y[0, :, 0]).sum() == 3


@pytest.fixture(params=["engine", "client"])
def mill(request):
    if request.param == "engine":
        yield Engine()
    else:
        with Client(request.getfixturevalue("server").url) as client:
            yield client


def test_it_is_off_unless_a_call_asks_for_it(mill):
    for precision in (None, "high", "highest"):
        results = [
            mill.evaluate(TEXT, {"x": X, "w": W}, precision=precision),
            mill.run("Conv1D", X, W, padding="SAME", precision=precision),
        ]
        assert list(map(is_exact, results)) == [precision != "high"] * 2


def test_a_model_keeps_its_precision_and_a_call_may_replace_it(mill, tmp_path):
    (path := tmp_path / "precise.py").write_text(TEXT)
    mill.load(path, weights={"w": W}, inputs={"x": X}, precision="high")
    model = mill.model("precise")
    assert model.precision == "high"
    assert [is_exact(model(X, precision=x)) for x in (None, "highest", None)] == [
        False,
        True,
        False,
    ]
    model.delete()


def test_a_function_under_jit_hands_its_precision_on(monkeypatch):
    engine, x = Engine(), np.ones((2, 2), np.float32)
    asked, evaluate = [], engine.evaluate

    def noting(*args, precision):
        asked.append(precision)
        return evaluate(*args, precision=precision)

    monkeypatch.setattr(engine, "evaluate", noting)
    square = engine.jit(precision="medium")(lambda x: x @ x)
    assert (square(x).tolist(), asked) == ([[2, 2], [2, 2]], ["medium"])
    assert engine.load(square, inputs={"x": x}).precision == "medium"
    assert engine.load(square, inputs={"x": x}, precision="high").precision == "high"


def test_a_worker_is_told_it():
    request = Request(Program.of("MatMul"), dtype="float32", shape=(2, 2), precision="medium")
    assert read_request(request_text(request, Limits()))[0] == request


def test_a_wrong_word_is_refused_by_each_route(server):
    body = {"op": "Exp", "dtype": "float32", "shape": [2], "precision": "low"}
    for route in ("compile", "explain", "export", "execute"):
        refusal = problem(server.http.post(f"/v1/{route}", json=body), 422)
        assert "'highest', 'high' or 'medium'" in refusal
    upload = form()
    upload["data"]["precision"] = "low"
    assert '"high" or "medium"' in problem(server.http.put("/v1/models/wrong", **upload), 422)
    with Client(server.url) as client, pytest.raises(RequestError, match="medium"):
        client.evaluate("x", {"x": 1.0}, precision="low")


def test_a_release_that_knows_no_precision_must_refuse_such_a_version():
    for version, precision, requires in ((1, "highest", []), (2, "high", ["precision"])):
        text = (STORE / f"model-store/models/smooth/{version}.json").read_bytes()
        manifest = Manifest.parse(text, "smooth", version)
        assert (manifest.signature.precision, json.loads(text)["requires"]) == (precision, requires)


@pytest.mark.sweep
def test_a_stored_precision_holds_after_a_restart(start_server, tmp_path):
    """Never regenerate this fixture: it stands for a user's own store."""
    server = start_server("--store", shutil.copytree(STORE, tmp_path / "store"))
    with Client(server.url) as client:
        assert [is_exact(client.model(f"smooth:{n}")(X)) for n in (1, 2)] == [True, False]
    data = ["nan" if x != x else x for x in X.ravel().tolist()]
    inputs = [{"name": "x", "datatype": "FP32", "shape": X.shape, "data": data}]
    (y,) = answer(server.http.post("/v2/models/smooth/infer", json={"inputs": inputs}))["outputs"]
    assert not is_exact(np.array(y["data"], np.float32).reshape(y["shape"]))


@pytest.mark.sweep
def test_the_command_line_takes_it(either_cli):
    np.savez("in.npz", x=X, w=W)
    for option, expected in (("", True), ("--precision High", False)):
        either_cli(f'run "{TEXT}" in.npz -o y.npy {option}')
        assert is_exact(np.load("y.npy")) == expected
    for command in ("run Exp 1", "compile Exp", "explain Exp", "export Exp --shape N -o out"):
        assert "medium" in either_cli.fails(f"{command} --dtype float32 --precision low")


@pytest.mark.sweep
def test_an_exported_library_has_it(mill):
    def objects(precision):
        inputs = {"x": TensorType("float32", ("N", 1024, 80)), "w": W}
        archive = zipfile.ZipFile(io.BytesIO(mill.export(TEXT, inputs, precision=precision)))
        return [archive.read(name) for name in archive.namelist() if name.endswith(".o")]

    assert objects(None) == objects("highest") != objects("high")
