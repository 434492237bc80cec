"""Weights that a loop or a branch multiplies by are packed outside it, where a set-up can do that.

A set-up runs once for a model, and a device then holds the weights only in that form:

    for t < n:                      panels = pack(r)
      h = tanh(x[t] + h @ r)   ->   for t < n:
                                      h = tanh(x[t] + packed_dot(h, panels))
"""

from collections.abc import Callable, Sequence

from compiler.ir.hlo.flow import (
    TensorBranch,
    TensorLoop,
    applied,
    bodies_of,
    parameter,
    replace_flow,
    results_of,
    with_bodies,
)
from compiler.ir.hlo.tensor import matrices
from compiler.ir.rewrite import substitute, walk
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, node
from compiler.passes.setups import Constants, hoist

# Lowers a program's products, given which of its values are constant.
Lower = Callable[[Sequence[Value], Constants], Sequence[Value]]

# A body with a packed product runs as launches. With fewer weights, one serial nest is faster.
_LEAST_WEIGHTS = 2048


def pack_outside_bodies(
    outputs: Sequence[Value], constants: Constants, lower: Lower
) -> Sequence[Value]:
    def replace(flow: Value, wanted: list[int]) -> Sequence[Value]:
        results = _packed(flow, constants, lower) or results_of(flow, bodies_of(flow)[0])
        return [results[at] for at in wanted]

    return replace_flow(outputs, replace) if constants.positions else outputs


def _packed(flow: Value, outer: Constants, lower: Lower) -> Sequence[Value] | None:
    """The results of a loop or a branch that takes its weights packed, if it has any."""
    results: Sequence[Value] = [x for body in bodies_of(flow) for x in body]
    # A count that is computed stays the last operand.
    end = len(flow.args) - (flow.op == "for" and flow.attr.trips is None)
    operands, state = list(flow.args[:end]), 0 if flow.op == "if" else len(results)

    def constants() -> Constants:
        return Constants({at for at, x in enumerate(operands) if at >= state and x in outer})

    def formula(weights: Value) -> Value:
        sources = [x for x in walk([weights]) if x.op == "input"]
        inputs = {x: parameter(at, x) for at, x in enumerate(sources, len(operands))}
        operands.extend(sources)
        return substitute([weights], inputs)[0]

    given = constants()
    factors = [x.args[1] for x in walk(results) if _is_worth_packing(x, given)]
    # Weights were widened or scaled before the loop, and are better packed as they are stored.
    formulas = {x: formula(operands[x.attr]) for x in walk(factors) if x.op == "input"}
    given = constants()
    results = pack_outside_bodies(substitute(results, formulas), given, lower)
    results, hoisted = hoist(lower(results, given) if factors else results, given, len(operands))
    if not hoisted:
        return None
    operands += [applied([x.formula], [operands[at] for at in x.sources])[0] for x in hoisted]
    remaining = iter(results)
    attr = with_bodies(flow, lambda body: [next(remaining) for _ in body]).attr
    flow = node(flow.op, flow.dtype, (*operands, *flow.args[end:]), attr)
    # Closing it again drops the operands that it no longer reads.
    return (TensorBranch if flow.op == "if" else TensorLoop).of(flow).closed(set(flow.args))


def _is_worth_packing(x: Value, constants: Constants) -> bool:
    if x.op != "dot" or matrices(x.args[1]) not in constants:
        return False
    return not surely_at_most(matrices(x.args[1]).size, _LEAST_WEIGHTS - 1)
