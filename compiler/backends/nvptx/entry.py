"""A kernel's entry point: the buffers of each of its nests, and then the scalars of each.

Where nests share a launch, the grid's z axis chooses one, and the other axes cover the largest.
Nests that are alike share their code too, and differ only in the arguments that they pick.
"""

import functools
from collections.abc import Callable, Sequence

from compiler.backends.nvptx.emitter import GLOBAL, PtxEmitter
from compiler.codegen.function import llvm_type
from compiler.codegen.kernel import Definition, LaunchConfig
from compiler.codegen.pointer import Pointer
from compiler.dtypes import UINT32
from compiler.ir.loops import Fusion
from compiler.ir.machine import eq
from compiler.ir.value import Value

_MOST_NESTS = 4
# A kernel takes 4 KiB of arguments.
_MOST_ARGUMENTS = 480
_POINTER = f"ptr {GLOBAL}"


def can_share(fusions: Sequence[Fusion], schedule: Callable[[Fusion], LaunchConfig]) -> bool:
    """Whether the nests can share a launch.

    They must have one kind of schedule, so that none has to live with another's use of registers.
    """
    if len(fusions) > _MOST_NESTS or any(fusion.nest.has_status for fusion in fusions):
        return False
    configs = list(map(schedule, fusions))
    arguments = sum(len(x.nest.buffers) + len(x.sizes) for x in fusions)
    arguments += sum(len(config.scalars) for config in configs)
    families = {(type(x.schedule), x.block, x.resident_blocks) for x in configs}
    return len(families) == 1 and arguments <= _MOST_ARGUMENTS


def function(kernel: Definition, capability: int) -> tuple[str, dict[str, str]]:
    """The text of a kernel's function, and the globals that it uses."""
    out, members = PtxEmitter(kernel.name, capability, kernel.shared_bytes), kernel.members
    prefixes = [f"%nest{at}_" if kernel.siblings else "%" for at in range(len(members))]
    named = list(zip(prefixes, members, strict=True))
    parameters = [
        f"{_POINTER} noalias {prefix}buffer{slot}"
        for prefix, member in named
        for slot in range(len(member.nest.buffers))
    ]
    parameters += [f"{llvm_type(y)} {prefix}{x}" for prefix, one in named for x, y in one.scalars]
    if kernel.siblings:
        number = out.special("ctaid.z", UINT32)
        for member in dict.fromkeys(members):
            own = {eq(number, at): x for at, x in enumerate(prefixes) if members[at] == member}
            is_own = functools.reduce(Value.__or__, own)
            out.when(is_own, functools.partial(_emit_shared, out, member, own))
    else:
        kernel.schedule.emit(kernel.body(out, _bind(out, kernel, lambda _, name: f"%{name}")))
    attributes = f'nounwind "nvvm.maxntid"="{kernel.block}"'
    if kernel.resident_blocks > 1:
        attributes += f' "nvvm.minctasm"="{kernel.resident_blocks}"'
    if kernel.nest.kind == "map":
        # ptxas makes the same of straight-line code whether or not LLVM has optimised it.
        attributes += " noinline optnone"
    signature = f"@{kernel.name}({', '.join(parameters)})"
    return f"define ptx_kernel void {signature} {attributes} {{\n{out.body()}\n}}", out.globals


def _emit_shared(out: PtxEmitter, member: Definition, prefixes: dict[Value, str]) -> None:
    """Write the code that several like nests share.

    `prefixes` maps the condition that chooses each nest to the prefix of its parameters' names.
    """
    (_, first), *others = prefixes.items()

    def picked(kind: str, name: str) -> str:
        found = first + name
        for is_meant, prefix in others:
            found = out.assign(
                f"select {out.typed(is_meant)}, {kind} {prefix}{name}, {kind} {found}"
            )
        return found

    pointers = _bind(out, member, picked)
    x, y = (out.special(f"ctaid.{axis}", UINT32) < out.arguments[f"grid_{axis}"] for axis in "xy")
    out.when(x & y, lambda: member.schedule.emit(member.body(out, pointers)))


def _bind(
    out: PtxEmitter, member: Definition, argument: Callable[[str, str], str]
) -> list[Pointer]:
    """Give the emitter a nest's scalars, and return its buffers' pointers.

    `argument` gives the register of a parameter, from its LLVM type and its name.
    """
    out.arguments = {
        name: out.register(dtype, [argument(llvm_type(dtype), name)])
        for name, dtype in member.scalars
    }
    return [
        Pointer(argument(_POINTER, f"buffer{slot}"), x, GLOBAL, member.is_read_only(slot), True)
        for slot, x in enumerate(member.nest.buffers)
    ]
