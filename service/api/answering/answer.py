"""An execution's answer, as JSON or in the binary framing, whichever the request accepts."""

from collections.abc import Collection, Sequence
from typing import Any

from starlette.responses import Response

from compiler.plan import Tensor
from kernelmill import wire
from service.api.answering import json_output
from service.api.answering.responses import ChunksResponse, json_text_response
from service.api.exchange import Exchange
from service.engine import Execution
from service.engine.answers import describe_outputs, rounded
from service.models.model import Model
from service.scheduling.jobs import type_of
from service.scheduling.references import TensorRef

_ASK_FOR_BINARY = f"the header Accept: {wire.MEDIA_TYPE}"


class Answer:
    def __init__(
        self,
        exchange: Exchange,
        outputs: Sequence[Tensor],
        keep: Collection[int] = (),
        model: Model | None = None,
    ) -> None:
        """Make this before any work: it refuses outputs that would be too long as JSON."""
        self._exchange = exchange
        self._names = model.output_names if model else ()
        self._model = {"model": model.reference} if model else {}
        self._limit_bytes = exchange.runtime.settings.max_json_bytes
        self._as_json = not _accepts_binary(exchange.headers.get(b"accept", b""))
        sent = [output for position, output in enumerate(outputs) if position not in keep]
        self.json_bytes = (
            json_output.checked_size(sent, self._limit_bytes, _ASK_FOR_BINARY)
            if self._as_json
            else 0
        )

    async def response_for(self, execution: Execution) -> Response:
        types = describe_outputs(list(map(type_of, execution.outputs)), self._names)
        outputs = [
            (fields | {"tensor": value.id}, None) if type(value) is TensorRef else (fields, value)
            for fields, value in zip(types, execution.outputs, strict=True)
        ]
        summary: dict[str, Any] = {
            **self._model,
            "device": execution.device,
            "worker": execution.worker,
            "kernel": execution.kernel,
            "cached": execution.cached,
            "timings_ms": {**rounded(execution.timings_ms), "total": self._exchange.elapsed_ms},
        }
        if execution.profile is not None:
            summary["profile"] = execution.profile.as_json()
        if execution.batch_size > 1:
            summary["batch_size"] = execution.batch_size
        if not self._as_json:
            header = {"outputs": [fields for fields, _ in outputs], **summary}
            frame = wire.Frame(header, [array for _, array in outputs if array is not None])
            return ChunksResponse(frame, frame.http_headers)
        # The size is checked again, as data may have decided it.
        sent = [type_of(array) for _, array in outputs if array is not None]
        json_bytes = json_output.checked_size(sent, self._limit_bytes, _ASK_FOR_BINARY)
        text = await self._exchange.offload_if(
            json_bytes > json_output.INLINE_BYTES,
            lambda deadline: json_output.encode_answer(
                outputs, summary, self._limit_bytes, deadline
            ),
        )
        return json_text_response(text)


def _accepts_binary(accept: bytes) -> bool:
    """Whether the header names the binary type and likes it at least as much as JSON."""
    weights = {}
    for choice in accept.lower().replace(b" ", b"").split(b","):
        weight = choice.partition(b";q=")[2].partition(b";")[0] or b"1"
        weights[choice.partition(b";")[0]] = weight.rstrip(b"0.")  # Weights then sort as text.
    binary = weights.get(wire.MEDIA_TYPE.encode(), b"")
    return bool(binary) and binary >= weights.get(b"application/json", b"")
