"""A PTX interpreter, to check GPU code without a GPU. It is never a source of timings."""

from tests.ptx.devices import SparseRun, StandInGpus, interpreted_engine, interpreted_gpu
from tests.ptx.errors import KernelFault, UnsupportedError

__all__ = [
    "KernelFault",
    "SparseRun",
    "StandInGpus",
    "UnsupportedError",
    "interpreted_engine",
    "interpreted_gpu",
]
