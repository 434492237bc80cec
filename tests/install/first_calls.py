"""A new process whose threads all make their first call at the same moment, or that forks then.

Run as `python -m tests.install.first_calls SCENARIO [ARGUMENT]`. It fails on a wrong answer.
"""

import gc
import itertools
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

THREADS = 4


def race(call):
    """`call(number)` from several threads at once."""
    barrier = threading.Barrier(THREADS)

    def when_all_are_ready(number):
        barrier.wait()
        call(number)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(when_all_are_ready, range(THREADS)))


def check_values(mill, number, size=2**20, device="cpu"):
    """The size is enough for a launch to be shared among threads."""
    x = np.linspace(-number, 1, size, dtype=np.float32)
    np.testing.assert_allclose(mill.run("Exp", x, device=device), np.exp(x), rtol=1e-6)
    counts = np.arange(size) % 7
    total = mill.evaluate(f"sum(x * {number + 2})", {"x": counts}, device)
    assert total == counts.sum() * (number + 2)


def new_engine():
    from service.devices.cpu import CpuDevice
    from service.engine import Engine

    return Engine(cpu=CpuDevice(threads=2))


def compile_exp(engine):
    from compiler.request import Program, Request

    compiled = engine.compile(Request(Program.of("Exp"), dtype="float32", shape=(99,)), "sm_90")
    assert compiled.entry.binary.startswith(b"\x7fELF")
    return compiled.entry.id


def one_engine():
    engine, ids = new_engine(), set()
    race(lambda number: check_values(engine, number))
    race(lambda _: ids.add(compile_exp(engine)))
    assert len(ids) == 1


def jit():
    engine = new_engine()
    shared = []

    def call(number):
        shared.append(engine.jit(lambda x, n: np.cumsum(x * n + np.ones(len(x)))))
        assert shared[0](np.arange(3), number).tolist() == [1, 2 + number, 3 + 3 * number]

    race(call)


def an_engine_each():
    race(lambda number: check_values(new_engine(), number))


def gpu():
    from tests.ptx import interpreted_engine

    engine = interpreted_engine()
    race(lambda number: check_values(engine, number, 300, "gpu"))


def client(url):
    import kernelmill

    race(lambda _: kernelmill.Client)  # It is imported on first use.
    with kernelmill.Client(url) as mill:
        race(lambda number: check_values(mill, number))
        race(lambda _: mill.compile("Exp", dtype="float32"))


def models_and_kept_tensors(url=None):
    import kernelmill

    mill = kernelmill.Client(url) if url else new_engine()
    w, inputs = np.arange(2**20) % 5, {"x": kernelmill.TensorType("int64", ())}

    def load_and_call(number):
        model = mill.load(program, name="first", weights={"w": w}, inputs=inputs)
        assert model(mill.put(number), keep=True).numpy() == w.sum() * number
        versions.add(model.version)

    with tempfile.TemporaryDirectory() as folder:
        program, versions = Path(folder, "scaled.py"), set()
        program.write_text("sum(w * x)")
        race(load_and_call)
    assert len(versions) == THREADS


def fork_while(busy, in_child, times):
    """Fork again and again while a thread repeats `busy`. Each child must do its work and end."""
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            busy()

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(keep_busy)
        try:
            for _ in range(times):
                time.sleep(0.005)
                if (child := os.fork()) == 0:
                    signal.alarm(60)  # Which ends a child that hangs.
                    try:
                        in_child()
                        os._exit(0)
                    finally:
                        os._exit(1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
        running.result()


def fork_while_compiling():
    """The child asks for the very kernels that the parent's thread is making."""
    engine, rounds = new_engine(), [0]

    def work():
        x, scale = np.arange(2**19, dtype=np.float32), rounds[-1]
        assert np.array_equal(engine.evaluate(f"floor(x) + {scale}", {"x": x}), x + scale)
        compile_exp(new_engine())

    fork_while(lambda: (rounds.append(len(rounds)), work()), work, times=8)


def fork_while_planning():
    """Planning pauses the garbage collector, which must be running in the child."""
    from compiler.planning.planner import make_plan
    from compiler.request import HOST, Limits, Operand, Program, Request

    numbers = itertools.count()

    def plan():
        text = " + ".join(f"exp(x * {next(numbers)})" for _ in range(20))
        make_plan(Request(Program(expr=text), (Operand("x", "float32", (8,)),)), HOST, Limits())

    def check():
        assert gc.isenabled()

    fork_while(plan, check, times=20)


def fork_a_client(url):
    import kernelmill

    def work():
        for _ in range(10):
            x = np.full(8, os.getpid())
            assert np.array_equal(mill.run("Neg", x), -x)

    with kernelmill.Client(url, timeout=30) as mill:
        work()
        fork_while(work, work, times=8)


if __name__ == "__main__":
    sys.setswitchinterval(1e-5)  # So that the threads interleave wherever they can.
    globals()[sys.argv[1]](*sys.argv[2:])
