"""What decides the order in which each of the host's schedules adds the terms of one result."""

from compiler.backends.cpu.attention.decoding import DecodingAttention
from compiler.backends.cpu.attention.tiled import TiledAttention
from compiler.backends.cpu.matmul.schedule import Tiled
from compiler.backends.cpu.matmul.small import Small
from compiler.backends.cpu.matmul.strips import Strips
from compiler.backends.cpu.reduction.schedule import Reduce
from compiler.backends.cpu.scan import Scan
from compiler.backends.cpu.windows.schedule import Patches
from compiler.codegen.accumulators import LONGEST_RUN
from compiler.codegen.kernel import LaunchConfig
from compiler.ir.hlo.codes import Codes
from compiler.ir.loops import Fusion
from compiler.ir.sizes import surely_multiple
from compiler.passes.scalar.cost import work_per_element

# A body of at most this much work always has four copies, so all such bodies add in one order.
_SHORT_BODY = 200


def order_of(fusion: Fusion, config: LaunchConfig) -> tuple[object, ...] | None:
    nest, schedule = fusion.nest, config.schedule
    terms = tuple(fusion.extents[loop] for loop in nest.loops(reduced=True))
    match schedule:
        case Tiled() | Small() | Strips():
            return _of_product(fusion, config, terms)
        case Reduce():
            visit = schedule.terms
            if visit.row_length or not (visit.long or nest.reduced[-1]):
                return "in turn", terms
            work = max(work_per_element(nest), _SHORT_BODY) * visit.has_whole_vectors
            lanes = (visit.width, work, visit.row_vectors) if nest.reduced[-1] else ()
            return "reduce", lanes, visit.long, schedule.in_bands, terms, fusion.splits
        case TiledAttention() | DecodingAttention():
            return repr(schedule), fusion.extents[-4:]
        case Patches(blocking):
            return (repr(blocking),)
        case Scan():
            return repr(schedule), nest.reduced[-1], terms, fusion.splits
    return None


def _of_product(fusion: Fusion, config: LaunchConfig, terms: tuple[int, ...]) -> tuple[object, ...]:
    """The order of a product's terms. With plain weights, it does not depend on the rows."""
    schedule, layout = config.schedule, fusion.nest.find("dot")[0].attr.of
    depth = fusion.extent(reduced=True)
    if isinstance(layout, Codes) and isinstance(schedule, Tiled):
        blocks = 0 if schedule.is_one_row else config.scalars["block_runs"].value
        return repr(layout), depth, blocks
    # Strips start a new run with each row of a convolution's window.
    restarts = isinstance(schedule, Strips) and not surely_multiple(terms[-1], LONGEST_RUN)
    return "runs", layout.group if layout else 1, depth, terms[-1] if restarts else depth
