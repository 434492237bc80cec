"""Reading a body within the limits: JSON alone, or JSON followed by raw tensors."""

from collections.abc import Sequence

from starlette.exceptions import HTTPException

from compiler.plan import Tensor
from kernelmill import wire
from kernelmill.arrays import Array
from service.api.exchange import Exchange
from service.buffers import pool
from service.errors import TooLargeError

# Once parsed, JSON takes up to this many times its size as Python objects.
_PARSED_JSON_FACTOR = 24
_HEADER_LENGTH = wire.HEADER_LENGTH.lower().encode()

# A request this short is parsed and planned in a few milliseconds at most, on the event loop.
INLINE_JSON_BYTES = 512
_USE_BINARY = f"the binary framing ({wire.MEDIA_TYPE}), as the Python client does"


class Body:
    """Sizes are checked as declared and again as they arrive, as a chunked body declares none."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._settings = exchange.runtime.settings
        headers = exchange.headers
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise HTTPException(415, "compressed bodies are not accepted; send it as it is")
        self._length = int(headers[b"content-length"]) if b"content-length" in headers else None
        self._json_length = _json_length(exchange)
        self._unread: bytes | memoryview = b""

    async def read_json(self) -> bytes:
        if self._json_length is None:
            return await self._read_to_end()
        self._check_binary_size(self._length or 0)
        if self._length is not None and self._json_length > self._length:
            raise HTTPException(400, f"{wire.HEADER_LENGTH} is more than the body's length")
        self._admit_json(self._json_length, self._json_length)
        text = bytearray(self._json_length)
        if await self._fill([memoryview(text)]):
            raise HTTPException(400, f"the body is shorter than {wire.HEADER_LENGTH} says")
        return bytes(text)

    async def read_tensors(self, tensors: Sequence[Tensor]) -> list[Array]:
        """The rest of the body, which must be exactly these. A short one never reaches a kernel."""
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
        self._exchange.reservation.add(needed)
        arrays = pool.allocate_for(tensors)
        if missing := await self._fill([wire.raw_bytes(array) for array in arrays]):
            raise _mismatch(tensors, f"{needed - missing:,}")
        if self._unread or await self._exchange.next_chunk():
            raise _mismatch(tensors, "more")
        return arrays

    async def _read_to_end(self) -> bytes:
        admitted = self._length or 0
        self._admit_json(admitted, admitted)
        text = bytearray()
        while chunk := await self._exchange.next_chunk():
            if (size := len(text) + len(chunk)) > admitted:
                self._admit_json(size, size - admitted)
                admitted = size
            text += chunk
        return bytes(text)

    async def _fill(self, buffers: Sequence[memoryview]) -> int:
        """Returns how many bytes the body was short by."""
        filler = wire.Filler(buffers)
        self._unread = filler.feed(self._unread) or await self._exchange.fill(filler)
        return filler.missing_bytes

    def _admit_json(self, size: int, added: int) -> None:
        if size > self._settings.max_json_bytes:
            raise TooLargeError(
                f"the JSON is over the limit of {self._settings.max_json_bytes:,} bytes; "
                f"send large tensors with {_USE_BINARY}"
            )
        self._exchange.reservation.add(added * _PARSED_JSON_FACTOR)

    def _check_binary_size(self, size: int) -> None:
        if size > self._settings.max_binary_bytes:
            raise TooLargeError(
                f"the body takes {size:,} bytes, and the limit is "
                f"{self._settings.max_binary_bytes:,}; split the inputs over several requests"
            )


def _json_length(exchange: Exchange) -> int | None:
    """None for a body that is all JSON, whatever it is labelled: `curl -d` calls it a form."""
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
