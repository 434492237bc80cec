"""Native code that replays a plan's launches from a table, with no Python between them."""

import ctypes
import re
from ctypes import c_char_p, c_int64, c_void_p, py_object
from typing import Any

from compiler.codegen import llvm
from service.devices.cpu.clock import CLOCK
from service.devices.cpu.driver.replay import REPLAY
from service.devices.cpu.driver.sharing import SHARING
from service.devices.cpu.driver.watch import WATCH
from service.devices.cpu.native import load_functions

# As the time until the first poll, this says that the work is too brief to poll at all.
BRIEF = -1


class Driver:
    def __init__(self) -> None:
        module = CLOCK + WATCH + SHARING + REPLAY
        imports = {
            name: ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0
            for name in re.findall(r"declare \S+ @(Py\w+)", module)
        }
        self._library = load_functions(module, ["drive", "serve"], imports)
        drive = ctypes.PYFUNCTYPE(c_int64, c_char_p, py_object, c_void_p, py_object, c_int64)
        serve = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p, c_int64)
        self.drive: Any = drive(self._library["drive"])
        self.serve: Any = serve(self._library["serve"])


_drivers: list[Driver] = []


def driver() -> Driver:
    """The process's driver. It is never unloaded, as helper threads are inside it at exit."""
    if not _drivers:
        with llvm.TOOLCHAIN_LOCK:
            if not _drivers:
                _drivers.append(Driver())
    return _drivers[0]
