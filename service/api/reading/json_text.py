"""JSON text to Python values, losing nothing on the way.

One call to the C decoder holds the interpreter's lock throughout, and lists take up to 46 times
the memory of their text. So in a long body each `data` stays text, to be decoded in blocks.
"""

import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from compiler.errors import LimitError, quoted
from kernelmill.arrays import Array
from service.system.deadline import Deadline

BLOCK_CHARACTERS = 2**16

_MOST_FIELDS = 64
# These become strings, to tell them from a number such as 1e999, which parses to infinity too.
_CONSTANTS = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}
_WHOLE_MINUS_ZERO = re.compile(r"-0[\s,\]}]")
_AFTER_DATA_KEY = re.compile(r'"data"\s*:\s*\[\Z')
_SPACE = re.compile(r"[ \t\r\n]*")

_Scanner = Callable[[str, int], tuple[Any, int]]


def parse_json(body: bytes | bytearray, most_besides_data: int, deadline: Deadline) -> Any:
    """Decode a body. If it is longer than a block, each list under a key `data` is a ListText."""
    try:
        text = body.decode(json.detect_encoding(body))
        if len(text) <= BLOCK_CHARACTERS:
            return _decode(text)
        return _OutlineDecoder(most_besides_data, deadline).decode(text)
    except (ValueError, RecursionError) as error:
        raise _refusal(error) from None


class ListText:
    """A JSON list that is not decoded yet: `text[start:end]`, with its brackets."""

    def __init__(self, text: str, start: int, deadline: Deadline) -> None:
        self._text = text
        self._start = start
        self.end = self._find_end(deadline)

    def __repr__(self) -> str:
        return self._text[self._start : min(self.end, self._start + 100)]

    def blocks(self, deadline: Deadline) -> Iterator["list[Any] | ListText"]:
        """Lists of consecutive items, and on its own each item that is longer than a block."""
        text, position, last = self._text, self._start + 1, self.end - 1
        try:
            while position <= last:
                deadline.check()
                first = _after_space(text, position)
                cut = self._end_of_block(first)
                if cut is None:
                    yield (item := ListText(text, first, deadline))
                    cut = _after_space(text, item.end)
                    if cut != last and text[cut] != ",":
                        raise json.JSONDecodeError("Expecting ',' delimiter", text, cut)
                elif text[first] == "," or (first == last and position > self._start + 1):
                    raise json.JSONDecodeError("Expecting value", text, first)
                else:
                    try:
                        items = _decode(f"[{text[first:cut]}]")
                    except json.JSONDecodeError as error:
                        raise json.JSONDecodeError(error.msg, text, first + error.pos - 1) from None
                    yield items
                position = cut + 1
        except (ValueError, RecursionError) as error:
            raise _refusal(error) from None

    def _end_of_block(self, start: int) -> int | None:
        """The comma or bracket after a block's last item; None if its first is a long list."""
        text, last = self._text, self.end - 1
        if start + BLOCK_CHARACTERS >= last:
            return last
        characters, depths = _depths(text[start : start + BLOCK_CHARACTERS])
        commas = np.flatnonzero((characters == ord(",")) & (depths == 0))
        if len(commas):
            return start + int(commas[-1])
        if text[start] == "[":
            return None
        comma = text.find(",", start + BLOCK_CHARACTERS, last)
        return last if comma < 0 else comma

    def _find_end(self, deadline: Deadline) -> int:
        depth = 1
        for start in range(self._start + 1, len(self._text), BLOCK_CHARACTERS):
            deadline.check()
            block = self._text[start : start + BLOCK_CHARACTERS]
            if "]" in block or "[" in block:
                _, depths = _depths(block)
                if depths.min() <= -depth:
                    return start + int(np.argmax(depths == -depth)) + 1
                depth += int(depths[-1])
        raise json.JSONDecodeError("Unterminated list starting at", self._text, self._start)


class _OutlineDecoder(json.JSONDecoder):
    """The standard library's decoder in its Python form, which lets other threads run."""

    def __init__(self, most_besides_data: int, deadline: Deadline) -> None:
        super().__init__(**_HOOKS, parse_int=_keep_minus_zero)
        self._most = most_besides_data
        self._deadline = deadline
        self._data_characters = 0
        self.parse_array, self.parse_object = self._parse_list, self._parse_object
        self.scan_once = self._bounded(json.scanner.py_make_scanner(self))  # type: ignore[attr-defined]

    def _parse_list(self, at: tuple[str, int], scan: _Scanner) -> Any:
        text, inside = at
        if not _AFTER_DATA_KEY.search(text, max(0, inside - 256), inside):
            return json.decoder.JSONArray(at, self._bounded(scan))  # type: ignore[attr-defined]
        data = ListText(text, inside - 1, self._deadline)
        self._data_characters += data.end - inside
        return data, data.end

    def _parse_object(self, at: tuple[str, int], strict: bool, scan: _Scanner, *hooks: Any) -> Any:
        return json.decoder.JSONObject(at, strict, self._bounded(scan), *hooks)  # type: ignore[attr-defined]

    def _bounded(self, scan: _Scanner) -> _Scanner:
        def bounded_scan(text: str, start: int) -> tuple[Any, int]:
            self._deadline.check()
            value, end = scan(text, start)
            if end - self._data_characters > self._most:
                raise LimitError(
                    f'apart from the inputs\' "data", the JSON is over {self._most:,} characters'
                )
            return value, end

        return bounded_scan


def _depths(block: str) -> tuple[Array, Array]:
    """Each character's code, and how many more brackets have opened than closed after it."""
    characters = np.frombuffer(block.encode("ascii", "replace"), np.uint8)
    steps = (characters == ord("[")).view(np.int8) - (characters == ord("]")).view(np.int8)
    return characters, np.cumsum(steps, dtype=np.int32)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > _MOST_FIELDS:
        raise HTTPException(422, f"no object in a request has as many as {len(pairs):,} fields")
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise HTTPException(422, f"the field {quoted(max(names, key=names.count))} is given twice")
    return fields


def _keep_minus_zero(digits: str) -> int | float:
    """Parse an integer, but keep the sign of -0, which is how Go and jq print a negative zero."""
    return -0.0 if digits == "-0" else int(digits)


_HOOKS: dict[str, Any] = {"object_pairs_hook": _object, "parse_constant": _CONSTANTS.__getitem__}
_PLAIN = json.JSONDecoder(**_HOOKS)
# Looking at each integer is slow, so only text that has a -0 pays for it.
_KEEPING_MINUS_ZERO = json.JSONDecoder(**_HOOKS, parse_int=_keep_minus_zero)


def _decode(text: str) -> Any:
    return (_KEEPING_MINUS_ZERO if _WHOLE_MINUS_ZERO.search(text) else _PLAIN).decode(text)


def _refusal(error: Exception) -> Exception:
    match error:
        case LimitError():
            return error
        case json.JSONDecodeError():
            near = error.doc[error.pos : error.pos + 20]
            found = quoted(near) if near else "the end"
            cause = f"{error.msg}: line {error.lineno}, column {error.colno}, at {found}"
        case UnicodeDecodeError():
            cause = f"byte {error.start} is not {error.encoding.upper()}; save the file as UTF-8"
        case RecursionError():
            cause = "it is nested too deeply"
        case _:
            cause = "an integer has thousands of digits"
    return HTTPException(400, f"the body is not valid JSON: {cause}")
