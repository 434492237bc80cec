"""Weights are read once for each device, whichever service asks, and stay there."""

import asyncio
import collections
import contextlib
import signal

import numpy as np
import pytest

from compiler.errors import ProgramError
from compiler.request import HOST, Operand, Program, Request
from service.engine import Engine, Weight
from service.factory import open_runtime
from service.scheduling.jobs import Job
from service.settings import Settings
from service.system.deadline import Deadline
from tests.fleet.rig import Rig
from tests.ptx import StandInGpus, interpreted_engine


class Weights:
    def __init__(self):
        self.reads = collections.Counter()

    def of(self, digest, size, value):
        def read():
            self.reads[digest] += 1
            if value is None:
                raise ProgramError("its model was deleted")
            return np.full(size, value, np.int32)

        return Weight(digest, np.dtype(np.int32), (size,), read)


@pytest.mark.parametrize("make_engine", [Engine, interpreted_engine])
def test_the_weights_used_longest_ago_make_room(make_engine):
    engine, weights = make_engine(max_kept_bytes=1000), Weights()
    named = {name: weights.of(name, 100, value) for value, name in enumerate("abc", 1)}
    for name in "abacab":
        assert engine.run("Sum", named[name]) == 100 * ("abc".index(name) + 1)
    assert weights.reads == {"a": 1, "b": 2, "c": 1}
    for _ in range(2):  # A model that is over the limit by itself still stays.
        assert engine.evaluate("max(a + b + c + d)", named | {"d": named["c"]}) == 9
    assert weights.reads == {"a": 1, "b": 2, "c": 2}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def run(runtime, device, *inputs):
    operands = tuple(Operand(name, "int32", x.shape) for name, x in zip("vw", inputs, strict=True))
    plan = runtime.engine.plan(Request(Program.of(expr="max(v) + max(w)"), operands), HOST)
    execution = await runtime.execute(Job(plan, inputs, device, Deadline(120)))
    assert execution.worker != "local"
    return int(execution.outputs[0])


@pytest.mark.sweep
def test_weights_cross_to_each_worker_once_however_small_redis_is(tmp_path):
    weights = Weights()

    async def scenario(first, second):
        async with first.running(), second.running():
            await until(lambda: len(first.workers) == len(second.workers) == 2)
            small, large = weights.of("small", 5, 1), weights.of("large", 2**24, 20)
            jobs = [run(runtime, "cpu", small, large) for runtime in (first, second) * 4]
            jobs += [run(runtime, "gpu", small, small) for runtime in (first, second) * 2]
            assert await asyncio.gather(*jobs) == [21] * 8 + [2] * 4
            assert weights.reads == {"large": 1, "small": 2}

            with pytest.raises(ProgramError, match="was deleted"):
                await run(first, "cpu", small, weights.of("gone", 5, None))
            second.placement.free_weights(["small"])
            async with asyncio.timeout(60):
                while weights.reads["small"] == 2:
                    assert await run(first, "cpu", small, large) == 21
            assert weights.reads["large"] == 1

    with Rig(tmp_path, "--maxmemory", "24mb") as rig, contextlib.ExitStack() as stack:
        rig.worker()
        rig.worker("gpu", env=StandInGpus(tmp_path / "gpus").environment)
        settings = Settings.load(redis=rig.redis.url, compile_processes=1)
        asyncio.run(scenario(*(stack.enter_context(open_runtime(settings)) for _ in range(2))))
        rig.wait_until_clean()


@pytest.mark.sweep
@pytest.mark.parametrize("moment", ["while weights cross", "under load"])
def test_when_a_worker_is_killed_every_request_succeeds_elsewhere(tmp_path, moment):
    weights = Weights()
    small, large = weights.of("small", 5, 1), weights.of("large", 2**25, 20)

    async def keep_asking(runtime, answers):
        while len(answers) < 300:
            answers.append(await run(runtime, "cpu", small, large))

    async def scenario(runtime):
        answers = []
        async with runtime.running(), asyncio.TaskGroup() as tasks:
            await until(lambda: len(runtime.workers) == 2)
            for _ in range(4):
                tasks.create_task(keep_asking(runtime, answers))
            await until(
                lambda: weights.reads["large"] == 2 and ("cross" in moment or len(answers) > 50)
            )
            victim.signal_all(signal.SIGKILL)
        assert set(answers) == {21}
        assert weights.reads == {"small": 2, "large": 2}

    with Rig(tmp_path, "--maxmemory", "64mb") as rig:
        victim, _ = rig.worker(), rig.worker()
        with open_runtime(Settings.load(redis=rig.redis.url, compile_processes=1)) as runtime:
            asyncio.run(scenario(runtime))
        rig.wait_until_clean()
