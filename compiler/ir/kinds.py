"""Every kind of node from `hlo` down, with its properties. The math primitives are elementwise."""

import enum
from typing import NamedTuple


class Stage(enum.Flag):
    HLO = enum.auto()
    LHLO = enum.auto()
    SCALAR = enum.auto()


class Family(enum.Enum):
    # A source has no operands, and is computed where it is used.
    SOURCE = enum.auto()
    MEMORY = enum.auto()
    # Elementwise, with operands and a result of one type.
    ARITHMETIC = enum.auto()
    COMPARISON = enum.auto()
    # Elementwise, with types of its own.
    ELEMENTWISE = enum.auto()
    # Each element is one of the first operand's, found by an index rule.
    MOVEMENT = enum.auto()
    # An anchor needs loops of its own, and so decides its kernel's iteration space.
    ANCHOR = enum.auto()
    # These have positions or lengths that are computed at run time.
    SLICING = enum.auto()
    CONTROL = enum.auto()


class Kind(NamedTuple):
    family: Family
    stages: Stage


_ALL = Stage.HLO | Stage.LHLO | Stage.SCALAR
_TENSORS, _UNEXPANDED, _NESTS = Stage.HLO, Stage.HLO | Stage.LHLO, Stage.LHLO | Stage.SCALAR

KINDS: dict[str, Kind] = {
    op: Kind(family, stages)
    for family, stages, ops in [
        (Family.SOURCE, _ALL, "const count"),
        (Family.SOURCE, _TENSORS, "iota table"),
        (Family.SOURCE, _NESTS, "coordinate"),
        (Family.MEMORY, _TENSORS, "input append"),
        (Family.MEMORY, _NESTS, "load"),
        (Family.ARITHMETIC, _ALL, "add sub mul div rem neg max min fma mulhi"),
        (Family.ARITHMETIC, _ALL, "and or xor not shl shr popcount"),
        (Family.ARITHMETIC, _ALL, "sqrt floor ceil trunc rint copysign"),
        (Family.COMPARISON, _ALL, "eq ne lt le"),
        (Family.ELEMENTWISE, _ALL, "select abs convert bitcast check tabulated"),
        (Family.ELEMENTWISE, _UNEXPANDED, "cast complex real imag"),
        (Family.ELEMENTWISE, _TENSORS, "pad copy"),
        (Family.ELEMENTWISE, _NESTS, "lookup dequantise"),
        (Family.MOVEMENT, _TENSORS, "reshape broadcast view gather"),
        (Family.ANCHOR, _ALL, "reduce dot attention window"),
        (Family.ANCHOR, _ALL, "scan sort merge scatter fold"),
        (Family.ANCHOR, _TENSORS, "compact partial packed_dot custom_dot elementwise_for"),
        (Family.SLICING, _TENSORS, "slice update_slice trim fill_tail nonzero compress"),
        (Family.CONTROL, _ALL, "result"),
        (Family.CONTROL, _TENSORS, "for while if serial appended"),
        (Family.CONTROL, _NESTS, "loop carried variable"),
        (Family.CONTROL, Stage.SCALAR, "cond"),
    ]
    for op in ops.split()
}


def ops_of(*families: Family) -> frozenset[str]:
    return frozenset(op for op, kind in KINDS.items() if kind.family in families)


SOURCES = ops_of(Family.SOURCE)
MOVEMENTS = ops_of(Family.MOVEMENT)
ANCHORS = ops_of(Family.ANCHOR)
SLICING = ops_of(Family.SLICING)
# The anchors of `ir/hlo/ordering.py`, each of which names its kernel's kind.
ORDERINGS = frozenset({"scan", "sort", "merge", "scatter", "fold"})
_NOT_ELEMENTWISE = ops_of(Family.MEMORY, Family.CONTROL) | SOURCES | MOVEMENTS | ANCHORS | SLICING


def is_elementwise(op: str) -> bool:
    return op not in _NOT_ELEMENTWISE


def is_formula(op: str) -> bool:
    """Whether it is elementwise, has no effect, and means the same wherever its operands lie."""
    return is_elementwise(op) and op not in ("pad", "copy", "check")
