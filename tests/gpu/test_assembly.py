"""A plan's PTX is assembled once, in one step, by the engine's compiler and within its deadline."""

import contextlib
import os
import re

import pytest
from cuda.bindings import nvjitlink

from compiler import pipeline
from compiler.backends.nvptx import cubin
from service.engine import Engine
from service.executor.compilation import InProcessCompiler
from service.executor.compile_pool import CompilePool
from service.system.deadline import Deadline, DeadlineError
from tests.compiler.plans import built, plan_for
from tests.service import compile_steps

_ET_REL, _ET_EXEC = 1, 2


def planned(expr):
    return plan_for(expr, x=("int32", (256, 4096)))


# Both kernels use shared memory.
SUM, TRANSPOSE, BOTH = map(planned, ("x.sum(1)", "x.T + 1", "x.sum(1), x.T + 1"))


def origin(binary):
    """A cubin's ELF type, and how many objects its notes say came straight from the assembler."""
    return int.from_bytes(binary[16:18], "little"), binary.count(b"\0ptxas\0")


def nvjitlink_output(kind, data, *options):
    options = ["-arch=sm_90", "-no-cache", *options]
    linker = nvjitlink.create(len(options), options)
    nvjitlink.add_data(linker, kind, data, len(data), "kernel")
    nvjitlink.complete(linker)
    output = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, output)
    nvjitlink.destroy(linker)
    return bytes(output)


@pytest.mark.parametrize("plan", [SUM, BOTH], ids=["one", "two"])
def test_no_cubin_is_made_by_way_of_relocatable_ones(plan):
    """On an H200, those fault or give wrong values if they use shared memory."""
    for binary in (Engine().compile_plan(plan).entry.binary, built(plan).binary):
        assert origin(binary) == (_ET_EXEC, len(plan.kernels))


def test_a_cubin_shows_that_it_has_been_relocatable():
    """If a later nvJitLink hides that, the test above needs another sign."""
    ptx = pipeline.build_ptx(SUM.kernels[0]).ptx.encode()
    relocatable = nvjitlink_output(nvjitlink.InputType.PTX, ptx, "-r")
    linked = nvjitlink_output(nvjitlink.InputType.CUBIN, relocatable)
    assert origin(relocatable)[0] == _ET_REL
    assert origin(linked) == (_ET_EXEC, 0)


@pytest.fixture
def compile_counting(monkeypatch):
    """Compiles a plan, and gives the compiler's steps and how many kernels each assembly took."""
    steps, assembled, assemble = [], [], cubin.assemble

    class Counting(InProcessCompiler):
        def call(self, step, subject, deadline):
            steps.append(step.__name__)
            return super().call(step, subject, deadline)

    def counted(texts, target):
        assembled.append(len(texts))
        return assemble(texts, target)

    def compile_plan(plan):
        steps.clear()
        assembled.clear()
        compiled = engine.compile_plan(plan)
        assert compiled.cached == (not steps)
        assert ("assemble" in compiled.timings_ms) == bool(assembled)
        assert compiled.entry.binary.startswith(b"\x7fELF")
        assert re.findall(r"\.entry (\w+)", compiled.entry.ptx) == list(plan.entries)
        return steps, assembled

    monkeypatch.setattr(cubin, "assemble", counted)
    engine = Engine(compiler=Counting())
    return compile_plan


def test_the_kernels_of_a_larger_plan_stop_at_ptx(compile_counting):
    assert compile_counting(BOTH) == (["build_ptx", "build_ptx", "assemble"], [2])
    assert compile_counting(BOTH) == ([], [])
    assert compile_counting(SUM) == (["assemble"], [1])


def test_a_lone_kernel_takes_one_step_and_is_shared(compile_counting):
    assert compile_counting(SUM) == (["build"], [1])
    assert compile_counting(TRANSPOSE) == (["build"], [1])
    assert compile_counting(BOTH) == (["assemble"], [2])


def test_a_kernel_with_no_cubin_of_its_own_is_not_served(http):
    request = {"expr": "x.sum(1) * 7919, x.T + 7919", "dtype": "int32", "shape": [256, 4096]}
    answer = http.post("/v1/compile", json={**request, "target": "sm_90"}).json()
    plan = planned(request["expr"])
    assert answer["id"] == plan.id
    assert http.get(f"/v1/kernels/{plan.id}/cubin").status_code == 200
    assert http.get(f"/v1/kernels/{plan.kernels[0].id}/cubin").status_code == 404


def test_an_assembly_is_stopped_at_the_requests_deadline(monkeypatch):
    with contextlib.closing(CompilePool(1)) as pool:
        engine, (pid,) = Engine(compiler=pool), pool.process_ids
        for plan in (SUM, TRANSPOSE):
            engine.compile_plan(plan)
        monkeypatch.setattr(pipeline, "assemble", compile_steps.hang)
        with pytest.raises(DeadlineError, match="execution"):
            engine.compile_plan(BOTH, Deadline(0.3))
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
        assert engine.cache.get(BOTH.id) is None
