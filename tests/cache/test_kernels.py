"""A program's kernels are cached one by one, and its misses compile side by side."""

import contextlib
import threading

import numpy as np
import pytest

from compiler import pipeline
from compiler.codegen import llvm
from compiler.request import Program, Request
from service.engine import Engine
from service.executor import compile_pool
from service.executor.compilation import InProcessCompiler
from service.executor.compile_pool import CompilePool
from tests.ptx import interpreted_engine

# Large enough for tiles: on a GPU, tiny products share one kernel.
X = np.arange(32 * 32, dtype=np.int32).reshape(32, 32)


def layers(*numbers):
    """A kernel for each number, as each is stored for a product that follows it."""
    lines = [f"y{n} = (x + {n}) @ w" for n in numbers]
    return "\n".join([*lines, ", ".join(f"y{n}" for n in numbers)])


def run_layers(engine, *numbers):
    w = np.eye(32, dtype=np.int32)
    for n, y in zip(numbers, engine.evaluate(layers(*numbers), {"x": X, "w": w}), strict=True):
        assert np.array_equal(y, X + n)


class Counting(InProcessCompiler):
    def __init__(self):
        self.built = []

    def call(self, step, subject, deadline):
        if step is not pipeline.assemble:
            self.built.append(subject.id)
        return super().call(step, subject, deadline)


@pytest.mark.parametrize("make_engine", [Engine, interpreted_engine])
def test_a_program_made_of_cached_kernels_builds_none_again(make_engine):
    engine = make_engine(compiler=Counting())
    run_layers(engine, 1, 2)
    run_layers(engine, 3, 2)
    built = engine.compiler.built[:]
    assert len(built) == len(set(built)) >= 3
    run_layers(engine, 3, 1)
    run_layers(engine, 2, 1, 3)
    assert engine.compiler.built == built


def test_a_pool_compiles_a_programs_kernels_at_once(monkeypatch):
    together, call = threading.Barrier(2), CompilePool.call

    def call_once_both_are_here(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            if together.wait(60) == 0:
                met.append(True)
                together.abort()
        return call(*arguments)

    met = []
    monkeypatch.setattr(CompilePool, "call", call_once_both_are_here)
    with contextlib.closing(CompilePool(2)) as pool:
        request = Request(Program.of(expr=layers(1, 2, 3)), dtype="int32", shape=X.shape)
        assert not Engine(compiler=pool).compile(request, "sm_90").cached
    assert met


def test_a_plain_engine_starts_a_helper_for_many_kernels(monkeypatch):
    helped, call = threading.Event(), CompilePool.call

    def call_and_tell(*arguments):
        helped.set()
        return call(*arguments)

    def once_the_helper_is_there(compiler, step, subject, deadline):
        assert helped.wait(120)
        return pipeline.build(subject)

    monkeypatch.setattr(compile_pool, "usable_cores", lambda: llvm.SEATS + 1)
    monkeypatch.setattr(compile_pool, "_SECONDS_PER_HELPER", 0.1)
    monkeypatch.setattr(CompilePool, "call", call_and_tell)
    monkeypatch.setattr(InProcessCompiler, "call", once_the_helper_is_there)
    run_layers(Engine(), 1, 2, 3, 4)
