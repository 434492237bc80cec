"""What the service offers: ops, targets and workers."""

from fastapi import APIRouter, Request, Response

from compiler.frontend.names import all_ops
from compiler.targets import gpu_targets
from service.api.answering import schemas
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.engine.answers import describe_op

router = APIRouter(tags=["Catalog"])


@router.get("/v1/ops", response_model=schemas.Ops)
async def ops() -> Response:
    """Every op, with the dtypes that it accepts and its error bound."""
    return json_response({"ops": [describe_op(op) for op in all_ops()]})


@router.get("/v1/targets", response_model=schemas.Targets)
async def targets(request: Request) -> Response:
    """The GPU architectures to compile for, and the one used when a request names none."""
    default = Exchange.of(request).runtime.default_target
    return json_response({"targets": gpu_targets(), "default": default})


@router.get("/v1/workers", response_model=schemas.Workers)
async def workers(request: Request) -> Response:
    """The live workers. The service's own GPU, if it has one, is named `local`."""
    live = Exchange.of(request).runtime.workers
    return json_response({"workers": [worker._asdict() for worker in live]})
