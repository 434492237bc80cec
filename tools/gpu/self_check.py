"""Prints the versions and runs the self-check, which here goes on past a family that fails."""

import contextlib
import sys

from benchmarks.harness import hardware
from service.devices.cuda.device import CudaDevice
from service.devices.cuda.process import CudaProcess
from service.engine import Engine
from service.engine.self_check import CASES, failures
from service.errors import UnavailableError


def main() -> None:
    print(hardware())
    with contextlib.ExitStack() as stack:
        try:
            # A child process is replaced after a sticky error, but is hidden from a debugger.
            if "--in-process" in sys.argv:
                gpu = CudaDevice()
            else:
                gpu = stack.enter_context(contextlib.closing(CudaProcess()))
        except UnavailableError as error:
            sys.exit(f"This needs a GPU: {error}")
        failed = 0
        for failure in failures(Engine(gpu=gpu), CASES):
            print(failure)
            failed += 1
    print(f"{len(CASES) - failed} of {len(CASES)} families pass on {gpu.gpu.name} ({gpu.target})")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
