"""If, Loop and Scan.

A body is traced once and becomes a node of the IR. Only a loop whose shapes depend on the trip is
unrolled, and its trips must then be known when planning.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import LimitError, ProgramError, ValuesNeeded
from compiler.frontend.arrays.exact import exact
from compiler.frontend.extents import bound_of, extents_in, storage
from compiler.frontend.functions.moving import flip, moveaxis
from compiler.frontend.known import (
    Reach,
    Unknown,
    if_known,
    is_within_reach,
    known,
)
from compiler.frontend.onnx.graph import dtype_of
from compiler.frontend.onnx.ops.common import add, both, known_number, less
from compiler.frontend.onnx.ops.indexing import gather
from compiler.frontend.onnx.ops.random import on_trip
from compiler.frontend.onnx.ops.table import Subgraph, onnx_op
from compiler.frontend.onnx.planning import flag_inputs, in_long_unrolled_loop
from compiler.frontend.readings import current_readings
from compiler.frontend.tensors import cast, full, reshaped, scalar
from compiler.frontend.tracing import MustUnroll, current, op
from compiler.ir.hlo.flow import TRIP, TensorLoop, parameter, placeholder
from compiler.ir.rewrite import chain_end, substitute, walk
from compiler.ir.sizes import hint_of, largest
from compiler.ir.value import Value
from compiler.passes.flow.counting import planned_number
from compiler.passes.flow.simplify import simplify_flow
from compiler.passes.legalise import legalise

# A step takes the trip's number and the state. It gives the next state, then the results to stack.
Step = Callable[..., Sequence[Value]]

# Exporters give a while loop the largest count that an integer type holds.
_NO_LIMIT = 2**31 - 1
# A loop that has no count gets this much room for its scan outputs.
_MOST_STACKED_ROWS, _MOST_STACKED_BYTES = 1 << 20, 1 << 26

# In an unrolled loop of up to this many trips, each trip may wait for a size that data decides.
_MOST_CUT_TRIPS = 4

_SHAPES_CHANGE = "its shapes change from trip to trip"


def _only_element(x: Value, what: str) -> Value:
    if x.size != 1:
        raise ProgramError(f"{what} must be one number, not {x.size}")
    return reshaped(x, ())


def _as_condition(x: Value) -> Value:
    return cast(_only_element(x, "a condition"), BOOLEAN)


@onnx_op("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Any]:
    """An arm is picked when planning if shapes decide it, or if the arms cannot share a plan."""
    condition = _as_condition(condition)
    if if_known(condition) is None:
        try:
            results = _run_time_branch(condition, then_branch, else_branch)
        except (ValuesNeeded, LimitError):
            if not is_within_reach(condition, flag_inputs):
                raise
        except ProgramError:
            pass  # The arms differ in shape, or the one that fails may never be taken.
        else:
            # A plan for each value of a flag costs little, and has the weights packed.
            if not (is_within_reach(condition, flag_inputs) and _reads_weights(results)):
                return results
    return then_branch() if known_number(condition, "the condition") else else_branch()


def _run_time_branch(condition: Value, *arms: Subgraph) -> list[Value]:
    """A branch at run time. An axis that has an extent in either arm has one in the result."""
    builder, given = current().builder, []
    for arm in arms:
        with builder.body():
            given.append(arm())
    pairs = list(zip(*given, strict=True))
    if not all(isinstance(x, Value) for pair in pairs for x in pair):
        raise ProgramError("the run cannot choose between sequences")
    if any(len(x.shape) != len(y.shape) for x, y in pairs):
        raise ProgramError("its arms differ in rank")
    varying = [sorted({*extents_in(x.shape), *extents_in(y.shape)}) for x, y in pairs]
    bounds = [
        {at: largest(bound_of(x.shape[at]), bound_of(y.shape[at])) for at in axes}
        for (x, y), axes in zip(pairs, varying, strict=True)
    ]

    def stored(results: Sequence[Value]) -> list[Value]:
        """Each result's storage, at the bounds that suit both arms, and then all the lengths."""
        tensors, lengths = [], []
        for x, own in zip(results, bounds, strict=True):
            whole = storage(builder.packed(x))
            paddings = [(0, own.get(at, n) - n) for at, n in enumerate(whole.shape)]
            tensors.append(op("Pad", whole, paddings=paddings) if own else whole)
            lengths += [builder.length_of(x.shape[at]) for at in own]
        return [*tensors, *lengths]

    results = builder.branch(condition, *(functools.partial(stored, x) for x in given))
    lengths = iter(results[len(pairs) :])
    return [
        builder.shaped(
            x,
            tuple(
                builder.extent(next(lengths), n) if at in own else n for at, n in enumerate(x.shape)
            ),
        )
        for x, own in zip(results, bounds, strict=False)
    ]


def _known_unless_data(x: Value, reach: Reach) -> Any:
    """As `if_known`, but an enclosing loop is unrolled if that would make the value known."""
    try:
        return known(x, "a condition or a count", reach)
    except Unknown:
        return None


def _reads_weights(results: Sequence[Value]) -> bool:
    first = [chain_end(x, lambda y: y.op in ("bounded", "trim")) for x in results[:1]]
    operands = [x for result in first for x in result.args[0].args]
    return any(x.op == "input" and current().inputs[x.attr].is_constant for x in operands)


def scan_loop(trips: int, initial: Sequence[Value], step: Step) -> list[Value]:
    """Runs `step` so many times. Gives the last state, then each result stacked over the trips."""
    if trips > 1:
        with contextlib.suppress(MustUnroll):
            return _counted_loop(trips, initial, step)
    return _unrolled(trips, initial, step)


def _traced_body(initial: Sequence[Value], step: Step) -> tuple[TensorLoop, Sequence[Value]]:
    """A `while` with this body, and the results that each trip gives beside its state."""
    if not all(isinstance(x, Value) for x in initial):
        raise MustUnroll(TRIP, "it carries a sequence")
    trip, *state = map(placeholder, (TRIP, *initial))
    try:
        with current().builder.body(), on_trip(trip):
            results = exact(step(trip, *state))
    except Unknown:
        if current_readings() is None:
            raise
        # A model cannot be cut within a body, but it can between unrolled trips.
        raise MustUnroll(trip, "data decides a size in it") from None
    following = tuple(results[: len(state)])
    if [(x.dtype, x.shape) for x in state] != [(x.dtype, x.shape) for x in following]:
        raise MustUnroll(trip, _SHAPES_CHANGE)
    loop = TensorLoop(None, None, trip, tuple(state), tuple(initial), following)
    return loop, results[len(state) :]


def _counted_loop(trips: int, initial: Sequence[Value], step: Step) -> list[Value]:
    loop, rows = _traced_body(initial, step)
    return _with_stacks(loop._replace(count=trips), trips, rows)


def _with_stacks(loop: TensorLoop, trips: int, rows: Sequence[Value]) -> list[Value]:
    """Closes a loop, with further state that collects each of `rows` over its trips."""
    empty = [full(0, x.dtype, (trips, *x.shape)) for x in rows]
    stacks = list(map(placeholder, empty))
    with current().builder.body():
        place, pairs = reshaped(loop.trip, (1,)), zip(stacks, rows, strict=True)
        filled = [op("TensorScatterUpdate", stack, place, x, mode="drop") for stack, x in pairs]
    loop = loop._replace(
        state=(*loop.state, *stacks),
        initial=(*loop.initial, *empty),
        following=(*loop.following, *filled),
    )
    return list(current().builder.closed(loop))


def _unrolled(
    trips: int | None, initial: Sequence[Value], step: Step, has_flag: bool = False
) -> list[Value]:
    """Traces each trip apart. With `has_flag`, it ends once the first piece of state is false."""
    count, steps = len(initial), list[Sequence[Value]]()
    state = initial
    for trip in itertools.count() if trips is None else range(trips):
        if has_flag and not known_number(state[0], "the loop's condition"):
            break
        with on_trip(scalar(trip, INT64)):
            steps.append(step(scalar(trip, INT64), *state))
        state = steps[-1][:count]
    if steps:
        return [*state, *(op("Pack", *x) for x in zip(*(y[count:] for y in steps), strict=True))]
    with current().builder.body():
        rows = step(scalar(0, INT64), *initial)[count:]
    return [*initial, *(full(0, x.dtype, (0, *x.shape)) for x in rows)]


@onnx_op("Loop")
def loop(
    most: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Subgraph,
    outputs: int,
    row_types: Sequence[tuple[int, Sequence[int]]] = (),
    may_vary: bool = True,
) -> list[Value]:
    """With `may_vary`, scan outputs can have a length that data decides.

    `row_types` has the element type and the shape that the body declares for each of them.
    """
    if most is None and condition is None:
        raise ProgramError("it has neither a count nor a condition, so it never ends")
    limit = None if most is None else cast(_only_element(most, "the count"), INT64)
    try:
        return _loop(limit, condition, initial, body, may_vary)
    except (ValuesNeeded, LimitError, Unknown):
        raise
    except ProgramError:
        # A body that takes an item of an empty tensor is invalid, but it may never run.
        if len(initial) + len(row_types) < outputs or _may_start(limit, condition):
            raise
    return [*initial, *(full(0, dtype_of(kind), (0, *shape)) for kind, shape in row_types)]


def _may_start(limit: Value | None, condition: Value | None) -> bool:
    terms = [] if limit is None else [op("Greater", limit, 0)]
    terms += [] if condition is None else [_as_condition(condition)]
    try:
        return all(known_number(x, "whether the loop starts") for x in terms)
    except Unknown:
        return True


def _loop(
    limit: Value | None,
    condition: Value | None,
    initial: Sequence[Value],
    body: Subgraph,
    may_vary: bool,
) -> list[Value]:
    true, zero = scalar(True, BOOLEAN), scalar(0, INT64)
    given = true if condition is None else full(True, BOOLEAN, condition.shape)

    def goes_on(holds: Value, done: Value) -> Value:
        holds = true if condition is None else _as_condition(holds)
        return holds if limit is None else both(holds, less(done, limit))

    def step(trip: Value, _goes_on: Value, done: Value, *state: Value) -> list[Value]:
        again, *results = body(trip, given, *state)
        return [goes_on(again, done := add(done, 1)), done, *results]

    first = [goes_on(true if condition is None else condition, zero), zero, *initial]
    try:
        flow, rows = _traced_body(first, step)
    except MustUnroll as error:
        reason = error.reason
    else:
        results = current().builder.closed(flow)
        if not rows:
            return list(results[2:])
        is_counted = limit is not None and if_known(flow.following[0].args[0])
        reason = "more is computed from its scan outputs"
        if (trips := _trips_if_known(results[1])) is None and (is_counted or not may_vary):
            # An input may give the count, and the plan is then tied to its value.
            pinned = {
                x: scalar(if_known(x, flag_inputs), x.dtype)
                for x in _parts_decided_by_flags(first[0])
            }
            trips = _trips_if_known(substitute(results[1:2], pinned)[0])
        if trips is None and may_vary:
            bound = None if limit is None else _known_unless_data(limit, flag_inputs)
            return _with_varying_stacks(flow, bound, rows)
        if trips is not None and trips > 0:
            return _with_stacks(flow, trips, rows)[2:]
    try:
        # If data decides the count, the model is cut once for that, and not in each trip.
        count = 0 if limit is None else known_number(limit, "the count")
        is_long = _MOST_CUT_TRIPS < count < _NO_LIMIT
        with in_long_unrolled_loop() if is_long else contextlib.nullcontext():
            return _unrolled(None, first, step, has_flag=True)[2:]
    except Unknown as error:
        raise Unknown(
            f"it is written out, because {reason}. Data may then decide a size or the end only in "
            f"a loop of up to {_MOST_CUT_TRIPS} trips: {error.cause}"
        ) from None


def _with_varying_stacks(loop: TensorLoop, most: int | None, rows: Sequence[Value]) -> list[Value]:
    """As `_with_stacks`, where data decides the trips. The second piece of state counts them."""
    builder = current().builder
    if most is None or hint_of(most) >= _NO_LIMIT:
        row_bytes = sum(hint_of(x.size) * x.dtype.itemsize for x in rows)
        most = min(_MOST_STACKED_ROWS, _MOST_STACKED_BYTES // max(1, row_bytes))
    room, (goes_on, done, *following) = largest(most, 2), loop.following
    # One trip more than there is room for shows that the loop had not ended.
    with builder.body():
        loop = loop._replace(
            following=(both(goes_on, op("LessEqual", done, room)), done, *following)
        )
    _, done, *results = _with_stacks(loop, room, rows)
    cause = f"it makes over {hint_of(room):,} trips, too many for its scan outputs: give it a count"
    done = builder.check(op("Minimum", done, room), op("Greater", done, room), cause)
    length, count = builder.extent(done, room), len(results) - len(rows)
    return [*results[:count], *(builder.shaped(x, (length, *x.shape[1:])) for x in results[count:])]


def _parts_decided_by_flags(x: Value) -> list[Value]:
    """The largest parts of a loop's condition that integer and bool inputs decide."""
    parts = walk([x], children=lambda y: y.args if y.op in ("LogicalAnd", "Less") else ())
    leaves = [y for y in parts if y.op not in ("LogicalAnd", "Less") and if_known(y) is None]
    return [y for y in leaves if is_within_reach(y, flag_inputs)]


def _trips_if_known(counter: Value) -> int | None:
    """The last value of a loop's counter, if the loop turns out to be counted when planning."""
    outer = [x for x in walk([counter]) if x.op == "state"]
    (alone,) = substitute([counter], {x: parameter(-1, x) for x in outer})
    trips: int | None = planned_number(simplify_flow(legalise([alone]))[0])
    return trips


@onnx_op("Scan")
def scan(*inputs: Value | None, version: int, **attrs: Any) -> list[Value]:
    """Opset 8 has a batch axis, and an optional first input of lengths."""
    given = [x for x in inputs if x is not None]
    if version >= 9:
        return _scan(*given, **attrs)
    attrs["scan_input_directions"] = attrs.pop("directions", ())
    return scan_loop(
        given[0].shape[0], [], lambda row: _scan(*[gather(x, row, axis=0) for x in given], **attrs)
    )


def _scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    count, zeros = len(inputs) - num_scan_inputs, itertools.repeat(0)
    given = zip(
        inputs[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
    )
    sequences = [_reversed_if(moveaxis(x, (axis,), (0,)), back) for x, axis, back in given]
    trips = sequences[0].shape[0]
    if any(x.shape[0] != trips for x in sequences):
        raise ProgramError("its scanned inputs differ in length")

    def step(trip: Value, *state: Value) -> list[Value]:
        return body(*state, *[slice_for_trip(x, trip) for x in sequences])

    results = scan_loop(trips, inputs[:count], step)
    made = zip(
        results[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False
    )
    return [
        *results[:count],
        *(moveaxis(_reversed_if(x, back), (0,), (axis,)) for x, axis, back in made),
    ]


def _reversed_if(x: Value, is_backward: int) -> Value:
    return flip(x, (0,)) if is_backward else x


def slice_for_trip(sequence: Value, trip: Value) -> Value:
    """One trip's slice. A loop of no trips gets zeros, as it traces its step for the shapes."""
    if sequence.shape[0] == 0:
        return full(0, sequence.dtype, sequence.shape[1:])
    return op("GatherV2", sequence, trip, mode="clip")
