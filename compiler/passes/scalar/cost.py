"""How many scalar instructions a value stands for. Fusion and the schedules budget by this."""

import collections
import functools
from collections.abc import Callable, Sequence

from compiler.dtypes import DType
from compiler.ir.kinds import ANCHORS, MOVEMENTS
from compiler.ir.loops import Nest, Part
from compiler.ir.primitive import COMPLEX_RULES, PRIMITIVES
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.sizes import surely_equal
from compiler.ir.value import Value, node
from compiler.passes.scalar.scalarise import expand


@functools.cache
def _expansion(op: str, dtype: DType, operands: tuple[DType, ...]) -> tuple[int, int]:
    """How many instructions one op expands to, and about how many of them run at most."""
    args = tuple(node("load", x, (), Part(index)) for index, x in enumerate(operands))
    order = walk(rewrite([node(op, dtype, args)], expand))
    size = sum(1 for value in order if value.args and value.op not in ("complex", "result"))
    return size, size * max((value.attr for value in order if value.op == "loop"), default=1)


def instructions(value: Value, running: bool = False) -> int:
    """How many instructions a value expands to or, if `running`, about how many run at most."""
    op = value.op
    if op in PRIMITIVES or op == "cast" or _is_complex_arithmetic(value):
        return _expansion(op, value.dtype, tuple([arg.dtype for arg in value.args]))[running]
    return 0 if op == "const" or op in MOVEMENTS else 1


def _is_complex_arithmetic(value: Value) -> bool:
    return value.op in COMPLEX_RULES and value.args[0].dtype.kind == "complex"


@functools.lru_cache(maxsize=16)
def work_per_element(nest: Nest) -> int:
    """An upper estimate of the instructions that one trip of an `lhlo` nest runs."""
    return sum([instructions(x, running=True) for x in walk(nest.results)]) + len(nest.stores)


def work_per_term(outputs: Sequence[Value]) -> Callable[[int], int]:
    """As `work_per_element` before fusion: from a number of terms, to the work for each one.

    The nests are not known yet, so every value of that size counts, with all that could join it.
    """
    by_size: dict[int, list[Value]] = collections.defaultdict(list)

    @functools.cache
    def work(terms: int) -> int:
        # The values are grouped once, as arithmetic on each one's symbolic size is slow.
        for value in () if by_size else walk(outputs):
            by_size[value.size].append(value)
        alike = [x for size, values in by_size.items() if surely_equal(size, terms) for x in values]
        joining = walk(alike, children=lambda x: () if x.op in ANCHORS else x.args)
        return 1 + sum(instructions(x, running=True) for x in joining)

    return work
