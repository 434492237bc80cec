"""Where the numbers come from that an ONNX op needs when planning, such as Reshape's shape.

There are three sources, and none makes a new plan for a new size:

- Constants, weights and the inputs' sizes are worked out here, as formulas.
- An input that holds the numbers themselves is sent with the request for the plan.
- For what is computed from data, the model is *cut*: its first part runs, and gives the numbers.

Each predicate here is a `known.Reach`, which says what values may take part in working one out.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from compiler.errors import LimitError
from compiler.frontend.known import (
    Unknown,
    elements,
    is_few,
    is_within_reach,
    small_tensors,
    whole_inputs,
)
from compiler.frontend.readings import current_readings, no_cuts
from compiler.frontend.tracing import current
from compiler.ir.value import Value
from compiler.ops.table import OPS
from compiler.passes.scalar.evaluate import Elements

# These ops only copy elements of their operands.
REARRANGING = frozenset(
    "BroadcastTo ConcatV2 ExpandDims GatherV2 Pack Reshape ReverseV2 Squeeze StridedSlice Tile "
    "Transpose".split()
)

_is_in_long_loop = ContextVar("is_in_long_loop", default=False)


def small_inputs(x: Value) -> bool:
    """Admits any small tensor but random numbers, which would tie the plan to a request's seed."""
    return small_tensors(x) and not (x.op in OPS and OPS[x.op].family == "random")


def flag_inputs(x: Value) -> bool:
    """Admits what is computed from a few integers and bools among the inputs."""
    return whole_inputs(x) and small_inputs(x)


def given_tensors(x: Value) -> bool:
    """Admits constants, weights, and the inputs whose values the request has already given."""
    if x.op == "input":
        operand = current().inputs[x.attr]
        return small_tensors(x) and (operand.is_constant or operand.values is not None)
    return small_inputs(x)


def sent_numbers(x: Value) -> bool:
    """Admits a few elements of inputs, rearranged or, unless they are floats, computed with."""
    if x.op in ("input", "located") or x.op in REARRANGING:
        return is_few(x) or given_tensors(x)
    is_elementwise = x.op == "implicit_cast" or (x.op in OPS and OPS[x.op].elementwise)
    if is_elementwise and is_few(x) and all(y.dtype.kind != "float" for y in (x, *x.args)):
        return True
    return is_within_reach(x, given_tensors)


def needs_no_run(x: Value) -> bool:
    return is_within_reach(x, given_tensors) or is_within_reach(x, sent_numbers)


@contextlib.contextmanager
def in_long_unrolled_loop() -> Iterator[None]:
    """Forbids cuts while tracing an unrolled loop that has too many trips for a cut in each."""
    token = _is_in_long_loop.set(True)
    try:
        with no_cuts():
            yield
    finally:
        _is_in_long_loop.reset(token)


def planned(x: Value, what: str) -> Elements:
    """The elements of a small tensor. `what` names, for an error, the thing that they decide."""
    if _is_in_long_loop.get():
        return elements([x], what, small_inputs)[0]
    if not is_within_reach(x, given_tensors) and is_within_reach(x, sent_numbers):
        return elements([x], what, sent_numbers)[0]
    try:
        return elements([x], what, given_tensors)[0]
    except (Unknown, LimitError) as error:
        if current_readings() is None:
            raise
        # The model cannot be cut here, as in a loop, so each value of the inputs gets a plan.
        try:
            return elements([x], "", small_inputs)[0]
        except Unknown:
            raise error from None
