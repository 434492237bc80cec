"""`kernelmill export`, which writes a program as a C library's folder."""

import io
import itertools
import os
import re
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from compiler.errors import quoted
from service.cli.commands.compile import Dtype
from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import Precision, Program, Weights, option
from service.cli.output.library_folder import write_library
from service.errors import UsageError

if TYPE_CHECKING:
    from kernelmill.bodies import TensorType

_SIZE = re.compile(r"[0-9]{1,30}|[A-Za-z]\w*", re.ASCII)


def export(
    program: Program,
    output: Annotated[Path, option("output", "The folder to write the library to.", "DIR", "-o")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="[NAME=]DTYPE:SHAPE, where a size that varies is a name, as in x=float32:Nx512. "
            "An op's attributes are NAME=VALUE.",
            show_default=False,
        ),
    ] = None,
    name: Annotated[str, option("name", "The start of the library's C names.", "NAME")] = "kernel",
    target: Annotated[str, option("target", "cpu, or GPUs such as sm_80,sm_90.", "LIST")] = "cpu",
    dtype: Dtype = None,
    shape: Annotated[
        str | None, option("shape", "For each input that gives none.", "Nx512")
    ] = None,
    precision: Precision = None,
    weights: Weights = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Write an op, an expression or a model as a C library for any size.

    \b
    kernelmill export "softmax(x * s)" x=float32:Nx512 s=float32:scalar --name softmax -o out
    kernelmill export model.onnx --name model --target sm_80,sm_90 -o out
    """
    from kernelmill.bodies import TensorType
    from service.cli.arguments.models import open_call

    folder = Path(os.path.expanduser(output))
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"-o names a folder for the library, but {folder} is a file")
    defaults = TensorType(dtype, None if shape is None else _read_shape(shape))
    with (
        open_mill(url, api_key) as mill,
        open_call(
            mill, program, inputs or [], weights or [], defaults, lambda text, *_: _read_type(text)
        ) as (subject, types, attrs),
    ):
        if not isinstance(subject, str):
            types = dict.fromkeys(subject.inputs, TensorType()) | types
        options = {
            "dtype": dtype,
            "shape": defaults.shape,
            "attrs": attrs,
            "precision": precision and precision.lower(),
        }
        archive = mill.export(subject, types, name=name, targets=[target], **options)
    replaced = write_library(zipfile.ZipFile(io.BytesIO(archive)), folder, name)
    done = "replaced the earlier" if replaced else "wrote"
    print(f"{done} {folder / name}.h and its sources; build them with: make -C {folder}")


def _read_type(text: str) -> "TensorType":
    """DTYPE:SHAPE, or either alone."""
    from compiler.dtypes import parse_dtype
    from compiler.errors import ProgramError
    from kernelmill.bodies import TensorType

    dtype, colon, shape = text.partition(":")
    if colon:
        return TensorType(dtype.strip(), _read_shape(shape))
    try:
        return TensorType(parse_dtype(text).name)
    except ProgramError:
        if re.fullmatch(r"\s*[a-z]+\d*\s*", text) and not re.search(r"^\s*scalar|x\d", text):
            raise
        return TensorType(None, _read_shape(text))


def _read_shape(text: str) -> tuple[int | str, ...]:
    """Sizes between commas, or between x's where no name could hold one."""
    inside = text.strip().removeprefix("(").removeprefix("[").removesuffix(")").removesuffix("]")
    if inside.lower() == "scalar" or (text.strip() and not inside.strip()):
        return ()
    has_commas = "," in inside
    words = re.split("," if has_commas else r"[x\u00d7]|(?<=\d)X(?=\d)", inside.removesuffix(","))
    words = [word.strip() for word in words]
    pairs = [] if has_commas else itertools.pairwise(words)
    is_ambiguous = any(
        re.fullmatch(r"\D*[a-z]x[a-z]\w*", "x".join(x)) and len("".join(x)) > 2 for x in pairs
    )
    if is_ambiguous or not all(map(_SIZE.fullmatch, words)):
        raise UsageError(
            f"{quoted(text)} is not a shape, or is ambiguous: write Nx512 or scalar, or use commas "
            "between names, as in batch,max_length,384"
        )
    return tuple(int(word) if word.isdecimal() else word for word in words)
