"""The product's CUDA device on top of the interpreter, in this process or in others."""

import os
import re
from pathlib import Path

import numpy as np

from compiler import pipeline
from service.devices.cuda.device import CudaDevice, bind_launches
from service.engine import Engine
from tests.ptx.cuda_standin import StandInCuda
from tests.ptx.machine import LoadedModule
from tests.ptx.memory import GlobalMemory

FOLDER_VARIABLE = "STANDIN_GPU_FOLDER"
_ROOT = Path(__file__).parents[2]


def _generated_ptx(plan):
    return pipeline.explain(plan)["ptx"]


def noting_sources(cuda, fetch_binary, ptx_of=_generated_ptx):
    """A device loads cubins. This tells the stand-in the PTX of each one that is fetched."""

    def fetch(plan):
        cubin = fetch_binary(plan)
        cuda.sources[cubin] = ptx_of(plan)
        return cubin

    return fetch


class InterpretedGpu(CudaDevice):
    def __init__(self, cuda, ptx_of=_generated_ptx):
        super().__init__(0, cuda)
        self.cuda = cuda
        self._ptx_of = ptx_of

    def run(self, plan, inputs, fetch_binary, deadline):
        fetch = noting_sources(self.cuda, fetch_binary, self._ptx_of)
        return super().run(plan, inputs, fetch, deadline)


def interpreted_gpu(target="sm_90", **standin_options):
    """A device for any `Engine(gpu=...)`. It generates each kernel's PTX a second time."""
    return InterpretedGpu(StandInCuda(target, **standin_options))


def interpreted_engine(target="sm_90", **engine_options):
    """An engine whose GPU runs the very PTX that is in its cache."""
    gpu = InterpretedGpu(StandInCuda(target), lambda plan: engine.compile_plan(plan).entry.ptx)
    engine = Engine(gpu=gpu, **engine_options)
    return engine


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
        count = int(np.prod(self._plan.launches[position].grid))
        bind_launches(self._plan, entries, addresses)[position]([n % count for n in blocks])


class StandInGpus:
    """Makes `import cupy` give the stand-in, in any process started with `environment`."""

    def __init__(self, folder, targets=("sm_90",)):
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
        self._injected = 0

    def set_targets(self, targets):
        """The GPUs that processes started from now on will see."""
        (self._folder / "targets").write_text(" ".join(targets))

    def inject(self, fault, times=1):
        """Fail the next launches, in whichever process makes them. See StandInCuda for faults."""
        for _ in range(times):
            self._injected += 1
            (self._folder / "faults" / f"{self._injected:06}.{fault}").touch()

    def launch_pids(self):
        """The process of each launch so far, in order."""
        return [int(line) for line in (self._folder / "launches").read_text().split()]
