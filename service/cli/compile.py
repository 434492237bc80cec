"""`kernelmill compile` and `kernelmill explain`, which take the same request."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import CacheDir, Program, Redis, option
from service.cli.output_files import replacing
from service.errors import UsageError

Types = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="[NAME=]TYPE, where TYPE is DTYPE:SHAPE, either alone, or an array file. "
        "An op's attributes are NAME=VALUE.",
        show_default=False,
    ),
]
Dtype = Annotated[str | None, option("dtype", "For each input that gives none.", "DTYPE")]
Shape = Annotated[
    str | None, option("shape", "For each input that gives none. Default: unranked.", "8x128")
]
Target = Annotated[
    str | None, option("target", "Default: the GPU's architecture, or else sm_80.", "SM")
]

_FILES = ("kernel.ptx", "kernel.cubin", "plan.json")


def compile(
    program: Program,
    inputs: Types = None,
    dtype: Dtype = None,
    shape: Shape = None,
    target: Target = None,
    output: Annotated[
        Path | None,
        option(
            "output", f"A folder for {', '.join(_FILES)}. Default: print the plan.", "DIR", "-o"
        ),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    redis: Redis = None,
    cache_dir: CacheDir = None,
) -> None:
    """Compile an op or an expression for a GPU. This needs no GPU.

    \b
    kernelmill compile Maximum --dtype uint32 --target sm_90 -o DIR
    kernelmill compile "tanh(x * w)" x=1024x512 w=512 --dtype float16
    """
    text, operands, options = _request(program, inputs, dtype, shape, target)
    folder = output and Path(os.path.expanduser(output))
    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"-o names a folder for {', '.join(_FILES)}, but {folder} is a file")
    with open_mill(url, api_key, redis, cache_dir) as mill:
        kernel = mill.compile(text, operands, **options)
    # The paths of the artifacts mean something only to the service that made them.
    plan = _as_json({key: value for key, value in kernel.plan.items() if key != "artifacts"})
    if folder is None:
        print(plan)
        return
    folder.mkdir(parents=True, exist_ok=True)
    with replacing([folder / name for name in _FILES]) as (ptx, cubin, plan_file):
        ptx.write(kernel.ptx.encode())
        cubin.write(kernel.cubin)
        plan_file.write(f"{plan}\n".encode())
    print(f"{kernel.id}: {'cached' if kernel.cached else 'compiled'}")


def explain(
    program: Program,
    inputs: Types = None,
    dtype: Dtype = None,
    shape: Shape = None,
    target: Target = None,
    stage: Annotated[
        str | None, option("stage", "Of tf,hlo,lhlo,scalar,llvm,ptx. Default: all.", "S1,S2")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Show each stage of a program's lowering.

    \b
    kernelmill explain Exp --dtype float32
    kernelmill explain "sum(x * x, axis=1)" x=float32:64x1024 --stage hlo
    """
    text, operands, options = _request(program, inputs, dtype, shape, target)
    with open_mill(url, api_key) as mill:
        stages = mill.explain(text, operands, **options)
    chosen = (stage or "").lower().replace(",", " ").split() or list(stages)
    if unknown := [name for name in chosen if name not in stages]:
        raise UsageError(f"there is no stage {unknown[0]!r}; the stages are {', '.join(stages)}")
    # One stage alone has no heading, so that it can go straight to another tool.
    heading = "===== {} =====\n" if len(chosen) > 1 else ""
    print("\n\n".join(heading.format(name) + stages[name].rstrip() for name in chosen))


def _request(
    program: str, words: list[str] | None, dtype: str | None, shape: str | None, target: str | None
) -> tuple[str, Any, dict[str, Any]]:
    from kernelmill.bodies import named
    from service.cli.programs import read_call
    from service.cli.values import check_dtype_applies, read_shape, read_type

    call = read_call(program, words or [], dtype, lambda text, _: read_type(text))
    check_dtype_applies(dtype, call.inputs)
    if dtype is None and all(one.dtype is None for _, one in named(call.inputs)):
        raise UsageError("no input has a dtype: add --dtype, such as --dtype float32")
    sizes = None if shape is None else read_shape(shape)
    options = {"dtype": dtype, "shape": sizes, "attrs": call.attrs, "target": target}
    return call.program, call.inputs, options


def _as_json(plan: dict[str, Any]) -> str:
    """A line to a field, and to each item of a list: `indent` would give one to every number."""

    def text(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {text(value)}' for key, value in plan.items()) + "\n}"
