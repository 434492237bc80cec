"""Drawn programs with named sizes give NumPy's values, and no internal error, at awkward sizes."""

import pytest

from service.engine import Engine
from tests.export.libraries import needs_compiler
from tests.ptx import interpreted_engine
from tests.sizes.programs import SizedProgram

_IN_A_BATCH = 20


def _seeds(quick, count):
    """The sweep goes in batches, whose programs share an engine and so its kernels."""
    starts = range(quick, count, _IN_A_BATCH)
    batches = [range(start, min(start + _IN_A_BATCH, count)) for start in starts]
    params = [pytest.param(x, id=f"from{x.start}", marks=pytest.mark.sweep) for x in batches]
    return [pytest.param(range(quick), id="sample"), *params]


@pytest.mark.parametrize("seeds", _seeds(24, 5000))
def test_on_the_cpu_and_as_far_as_ptx(tmp_path, seeds):
    engine = Engine()
    for seed in seeds:
        program = SizedProgram(seed)
        if program.is_onnx:
            program.check_graph()
        program.check_plans(program.check_on(engine, "cpu", tmp_path), with_ptx=seed % 5 == 0)


@pytest.mark.parametrize("seeds", _seeds(4, 300))
def test_in_the_ptx_interpreter(tmp_path, seeds):
    engine = interpreted_engine()
    for seed in seeds:
        SizedProgram(seed).check_on(engine, "gpu", tmp_path)


@needs_compiler
@pytest.mark.parametrize("seeds", _seeds(1, 100))
def test_as_an_exported_library(tmp_path_factory, seeds):
    for seed in seeds:
        program = SizedProgram(seed, most_names=2 + seed % 3 // 2)
        program.check_export(Engine(), tmp_path_factory.mktemp("export"))
