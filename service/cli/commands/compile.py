"""`kernelmill compile` and `kernelmill explain`, which take the same request."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import CacheDir, Dtype, Precision, ProgramArgument, Redis, Weights, option
from service.cli.output.files import replacing
from service.errors import UsageError

if TYPE_CHECKING:
    from kernelmill import Client
    from service.cli.in_process import LocalMill

Answer = TypeVar("Answer")

Types = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="[NAME=]TYPE, where TYPE is DTYPE:SHAPE, either alone, or an array file. "
        "An op's attributes are NAME=VALUE.",
        show_default=False,
    ),
]
Shape = Annotated[
    str | None, option("shape", "For each input that gives none. Default: unranked.", "8x128")
]
Target = Annotated[
    str | None, option("target", "Default: the GPU's architecture, or else sm_80.", "SM")
]

_FILES = ("kernel.ptx", "kernel.cubin", "plan.json")


def compile(
    program: ProgramArgument,
    inputs: Types = None,
    dtype: Dtype = None,
    shape: Shape = None,
    target: Target = None,
    precision: Precision = None,
    output: Annotated[
        Path | None,
        option(
            "output", f"A folder for {', '.join(_FILES)}. Default: print the plan.", "DIR", "-o"
        ),
    ] = None,
    weights: Weights = None,
    url: Url = None,
    api_key: ApiKey = None,
    redis: Redis = None,
    cache_dir: CacheDir = None,
) -> None:
    """Compile an op, an expression or a model for a GPU. This needs no GPU.

    \b
    kernelmill compile Maximum --dtype uint32 --target sm_90 -o DIR
    kernelmill compile "tanh(x * w)" x=1024x512 w=512 --dtype float16
    """
    folder = output and Path(os.path.expanduser(output))
    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"-o names a folder for {', '.join(_FILES)}, but {folder} is a file")
    with open_mill(url, api_key, redis, cache_dir) as mill:
        kernel = _ask(mill, mill.compile, program, inputs, weights, dtype, shape, target, precision)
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
    program: ProgramArgument,
    inputs: Types = None,
    dtype: Dtype = None,
    shape: Shape = None,
    target: Target = None,
    precision: Precision = None,
    stage: Annotated[
        str | None, option("stage", "Of tf,hlo,lhlo,scalar,llvm,ptx. Default: all.", "S1,S2")
    ] = None,
    weights: Weights = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Show each stage of a program's lowering.

    \b
    kernelmill explain Exp --dtype float32
    kernelmill explain "sum(x * x, axis=1)" x=float32:64x1024 --stage hlo
    """
    with open_mill(url, api_key) as mill:
        stages = _ask(mill, mill.explain, program, inputs, weights, dtype, shape, target, precision)
    chosen = (stage or "").lower().replace(",", " ").split() or list(stages)
    if unknown := [name for name in chosen if name not in stages]:
        raise UsageError(f"there is no stage {unknown[0]!r}; the stages are {', '.join(stages)}")
    # One stage alone has no heading, so that it can go straight to another tool.
    heading = "===== {} =====\n" if len(chosen) > 1 else ""
    print("\n\n".join(heading.format(name) + stages[name].rstrip() for name in chosen))


def _ask(
    mill: "Client | LocalMill",
    method: Callable[..., Answer],
    program: str,
    words: list[str] | None,
    weights: list[Path] | None,
    dtype: str | None,
    shape: str | None,
    target: str | None,
    precision: str | None,
) -> Answer:
    """Call the mill's `compile` or `explain` with what the command's words say."""
    from kernelmill.bodies import TensorType, named
    from service.cli.arguments.models import open_call
    from service.cli.arguments.tensor_types import read_shape, read_type
    from service.cli.arguments.values import check_dtype_applies

    sizes = None if shape is None else read_shape(shape)
    defaults = TensorType(dtype, sizes)
    with open_call(
        mill, program, words or [], weights or [], defaults, lambda text, *_: read_type(text)
    ) as (subject, inputs, attrs):
        if isinstance(subject, str):
            check_dtype_applies(dtype, inputs)
            if dtype is None and all(one.dtype is None for _, one in named(inputs)):
                raise UsageError("no input has a dtype: add --dtype, such as --dtype float32")
        else:
            inputs = dict.fromkeys(subject.inputs, TensorType()) | inputs
        return method(
            subject,
            inputs,
            dtype=dtype,
            shape=sizes,
            attrs=attrs,
            target=target,
            precision=precision and precision.lower(),
        )


def _as_json(plan: dict[str, Any]) -> str:
    """JSON with a line for each field and each launch. `indent` would give each number one."""

    def text(value: object, indent: str = "  ") -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            items = ",\n".join(f"{indent}  {item_text(item, indent + '  ')}" for item in value)
            return f"[\n{items}\n{indent}]"
        return json.dumps(value)

    def item_text(item: dict[str, Any], indent: str) -> str:
        if "steps" not in item:
            return json.dumps(item)
        return "{" + ", ".join(f'"{key}": {text(x, indent)}' for key, x in item.items()) + "}"

    return "{\n" + ",\n".join(f'  "{key}": {text(value)}' for key, value in plan.items()) + "\n}"
