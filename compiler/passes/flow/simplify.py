"""Simplifies loops and branches.

State that nothing reads is dropped, what is the same in every trip is computed before the loop, and
a branch between cheap values becomes a select:

    for i < n:                                t = exp(a)
      s = s + (exp(a) if i < k else 0)   ->   for i < n:
      unused = unused * 2                       s = s + select(i < k, t, 0)
"""

from collections.abc import Container, Iterable, Sequence

from compiler.ir.hlo.flow import FLOW, TensorBranch, TensorLoop, replace_flow, with_bodies
from compiler.ir.kinds import ANCHORS, SOURCES, is_elementwise
from compiler.ir.machine import select
from compiler.ir.primitive import PRIMITIVES
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value
from compiler.passes.flow.counting import counted, unrolled, with_formulas_inside, without_counters
from compiler.passes.flow.rotation import without_rotation
from compiler.passes.overwrites import underlying
from compiler.passes.scalar.cost import instructions
from compiler.passes.serial.survey import axis_groups

# Computing both arms costs less than a branch that is mispredicted, up to about this.
_MOST_SELECTED = 40
_MOST_SELECTED_ELEMENTS = 16
# A load can do these as it goes, so storing their results would only cost a copy.
_VIEWS = frozenset({"reshape", "broadcast", "view", "slice", "trim"})


def simplify_flow(outputs: Sequence[Value]) -> Sequence[Value]:
    return _Simplifier().block(outputs, in_loop=False)


def as_selects(branch: Value, most_elements: int | None = None) -> list[Value] | None:
    """The results of an `if` with both arms computed, if those are cheap and cannot fail."""
    order = walk([*branch.attr.then, *branch.attr.otherwise])
    computed = [x for x in order if x.op not in SOURCES | {"input", "reshape", "broadcast"}]
    if not all(is_elementwise(x.op) and x.op != "check" for x in computed):
        return None
    is_small = most_elements is None or all(surely_at_most(x.size, most_elements) for x in order)
    if not is_small or sum(map(instructions, computed)) > _MOST_SELECTED:
        return None
    condition, then, otherwise = TensorBranch.of(branch)
    return [x if x is y else select(condition, x, y) for x, y in zip(then, otherwise, strict=True)]


class _Simplifier:
    def __init__(self) -> None:
        self._needs: dict[tuple[Value, int], frozenset[int]] = {}

    def block(self, outputs: Sequence[Value], in_loop: bool) -> Sequence[Value]:
        def replace(flow: Value, wanted: list[int]) -> Sequence[Value]:
            flow = with_formulas_inside(flow)
            if flow.op == "if":
                return self._branch(flow, wanted, in_loop)
            return self._loop(flow, wanted)

        return replace_flow(outputs, replace, set(self._live(outputs)))

    def _live(self, outputs: Sequence[Value]) -> list[Value]:
        def operands(value: Value) -> Sequence[Value]:
            if value.op == "result" and (flow := value.args[0]).op in FLOW:
                return [flow.args[at] for at in sorted(self._needed(flow, value.attr))]
            return value.args

        return walk(outputs, children=operands)

    def _needed(self, flow: Value, result: int) -> frozenset[int]:
        """The positions of the operands that one result depends on."""

        def read_by(values: Sequence[Value]) -> set[int]:
            return {x.attr for x in self._live(values) if x.op == "input" and x.attr >= 0}

        if (flow, result) not in self._needs:
            if flow.op == "if":
                found = {0} | read_by([arm[result] for arm in flow.attr])
            else:
                following, trips, _ = flow.attr
                deciding = 0 if flow.op == "while" else len(flow.args) - 1
                found, new = set(), {result} | ({deciding} if trips is None else set())
                while new:
                    found |= new
                    new = read_by([following[at] for at in new if at < len(following)]) - found
            self._needs[flow, result] = frozenset(found)
        return self._needs[flow, result]

    def _branch(self, flow: Value, wanted: list[int], in_loop: bool) -> Sequence[Value]:
        flow = with_bodies(flow, lambda arm: self.block([arm[at] for at in wanted], in_loop))
        # In a loop, a select would pass over a tensor on every trip that leaves it alone.
        if selects := as_selects(flow, _MOST_SELECTED_ELEMENTS if in_loop else None):
            return selects
        condition, then, otherwise = TensorBranch.of(flow)
        if condition.op == "const":
            return then if condition.attr else otherwise
        differing = [
            at for at, x in enumerate(then) if x is not otherwise[at] or x not in flow.args
        ]
        arms = (tuple(arm[at] for at in differing) for arm in (then, otherwise))
        results = TensorBranch(condition, *arms).closed(_viewed(flow.args, ()))
        return list((dict(enumerate(then)) | dict(zip(differing, results, strict=True))).values())

    def _loop(self, flow: Value, wanted: list[int]) -> Sequence[Value]:
        count = len(flow.attr.following)
        live = sorted({at for x in wanted for at in self._needed(flow, x) if at < count})

        def simplified(body: Sequence[Value]) -> Sequence[Value]:
            new = self.block([body[at] for at in live], in_loop=True)
            return list((dict(enumerate(body)) | dict(zip(live, new, strict=True))).values())

        loop = TensorLoop.of(with_bodies(flow, simplified))
        steady = [
            at
            for at in live
            if (loop.following[at] is loop.state[at] or not loop.state[at].size)
            and (at or flow.op == "for")
        ]
        kept = [at for at in live if at not in steady]
        state, initial, following = (
            tuple(values[at] for at in kept)
            for values in (loop.state, loop.initial, loop.following)
        )
        unchanging = {loop.state[at]: loop.initial[at] for at in steady}
        following = tuple(substitute(following, unchanging, set(flow.args)))
        results = dict(enumerate(loop.initial))
        if not set(wanted).isdisjoint(kept):
            loop = loop._replace(state=state, initial=initial, following=following)
            used = [number for number, at in enumerate(kept) if at in wanted]
            found = self._closed(loop, used, flow.args)
            results |= zip((kept[number] for number in used), found, strict=True)
        return [results[at] for at in wanted]

    def _closed(
        self, loop: TensorLoop, wanted: list[int], operands: Sequence[Value]
    ) -> Sequence[Value]:
        """The wanted results of a loop whose body has been simplified."""
        outside = _viewed(operands, loop.initial)
        if loop.count is None and (loop := counted(loop, outside)).count is not None:
            if (results := unrolled(loop, outside)) is not None:
                return [results[at] for at in wanted]
            loop, last = without_counters(loop, outside)
            # As a `for`, it has no more need of its flag and of the counters that ended it.
            if rest := [at for at in wanted if at not in last]:
                flow = loop.closed(outside)[0].args[0]
                last |= zip(rest, self._loop(flow, rest), strict=True)
            return [last[at] for at in wanted]

        def close(loop: TensorLoop) -> Sequence[Value]:
            return loop.closed(outside | _invariants(loop, outside))

        results = without_rotation(loop, outside, close) or close(loop)
        return [results[at] for at in wanted]


def _viewed(operands: Iterable[Value], written: Sequence[Value]) -> set[Value]:
    """The values that a body should capture for these operands. For a view, that is its source.

    A view of a tensor that the loop overwrites is captured itself, since it must be copied anyway.
    """

    def source(x: Value) -> Value:
        while x.op in _VIEWS:
            x = x.args[0]
        return x

    overwritten = set(map(source, written))

    def is_remade(x: Value) -> bool:
        if (
            x.op == "reshape"
            and underlying(x).op in _VIEWS
            and axis_groups(x.shape, underlying(x).shape) is None
        ):
            return False  # Joining the axes of a view takes a copy, which every trip would make.
        if x.op in _VIEWS and x.size != 1:
            return source(x) not in overwritten or source(x).size == 1
        return x.op in SOURCES

    order = walk(operands, children=lambda x: x.args if is_remade(x) else ())
    return {x for x in order if not is_remade(x)}


def _invariants(loop: TensorLoop, outside: Container[Value]) -> set[Value]:
    """The values that are better computed once, before the loop."""
    surely_runs = not isinstance(loop.count, Value | None)
    varying, worthwhile = {loop.trip, *loop.state}, set[Value]()
    for value in walk(loop.following, outside):
        may_fail = value.op == "check" or value.op in FLOW
        if not varying.isdisjoint(value.args) or (may_fail and not surely_runs):
            varying.add(value)
        elif value not in varying and (
            value.op in PRIMITIVES
            or value.op in ANCHORS | FLOW
            or any(x in outside or x in worthwhile for x in value.args)
        ):
            worthwhile.add(value)
    return {x for x in worthwhile if x.op not in _VIEWS | FLOW | {"fill_tail"}}
