"""Models on the command line."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from tests.models.dense import PROGRAM, X, expected, weights


@pytest.fixture
def files(cli):
    Path("dense.py").write_text(PROGRAM)
    np.savez("w.npz", **weights())
    np.save("x.npy", X)


def test_a_models_file_is_a_program(either_cli, files, client):
    either_cli("run dense.py x.npy s=2 --weights w.npz -o out.npz")
    with np.load("out.npz") as saved:
        assert [saved[name].tolist() for name in ("y", "total")] == [x.tolist() for x in expected()]
    plan = json.loads(either_cli("compile dense.py x=7x4 s=scalar --dtype f32 --weights w.npz"))
    assert plan["outputs"][1] == {"name": "total", "dtype": "float32", "shape": [7]}
    assert not [model for model in client.models() if model.name.startswith("temporary")]


def test_a_file_that_states_its_inputs_needs_only_their_values(either_cli):
    text = """<ir_version: 9, opset_import: ["" : 17]>
    m (int32[N] first, int32[N] second) => (int32[N] difference) { difference = Sub(first, second) }
    """
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    np.savez("second.npz", second=np.int32([1, 2]), unused=X)
    assert either_cli("run m.onnx second.npz [5,7]") == "difference: int32 [2]\n[4, 5]\n"
    assert json.loads(either_cli("compile m.onnx --shape 9"))["outputs"][0]["shape"] == [9]


def test_mistakes_with_a_models_file_are_explained(cli, files):
    assert "reads ['s']" in cli.fails("run dense.py x.npy --weights w.npz")
    assert "absent.npz" in cli.fails("run dense.py x.npy s=1 --weights absent.npz")
    assert "goes with a model's file" in cli.fails("run Neg x.npy --weights w.npz")
    assert "x=float32:8x512" in cli.fails("explain dense.py x=f32 s=scalar --weights w.npz")
    assert "--url" in cli.fails("run model:dense x.npy")


def test_models_are_uploaded_listed_run_and_deleted(cli, files, server, monkeypatch):
    monkeypatch.setenv("KERNELMILL_URL", server.url)
    line = "typed:1  x=float32:max_rows,4 s=float32:scalar -> y=float32:max_rows,3 total="
    upload = "models upload typed dense.py x=f32:max_rows,4 s=f32:scalar --weights w.npz"
    assert cli(upload).startswith(line)
    assert line in cli("models")
    total = f"total: float32 [2]\n{expected()[1].tolist()}\n"
    assert cli("run model:typed x.npy 2").endswith(total)
    assert cli(f"run model:typed:1 s=2 'x={X.tolist()}'").endswith(total)
    assert "MatMul" in cli("explain model:typed x=5x4 --stage tf")
    assert "x=VALUE s=VALUE" in cli.fails("run model:typed x.npy")
    assert "none of the model's inputs" in cli.fails("run model:typed t=2")
    cli("models delete typed")
    assert "no model 'typed'" in cli.fails("models delete typed")
    assert "x=float32:Nx512" in cli.fails("models upload typed dense.py x=5")
