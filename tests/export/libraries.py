"""Exporting a library, building it as its user would, and calling it through ctypes."""

import ctypes
import io
import os
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

from kernelmill import TensorType
from service.engine import Engine

OK, BAD_SIZE, BAD_INDEX, NO_MEMORY, BAD_ARGUMENT, BAD_DEVICE, BAD_DATA = range(7)
STRICT = "-O2 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -Wno-overlength-strings"

needs_compiler = pytest.mark.skipif(
    not (shutil.which("cc") and shutil.which("make") and os.uname().machine == "x86_64"),
    reason="needs cc and make on x86-64",
)


def make(folder, *settings):
    subprocess.run(["make", "-s", "-C", folder, "clean"], check=True)
    subprocess.run(["make", "-s", "-C", folder, f"CFLAGS={STRICT}", *settings], check=True)


def run_sanitized(program):
    """What it prints, if it ends well with no report."""
    # ThreadSanitizer cannot start under the widest address randomisation.
    launcher = ["setarch", "-R"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        launcher = []
    done = subprocess.run([*launcher, program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def unpacked(archive, folder):
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder


def exported(folder, name, expr, targets=("cpu",), **inputs):
    """Each input is (dtype, shape), with names for the sizes that vary."""
    types = {key: TensorType(*spec) for key, spec in inputs.items()}
    unpacked(Engine().export(expr, types, name=name, targets=targets), folder)
    make(folder)
    return Library(folder, name)


class Library:
    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self._library = ctypes.CDLL(str(folder / f"lib{name}.so"))

    def function(self, suffix):
        return getattr(self._library, f"{self.name}_{suffix}")

    def create(self, option=0):
        handle = ctypes.c_void_p()
        return self.function("create")(ctypes.byref(handle), option), handle

    def run(self, handle, buffers, sizes, *stream):
        """Buffers are arrays or addresses."""
        addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in buffers]
        arguments = [*map(ctypes.c_void_p, addresses), *map(ctypes.c_int64, sizes)]
        return self.function("run")(handle, *arguments, *map(ctypes.c_void_p, stream))

    def __enter__(self):
        status, self.handle = self.create()
        assert status == OK
        return self

    def __exit__(self, *_):
        self.function("destroy")(self.handle)
