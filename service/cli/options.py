"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(name: str, help: str, metavar: str | None = None, *short: str) -> Any:
    """The option `--some-name`, which can also be set as KERNELMILL_SOME_NAME."""
    envvar = "KERNELMILL_" + name.upper().replace("-", "_")
    return typer.Option(
        f"--{name}", *short, envvar=envvar, help=help, metavar=metavar, show_default=False
    )


ProgramArgument = Annotated[
    str,
    typer.Argument(
        metavar="PROGRAM",
        help="An op's name, an expression in quotes, @FILE that holds one, a model's file, "
        "or model:NAME for a stored model.",
        show_default=False,
    ),
]
Dtype = Annotated[str | None, option("dtype", "For each input that gives none.", "DTYPE")]
Weights = Annotated[list[Path] | None, option("weights", "Of a model. May repeat.", "FILE")]
Precision = Annotated[
    str | None,
    option("precision", "Of float32 products: highest (the default), high or medium.", "LEVEL"),
]
Redis = Annotated[str | None, option("redis", "The Redis that a fleet shares.", "URL")]
CacheDir = Annotated[
    Path | None,
    option("cache-dir", "Where compiled code is kept. Default: the user's cache.", "DIR"),
]
