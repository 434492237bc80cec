"""PTX to cubin with nvJitLink, in process and with no driver."""

from cuda.bindings import nvjitlink

from compiler.errors import CompilerError

# nvJitLink frees a few MiB after each kernel, and faulting them in again takes 3 ms. Once glibc has
# seen a block of this size freed, it keeps up to twice as much (mallopt(3), M_MMAP_THRESHOLD).
bytes(8 * 2**20)


def version() -> str:
    return ".".join(map(str, nvjitlink.version()))


def assemble(ptx: str, target: str) -> bytes:
    options = [f"-arch={target}", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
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
