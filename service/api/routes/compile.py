"""Programs to GPU kernels, and the stages on the way."""

from fastapi import APIRouter, Request, Response

from compiler.plan import Plan
from compiler.targets import parse_target
from service.api import spec
from service.api.answering import schemas
from service.api.answering.responses import json_response, long_json_response
from service.api.exchange import Exchange
from service.api.reading.body import Body
from service.api.reading.requests import CompileRequest
from service.engine.answers import describe_compiled, listed_launches
from service.models.model import Model

router = APIRouter(tags=["Compile"], responses=spec.failures(*spec.POST_FAILURES))

# A plan of up to this many launches is described on the event loop, and a longer one on a thread.
_INLINE_LAUNCHES = 100


@router.post(
    "/v1/compile",
    response_model=schemas.CompileAnswer,
    openapi_extra=spec.request_body(CompileRequest),
)
async def compile(request: Request) -> Response:
    """Compile a program for a GPU, or find it in the cache, and give the plan that launches it."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    plan, model = await _read_plan(exchange)
    plan.check_whole()
    is_long = listed_launches(plan) > _INLINE_LAUNCHES
    compiled = runtime.local.compiled_already(plan)
    if compiled is None:
        async with exchange.with_deadline() as deadline:
            compiled = await runtime.local.compile(plan, deadline)
        runtime.metrics.observe_stages(compiled.timings_ms)

    def respond(_: object) -> Response:
        names = model.output_names if model else ()
        answer = describe_compiled(compiled, runtime.settings.root_path, names)
        if model:
            answer["model"] = model.reference
        answer["timings_ms"]["total"] = exchange.elapsed_ms
        return long_json_response(answer, "launches") if is_long else json_response(answer)

    return await exchange.offload_if(is_long, respond)


@router.post(
    "/v1/explain",
    response_model=schemas.ExplainAnswer,
    openapi_extra=spec.request_body(CompileRequest),
)
async def explain(request: Request) -> Response:
    """Show each stage of a compile request's lowering, as text."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    plan, _ = await _read_plan(exchange)
    async with exchange.with_deadline() as deadline:
        explain = runtime.engine.explain
        stages = await runtime.local.compiles.run(explain, plan.request, plan.target, deadline)
    return json_response({"stages": stages})


async def _read_plan(exchange: Exchange) -> tuple[Plan, Model | None]:
    runtime = exchange.runtime
    exchange.limit_seconds = 2 * runtime.settings.compile_seconds
    asked = await Body(exchange).parse_alone(CompileRequest)
    target = runtime.default_target if asked.target is None else parse_target(asked.target)
    model = await exchange.open_model(reference) if (reference := asked.reference) else None
    request = asked.request(model).without_constants() if model else asked.request(None)
    if (plan := runtime.engine.cached_plan(request, target)) is None:
        plan = await exchange.plan(request, lambda: runtime.engine.plan(request, target))
    return plan, model
