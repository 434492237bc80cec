"""A compile process's loop. It imports the compiler alone, to start quickly and stay small."""

import gc
import resource
import sys
import traceback
from multiprocessing.connection import Connection

from compiler import pipeline
from compiler.errors import CompilerError, ProgramError


def serve(connection: Connection) -> None:
    """Answer each step and plan with its result or error, and this process's peak memory."""
    pipeline.warm_up()
    gc.freeze()  # Collections during a compile then skip what the imports made.
    connection.send(_peak_bytes())
    while True:
        step, plan = connection.recv()
        try:
            result = step(plan)
        except ProgramError as error:
            result = error
        except Exception as error:
            result = CompilerError(f"the compiler failed on {plan.id}")
            result.add_note("".join(traceback.format_exception(error)))
        connection.send((result, _peak_bytes()))


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
