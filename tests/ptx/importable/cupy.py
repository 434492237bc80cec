"""What `import cupy` finds under `tests.ptx.StandInGpus`."""

import contextlib
import os
from pathlib import Path

from service.devices.cuda.device import CudaDevice
from tests.ptx.cuda_standin import StandInCuda
from tests.ptx.devices import FOLDER_VARIABLE, noting_sources

_FOLDER = Path(os.environ[FOLDER_VARIABLE])


def _next_fault():
    with (_FOLDER / "launches").open("a") as launches:
        launches.write(f"{os.getpid()}\n")
    for fault in sorted((_FOLDER / "faults").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # Another process has taken it.
            fault.unlink()
            return fault.suffix[1:]
    return None


def _run(device, plan, inputs, fetch_binary, deadline, run=CudaDevice.run):
    return run(device, plan, inputs, noting_sources(cuda, fetch_binary), deadline)


cuda = StandInCuda(*(_FOLDER / "targets").read_text().split(), next_fault=_next_fault)
CudaDevice.run = _run
