"""Parsing a model while its weights stay where they are: protobuf's parser would copy them."""

from typing import NamedTuple, TypeVar

import onnx
from google.protobuf.message import DecodeError, Message

from compiler.errors import LimitError, ProgramError

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# This is far more than a graph within the limits has, and few enough to step through in a second.
_MOST_FIELDS = 2**20

Parsed = TypeVar("Parsed", bound=Message)


class Initializer(NamedTuple):
    """A tensor whose `raw_data`, if it has any, is a separate view of the file."""

    tensor: onnx.TensorProto
    raw: memoryview | None = None


def parse_model(file: memoryview) -> tuple[onnx.ModelProto, list[Initializer]]:
    """The model without its main graph's initializers, and then those initializers."""
    model, graphs = _parse(onnx.ModelProto, file, onnx.ModelProto.GRAPH_FIELD_NUMBER)
    if len(graphs) != 1 or not model.ir_version:
        raise _damaged("it holds no graph with a version")
    graph, tensors = _parse(onnx.GraphProto, graphs[0], onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
    model.graph.CopyFrom(graph)
    parts = [_parse(onnx.TensorProto, x, onnx.TensorProto.RAW_DATA_FIELD_NUMBER) for x in tensors]
    return model, [Initializer(tensor, *raw[-1:]) for tensor, raw in parts]


def _parse(kind: type[Parsed], data: memoryview, apart: int) -> tuple[Parsed, list[memoryview]]:
    """Parses a message but for its fields numbered `apart`, whose bytes are returned as views."""
    rest, found, kept_from, at = [], [], 0, 0
    for _ in range(_MOST_FIELDS):
        if at == len(data):
            break
        start = at
        key, at = _varint(data, at)
        if key & 7 == _DELIMITED:
            length, at = _varint(data, at)
        elif key & 7 == _VARINT:
            length = _varint(data, at)[1] - at
        elif key & 7 in (_FIXED64, _FIXED32):
            length = 8 if key & 7 == _FIXED64 else 4
        else:
            raise _damaged("it is not protobuf")
        if (at := at + length) > len(data):
            raise _damaged(f"it ends {at - len(data):,} bytes early")
        if key == apart << 3 | _DELIMITED:
            rest.append(data[kept_from:start])
            found.append(data[at - length : at])
            kept_from = at
    else:
        raise LimitError(f"a {kind.__name__} is over the limit of {_MOST_FIELDS:,} entries")
    try:
        return kind.FromString(b"".join([*rest, data[kept_from:]])), found
    except DecodeError:
        raise _damaged(f"a {kind.__name__} in it cannot be parsed") from None


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """A number of up to ten bytes, and where it ends."""
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise _damaged("it ends early, or is not protobuf")


def _damaged(why: str) -> ProgramError:
    return ProgramError(f"the file is truncated, damaged or not an ONNX model: {why}")
