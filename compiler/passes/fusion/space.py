"""What a kernel iterates over, and which element of each operand a value needs at each point."""

import math
from typing import NamedTuple, cast

from compiler.caching import cached_property
from compiler.ir.hlo.attention import KeyRange
from compiler.ir.hlo.movement import Coordinate
from compiler.ir.hlo.windows import window_axes
from compiler.ir.index import Affine, Cuts, Digits, Factor, Gathered, Index, digits_of
from compiler.ir.kinds import ORDERINGS
from compiler.ir.loops import NestKind
from compiler.ir.sizes import surely_same
from compiler.ir.value import Value, padded
from compiler.request import Shape

# A value, and the element of it that is wanted.
Visit = tuple[Value, Index]


class IterationSpace(NamedTuple):
    """`size` points, of which those that differ only in the `reduced` digits make one result.

    Reductions can share a space, as can scans. Any other anchor has one of its own.
    """

    kind: NestKind
    size: int
    reduced: tuple[Digits, ...] = ()
    kept: tuple[Digits, ...] = ()
    splits: int = 1
    anchor: Value | None = None

    @classmethod
    def plain(cls, size: int) -> "IterationSpace":
        return cls("map", size, (), (Digits(1, size),))

    @classmethod
    def of(cls, anchor: Value) -> "IterationSpace":
        if anchor.op == "elementwise_for":
            return cls.plain(anchor.size)._replace(anchor=anchor)
        if anchor.op in ORDERINGS:
            # There is a result for each term, so what comes before and after fuses alike.
            shape, size = anchor.args[-1].shape, anchor.args[-1].size
            along = digits_of(shape, [axis == anchor.attr.axis for axis in range(len(shape))])
            kind, own = cast(NestKind, anchor.op), None if anchor.op == "scan" else anchor
            return cls(kind, size, along, (Digits(1, size),), anchor.attr.splits, own)
        if anchor.op == "dot":
            # Batches and rows, then the depth, then the columns.
            depth, columns = anchor.args[1].shape[-2:]
            splits = 1 if anchor.attr.splits is None else anchor.attr.splits
            size, row = anchor.size // splits * depth, depth * columns
            results: tuple[Digits, ...] = (Digits(row, size), Digits(1, columns))
            summed: tuple[Digits, ...] = (Digits(columns, row),)
            return cls("dot", size, summed, results, splits, anchor)
        if anchor.op in ("packed_dot", "custom_dot"):
            (a, b, *_), columns = anchor.args, anchor.shape[-1]
            depth = b.shape[-3] if anchor.op == "packed_dot" else a.shape[-1]
            size, row = anchor.size * depth, depth * columns
            results = (Digits(row, size), Digits(1, columns))
            if anchor.op == "packed_dot" and anchor.attr.column_blocks > 1:
                block = columns // anchor.attr.column_blocks
                results = (results[0], Digits(block, columns), Digits(1, block))
            return cls("dot", size, (Digits(columns, row),), results, anchor=anchor)
        if anchor.op == "attention":
            # Batches and queries, then the keys, the depth and the columns.
            (keys, depth), columns = anchor.args[1].shape[-2:], anchor.shape[-1]
            size, key, row = anchor.size * keys * depth, depth * columns, keys * depth * columns
            summed = (Digits(key, row), Digits(columns, key))
            results = (Digits(row, size), Digits(1, columns))
            return cls("attention", size, summed, results, anchor=anchor)
        if anchor.op == "window":
            # The image has loops of its own, and the kernel works out which pixels a result needs.
            axes = _axis_digits(window_axes(anchor))
            first = len(anchor.attr.slides) + 1
            image, kept = (
                tuple(x for x in digits if x.extent != 1)
                for digits in (axes[first:-1], [*axes[:first], axes[-1]])
            )
            return cls("window", axes[0].high, image, kept, anchor=anchor)
        terms = anchor.args[0]
        flags = [axis in anchor.attr.axes for axis in range(len(terms.shape))]
        reduced = digits_of(terms.shape, flags)
        kept = digits_of(terms.shape, [not flag for flag in flags])
        splits = anchor.attr.splits if anchor.op == "partial" else 1
        return cls("reduce", terms.size, reduced, kept, splits)

    @property
    def ends(self) -> list[int]:
        """The places where the flat index must be cut into loops."""
        whole = self.reduced + self.kept if self.kind in ("window", "dot") else self.reduced
        return [1, self.size, self.uncut, *(end for digits in whole for end in digits)]

    @property
    def uncut(self) -> int:
        """No further cut may be made below this place, as the kernel's loops there are fixed.

        Attention has just one loop for each axis but its batches, and a `window` has one for every
        axis.
        """
        if self.kind == "window":
            return self.size
        if self.kind == "attention" and self.anchor is not None:
            return self.reduced[0].high * self.anchor.shape[-2]
        return 1


def _axis_digits(shape: Shape) -> list[Digits]:
    return [Digits(math.prod(shape[at + 1 :]), math.prod(shape[at:])) for at in range(len(shape))]


class Indexer:
    """The index rules, for the values of one kernel."""

    def __init__(self, space: IterationSpace) -> None:
        self.space = space
        self._cuts = Cuts(space.ends, space.uncut)
        self._broadcasts: dict[tuple[Shape, Shape, Index], Index] = {}
        self.per_result = Index.of(space.kept)

    @cached_property
    def per_term(self) -> Index:
        return Index.of([Digits(1, self.space.size)])

    def operands(self, value: Value, index: Index) -> list[Visit]:
        """Each operand and its index, or `MisfitError` if the loops cannot express one."""
        match value.op:
            case "broadcast":
                key = value.args[0].shape, value.shape, index
                if key not in self._broadcasts:
                    self._broadcasts[key] = self._of_broadcast(value, index)
                return [(value.args[0], self._broadcasts[key])]
            case "view":
                return [(value.args[0], self._of_view(value, index))]
            case "gather":
                return self._of_gather(value, index)
            case "reduce" | "partial":
                index = self.per_term
            case op if op in ORDERINGS:
                whole = value.attr.whole
                return [(x, Index(()) if at < whole else index) for at, x in enumerate(value.args)]
            case "dot":
                return self._of_dot(value)
            case "packed_dot" if value.attr.column_blocks > 1:
                return self._of_column_blocks(value)
            case "packed_dot":
                # A group's first element stands for it, and the kernel finds its way in the panels.
                (a, panels), groups = value.args, Digits(self.space.reduced[0].low, self.space.size)
                step = 1 if a.dtype.itemsize == 4 else value.attr.group  # A word is a whole group.
                firsts = Factor(a.size, Affine(0, ((groups, step),)))
                return [(a, Index([firsts])), (panels, self._of_panels(value))]
            case "custom_dot":
                (a, *buffers), (depth,) = value.args, self.space.reduced
                rows = Index.of([Digits(depth.low, self.space.size)])
                return [(a, rows), *((x, Index(())) for x in buffers)]
            case "window":
                (image, weights), batch = value.args, _axis_digits(window_axes(value))[0]
                return [(image, Index.of([batch, *self.space.reduced])), (weights, Index(()))]
            case "attention":
                return self._of_attention(value)
        return [(operand, index) for operand in value.args]

    def _of_broadcast(self, value: Value, index: Index) -> Index:
        # Neighbouring axes that are all kept, or all repeated, need no cut between them.
        runs: list[int] = []
        is_kept: list[bool] = []
        sizes = padded(value.args[0].shape, len(value.shape))
        for own, size in zip(sizes, value.shape, strict=True):
            if size != 1 and is_kept[-1:] == [own != 1]:
                runs[-1] *= size
            elif size != 1:
                runs.append(size)
                is_kept.append(own != 1)
        if not any(is_kept):
            return Index(())
        axes = zip(self._cuts.axes(index, tuple(runs)), is_kept, strict=True)
        return Index([x for factors, kept in axes if kept for x in factors], index.padded)

    def _of_view(self, value: Value, index: Index) -> Index:
        axes = self._cuts.axes(index, value.shape)
        factors: list[Factor] = []
        for size, at in zip(value.args[0].shape, value.attr.coordinates, strict=True):
            first = at.steps[0][0] if at.steps else None
            if first is not None and surely_same(
                (at, size), (Coordinate.along(first), value.shape[first])
            ):
                factors += axes[first]
            else:
                steps = [(Factor.joining(axes[axis]).position, step) for axis, step in at.steps]
                factors.append(Factor(size, Affine.sum(steps, at.start)))
        return Index(factors, index.padded or value.attr.padded)

    def _of_gather(self, value: Value, index: Index) -> list[Visit]:
        source, *tensors = value.args
        follows_some = any(axis is not None for axis in value.attr)
        axes = self._cuts.axes(index, value.shape) if follows_some else []
        remaining, factors = iter(tensors), list[Factor]()
        for size, axis in zip(source.shape, value.attr, strict=True):
            if axis is None:
                factors.append(Factor.of(Gathered(next(remaining), index, size)))
            elif size != 1:
                factors += axes[axis]
        return [(source, Index(factors, index.padded)), *((tensor, index) for tensor in tensors)]

    def _of_column_blocks(self, product: Value) -> list[Visit]:
        (a, panels), (rows, blocks, _), (steps,) = product.args, self.space.kept, self.space.reduced
        firsts = Factor(a.shape[-1], Affine(0, ((steps, product.attr.group),)))
        starts = Factor(panels.size, Affine(0, ((blocks, math.prod(panels.shape[1:])),)))
        return [(a, Index([Factor.of(rows), Factor.of(blocks), firsts])), (panels, Index([starts]))]

    def _of_panels(self, product: Value) -> Index:
        """Where the panels of each batch start."""
        panels = product.args[1]
        if len(panels.shape) == 4:
            return Index(())
        self._cuts.add(matrix := self.space.reduced[0].high * product.shape[-2])
        batches = Digits(matrix, self.space.size), math.prod(panels.shape[1:])
        return Index([Factor(panels.size, Affine(0, (batches,)))])

    def _of_attention(self, value: Value) -> list[Visit]:
        (rows, columns), (keys, depth) = self.space.kept, self.space.reduced
        batches = Digits(self.space.uncut, self.space.size)
        digits = [[rows, depth], [batches, keys, depth], [batches, keys, columns]]
        digits += [[rows]] * len(KeyRange._fields)
        digits += [[rows, keys]] * (len(value.args) - len(digits))
        return list(zip(value.args, map(Index.of, digits), strict=True))

    def _of_dot(self, value: Value) -> list[Visit]:
        (a, b), (depth,) = value.args, self.space.reduced
        matrix = depth.high * value.shape[-2]
        self._cuts.add(matrix)
        return [
            (a, Index.of([Digits(depth.low, self.space.size)])),
            (b, Index.of([Digits(matrix, self.space.size), Digits(1, depth.high)])),
        ]
