"""The calls of NVIDIA's driver that CuPy does not offer, or that native code has to make."""

import ctypes
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from service.errors import UnavailableError

_P = c_void_p
_PARAMETERS = {
    "cuCtxGetCurrent": (_P,),
    "cuCtxRecordEvent": (_P, _P),
    "cuCtxSetCurrent": (_P,),
    "cuGraphAddDependencies_v2": (_P, _P, _P, _P, c_size_t),
    "cuGraphAddKernelNode_v2": (_P, _P, _P, c_size_t, _P),
    "cuGraphCreate": (_P, c_uint),
    "cuGraphDestroy": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuGraphExecKernelNodeSetParams_v2": (_P, _P, _P),
    "cuGraphInstantiateWithFlags": (_P, _P, c_uint64),
    "cuGraphLaunch": (_P, _P),
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
}
PROTOTYPES = {name: ctypes.CFUNCTYPE(c_int, *types) for name, types in _PARAMETERS.items()}


def driver_functions(cuda: Any) -> dict[str, Any]:
    """The functions of the driver under `cupy.cuda`. A stand-in for that module has its own."""
    if own := getattr(cuda, "driver_functions", None):
        return dict(own)
    library = ctypes.CDLL("libcuda.so.1")
    try:
        return {name: prototype((name, library)) for name, prototype in PROTOTYPES.items()}
    except AttributeError as error:
        raise UnavailableError(f"the NVIDIA driver is older than 580 ({error})") from error


class CudaDriver:
    """Calls to NVIDIA's driver. Those that fail raise CuPy's errors."""

    def __init__(self, cuda: Any) -> None:
        self.functions = driver_functions(cuda)
        self.addresses = {name: ctypes.cast(x, _P).value for name, x in self.functions.items()}
        self._error = cuda.driver.CUDADriverError

    def check(self, status: int) -> None:
        if status:
            raise self._error(status)

    def call(self, name: str, *arguments: object) -> None:
        self.check(self.functions[name](*arguments))

    def get(self, name: str, *arguments: object) -> int:
        """The handle that a function gives through its first parameter."""
        handle = c_void_p()
        self.check(self.functions[name](ctypes.byref(handle), *arguments))
        return handle.value or 0
