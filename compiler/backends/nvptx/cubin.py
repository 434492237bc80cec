"""PTX to cubin with nvJitLink, in process and with no driver."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvjitlink

from compiler.errors import CompilerError

# nvJitLink frees a few MiB after each kernel, and faulting them in again takes 3 ms. Once glibc has
# seen a block of this size freed, it keeps up to twice as much (mallopt(3), M_MMAP_THRESHOLD).
bytes(8 * 2**20)


def version() -> str:
    return ".".join(map(str, nvjitlink.version()))


def assemble(ptx: str, target: str) -> bytes:
    """A relocatable cubin, which has to be linked before it is loaded."""
    return _run(nvjitlink.InputType.PTX, [ptx.encode()], [f"-arch={target}", "-r"])


def link(relocatables: Sequence[bytes], target: str) -> bytes:
    """One cubin of them all. This generates no code, and takes some microseconds for each."""
    return _run(nvjitlink.InputType.CUBIN, relocatables, [f"-arch={target}"])


def _run(kind: Any, inputs: Sequence[bytes], options: list[str]) -> bytes:
    options = [*options, "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        for number, data in enumerate(inputs):
            nvjitlink.add_data(linker, kind, data, len(data), f"kernel{number}")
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
