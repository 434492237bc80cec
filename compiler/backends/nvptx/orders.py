"""What decides the order in which each of the GPU's schedules adds the terms of one result."""

from compiler.backends.nvptx.attention.tensor_attention import TensorAttention
from compiler.backends.nvptx.attention.tiled import TiledAttention
from compiler.backends.nvptx.matmul.codes import Unpacking
from compiler.backends.nvptx.matmul.tensor_matmul import TensorTiled
from compiler.backends.nvptx.matmul.thin import Thin
from compiler.backends.nvptx.matmul.tiled import Tiled
from compiler.backends.nvptx.reduction.rows import RowsInRegisters
from compiler.backends.nvptx.reduction.schedule import Reduce
from compiler.backends.nvptx.scan import Scan
from compiler.codegen.kernel import LaunchConfig
from compiler.ir.loops import Fusion
from compiler.ir.sizes import smallest


def order_of(fusion: Fusion, config: LaunchConfig) -> tuple[object, ...] | None:
    nest, schedule = fusion.nest, config.schedule
    terms = tuple(fusion.extents[loop] for loop in nest.loops(reduced=True))
    count = fusion.extent(reduced=True)
    chunk = smallest(count, config.scalars["chunk"].value) if "chunk" in config.scalars else count
    match schedule:
        case Tiled() | Unpacking():
            return type(schedule).__name__, count, chunk
        case TensorTiled(core, geometry, layouts, summation):
            steps = geometry.slab_bytes, [x.along_depth for x in layouts]
            return repr((core, summation, steps)), count, chunk
        case Thin():
            return repr(schedule._replace(loops=None)), count
        # Where a ragged row starts within a vector depends on the rows before it.
        case Reduce(is_ragged=False) | RowsInRegisters(is_ragged=False) | Scan():
            return repr(schedule), nest.reduced[-1], terms, chunk
        case TiledAttention():
            return repr(schedule._replace(rows=0)), fusion.extents[-4:]
        case TensorAttention():
            return repr(schedule._replace(layouts=(), length=0)), fusion.extents[-4:]
    return None
