"""From plans to code, a kernel at a time: through the cache, and on a miss through a compiler."""

import collections
import threading
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple, Protocol

from compiler import pipeline
from compiler.codegen.llvm import SEATS
from compiler.plan import ALIGNMENT, Code, Kernel, Plan, PtxModule
from compiler.request import HOST
from kernel_cache.cache import KernelCache
from kernel_cache.entry import Entry
from service.executor.compile_pool import Result, Subject, work_with_helpers
from service.system.deadline import Deadline
from service.system.planning import planning

_BuildStep = Callable[[Kernel], Code]


class Compiler(Protocol):
    """Where code is generated: in this process, or in a pool of others."""

    def call(
        self, step: Callable[[Subject], Result], subject: Subject, deadline: Deadline
    ) -> Result:
        """The result of a step such as `pipeline.build` or `pipeline.explain`."""

    def share_out(self, work: Callable[[Any], None], waiting: Sized) -> None:
        """Call `work(compiler)` on as many threads as pay for the waiting kernels, and wait."""


class InProcessCompiler:
    def call(
        self, step: Callable[[Subject], Result], subject: Subject, deadline: Deadline
    ) -> Result:
        deadline.check()
        return step(subject)

    def share_out(self, work: Callable[[Compiler], None], waiting: Sized) -> None:
        work_with_helpers(work, self, waiting, threads=SEATS)


class Compiled(NamedTuple):
    plan: Plan
    entry: Entry
    cached: bool
    timings_ms: dict[str, float]


class Compilation:
    """The code that one request needs. `timings_ms` stays empty if all of it was cached."""

    def __init__(
        self, plan: Plan, cache: KernelCache, compiler: Compiler, deadline: Deadline
    ) -> None:
        self.timings_ms: dict[str, float] = {}
        self._plan = plan
        self._cache = cache_for(plan.target, cache)
        self._buildable: dict[str, Kernel] = {}
        self._planning = threading.Lock()
        self._compiler = compiler
        self._deadline = deadline
        self._lock = threading.Lock()

    def fetch_code(self, ids: Sequence[str]) -> list[Entry]:
        """The code with these ids, for a device that lacks it. A GPU's plan has one module."""
        if self._plan.target != HOST:
            return [self.module().entry]
        kernels = {kernel.id: kernel for kernel in self._plan.kernels}
        return self._each([kernels[key] for key in ids], pipeline.build)

    def module(self) -> Compiled:
        """A GPU plan's one module, which is made from its kernels."""
        entry, _ = self._cache.get_or_build(self._plan.id, self._build_module)
        return Compiled(self._plan, entry, not self.timings_ms, self.timings_ms)

    def _build_module(self) -> Entry:
        plan = self._plan
        # A lone kernel's cubin is the module's, so one call to the compiler does everything.
        is_lone = len(plan.kernels) == 1
        kernels = self._each(plan.kernels, pipeline.build if is_lone else pipeline.build_ptx)
        if is_lone and kernels[0].binary:
            code = Code(kernels[0].binary, kernels[0].ptx)
        else:
            module = PtxModule(plan.id, plan.target, tuple(kernel.ptx for kernel in kernels))
            code = self._timed(self._compiler.call(pipeline.assemble, module, self._deadline))
        return _entry(plan.id, code, plan.target, plan.entries)

    def _each(self, kernels: Sequence[Kernel], step: _BuildStep) -> list[Entry]:
        entries = {x.id: entry for x in kernels if (entry := self._cache.peek(x.id))}
        # The largest go first, so that no thread is left with a long one at the end.
        by_size = sorted(kernels, key=lambda kernel: -len(kernel.definition))
        waiting = collections.deque(kernel for kernel in by_size if kernel.id not in entries)

        def work(compiler: Compiler) -> None:
            try:
                while kernel := _next(waiting):
                    entries[kernel.id] = self._get_or_build(kernel, step, compiler)
            finally:
                waiting.clear()  # After a failure, the other threads stop too.

        self._compiler.share_out(work, waiting)
        return [entries[kernel.id] for kernel in kernels]

    def _get_or_build(self, kernel: Kernel, step: _BuildStep, compiler: Compiler) -> Entry:
        def build() -> Entry:
            code = self._timed(compiler.call(step, self._with_definition(kernel), self._deadline))
            return _entry(kernel.id, code, kernel.target, [kernel.entry])

        return self._cache.get_or_build(kernel.id, build)[0]

    def _timed(self, code: Code) -> Code:
        """Add the times of the code's stages to the request's, and give the code back."""
        with self._lock:
            for stage, milliseconds in code.timings_ms.items():
                self.timings_ms[stage] = self.timings_ms.get(stage, 0) + milliseconds
        return code

    def _with_definition(self, kernel: Kernel) -> Kernel:
        """A plan from a cached template lacks what its kernels are built from, so find that."""
        with self._planning, planning(self._deadline):
            self._buildable = self._buildable or {x.id: x for x in pipeline.buildable(self._plan)}
        return self._buildable[kernel.id]


def cache_for(target: str, cache: KernelCache) -> KernelCache:
    """Host code and its plans run inside this process, so they never come from the network."""
    return cache.private if target == HOST else cache


def _next(waiting: collections.deque[Kernel]) -> Kernel | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _entry(code_id: str, code: Code, target: str, entries: Sequence[str]) -> Entry:
    """Requests share an entry, so its metadata has no shapes, names or launches."""
    metadata = {"target": target, "entries": list(entries), "alignment": ALIGNMENT}
    return Entry(code_id, code.binary, code.ptx or "", metadata)
