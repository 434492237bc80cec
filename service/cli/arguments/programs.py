"""A command's PROGRAM and the words after it, as a program, its inputs and its attributes."""

import ast
import contextlib
import json
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from compiler.errors import quoted
from compiler.request import Limits, Program
from kernelmill.bodies import Inputs, is_op, named, program_fields
from service.cli.arguments import array_files
from service.errors import UsageError

# Turns a word that is no array file into an input. It is also given the word's place, for errors,
# and the dtype that a list there has.
ReadValue = Callable[[str, str, str | None], object]


class Call(NamedTuple):
    program: str
    inputs: Inputs
    attrs: dict[str, object]


class _Word(NamedTuple):
    name: str | None
    value: str


# Reads a word as the input with this name or position.
_Read = Callable[[_Word, str | int], object]


def read_call(program: str, texts: list[str], dtype: str | None, read_value: ReadValue) -> Call:
    if program.startswith("@"):
        program = _read_text(Path(os.path.expanduser(program[1:])))
    elif Path(program).suffix and os.path.isfile(program):
        raise UsageError(
            f"the op or expression comes first, and {program} is a file; "
            f"if it holds an expression, write @{program}"
        )
    words = [_split(text) for text in texts]
    files = array_files.Reader(dtype)
    as_op = is_op(program, ()) and all(word.name != program.strip() for word in words)

    def read(word: _Word, name: str | int) -> object:
        if array_files.names_a_file(word.value):
            return files.array(word.value, word.name)
        is_list = word.value.lstrip().startswith("[")
        own = _own_dtypes(program, as_op).get(name) if is_list and dtype != "bool" else None
        return read_value(word.value, word.name or quoted(word.value), own or dtype)

    if as_op:
        return _op_call(program, words, files, read)
    return Call(program, _expression_inputs(program, words, files, read), {})


def data_inputs(call: Call) -> list[object]:
    """The inputs that a default dtype is for: those that are neither conditions nor indices."""
    own = _own_dtypes(call.program, is_op(call.program, call.inputs))
    return [x for at, (name, x) in enumerate(named(call.inputs)) if (name or at) not in own]


def _own_dtypes(program: str, as_op: bool) -> dict[str | int, str]:
    """The dtypes of the inputs that are conditions or indices, by name and an op's by position."""
    from compiler.frontend.operands import own_dtypes

    text = Program(program) if as_op else Program(None, program)
    own: dict[str | int, str] = {**own_dtypes(text, Limits().for_models())}  # type: ignore[dict-item]
    names = _operand_names(program) if as_op else ()
    return own | {at: own[name] for at, name in enumerate(names) if name in own}


def check_needs_no_inputs(call: Call) -> None:
    """Refuse a call that lacks its inputs. The service's error would name a request's fields."""
    from compiler.frontend.operands import input_names

    if needed := input_names(Program.of(**program_fields(*call)), Limits()):
        wanted = " ".join(f"{name}=VALUE" for name in needed)
        raise UsageError(f"there are no inputs: write {wanted}, with files, numbers or [lists]")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _split(text: str) -> _Word:
    name, equals, value = text.partition("=")
    if equals and name.strip().isidentifier() and not os.path.isfile(text):
        return _Word(_identifier(name.strip()), value)
    if text == "=":
        raise UsageError("write NAME=VALUE with no spaces around the =")
    return _Word(None, text)


def _identifier(text: str) -> str:
    """A name as Python reads it, so that é matches however a keyboard or a file spells it."""
    return unicodedata.normalize("NFKC", text)


def _op_call(op: str, words: list[_Word], files: array_files.Reader, read: _Read) -> Call:
    """As in a Python call, an operand may go by its name. Any other name is an attribute's."""
    by_position: list[object] = []
    by_name: dict[str, object] = {}
    attrs: dict[str, object] = {}
    for word in words:
        if word.name is None and array_files.is_archive(word.value):
            members = files.operands(word.value, _operand_names(op))
            if isinstance(members, list):
                by_position.extend(members)
            else:
                for name, array in members.items():
                    _add(by_name, name, array)
        elif word.name is None:
            by_position.append(read(word, len(by_position)))
        elif word.name in _operand_names(op):
            _add(by_name, word.name, read(word, word.name))
        elif array_files.names_a_file(word.value):
            raise UsageError(f"{op} has no operand {word.name!r}: {_signature(op)}")
        else:
            _add(attrs, word.name, _attribute(word.value))
    if by_name:
        rest = _operand_names(op)[len(by_position) :]
        if by_name.keys() != set(rest):
            raise UsageError(f"give each operand of {op} once: {_signature(op)}")
        by_position.extend(by_name[name] for name in rest)
    return Call(op, by_position, attrs)


def _operand_names(op: str) -> tuple[str, ...]:
    from compiler.frontend.names import find_op  # Slow to import, and seldom needed with --url.

    return find_op(op).inputs


def _signature(op: str) -> str:
    return f"it takes ({', '.join(_operand_names(op))})"


def _attribute(text: str) -> object:
    """A value as Python or JSON spells it, or else the text itself."""
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if _is_plain(value := parse(text.strip())):
                return value
    return text


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _expression_inputs(
    expr: str, words: list[_Word], files: array_files.Reader, read: _Read
) -> dict[str, object]:
    """An archive gives the arrays that the expression mentions, and x.npy may stand for x=x.npy."""
    mentioned = _mentioned(expr) if any(word.name is None for word in words) else set()
    inputs: dict[str, object] = {}
    for word in words:
        path, chosen = array_files.split_member(word.value)
        stem = Path(path).stem
        if word.name is None and array_files.is_archive(word.value):
            members = files.members(path, lambda name: _identifier(name) in mentioned, stem)
            for member, array in members.items():
                _add(inputs, _identifier(member), array)
            continue
        name = word.name or _identifier(Path(chosen).stem if chosen else stem)
        if not word.name and not (name in mentioned and array_files.names_a_file(word.value)):
            raise UsageError(
                f"{quoted(word.value)} has no name: an expression is one argument, in quotes, "
                "and each of its inputs is NAME=VALUE"
            )
        _add(inputs, name, read(word, name))
    return inputs


def _mentioned(expr: str) -> set[str]:
    """The names that an input may have, including constants such as `e` and optional parameters."""
    from compiler.frontend.operands import input_names

    return set(input_names(Program(None, expr), Limits().for_models(), optional=True))


def _add(values: dict[str, object], name: str, value: object) -> None:
    if name in values:
        raise UsageError(f"{name!r} is given twice")
    values[name] = value
