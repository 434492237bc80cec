"""Answers on the wire."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kernelmill import wire


def json_response(answer: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(answer), headers=headers, media_type="application/json")


class ChunksResponse(Response):
    """A body of known length, sent from its own memory no faster than the client reads it."""

    def __init__(self, chunks: Iterable[bytes | memoryview], headers: Mapping[str, str]) -> None:
        super().__init__(headers=headers)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            if len(chunk) == wire.CHUNK_BYTES:
                await asyncio.sleep(0)  # A client that keeps up would never make `send` wait.
        # This waits for the socket to drain, so the memory stays reserved while it is in use.
        await send({"type": "http.response.body"})


def long_json_response(answer: Mapping[str, Any], key: str) -> Response:
    """Print the list at `key` an item at a time, so that other threads can run meanwhile."""
    if not answer[key]:
        return json_response(answer)
    text = bytearray(to_json({name: x for name, x in answer.items() if name != key} | {key: []}))
    del text[-len("]}") :]
    for item in answer[key]:
        text += to_json(item) + b","
    text[-1:] = b"]}"
    return json_text_response(text)


def json_text_response(text: bytearray) -> Response:
    headers = {"Content-Type": "application/json", "Content-Length": str(len(text))}
    return ChunksResponse(wire.chunks_of(memoryview(text)), headers)
