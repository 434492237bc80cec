import numpy as np
import pytest

from compiler.request import Program
from compiler.targets import gpu_targets
from service.engine import Engine
from tests.both_devices import as_tuple, request_for
from tests.gpu.engines import device_cases
from tests.gpu.spills import spilled_bytes
from tests.programs.random_programs import LARGE, SMALL, random_program

TARGETS = gpu_targets()


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(30, 1000))]
)
def test_a_random_program_gives_the_references_values(devices, seed):
    text, inputs, expected = random_program(seed)
    for outputs in devices.evaluate_each(text, inputs):
        for got, value in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(got, value, strict=True)


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(20, 400))]
)
def test_a_large_random_program_on_the_cpu(seed):
    text, inputs, expected = random_program(seed, LARGE)
    for got, value in zip(as_tuple(Engine().evaluate(text, inputs)), expected, strict=True):
        np.testing.assert_array_equal(got, value, strict=True)


@pytest.mark.parametrize(
    "seed",
    [*range(len(TARGETS)), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(30, 400))],
)
def test_a_random_program_compiles_for_every_target(seed):
    text, inputs, _ = random_program(seed, LARGE if seed % 3 == 0 else SMALL)
    target = TARGETS[seed % len(TARGETS)]
    compiled = Engine().compile(request_for(Program.of(expr=text), inputs), target)
    assert not any(spilled_bytes(compiled.entry.ptx, target))


@pytest.mark.parametrize(
    ("gpu_engine", "device", "seed"),
    [
        case
        for seed in range(600)
        for case in device_cases(
            ["cpu", "gpu"][seed // 4 % 2], seed, marks=[pytest.mark.sweep] * (seed >= 20)
        )
    ],
    indirect=["gpu_engine"],
)
def test_a_random_program_with_every_size_named(devices, device, seed):
    """Such sizes get the general kernels, and every pass then works on formulas."""
    text, inputs, expected = random_program(seed)
    request = request_for(Program.of(expr=text), inputs)
    named = [x._replace(size_names=tuple(f"n{size}" for size in x.shape)) for x in request.operands]
    request = request._replace(operands=tuple(named))
    outputs = devices.engine.execute(request, list(inputs.values()), device).outputs
    for got, value in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got, value, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_rows_shorter_than_a_vector_whose_length_is_named(devices, dtype):
    for columns in (2, 3, 5, 7, 15, 17, 33):
        x = np.random.default_rng(columns).integers(0, 99, (19, columns)).astype(dtype)
        request = request_for(Program.of(expr="x.min(1), x - x.max(1)[:, None]"), {"x": x})
        named = request.operands[0]._replace(size_names=("R", "C"))
        low, rest = devices.engine.execute(request._replace(operands=(named,)), [x], "gpu").outputs
        np.testing.assert_array_equal(low, x.min(1))
        np.testing.assert_array_equal(rest, x - x.max(1)[:, None])
