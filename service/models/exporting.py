"""An export request's answer: a library's folder, as a zip that is the same every time."""

import stat
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

from compiler.errors import ProgramError, ValuesNeeded, quoted
from compiler.export.library import CPU, Export, Library, export
from compiler.frontend.operands import input_names
from compiler.request import Limits, Operand, Program, Request, parse_precision
from kernelmill.wire import raw_bytes
from service.executor.compilation import Compiler
from service.executor.deciding import Undecided, decided
from service.executor.weights import Weight
from service.models.model import Model
from service.system.deadline import Deadline

DEFAULT_NAME = "kernel"

# This stands for a named size until the exporter tries its own values.
_ANY_SIZE = 2


def write_export(
    body: Mapping[str, Any],
    model: Model | None,
    file: IO[bytes],
    compiler: Compiler,
    limits: Limits,
    deadline: Deadline,
) -> None:
    """Write the zip to `file`. `body` is as /v1/export takes it, with no null fields."""
    request = _model_request(body, model) if model else _program_request(body, limits)
    weights = model.weights if model else ()
    by_position = dict(enumerate(weights, len(request.operands) - len(weights)))
    what = Export(
        request,
        body.get("name", DEFAULT_NAME),
        tuple(body.get("targets", [CPU])),
        limits.for_models() if model else limits,
        tuple(model.output_names if model else ()),
    )
    while True:
        try:
            library = compiler.call(export, what, deadline)
            break
        except ValuesNeeded as needed:
            what = what._replace(request=decided(Undecided.of(what.request, needed), by_position))
    _write_zip(library, by_position, file, deadline)


def _operand(name: str | None, dtype: str | None, shape: Sequence[int | str] | None) -> Operand:
    if shape is None:
        raise ProgramError(
            f"{f'input {quoted(name)}' if name else 'each input'} needs a shape, in which a size "
            'that varies is a name, as in ["N", 512]'
        )
    if digits := [size for size in shape if isinstance(size, str) and not size[:1].isidentifier()]:
        raise ProgramError(f"the size {quoted(digits[0])} is neither a number nor a name")
    names = tuple(size if isinstance(size, str) else None for size in shape)
    sizes = tuple(_ANY_SIZE if isinstance(size, str) else size for size in shape)
    return Operand(name, dtype, sizes, size_names=names)


def _program_request(body: Mapping[str, Any], limits: Limits) -> Request:
    program = Program.of(body.get("op"), body.get("expr"), body.get("attrs"))
    inputs = body.get("inputs") or [{"name": name} for name in input_names(program, limits)]
    operands = [
        _operand(one.get("name"), one.get("dtype"), one.get("shape", body.get("shape")))
        for one in inputs
    ]
    return Request(
        program,
        tuple(operands),
        body.get("dtype"),
        precision=parse_precision(body.get("precision")),
    )


def _model_request(body: Mapping[str, Any], model: Model) -> Request:
    """The request has the model's named sizes, except where the body gives an input's shape."""
    inputs = body.get("inputs", [])
    places = model.positions([one.get("name") for one in inputs]) if inputs else []
    given, operands = dict(zip(places, inputs, strict=True)), []
    for at, spec in enumerate(model.signature.inputs):
        one, sizes = given.get(at, {}), enumerate(spec.shape or ())
        declared = [f"{spec.name}_{axis}" if size is None else size for axis, size in sizes]
        declared = [
            f"n{x}" if isinstance(x, str) and not x[:1].isidentifier() else x for x in declared
        ]
        operand = _operand(spec.name, one.get("dtype"), one.get("shape", declared))
        if any(
            name and isinstance(size, int)
            for name, size in zip(operand.size_names, declared, strict=False)
        ):
            raise ProgramError(f"input {quoted(spec.name)} must have the shape {declared}")
        operands.append(operand)
    request = model.request(operands, precision=body.get("precision"))
    named = [
        checked._replace(size_names=own.size_names)
        for checked, own in zip(request.operands, operands, strict=False)
    ]
    return request._replace(operands=(*named, *request.operands[len(named) :]))


def _write_zip(
    library: Library, weights: Mapping[int, Weight], file: IO[bytes], deadline: Deadline
) -> None:
    def entry(name: str, method: int) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(name)
        info.compress_type, info.external_attr = method, (stat.S_IFREG | 0o644) << 16
        return info

    with zipfile.ZipFile(file, "w") as archive:
        for name, content in library.files.items():
            if name != library.weights_file:
                archive.writestr(entry(name, zipfile.ZIP_DEFLATED), content)
                continue
            with archive.open(entry(name, zipfile.ZIP_STORED), "w", force_zip64=True) as packed:
                packed.write(content)
                written = 0
                for position, offset in library.weight_offsets.items():
                    deadline.check()
                    written += packed.write(bytes(offset - written))
                    written += packed.write(raw_bytes(weights[position].value()))
