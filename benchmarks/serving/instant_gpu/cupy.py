"""A `cupy` whose kernels and copies take no time and do nothing, to time what is around them."""

import contextlib
import ctypes
import itertools
import types

from service.devices.cpu.native import load_functions
from service.devices.cuda.driver import PROTOTYPES

_DRIVER = """
define i32 @nothing() {
  ret i32 0
}
define i32 @give(ptr %handle) {
  store i64 1, ptr %handle
  ret i32 0
}
"""
_GIVING = ("cuCtxGetCurrent", "cuGraphCreate", "cuGraphInstantiateWithFlags")


def _nothing(*arguments):
    return 0


class _Inert(contextlib.nullcontext):
    """Each of its attributes and results is itself."""

    ptr = 1

    def __getattr__(self, name):
        return self

    def __call__(self, *arguments, **options):
        return self


class _Pointer:
    """No address is used twice, which is the worst case for a graph."""

    _addresses = itertools.count(512, 512)
    memset_async = copy_from_host_async = copy_from_device_async = _nothing

    def __init__(self, nbytes):
        self.ptr = next(self._addresses)

    def __add__(self, offset):
        return self

    def copy_to_host_async(self, address, size, stream):
        ctypes.memset(address, 0, min(size, 4))  # A status word says that all is well.


_library = load_functions(_DRIVER, ["nothing", "give"])

cuda = _Inert()
cuda.alloc_pinned_memory = bytearray
cuda.MemoryPool = lambda: types.SimpleNamespace(
    malloc=_Pointer, total_bytes=int, free_all_blocks=_nothing
)
cuda.driver = types.SimpleNamespace(CUDADriverError=RuntimeError, funcSetAttribute=_nothing)
cuda.driver_functions = {
    name: prototype(_library["give" if name in _GIVING else "nothing"])
    for name, prototype in PROTOTYPES.items()
}
cuda.runtime = types.SimpleNamespace(
    CUDARuntimeError=RuntimeError,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda _: {
        "name": b"none",
        "major": 9,
        "minor": 0,
        "totalGlobalMem": 2**36,
    },
    hostRegister=_nothing,
    streamQuery=_nothing,
)
