"""Each example runs as a user would start it."""

import json
import runpy
import subprocess

import pytest

from tests.servers import ROOT, environment

PRINTS = {
    "numpy_client": (
        "[[2.5 2.5 2.5]\n [3.  4.  5. ]]\n[3. 5. 7.]\n[[1.  0.  2. ]\n [4.  0.  3.5]]\n"
    ),
    "gelu": "[-0.00405 -0.1587   0.       0.8413   2.996  ]\n",
    "softmax": "[[0.25 0.25 0.25 0.25]\n [0.5  0.5  0.   0.  ]]\n",
    "layer_norm": "[[-1.      1.     -1.      1.    ]\n [-1.342  -0.4473  0.4473  1.342 ]]\n",
    "black_scholes": "price 10.4506\ndelta 0.6368\ngamma 0.0188\nvega  37.5240\n",
    "heat": "the centre is at 18.5 degrees\nimport strict\nt0 = plate.copy()\nfor _ in range(",
    "conjugate_gradient": "22",
    "ode": "[-1.6013  0.1983] after 4",
    "mandelbrot": ("." * 40 + "\n") * 2 + "." * 28 + "#",
    "monte_carlo": "the price is 10.5, give or take 0.015\n",
    "kmeans": "[[0.0, 9.0], [4.0, 4.0], [9.0, 1.0]] [1000 1000 1000]\n",
    "adam": "w is [ 1.  -2.   0.5] after 200 learning rates, with 0 compiles after the first\n",
}


@pytest.mark.parametrize("name", PRINTS)
def test_a_python_example(name, server, monkeypatch, capsys):
    monkeypatch.setenv("KERNELMILL_URL", server.url)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(PRINTS[name])


@pytest.mark.xla
@pytest.mark.sweep
def test_the_jax_example(server, monkeypatch, capsys):
    pytest.importorskip("jax")
    monkeypatch.setenv("KERNELMILL_URL", server.url)
    runpy.run_path(str(ROOT / "examples" / "jax_training.py"), run_name="__main__")
    assert capsys.readouterr().out == "w is [ 1.  -2.   0.5] and b is 3.000\n"


def test_the_curl_example(server, tmp_path):
    env = environment(url=server.url) | {"no_proxy": "127.0.0.1"}
    printed = subprocess.check_output([ROOT / "examples/curl.sh"], cwd=tmp_path, env=env, text=True)
    (output,) = json.loads(printed.splitlines()[-1])["outputs"]
    assert output["data"] == [[5, 4294967295], [7, 2]]
    assert (tmp_path / "maximum.cubin").read_bytes().startswith(b"\x7fELF")
    assert json.loads((tmp_path / "plan.json").read_text())["target"] == "sm_90"
