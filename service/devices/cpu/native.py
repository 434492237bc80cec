"""Loading host object files into this process."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as binding

from compiler.backends.cpu.processor import detect
from compiler.codegen import llvm
from compiler.codegen.llvm import TOOLCHAIN_LOCK
from compiler.digests import digest_of
from compiler.request import HOST
from kernel_cache.cache import KernelCache

# A JIT keeps 9 KB for each library it has ever loaded, until it is freed along with its last one.
_LOADS_PER_JIT = 16

_library_numbers = itertools.count()
_cache = KernelCache()


class Library(dict[str, int]):
    """Each symbol's address. The code is unloaded when this is freed."""


@functools.lru_cache(1)
def _jit(generation: int) -> Any:
    llvm.register_targets()
    # Code reaches its constants by offsets of 32 bits. JITLink maps an object as one block, and
    # calls out of it through stubs. The default linker maps each section wherever there is room.
    return binding.create_lljit_compiler(use_jit_link=True)


def load_object(
    binary: bytes, symbols: Sequence[str], imports: Mapping[str, int] | None = None
) -> Library:
    builder = binding.JITLibraryBuilder().add_object_img(binary).add_current_process()
    for symbol, address in (imports or {}).items():
        builder.import_symbol(symbol, address)
    for symbol in symbols:
        builder.export_symbol(symbol)
    with TOOLCHAIN_LOCK:
        number = next(_library_numbers)
        jit = _jit(number // _LOADS_PER_JIT)
        tracker = builder.link(jit, f"library{number}")
    library = Library({symbol: tracker[symbol] for symbol in symbols})
    # The JIT is an argument so that it outlives the tracker.
    weakref.finalize(library, lambda _: tracker.close(), jit).atexit = False
    return library


def load_functions(
    module: str, symbols: Sequence[str], imports: Mapping[str, int] | None = None
) -> Library:
    """Compile functions that are written in LLVM's own language, and load them."""
    processor = detect()
    text = llvm.module_text(processor.triple, [(module, {})])
    key = "functions-" + digest_of(HOST, text)

    if (binary := _cache.read(key)) is None:
        _cache.write(key, binary := llvm.generate(text, processor.machine, assembly=False))
    return load_object(binary, symbols, imports)


def keep_functions_in(cache: KernelCache) -> None:
    """Give `load_functions` a cache. It runs once for each module, so any engine's will do."""
    global _cache
    _cache = cache
