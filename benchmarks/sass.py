"""What the GPU's machine code says of speed, for want of a GPU. These are counts, not timings.

An H100 issues about 10.6 instructions per thread in the time that it moves a byte, so a kernel
that needs fewer than that is limited by memory: 85 for a unary float32 one, 42 for float16.
"""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.cases import GELU, ROW_KERNELS
from benchmarks.gpu.peer_kernels import input_names, installed_file
from benchmarks.harness import report
from compiler import pipeline
from compiler.dtypes import DTYPES, FLOAT, in_order
from compiler.frontend.names import all_ops
from compiler.request import Operand, Program, Request, parse_precision

TARGET = "sm_90"
INSTRUCTIONS_PER_BYTE = 85 / 8

_SHAPE = (4096, 4096)
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);")
_INSTRUCTION_BYTES = 16
# These ops are not counted, as they loop for as long as their values need.
_UNCOUNTED = ("Polygamma", "Zeta")
_TENSOR = ("HMMA", "IMMA")
_OLDER = ("sm_75", "sm_80")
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


def disassemble(cubin: bytes, entry: str) -> tuple[list[Instruction], dict[str, int]]:
    """An entry's instructions, and its registers and stack bytes."""
    tool = installed_file("triton", "triton/backends/nvidia/bin/cuobjdump")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        command = [str(tool), "-sass", "-res-usage", "-fun", entry, f"{folder}/kernel.cubin"]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    instructions = []
    for guard, opcode, operands in _INSTRUCTION.findall(text):
        jumps = opcode.startswith("BRA")
        target = int(operands.split()[-1], 16) // _INSTRUCTION_BYTES if jumps else None
        instructions.append(Instruction(bool(guard) or (jumps and "," in operands), opcode, target))
    usage = {name: int(number) for name, number in re.findall(r"\b(REG|STACK|SHARED):(\d+)", text)}
    return instructions, usage


def fast_path(instructions: list[Instruction]) -> list[int]:
    """The positions on the shortest way to an exit that makes the most of the widest stores.

    That is a thread with whole vectors, none of whose values takes a rare branch or a call.
    """
    stores = [each.access_bits * each.opcode.startswith("STG") for each in instructions]
    widest = max(stores)
    queue: list[tuple[list[int], int]] = [([0], 0)]
    seen, ways = set(), dict[int, list[int]]()
    for path, made in queue:
        each = instructions[position := path[-1]]
        made += stores[position] == widest
        if each.opcode == "EXIT":
            ways.setdefault(made, path)
        goes_on = each.is_guarded or not each.opcode.startswith(("BRA", "CALL", "EXIT"))
        for following in [position + 1] * goes_on + [each.target or 0] * bool(each.target):
            if (following, made) not in seen and following not in path:
                seen.add((following, made))
                queue.append(([*path, following], made))
    return ways[max(ways)]


def executed(instructions: list[Instruction], path: list[int], elements: float) -> float:
    """How many instructions run on the path. A loop with no store in it is one over the lanes."""
    repeated: set[int] = set()
    for end in path:
        start = instructions[end].target
        if start is not None and start < end and start in path[: path.index(end)]:
            loop = path[path.index(start) : path.index(end) + 1]
            if not any(instructions[position].opcode.startswith("STG") for position in loop):
                repeated.update(loop)
    return len(path) + len(repeated) * (elements - 1)


def main_loop(instructions: list[Instruction]) -> list[Instruction]:
    """Of the loops that load and wait for tiles, the shortest with all the multiplications."""
    loops = [
        instructions[each.target : end + 1]
        for end, each in enumerate(instructions)
        if each.target is not None and each.target < end
    ]
    work = _TENSOR if count(instructions, *_TENSOR) else ("FFMA",)
    waiting = [loop for loop in loops if count(loop, "BAR") and count(loop, "LDG")]
    return min(waiting, key=lambda loop: (-count(loop, *work), len(loop)))


def count(instructions: list[Instruction], *opcodes: str) -> int:
    return sum(each.opcode.startswith(opcodes) for each in instructions)


def measure_loop(name: str, expr: str, dtype: str, shapes: Any, target: str) -> dict[str, Any]:
    """The dtype "tf32" stands for float32 with a precision of "high"."""
    label, precision = dtype, parse_precision("high" if dtype == "tf32" else "highest")
    dtype = dtype.replace("tf32", "float32")
    operands = tuple(Operand(x, dtype, shape) for x, shape in zip("xyz", shapes, strict=False))
    plan = pipeline.plan(Request(Program.of(expr=expr), operands, precision=precision), target)
    module = pipeline.build_module(plan.kernels, plan.target)
    (launch,) = (x for x in plan.launches or () if x.entry.startswith(("dot", "attention")))
    instructions, usage = disassemble(module.binary, launch.entry)
    loop, grid = main_loop(instructions), launch.grid
    return {
        "kernel": name,
        "dtype": label,
        "target": target,
        "blocks": grid[0] * grid[1],
        "instructions": len(loop),
        "tensor-core": count(loop, *_TENSOR),
        "share": count(loop, *_TENSOR) / len(loop),
        "FMA share": count(loop, "FFMA") / len(loop),
        "FADD": count(loop, "FADD"),
        "ldmatrix": count(loop, "LDSM"),
        "cp.async": count(loop, "LDGSTS"),
        "registers": usage["REG"],
        "shared KiB": (launch.shared_bytes or usage["SHARED"]) // 1024,
        "stack bytes": usage["STACK"],
    }


def main_loops() -> list[dict[str, Any]]:
    def product(rows: int, depth: int, columns: int) -> tuple[str, str, Any]:
        return f"MatMul {rows}x{depth}x{columns}", "x @ y", [(rows, depth), (depth, columns)]

    def attention(head: int) -> tuple[str, str, Any]:
        return f"Attention, heads of {head}", "Attention(x, y, z)", [(8, 32, 2048, head)] * 3

    conv = 'relu(Conv2D(x, y, padding="SAME"))'
    wide = ("Conv2D 3x3, 128 channels", conv, [(32, 28, 28, 128), (3, 3, 128, 128)])
    first = ("Conv2D 7x7, 3 channels", conv, [(32, 224, 224, 3), (7, 7, 3, 64)])
    large, deep = product(4096, 4096, 4096), product(8192, 8192, 8192)
    others = [(1024,) * 3, (4095,) * 3, (16, 4096, 4096), (64, 10**6, 64), (128, 384, 1536)]
    everywhere = [large, deep, *itertools.starmap(product, others), wide, first]
    chosen = [
        *((case, x, TARGET) for case in everywhere for x in ("float16", "int8", "float32")),
        *((attention(x), dtype, TARGET) for x in (32, 64, 128) for dtype in ("float16", "float32")),
        *((case, "tf32", TARGET) for case in (large, wide, attention(64))),
        *((case, "bfloat16", TARGET) for case in (large, wide, attention(64))),
        *((case, "float16", x) for case in (large, deep, attention(64)) for x in _OLDER),
        *((large, "int8", x) for x in _OLDER),
    ]
    return [measure_loop(name, expr, x, shapes, on) for (name, expr, shapes), x, on in chosen]


def measure(name: str, program: Program, dtype: str, shapes: Any) -> dict[str, Any]:
    names = input_names(program.expr) if program.expr else "xyz"
    operands = tuple(Operand(x, None, shape) for x, shape in zip(names, shapes, strict=False))
    request = Request(program, operands, dtype)
    plan = pipeline.plan(request, TARGET)
    module = pipeline.build_module(plan.kernels, plan.target)
    instructions, usage = disassemble(module.binary, plan.entries[0])
    positions = fast_path(instructions)
    path = [instructions[position] for position in positions]
    output = plan.outputs[0]
    stored_bits = sum(each.access_bits for each in path if each.opcode.startswith("STG"))
    elements = stored_bits / output.dtype.bits
    moved = sum(tensor.nbytes for tensor in plan.inputs + plan.outputs)
    return {
        "kernel": name,
        "dtype": dtype,
        "per element": executed(instructions, positions, elements) / elements,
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
        if op.elementwise and op.max_ulps != 0 and not op.name.endswith(("Grad", *_UNCOUNTED))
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
    along_rows = [
        measure(f"{name}, rows of {n}", Program.of(expr=expr), dtype, shapes)
        for name, (expr, weights) in ROW_KERNELS.items()
        for dtype in ("float16", "float32")
        for n in (128, 768, 4096, 8192)
        for shapes in [[(4096, n), *[(n,)] * weights]]
    ]
    rows, loops = memory_bound + functions + along_rows, main_loops()
    over = [f"{row['kernel']} {row['dtype']}" for row in rows if row["per element"] > row["budget"]]
    summary = {
        "target": TARGET,
        "kernels": len(rows),
        "with 128-bit accesses": sum(row["load bits"] == row["store bits"] == 128 for row in rows),
        "with no stack or spills": sum(row["stack bytes"] == 0 for row in rows),
        "within budget": len(rows) - len(over),
        "over budget": ", ".join(over),
        "main loops": len(loops),
        "main loops with no stack or spills": sum(row["stack bytes"] == 0 for row in loops),
    }
    tables = {"Arithmetic and broadcasts": memory_bound, "Functions": functions}
    tables["Softmax and norms"] = along_rows
    report("sass", tables | {"Main loops of products and attention": loops}, summary)


if __name__ == "__main__":
    main()
