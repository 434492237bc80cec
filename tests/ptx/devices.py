"""The product's CUDA device on top of the interpreter, in this process or in others."""

import os
import re
from pathlib import Path

import numpy as np

from service.devices.cuda.context import CudaContext
from service.devices.cuda.device import CudaDevice
from service.devices.cuda.kernels import bind_launches
from service.engine import Engine
from tests.ptx.cuda_standin import StandInCuda
from tests.ptx.machine import LoadedModule
from tests.ptx.memory import GlobalMemory

FOLDER_VARIABLE = "STANDIN_GPU_FOLDER"
_ROOT = Path(__file__).parents[2]


def _as_misread(ptx):
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder and (path := Path(folder, "misread")).exists():
        return ptx.replace(*path.read_text().split())
    return ptx


def _load(context, number, code, entries, load=CudaContext.load):
    """A context loads cubins. This tells a stand-in the PTX of each one."""
    if isinstance(context._cuda, StandInCuda):
        context._cuda.sources[code.binary] = _as_misread(code.ptx)
    load(context, number, code, entries)


CudaContext.load = _load


def noting_kernels(cuda, compile=Engine.compile_plan):
    """An `Engine.compile_plan` whose cubins a stand-in can load, to launch them by hand."""

    def compile_and_note(*arguments):
        compiled = compile(*arguments)
        cuda.sources[compiled.entry.binary] = _as_misread(compiled.entry.ptx)
        return compiled

    return compile_and_note


def interpreted_gpu(target="sm_90", **standin_options):
    """A device for any `Engine(gpu=...)`. It runs the very PTX that is in the engine's cache."""
    cuda = StandInCuda(target, **standin_options)
    gpu = CudaDevice(0, cuda)
    gpu.cuda = cuda
    return gpu


def interpreted_engine(target="sm_90", **engine_options):
    return Engine(gpu=interpreted_gpu(target), **engine_options)


class SparseRun:
    """A plan on buffers that take memory only where touched, so that they may have any size.

    Fill the parts of `inputs` that matter with `write`, run some blocks, and `read` `outputs`.
    """

    def __init__(self, plan, ptx):
        self._plan = plan
        memory = GlobalMemory()
        self._module = LoadedModule(ptx, memory)
        self.inputs = [memory.allocate(tensor.nbytes) for tensor in plan.inputs]
        self.outputs = [memory.allocate(tensor.nbytes) for tensor in plan.outputs]
        self.scratch = [memory.allocate(size) for size in plan.scratch_bytes]

    def launch(self, blocks, position=0):
        """Run the numbered blocks of one launch. Negative numbers count from the end."""
        buffers = {"input": self.inputs, "output": self.outputs, "scratch": self.scratch}
        addresses = {kind: [each.address for each in kept] for kind, kept in buffers.items()}
        entries = {
            entry: lambda *parts, entry=entry: self._module.launch(entry, *parts)
            for entry in self._plan.entries
        }
        launch = self._plan.launches[position]
        self._module.set_attribute(launch.entry, 8, launch.shared_bytes)
        count = int(np.prod(launch.grid))
        bind_launches(self._plan.launches, entries, addresses)[position](
            [n % count for n in blocks]
        )


class StandInGpus:
    """Makes `import cupy` give the stand-in, in any process started with `environment`."""

    def __init__(self, folder, targets=("sm_90",), self_check=False):
        """The self-check takes the interpreter some seconds, so it is off unless asked for."""
        self._folder = Path(folder)
        (self._folder / "faults").mkdir(parents=True)
        (self._folder / "launches").touch()
        # Any library that loads into any Python will do for the driver, which is only looked for.
        library = re.search(r"/\S+/libm[.-]\S+", Path("/proc/self/maps").read_text())[0]
        (self._folder / "libcuda.so.1").symlink_to(library)
        self.set_targets(targets)
        self.import_path = str(Path(__file__).with_name("importable"))
        libraries = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
        self.environment = {
            FOLDER_VARIABLE: str(folder),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "PYTHONPATH": os.pathsep.join([self.import_path, str(_ROOT)]),
        }
        self.environment |= {} if self_check else {"KERNELMILL_GPU_SELF_CHECK": "false"}
        self._injected = 0

    def set_targets(self, targets):
        """The GPUs that processes started from now on will see."""
        (self._folder / "targets").write_text(" ".join(targets))

    def inject(self, fault, times=1):
        """Fail the next launches, in whichever process makes them. See StandInCuda for faults."""
        for _ in range(times):
            self._injected += 1
            (self._folder / "faults" / f"{self._injected:06}.{fault}").touch()

    def misread(self, instruction, other):
        """From now on, load kernels with one instruction in place of another."""
        (self._folder / "misread").write_text(f"{instruction} {other}")

    def launch_pids(self):
        """The process of each launch so far, in order."""
        return [int(line) for line in (self._folder / "launches").read_text().split()]
