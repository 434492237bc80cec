"""`kernelmill run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import CacheDir, Precision, ProgramArgument, Redis, Weights, option
from service.errors import UsageError


def run(
    program: ProgramArgument,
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
    precision: Precision = None,
    seed: Annotated[
        int | None, option("seed", "For a model's random ops. Default: a new one.", "N")
    ] = None,
    profile: Annotated[
        bool,
        option("profile", "Also print each kernel's time and sources, to stderr."),
    ] = False,
    weights: Weights = None,
    url: Url = None,
    api_key: ApiKey = None,
    redis: Redis = None,
    cache_dir: CacheDir = None,
) -> None:
    """Run an op, an expression or a model.

    \b
    kernelmill run "exp(x) * y" x=a.npy y=2.5 -o out.npy
    kernelmill run Maximum a.npy b.npy
    kernelmill run Sum a.npy axis=0
    kernelmill run dense.py x=a.npy --weights dense.safetensors
    """
    from kernelmill.bodies import TensorType
    from service.cli.arguments.models import arranged, open_call
    from service.cli.arguments.programs import Call, check_needs_no_inputs, data_inputs
    from service.cli.arguments.values import check_dtype_applies, read_value
    from service.cli.output.arrays import check_paths, save, show

    paths = [Path(os.path.expanduser(path)) for path in output or ()]
    check_paths(paths)
    with (
        open_mill(url, api_key, redis, cache_dir) as mill,
        open_call(
            mill, program, inputs or [], weights or [], TensorType(dtype), read_value
        ) as call,
    ):
        subject, values, attrs = call
        if isinstance(subject, str):
            if seed is not None:
                raise UsageError("--seed goes with a model: give an op or an expression an input")
            if not values:
                check_needs_no_inputs(Call(subject, values, attrs))
            if dtype is not None:
                check_dtype_applies(dtype, data_inputs(Call(subject, values, attrs)))
        else:
            values = arranged(subject, values)
        done = mill.execute(
            subject,
            values,
            dtype=dtype,
            attrs=attrs,
            device=device.lower(),
            precision=precision and precision.lower(),
            seed=seed,
            profile=profile,
        )
    names = [] if isinstance(subject, str) else list(subject.outputs)
    if paths:
        save(done.outputs, paths, names)
    else:
        show(done.outputs, names)
    if done.profile is not None:
        typer.echo(str(done.profile), err=True)
