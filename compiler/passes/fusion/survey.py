"""What fusion learns of each value from its operands, before it decides anything.

That is the anchor whose kernel the value could share, and what computing it again would cost.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from compiler.dtypes import INT8, UINT8
from compiler.ir.index import digits_of
from compiler.ir.kinds import ANCHORS, is_elementwise
from compiler.ir.rewrite import walk
from compiler.ir.sizes import surely_equal, surely_same
from compiler.ir.value import Value, padded
from compiler.passes.fusion.space import IterationSpace
from compiler.passes.overwrites import STEPS, is_in_memory, underlying
from compiler.passes.scalar.cost import instructions

# A store and a load cost about as much as this many instructions.
WORTH_STORING = 32
_DIVIDING = ("div", "sqrt", "stablehlo.rsqrt")


class Anchoring(NamedTuple):
    """The latest anchor that a value can share a kernel with, and its place in the program."""

    place: int
    space: IterationSpace
    # Whether the value has an element for each term of the anchor, as softmax has for its sum. If
    # not, it has one for each result.
    per_term: bool = False


class Survey:
    def __init__(self, order: Sequence[Value], must_store: Container[Value]) -> None:
        self.order, self.must_store = order, must_store
        self.anchoring: dict[Value, Anchoring] = {}
        # The place of the last anchor that a value needs, whether or not it can share its kernel.
        self._latest_anchor: dict[Value, int] = {}
        # By an anchor's place, the values that are known to need it or not.
        self._depends_on: dict[int, dict[Value, bool]] = {}
        # The instructions that computing a value again would take, if nothing more is stored.
        self.weight: dict[Value, int] = {}
        # The values that computing again would take a division, a root or a math function.
        self.slow: set[Value] = set()
        self.reads_nothing: set[Value] = set()
        # Bytes that are widened, shifted or scaled, which is cheaper to repeat than to store.
        self.from_bytes: set[Value] = set()
        # The values that are broadcast, so that each of their elements is wanted many times.
        self.repeated = {underlying(x.args[0]) for x in self.order if x.op == "broadcast"}
        for place, value in enumerate(self.order):
            self._add(place, value)

    def _add(self, place: int, value: Value) -> None:
        if value.op in STEPS:
            self.weight[value] = 1
            return
        fused = [x for x in value.args if x not in self.must_store]
        latest = [self._latest_anchor.get(x, -1) for x in value.args]
        self._latest_anchor[value] = place if value.op in ANCHORS else max(latest, default=-1)
        if value.op in ANCHORS:
            self.anchoring[value] = Anchoring(place, IterationSpace.of(value))
        elif found := [self.anchoring[x] for x in fused if x in self.anchoring]:
            if value.op == "broadcast":
                self._add_broadcast(value, found[0])
            elif value.op in ("reshape", "result") or is_elementwise(value.op):
                anchoring = max(found, key=lambda anchoring: anchoring.place)
                if self._depends(self._latest_anchor[value], anchoring.place):
                    # As in `y - mean(y)` of a product y, the anchor's kernel will have stored it.
                    fused = [x for x in fused if x not in self.anchoring]
                else:
                    self.anchoring[value] = anchoring
        if value.op != "input" and self.reads_nothing.issuperset(value.args):
            self.reads_nothing.add(value)
        if self._is_from_bytes(value):
            self.from_bytes.add(value)
        elif value.op == "broadcast":
            self.from_bytes.discard(value.args[0])  # It would be repeated for many elements.
        is_loaded = value.op in ANCHORS or is_in_memory(value)
        weight = 1 if is_loaded else instructions(value) + sum([self.weight[x] for x in fused])
        self.weight[value] = min(weight, 2 * WORTH_STORING)
        is_slow = value.op in _DIVIDING or weight > WORTH_STORING or not self.slow.isdisjoint(fused)
        if is_slow and not is_loaded:
            self.slow.add(value)

    def _is_from_bytes(self, value: Value) -> bool:
        """Whether it is a step of dequantising bytes, as in `float(x - zero) * scale`."""
        if value.op == "cast" and value.args[0].dtype in (INT8, UINT8):
            return value.dtype.bits > 8
        if (
            value.op not in ("cast", "sub", "mul", "reshape")
            or value.args[0] not in self.from_bytes
        ):
            return False
        is_repeated = value.op == "mul" == value.args[0].op or value.op == "sub" == value.args[0].op
        return not is_repeated and all(x.op in ("broadcast", "const") for x in value.args[1:])

    def _depends(self, later: int, earlier: int) -> bool:
        """Whether the anchor at one place needs the one at an earlier place."""

        def operands(value: Value) -> list[Value]:
            return [x for x in value.args if self._latest_anchor.get(x, -1) >= earlier]

        if later == earlier:
            return False
        known = self._depends_on.setdefault(earlier, {self.order[earlier]: True})
        for value in walk([self.order[later]], known, operands):
            known[value] = any(known[x] for x in operands(value))
        return known[self.order[later]]

    def _add_broadcast(self, value: Value, anchoring: Anchoring) -> None:
        space = anchoring.space
        if (
            space.kind == "reduce"
            and not anchoring.per_term
            and surely_equal(value.size, space.size)
        ):
            is_kept = [size != 1 for size in padded(value.args[0].shape, len(value.shape))]
            if surely_same(digits_of(value.shape, is_kept), space.kept):
                self.anchoring[value] = anchoring._replace(per_term=True)
