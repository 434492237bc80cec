"""Rearranging a warp's sums from the tensor cores' order into vectors of adjacent results.

Each band of 16 rows passes through shared memory. So an epilogue is written once, in a loop, and
its loads and stores coalesce.
"""

import functools
from collections.abc import Callable, Sequence

from compiler.backends.nvptx.tensor_cores.mma import LINES
from compiler.backends.nvptx.tensor_cores.shared_tiles import SharedTile, shared_memory
from compiler.backends.nvptx.threads import WARP
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import UINT32
from compiler.ir.machine import eq
from compiler.ir.value import Value, const

BAND = 2 * LINES


def band_bytes(columns: int) -> int:
    """The shared memory that a warp needs. The padding spreads a fragment's rows over the banks."""
    return BAND * (columns + LINES) * UINT32.itemsize


def for_each_vector(
    sums: Sequence[Value],
    a: SharedTile,
    b: SharedTile,
    columns: int,
    warps: int,
    length: int,
    store: Callable[[Value, Value, Parts], None],
) -> None:
    """Call `store` with a row and a column of the warp's own, and the sums from there on.

    `sums` go by bands, then by fragments of B, in fours. The tiles' memory must be free by now.
    """
    out, dtype, per_band = a.out, sums[0].dtype, columns // 2
    bands = [sums[first : first + per_band] for first in range(0, len(sums), per_band)]
    pitch = columns + LINES
    area = shared_memory(out, warps * band_bytes(columns))._replace(dtype=dtype)
    lane, own = a.thread % WARP, a.thread / WARP * (BAND * pitch)

    def put(band: Sequence[Value]) -> None:
        together = 1 if b.interleaves else 2
        for at in range(0, per_band, together):
            row, column = a.line(at // 2 % 2, lane / 4), b.line(at // 4, lane % 4 * 2 + at % 2)
            values = out.join(band[at : at + together])
            write(out, area, own + row * pitch + column, [values], Lanes(1, together))

    def one_band(number: Value) -> None:
        def one_vector(at: Value) -> None:
            row, column = at / columns, at % columns
            values = read(out, area, own + row * pitch + column, Lanes(1, length))
            store(number * BAND + row, column, values)

        for each, band in enumerate(bands):
            out.when(eq(number, each), functools.partial(put, band))
        out.barrier()  # A warp's own would do, but on sm_80 it takes registers from the main loop.
        out.loop(lane * length, BAND * columns, WARP * length, one_vector, compact=True)
        out.barrier()

    out.loop(const(0, UINT32), len(bands), 1, one_band, compact=True)
