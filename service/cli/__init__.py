"""The `kernelmill` command."""

import sys
from collections.abc import Callable

import typer

from compiler.errors import CompilerError, ProgramError
from kernelmill.errors import KernelmillError
from service.cli.command import Command
from service.cli.commands import compile, export, models, ops, run, serve, warm, worker
from service.errors import NotFoundError, UnavailableError, UsageError

COMMANDS: list[Callable[..., None]] = [
    run.run,
    compile.compile,
    compile.explain,
    export.export,
    models.models,
    ops.ops,
    serve.serve,
    worker.worker,
    warm.warm,
]

# A user can act on these errors, so they get one line and no traceback.
_EXPECTED = (
    ProgramError,
    NotFoundError,
    UsageError,
    UnavailableError,
    CompilerError,
    KernelmillError,
)


def main() -> None:
    app = typer.Typer(
        help="Compile tensor ops and expressions to GPU and CPU kernels, and run them.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # They print local variables, which may be secrets.
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in COMMANDS:
        app.command(cls=Command)(command)
    try:
        # On Windows, Click would take an expression such as x*y for a pattern of file names.
        app(prog_name="kernelmill", windows_expand_args=False)
    except _EXPECTED as error:
        sys.exit(f"kernelmill: {error}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"kernelmill: {cause}")
    except MemoryError as error:
        sys.exit(f"kernelmill: out of memory. {error}")
