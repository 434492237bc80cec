"""Which kernel an attention has on the host, and how its operands are prepared for it."""

import math

from compiler.backends.cpu.attention import decoding
from compiler.backends.cpu.attention.tiled import DEEPEST_RUN, TiledAttention
from compiler.backends.cpu.processor import Processor
from compiler.codegen.attention import AttentionNest
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import LaunchConfig
from compiler.dtypes import HALF
from compiler.ir.hlo.attention import Attention
from compiler.ir.hlo.movement import stored_within
from compiler.ir.loops import Fusion, accesses_under
from compiler.ir.rewrite import chain_end
from compiler.ir.sizes import ceil_div, surely_at_most, surely_multiple
from compiler.ir.value import Value
from compiler.passes.attention.decoding import are_few, is_row_major, split_keys, splits_for

# Up to this many queries take the decoding kernel.
_FEW_QUERIES = 12
# With fewer tasks, the keys are split, so that the threads get even shares.
_ENOUGH_TASKS = 16


def prepared(attention: Attention) -> Value | None:
    """The attention as a node that a kernel can run, or None if reductions are quicker."""
    (*batch, queries, keys), k, v = attention.scores, attention.k, attention.v
    if are_few(queries, keys, _FEW_QUERIES) and is_row_major(k) and is_row_major(v):
        tasks = math.prod(batch) * ceil_div(queries, decoding.MOST_ROWS)
        splits = splits_for(tasks, _ENOUGH_TASKS, keys)
        return attention.node if splits == 1 else split_keys(attention, splits)
    # Reductions read any layout well, and one query would leave nearly all the lanes idle.
    return None if queries == 1 else attention._replace(k=_widened(k), v=_widened(v)).node


def _widened(x: Value) -> Value:
    """The keys or values, stored as float32 if they are halves.

    The kernel reads them an element at a time, which is too slow a way to widen them.
    """
    source = chain_end(x, lambda y: y.op in ("reshape", "broadcast", "view"))
    is_half = source.op == "cast" and source.args[0].dtype in HALF
    return stored_within(x, source) if is_half else x


def schedule(fusion: Fusion, processor: Processor) -> LaunchConfig:
    queries, keys, depth, _ = fusion.extents[-4:]
    nest = AttentionNest(fusion.nest)
    steps = [x.step(nest.depth) for x in accesses_under([nest.k])]
    steps += [x.step(nest.column) for x in accesses_under([nest.v])]
    if nest.is_partial or (are_few(queries, keys, _FEW_QUERIES) and set(steps) == {1}):
        return decoding.schedule(fusion, processor)
    lanes = Lanes(processor.vector_bytes // nest.dtype.itemsize, 2)
    rows = 8 if processor.vector_registers >= 32 else 6
    suits_pairs = set(steps) == {1} and surely_multiple(depth, 2) and surely_at_most(16, depth)
    rounds = fusion.precision == "medium" and processor.has_bfloat16_products and suits_pairs
    chosen = TiledAttention(lanes, rows, 1 if surely_at_most(depth, DEEPEST_RUN) else 2, rounds)
    return decoding.launch(fusion, chosen, lanes.total)
