"""Programs and values in, values out."""

from collections.abc import Sequence

from fastapi import APIRouter, Request, Response

from service.api import spec
from service.api.answering import schemas
from service.api.answering.answer import Answer
from service.api.exchange import Exchange
from service.api.execution import plan_execution, run_plan
from service.api.reading.body import Body
from service.api.reading.operands import Operands, read_operands
from service.api.reading.requests import ExecuteRequest
from service.executor.checks import kept_of
from service.models.model import Model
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
    body = Body(exchange)
    asked = await body.parse(ExecuteRequest)
    if (reference := asked.reference) is None:
        return await _execute(exchange, body, asked, None)
    model = await exchange.open_model(reference)
    with exchange.counted_for(model):
        return await _execute(exchange, body, asked, model)


async def _execute(
    exchange: Exchange, body: Body, asked: ExecuteRequest, model: Model | None
) -> Response:
    runtime = exchange.runtime
    operands = await exchange.offload_if(
        body.is_long, lambda deadline: read_operands(asked, model, runtime.engine.limits, deadline)
    )
    plan = await plan_execution(exchange, body, operands)
    keep, free = kept_of(asked.keep, plan), asked.ids_to_free()
    free, spent = _split_off_inputs(free, operands) if free else ([], [])
    answer = Answer(exchange, plan.outputs, keep, model)
    execution = await run_plan(
        exchange,
        body,
        plan,
        operands,
        asked.device,
        answer.json_bytes,
        keep=keep,
        free=free,
        spent=spent,
        profile=asked.profile,
        model=model,
    )
    try:
        response = await answer.response_for(execution)
    except BaseException:  # Nobody will learn the ids of the outputs that were kept.
        runtime.placement.free_tensors(x.id for x in execution.outputs if type(x) is TensorRef)
        raise
    if spent:
        await runtime.placement.free_spent(spent)
    return response


def _split_off_inputs(ids: Sequence[str], operands: Operands) -> tuple[list[str], list[str]]:
    """The ids that can be freed at once, and those of inputs, which must outlast the job."""
    inputs = {x.id for x in operands.values.values() if type(x) is TensorRef}
    return list(set(ids) - inputs), list(inputs.intersection(ids))
