"""Random programs whose flow data decides give NumPy's answer or are refused, however they run."""

import warnings

import pytest

from compiler.backends import backend_for
from compiler.errors import ProgramError
from compiler.request import HOST
from kernelmill import JitError
from service.engine import Engine
from tests.language.dynamic_flow import overlapping, random_dynamic_flow
from tests.language.oracle import as_function, assert_agrees

# How loops are lowered: as the target would, all as launches, or as nests that tasks share.
LOWERINGS = [{}, {"suits": lambda _: False}, {}, {"least_shared": 1}]
BATCH = 250


def is_refused(engine, seed, device):
    """An odd seed's program runs under `jit`, where its arguments change and may overlap."""
    text, arrays = random_dynamic_flow(seed)
    function = as_function(text, arrays)
    ours, theirs = (overlapping(seed, arrays) for _ in range(2))
    if not seed % 2:
        theirs = {name: x.copy() for name, x in arrays.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = function(**theirs)
    try:
        if seed % 2:
            assert_agrees(engine.jit(function, device=device)(**ours), expected)
            assert_agrees([*ours.values()], [*theirs.values()])
        else:
            assert_agrees(engine.evaluate(text, arrays, device), expected)
    except (ProgramError, JitError):
        return True
    except Exception as error:
        error.add_note(f"seed {seed}:\n{text}")
        raise
    return False


def batches():
    for lowering in range(len(LOWERINGS)):
        seeds = range(lowering * 6, lowering * 6 + 6)
        yield pytest.param(seeds[:3], LOWERINGS[lowering], id="sample")
        yield pytest.param(seeds[3:], LOWERINGS[lowering], id="more", marks=pytest.mark.sweep)
    for number in range(10_000 // BATCH):
        seeds, lowering = range(number * BATCH, (number + 1) * BATCH), number % len(LOWERINGS)
        yield pytest.param(seeds, LOWERINGS[lowering], id=str(seeds), marks=pytest.mark.sweep)


@pytest.mark.parametrize(("seeds", "lowering"), [*batches()])
def test_on_the_cpu(monkeypatch, seeds, lowering):
    backend = backend_for(HOST)
    monkeypatch.setattr(backend, "serial", backend.serial._replace(**lowering))
    engine = Engine()
    refused = sum(is_refused(engine, seed, "cpu") for seed in seeds)
    print(f"{refused} of {len(seeds)} refused")
    assert refused <= 1 + len(seeds) // 10


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 300), marks=pytest.mark.sweep)], ids=str
)
def test_on_a_gpu(gpu_engine, seeds):
    assert sum(is_refused(gpu_engine, seed, "gpu") for seed in seeds) <= len(seeds) // 10
