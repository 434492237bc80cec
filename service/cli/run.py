"""`kernelmill run`."""

import functools
import os
from pathlib import Path
from typing import Annotated

import typer

from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import CacheDir, Program, Redis, option


def run(
    program: Program,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="[NAME=]VALUE, where VALUE is a .npy, .npz, .safetensors or .csv file, "
            "FILE:MEMBER, a number or a [list]. An op's attributes are NAME=VALUE too.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        list[Path] | None,
        option(
            "output",
            "A .npy for each output, or one .npz or .safetensors. Default: print.",
            "FILE",
            "-o",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        option("dtype", "For lists, CSV, lone numbers and bfloat16 .npy files.", "DTYPE"),
    ] = None,
    device: Annotated[
        str, option("device", "auto (the default: a GPU if there is one), cpu or gpu.", "DEVICE")
    ] = "auto",
    url: Url = None,
    api_key: ApiKey = None,
    redis: Redis = None,
    cache_dir: CacheDir = None,
) -> None:
    """Run an op or an expression.

    \b
    kernelmill run "exp(x) * y" x=a.npy y=2.5 -o out.npy
    kernelmill run Maximum a.npy b.npy
    kernelmill run Sum a.npy axis=0
    """
    from service.cli import outputs
    from service.cli.programs import check_needs_no_inputs, read_call
    from service.cli.values import check_dtype_applies, read_value

    paths = [Path(os.path.expanduser(path)) for path in output or ()]
    outputs.check_paths(paths)
    call = read_call(program, inputs or [], dtype, functools.partial(read_value, dtype=dtype))
    if not call.inputs:
        check_needs_no_inputs(call)
    check_dtype_applies(dtype, call.inputs)
    with open_mill(url, api_key, redis, cache_dir) as mill:
        done = mill.execute(
            call.program, call.inputs, dtype=dtype, attrs=call.attrs, device=device.lower()
        )
    if paths:
        outputs.save(done.outputs, paths)
    else:
        outputs.show(done.outputs)
