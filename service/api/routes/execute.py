"""Programs and values in, values out."""

from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.operands import bind
from compiler.plan import Plan, Tensor
from compiler.request import HOST
from compiler.request import Request as CompilerRequest
from service.api import schemas, spec
from service.api.answer import BINARY, BINARY_ANSWER, FRAMING_PARAMETER, Answer
from service.api.body import Body
from service.api.exchange import Exchange
from service.api.operands import read_operands
from service.api.requests import ExecuteRequest
from service.engine import Engine, as_planned, output_bytes
from service.engine.checks import kept_positions
from service.scheduling.jobs import Job

router = APIRouter(tags=["Execute"])


@router.post(
    "/v1/execute",
    response_model=schemas.ExecuteAnswer,
    responses={**BINARY_ANSWER, **spec.failures(*spec.POST_FAILURES, 404, 503)},
    openapi_extra={
        **spec.request_body(ExecuteRequest, **BINARY),
        "parameters": [FRAMING_PARAMETER],
    },
)
async def execute(request: Request) -> Response:
    """Run a program on a GPU or the CPU.

    A binary body is the JSON, then the little-endian, row-major bytes of each input that has no
    `data` or `tensor`. With `Accept: application/octet-stream` the answer is framed the same way.
    """
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    body = Body(exchange)
    asked = await body.parse(ExecuteRequest)
    engine = runtime.engine
    call, values = await exchange.convert(
        body.is_long, lambda deadline: read_operands(asked, engine.limits, deadline)
    )
    is_read = False
    try:
        plan = await exchange.plan(call.program, lambda: _plan(engine, call, values))
    except ValuesNeeded:
        # An input that follows as bytes decides the plan, so those must be read first.
        unread = [x for x in bind(call, engine.limits) if x.position not in values]
        arrays = await body.read_tensors([Tensor(x.dtype, x.shape) for x in unread if x.dtype])
        values.update(zip((x.position for x in unread), arrays, strict=True))
        plan = await exchange.plan(call.program, lambda: _plan(engine, call, values))
        is_read = True

    # Whatever can refuse the request does so before its tensors are read or allocated.
    keep, free = kept_positions(asked.keep, len(plan.outputs)), asked.ids_to_free()
    answer = Answer(exchange, plan.outputs, keep)
    device = runtime.placement.choose_device(asked.device, values.values())
    runtime.placement.check_size(plan, device, values, keep)
    answer_bytes = output_bytes(plan) + answer.json_bytes
    exchange.reservation.check(answer_bytes)
    if not is_read:
        raw = [position for position in range(len(plan.inputs)) if position not in values]
        values.update(zip(raw, await body.read_tensors([plan.inputs[i] for i in raw]), strict=True))
    inputs = as_planned(plan, [values.pop(position) for position in range(len(plan.inputs))])

    exchange.reservation.add(answer_bytes)
    async with exchange.with_deadline() as deadline:
        execution = await runtime.execute(Job(plan, inputs, device, deadline, keep, free))
    if (asked.device, device) == ("auto", "cpu") and not any(x.tensor for x in asked.inputs):
        runtime.metrics.cpu_fallbacks.inc()
    return await answer.of(execution)


def _plan(engine: Engine, request: CompilerRequest, values: Mapping[int, object]) -> Plan:
    if not request.operands and request.shape is None and engine.plan(request, HOST).inputs:
        raise ProgramError('"inputs" is missing: list each operand with its "data"')
    return engine.plan_execution(request, HOST, values)
