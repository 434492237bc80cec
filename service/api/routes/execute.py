"""Programs and values in, values out."""

from fastapi import APIRouter, Request, Response

from compiler.errors import ProgramError
from compiler.plan import Plan
from compiler.request import HOST
from compiler.request import Request as CompilerRequest
from kernelmill import wire
from service.api import json_output, schemas, spec
from service.api.body import Body
from service.api.exchange import Exchange
from service.api.operands import read_operands
from service.api.requests import ExecuteRequest
from service.api.responses import ChunksResponse, json_text_response
from service.engine import Engine, Execution, as_planned, output_bytes
from service.engine.answers import Json, describe_tensor, rounded
from service.scheduling.jobs import Job

router = APIRouter(tags=["Execute"])

_INLINE_ANSWER_BYTES = 2**16
_BINARY = spec.content(wire.MEDIA_TYPE)
_FRAMING = {"description": "In a binary body, its JSON's size.", "schema": {"type": "integer"}}


@router.post(
    "/v1/execute",
    response_model=schemas.ExecuteAnswer,
    responses={
        200: {"content": _BINARY, "headers": {wire.HEADER_LENGTH: _FRAMING}},
        **spec.failures(*spec.POST_FAILURES, 503),
    },
    openapi_extra={
        **spec.request_body(ExecuteRequest, **_BINARY),
        "parameters": [{"name": wire.HEADER_LENGTH, "in": "header", **_FRAMING}],
    },
)
async def execute(request: Request) -> Response:
    """Run a program on a GPU or the CPU.

    A binary body is the JSON, then the little-endian, row-major bytes of each input that has no
    `data`. With `Accept: application/octet-stream` the answer is framed the same way.
    """
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    body = Body(exchange)
    asked = await body.parse(ExecuteRequest)
    engine = runtime.engine
    call, values = await exchange.convert(
        body.is_long, lambda deadline: read_operands(asked, engine.limits, deadline)
    )
    plan = await exchange.plan(call.program, lambda: _plan(engine, call))

    # Whatever can refuse the request does so before its tensors are read or allocated.
    as_json = not _accepts_binary(exchange.headers.get(b"accept", b""))
    json_bytes = json_output.admit(plan.outputs, runtime.settings.max_json_bytes) if as_json else 0
    device = runtime.choose_device(asked.device)
    runtime.fleet_for(plan, device)
    answer_bytes = output_bytes(plan) + json_bytes
    exchange.reservation.check(answer_bytes)
    raw = [position for position in range(len(plan.inputs)) if position not in values]
    values.update(zip(raw, await body.read_tensors([plan.inputs[i] for i in raw]), strict=True))
    inputs = as_planned(plan, [values.pop(position) for position in range(len(plan.inputs))])

    exchange.reservation.add(answer_bytes)
    async with exchange.with_deadline() as deadline:
        execution = await runtime.execute(Job(plan, inputs, device, deadline))
    if (asked.device, device) == ("auto", "cpu"):
        runtime.metrics.cpu_fallbacks.inc()

    summary = _summary(execution, exchange.elapsed_ms)
    if not as_json:
        header = {"outputs": [describe_tensor(output) for output in plan.outputs], **summary}
        frame = wire.Frame(header, execution.outputs)
        return ChunksResponse(frame, frame.http_headers)
    limit_bytes = runtime.settings.max_json_bytes
    answer = await exchange.convert(
        json_bytes > _INLINE_ANSWER_BYTES,
        lambda end: json_output.encode_answer(
            plan.outputs, execution.outputs, summary, limit_bytes, end
        ),
    )
    return json_text_response(answer)


def _plan(engine: Engine, request: CompilerRequest) -> Plan:
    if not request.operands and request.shape is None and engine.plan(request, HOST).inputs:
        raise ProgramError('"inputs" is missing: list each operand with its "data"')
    return engine.plan_execution(request, HOST)


def _accepts_binary(accept: bytes) -> bool:
    """Whether the header names the binary type and likes it at least as much as JSON."""
    weights = {}
    for choice in accept.lower().replace(b" ", b"").split(b","):
        weight = choice.partition(b";q=")[2].partition(b";")[0] or b"1"
        weights[choice.partition(b";")[0]] = weight.rstrip(b"0.")  # These now sort as text.
    binary = weights.get(wire.MEDIA_TYPE.encode(), b"")
    return bool(binary) and binary >= weights.get(b"application/json", b"")


def _summary(execution: Execution, total_ms: float) -> Json:
    return {
        "device": execution.device,
        "worker": execution.worker,
        "kernel": execution.kernel,
        "cached": execution.cached,
        "timings_ms": {**rounded(execution.timings_ms), "total": total_ms},
    }
