"""The `kernelmill` command, started again whenever it is killed, with its imports already made.

It compiles in its own process, so that a start costs a fork and little more.
"""

import contextlib
import os
import signal

import service.api.server
import service.cli
from service import factory
from service.engine import Engine


def main():
    Engine().run("Neg", 1)
    factory.pooled_engine = lambda settings, _: contextlib.nullcontext(
        factory.make_engine(settings)
    )
    while pid := os.fork():
        signal.signal(signal.SIGTERM, lambda *_, pid=pid: os.kill(pid, signal.SIGTERM))
        print(f"started process {pid}", flush=True)
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL:
            return
    service.cli.main()


if __name__ == "__main__":
    main()
