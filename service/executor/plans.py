"""The plans that an executor has made, in a cache of bounded size."""

from collections.abc import Mapping

from compiler import pipeline
from compiler.caching import HashedKey
from compiler.errors import ValuesNeeded
from compiler.plan import Plan
from compiler.request import Limits, Reading, Request
from compiler.templates.families import plan_if_traced
from kernel_cache.cache import KernelCache
from kernel_cache.lru import Lru
from service.devices.base import Executable
from service.executor.checks import check_runnable
from service.executor.compilation import cache_for
from service.executor.deciding import Undecided, decided, is_quick_to_read

_PLAN_CACHE_BYTES = 64 * 2**20
_DECODING_PLANS = 8

NO_INPUTS: Mapping[int, object] = {}


class Planned:
    """A plan, with what its first run has established."""

    def __init__(self, plan: Plan, has_parts: bool = True) -> None:
        self.plan = plan
        self.is_runnable = False
        self.executable: Executable | None = None
        # A program is cut into parts where it needs a number that only a run can tell.
        is_cut = has_parts and (plan.request.readings or plan.is_probe)
        self.parts = {x: Planned(x, False) for x in (*plan.earlier, plan)} if is_cut else {}
        # The numbers that the last call of such a program read are the next call's first guess.
        self.readings: tuple[Reading, ...] = ()


class PlanCache:
    """Thread-safe. `inputs` are a call's values by position, some of which may decide its plan."""

    def __init__(self, cache: KernelCache, limits: Limits, max_output_bytes: int) -> None:
        self.max_output_bytes = max_output_bytes
        self._cache = cache
        self._limits, self._model_limits = limits, limits.for_models()
        self._plans = Lru[HashedKey, Planned | Undecided](_PLAN_CACHE_BYTES, _plan_bytes)
        # Each step of a decoder has a plan of its own, and they would push all others out of that
        # cache. A device prepares only a plan's form, so it is quick to make one again.
        self._decoding_plans = Lru[HashedKey, Planned | Undecided](_DECODING_PLANS)

    def limits_for(self, request: Request) -> Limits:
        return self._model_limits if request.program.is_model else self._limits

    def cached(
        self, request: Request, target: str, inputs: Mapping[int, object] = NO_INPUTS
    ) -> Planned | None:
        """The plan if it has been made. This only looks it up, so an event loop may call it."""
        limits = self.limits_for(request)
        while isinstance(planned := self._plans.get(HashedKey(request, target, limits)), Undecided):
            if not is_quick_to_read(inputs.get(planned.position)):
                return None
            request = decided(planned, inputs)
        return planned

    def from_template(self, request: Request, target: str) -> Planned | None:
        """A single op's plan if it has a template, which is quicker than waking a thread."""
        limits = self.limits_for(request)
        if request.program.op is None or not (plan := plan_if_traced(request, target, limits)):
            return None
        self._plans.put(HashedKey(request, target, limits), planned := Planned(plan))
        return planned

    def planned(
        self,
        request: Request,
        target: str,
        limits: Limits | None = None,
        inputs: Mapping[int, object] = NO_INPUTS,
    ) -> Planned:
        plans = self._decoding_plans if request.room else self._plans
        while True:
            parts = request, target, limits or self.limits_for(request)
            if (planned := plans.get(key := HashedKey(*parts))) is None:
                try:
                    templates = cache_for(target, self._cache)
                    planned = Planned(pipeline.plan(*parts, templates if templates.store else None))
                except ValuesNeeded as needed:
                    planned = Undecided.of(request, needed)
                planned = plans.put(key, planned)
            if isinstance(planned, Planned):
                return planned
            request = decided(planned, inputs)

    def runnable(
        self,
        request: Request,
        target: str,
        limits: Limits | None = None,
        inputs: Mapping[int, object] = NO_INPUTS,
    ) -> Planned:
        """As `planned`, but refuses a plan that could not be run within the limits."""
        planned = self.planned(request, target, limits, inputs)
        if not planned.is_runnable:
            check_runnable(planned.plan, self.max_output_bytes)
            planned.is_runnable = True
        return planned


def _plan_bytes(planned: Planned | Undecided) -> int:
    """About what a plan takes in memory, with its request and its executable."""
    if isinstance(planned, Undecided):
        request = planned.request
        return 1024 + 512 * len(request.operands) + 4 * len(request.program.expr or "")
    return sum(map(_part_bytes, (*planned.plan.earlier, planned.plan)))


def _part_bytes(plan: Plan) -> int:
    launches = 512 * len(plan.form.launches) + 128 * plan.form.argument_count
    tensors = 384 * (len(plan.inputs) + len(plan.outputs))
    kernels = sum(len(kernel.definition) for kernel in plan.kernels)
    return 4096 + launches + tensors + kernels + 4 * plan.request.program.text_length
