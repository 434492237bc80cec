"""PTX to cubin with nvJitLink, in process and with no driver."""

import ctypes
import functools
from collections.abc import Sequence

from cuda.bindings import nvjitlink

from compiler.errors import CompilerError

# The numbers of mallopt(3)'s parameters.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its threshold for mapping a block up to this by itself, as large blocks are freed.
_HIGHEST_MMAP_THRESHOLD = 32 * 2**20


@functools.cache
def _keep_freed_memory() -> None:
    """Stop malloc from returning the few MiB that nvJitLink frees after each kernel.

    Faulting them in again would take 3 ms. Setting a threshold ends glibc's own adjustment of both,
    so they are set where that would end: any lower, and larger blocks would be mapped every time.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _HIGHEST_MMAP_THRESHOLD)
    mallopt(_M_TRIM_THRESHOLD, 2 * _HIGHEST_MMAP_THRESHOLD)


def version() -> str:
    return ".".join(map(str, nvjitlink.version()))


def assemble(texts: Sequence[str], target: str) -> bytes:
    """One cubin of these modules of PTX.

    Assembling them apart with `-r` and linking the cubins would be quicker for a program of cached
    kernels, but on an H200 such kernels fault or give wrong values if they use shared memory.
    """
    _keep_freed_memory()
    options = [f"-arch={target}", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        for number, data in enumerate(text.encode() for text in texts):
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), f"kernel{number}")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise CompilerError(f"nvJitLink failed: {error}: {log.decode()}") from None
    finally:
        nvjitlink.destroy(linker)
