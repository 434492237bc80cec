"""Running a module with no child process between, and running it in XLA."""

import functools

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib.xla_client import CompileOptions

from compiler.frontend.model import WeightFiles
from compiler.frontend.stablehlo.importer import import_stablehlo
from compiler.request import Limits, Operand, Request
from service.engine import Engine
from service.models.signature import operand_for
from tests.reference.formats import finfo, group_of, widened


@functools.cache
def cpu_engine():
    return Engine()


def define(module, limits=Limits()):  # noqa: B008
    source = module.encode() if isinstance(module, str) else module
    return import_stablehlo(memoryview(source), WeightFiles({}, {}), None, limits)


def request_of(definition, arrays):
    inputs = [operand_for(spec, x.shape) for spec, x in zip(definition.inputs, arrays, strict=True)]
    weights = [Operand(name, x.dtype.name, x.shape) for name, x in definition.weights.items()]
    return Request(definition.program, (*inputs, *weights))


def run(module, *arrays, engine=None):
    """On the CPU, or on the GPU of the engine that is given."""
    definition, arrays = define(module), [np.asarray(x, order="C") for x in arrays]
    operands = [*arrays, *definition.weights.values()]
    request, device = request_of(definition, arrays), "gpu" if engine else "cpu"
    return list((engine or cpu_engine()).execute(request, operands, device).outputs)


def plan(module, *arrays):
    return cpu_engine().plan(request_of(define(module), arrays), "host")


def run_in_xla(text, *arrays):
    backend = get_backend("cpu")
    device = backend.devices()[0]
    with jax.enable_x64(True):
        executable = backend.compile_and_load(text, [device], CompileOptions())
        return [np.asarray(x) for x in executable.execute([jax.device_put(x) for x in arrays])]


def exported(function, *examples, **options):
    return jax.export.export(jax.jit(function, keep_unused=True), **options)(*examples)


def assert_close(ours, theirs, epsilons=256):
    """Integers are equal, and floats within some epsilons, or 2 for halves."""
    for got, expected in zip(ours, map(np.asarray, theirs), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if group_of(got.dtype) in "BI":
            np.testing.assert_array_equal(got, expected)
        else:
            tolerance = float(finfo(got.dtype).eps) * min(2 if got.itemsize == 2 else 1e9, epsilons)
            np.testing.assert_allclose(widened(got), widened(expected), tolerance, tolerance)
