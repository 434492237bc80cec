"""Reading a body within the limits: JSON alone, or JSON followed by raw tensors."""

from collections.abc import Sequence
from typing import TypeVar

from starlette.exceptions import HTTPException

from compiler.plan import Tensor
from kernelmill import wire
from kernelmill.arrays import Array
from service.api.exchange import Exchange
from service.api.reading.requests import JsonBody
from service.devices.buffers import pool
from service.errors import TooLargeError

Asked = TypeVar("Asked", bound=JsonBody)

# JSON this short is parsed in about a millisecond at most, on the event loop.
_INLINE_JSON_BYTES = 2048
# While it is parsed, JSON takes up to this many times its size: as bytes, text and arrays.
_PARSED_JSON_FACTOR = 16
# Memory is reserved just ahead of the bytes that arrive, in steps between these sizes.
_SMALLEST_STEP, _LARGEST_STEP = 2**16, 2**24
_HEADER_LENGTH = wire.HEADER_LENGTH.lower().encode()
_USE_BINARY = f"the binary framing ({wire.MEDIA_TYPE}), as the Python client does"


class Body:
    """One request's body. Its JSON is parsed first, and its tensors are read afterwards.

    Sizes are checked as declared and again as they arrive, as a chunked body declares none. Only
    what has arrived counts against the budget, so declaring a size holds up no one.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._settings = exchange.runtime.settings
        exchange.refuse_compression()
        self._length = exchange.content_length()
        self._json_length = _json_length(exchange)
        self._unread: bytes | memoryview = b""
        self.has_ended = False  # Whether the tensors have been read.
        self.is_long = False  # Whether the JSON is too long to work through on the event loop.

    async def parse(self, schema: type[Asked], if_empty: bytes = b"") -> Asked:
        text = await self._read_json() or bytearray(if_empty)
        self.is_long = len(text) > _INLINE_JSON_BYTES
        limits = self._exchange.runtime.engine.limits
        return await self._exchange.offload_if(
            self.is_long, lambda deadline: schema.parse(text, limits, deadline)
        )

    async def parse_alone(self, schema: type[Asked]) -> Asked:
        """As `parse`, for a route that takes no tensors after the JSON."""
        asked = await self.parse(schema)
        await self.read_tensors([])
        return asked

    async def _read_json(self) -> bytearray:
        if self._json_length is None:
            self._check_json_size(self._length or 0)
            text = await self._read_text(self._settings.max_json_bytes + 1)
            self._check_json_size(len(text))
        else:
            self._check_binary_size(self._length or 0)
            if self._length is not None and self._json_length > self._length:
                raise HTTPException(400, f"{wire.HEADER_LENGTH} is more than the body's length")
            self._check_json_size(self._json_length)
            text = await self._read_text(self._json_length)
            if len(text) < self._json_length:
                raise HTTPException(400, f"the body is shorter than {wire.HEADER_LENGTH} says")
        self._exchange.reservation.add(len(text) * (_PARSED_JSON_FACTOR - 1))
        return text

    async def read_tensors(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Read the rest of the body, which must hold exactly these tensors."""
        self.has_ended = True
        if not tensors and self._json_length is None:
            return []
        needed = sum(tensor.nbytes for tensor in tensors)
        if self._json_length is None:
            if needed:
                raise HTTPException(
                    422, f'an input has no "data": add it, or send the bytes with {_USE_BINARY}'
                )
        else:
            self._check_binary_size(self._json_length + needed)
            if self._length not in (None, self._json_length + needed):
                raise _mismatch(tensors, f"{(self._length or 0) - self._json_length:,}")
        self._exchange.reservation.check(needed)
        arrays = pool.allocate_for(tensors)
        if missing := await self._fill([wire.raw_bytes(array) for array in arrays]):
            raise _mismatch(tensors, f"{needed - missing:,}")
        if self._unread or await self._exchange.next_chunk():
            raise _mismatch(tensors, "more")
        return arrays

    async def _read_text(self, most_bytes: int) -> bytearray:
        text = bytearray()
        while len(text) < most_bytes and (chunk := memoryview(await self._exchange.next_chunk())):
            taken = min(len(chunk), most_bytes - len(text))
            self._exchange.reservation.add(taken)
            text += chunk[:taken]
            self._unread = chunk[taken:]
        return text

    async def _fill(self, buffers: Sequence[memoryview]) -> int:
        """Read into the buffers. Returns how many bytes the body was short by."""
        filled = 0
        for rest in buffers:
            while rest:
                step = rest[: min(max(filled, _SMALLEST_STEP), _LARGEST_STEP)]
                self._exchange.reservation.add(len(step))
                filler = wire.Filler([step])
                self._unread = filler.feed(self._unread) or await self._exchange.fill(filler)
                filled += len(step) - filler.missing_bytes
                if filler.missing_bytes:
                    return sum(map(len, buffers)) - filled
                rest = rest[len(step) :]
        return 0

    def _check_json_size(self, size: int) -> None:
        if size > self._settings.max_json_bytes:
            raise TooLargeError(
                f"the JSON is over the limit of {self._settings.max_json_bytes:,} bytes; "
                f"send large tensors with {_USE_BINARY}"
            )
        self._exchange.reservation.check(size * _PARSED_JSON_FACTOR)

    def _check_binary_size(self, size: int) -> None:
        if size > self._settings.max_binary_bytes:
            raise TooLargeError(
                f"the body takes {size:,} bytes, and the limit is "
                f"{self._settings.max_binary_bytes:,}; split the inputs over several requests"
            )


def _json_length(exchange: Exchange) -> int | None:
    """The size of a binary body's JSON, or None for a body that is all JSON.

    Any other content type is taken for JSON, because `curl -d` labels its body a form.
    """
    stated = exchange.headers.get(_HEADER_LENGTH)
    content_type = exchange.headers.get(b"content-type", b"").lower()
    if stated is None and not content_type.startswith(wire.MEDIA_TYPE.encode()):
        return None
    if stated is None or not stated.isdigit() or len(stated) > 18:
        raise HTTPException(
            400, f"a binary body needs the header {wire.HEADER_LENGTH}: its JSON's size in bytes"
        )
    return int(stated)


def _mismatch(tensors: Sequence[Tensor], found: str) -> HTTPException:
    each = ", ".join(f"{one.dtype} {list(one.shape or ())}" for one in tensors) or "none"
    needed = sum(tensor.nbytes for tensor in tensors)
    return HTTPException(
        422,
        f'the inputs with no "data" ({each}) take {needed:,} bytes after the JSON, '
        f"but the body has {found}",
    )
