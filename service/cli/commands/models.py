"""`kernelmill models`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli.mill import ApiKey, open_client
from service.cli.options import Precision, Weights, option
from service.errors import UsageError

if TYPE_CHECKING:
    from kernelmill import Client, Model, TensorType

Examples = Annotated[
    list[str] | None,
    option("warm", "Sizes to compile now, as 1x128, x=1x128 or N=1,L=128. Repeatable.", "SIZES"),
]
Batching = Annotated[
    bool | None,
    typer.Option(
        "--batching/--no-batching",
        help="Let batches change last bits, or never batch. Default: batch if every bit is kept.",
        show_default=False,
    ),
]


def models(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ACTION",
            help="list (the default); upload NAME FILE [INPUT=DTYPE:SHAPE ...]; "
            "or delete NAME[:VERSION].",
            show_default=False,
        ),
    ] = None,
    precision: Precision = None,
    weights: Weights = None,
    warm: Examples = None,
    batching: Batching = None,
    url: Annotated[
        str, option("url", "The service. Default: http://127.0.0.1:8000.", "URL")
    ] = "http://127.0.0.1:8000",
    api_key: ApiKey = None,
) -> None:
    """List, upload and delete a service's models.

    \b
    kernelmill models
    kernelmill models upload dense dense.py x=float32:Nx512 --weights dense.safetensors
    kernelmill models delete dense
    """
    with open_client(url, api_key) as mill:
        match words or ["list"]:
            case ["list"]:
                for model in mill.models():
                    print(_line(model))
            case ["upload", name, program, *inputs]:
                model = _upload(
                    mill, name, program, weights or [], inputs, precision, warm, batching
                )
                print(_line(model))
            case ["delete", reference]:
                mill.delete_model(reference)
            case _:
                raise UsageError(
                    "write `models list`, `models upload NAME FILE` or `models delete NAME`"
                )


def _upload(
    mill: "Client",
    name: str,
    program: str,
    weights: list[Path],
    inputs: list[str],
    precision: str | None,
    warm: list[str] | None,
    batching: bool | None,
) -> "Model":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from kernelmill.model_files import model_files
    from service.cli.arguments.tensor_types import read_declared, read_example

    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("uploading")

        def show(sent: int, total: int) -> None:
            stage = "uploading" if sent < total else "checking"
            bar.update(task, completed=sent, total=total, description=stage)

        declared = [read_declared(text) for text in inputs] or None
        examples = list(map(read_example, warm)) if warm else None
        with model_files(
            program, name, weights, declared, precision and precision.lower(), examples, batching
        ) as files:
            return mill.upload(files, show)


def _line(model: "Model") -> str:
    note = "" if model.precision == "highest" else f"  (precision {model.precision})"
    note += "" if model.batching is None else f"  (batching {'on' if model.batching else 'off'})"
    return f"{model.reference}  {_types(model.inputs)} -> {_types(model.outputs)}{note}"


def _types(tensors: dict[str, "TensorType"]) -> str:
    def shape(tensor: "TensorType") -> str:
        sizes = ["?" if size is None else str(size) for size in tensor.shape or ()]
        return ("," if any("x" in size for size in sizes) else "x").join(sizes) or "scalar"

    return " ".join(f"{name}={one.dtype}:{shape(one)}" for name, one in tensors.items())
