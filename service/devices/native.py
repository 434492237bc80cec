"""Loading host object files into this process."""

import functools
import itertools
import threading
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as binding

from compiler.backends.host.processor import detect

_library_numbers = itertools.count()
_lock = threading.Lock()


@functools.cache
def _jit() -> Any:
    detect().machine  # noqa: B018  (registers LLVM's targets)
    return binding.create_lljit_compiler()


def load_object(binary: bytes, symbols: Iterable[str]) -> Any:
    """A mapping from each symbol to its address. The code is unloaded when the mapping is freed."""
    builder = binding.JITLibraryBuilder().add_object_img(binary).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    with _lock:
        return builder.link(_jit(), f"library{next(_library_numbers)}")
