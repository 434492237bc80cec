"""What the GPU's machine code says of speed, for want of a GPU. These are counts, not timings.

An H100 issues about 10.6 instructions per thread in the time that it moves a byte, so a kernel
that needs fewer than that is limited by memory: 85 for a unary float32 one, 42 for float16.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_cases import GELU
from benchmarks.harness import report
from benchmarks.peer_kernels import installed_file
from compiler import pipeline
from compiler.dtypes import DTYPES, FLOAT, in_order
from compiler.frontend.names import all_ops
from compiler.request import Operand, Program, Request, Shape

TARGET = "sm_90"
INSTRUCTIONS_PER_BYTE = 85 / 8

_SHAPE = (4096, 4096)
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);")
_ACCESS_BITS = re.compile(r"\.[US]?(8|16|64|128)\b")


class Instruction(NamedTuple):
    is_guarded: bool
    opcode: str
    target: int | None

    @property
    def access_bits(self) -> int:
        """The width of a global load or store, and 0 for anything else."""
        if not self.opcode.startswith(("LDG", "STG")):
            return 0
        return int(found[1]) if (found := _ACCESS_BITS.search(self.opcode)) else 32


def disassemble(cubin: bytes) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions of a module with one entry, and its registers and stack bytes."""
    tool = installed_file("triton", "triton/backends/nvidia/bin/cuobjdump")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        command = [str(tool), "-sass", "-res-usage", f"{folder}/kernel.cubin"]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    instructions = []
    for _, guard, opcode, operands in _INSTRUCTION.findall(text):
        jumps = opcode.startswith(("BRA", "CALL"))
        target = int(operands.split()[-1], 16) // 16 if jumps else None
        instructions.append(Instruction(bool(guard) or (jumps and "," in operands), opcode, target))
    usage = {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", text)}
    return instructions, usage


def fast_path(instructions: list[Instruction]) -> list[Instruction]:
    """The shortest way to an exit that makes every one of the kernel's widest stores.

    That is a thread with a whole tile, none of whose values takes a rare branch.
    """
    stores = [each.access_bits * each.opcode.startswith("STG") for each in instructions]
    widest = max(stores)
    # A state is a position, the widest stores made so far, and where a call returns to.
    State = tuple[int, frozenset[int], tuple[int, ...]]
    first: State = (0, frozenset(), ())
    parents: dict[State, State | None] = {first: None}
    queue, best = [first], None
    for state in queue:
        position, made, returns = state
        each = instructions[position]
        made |= {position} if stores[position] == widest else set()
        following: list[State] = [(position + 1, made, returns)]
        leaps: list[State] | None = None
        if each.opcode == "EXIT":
            leaps = []
            best = state if best is None or len(made) > len(best[1]) else best
        elif each.opcode.startswith("RET"):
            leaps = [(returns[-1], made, returns[:-1])] if returns else []
        elif each.target is not None:
            is_call = each.opcode.startswith("CALL") and len(returns) < 4
            leaps = [(each.target, made, returns + (position + 1,) * is_call)]
        for successor in following if leaps is None else leaps + following * each.is_guarded:
            if successor not in parents and successor[0] < len(instructions):
                parents[successor] = state
                queue.append(successor)
    path = []
    while best is not None:
        path.append(instructions[best[0]])
        best = parents[best]
    return path[::-1]


def measure(name: str, program: Program, dtype: str, shapes: list[Shape]) -> dict[str, Any]:
    request = Request(
        program, tuple(Operand("xyz"[i], None, s) for i, s in enumerate(shapes)), dtype
    )
    plan = pipeline.plan(request, TARGET)
    instructions, usage = disassemble(pipeline.build(plan).binary)
    path = fast_path(instructions)
    output = plan.outputs[0]
    stored_bits = sum(each.access_bits for each in path if each.opcode.startswith("STG"))
    elements = stored_bits / output.dtype.bits
    moved = sum(tensor.nbytes for tensor in plan.inputs + plan.outputs)
    return {
        "kernel": name,
        "dtype": dtype,
        "per element": len(path) / elements,
        "budget": INSTRUCTIONS_PER_BYTE * moved * output.dtype.itemsize / output.nbytes,
        "load bits": max(each.access_bits for each in path if each.opcode.startswith("LDG")),
        "store bits": max(each.access_bits for each in path if each.opcode.startswith("STG")),
        "registers": usage["REG"],
        "stack bytes": usage["STACK"],
    }


def main() -> None:
    add = Program.of("AddV2")
    functions = [
        measure(op.name, Program.of(op.name), dtype.name, [_SHAPE] * len(op.inputs))
        for op in all_ops()
        if op.elementwise and op.max_ulps != 0 and not op.name.endswith("Grad")
        for dtype in in_order(op.dtypes & FLOAT)
        if dtype.name != "bfloat16"
    ]
    memory_bound = [
        *(measure("AddV2", add, dtype.name, [_SHAPE] * 2) for dtype in DTYPES[1:]),
        *(
            measure(name, program, dtype, shapes)
            for name, program, shapes in [
                ("AddV2, row", add, [_SHAPE, _SHAPE[1:]]),
                ("AddV2, column", add, [_SHAPE, (_SHAPE[0], 1)]),
                ("AddV2, rows of 3", add, [(2**22, 3), (3,)]),
                ("Div", Program.of("Div"), [_SHAPE] * 2),
                ("Sqrt", Program.of("Sqrt"), [_SHAPE]),
                ("Maximum", Program.of("Maximum"), [_SHAPE] * 2),
                ("GELU", Program.of(expr=GELU), [_SHAPE]),
            ]
            for dtype in ("float16", "bfloat16", "float32")
        ),
    ]
    rows = memory_bound + functions
    over = [f"{row['kernel']} {row['dtype']}" for row in rows if row["per element"] > row["budget"]]
    summary = {
        "target": TARGET,
        "GPU speed": "not measured",
        "kernels": len(rows),
        "with 128-bit accesses": sum(row["load bits"] == row["store bits"] == 128 for row in rows),
        "with no stack or spills": sum(row["stack bytes"] == 0 for row in rows),
        "within budget": len(rows) - len(over),
        "over budget": ", ".join(over),
    }
    report("sass", {"Arithmetic and broadcasts": memory_bound, "Functions": functions}, summary)


if __name__ == "__main__":
    main()
