"""A nest as a schedule sees it while it writes the loops: its arguments, loads and stores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from compiler.codegen.emitter import Emitter
from compiler.codegen.memory import Parts
from compiler.codegen.pointer import Pointer
from compiler.codegen.status import set_status
from compiler.dtypes import DType
from compiler.ir.loops import Access, Nest, Store
from compiler.ir.machine import convert
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.serial import SerialNest, mapped
from compiler.ir.value import Value, const

Out = TypeVar("Out", bound=Emitter)
# The index along each loop, by the loop's number.
Coordinates = Mapping[int, Value]
# A reader loads an access's element. The displacement is the loaded part of a gather's index.
Reader = Callable[[Access, Value | None], Parts]


class Point(Protocol):
    """Where in its nest a body is computed: a point for each lane."""

    @property
    def mask(self) -> Value | None:
        """The lanes whose points lie within the nest, if not all do."""

    def coordinate(self, loop: int, dtype: DType) -> Value: ...
    def read(self, access: Access, displacement: Value | None, /) -> Parts: ...


class KernelBody(Generic[Out]):
    """A `scalar` nest, bound to the function that is being written for it."""

    def __init__(self, out: Out, nest: Nest, pointers: Sequence[Pointer]) -> None:
        legal = iter(rewrite([*nest.results, *nest.anchors], out.legal))
        stores = tuple(
            Store(access, tuple(next(legal) for _ in parts)) for access, parts in nest.stores
        )
        self.out = out
        self.nest = nest._replace(stores=stores, anchors=tuple(legal))
        self.pointers = pointers

    def __getitem__(self, argument: str) -> Value:
        return self.out.arguments[argument]

    def extent(self, loop: int) -> Value:
        return self[f"extent{loop}"]

    def coordinates(self, flat: Value, loops: Sequence[int]) -> dict[int, Value]:
        """A row-major index over `loops`, as an index along each."""
        found = {}
        for loop in reversed(loops[1:]):
            flat, found[loop] = self.out.divide(flat, f"extent{loop}")
        return found | dict.fromkeys(loops[:1], flat)

    def offset(
        self, access: Access, at: Coordinates, dtype: DType, displacement: Value | None = None
    ) -> Value:
        """Where an element is in its buffer. Loops that `at` leaves out do not count."""
        offset = None
        if access.strided is None:
            for loop, varies in enumerate(access.varies):
                if varies and loop in at:
                    offset = at[loop] if offset is None else offset * self.extent(loop) + at[loop]
            return const(0, dtype) if offset is None else offset
        # From the outermost term in, so that each partial sum leaves the loops that it can.
        terms = [convert(self[access.strided.offset], dtype)] if access.strided.offset else []
        for loop, stride in enumerate(access.strided.strides):
            if stride != 0 and loop in at:
                scale = convert(self[stride], dtype) if isinstance(stride, str) else stride
                terms.append(at[loop] if stride == 1 else at[loop] * scale)
        terms += [] if displacement is None else [convert(displacement, dtype)]
        return sum(terms[1:], terms[0]) if terms else const(0, dtype)

    def instantiate(
        self,
        values: Sequence[Value],
        point: Point,
        anchors: Mapping[Value, Value] | None = None,
        read: Reader | None = None,
    ) -> list[Value]:
        """`values` at a point, given the results of the nest's anchors, such as its sums.

        `read`, if it is given, makes the loads in place of the point.
        """
        known = dict(anchors or {})
        loaded: dict[tuple[Access, Value | None], Parts] = {}
        for value in walk(values, known):
            args = tuple([known[arg] for arg in value.args])
            match value.op:
                case "load":
                    key = value.attr.of, args[0] if args else None
                    if key not in loaded:
                        loaded[key] = (read or point.read)(*key)
                    known[value] = loaded[key][value.attr.part]
                case "count":
                    known[value] = self[value.attr]
                case "coordinate":
                    known[value] = point.coordinate(value.attr, value.dtype)
                case "tabulated":
                    table = self.pointers[value.args[1].attr.of.slot]
                    known[value] = self.out.byte_lookup(table, args[0])
                case "check":
                    self._report(args[1], self[value.attr], point.mask)
                    known[value] = args[0]
                case _:
                    known[value] = value.with_args(args)
        return [known[value] for value in values]

    def _report(self, is_wrong: Value, code: Value, mask: Value | None) -> None:
        """Set the status word if something is wrong in any lane."""
        out = self.out
        if mask is not None and out.lanes_of(is_wrong).width > 1:
            is_wrong &= mask
        if ("reported", is_wrong) not in out.bound:
            with out.hoisted(out.depth_of(is_wrong)):
                status = self.pointers[-1]
                out.when(out.any(is_wrong), lambda: set_status(out, status, code), likely=False)
                out.bind(("reported", is_wrong), [], 1)

    def store(
        self,
        stores: Sequence[Store],
        point: Point,
        write: Callable[[Access, Parts], None],
        anchors: Mapping[Value, Value] | None = None,
        read: Reader | None = None,
    ) -> None:
        """Compute the stores' values at a point, and hand each to `write`."""
        values = [value for store in stores for value in store.values]
        results = iter(self.out.compute(self.instantiate(values, point, anchors, read)))
        for access, parts in stores:
            write(access, [next(results) for _ in parts])


class SerialBody(Generic[Out]):
    """A serial nest, bound to the function that is being written for it."""

    def __init__(self, out: Out, nest: SerialNest, pointers: Sequence[Pointer]) -> None:
        legal = dict(zip(nest.results, rewrite(nest.results, out.legal), strict=True))
        self.out = out
        self.nest = nest._replace(statements=mapped(nest.statements, lambda x: [legal[x]]))
        # A load must stay behind the checks and the loops that guard it.
        self.pointers = [pointer._replace(constant=False) for pointer in pointers]
