"""The `lhlo` and `scalar` stages: loop nests over buffers.

A body is a graph of shapeless values. Its leaves are constants, `load`s and `count`s, and it may
hold results that need loops of their own (`ANCHORS`). In `scalar`, a complex value is two values.
"""

import math
from collections.abc import Hashable
from typing import Literal, NamedTuple

from compiler.dtypes import DType
from compiler.ir.rewrite import walk
from compiler.ir.tensor import Pooling, Transposes
from compiler.ir.value import Value
from compiler.plan import Buffer
from compiler.request import Shape

POOLS = ("max_pool", "window_choice", "window_gather")
ANCHORS = ("reduce", "dot", *POOLS)

Kind = Literal["map", "reduce", "dot", "pool"]


class Access(NamedTuple):
    """A buffer, and the loops along which its elements differ. It is dense in those."""

    slot: int
    varies: tuple[bool, ...]

    def __repr__(self) -> str:
        indices = ", ".join(f"i{loop}" for loop, varies in enumerate(self.varies) if varies)
        return f"buffer{self.slot}[{indices}]"


class Part(NamedTuple):
    """The attribute of a load or an anchor: what it is, and which part of a complex value."""

    of: Hashable
    part: int = 0
    # How many parts an anchor's first operand has become.
    parts: int = 1


class Store(NamedTuple):
    access: Access
    values: tuple[Value, ...]


class Nest(NamedTuple):
    """One kernel, with no sizes in it. Loops run from the outermost in."""

    kind: Kind
    reduced: tuple[bool, ...]
    buffers: tuple[DType, ...]
    stores: tuple[Store, ...]
    # In `scalar`: the anchors that the schedule was chosen for, which folding may leave unused.
    anchors: tuple[Value, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.reduced)

    @property
    def results(self) -> list[Value]:
        return [value for store in self.stores for value in store.values]

    @property
    def stores_per_term(self) -> list[Store]:
        """In a reduction, the stores of a value for every term, such as softmax's."""
        return [store for store in self.stores if all(store.access.varies)]

    @property
    def stores_per_result(self) -> list[Store]:
        return [store for store in self.stores if not all(store.access.varies)]

    def loops(self, reduced: bool) -> list[int]:
        return [loop for loop in range(self.rank) if self.reduced[loop] == reduced]

    def find(self, *ops: str) -> list[Value]:
        return [value for value in walk([*self.results, *self.anchors]) if value.op in ops]


class Product(NamedTuple):
    """The sizes of a `dot` nest. Its last loop is the columns."""

    rows: int
    depth: int
    transposes: Transposes


class Windows(NamedTuple):
    """The sizes of a pool nest, as [images, height, width, channels]; NCHW has one channel."""

    pooling: Pooling
    images: int
    channels: int
    op: str


class Fusion(NamedTuple):
    """A nest with the sizes and buffers of one request."""

    nest: Nest
    extents: Shape
    buffers: tuple[Buffer, ...]
    counts: tuple[int, ...]
    # A reduction that is split writes one partial result for each range of its terms.
    splits: int
    geometry: Product | Windows | None

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    def extent(self, reduced: bool) -> int:
        return math.prod(self.extents[loop] for loop in self.nest.loops(reduced))
