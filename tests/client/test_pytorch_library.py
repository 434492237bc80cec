"""The library of ATen's ops is text in our language, so these checks of it need no PyTorch."""

import ast
import subprocess
import sys

import numpy as np

import kernelmill.pytorch.library  # noqa: F401 (it fills the table)
from compiler.frontend.expression.namespaces import member, module
from kernelmill.pytorch.rules import RULES, definitions


def test_the_language_has_every_function_that_the_library_names():
    functions = {rule.function for rule in RULES.values()}
    tree = ast.parse("\n".join([*definitions(functions), *functions]))
    dotted = {ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute)}
    named = [x.rpartition(".") for x in dotted if x.startswith(("np.", "tf.", "math."))]
    named = [(owner, name) for owner, _, name in named if "(" not in owner]
    assert len(named) > 100
    assert all(member(module(owner), name) is not None for owner, name in named)


def test_a_convolutions_gradients_are_its_transposes(cpu_engine):
    rng = np.random.default_rng(0)
    inputs = {"x": (2, 6, 7, 8), "w": (4, 3, 3, 2), "g": (2, 4, 4, 6)}
    inputs = {name: rng.standard_normal(shape) for name, shape in inputs.items()}
    call = "convolution_gradients(g, x, w, [2, 1], [1, 0], [1, 2], False)[:2]"
    text = "\n".join([*definitions(["convolution_gradients"]), call])
    of_x, of_w = cpu_engine.evaluate(text, inputs)
    x, w, g = inputs.values()
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, :, :, ::2]
    grouped = windows.reshape(2, 2, 3, 4, 6, 3, 2), g.reshape(2, 2, 2, 4, 6)
    np.testing.assert_allclose(of_w, np.einsum("ngchwij,ngohw->gocij", *grouped).reshape(w.shape))
    np.testing.assert_allclose((of_x * x).sum(), (of_w * w).sum())


def test_nothing_else_imports_pytorch():
    imports = "import sys, kernelmill.client, service.cli, service.engine, service.factory"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'torch' not in sys.modules"], check=True
    )
