"""From a parsed request to its outputs: the steps that /v1/execute and /v2's infer share."""

import time
from collections.abc import Mapping, Sequence

from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.operands import bind
from compiler.plan import Plan, Tensor
from compiler.request import HOST, Operand, Request
from service.api.exchange import Exchange
from service.api.reading.body import Body
from service.api.reading.operands import Operands
from service.engine import Engine, Execution, as_planned, output_bytes
from service.models.model import Model
from service.scheduling.jobs import Job, may_be_long
from service.scheduling.references import TensorRef
from service.scheduling.statistics import JobTimes


async def plan_execution(exchange: Exchange, body: Body, operands: Operands) -> Plan:
    """Plan the request. If an input's values decide the plan, this reads the body's tensors."""
    engine, (request, values, raw) = exchange.runtime.engine, operands

    async def plan(request: Request) -> Plan:
        cached = engine.planned_already(request, HOST, values)
        return cached or await exchange.plan(request, lambda: _plan(engine, request, values))

    try:
        return await plan(request)
    except ValuesNeeded:
        # An input that follows as bytes decides the plan, so those must be read first.
        limits = engine.limits_for(request)
        bound = await exchange.offload_if(body.is_long, lambda _: bind(request, limits))
        if not request.operands:  # The top-level shape and dtype describe them all.
            request = request._replace(operands=tuple(Operand(x.name) for x in bound))
            raw = list(range(len(bound)))
        types = [Tensor(dtype, bound[at].shape) for at in raw if (dtype := bound[at].dtype)]
        values.update(zip(raw, await body.read_tensors(types), strict=True))
        return await plan(request)


async def run_plan(
    exchange: Exchange,
    body: Body,
    plan: Plan,
    operands: Operands,
    asked_device: str,
    json_bytes: int,
    keep: frozenset[int] = frozenset(),
    free: Sequence[str] = (),
    spent: Sequence[str] = (),
    profile: bool = False,
    model: Model | None = None,
) -> Execution:
    """Read the tensors that follow the JSON, and run the plan.

    `json_bytes` is the memory to reserve for the answer's text. `keep`, `free`, `spent` and
    `profile` are as in `Job`.
    """
    runtime = exchange.runtime
    request, values, raw = operands
    # Whatever can refuse the request does so before its tensors are read or allocated.
    device = runtime.placement.choose_device(asked_device, values.values())
    runtime.placement.check_size(plan, device, values, keep)
    answer_bytes = output_bytes(plan) + json_bytes
    exchange.reservation.check(answer_bytes)

    if not request.operands:  # The top-level shape and dtype describe them all.
        raw = list(range(len(plan.inputs)))
    if not body.has_ended:
        values.update(zip(raw, await body.read_tensors([plan.inputs[i] for i in raw]), strict=True))
    inputs = as_planned(plan, [values.pop(position) for position in range(len(plan.inputs))])
    exchange.reservation.add(answer_bytes)
    if may_be_long(plan):
        exchange.count_as_long()
    submitted = time.perf_counter()
    async with exchange.with_deadline() as deadline:
        job = Job(plan, inputs, device, deadline, keep, free, spent, profile=profile)
        execution = await runtime.execute(job, model)
    seconds = execution.timings_ms["run"] / 1e3
    exchange.job_times = JobTimes(submitted, time.perf_counter(), seconds, execution.batch_size)
    if (asked_device, device) == ("auto", "cpu") and TensorRef not in map(type, inputs):
        runtime.metrics.cpu_fallbacks.inc()
    return execution


def _plan(engine: Engine, request: Request, values: Mapping[int, object]) -> Plan:
    if not request.operands and request.shape is None and engine.plan(request, HOST).inputs:
        raise ProgramError('"inputs" is missing: list each operand with its "data"')
    return engine.plan_execution(request, HOST, values)
