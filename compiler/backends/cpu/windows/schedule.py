"""How a `window` nest is cut into tasks: each is some blocks of channels of a patch of pixels.

A dilated window over every few pixels is a plain window over the pixels that lie a dilation apart.
So a task takes the results of one phase along each axis, and the kernel knows no dilation.
"""

import math
from typing import NamedTuple

from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.tasks import (
    block_range,
    each_task,
    even_share,
    launch_config,
    outgrows_caches,
)
from compiler.backends.cpu.vectors.cursor import CpuBody
from compiler.backends.cpu.windows import byte_rows
from compiler.backends.cpu.windows.block import ChannelBlock
from compiler.backends.cpu.windows.blocking import Blocking
from compiler.backends.cpu.windows.byte_lowering import Sliding
from compiler.backends.cpu.windows.ranges import Patch, WindowLoops
from compiler.backends.cpu.windows.stage import StagedRows
from compiler.codegen.kernel import LaunchConfig
from compiler.ir.loops import Fusion
from compiler.ir.sizes import ceil_div, largest, round_up, smallest
from compiler.ir.value import Value

# A taller patch stages fewer rows twice. Like a product's rows, an image of more than the first
# number of rows is cut in even parts, so that each thread finds its part in its own cache.
_UNCUT_ROWS, _MOST_ROWS = 10, 16
# This many multiplications of registers hide the set-up of a task.
_TASK_PRODUCTS = 4096
_TASKS_WANTED = 16
# A patch should do this many multiplications for each register that it stages twice.
_PRODUCTS_PER_COPY = 16


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    (anchor,) = fusion.nest.find("window")
    blocking, has_loop = anchor.attr.of
    loops = WindowLoops.of(has_loop)
    if isinstance(blocking, Sliding):
        return byte_rows.schedule(fusion, blocking, loops)
    numbers = [x.attr for x in anchor.args[2:]]

    def extent(loop: int | None) -> int:
        return 1 if loop is None else fusion.extents[loop]

    together = blocking.groups * blocking.group_results
    blocks = ceil_div(extent(loops.results), together) * blocking.pieces
    sizes, in_image, pixels = {"blocks": blocks}, 1, 1
    for axis, loop in reversed(list(enumerate(loops.positions))):
        stride, dilation, before = map(fusion.size_named, numbers[3 * axis :][:3])
        spacing = dilation // math.gcd(stride, dilation)
        positions, phases = ceil_div(extent(loop), spacing), smallest(spacing, extent(loop))
        if axis == len(loops.positions) - 1:
            length = round_up(even_share(positions, blocking.columns), blocking.pixels)
        elif axis == len(loops.positions) - 2:
            length = _patch_rows(positions, blocks * in_image * phases, blocking)
        else:
            length = 1
        patches = ceil_div(positions, length)
        own = {"stride": stride, "dilation": dilation, "before": before, "spacing": spacing}
        own |= {"phases": phases, "length": length, "patches": patches}
        sizes |= {f"{name}{axis}": size for name, size in own.items()}
        in_image, pixels = in_image * phases * patches, pixels * length
    steps = blocking.steps * blocking.unrolled + 2 * math.prod(blocking.strides)
    task_blocks = smallest(blocks, largest(1, _TASK_PRODUCTS // (pixels * steps)))
    sizes |= {"task_blocks": task_blocks, "patch_tasks": ceil_div(blocks, task_blocks)}
    tasks = extent(loops.batch) * in_image * sizes["patch_tasks"]
    elements = task_blocks * pixels * blocking.lanes.total
    return launch_config(
        Patches(blocking, loops, outgrows_caches(fusion.reach)),
        fusion,
        tasks,
        elements,
        steps,
        **sizes,
    )


def _patch_rows(rows: int, other_tasks: int, blocking: Blocking) -> int:
    """A patch's rows. With few tasks they are fewer, while staging the overlaps costs little."""
    parts = smallest(ceil_div(rows, _UNCUT_ROWS), 2 * ceil_div(rows, 2 * _MOST_ROWS))
    staged = blocking.window[-2] * blocking.row_pitch // (blocking.columns * blocking.lanes.total)
    least = ceil_div(_PRODUCTS_PER_COPY * max(1, staged), blocking.steps * blocking.unrolled)
    wanted = smallest(ceil_div(_TASKS_WANTED, other_tasks), rows // least)
    return ceil_div(rows, largest(parts, wanted))


class Patches(NamedTuple):
    blocking: Blocking
    loops: WindowLoops
    prefetches_results: bool

    def emit(self, body: CpuBody) -> None:
        out, blocking = body.out, self.blocking

        def task(number: Value) -> None:
            number, part = out.divide(number, "patch_tasks")
            patch = Patch(body, number, self.loops, blocking.has_plain_rows)
            stage = StagedRows(patch, blocking, body.nest.find("window")[0].args[0])
            first, end = block_range(part, body["task_blocks"], body["blocks"])
            out.loop(
                first,
                end,
                1,
                lambda x: ChannelBlock(patch, stage, x, blocking).emit(self.prefetches_results),
            )

        each_task(body, task)
