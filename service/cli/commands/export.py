"""`kernelmill export`, which writes a program as a C library's folder."""

import io
import os
import zipfile
from pathlib import Path
from typing import Annotated

import typer

from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import Dtype, Precision, ProgramArgument, Weights, option
from service.cli.output.library_folder import write_library
from service.errors import UsageError


def export(
    program: ProgramArgument,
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
    from service.cli.arguments.tensor_types import read_varying_shape, read_varying_type

    folder = Path(os.path.expanduser(output))
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"-o names a folder for the library, but {folder} is a file")
    defaults = TensorType(dtype, None if shape is None else read_varying_shape(shape))
    with (
        open_mill(url, api_key) as mill,
        open_call(
            mill,
            program,
            inputs or [],
            weights or [],
            defaults,
            lambda text, *_: read_varying_type(text),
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
