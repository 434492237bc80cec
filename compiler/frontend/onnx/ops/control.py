"""Branches, and loops whose count is known when planning."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.arrays.tracing import MustUnroll, current, op
from compiler.frontend.functions.moving import flip, moveaxis
from compiler.frontend.known import if_known, whole_inputs
from compiler.frontend.onnx.ops.common import constant, number_of
from compiler.frontend.onnx.ops.indexing import gather
from compiler.frontend.onnx.ops.table import Subgraph, onnx_op
from compiler.frontend.tensors import full, reshaped, select
from compiler.ir.value import Value

# Exporters give a while loop the largest count that an integer type holds.
_NO_LIMIT = 2**31 - 1

# From the trip's number and the state, to the next state and then the results to stack.
Step = Callable[..., Sequence[Value]]


def _alike(xs: Sequence[Value], ys: Sequence[Value]) -> bool:
    return [(x.dtype, x.shape) for x in xs] == [(y.dtype, y.shape) for y in ys]


@onnx_op("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    """On a condition that is computed from data, both branches run and one's results are kept."""
    if if_known(condition, whole_inputs) is None:
        try:
            then, otherwise = then_branch(), else_branch()
        except ValuesNeeded:
            raise
        except ProgramError:
            pass  # The branch that fails may be one that is never taken.
        else:
            if _alike(then, otherwise):
                chosen = reshaped(condition, ())
                return [select(chosen, *pair) for pair in zip(then, otherwise, strict=True)]
    return then_branch() if number_of(condition, "the condition") else else_branch()


def repeat(trips: int, initial: Sequence[Value], step: Step) -> list[Value]:
    """The last state, then each result with the trips as its first axis.

    The step is traced once if it can be. It is written out if a shape in it changes.
    """
    count, first = len(initial), step(constant([0], INT64, ()), *initial)
    if trips <= 0:
        return [*initial, *(full(0, x.dtype, (0, *x.shape)) for x in first[count:])]

    def stacking(trip: Value, *state: Value) -> list[Value]:
        results = step(trip, *state[:count])
        place, pairs = reshaped(trip, (1,)), zip(state[count:], results[count:], strict=True)
        stacks = [op("TensorScatterUpdate", stack, place, x, mode="drop") for stack, x in pairs]
        return [*results[:count], *stacks]

    if trips > 1 and _alike(initial, first[:count]):
        stacks = [full(0, x.dtype, (trips, *x.shape)) for x in first[count:]]
        with contextlib.suppress(MustUnroll):
            return list(current().builder.loop(trips, [*initial, *stacks], stacking))
    steps = [first]
    for trip in range(1, trips):
        steps.append(step(constant([trip], INT64, ()), *steps[-1][:count]))
    return _stacked(steps, count)


def _stacked(steps: Sequence[Sequence[Value]], count: int) -> list[Value]:
    results = zip(*(step[count:] for step in steps), strict=True)
    return [*steps[-1][:count], *(op("Pack", *each) for each in results)]


class _MayStop(Exception):
    """A loop's condition may turn false before its count is reached."""


@onnx_op("Loop")
def loop(
    most: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph
) -> list[Value]:
    if most is None and condition is None:
        raise ProgramError("it has neither a count nor a condition, so it never ends")
    trips = None if most is None else number_of(most, "the count")
    going = constant([True], BOOLEAN, ()) if condition is None else condition

    def step(trip: Value, *state: Value) -> list[Value]:
        return body(trip, going, *state)[1:]

    def checked_step(trip: Value, *state: Value) -> list[Value]:
        again, *results = body(trip, going, *state)
        if not number_of(again, "the loop's condition"):
            raise _MayStop
        return results

    if not number_of(going, "the loop's condition") or (trips is not None and trips <= 0):
        return repeat(0, initial, step)
    if trips is not None and (condition is None or trips < _NO_LIMIT):
        with contextlib.suppress(_MayStop):
            return repeat(trips, initial, step if condition is None else checked_step)
    steps, state = [], list(initial)
    for trip in itertools.count() if trips is None else range(trips):
        again, *results = body(constant([trip], INT64, ()), going, *state)
        steps.append(results)
        state = results[: len(initial)]
        if condition is not None and not number_of(again, "the loop's condition"):
            break
    return _stacked(steps, len(initial))


@onnx_op("Scan")
def scan(*inputs: Value | None, version: int, **attrs: Any) -> list[Value]:
    """Opset 8 has a batch axis, and an optional first input of lengths."""
    given = [x for x in inputs if x is not None]
    if version >= 9:
        return _scan(*given, **attrs)
    if inputs[0] is not None:
        raise ProgramError("the sequence_lens of opset 8 are not supported")
    attrs["scan_input_directions"] = attrs.pop("directions", ())
    return repeat(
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
    sequences = [_turned(moveaxis(x, (axis,), (0,)), back) for x, axis, back in given]
    trips = sequences[0].shape[0]
    if any(x.shape[0] != trips for x in sequences):
        raise ProgramError("its scanned inputs differ in length")

    def step(trip: Value, *state: Value) -> list[Value]:
        return body(*state, *[item(x, trip) for x in sequences])

    results = repeat(trips, inputs[:count], step)
    made = zip(
        results[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False
    )
    return [
        *results[:count],
        *(moveaxis(_turned(x, back), (0,), (axis,)) for x, axis, back in made),
    ]


def _turned(x: Value, is_backward: int) -> Value:
    return flip(x, (0,)) if is_backward else x


def item(sequence: Value, trip: Value) -> Value:
    """A loop of no trips still traces its step, to learn the results' shapes."""
    if sequence.shape[0] == 0:
        return full(0, sequence.dtype, sequence.shape[1:])
    return op("GatherV2", sequence, trip, mode="clip")
