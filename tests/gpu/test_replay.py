"""Both devices replay a plan's steps, loops included, exactly as they are written."""

import dataclasses
import signal
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.request import Program, Request
from compiler.steps import Buffer, Launch, Repeat, launch_count
from service.devices.cpu import CpuDevice, device
from service.devices.cuda import context
from service.devices.cuda.segments import Run, in_segments
from service.engine import Engine
from service.executor.compilation import Compilation
from service.system.deadline import Deadline, DeadlineError
from tests.ptx import interpreted_engine

A, B = Buffer("scratch", 0), Buffer("scratch", 1)


def counting(engine, size, make_loops):
    """A program whose every launch adds 1. `make_loops` gets a pair that goes there and back."""
    chosen = engine.device("auto")
    plan = engine.plan(
        Request(Program.of(expr="x + 1"), dtype="int32", shape=(size,)), chosen.target
    )
    (launch,) = plan.steps

    def step(source, target):
        places = {Buffer("input", 0): source, Buffer("output", 0): target}
        return launch._replace(args=tuple(places.get(x, x) for x in launch.args))

    loops = make_loops((step(A, B), step(B, A)))
    steps = step(Buffer("input", 0), A), *loops, step(A, Buffer("output", 0))
    plan = dataclasses.replace(plan, steps=steps, scratch_bytes=(4 * size,) * 2)
    compilation = Compilation(plan, engine.cache, engine.compiler, Deadline())
    return chosen.load(plan, compilation.fetch_code), launch_count(steps)


def nested(pair):
    inner = Repeat(5, pair)
    return [Repeat(3, (*pair, inner, Repeat(0, pair), inner)), Repeat(1, pair), Repeat(7, pair)]


@pytest.mark.parametrize(("kind", "size"), [("cpu", 3), ("cpu", 2**20), ("gpu", 3)])
def test_nested_loops_that_are_watched_again_and_again(kind, size, monkeypatch):
    monkeypatch.setattr(device, "_POLL_SECONDS", 1e-6)
    monkeypatch.setattr(context, "_LAUNCHES_AHEAD", 4)
    engine = interpreted_engine() if kind == "gpu" else Engine(cpu=CpuDevice(threads=2))
    executable, count = counting(engine, size, nested)
    assert count == 84
    for start in range(3):
        x = np.arange(start, start + size, dtype=np.int32)
        assert np.array_equal(executable.run([x], (), Deadline())[0], x + count)
    assert kind == "cpu" or engine.gpu.cuda.calls["graph"] > 30


@pytest.mark.parametrize("make_engine", [Engine, interpreted_engine])
def test_a_long_loop_stops_at_its_deadline_and_spares_the_device(make_engine, monkeypatch):
    monkeypatch.setattr(context, "_LAUNCHES_AHEAD", 4)
    engine, x = make_engine(), np.zeros(3, np.int32)
    executable, _ = counting(engine, 3, lambda pair: [Repeat(10**12, pair)])
    with pytest.raises(DeadlineError) as caught:
        executable.run([x], (), Deadline(0.05))
    assert caught.type is DeadlineError
    assert engine.run("Neg", x + 1).tolist() == [-1] * 3


def test_a_signal_interrupts_the_cpu():
    executable, _ = counting(Engine(), 3, lambda pair: [Repeat(10**12, pair)])
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    started = time.thread_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            executable.run([np.zeros(3, np.int32)], (), Deadline())
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert time.thread_time() - started < 1


launches = st.integers(0, 9).map(lambda number: Launch(str(number), (1, 1, 1), (1, 1, 1), ()))
loops = st.recursive(
    launches,
    lambda steps: st.builds(Repeat, st.integers(0, 6), st.lists(steps, max_size=3)),
    max_leaves=8,
)


def written_out(steps):
    parts = ([x] if isinstance(x, Launch) else written_out(x.steps) * x.times for x in steps)
    return [launch for part in parts for launch in part]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(loops, max_size=3), st.integers(1, 9))
def test_segments_make_the_same_launches(steps, most):
    def launches_of(segments):
        parts = [x.launches if isinstance(x, Run) else launches_of(x[1]) * x[0] for x in segments]
        return [launch for part in parts for launch in part]

    made = launches_of(in_segments(steps, most))
    assert made == written_out(steps)
