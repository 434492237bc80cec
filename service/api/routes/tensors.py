"""Tensors that stay on a device between requests."""

from fastapi import APIRouter, Request, Response

from compiler.dtypes import parse_dtype
from compiler.errors import LimitError, ProgramError
from compiler.plan import Tensor
from compiler.request import as_shape
from kernelmill.arrays import Array
from service.api import spec
from service.api.answering import schemas
from service.api.answering.answer import Answer
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.api.reading.body import Body
from service.api.reading.json_input import is_list, read_array
from service.api.reading.requests import TensorsRequest
from service.engine.answers import describe_tensor
from service.executor.checks import check_addressable
from service.scheduling.jobs import Job, type_of
from service.scheduling.references import TensorRef
from service.system.deadline import Deadline

router = APIRouter(tags=["Tensors"])

_PATH = "/v1/tensors/{id}"
_ID = spec.in_path("id")


@router.post(
    "/v1/tensors",
    response_model=schemas.TensorsAnswer,
    responses=spec.failures(*spec.POST_FAILURES),
    openapi_extra=spec.binary_request_body(TensorsRequest),
)
async def put_tensors(request: Request) -> Response:
    """Keep tensors on a device, for later requests to name. The body is framed as for execute."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    body = Body(exchange)
    asked = await body.parse(TensorsRequest)
    free = asked.ids_to_free()
    holder = None if asked.beside is None else TensorRef.parse(asked.beside).holder
    most_rank = runtime.engine.limits.rank
    given = await exchange.offload_if(
        body.is_long, lambda deadline: _read_inputs(asked, most_rank, deadline)
    )
    device = runtime.placement.choose_device(asked.device)
    # This raises, before the tensors are read, if they are too large to reach the device.
    runtime.placement.fleet_for(device, sum(one.nbytes for one in given))
    raw = iter(await body.read_tensors([one for one in given if isinstance(one, Tensor)]))
    arrays = [next(raw) if isinstance(one, Tensor) else one for one in given]
    async with exchange.with_deadline() as deadline:
        everything = frozenset(range(len(arrays)))
        job = Job(None, arrays, device, deadline, everything, free, preferred_holder=holder)
        execution = await runtime.execute(job)
    place = {"device": execution.device, "worker": execution.worker}
    kept = [{"tensor": x.id, **describe_tensor(type_of(x)), **place} for x in execution.outputs]
    return json_response({"tensors": kept})


@router.get(
    _PATH,
    response_model=schemas.ExecuteAnswer,
    responses={**spec.BINARY_ANSWER, **spec.failures(404, 413, 422, 429, 500, 503, 504)},
    openapi_extra={"parameters": [_ID]},
)
async def get_tensor(request: Request) -> Response:
    """A kept tensor's value, as the one output of an execute answer."""
    exchange, tensor = Exchange.of(request), TensorRef.parse(request.path_params["id"])
    answer = Answer(exchange, [type_of(tensor)])
    exchange.reservation.add(tensor.nbytes + answer.json_bytes)
    async with exchange.with_deadline() as deadline:
        execution = await exchange.runtime.execute(Job(None, [tensor], tensor.device, deadline))
    return await answer.response_for(execution)


@router.delete(
    _PATH,
    status_code=204,
    responses=spec.failures(404, 429, 500, 503, 504),
    openapi_extra={"parameters": [_ID]},
)
async def delete_tensor(request: Request) -> Response:
    """Free a kept tensor. Requests that are already using it finish."""
    exchange, tensor = Exchange.of(request), TensorRef.parse(request.path_params["id"])
    async with exchange.with_deadline() as deadline:
        job = Job(None, [tensor], tensor.device, deadline, free=[tensor.id], only_frees=True)
        await exchange.runtime.execute(job)
    return Response(status_code=204)


def _read_inputs(asked: TensorsRequest, most_rank: int, deadline: Deadline) -> list[Array | Tensor]:
    """Each input's array or, if its bytes follow the JSON, its type."""
    inputs: list[Array | Tensor] = []
    for position, given in enumerate(asked.inputs):
        place = f"inputs[{position}]"
        if (name := given.dtype or asked.dtype) is None:
            raise ProgramError(f'{place} needs a "dtype", such as "float32"')
        dtype = parse_dtype(name)
        takes_default = given.shape is None and (not given.has_data or is_list(given.data))
        shape = as_shape(asked.shape if takes_default else given.shape)
        if len(shape or ()) > most_rank:
            raise LimitError(f"{place} has {len(shape or ())} axes, and the limit is {most_rank}")
        check_addressable(shape or (), dtype.itemsize)
        if given.has_data:
            inputs.append(
                read_array(given.data, dtype, shape, f"{place}.data", most_rank, deadline)
            )
            given.data = None  # This frees the JSON, which is larger than the array.
        elif shape is None:
            raise ProgramError(f'{place} needs "data", or a "shape" in a binary request')
        else:
            inputs.append(Tensor(dtype, shape))
    return inputs
