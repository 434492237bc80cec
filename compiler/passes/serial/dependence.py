"""Dependence tests: whether two loads or stores of a buffer can be of the same element."""

from collections.abc import Container, Sequence

from compiler.ir.linear import Linear, linear
from compiler.ir.rewrite import walk
from compiler.ir.value import Value
from compiler.passes.serial.draft import Touch


def is_independent(
    counter: Value, touches: Sequence[Touch], first_private: int, first_inner: Value
) -> bool:
    """Whether no trip of a loop touches what another one writes.

    So it is if each buffer that is written has an axis on which every touch is at one position,
    which moves with the counter. Buffers from `first_private` on are made afresh by each trip,
    and variables from `first_inner` on are set within it.
    """

    def is_steady(term: Value) -> bool:
        leaves = [x for x in walk([term]) if x.op in ("variable", "load")]
        return all(x.op == "variable" and x.attr.of < first_inner.attr.of for x in leaves)

    def moves(form: Linear) -> bool:
        return counter in form.terms and all(is_steady(x) for x in form.terms if x is not counter)

    def has_own_part(own: list[Touch]) -> bool:
        if any(x.shape != own[0].shape for x in own):
            return False
        axes = [[linear(x) for x in set(at)] for at in zip(*(x.at for x in own), strict=True)]
        return any(moves(forms[0]) and all(x == forms[0] for x in forms) for forms in axes)

    written = {x.slot for x in touches if x.is_write and x.slot < first_private}
    return all(has_own_part([x for x in touches if x.slot == slot]) for slot in written)


def may_see(read: Touch, write: Touch, counters: Container[Value]) -> bool:
    """Whether a sweep over the counters may load an element after it has written that one."""
    if read.slot != write.slot:
        return False
    if read.shape != write.shape:
        return True
    distances = [linear(x).plus(linear(y), -1) for x, y in zip(read.at, write.at, strict=True)]
    if all(x == Linear({}) for x in distances):
        return False
    return not any(
        distance.offset and not distance.terms and not any(x in counters for x in walk([at]))
        for distance, at in zip(distances, write.at, strict=True)
    )
