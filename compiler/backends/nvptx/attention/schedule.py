"""Which kernel an attention has on the GPU, and how its keys are split between blocks."""

import math

from compiler.backends.nvptx.attention import tensor_attention
from compiler.backends.nvptx.attention.online_softmax import launch
from compiler.backends.nvptx.attention.tiled import SIDE, TEAM, TiledAttention
from compiler.backends.nvptx.threads import MULTIPROCESSORS
from compiler.codegen.kernel import LaunchConfig
from compiler.dtypes import BFLOAT16, HALF
from compiler.ir.hlo.attention import Attention
from compiler.ir.hlo.movement import half_factor
from compiler.ir.loops import Fusion
from compiler.ir.sizes import ceil_div, power_of_two_for, surely_at_most
from compiler.ir.value import Value
from compiler.passes.attention.decoding import are_few, split_keys, splits_for
from compiler.passes.fusion.fuse import source_of

# A tile takes this many bytes of each query and key, and of each value, so that all fit in shared
# memory.
_SLAB_BYTES, _COLUMN_BYTES = 256, 512
_FEW_QUERIES = 128
_ENOUGH_BLOCKS = 4 * MULTIPROCESSORS


def prepared(attention: Attention, capability: int) -> Value | None:
    """The attention as a node that a kernel can run, or None if reductions are quicker.

    Few queries would leave most of the card idle, so their keys are split between blocks.
    """
    *batch, queries, keys = attention.scores
    is_large = surely_at_most(tensor_attention.MANY_QUERIES + 1, queries)
    if attention.scoring.precision == "medium" and capability >= 80 and is_large:
        q, k, v = (half_factor(x, BFLOAT16) for x in attention[:3])
        attention = attention._replace(q=q, k=k, v=v)
    if not are_few(queries, keys, _FEW_QUERIES):
        return attention.node
    tiles = math.prod(batch) * ceil_div(queries, SIDE)
    # One query leaves nearly all of a tile idle. Reductions then do better, if they fill the card.
    is_quick = source_of(attention.v).dtype in HALF and not surely_at_most(keys, SIDE)
    if queries == 1 and surely_at_most(_ENOUGH_BLOCKS // 2, tiles) and not is_quick:
        return None
    splits = splits_for(tiles, _ENOUGH_BLOCKS, keys)
    return attention.node if splits == 1 else split_keys(attention, splits)


def schedule(fusion: Fusion, target: str) -> LaunchConfig:
    if config := tensor_attention.schedule(fusion, target):
        return config
    queries, _, depth, columns = fusion.extents[-4:]
    itemsize = fusion.nest.find("dot")[0].dtype.itemsize
    slab = power_of_two_for(depth, SIDE, _SLAB_BYTES // itemsize)
    width = power_of_two_for(columns, SIDE, _COLUMN_BYTES // itemsize)
    # More rows to a thread do more for each load, but leave fewer threads to fill the card.
    is_many = surely_at_most(MULTIPROCESSORS, fusion.extent(reduced=False) // (queries * columns))
    rows = 4 if is_many and width * itemsize < _COLUMN_BYTES else 2
    chosen = TiledAttention(rows, slab, surely_at_most(depth, slab), width)
    return launch(fusion, chosen, (SIDE, width), SIDE // rows * TEAM)
