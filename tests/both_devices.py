"""The `devices` fixture: the CPU beside the PTX interpreter or, marked `gpu`, a real GPU."""

import numpy as np
import pytest

from compiler.request import Operand, Program, Request
from tests.reference.errors import assert_same_bits


def request_for(program, arrays):
    """`arrays` is a list for an op, and a dict by name for an expression."""
    named = arrays.items() if isinstance(arrays, dict) else ((None, x) for x in arrays)
    return Request(program, tuple(Operand(name, x.dtype.name, x.shape) for name, x in named))


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


class Devices:
    def __init__(self, engine):
        self.engine = engine

    def run_each(self, op, *arrays, **attrs):
        return [self.engine.run(op, *arrays, device=kind, **attrs) for kind in ("cpu", "gpu")]

    def evaluate_each(self, expr, inputs):
        return [as_tuple(self.engine.evaluate(expr, inputs, kind)) for kind in ("cpu", "gpu")]

    def run(self, op, *arrays, **attrs):
        """An elementwise op's result, which must have the same bits on both devices."""
        on_cpu, on_gpu = self.run_each(op, *arrays, **attrs)
        assert_same_bits(on_gpu, on_cpu, arrays)
        return on_cpu

    def evaluate(self, expr, inputs):
        """An expression's outputs, which must have the same bits on both devices."""
        on_cpu, on_gpu = self.evaluate_each(expr, inputs)
        for from_gpu, from_cpu in zip(on_gpu, on_cpu, strict=True):
            assert_same_bits(from_gpu, from_cpu)
        return on_cpu

    def launch_counts(self, expr, inputs):
        request = request_for(Program.of(expr=expr), {k: np.asarray(v) for k, v in inputs.items()})
        targets = ("host", self.engine.gpu.target)
        return [len(self.engine.plan(request, target).launches) for target in targets]


@pytest.fixture
def devices(gpu_engine):
    return Devices(gpu_engine)
