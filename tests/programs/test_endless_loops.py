"""A loop that never ends stops at its deadline or at Ctrl-C, and costs nothing that was kept."""

import contextlib
import math
import signal
import threading
import time

import numpy as np
import pytest

from compiler.passes.flow import elementwise
from compiler.request import HOST, Program
from compiler.steps import work_bound
from compiler.stopping import stopped_by
from service.devices.cpu import CpuDevice
from service.devices.cuda import context
from service.devices.cuda.process import open_gpu
from service.engine import Engine
from service.system.deadline import Deadline, DeadlineError
from tests.both_devices import request_for
from tests.gpu.test_process import gpus  # noqa: F401 (a fixture)
from tests.onnx.graphs import model_of
from tests.programs.endless import ENDLESS
from tests.ptx import interpreted_gpu

pytestmark = pytest.mark.sampled

SAMPLE = {
    "cpu": ["a nest", "one trip of a shared nest", "steps", "elementwise"],
    "gpu": ["a nest", "a nest among steps", "counted steps"],
}
CASES = [
    pytest.param(name, device, marks=[] if name in sample else pytest.mark.sweep)
    for device, sample in SAMPLE.items()
    for name in ENDLESS
]


@pytest.fixture(scope="module")
def engine():
    return Engine(cpu=CpuDevice(threads=2), gpu=interpreted_gpu())


@pytest.fixture(autouse=True)
def slow_gpu(monkeypatch):
    """The interpreter takes seconds for what a GPU finishes at once."""
    monkeypatch.setattr(context, "GRACE_SECONDS", 20)


@contextlib.contextmanager
def stopping(engine, device, error):
    """The block ends with this very error, soon, and the device is as it was before."""
    kept, started = engine.put(np.arange(3), device), time.monotonic()
    with pytest.raises(error) as caught:
        yield
    assert caught.type is error
    assert time.monotonic() - started < 15
    assert engine.run("Neg", kept, device=device).tolist() == [0, -1, -2]


@contextlib.contextmanager
def after(seconds, action):
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@pytest.fixture(autouse=True)
def hears_ctrl_c():
    """A shell starts a job in the background with Ctrl-C ignored, and Python leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def prepared(engine, name, device):
    text, x = ENDLESS[name]
    x = x[:2048] if device == "gpu" else x
    request = request_for(Program.of(expr=text), {"x": x})
    engine.prepare(request, device)
    return request, [x], device


@pytest.mark.parametrize(("name", "device"), CASES)
def test_it_stops_at_its_deadline(engine, name, device, monkeypatch):
    if device == "gpu":
        monkeypatch.setattr(elementwise, "_WORK_IN_A_LAUNCH", 1 << 10)
    job = prepared(engine, name, device)
    assert work_bound(engine.plan(job[0], HOST).steps) > 10**14
    for _ in range(3):  # From its second run on, a GPU replays graphs.
        with stopping(engine, device, DeadlineError):
            engine.execute(*job, Deadline(0.05))


@pytest.mark.parametrize(("name", "device"), [CASES[0], CASES[len(ENDLESS)]])
def test_another_thread_can_run_it_and_cancel_it(engine, name, device):
    job, deadline, errors = prepared(engine, name, device), Deadline(), []

    def run():
        with pytest.raises(DeadlineError) as caught:
            engine.execute(*job, deadline)
        errors.append(caught.type)

    (thread := threading.Thread(target=run, daemon=True)).start()
    time.sleep(0.1)
    deadline.cancel()
    thread.join(30)
    assert errors == [DeadlineError]


def spin(x):
    for i in range(len(x)):
        while x[i] > 0:
            x[i] = x[i] * 0.5 + 1


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_ctrl_c_stops_a_function_under_jit_and_leaves_its_argument(engine, device):
    function, x = engine.jit(spin, device=device), np.zeros(4)
    function(x)
    x[-1] = 1
    with stopping(engine, device, KeyboardInterrupt), after(0.2, ctrl_c):
        function(x)
    assert x.tolist() == [0, 0, 0, 1]


def test_a_gpu_in_a_child_process_survives_each_way_of_stopping(gpus):  # noqa: F811
    with contextlib.closing(open_gpu()) as gpu:
        engine = Engine(gpu=gpu)
        job, unlimited = prepared(engine, "a nest", "gpu"), Deadline()
        with stopping(engine, "gpu", DeadlineError):
            engine.execute(*job, Deadline(0.3))
        with stopping(engine, "gpu", DeadlineError), after(0.2, unlimited.cancel):
            engine.execute(*job, unlimited)
        with stopping(engine, "gpu", KeyboardInterrupt), after(0.2, ctrl_c):
            engine.execute(*job)
    assert len(set(gpus.launch_pids())) == 1


def onnx_loop(folder):
    return model_of(
        "(float[N] x) => (y) { go = Constant<value = bool {1}>() "
        'y = Loop("", go, x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t) '
        "{ d = Identity(c) t = Cos(s) }> }"
    )


def stablehlo_while(folder):
    path = folder / "spin.mlir"
    text = """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %y = stablehlo.while(%s = %x) : tensor<8xf32>
      cond {
        %go = stablehlo.constant dense<true> : tensor<i1>
        stablehlo.return %go : tensor<i1>
      } do {
        %t = stablehlo.cosine %s : tensor<8xf32>
        stablehlo.return %t : tensor<8xf32>
      }
      return %y : tensor<8xf32>
    }"""
    path.write_text(text)
    return path


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("program", [onnx_loop, stablehlo_while])
def test_a_model_stops_too(engine, program, device, tmp_path):
    model = engine.load(program(tmp_path))
    with stopping(engine, device, KeyboardInterrupt), after(3, ctrl_c):
        model(np.ones(8, np.float32), device=device)


def test_only_a_short_nest_has_a_bound_on_its_work(engine):
    def bound(trips):
        text = f"s = x[0]\nfor i in range({trips}):\n    s = s * 0.5 + x[i % 8]\ns"
        return work_bound(engine.plan(request_for(Program.of(expr=text), {"x": x}), HOST).steps)

    x = np.ones(8)
    assert 1000 < bound(1000) < 10**6
    assert bound(10**7) == math.inf


def test_planning_looks_at_its_deadline_in_a_loop_over_plain_numbers(engine):
    def looks(trips):
        text = f"k = 0\nfor word in 'a' * {trips}:\n    k += len(word)\nx * k"
        seen = []
        with stopped_by(lambda: seen.append(1)):
            engine.plan(request_for(Program.of(expr=text), {"x": np.ones(3)}), HOST)
        return len(seen)

    assert looks(1000) > looks(10) + 900
