"""`hlo` to `lhlo`: a fusion group becomes a loop nest, with its sizes taken out as arguments.

Ops that move elements leave only the index of a load, and the nest serves other shapes too:

    x[1:] + b, for x of [9, 40]    ->    for i0, i1:
                                           out[i0, i1] = x.flat[i0 * size0 + i1 + size1] + b[i1]
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from compiler.dtypes import BOOLEAN, INT32, INT64, DType
from compiler.errors import Fault
from compiler.ir.control import counted_repeat
from compiler.ir.hlo.attention import PARTIAL_RESULTS, KeyRange
from compiler.ir.hlo.codes import weight_of
from compiler.ir.hlo.tensor import CAST_FACTOR, HALF_FACTOR, cast, precision_of
from compiler.ir.hlo.windows import window_axes
from compiler.ir.index import Affine, Digits, Gathered, Index, loops_for
from compiler.ir.kinds import ANCHORS, MOVEMENTS, ORDERINGS
from compiler.ir.loops import Access, Fusion, Nest, Part, Store, Stride, Strided, loops_under
from compiler.ir.machine import bitcast, convert, maximum, minimum
from compiler.ir.rewrite import walk
from compiler.ir.sizes import hint_of, largest, surely_at_most, surely_equal, surely_multiple
from compiler.ir.value import Value, const, node
from compiler.math.exp import exp
from compiler.passes.fusion.fuse import FusionGroup
from compiler.passes.fusion.space import Visit

# Along the innermost loop, strides up to this are worth a kernel of their own.
_SHORT_STRIDE = 4
# A loop this long fills a vector well enough.
_LONG_ENOUGH = 16


class Lowered(NamedTuple):
    """A nest, and the value in each of its buffers but the status word."""

    fusion: Fusion
    reads: list[Value]
    writes: list[Value]


def lower_group(
    group: FusionGroup, writes: list[Value], alignment: int, inputs: Sequence[Value] = ()
) -> list[Lowered]:
    """The nests of a group.

    `writes` has the root for each buffer that is written. `inputs` are to be the first buffers.
    """
    if group.anchors:
        return [_NestBuilder(group, writes, alignment, inputs).build()]
    # The anchors went to another kernel, so what is left is one elementwise nest for each size.
    by_index: dict[Index, list[Value]] = {}
    for root in writes:
        by_index.setdefault(group.roots[root], []).append(root)
    return [_NestBuilder(group, roots, alignment, inputs).build() for roots in by_index.values()]


class _NestBuilder:
    def __init__(
        self, group: FusionGroup, roots: list[Value], alignment: int, inputs: Sequence[Value]
    ) -> None:
        self.group, self.alignment = group, alignment
        self.roots = [(root, group.roots[root]) for root in roots]
        self.order = walk(self.roots, children=self._needs)
        self.slots = {value: slot for slot, value in enumerate(inputs)}
        self.sizes: dict[Hashable, int] = {}
        self.size_values: list[int] = []
        self.built: dict[Visit, Value] = {}
        self.trips = 1
        self.labels = 0
        self.faults: dict[Fault, int] = {}
        self.loops = self._loops()

    def _is_addressed(self, visit: Visit) -> bool:
        return visit not in self.group.operands or visit[0].op in ("iota", "table")

    def _needs(self, visit: Visit) -> list[Visit]:
        if self._is_addressed(visit):
            return [(x.value, x.at) for x, _ in visit[1].flat.terms if isinstance(x, Gathered)]
        return self.group.operands[visit]

    def _loops(self) -> list[Digits]:
        space, first = self.group.space, self.roots[0][1]
        indices = [index for _, index in self.roots]
        indices += [visit[1] for visit in self.order if self._is_addressed(visit)]
        used = [x for index in indices for x, _ in index.flat.terms if isinstance(x, Digits)]
        loops = loops_for([*space.ends, *(end for digits in used for end in digits)])
        if not self.group.anchors:
            loops = [x for x in loops if any(_covers(kept, x) for kept, _ in first.flat.terms)]
        elif space.kind == "reduce" and all(
            x != self.group.indexer.per_term for _, x in self.roots
        ):
            loops = self._in_memory_order(loops)
        elif space.kind == "attention" and surely_equal(space.uncut, space.reduced[0].high):
            # Its kernels have a loop over the queries, even if there is only one.
            loops.insert(-3, Digits(space.uncut, space.uncut))
        return loops or [Digits(1, 1)]

    def _is_reduced(self, loop: Digits) -> bool:
        return bool(self.group.anchors) and any(_covers(x, loop) for x in self.group.space.reduced)

    def _in_memory_order(self, loops: list[Digits]) -> list[Digits]:
        """Put innermost a loop along which a reduction's largest operand lies in memory."""
        loads = [visit for visit in self.order if visit not in self.group.operands]
        all_strides = [_strides(index.flat, loops) for _, index in loads]
        ranked = [
            (sum(x != 0 for x in strides), _is_dense(strides, loops)) for strides in all_strides
        ]
        if not ranked or max(ranked)[1]:
            return loops
        strides = all_strides[ranked.index(max(ranked))]
        # The results keep their order, as they are stored densely.
        last_kept = [at for at, loop in enumerate(loops) if not self._is_reduced(loop)][-1:]
        movable = [at for at, x in enumerate(loops) if self._is_reduced(x) or at in last_kept]

        def merit(at: int) -> tuple[bool, bool, bool, int]:
            is_near = strides[at] != 0 and surely_at_most(abs(strides[at]), _SHORT_STRIDE)
            is_long = not surely_at_most(loops[at].extent, _LONG_ENOUGH // 2 - 1)
            # Under a sliding window both loops are near, and results need no merging of lanes.
            return is_long, is_near, is_near and at in last_kept, at

        best = max(movable, key=merit)
        return [*loops[:best], *loops[best + 1 :], loops[best]]

    def build(self) -> Lowered:
        for visit in self.order:
            self.built[visit] = self._value(visit)
        stores = tuple(
            Store(self._destination(slot, visit), (self.built[visit],))
            for slot, visit in enumerate(self.roots, len(self.slots))
        )
        buffers = [value.dtype for value in self.slots] + [value.dtype for value, _ in self.roots]
        space = self.group.space
        nest = Nest(
            kind=space.kind if self.group.anchors else "map",
            reduced=tuple(map(self._is_reduced, self.loops)),
            buffers=(*buffers, *[INT32] * bool(self.faults)),
            stores=stores,
            has_status=bool(self.faults),
        )
        fusion = Fusion(
            nest,
            extents=tuple(loop.extent for loop in self.loops),
            sizes=tuple(self.size_values),
            splits=space.splits if self.group.anchors else 1,
            trips=self.trips,
            reach=largest(*{value.size: 0 for value in (*self.slots, *self.group.roots)}),
            faults=tuple(self.faults),
            precision=precision_of(space.anchor),
        )
        return Lowered(fusion, list(self.slots), [value for value, _ in self.roots])

    def _destination(self, slot: int, root: Visit) -> Access:
        """An `append` is stored where its first operand lies. Any other root is dense."""
        if root[0].op != "append":
            return Access(slot, self._varies(root[1].flat))
        access: Access = self.built[self.group.operands[root][0]].attr.of
        return access._replace(slot=slot)

    def _value(self, visit: Visit) -> Value:
        value, index = visit
        if visit not in self.group.operands:
            return self._load(value, index)
        if value.op == "iota":
            return self._position(index.flat, value.dtype)
        if value.op == "table":
            return table_lookup(value, self._position(index.flat, INT32))
        args = tuple([self.built[operand] for operand in self.group.operands[visit]])
        return self._scalar(value, args)

    def _scalar(self, value: Value, args: tuple[Value, ...]) -> Value:
        op = value.op
        if op in MOVEMENTS or op == "copy":
            return args[0]
        if op == "append":
            return args[1]
        if op == "count":
            return convert(self._argument(("count", value.attr), value.attr), value.dtype)
        if op == "elementwise_for":
            return self._repeat(value, args)
        if op == "result":
            return args[0].args[int(value.attr)]
        if op == "attention":
            return self._attention(value, args)
        if op == "window":
            return self._window(value, args)
        if op == "packed_dot":
            return node("dot", value.dtype, args, Part(value.attr))
        if op == "custom_dot":
            return node("dot", value.dtype, (args[0], weight_of(value, args[1:])), Part(value.attr))
        if op in ORDERINGS:
            return node(op, value.dtype, args, Part(value.attr.rule))
        if op == "partial" and value.attr.combiner == "add.exp":
            # From -inf, a split that is wholly masked would give NaN.
            peak = maximum(node("reduce", value.dtype, args, Part("max")), -value.dtype.largest)
            return node("reduce", value.dtype, (exp(args[0] - peak),), Part("add"))
        if op in ANCHORS:
            combiner = None if op == "dot" else value.attr.combiner
            return node("dot" if op == "dot" else "reduce", value.dtype, args, Part(combiner))
        if op == "cast" and value.attr == CAST_FACTOR:
            return node(op, value.dtype, args, HALF_FACTOR)
        if op == "check":
            number = self.faults.setdefault(value.attr, len(self.faults))
            return node(op, value.dtype, args, f"fault{number}")
        return node("select" if op == "pad" else op, value.dtype, args, value.attr)

    def _attention(self, value: Value, args: tuple[Value, ...]) -> Value:
        """The nest's attention. Its operands are two scores, a value and the range of keys."""
        (q, k, v), keys, extras, scoring = args[:3], KeyRange(*args[3:6]), args[6:], value.attr
        inputs = [node("dot", value.dtype, (q, k), Part(None)), *extras]
        scores = self._applied([scoring.formula, scoring.open_formula], inputs)
        whole = KeyRange.whole((*value.shape[:-1], value.args[1].shape[-2]))
        is_masked = scoring.is_partial or value.args[3:6] != whole
        operands = (*scores, v, *(keys.share(*extras[-2:]) if scoring.is_partial else keys))
        results = tuple(
            node("attention", value.dtype, operands, Part((role, scoring.zeroes_nan, is_masked)))
            for role in (PARTIAL_RESULTS if scoring.is_partial else ["mean"])
        )
        return node("results", BOOLEAN, results) if scoring.is_partial else results[0]

    def _window(self, value: Value, args: tuple[Value, ...]) -> Value:
        """A node whose further operands are each axis's stride, dilation and leading padding."""
        numbers = [n for x in value.attr.slides for n in (x.stride, x.dilation, x.before)]
        counts = [self._argument(("window", at), n) for at, n in enumerate(numbers)]
        has_loop = tuple(size != 1 for size in window_axes(value))
        return node("window", value.dtype, (*args, *counts), Part((value.attr.rule, has_loop)))

    def _applied(self, formulas: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        built: dict[Value, Value] = {}
        for x in walk(formulas):
            operands = tuple(built[arg] for arg in x.args)
            built[x] = inputs[x.attr] if x.op == "input" else self._scalar(x, operands)
        return [built[x] for x in formulas]

    def _repeat(self, loop: Value, args: tuple[Value, ...]) -> Value:
        """A node whose operands are the loop's results."""
        following, trips, most = loop.attr
        self.labels += 1
        label, outside, self.trips = self.labels, self.trips, 1

        def step(*state: Value) -> list[Value]:
            return self._applied(following, (*state, *args[len(state) :]))

        count = (
            args[-1] if trips is None else convert(self._argument(("trips", label), trips), INT32)
        )
        results = counted_repeat(count, args[: len(following)], step, label)
        self.trips = largest(outside, most * self.trips)
        return node("results", BOOLEAN, results)

    def _size(self, key: Hashable, size: int) -> str:
        """The name of an argument. Equal sizes share one only if they have the same purpose."""
        if (key, size) not in self.sizes:
            self.sizes[key, size] = len(self.size_values)
            self.size_values.append(size)
        return f"size{self.sizes[key, size]}"

    def _argument(self, key: Hashable, size: int) -> Value:
        return node("count", INT64, (), self._size(key, size))

    def _varies(self, flat: Affine) -> tuple[bool, ...]:
        """The loops that an index varies along. One element counts as dense, to share a kernel."""
        if self.loops[0].high == 1:
            return (True,)
        return tuple(any(_covers(x, loop) for x, _ in flat.terms) for loop in self.loops)

    def _displacement(self, flat: Affine, key: Hashable) -> list[Value]:
        """The part of an index that is loaded, if there is one."""
        parts = []
        for number, (variable, stride) in enumerate(flat.terms):
            if isinstance(variable, Gathered):
                at = self.built[variable.value, variable.at]
                last = self._argument((key, "last", number), variable.extent - 1)
                at = minimum(bitcast(at, at.dtype.unsigned), convert(last, at.dtype.unsigned))
                at = convert(at, INT64)
                is_unit = surely_equal(stride, 1)
                parts.append(at if is_unit else at * self._argument((key, "by", number), stride))
        return [sum(parts[1:], parts[0])] if parts else []

    def _position(self, flat: Affine, dtype: DType) -> Value:
        parts = [convert(x, dtype) for x in self._displacement(flat, "position")]
        for loop, stride in enumerate(_strides(flat, self.loops)):
            if stride != 0:
                at = node("coordinate", dtype, (), loop)
                if not surely_equal(stride, 1):
                    at *= convert(self._argument(("position", loop), stride), dtype)
                parts.append(at)
        if not surely_equal(flat.offset, 0):
            parts.append(convert(self._argument("position", flat.offset), dtype))
        return sum(parts[1:], parts[0]) if parts else const(0, dtype)

    def _load(self, value: Value, index: Index) -> Value:
        slot, flat = self.slots.setdefault(value, len(self.slots)), index.flat
        strides, displacement = _strides(flat, self.loops), self._displacement(flat, slot)
        may_stray = index.padded and not flat.is_within(value.size)
        starts_at_0 = surely_equal(flat.offset, 0)
        if starts_at_0 and not (may_stray or displacement) and _is_dense(strides, self.loops):
            return node("load", value.dtype, (), Part(Access(slot, self._varies(flat))))
        gathers_along = loops_under(displacement, len(self.loops))
        others = [flat.offset, *strides[:-1], *(x for v, x in flat.terms if type(v) is Gathered)]
        run = self.alignment // value.dtype.itemsize
        strided = Strided(
            strides=tuple(self._stride(slot, *pair) for pair in enumerate(strides)),
            offset=None if starts_at_0 else self._size((slot, "offset"), flat.offset),
            gathers_along=gathers_along,
            limit=self._size((slot, "limit"), value.size) if may_stray else None,
            aligned=run > 0 and all(surely_multiple(x, run) for x in [*others, value.size]),
        )
        varies = tuple(x != 0 or y for x, y in zip(strides, gathers_along, strict=True))
        return node("load", value.dtype, (*displacement,), Part(Access(slot, varies, strided)))

    def _stride(self, slot: int, loop: int, stride: int) -> Stride:
        is_innermost = loop == len(self.loops) - 1
        for constant in range(-1, _SHORT_STRIDE + 1) if is_innermost else (0, 1):
            if surely_equal(stride, constant):
                return constant
        return self._size((slot, loop), stride)


def _covers(variable: Digits | Gathered, loop: Digits) -> bool:
    is_single = hint_of(loop.low) == hint_of(loop.high) != 1
    return isinstance(variable, Digits) and variable.covers(loop) and not is_single


def _strides(flat: Affine, loops: Sequence[Digits]) -> list[int]:
    digits = [(x, stride) for x, stride in flat.terms if isinstance(x, Digits)]
    return [
        sum([stride * (loop.low // x.low) for x, stride in digits if _covers(x, loop)])
        for loop in loops
    ]


def _is_dense(strides: Sequence[int], loops: Sequence[Digits]) -> bool:
    """Whether these are a row-major tensor's strides along the loops that it varies with."""
    expected = 1
    for stride, loop in zip(reversed(strides), reversed(loops), strict=True):
        if stride != 0:
            if not surely_equal(stride, expected):
                return False
            expected *= loop.extent
    return True


def table_lookup(table: Value, position: Value) -> Value:
    """A table's entry. A `lookup` needs a power of two of entries, each of at least 32 bits."""
    length = 2 ** math.ceil(math.log2(len(table.attr)))
    entries = (*table.attr, *[0] * (length - len(table.attr)))
    dtype = table.dtype if table.dtype.bits >= 32 else INT32
    return cast(node("lookup", dtype, (position,), entries), table.dtype)
