"""A model's multipart form, streamed into a scratch folder."""

import asyncio
from pathlib import Path
from typing import IO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

from compiler.errors import LimitError, ProgramError, quoted
from compiler.request import parse_precision
from service.api.exchange import Exchange
from service.errors import TooLargeError
from service.model_store.importing import Upload
from service.models.declared_inputs import example_sizes, parse_declared
from service.models.formats import check_program_file
from service.models.weight_files import NamedFile

_BLOCK_BYTES = 2**21
_MOST_FILES = 4096
_MOST_TEXT_BYTES = 2**20
_TEXTS = ("inputs", "precision", "batching", "warm")
_EXAMPLE = "as in curl -X PUT -F program=@model.onnx"


class FormReader:
    """The constructor checks the headers, so that a refusal comes before the body is sent."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        exchange.refuse_compression()
        self._check_size(exchange.content_length() or 0)
        media_type, options = parse_options_header(exchange.headers.get(b"content-type"))
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise HTTPException(415, f"send a model as multipart/form-data, {_EXAMPLE}")
        self._boundary = options[b"boundary"]

    async def read_into(self, folder: Path) -> Upload:
        form = _Form(folder)
        try:
            parser = MultipartParser(self._boundary, form.callbacks())  # type: ignore[arg-type]
            size, block = 0, bytearray()
            while chunk := await self._exchange.next_chunk():
                self._check_size(size := size + len(chunk))
                if size <= _BLOCK_BYTES:  # Only one block and its copy are ever in memory.
                    self._exchange.reservation.add(2 * len(chunk))
                block += chunk
                if len(block) >= _BLOCK_BYTES:
                    await asyncio.to_thread(parser.write, bytes(block))
                    block.clear()
            await asyncio.to_thread(parser.write, bytes(block))
        except FormParserError as error:
            raise HTTPException(400, f"the body is not a valid multipart form: {error}") from None
        finally:
            form.close_file()
        return form.upload()

    def _check_size(self, size: int) -> None:
        if size > (most := self._exchange.runtime.settings.max_model_bytes):
            raise TooLargeError(f"the model is over the limit of {most:,} bytes")


class _Form:
    """The parser's callbacks. Files are numbered on disk, so no client's name enters a path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._program: NamedFile | None = None
        self._weights: list[NamedFile] = []
        # The fields that are not files. The last is the one being read.
        self._texts: dict[str, bytearray] = {}
        self._has_ended = False
        self._file: IO[bytes] | None = None
        self._header_name, self._disposition = bytearray(), bytearray()

    def callbacks(self) -> dict[str, object]:
        return {
            "on_part_begin": self._disposition.clear,
            "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
            "on_header_value": self._add_header_value,
            "on_header_end": self._header_name.clear,
            "on_headers_finished": self._begin_content,
            "on_part_data": self._add_content,
            "on_part_end": self.close_file,
            "on_end": self._end,
        }

    def close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def upload(self) -> Upload:
        if not self._has_ended:
            raise HTTPException(400, "the form is cut short: its last boundary is missing")
        if self._program is None:
            raise ProgramError(f'the form has no "program": send one {_EXAMPLE}')
        inputs, word = self._texts.get("inputs"), self._texts.get("precision", b"highest")
        declared = None if inputs is None else parse_declared(bytes(inputs))
        precision = parse_precision(word.decode(errors="replace"))
        warm, batching = bytes(self._texts.get("warm", b"[]")), self._texts.get("batching")
        allowed = None if batching is None else _parse_batching(batching.decode(errors="replace"))
        sizes = example_sizes(bytes(inputs or b"[]"))
        return Upload(self._program, self._weights, declared, precision, warm, allowed, sizes)

    def _add_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition += data[start:end]

    def _begin_content(self) -> None:
        _, options = parse_options_header(bytes(self._disposition))
        field, name = (options.get(x, b"").decode(errors="replace") for x in (b"name", b"filename"))
        if field not in ("program", "weights", *_TEXTS):
            raise ProgramError(
                f"the form has the field {quoted(field)}, not program, weights, "
                f"{', '.join(_TEXTS[:-1])} or {_TEXTS[-1]}"
            )
        if field in self._texts or (field == "program" and self._program):
            raise ProgramError(f'the form has "{field}" twice')
        if field in _TEXTS:
            self._texts[field] = bytearray()
            return
        if not name:
            raise ProgramError(
                f'"{field}" must be a file with a name: with curl, write {field}=@FILE'
            )
        if len(self._weights) >= _MOST_FILES:
            raise LimitError(f"the form is over the limit of {_MOST_FILES:,} files")
        if field == "program":
            check_program_file(name)
            file = self._program = NamedFile(name, self._folder / "program")
        else:
            file = NamedFile(name, self._folder / f"weights{len(self._weights)}")
            self._weights.append(file)
        self._file = file.path.open("xb")

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(memoryview(data)[start:end])
        elif self._texts:
            field, text = next(reversed(self._texts.items()))
            text += data[start:end]
            if len(text) > _MOST_TEXT_BYTES:
                raise LimitError(f'"{field}" is over the limit of {_MOST_TEXT_BYTES:,} bytes')

    def _end(self) -> None:
        self._has_ended = True


def _parse_batching(text: str) -> bool:
    if (word := text.strip().lower()) not in ("true", "false"):
        raise ProgramError(f'"batching" must be true or false, or be left out, not {quoted(text)}')
    return word == "true"
