"""The `lhlo` and `scalar` stages: loop nests over buffers.

A body is a graph of shapeless values. Its leaves are constants, `count`s (sizes that are passed as
arguments), `coordinate`s (loop variables) and `load`s. It may hold anchors, which need loops of
their own. In `scalar`, a complex value is two values.

A load's index is affine in the loop variables, as its `Access` says. A gather's load also has an
operand, its displacement: any int64 value, which is added to that index.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from compiler.dtypes import DType
from compiler.errors import Fault
from compiler.ir.kinds import ANCHORS, ORDERINGS
from compiler.ir.rewrite import from_table, to_table, walk
from compiler.ir.value import Value
from compiler.request import Precision, Shape

NestKind = Literal[
    "map", "reduce", "scan", "sort", "merge", "scatter", "fold", "dot", "attention", "window"
]

# In elements: a small constant, or the name of an argument.
Stride = int | str


class Strided(NamedTuple):
    """The index of an access that is not dense."""

    strides: tuple[Stride, ...]
    offset: str | None
    # The loops along which the displacement varies.
    gathers_along: tuple[bool, ...]
    # Under padding the index may leave the buffer. This then names the buffer's length.
    limit: str | None
    # Whether every row starts at a multiple of the alignment that the target asked for.
    aligned: bool


class Access(NamedTuple):
    """A buffer, and the loops along which its elements differ. By default it is dense in those."""

    slot: int
    varies: tuple[bool, ...]
    strided: Strided | None = None

    @property
    def is_flat(self) -> bool:
        """Whether its index is the number of the point in the whole nest."""
        return self.strided is None and all(self.varies)

    def step(self, loop: int) -> int | None:
        """From one element to the next along a loop, if that is known when compiling.

        0 is a broadcast, 1 is contiguous, and None is a long stride or a gather.
        """
        if not self.varies[loop]:
            return 0
        if self.strided is None:
            return None if any(self.varies[loop:][1:]) else 1
        stride = self.strided.strides[loop]
        return None if self.strided.gathers_along[loop] or isinstance(stride, str) else stride

    def __repr__(self) -> str:
        if self.strided is None:
            indices = ", ".join(f"i{loop}" for loop, varies in enumerate(self.varies) if varies)
            return f"buffer{self.slot}[{indices}]"
        strides, offset, _, limit, aligned = self.strided
        terms = [f"i{i}" + f" * {x}" * (x != 1) for i, x in enumerate(strides) if x != 0]
        index = " + ".join([*terms, *filter(None, [offset])]) or "0"
        notes = f" below {limit}" * bool(limit) + " aligned" * aligned
        return f"buffer{self.slot}.flat[{index}]{notes}"


class Part(NamedTuple):
    """The attribute of a load or an anchor: what it is, and which part of a complex value."""

    of: Hashable
    part: int = 0
    # How many parts an anchor's first operand has become.
    parts: int = 1


class Store(NamedTuple):
    """What is written at each point: one value, or a complex one's parts.

    Its access is dense, unless a map appends to an input.
    """

    access: Access
    values: tuple[Value, ...]


class Nest(NamedTuple):
    """One kernel, with no sizes in it. Loops run from the outermost in."""

    kind: NestKind
    reduced: tuple[bool, ...]
    buffers: tuple[DType, ...]
    stores: tuple[Store, ...]
    # Whether the last buffer is the status word, which a `check` sets.
    has_status: bool = False
    # In `scalar`: the anchors that the schedule was chosen for, which folding may leave unused.
    anchors: tuple[Value, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.reduced)

    @property
    def read_only(self) -> int:
        """How many buffers it only reads. Those come first."""
        return self.stores[0].access.slot

    @property
    def results(self) -> list[Value]:
        return [value for store in self.stores for value in store.values]

    @property
    def has_dense_stores(self) -> bool:
        return all(store.access.strided is None for store in self.stores)

    @property
    def stores_per_term(self) -> list[Store]:
        """In a reduction, the stores of a value for every term, such as softmax's."""
        return [store for store in self.stores if all(store.access.varies)]

    @property
    def stores_per_result(self) -> list[Store]:
        return [store for store in self.stores if not all(store.access.varies)]

    @property
    def accesses(self) -> list[Access]:
        """The accesses of its loads."""
        return accesses_under([*self.results, *self.anchors])

    def accesses_after(self, anchors: Sequence[Value]) -> list[Access]:
        """The accesses of the loads that follow the anchors, as a residual's does, and stores."""
        loads = [x.attr.of for x in walk(self.results, anchors) if x.op == "load"]
        return list(dict.fromkeys([*loads, *(store.access for store in self.stores)]))

    def loops(self, reduced: bool) -> list[int]:
        return [loop for loop in range(self.rank) if self.reduced[loop] == reduced]

    def find(self, *ops: str) -> list[Value]:
        return [value for value in walk([*self.results, *self.anchors]) if value.op in ops]

    @property
    def rounded_sums(self) -> list[Value]:
        """In `lhlo`, the anchors whose bits depend on the order of their terms."""
        anchors = [x for x in self.find(*ANCHORS) if x.dtype.kind in ("float", "complex")]
        rules = [getattr(x.attr.of, "update", x.attr.of) for x in anchors]
        pairs = zip(anchors, rules, strict=True)
        return [x for x, rule in pairs if rule not in ("max", "min", "replace")]

    def __reduce__(self) -> tuple[Any, ...]:
        table, numbers = to_table(self.results)
        stores = [(access, [numbers[x] for x in values]) for access, values in self.stores]
        return _nest_from_table, (table, stores, self._asdict() | {"stores": ()})


def _nest_from_table(table: list[Any], stores: list[Any], fields: dict[str, Any]) -> Nest:
    values = from_table(table)
    rebuilt = (Store(access, tuple(values[x] for x in numbers)) for access, numbers in stores)
    return Nest(**fields)._replace(stores=tuple(rebuilt))


def accesses_under(values: Sequence[Value]) -> list[Access]:
    return list(dict.fromkeys(value.attr.of for value in walk(values) if value.op == "load"))


def loops_under(values: Sequence[Value], rank: int) -> tuple[bool, ...]:
    """Which loops the values vary along."""
    order = walk(values)
    # The results of these ops vary along loops that none of their loads need vary with.
    if any(value.op in ORDERINGS or value.op in ("dot", "window") for value in order):
        return (True,) * rank
    found = {value.attr for value in order if value.op == "coordinate"}
    accesses = accesses_under(values)
    return tuple(loop in found or any(x.varies[loop] for x in accesses) for loop in range(rank))


class Fusion(NamedTuple):
    """A nest with the sizes of one request."""

    nest: Nest
    extents: Shape
    # The arguments size0, size1 and so on: strides, offsets and counts.
    sizes: tuple[int, ...]
    # A reduction that is split writes one partial result for each range of its terms.
    splits: int
    # The most times that counted loops run an instruction of the body.
    trips: int
    # The elements in its largest buffer.
    reach: int
    # What the arguments fault0, fault1 and so on report.
    faults: tuple[Fault, ...] = ()
    # What its product is allowed. A schedule that acts on this says so in its own fields, which
    # are part of the kernel's identity, so other kernels are shared between precisions.
    precision: Precision = "highest"
    # Whether its rows may also run in a batch, so that a few should be summed as many would be.
    has_rows: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    def size_named(self, argument: str) -> int:
        return self.sizes[int(argument.removeprefix("size"))]

    def extent(self, reduced: bool) -> int:
        return math.prod(self.extents[loop] for loop in self.nest.loops(reduced))

    def addressing(self, access: Access) -> tuple[int, list[int]]:
        """An access's offset and its stride along each loop, leaving out any displacement."""
        if access.strided is None:
            spans = [
                x if varies else 1 for x, varies in zip(self.extents, access.varies, strict=True)
            ]
            return 0, [math.prod(spans[i + 1 :]) * varies for i, varies in enumerate(access.varies)]
        offset, *strides = (
            self.size_named(x) if isinstance(x, str) else x
            for x in (access.strided.offset or 0, *access.strided.strides)
        )
        return offset, strides
