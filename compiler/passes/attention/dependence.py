"""Along which axes a tensor really varies, however its broadcasts and reshapes hide that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir.hlo.movement import Span, take_spans
from compiler.ir.hlo.tensor import reshape
from compiler.ir.index import Digits, Index, MisfitError, loops_for
from compiler.ir.kinds import MOVEMENTS, is_elementwise
from compiler.ir.rewrite import walk
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value
from compiler.passes.fusion.space import Indexer, IterationSpace, Visit
from compiler.request import Shape


def is_fusable(x: Value) -> bool:
    return x.op in MOVEMENTS or is_elementwise(x.op)


def is_moved(x: Value) -> bool:
    return x.op in ("reshape", "broadcast", "cast") or (x.op == "view" and not x.attr.padded)


def digits_in(index: Index) -> list[Digits]:
    return [x for x, _ in index.flat.terms if isinstance(x, Digits)]


class Dependence(NamedTuple):
    """What some batches of matrices are made from, and which element of it each of theirs needs."""

    shape: Shape
    sources: list[Visit]

    @classmethod
    def of(cls, tensors: Sequence[Value], passes: Callable[[Value], bool]) -> "Dependence":
        """Follows tensors of one shape back through the ops that pass, to their sources."""
        size, (rows, columns) = tensors[0].size, tensors[0].shape[-2:]
        matrix = (Digits(columns, rows * columns), Digits(1, columns))
        indexer, sources = Indexer(IterationSpace("map", size, matrix, (Digits(1, size),))), []

        def operands(visit: Visit) -> list[Visit]:
            try:
                if passes(visit[0]):
                    return indexer.operands(*visit)
            except MisfitError:
                pass
            if visit[0].op != "const":
                sources.append(visit)
            return []

        walk([(x, indexer.per_result) for x in tensors], children=operands)
        return cls(tensors[0].shape, sources)

    @property
    def digits(self) -> list[Digits]:
        return [x for _, at in self.sources for x in digits_in(at)]

    def varies(self, low: int, high: int) -> bool:
        """Whether an element depends on these digits of its row-major index."""
        return hint_of(low) < hint_of(high) and any(
            hint_of(x.low) < hint_of(high) and hint_of(low) < hint_of(x.high) for x in self.digits
        )

    @property
    def along_columns(self) -> bool:
        return self.varies(1, self.shape[-1])

    @property
    def along_rows(self) -> bool:
        return self.varies(self.shape[-1], self.shape[-2] * self.shape[-1])

    def batches(self, size: int) -> list[tuple[int, bool]]:
        """The batches of `size` elements as axes, each with whether anything varies along it."""
        matrix = self.shape[-2] * self.shape[-1]
        ends = [end for x in self.digits for end in x if hint_of(end) > hint_of(matrix)]
        return [(x.extent, self.varies(*x)) for x in loops_for([matrix, *ends, size])]


def without_repeats(x: Value, axes: Sequence[tuple[int, bool]]) -> Value:
    """`x` reshaped to these axes, with just the first element of each that does not vary."""
    spans = [Span(0, size if varies else 1) for size, varies in axes]
    return take_spans(reshape(x, tuple(size for size, _ in axes)), spans)
