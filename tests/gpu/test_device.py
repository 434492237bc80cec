"""The CUDA device: transfers, what it keeps between jobs, and each way that a job can fail."""

import concurrent.futures
import functools

import numpy as np
import pytest

from compiler.request import Operand, Program, Request
from compiler.templates import families
from service.devices.cpu import copying
from service.devices.cuda import commands, context, device
from service.devices.cuda.context import GpuLostError, GpuMemoryError, GpuOverrunError
from service.devices.cuda.device import CudaDevice
from service.engine import Engine
from service.errors import UnavailableError
from service.executor import plans
from service.system.deadline import Deadline, DeadlineError
from tests.gpu.engines import gpu_engine  # noqa: F401 (a fixture)
from tests.ptx import interpreted_gpu
from tests.ptx.cuda_standin import CUDADriverError, StandInCuda

X = np.arange(1000, dtype=np.int32)
NEGATE = Request(Program.of("Neg"), (Operand(None, "int32", X.shape),))


def negate(engine, deadline=None):
    (result,) = engine.execute(NEGATE, [X], "gpu", deadline or Deadline()).outputs
    np.testing.assert_array_equal(result, -X)


def failing_once(fault):
    faults = iter([fault])
    return Engine(gpu=interpreted_gpu(next_fault=lambda: next(faults, None)))


def test_tensors_that_go_in_several_pieces(gpu_engine):  # noqa: F811
    x = np.arange(2**20 + 2**19 + 3, dtype=np.int64)
    total, flipped = gpu_engine.evaluate("x + y, ~x", {"x": x, "y": x[::-1]}, "gpu")
    assert (total == len(x) - 1).all()
    np.testing.assert_array_equal(flipped, ~x)


@pytest.mark.parametrize("half_bytes", [2**20, commands.HALF_BYTES])
def test_transfers_of_odd_sizes_share_batches(gpu_engine, half_bytes, monkeypatch):  # noqa: F811
    monkeypatch.setattr(commands, "HALF_BYTES", half_bytes)
    monkeypatch.setattr(copying, "usable_cores", lambda: 6)
    monkeypatch.setattr(copying, "_copier", functools.cache(copying._Copier))
    rng = np.random.default_rng(0)
    sizes = [1, 2**19 + 1, 0, 2**21 - 65, 63, 2**22 + 2**16 + 1, 2**19 - 1, 3]
    arrays = [np.frombuffer(rng.bytes(size + 1), np.uint8)[1:] for size in sizes]
    back = gpu_engine.gpu.download(gpu_engine.gpu.upload(arrays, Deadline()), Deadline())
    assert all(map(np.array_equal, back, arrays))


def test_the_host_copies_one_piece_while_the_gpu_has_another_to_move(monkeypatch):
    def copy_bytes(target, source, copy=commands.copy_bytes):
        overlaps.append(gpu.channel._stream.is_busy)
        copy(target, source)

    monkeypatch.setattr(commands, "copy_bytes", copy_bytes)
    monkeypatch.setattr(commands, "_PAUSE_BYTES", 2**10)
    gpu, overlaps = interpreted_gpu(), []
    Engine(gpu=gpu).put(np.zeros(2**14, np.uint8)).numpy()
    assert overlaps == [False, *[True] * 6, False]


def test_graphs_on_kept_and_new_inputs(gpu_engine):  # noqa: F811
    expected = np.eye(8, dtype=np.int64)
    t = gpu_engine.put(expected)
    for step in range(12):
        x = np.arange(64).reshape(8, 8) % (step + 2)
        t, total = gpu_engine.evaluate("t @ x @ x % 97, sum(t)", {"t": t, "x": x}, keep=[0])
        assert total == expected.sum()
        expected = expected @ x @ x % 97
    np.testing.assert_array_equal(t.numpy(), expected)


def test_empty_tensors(gpu_engine):  # noqa: F811
    assert gpu_engine.run("Neg", np.zeros((0, 3), np.float32), device="gpu").shape == (0, 3)
    sums = gpu_engine.run("Sum", np.zeros((0, 3), np.float32), axis=0, device="gpu")
    assert sums.tolist() == [0, 0, 0]


def test_threads_share_one_device(gpu_engine):  # noqa: F811
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: gpu_engine.run("Neg", X + n, device="gpu"), range(40))
        assert all((result == -X - n).all() for n, result in enumerate(results))


def test_staging_is_reused_and_loaded_modules_are_bounded(monkeypatch):
    monkeypatch.setattr(families, "_families", {})  # A shared form would keep its module.
    monkeypatch.setattr(device, "LOADED_MODULES", 2)
    monkeypatch.setattr(plans, "_PLAN_CACHE_BYTES", 1)
    engine = Engine(gpu=interpreted_gpu())
    loads = []
    for op in ["Neg", "Abs", "Neg", "Invert", "Neg", "Abs"]:
        engine.run(op, X, device="gpu")
        loads.append(engine.gpu.cuda.calls["load"])
    assert loads == [1, 2, 2, 3, 3, 4]
    assert engine.gpu.cuda.calls["alloc_pinned_memory"] == 2


def test_idle_memory_goes_back_to_the_card():
    card = 2**24
    engine = Engine(gpu=interpreted_gpu(memory_bytes=card))
    calls = engine.gpu.cuda.calls

    def held_after(nbytes):
        engine.run("Neg", np.zeros(nbytes // 8, np.int64), device="gpu")
        return engine.gpu.cuda.held_bytes

    for nbytes in range(2**11, 2**15, 2**11):
        assert held_after(nbytes) <= 4 * nbytes
    held_after(2**15)
    before = held_after(2**15), calls["free_all_blocks"]
    for nbytes in (2**10, 2**15, 2**12, 2**15):  # A steady mix is served from the pool.
        assert (held_after(nbytes), calls["free_all_blocks"]) == before
    assert held_after(card // 16) <= card // 16


def test_a_warm_program_is_one_graph_and_reads_its_new_inputs():
    engine = Engine(gpu=interpreted_gpu())
    calls, weight = engine.gpu.cuda.calls, engine.put(np.eye(8, dtype=np.int32) * 2)
    for step in range(8):
        x = np.full((8, 8), step, np.int32)
        if step == 4:
            before = calls.copy()
        assert engine.evaluate("sum(x @ w @ w @ w)", {"x": x, "w": weight}) == 64 * 8 * step
    made = calls - before
    assert (made["graph"], made["launch"], made["malloc"], made["upload"]) == (4, 0, 0, 4)


@pytest.mark.parametrize("refused", ["node", "instantiate", "update"])
def test_a_graph_that_the_driver_refuses_costs_one_job(refused):
    engine = Engine(gpu=interpreted_gpu())
    cuda, call = engine.gpu.cuda, engine.gpu.cuda.call

    def refusing(name):
        if name == refused:
            raise CUDADriverError(1)
        call(name)

    def cube():
        x = engine.put(np.ones((4, 4), np.int32))
        assert engine.evaluate("x @ x @ x", {"x": x})[0, 0] == 16

    cuda.call = refusing
    with pytest.raises(UnavailableError, match="refused"):
        for _ in range(5):
            cube()
    cuda.call = call
    for _ in range(3):
        cube()
    assert cuda.calls["graph"]


def test_a_kept_tensor_is_not_copied_again_and_goes_when_it_is_collected():
    engine = Engine(gpu=interpreted_gpu())
    cuda, t = engine.gpu.cuda, engine.put(X)
    for _ in range(9):
        t = engine.run("Neg", t, keep=True)
    assert (cuda.calls["upload"], cuda.calls["download"]) == (1, 0)
    assert len(cuda.global_memory.live) == 2  # The last one to be dropped waits for the next job.
    t.delete()
    assert not cuda.global_memory.live


def test_running_out_of_memory_frees_the_job_and_spares_the_device():
    engine = Engine(gpu=interpreted_gpu(memory_bytes=10_000))
    with pytest.raises(GpuMemoryError, match="out of memory") as caught:
        engine.run("Neg", np.zeros(2000, np.int32), device="gpu")
    assert caught.value.__traceback__ and engine.gpu.cuda.held_bytes == 0
    negate(engine)


@pytest.mark.parametrize(
    ("fault", "error"), [("oom", GpuMemoryError), ("refusal", UnavailableError)]
)
def test_errors_that_do_not_stick_cost_one_job(fault, error):
    engine = failing_once(fault)
    with pytest.raises(UnavailableError) as caught:
        negate(engine)
    assert caught.type is error
    negate(engine)


@pytest.mark.parametrize(("fault", "error"), [("sticky", GpuLostError), ("hang", GpuOverrunError)])
def test_a_sticky_error_or_an_overrun_loses_the_device(fault, error, monkeypatch):
    monkeypatch.setattr(context, "GRACE_SECONDS", 0.01)
    engine, deadline = Engine(gpu=interpreted_gpu()), Deadline()
    engine.gpu.cuda.next_fault = lambda: (fault == "hang" and deadline.cancel()) or fault
    with pytest.raises(error):
        negate(engine, deadline)
    assert engine.gpu.is_lost
    with pytest.raises(GpuLostError):
        negate(engine)


def test_a_cancelled_job_that_ends_in_time_spares_the_device():
    deadline = Deadline()
    engine = Engine(gpu=interpreted_gpu(next_fault=deadline.cancel))
    with pytest.raises(DeadlineError) as caught:
        negate(engine, deadline)
    assert caught.type is DeadlineError
    negate(engine)


@pytest.mark.parametrize(("present", "target"), [("sm_86", "sm_86"), ("sm_95", "sm_90")])
def test_the_target_is_the_newest_that_the_gpu_runs(present, target):
    assert CudaDevice(0, StandInCuda(present)).target == target


@pytest.mark.parametrize(("present", "cause"), [(["sm_70"], "is sm_70"), ([], "cudaErrorNoDevice")])
def test_an_unusable_gpu_is_named(present, cause):
    with pytest.raises(UnavailableError, match=cause):
        CudaDevice(0, StandInCuda(*present))
