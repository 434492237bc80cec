"""From plans to code: through the cache, and on a miss through the compiler."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from compiler import pipeline
from compiler.plan import ALIGNMENT, Plan
from compiler.request import HOST
from kernel_cache.cache import KernelCache
from kernel_cache.entry import Entry
from service.system.deadline import Deadline

Result = TypeVar("Result")


class Compiler(Protocol):
    """Where code is generated: in this process, or in a pool of others."""

    def call(self, step: Callable[[Plan], Result], plan: Plan, deadline: Deadline) -> Result:
        """The result of `pipeline.build` or `pipeline.explain`."""


class InProcessCompiler:
    def call(self, step: Callable[[Plan], Result], plan: Plan, deadline: Deadline) -> Result:
        deadline.check()
        return step(plan)


class Compiled(NamedTuple):
    plan: Plan
    entry: Entry
    cached: bool
    timings_ms: dict[str, float]


class Compilation:
    """The code that one request needs. `timings_ms` stays empty if it was all cached."""

    def __init__(
        self, plan: Plan, cache: KernelCache, compiler: Compiler, deadline: Deadline
    ) -> None:
        self.timings_ms: dict[str, float] = {}
        self._plan = plan
        self._cache = cache
        self._compiler = compiler
        self._deadline = deadline

    def fetch_code(self, ids: Sequence[str]) -> list[Entry]:
        return [self.whole().entry]

    def whole(self) -> Compiled:
        plan = self._plan

        def build() -> Entry:
            code = self._compiler.call(pipeline.build, plan, self._deadline)
            self.timings_ms.update(code.timings_ms)
            metadata = {
                "target": plan.target,
                "entries": list(plan.entries),
                "alignment": ALIGNMENT,
            }
            return Entry(plan.id, code.binary, code.ptx or "", metadata)

        # Host code runs inside this process, so it is never taken from outside it.
        entry, cached = self._cache.get_or_build(plan.id, build, share=plan.target != HOST)
        return Compiled(plan, entry, cached, self.timings_ms)
