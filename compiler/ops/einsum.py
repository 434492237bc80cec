"""Einstein summation, as views and matrix products."""

import collections
import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from compiler.dtypes import NUMBER
from compiler.errors import ProgramError, quoted
from compiler.ir.hlo.movement import Coordinate, permute, view
from compiler.ir.hlo.tensor import reduce, reshape
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value
from compiler.ops.attributes import Text
from compiler.ops.contraction import matmul, product_op

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

# An axis's label is its letter or, under an ellipsis, its distance from the ellipsis's end.
Label = str | int


class _Factor(NamedTuple):
    """A tensor with a different label on each axis."""

    value: Value
    labels: tuple[Label, ...]

    def arranged(self, *groups: Sequence[Label]) -> Value:
        """With one axis for each group of labels."""
        orders = [[self.labels.index(label) for label in group] for group in groups]
        shape = tuple(math.prod(self.value.shape[axis] for axis in order) for order in orders)
        return reshape(permute(self.value, list(itertools.chain(*orders))), shape)

    def summed(self, kept: Collection[Label]) -> "_Factor":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        labels = tuple(label for label in self.labels if label in kept)
        return _Factor(reduce(self.value, "add", axes), labels) if axes else self


@product_op("Einsum", NUMBER)
def einsum(*inputs: Value, equation: Text) -> Value:
    """Products summed over the letters that the result lacks, as NumPy's einsum."""
    labelled, result = _parse(equation, inputs)
    sizes = _sizes(labelled, inputs)
    factors = [_factor(x, labels, sizes) for x, labels in zip(inputs, labelled, strict=True)]
    while len(factors) > 1:
        # The pair with the smallest product goes first.
        i, j = min(
            itertools.combinations(range(len(factors)), 2),
            key=lambda pair: math.prod(hint_of(sizes[x]) for x in _kept(factors, pair, result)),
        )
        product = _product(factors[i], factors[j], _kept(factors, (i, j), result), sizes)
        factors = [product, *(x for at, x in enumerate(factors) if at not in (i, j))]
    whole = factors[0].summed(result)
    arranged = whole.arranged(*([label] for label in result if label in whole.labels))
    return reshape(arranged, tuple(sizes[label] for label in result))


def _parse(equation: str, inputs: Sequence[Value]) -> tuple[list[list[Label]], list[Label]]:
    operands, arrow, output = "".join(equation.split()).partition("->")
    terms = operands.split(",")
    if len(terms) != len(inputs):
        raise ProgramError(
            f"the equation {quoted(equation)} has {len(terms)} operands, not {len(inputs)}"
        )
    labelled = [_labels(term, len(x.shape)) for term, x in zip(terms, inputs, strict=True)]
    counts = collections.Counter(itertools.chain(*labelled))
    elided = sorted((label for label in counts if isinstance(label, int)), reverse=True)
    if not arrow:
        single = sorted(x for x, times in counts.items() if isinstance(x, str) and times == 1)
        return labelled, [*elided, *single]
    if elided and "..." not in output:
        raise ProgramError(f"the result of {quoted(equation)} needs ... for the operands' own")
    result = _labels(output, len(output.replace("...", "")) + len(elided))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise ProgramError(
            f"each letter in the result of {quoted(equation)} must stand once, and in an operand"
        )
    return labelled, result


def _labels(term: str, rank: int) -> list[Label]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ProgramError(f"{quoted(term)} in an equation may hold only letters and one ...")
    before, ellipsis, after = match.groups()
    elided = rank - len(before + after)
    if elided < 0 or (elided and not ellipsis):
        raise ProgramError(f"{quoted(term)} in the equation does not fit an operand of rank {rank}")
    return [*before, *reversed(range(elided)), *after]


def _sizes(labelled: list[list[Label]], inputs: Sequence[Value]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for labels, x in zip(labelled, inputs, strict=True):
        own = dict(zip(labels, x.shape, strict=True))
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if size != own[label] or (known != size and known != 1 and size != 1):
                other = own[label] if size != own[label] else known
                name = label if isinstance(label, str) else "an axis under ..."
                raise ProgramError(f"in the equation, {name} has the sizes {other} and {size}")
            sizes[label] = known if size == 1 else size
    return sizes


def _factor(x: Value, labels: list[Label], sizes: dict[Label, int]) -> _Factor:
    """Axes of size 1 are dropped, and a repeated letter takes the diagonal."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x, distinct = reshape(x, tuple(sizes[label] for label in labels)), tuple(dict.fromkeys(labels))
    coordinates = [Coordinate.along(distinct.index(label)) for label in labels]
    return _Factor(view(x, tuple(sizes[label] for label in distinct), coordinates), distinct)


def _kept(factors: list[_Factor], pair: tuple[int, ...], result: list[Label]) -> list[Label]:
    """The labels of a pair that are still needed after it, with the result's first."""
    own = {label for at in pair for label in factors[at].labels}
    others = [label for at, x in enumerate(factors) if at not in pair for label in x.labels]
    return [label for label in dict.fromkeys([*result, *others]) if label in own]


def _product(a: _Factor, b: _Factor, kept: list[Label], sizes: dict[Label, int]) -> _Factor:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    if kept and kept[-1] not in b.labels:
        a, b = b, a  # Then the result is more likely to come out in the order that is wanted.
    batch = [x for x in kept if x in a.labels and x in b.labels]
    rows, columns = ([x for x in kept if x not in other.labels] for other in (b, a))
    depth = [x for x in a.labels if x not in kept]
    product = matmul(a.arranged(batch, rows, depth), b.arranged(batch, depth, columns))
    labels = (*batch, *rows, *columns)
    return _Factor(reshape(product, tuple(sizes[label] for label in labels)), labels)
