"""Programs to GPU kernels, and the stages on the way."""

import functools

from fastapi import APIRouter, Request, Response

from compiler.plan import Plan
from compiler.targets import parse_target
from service.answers import describe_compiled
from service.api import schemas, spec
from service.api.body import INLINE_JSON_BYTES, Body
from service.api.exchange import Exchange
from service.api.requests import CompileRequest
from service.api.responses import json_response
from service.engine import Engine

router = APIRouter(tags=["Compile"], responses=spec.failures(*spec.POST_FAILURES))


@router.post(
    "/v1/compile",
    response_model=schemas.CompileAnswer,
    openapi_extra=spec.request_body(CompileRequest),
)
async def compile(request: Request) -> Response:
    """Compile a program for a GPU, or find it in the cache, and give the plan that launches it."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    plan = await _read_plan(exchange)
    compiled = runtime.local.compiled_already(plan)
    if compiled is None:
        async with exchange.attending(2 * runtime.settings.compile_seconds) as deadline:
            compiled = await runtime.local.compile(plan, deadline)
        runtime.metrics.observe_stages(compiled.timings_ms)
    answer = describe_compiled(compiled)
    answer["timings_ms"]["total"] = exchange.elapsed_ms
    return json_response(answer)


@router.post(
    "/v1/explain",
    response_model=schemas.ExplainAnswer,
    openapi_extra=spec.request_body(CompileRequest),
)
async def explain(request: Request) -> Response:
    """Show each stage of a compile request's lowering, as text."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    plan = await _read_plan(exchange)
    async with exchange.attending(2 * runtime.settings.compile_seconds) as deadline:
        explain = runtime.engine.explain
        stages = await runtime.local.compiles.run(explain, plan.request, plan.target, deadline)
    return json_response({"stages": stages})


async def _read_plan(exchange: Exchange) -> Plan:
    runtime = exchange.runtime
    body = Body(exchange)
    text = await body.read_json()
    await body.read_tensors([])
    arguments = runtime.engine, text, runtime.default_target
    if len(text) <= INLINE_JSON_BYTES:
        return _remembered_plan(*arguments)
    return await runtime.off_loop_if(True, lambda: _plan(*arguments))


def _plan(engine: Engine, text: bytes, default_target: str) -> Plan:
    asked = CompileRequest.parse(text)
    target = default_target if asked.target is None else parse_target(asked.target)
    return engine.plan(asked.request(), target)


# Every process of a runtime asks for its kernels in the same words.
_remembered_plan = functools.lru_cache(1024)(_plan)
