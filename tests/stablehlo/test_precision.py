"""A module's own precisions, beside the request's."""

import jax
import numpy as np
import pytest
from jax import lax

from compiler.frontend.graph import build_graph
from compiler.ir.rewrite import walk
from compiler.passes.legalise import legalise
from compiler.passes.products.layout import channels_last
from compiler.passes.products.precision import Permission
from compiler.request import Limits
from tests.stablehlo.modules import define, exported, request_of

pytestmark = pytest.mark.xla


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x @ x, "medium"),
        (lambda x: lax.conv(x, x, (1, 1), "SAME"), "medium"),
        (lambda x: jax.numpy.matmul(x, x, precision="highest"), "highest"),
        (lambda x: lax.conv(x, x, (1, 1), "SAME", precision="highest"), "highest"),
        (lambda x: jax.image.resize(x, (8, 8, 9, 9), "linear"), "highest"),
    ],
)
def test_a_product_that_asks_for_the_highest_precision_keeps_it(function, expected):
    x = np.ones((8, 8, 4, 4), np.float32)
    graph = build_graph(
        request_of(define(exported(function, x).mlir_module_serialized), [x]), Limits().for_models()
    )
    hlo = legalise(channels_last(graph.outputs), Permission("medium", lambda *_, **__: None))
    assert {value.attr.precision for value in walk(hlo) if value.op == "dot"} == {expected}
