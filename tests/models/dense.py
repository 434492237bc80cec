"""A small model whose outputs are exact in float32, and show which weights it ran with."""

import json

import numpy as np
import safetensors.numpy

from tests.service.calls import answer

PROGRAM = "y = maximum(x @ w + b, 0) * s\ntotal = sum(y, axis=1)\ny, total\n"
INPUTS = [
    {"name": "x", "dtype": "float32", "shape": ["N", 4]},
    {"name": "s", "dtype": "float32", "shape": []},
]
OUTPUTS = [
    {"name": "y", "dtype": "float32", "shape": ["N", 3]},
    {"name": "total", "dtype": "float32", "shape": ["N"]},
]
X = np.arange(8, dtype=np.float32).reshape(2, 4) - 2


def weights(seed=0, columns=3):
    w = np.random.default_rng(seed).integers(-9, 10, (4, columns)).astype(np.float32)
    return {"w": w, "b": np.full(columns, 100 + seed, np.float32)}


def expected(seed=0, columns=3, x=X, s=2):
    w, b = weights(seed, columns).values()
    y = np.maximum(x @ w + b, 0) * np.float32(s)
    return y, y.sum(axis=1)


def form(seed=0, columns=3, program=PROGRAM, inputs=INPUTS):
    """The keywords for httpx's put."""
    files = [
        ("program", ("dense.py", program)),
        ("weights", ("dense.safetensors", safetensors.numpy.save(weights(seed, columns)))),
    ]
    return {"files": files, "data": {"inputs": json.dumps(inputs)}}


def upload(http, name, seed=0, columns=3):
    return answer(http.put(f"/v1/models/{name}", **form(seed, columns)))["version"]


def run(http, reference, **fields):
    inputs = [{"name": "x", "data": X.tolist()}, {"name": "s", "data": 2}]
    return http.post("/v1/execute", json={"model": reference, "inputs": inputs, **fields})


def check_runs(http, reference, seed=0, columns=3, **fields):
    result = answer(run(http, reference, **fields))
    assert result["outputs"][0]["data"] == expected(seed, columns)[0].tolist()
    return result


def files_in(folder):
    """The size of each file in a store, but for the locks."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths}
