import functools

import pytest

from compiler.errors import ProgramError
from kernelmill import JitError
from tests.language.generator import random_loop, random_program
from tests.language.oracle import assert_agrees, by_jit, by_numpy

# NumPy orders complex numbers, wraps -1 in `where`, has arrays of rank 0 that can be written to,
# and takes an array for x[mask] if its length happens to be right.
REFUSED = ("complex", "-1 does not fit uint", "can be assigned to, not a number", "meets x[mask]")
SEEDS = [pytest.param(seed, marks=() if seed < 10 else pytest.mark.sweep) for seed in range(600)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_numpy(engine, seed):
    text, inputs = random_program(seed)
    print(text, inputs)
    expected = by_numpy(text, inputs)
    try:
        got = engine.evaluate(text, inputs)
    except ProgramError as error:
        assert any(words in error.cause for words in REFUSED), error
        return
    assert_agrees(got, expected)
    assert_agrees(by_jit(engine, text, inputs), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop_shares_memory_as_numpy_does(engine, seed):
    text, inputs = random_loop(seed)
    print(text)
    expected = by_numpy(text, inputs)
    for run in (engine.evaluate, functools.partial(by_jit, engine)):
        try:
            assert_agrees(run(text, inputs), expected)
        except (ProgramError, JitError) as error:
            assert ".copy()" in str(error)
