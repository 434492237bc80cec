"""LLVM's code generator. The emitter leaves an optimiser no work, except in `hot` functions."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import llvmlite.binding as binding

from compiler.errors import CompilerError

VERSION = ".".join(map(str, binding.llvm_version_info))

# llvmlite takes this around each of its calls, and we take it around other work with locks of its
# own. A fork waits for it, or the child would inherit locks that no thread is left to release.
TOOLCHAIN_LOCK: Any = binding.ffi.lib._lock

# Up to this many threads generate code at once, outside that lock. Each takes a seat, which is a
# lock and the target machines that only its holder uses.
SEATS = 4
_seats = [threading.Lock() for _ in range(SEATS)]


def _stop_toolchain() -> None:
    for lock in (TOOLCHAIN_LOCK, *_seats):
        lock.__enter__()


def _start_toolchain() -> None:
    for lock in (*_seats, TOOLCHAIN_LOCK):
        lock.__exit__(None, None, None)


os.register_at_fork(
    before=_stop_toolchain, after_in_parent=_start_toolchain, after_in_child=_start_toolchain
)


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str = ""


@functools.cache
def register_targets() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@functools.cache
def _target_machine(machine: Machine, seat: int | None) -> Any:
    """A seat's own target machine. The one for no seat is used only under the toolchain's lock."""
    register_targets()
    return binding.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small"
    )


def module_text(triple: str, functions: Iterable[tuple[str, dict[str, str]]]) -> str:
    """A module of these functions, each with the globals that it uses."""
    definitions = []
    shared: dict[str, str] = {}
    for text, used in functions:
        definitions.append(text)
        shared |= used
    return "\n\n".join([f'target triple = "{triple}"', *definitions, *shared.values()]) + "\n"


def generate(text: str, machine: Machine, assembly: bool) -> Any:
    """The module as assembly text, or as the bytes of an object file."""
    # A context of its own frees the module's types and constants with it.
    with binding.create_context() as context:
        try:
            module = binding.parse_assembly(text, context)
        except RuntimeError as error:
            raise CompilerError(f"LLVM could not parse the module: {error}") from None
        with module:
            try:
                module.verify()
            except RuntimeError as error:
                raise CompilerError(f"LLVM found the module invalid: {error}") from None
            if " hot " in text:
                _optimise(module, _target_machine(machine, None))
            code = _emit(module, machine, assembly)
            return code.decode() if assembly else code


def _emit(module: Any, machine: Machine, assembly: bool) -> bytes:
    """As llvmlite's `emit_object`, without its lock. Threads share no context and no machine."""
    library = binding.ffi.lib
    seat = next((at for at, lock in enumerate(_seats) if not lock.locked()), 0)
    own, emit = _target_machine(machine, seat), library.LLVMPY_TargetMachineEmitToMemory._cfn
    with binding.ffi.OutputString() as error:
        with _seats[seat]:
            buffer = emit(own, module, int(not assembly), error)
        if not buffer:
            raise CompilerError(f"LLVM could not generate code: {error}")
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def _optimise(module: Any, machine: Any) -> None:
    """Run LLVM's optimiser on the functions that are marked `hot`.

    Those loop over single elements, and gain most from keeping what they have stored in registers.
    """
    options = binding.create_pipeline_tuning_options(speed_level=2)
    for function in module.functions:
        if any(b"hot" in x.split() for x in function.attributes):
            with binding.create_pass_builder(machine, options) as builder:
                passes = builder.getFunctionPassManager()
                passes.run(function, builder)
                # llvmlite's own `close` does not free a pass manager.
                binding.newpassmanagers.NewPassManager._dispose(passes)
                passes.detach()
