"""Installing and using the client where the service cannot run, and beside the newest JAX."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.servers import ROOT, environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SWEPT = pytest.mark.sweep
# The newest for which every dependency has a wheel.
NEWEST_PYTHON = "3.15"

NEWEST_JAX_SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np
from kernelmill import Client
from service.engine import Engine

a, b = np.float32([[4, 1], [1, 3]]), np.float32([1, 2])
rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), "float32")
for mill in (Client(sys.argv[1]), Engine()):
    for function, types, arrays in (
        (lambda x: x - x.mean(0), [rows], [a]),
        (jnp.linalg.solve, [a, b], [a, b]),
    ):
        model = mill.load(jax.export.export(jax.jit(function))(*types))
        np.testing.assert_allclose(model(*arrays), function(*arrays), 1e-5)
"""


def requirements(platform, *extras):
    lines = [
        *PROJECT["dependencies"],
        *(x for y in extras for x in PROJECT["optional-dependencies"][y]),
    ]
    system = {"sys_platform": platform}
    return {x.name: x for x in map(Requirement, lines) if not x.marker or x.marker.evaluate(system)}


def uv(*words, **options):
    command = [sys.executable, "-m", "uv", "--quiet", *words]
    return subprocess.check_output(command, text=True, **options)


def resolved(*options, also=""):
    """The versions that would be installed, all as wheels."""
    words = "pip", "compile", "--no-header", "--no-annotate", "--only-binary", ":all:"
    pins = uv(*words, *options, ROOT / "pyproject.toml", *["-"] * bool(also), input=also)
    return dict(line.split("==") for line in pins.splitlines())


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_system_needs_nothing_of_cuda_or_llvm(platform):
    native = {"cuda-bindings", "nvidia-nvjitlink", "llvmlite"}
    assert native <= requirements("linux").keys()
    assert native.isdisjoint(requirements(platform))


@pytest.mark.parametrize("platform", ["win32", pytest.param("darwin", marks=SWEPT)])
def test_the_client_and_the_command_line_need_nothing_of_linux(server, tmp_path, platform):
    command = [sys.executable, "-m", "tests.install.other_system", platform, server.url]
    env = environment() | {"PYTHONPATH": str(ROOT)}
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=600)


@SWEPT
@pytest.mark.parametrize("python", ["3.11", NEWEST_PYTHON])
@pytest.mark.parametrize("system", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_dependencies_resolve_for_another_system(system, python):
    pins = resolved("--python-platform", system, "--python-version", python)
    assert "httpx" in pins
    assert not [name for name in pins if name.startswith(("cuda", "nvidia"))]


def test_what_jax_also_needs_has_no_upper_bound():
    ours = requirements("linux", "stablehlo")
    for name in ("jaxlib", "ml-dtypes", "numpy"):
        assert {bound.operator for bound in ours[name].specifier} == {">="}


@SWEPT
def test_the_dependencies_do_not_hold_jax_back():
    options = "--python-version", NEWEST_PYTHON
    alone = uv("pip", "compile", "--no-header", "--no-annotate", *options, "-", input="jax")
    assert f"jax=={resolved(*options, '--extra', 'stablehlo', also='jax')['jax']}" in alone.split()


@SWEPT
def test_the_newest_jax_on_the_newest_python(server, tmp_path):
    """Its models load in its own engine, and in a service that has this environment's jaxlib."""
    pytest.importorskip("jaxlib")
    python = os.environ.get("NEWEST_PYTHON", ">=3.12")
    try:
        uv("venv", "--no-python-downloads", "--python", python, tmp_path / "venv")
    except subprocess.CalledProcessError:
        pytest.skip("the newest JAX needs Python 3.12 or later: name one in NEWEST_PYTHON")
    python = tmp_path / "venv/bin/python"
    uv("pip", "install", "--python", python, "jax")
    uv("pip", "install", "--python", python, f"{ROOT}[stablehlo]")
    uv("pip", "check", "--python", python)
    subprocess.run([python, "-I", "-c", NEWEST_JAX_SCRIPT, server.url], check=True, timeout=600)
