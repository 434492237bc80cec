"""Fusion: which values are stored, and which of them share a launch.

One pass goes from the outputs back. When it reaches a value, it has seen all its consumers, and so
knows each kernel that wants the value and at which index. The value is then either computed in
all of those, which passes the demand on to its operands, or stored by one kernel.

    e = exp(x - max(x, axis=1))          kernel 0, over the rows of x: max, e, sum and p
    p = e / sum(e, axis=1)         ->    kernel 1, a product: p @ w and relu
    y = relu(p @ w)

An *anchor* is an op that needs loops of its own, such as a reduction, and so decides its kernel's
iteration space. A *root* is a value that a kernel stores.
"""

import collections
from collections.abc import Sequence

from compiler.dtypes import HALF, INT8, UINT8, DType
from compiler.ir.hlo.ordering import stored_around
from compiler.ir.hlo.tensor import is_partial
from compiler.ir.index import Index, MisfitError
from compiler.ir.kinds import ANCHORS, ORDERINGS, SOURCES
from compiler.ir.rewrite import walk
from compiler.ir.sizes import surely_at_most, surely_same
from compiler.ir.value import Value
from compiler.passes.fusion.space import Indexer, IterationSpace, Visit
from compiler.passes.fusion.survey import WORTH_STORING, Survey
from compiler.passes.overwrites import STEPS, Ordered, is_in_memory, underlying
from compiler.passes.scalar.cost import instructions

# A kernel's budgets. Code generation is not linear in the instructions; each reduction goes over
# all that feeds it again; and a GPU takes 4 KiB of arguments, which the operands' indices need.
MOST_INSTRUCTIONS = 20_000
_MOST_ANCHORS = 8
_MOST_ROOTS = 32
_MOST_ARGUMENTS = 300
_SIBLINGS_TRIED = 4
# Next to a product of this many multiplications, a further launch costs little.
_MUCH_WORK = 2**20


class FusionGroup:
    """The values that one kernel computes. A visit that is not among `operands` is loaded."""

    def __init__(self, number: int, space: IterationSpace) -> None:
        # Groups with higher numbers run earlier.
        self.number = number
        self.space, self.indexer = space, Indexer(space)
        self.roots: dict[Value, Index] = {}
        self.operands: dict[Visit, list[Visit]] = {}
        self.instructions = self.anchors = self.arguments = 0

    @property
    def is_full(self) -> bool:
        return self.instructions > MOST_INSTRUCTIONS or self.arguments > _MOST_ARGUMENTS


_Use = tuple[FusionGroup, Index]


def fuse(program: Ordered) -> list[FusionGroup | Value]:
    """The kernels that compute the outputs, and the steps between them, in running order."""
    return _Fuser(program).run()


def _addressed(value: Value) -> Value | None:
    """The operand that `value` only moves, pads or widens, which a load can do as it goes."""
    if value.op == "pad":
        return value.args[1]
    widens = value.op == "cast" and _widens(value.args[0].dtype, value.dtype)
    return value.args[0] if widens or value.op in ("reshape", "broadcast", "view") else None


def _has_several_results(value: Value) -> bool:
    return value.op == "elementwise_for" or (value.op == "attention" and value.attr.is_partial)


def _widens(narrow: DType, wide: DType) -> bool:
    if narrow in (INT8, UINT8):
        return wide.is_integer and wide.bits == 32
    return narrow in HALF and wide is narrow.carrier


def _narrows(cast: Value) -> bool:
    return cast.dtype in (INT8, UINT8) and cast.args[0].dtype.bits > 8


def source_of(operand: Value) -> Value:
    """The stored value that a product loads for this operand."""
    while (inner := _addressed(operand)) is not None:
        operand = inner
    return operand


class _Fuser:
    def __init__(self, program: Ordered) -> None:
        self.program = program
        self.order = walk(program.outputs, children=self._needs)
        self.outputs = set(program.outputs)
        self.must_store = self._must_store()
        self.steps: list[FusionGroup | Value] = []
        self.siblings: dict[IterationSpace, list[FusionGroup]] = collections.defaultdict(list)
        self.uses: dict[Value, dict[_Use, None]] = collections.defaultdict(dict)
        # The number of the earliest step that a value must come before.
        self.read_by_step: dict[Value, int] = {}
        self.survey = Survey(self.order, self.must_store)

    def _needs(self, value: Value) -> Sequence[Value]:
        return list(map(underlying, self.program.needs(value))) if value.op in STEPS else value.args

    def _must_store(self) -> set[Value]:
        found = set()
        for value in self.order:
            if value.op in ("copy", "append") or is_partial(value):
                found.add(value)
            if value.op in STEPS:
                found.update(self._needs(value))
            elif value.op in ORDERINGS:
                found.update(stored_around(value))
            elif value.op == "custom_dot":
                found.update(map(source_of, value.args))
            elif value.op in ("dot", "packed_dot", "attention"):
                # A product reads each element of its operands many times.
                found.update(map(source_of, value.args[:3]))
        return found

    def run(self) -> list[FusionGroup | Value]:
        for value in reversed(self.order):
            if value.op in STEPS:
                self.read_by_step |= dict.fromkeys(self._needs(value), len(self.steps))
                self.steps.append(value)
            elif value.op == "appended":
                self.read_by_step[value.args[1]] = len(self.steps)
            elif not is_in_memory(value):
                uses = list(self.uses.pop(value, ()))
                is_stored = value in self.must_store or value in self.outputs
                if is_stored and value.op == "count" and self._inline(value, uses):
                    self._store(value, [])  # A schedule may need it as an argument.
                elif (
                    is_stored
                    or self._is_better_stored(value, uses)
                    or not self._inline(value, uses)
                ):
                    self._store(value, uses)
        return self.steps[::-1]

    def _is_better_stored(self, value: Value, uses: list[_Use]) -> bool:
        if value.op in SOURCES or _has_several_results(value) or value in self.survey.from_bytes:
            return False
        if (anchoring := self.survey.anchoring.get(value)) is not None:
            if value.op != "broadcast" and any(g.anchors >= _MOST_ANCHORS for g, _ in uses):
                return True
            # An anchor is never computed twice, and what follows it elementwise goes with it.
            if anchoring.per_term and value in self.survey.repeated:
                return True  # The reduction's own kernel can store it, and each reader just loads.
            if not anchoring.per_term:
                (group, index), *others = uses
                fits = index == group.indexer.per_result
                return bool(others) or not (fits and surely_same(group.space, anchoring.space))
        if value.op == "check" and any(index.padded for _, index in uses):
            return True  # Under padding it would report elements that do not exist.
        if value.op == "cast" and _narrows(value) and any(index.padded for _, index in uses):
            return True  # Bytes are padded and joined four times as fast without their wider math.
        is_trivial = (
            value in self.survey.reads_nothing and self.survey.weight[value] <= WORTH_STORING
        )
        if is_trivial or _addressed(value) is not None:
            return False
        if value in self.survey.repeated and value in self.survey.slow and value.shape:
            # Slow factors, such as a batch norm's, would be worked out again for each row of a
            # product.
            products = [x.space for x, _ in uses if x.space.kind in ("dot", "window")]
            if any(not surely_at_most(x.size, _MUCH_WORK) for x in products):
                return True
        is_repeated = (len(uses) - 1) * self.survey.weight[value] > WORTH_STORING
        return is_repeated or any(group.is_full for group, _ in uses)

    def _inline(self, value: Value, uses: list[_Use]) -> bool:
        """Compute the value in each kernel that uses it, unless one's loops cannot index it."""
        try:
            found = [group.indexer.operands(value, index) for group, index in uses]
        except MisfitError:
            return False
        size, is_anchor = instructions(value), value.op in ANCHORS
        for (group, index), operands in zip(uses, found, strict=True):
            group.operands[value, index] = operands
            group.instructions += size
            group.anchors += is_anchor
            group.arguments -= 1 + len(index.factors)
            for operand, at in operands:
                uses_of = self.uses[operand]
                if (group, at) not in uses_of:
                    uses_of[group, at] = None
                    group.arguments += 1 + len(at.factors)
        return True

    def _store(self, value: Value, uses: list[_Use]) -> None:
        """Makes the value a root of a kernel that runs before its readers, or else of a new one."""
        anchoring = self.survey.anchoring.get(value)
        space = anchoring.space if anchoring else IterationSpace.plain(value.size)
        per_term = anchoring is not None and anchoring.per_term
        earliest = max([self.read_by_step.get(value, 0), *(group.number for group, _ in uses)])

        def join(group: FusionGroup) -> bool:
            index = group.indexer.per_term if per_term else group.indexer.per_result
            inside = [at for user, at in uses if user is group]
            if any(at != index for at in inside) or not self._inline(value, [(group, index)]):
                return False
            group.roots[value] = index
            group.arguments += 1 if inside else 2 + len(index.factors)
            return True

        for group in reversed(self.siblings[space][-_SIBLINGS_TRIED:]):
            # Unrelated work stays apart, so that equal layers come out as equal kernels.
            is_related = anchoring or value in self.outputs or any(x is group for x, _ in uses)
            has_room = len(group.roots) < _MOST_ROOTS and group.anchors < _MOST_ANCHORS
            is_open = has_room and not group.is_full and group.number >= earliest
            if is_related and is_open and join(group):
                return
        group = FusionGroup(len(self.steps), space)
        if join(group):
            self.steps.append(group)
            self.siblings[space].append(group)
            return
        # Only a guard says that the value has the anchor's size, and indices need a formula.
        assert anchoring and value.op not in ANCHORS, "a value's own loops can index it"
        del self.survey.anchoring[value]
        self._store(value, uses)
