"""How much of a kernel's state did not fit in registers."""

import re

from cuda.bindings import nvjitlink


def spilled_bytes(ptx, target):
    """As NVIDIA's assembler reports them, for each kernel."""
    options = [f"-arch={target}", "-no-cache", "-verbose", "-Xptxas=-v"]
    linker, source = nvjitlink.create(len(options), options), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return [int(count) for count in re.findall(r"(\d+) bytes spill stores", log.decode())]
