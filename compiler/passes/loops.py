"""Counted loops lose the state that nothing reads, and an elementwise one moves inside a kernel."""

import collections
import itertools
from collections.abc import Callable, Sequence

from compiler.dtypes import BOOLEAN
from compiler.errors import ProgramError
from compiler.ir.counted import CountedLoop, parameter, results_of
from compiler.ir.kinds import is_elementwise
from compiler.ir.movement import Span, stored, take_spans
from compiler.ir.rewrite import substitute, walk
from compiler.ir.tensor import reshape
from compiler.ir.value import Value, broadcast, common_shape, node, padded
from compiler.passes.in_place import Body, is_in_place, like, with_updates_in_place
from compiler.passes.scalarise import instructions

# A kernel cannot be stopped within one element, so this bounds the instructions that one runs.
_MOST_WORK = 1 << 27

# Applies the passes before fusion to a loop's body.
Prepare = Callable[[Sequence[Value]], Sequence[Value]]

_labels = itertools.count()


def lower_loops(outputs: Sequence[Value], prepare: Prepare) -> Sequence[Value]:
    order = walk(outputs)
    wanted: dict[Value, set[int]] = collections.defaultdict(set)
    for value in order:
        if value.op == "result" and value.args[0].op == "for":
            wanted[value.args[0]].add(value.attr)
    if not wanted:
        return outputs
    new: dict[Value, Value] = {}
    results: dict[Value, dict[int, Value]] = {}
    for value in order:
        if value in wanted:
            results[value] = _lowered(value, [new[x] for x in value.args], wanted[value], prepare)
        elif value.op == "result" and value.args[0] in wanted:
            new[value] = results[value.args[0]][value.attr]
        else:
            new[value] = value.with_args(tuple([new[x] for x in value.args]))
    return [new[output] for output in outputs]


def _lowered(
    loop: Value, operands: list[Value], wanted: set[int], prepare: Prepare
) -> dict[int, Value]:
    trips, following = loop.attr
    live = _live(following, wanted)
    inputs = [parameter(position, x) for position, x in enumerate(operands)]
    kept = [inputs[position] for position in live]
    state, following = with_updates_in_place(Body(kept, [following[at] for at in live]))
    body, known = prepare(following), dict(zip(inputs, operands, strict=True))
    known |= {new: like(known[old], new) for old, new in zip(kept, state, strict=True)}
    fused = None if any(map(is_in_place, body)) else _elementwise(trips, body, state, known)
    results = fused or _launched(trips, body, state, known)
    return dict(zip(live, map(like, results, kept), strict=True))


def _live(following: Sequence[Value], wanted: set[int]) -> list[int]:
    while True:
        read = {x.attr for x in walk([following[at] for at in wanted]) if x.op == "input"}
        if not (more := {at for at in read if at < len(following)} - wanted):
            return sorted(wanted)
        wanted = wanted | more


def _launched(
    trips: int, body: Sequence[Value], state: list[Value], known: dict[Value, Value]
) -> Sequence[Value]:
    """A loop of launches. It overwrites its first state, which is therefore a copy."""
    read = [x for x in walk(body) if x.op == "input" and x not in state]
    inputs = {x: parameter(position, x) for position, x in enumerate([*state, *read])}
    operands = (*(stored(known[x], next(_labels)) for x in state), *(known[x] for x in read))
    attr = CountedLoop(trips, tuple(substitute(body, inputs)))
    return results_of(node("for", BOOLEAN, operands, attr), state)


def _elementwise(
    trips: int, body: Sequence[Value], state: list[Value], known: dict[Value, Value]
) -> Sequence[Value] | None:
    """A loop within each element, where no element's state depends on another's."""
    varying = dict.fromkeys(state)
    for value in walk(body):
        if any(arg in varying for arg in value.args):
            stays_in_place = is_elementwise(value.op) and value.op not in ("check", "copy")
            is_inner_loop = "elementwise_for" in (value.op, value.args[0].op)
            if not (stays_in_place or is_inner_loop or value.op == "broadcast"):
                return None
            varying[value] = None
    try:
        shape = common_shape([x.shape for x in varying])
    except ProgramError:
        return None
    work = _work([x for x in varying if x not in state])
    if all(x.shape != shape for x in state) or 0 in shape or work > _MOST_WORK:
        return None
    used = [*body, *(arg for x in varying for arg in x.args)]
    invariants = list(dict.fromkeys(x for x in used if x not in varying and x.op != "const"))
    scalars = {x: node("input", x.dtype, (), at) for at, x in enumerate([*state, *invariants])}
    for x in walk(body, scalars):
        args = tuple(scalars[arg] for arg in x.args)
        scalars[x] = args[0] if x.op == "broadcast" else node(x.op, x.dtype, args, x.attr)
    outside = [broadcast(x, shape) for x in substitute(invariants, known)]

    def run(count: int, operands: Sequence[Value]) -> Sequence[Value]:
        attr = CountedLoop(count, tuple(scalars[x] for x in body))
        loop = node("elementwise_for", BOOLEAN, tuple(operands), attr, shape)
        return results_of(loop, operands[: len(state)])

    results: Sequence[Value] = [broadcast(known[x], shape) for x in state]
    if trips > (most := _MOST_WORK // work):
        # Each launch makes as many trips as it may, and a last one makes the rest.
        operands = {parameter(at, x): x for at, x in enumerate([*results, *outside])}
        inputs = list(operands)
        results = _launched(trips // most, run(most, inputs), inputs[: len(state)], operands)
        trips %= most
    results = run(trips, [*results, *outside])
    return [_first_copy(*pair) for pair in zip(results, state, strict=True)]


def _work(values: Sequence[Value]) -> int:
    return 1 + sum(
        x.attr.trips * _work(walk(x.attr.following))
        if x.op == "elementwise_for"
        else instructions(x, running=True)
        for x in values
    )


def _first_copy(x: Value, like: Value) -> Value:
    """Undoes a broadcast: state smaller than the loop's shape is carried by every element."""
    spans = [Span(0, size) for size in padded(like.shape, len(x.shape))]
    return reshape(take_spans(x, spans), like.shape)
