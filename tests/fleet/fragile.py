"""The `kernelmill` command, with jobs that harm the process that runs them."""

import os
import signal
import time

from service.cli import main
from service.engine import Engine
from service.fleet import worker

POISON = "x + 666"
STUCK = "x + 777"  # Deaf to its deadline, as a call into a hung driver would be.
SLOW = "x + 888"


def _execute(engine, request, *arguments, execute=Engine.execute):
    if request.program.expr == POISON:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep({STUCK: 3600, SLOW: 3}.get(request.program.expr, 0))
    return execute(engine, request, *arguments)


if __name__ == "__main__":
    Engine.execute = _execute
    if os.environ.get("WORKERS_CRASH"):
        worker.make_celery = lambda _: os._exit(9)
    main()
