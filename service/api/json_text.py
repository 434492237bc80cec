"""JSON text to Python values, losing nothing on the way."""

import json
import re
from typing import Any

from starlette.exceptions import HTTPException

from compiler.errors import quoted

_MOST_FIELDS = 64
# As words they stay apart from a number such as 1e999, which also parses to infinity.
_CONSTANTS = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}
_WHOLE_MINUS_ZERO = re.compile(r"-0[\s,\]}]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > _MOST_FIELDS:
        raise HTTPException(422, f"no object in a request has as many as {len(pairs):,} fields")
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise HTTPException(422, f"the field {quoted(max(names, key=names.count))} is given twice")
    return fields


def _decoder(parse_int: Any) -> json.JSONDecoder:
    return json.JSONDecoder(
        object_pairs_hook=_object, parse_constant=_CONSTANTS.__getitem__, parse_int=parse_int
    )


_PLAIN = _decoder(int)
# Go and jq print a negative zero as -0. Looking at each integer is slow, so only such text pays.
_KEEPING_MINUS_ZERO = _decoder(lambda digits: -0.0 if digits == "-0" else int(digits))


def parse_json(body: bytes) -> Any:
    try:
        text = body.decode(json.detect_encoding(body))
        return (_KEEPING_MINUS_ZERO if _WHOLE_MINUS_ZERO.search(text) else _PLAIN).decode(text)
    except json.JSONDecodeError as error:
        found = (
            quoted(error.doc[error.pos : error.pos + 20]) if error.doc[error.pos :] else "the end"
        )
        cause = f"{error.msg}: line {error.lineno}, column {error.colno}, at {found}"
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not {error.encoding.upper()}; save the file as UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError:
        cause = "an integer has thousands of digits"
    raise HTTPException(400, f"the body is not valid JSON: {cause}")
