"""Which names in a program are its inputs."""

from fastapi import APIRouter, Request, Response

from compiler.frontend.operands import input_names
from service.api import spec
from service.api.answering import schemas
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.api.reading.body import Body
from service.api.reading.requests import CompileRequest

router = APIRouter(tags=["Compile"], responses=spec.failures(*spec.POST_FAILURES))


@router.post(
    "/v1/inputs", response_model=schemas.InputNames, openapi_extra=spec.request_body(CompileRequest)
)
async def inputs(request: Request) -> Response:
    """The names of a program's inputs, in order. Only the fields that give it matter."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    asked = await Body(exchange).parse_alone(CompileRequest)
    if reference := asked.reference:
        declared = (await exchange.open_model(reference)).signature.inputs
        return json_response({"inputs": [one.name for one in declared]})
    program, limits = asked.program, runtime.engine.limits
    names = await exchange.run(runtime.planning, lambda _: input_names(program, limits))
    return json_response({"inputs": names})
