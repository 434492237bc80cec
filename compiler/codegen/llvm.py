"""LLVM's code generator. The emitter leaves an optimiser no work, except in `hot` functions."""

import functools
import os
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as binding

from compiler.errors import CompilerError

VERSION = ".".join(map(str, binding.llvm_version_info))

# llvmlite takes this around each of its calls, and we take it around other work with locks of its
# own. A fork waits for it, or the child would inherit locks that no thread is left to release.
TOOLCHAIN_LOCK: Any = binding.ffi.lib._lock

os.register_at_fork(
    before=TOOLCHAIN_LOCK.__enter__,
    after_in_parent=TOOLCHAIN_LOCK.__exit__,
    after_in_child=TOOLCHAIN_LOCK.__exit__,
)


@functools.cache
def target_machine(triple: str, cpu: str, features: str = "") -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def module_text(triple: str, functions: Iterable[tuple[str, dict[str, str]]]) -> str:
    """A module of these functions, each with the globals that it uses."""
    definitions = []
    shared: dict[str, str] = {}
    for text, used in functions:
        definitions.append(text)
        shared |= used
    return "\n\n".join([f'target triple = "{triple}"', *definitions, *shared.values()]) + "\n"


def generate(text: str, machine: Any, assembly: bool) -> Any:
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
                _optimise(module, machine)
            return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def _optimise(module: Any, machine: Any) -> None:
    """Loops over single elements gain most from keeping what they have stored in registers."""
    options = binding.create_pipeline_tuning_options(speed_level=2)
    for function in module.functions:
        if any(b"hot" in x.split() for x in function.attributes):
            with binding.create_pass_builder(machine, options) as builder:
                passes = builder.getFunctionPassManager()
                passes.run(function, builder)
                # llvmlite's own `close` does not free a pass manager.
                binding.newpassmanagers.NewPassManager._dispose(passes)
                passes.detach()
