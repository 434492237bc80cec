import contextlib
import os
import signal
import threading

import pytest

from compiler import pipeline
from compiler.errors import CompilerError, LimitError
from compiler.request import Limits, Program, Request
from service.executor.compile_pool import CompilePool
from service.system.deadline import Deadline, DeadlineError
from tests.service import compile_steps

REQUEST = Request(Program.of("Exp"), dtype="float32")
PLAN = pipeline.plan(REQUEST, "sm_90")


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(CompilePool(1, growth_bytes=32 * 2**20)) as pool:
        yield pool


def builds(pool):
    return pool.call(pipeline.build, PLAN.kernels[0], Deadline()).binary.startswith(b"\x7fELF")


def test_errors_come_back_and_keep_the_process(pool):
    before = pool.process_ids
    with pytest.raises(CompilerError) as raised:
        pool.call(compile_steps.fail, PLAN, Deadline())
    assert "private detail" not in str(raised.value)
    assert "private detail" in raised.value.__notes__[0]
    with pytest.raises(LimitError):
        small = pipeline.plan(REQUEST, "sm_90", Limits(scalar_instructions=3))
        pool.call(pipeline.build, small, Deadline())
    assert pool.process_ids == before


def test_an_llvm_abort_costs_one_call(pool):
    with pytest.raises(CompilerError, match="Abort"):
        pool.call(compile_steps.abort_in_llvm, PLAN, Deadline())
    assert builds(pool)


def test_a_process_killed_while_idle_costs_no_call(pool):
    (pid,) = pool.process_ids
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert builds(pool)


def test_an_overrun_is_stopped(pool, monkeypatch):
    (pid,) = pool.process_ids
    monkeypatch.setattr(pool, "time_limit_seconds", 0.1)
    with pytest.raises(DeadlineError, match=r"limit of 0\.1 s"):
        pool.call(compile_steps.hang, PLAN, Deadline())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_cancelled_compile_is_stopped(pool):
    assert builds(pool)
    deadline = Deadline()
    threading.Timer(0.1, deadline.cancel).start()
    with pytest.raises(DeadlineError, match="execution"):
        pool.call(compile_steps.hang, PLAN, deadline)
    assert builds(pool)


def test_a_process_that_has_grown_is_replaced(pool):
    before = pool.process_ids
    assert pool.call(compile_steps.leak, PLAN, Deadline()) == "done"
    assert pool.process_ids != before
