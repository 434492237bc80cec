"""Long chains of one step, which no pass may follow by recursion."""

import numpy as np
import pytest

from compiler import pipeline
from compiler.request import Limits, Operand, Program, Request
from service.engine import Engine
from tests.sizes.formulas import softmax

STEPS = 1100
LIMITS = Limits().for_models()

# The first line, the step, the last line, and the dtype.
CHAINS = {
    "views before a product": ("y = x", "y = y[::-1].T", "y @ x", "float32"),
    "views of bytes": ("y = x.astype(np.int32)", "y = y[::-1].T", "y @ y", "int8"),
    "views before attention": ("y = x", "y = y[::-1].T", "softmax(x @ y, axis=-1) @ y", "float16"),
    "pads": ("y = x", "y = np.pad(y, [(1, 0), (0, 0)])[1:]", "y @ x", "int32"),
    "gathers by gathers": ("y = x[0] % 2", "y = (x[1] % 2)[y]", "y", "int32"),
    "gathers from gathers": ("y = x", "y = y[x[1] % 2]", "y", "int32"),
    "halved lengths": ("y = x", "y = np.tile(y[::2], (2, 1))", "y", "int32"),
    "arithmetic": ("y = x", "y = y * x + 1", "y.sum(0)", "int64"),
    "reductions": ("y = x", "y = y.max(0) - y", "y", "int32"),
}


def _request(name):
    first, step, last, dtype = CHAINS[name]
    text = "\n".join([first, *[step] * STEPS, last])
    x = Operand("x", dtype, (4, 4), size_names=("N", "N"))
    return Request(Program.of(expr=text)._replace(is_model=True), (x,))


@pytest.mark.parametrize("target", ["host", "sm_90"])
def test_a_product_of_a_long_chain_of_views_is_planned(target):
    assert pipeline.plan(_request("views of bytes"), target, LIMITS).launches


@pytest.mark.sweep
@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_gives_numpys_values(name):
    request = _request(name)
    x = (np.arange(16).reshape(4, 4) * 7 % 5 - 2).astype(CHAINS[name][-1])
    *lines, last = request.program.expr.splitlines()
    names = {"np": np, "x": x, "softmax": softmax}
    exec("\n".join(lines), names)
    (got,) = Engine().execute(request, [x]).outputs
    np.testing.assert_allclose(got, eval(last, names), atol=0.01)
    assert pipeline.explain(pipeline.plan(request, "sm_90", LIMITS))["ptx"]
