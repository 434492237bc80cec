"""An execution's answer, as JSON or in the binary framing, whichever the request accepts."""

from collections.abc import Collection, Sequence

from starlette.responses import Response

from compiler.plan import Tensor
from kernelmill import wire
from service.api import json_output, spec
from service.api.exchange import Exchange
from service.api.responses import ChunksResponse, json_text_response
from service.engine import Execution
from service.engine.answers import Json, describe_tensor, rounded
from service.scheduling.references import TensorRef

BINARY = spec.content(wire.MEDIA_TYPE)
_FRAMING = {"description": "In a binary body, its JSON's size.", "schema": {"type": "integer"}}
FRAMING_PARAMETER = {"name": wire.HEADER_LENGTH, "in": "header", **_FRAMING}
BINARY_ANSWER: dict[int | str, Json] = {
    200: {"content": BINARY, "headers": {wire.HEADER_LENGTH: _FRAMING}}
}

_INLINE_ANSWER_BYTES = 2**16


class Answer:
    def __init__(
        self, exchange: Exchange, outputs: Sequence[Tensor], keep: Collection[int] = ()
    ) -> None:
        """It is made before any work, and refuses outputs that would be too long as JSON."""
        self._exchange = exchange
        self._outputs = outputs
        self._limit_bytes = exchange.runtime.settings.max_json_bytes
        self._as_json = not _accepts_binary(exchange.headers.get(b"accept", b""))
        sent = [output for position, output in enumerate(outputs) if position not in keep]
        self.json_bytes = json_output.admit(sent, self._limit_bytes) if self._as_json else 0

    async def of(self, execution: Execution) -> Response:
        described = [
            describe_tensor(output) | ({"tensor": value.id} if type(value) is TensorRef else {})
            for output, value in zip(self._outputs, execution.outputs, strict=True)
        ]
        arrays = [value for value in execution.outputs if type(value) is not TensorRef]
        summary = {
            "device": execution.device,
            "worker": execution.worker,
            "kernel": execution.kernel,
            "cached": execution.cached,
            "timings_ms": {**rounded(execution.timings_ms), "total": self._exchange.elapsed_ms},
        }
        if not self._as_json:
            frame = wire.Frame({"outputs": described, **summary}, arrays)
            return ChunksResponse(frame, frame.http_headers)
        text = await self._exchange.convert(
            self.json_bytes > _INLINE_ANSWER_BYTES,
            lambda end: json_output.encode_answer(
                described, arrays, summary, self._limit_bytes, end
            ),
        )
        return json_text_response(text)


def _accepts_binary(accept: bytes) -> bool:
    """Whether the header names the binary type and likes it at least as much as JSON."""
    weights = {}
    for choice in accept.lower().replace(b" ", b"").split(b","):
        weight = choice.partition(b";q=")[2].partition(b";")[0] or b"1"
        weights[choice.partition(b";")[0]] = weight.rstrip(b"0.")  # These now sort as text.
    binary = weights.get(wire.MEDIA_TYPE.encode(), b"")
    return bool(binary) and binary >= weights.get(b"application/json", b"")
