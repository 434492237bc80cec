"""What operators watch."""

import asyncio
import logging

import numpy as np
import prometheus_client
from fastapi import APIRouter, Request, Response

from compiler.request import HOST, Operand, Program
from compiler.request import Request as CompilerRequest
from service.api import spec
from service.api.answering import schemas
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.errors import UnavailableError
from service.scheduling.jobs import Job
from service.system.deadline import Deadline

router = APIRouter(tags=["Health"])

log = logging.getLogger(__name__)

_TEST_KERNEL_SECONDS = 120
_WARMING_SECONDS = 0.5
_TEST_KERNEL = CompilerRequest(Program.of("Neg"), (Operand(None, "int8", (3,)),))


@router.get("/healthz", response_model=schemas.Health)
async def healthz() -> Response:
    """The process is alive."""
    return json_response({"status": "ok"})


@router.get("/readyz", response_model=schemas.Health, responses=spec.failures(503))
async def readyz(request: Request) -> Response:
    """The service has run a kernel and warmed its models, and any GPU that it requires is live."""
    exchange = Exchange.of(request)
    exchange.runtime.placement.choose_device("auto")
    if not exchange.runtime.has_run_a_kernel:
        try:
            await _run_test_kernel(exchange)
        except Exception as error:
            log.error("the test kernel failed", exc_info=error)
            raise UnavailableError("the test kernel failed; the log has the details") from error
        exchange.runtime.has_run_a_kernel = True
    if not (warmed := exchange.runtime.warmer.has_warmed_store).is_set():
        try:
            await asyncio.wait_for(warmed.wait(), _WARMING_SECONDS)
        except TimeoutError:
            raise UnavailableError("the stored models are still being warmed") from None
    return json_response({"status": "ok"})


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": spec.content("text/plain")}}
)
async def metrics(request: Request) -> Response:
    """Metrics in Prometheus's text format. If the service has keys, those by model need one."""
    exchange = Exchange.of(request)
    text = prometheus_client.generate_latest(exchange.runtime.metrics.registry)
    if request.scope["access"].has_full_access(exchange.headers):
        text += prometheus_client.generate_latest(exchange.runtime.metrics.models.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


async def _run_test_kernel(exchange: Exchange) -> None:
    runtime = exchange.runtime
    plan = runtime.engine.plan(_TEST_KERNEL, HOST)
    deadline = Deadline(_TEST_KERNEL_SECONDS)
    job = Job(plan, [np.array([1, -2, 3], np.int8)], "cpu", deadline)
    (result,) = (await runtime.local.execute(job)).outputs
    if result.tolist() != [-1, 2, -3]:
        raise ArithmeticError(f"Neg of [1, -2, 3] gave {result.tolist()}")
