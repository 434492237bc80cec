"""Arrays as JSON text, a block at a time, so that no whole array is ever held as Python objects."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from pydantic_core import to_json

from compiler.errors import LimitError
from compiler.plan import Tensor
from compiler.request import Shape
from kernelmill import wire
from kernelmill.arrays import Array
from service.engine.answers import Json
from service.system.deadline import Deadline

# An answer of up to this size is printed on the event loop.
INLINE_BYTES = 2**16

_BLOCK_ITEMS = 2**15
# The bytes that one value and its comma can take.
_FEWEST_BYTES = {"bool": 5, "signed": 2, "unsigned": 2, "float": 4, "complex": 10}
_MOST_BYTES = 26


def checked_size(outputs: Sequence[Tensor], limit_bytes: int, fix: str) -> int:
    """The most bytes that the outputs may take as JSON. Raises if they cannot fit the limit.

    `fix` is what a client sends to get the outputs as bytes.
    """
    fewest = most = 0
    for output in outputs:
        shape = output.shape or ()
        punctuation = 2 * sum(math.prod(shape[:axis]) for axis in range(len(shape)))
        if not output.varying:
            fewest += punctuation + math.prod(shape) * _FEWEST_BYTES[output.dtype.kind]
        numbers = math.prod(shape) * (2 if output.dtype.kind == "complex" else 1)
        most += 2 * punctuation + numbers * _MOST_BYTES
    if fewest > limit_bytes:
        raise _too_long(limit_bytes, f" with {fix}")
    return min(most, limit_bytes)


def encode_answer(
    outputs: Sequence[tuple[Json, Array | None]], rest: Json, limit_bytes: int, deadline: Deadline
) -> bytearray:
    """Print each output's fields, with its array as `data` if it has one, and then `rest`."""
    text = bytearray(b'{"outputs":[')
    for position, (fields, array) in enumerate(outputs):
        text += b"," * bool(position) + to_json(fields)[:-1]
        if array is not None:
            text += b',"data":'
            for piece in _pieces(array):
                deadline.check()
                text += piece
                if len(text) > limit_bytes:
                    raise _too_long(limit_bytes, f", as {wire.MEDIA_TYPE}")
        text += b"}"
    text += b"]," + to_json(rest)[1:]
    return text


def _pieces(array: Array) -> Iterator[bytes]:
    if _items(array.shape) <= _BLOCK_ITEMS:
        yield _block(array)
        return
    rows = _BLOCK_ITEMS // _items(array.shape[1:])
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        yield from [_block(array[start : start + rows])[1:-1]] if rows else _pieces(array[start])
    yield b"]"


def _items(shape: Shape) -> int:
    """How many Python objects, values and lists, an array of this shape becomes."""
    return sum(math.prod(shape[:axis]) for axis in range(len(shape) + 1))


def _block(array: Array) -> bytes:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    text = to_json(array.tolist(), inf_nan_mode="strings")
    return text.replace(b"NaN", b"nan").replace(b"Infinity", b"inf")


def _too_long(limit_bytes: int, how: str) -> LimitError:
    return LimitError(
        f"as JSON the answer would be over the limit of {limit_bytes:,} bytes; ask for binary{how}"
    )
