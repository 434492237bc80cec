"""Pooling on the GPU: a thread for each result, or for each vector of channels."""

from typing import NamedTuple

from compiler.backends import windows
from compiler.backends.nvptx.threads import (
    BLOCK,
    PtxBody,
    divisors,
    index_type,
    sizes,
    vector_length,
)
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig, ceil_div
from compiler.ir.loops import Fusion, Windows
from compiler.ir.machine import bitcast

_DIVISORS = ("channels", "columns", "rows")


def schedule(fusion: Fusion) -> LaunchConfig:
    geometry, length = fusion.geometry, vector_length(fusion.nest)
    assert isinstance(geometry, Windows)
    length = length if geometry.channels % length == 0 else 1
    size = windows.sizes(geometry)
    source = geometry.images * size["source_rows"] * size["source_columns"] * geometry.channels
    reach = max(axis.size + 2 * axis.window + axis.stride for axis in geometry.pooling[:2])
    dtype = index_type(max(fusion.size, source, reach))
    scalars = sizes(dtype, {"elements": fusion.size, **size})
    scalars |= divisors(dtype, {name: size[name] for name in _DIVISORS})
    grid = (ceil_div(fusion.size, BLOCK * length), 1, 1)
    return LaunchConfig(Pooled(*windows.slides(geometry), length), scalars, grid, BLOCK)


class Pooled(NamedTuple):
    down: windows.Slide
    across: windows.Slide
    length: int

    def emit(self, body: PtxBody) -> None:
        out, dtype = body.out, body["elements"].dtype
        index = (out.special("ctaid.x", dtype) * BLOCK + out.special("tid.x", dtype)) * self.length

        def compute() -> None:
            pixel, channel = out.divide(index, "channels")
            image_row, column = out.divide(pixel, "columns")
            image, row = out.divide(image_row, "rows")
            site = windows.Site(*(bitcast(x, dtype.signed) for x in (image, row, column, channel)))
            windows.Pool(body, self[:2], site, Lanes(1, self.length), None).emit()

        out.when(index < body["elements"], compute)
