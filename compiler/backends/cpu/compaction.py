"""Keeping the flagged elements of a vector on the host. A task appends those of one range.

A register's flagged lanes are moved to its front, and it is stored where the last one's ended.
"""

from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    each_run,
    each_task,
    launch_config,
    vector_width,
)
from compiler.backends.cpu.vectors.cursor import CpuBody, Cursor
from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.codegen.body import Coordinates
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes, llvm_type
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import read, write
from compiler.codegen.updates import ScatterOperands
from compiler.dtypes import BOOLEAN, INT64, UINT8, UINT32, UINT64
from compiler.ir.loops import Fusion, Nest
from compiler.ir.machine import bitcast, convert, minimum
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const

# Compacting adds this many instructions to the body's, for each element.
_STEPS = 4


def is_compaction(nest: Nest) -> bool:
    return nest.kind == "scatter" and nest.find("scatter")[0].attr.of.update == "append"


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    nest, terms = fusion.nest, fusion.extent(reduced=True)
    chunk = fusion.size_named(ScatterOperands.of(nest).rows.attr)
    # The kept lanes must fit one register: LLVM joins two by an aligned store to any address.
    word = max(UINT32.itemsize, nest.find("scatter")[0].dtype.part.itemsize)
    width = min(vector_width(nest, processor), processor.vector_bytes // word)
    tasks = ceil_div(terms, chunk)
    return launch_config(Compaction(width), fusion, tasks, chunk, _STEPS, terms=terms)


class Compaction(NamedTuple):
    width: int

    def emit(self, body: CpuBody) -> None:
        each_task(body, lambda task: _append_range(body, Lanes(self.width), task))


def _append_range(body: CpuBody, lanes: Lanes, task: Value) -> None:
    out, anchor, loops = body.out, body.nest.find("scatter")[0], body.nest.loops(reduced=True)
    starts, chunk, *wanted = anchor.args
    # The task writes the result from `first` up to `limit`.
    first, limit = const(0, INT64), body["terms"]
    if not anchor.attr.of.is_filled:
        pointer = body.pointers[starts.attr.of.slot]
        (first,), (following,) = (read(out, pointer, task + step) for step in (0, 1))
        limit = minimum(following, limit)

    def append(at: Coordinates, step: Value, mask: Value | None, end: Value) -> State:
        cursor = Cursor(body, {**at, loops[-1]: at[loops[-1]] + step}, lanes, mask)
        is_kept, *parts = out.compute(body.instantiate(wanted, cursor))
        is_kept = is_kept if mask is None else is_kept & mask
        kept = [_moved_to_front(out, x, is_kept, lanes) for x in parts]
        number = out.count(is_kept, lanes)

        def store(is_partial: bool) -> None:
            front = out.first_lanes(number, lanes) if is_partial else None
            for one in body.nest.stores:
                write(out, body.pointers[one.access.slot], end, kept, lanes, front)

        out.when(limit < end + lanes.width, lambda: store(True), lambda: store(False))
        return [end + number]

    def run(at: Coordinates, _distance: Value, length: Value, *end: Value) -> State:
        whole = length & -lanes.width

        def last(step: Value, end: Value) -> State:
            return append(at, step, out.first_lanes(length - step, lanes), end)

        state = out.loop(0, whole, lanes.width, lambda step, end: append(at, step, None, end), end)
        return out.loop(whole, length, lanes.width, last, state)

    each_run(body, loops, *block_range(task, body[chunk.attr], body["terms"]), run, [first])


def _moved_to_front(out: CpuEmitter, x: Value, is_kept: Value, lanes: Lanes) -> Value:
    """The kept lanes, first in a register. LLVM moves only words, so narrower lanes are widened."""
    x = convert(x, UINT8) if x.dtype is BOOLEAN else x
    word = UINT64 if x.dtype.bits == 64 or lanes.width == 2 else UINT32
    words = convert(bitcast(x, x.dtype.unsigned), word)
    vector, flags = (llvm_type(y.dtype, lanes.width) for y in (words, is_kept))
    operands = f"{vector} {out.names(words, lanes)[0]}, {flags} {out.names(is_kept, lanes)[0]}"
    call = f"call {vector} @llvm.experimental.vector.compress({operands}, {vector} poison)"
    moved = out.register(word, [out.assign(call)], lanes.width)
    return bitcast(convert(moved, x.dtype.unsigned), x.dtype)
