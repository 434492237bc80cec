"""Programs and values in, values out."""

from collections.abc import Sequence

from fastapi import APIRouter, Request, Response

from service.api import schemas, spec
from service.api.answer import Answer
from service.api.body import Body
from service.api.exchange import Exchange
from service.api.execution import plan_execution, run_plan
from service.api.operands import Operands, read_operands
from service.api.requests import ExecuteRequest
from service.engine.checks import kept_positions
from service.scheduling.references import TensorRef

router = APIRouter(tags=["Execute"])


@router.post(
    "/v1/execute",
    response_model=schemas.ExecuteAnswer,
    responses={**spec.BINARY_ANSWER, **spec.failures(*spec.POST_FAILURES)},
    openapi_extra=spec.binary_request_body(ExecuteRequest),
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
    model = await exchange.model(reference) if (reference := asked.reference) else None
    operands = await exchange.convert(
        body.is_long, lambda end: read_operands(asked, model, runtime.engine.limits, end)
    )
    plan = await plan_execution(exchange, body, operands)
    keep, free = kept_positions(asked.keep, len(plan.outputs)), asked.ids_to_free()
    spent = _own_inputs(free, operands) if free else []
    free = [tensor_id for tensor_id in free if tensor_id not in spent]
    answer = Answer(exchange, plan.outputs, keep, model)
    execution = await run_plan(
        exchange, body, plan, operands, asked.device, answer.json_bytes, keep, free, spent
    )
    try:
        response = await answer.of(execution)
    except BaseException:  # Nobody will learn the ids of the outputs that were kept.
        runtime.placement.free_tensors(execution.outputs[position].id for position in keep)
        raise
    if spent:
        await runtime.placement.free_spent(spent)
    return response


def _own_inputs(ids: Sequence[str], operands: Operands) -> list[str]:
    return list({x.id for x in operands.values.values() if type(x) is TensorRef}.intersection(ids))
