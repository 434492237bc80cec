"""A loop, a branch or an update becomes a `serial` node: one call of a serial nest.

The nest is drafted first, and the target then says from its costs whether launches would be faster.

    for i < n: x = update(x, i, x[i - 1] * 2)    ->    serial(x), one kernel that writes over x
"""

import math
from collections.abc import Mapping, Sequence

from compiler.dtypes import BOOLEAN, INT32
from compiler.ir.hlo.flow import LOOPS, bodies_of, parameter, results_of
from compiler.ir.kinds import SOURCES, is_elementwise
from compiler.ir.rewrite import substitute, walk
from compiler.ir.serial import (
    Assign,
    Check,
    For,
    SerialCall,
    SerialFusion,
    SerialNest,
    Statements,
    independent_loops,
)
from compiler.ir.sizes import largest, round_up, smallest, surely_at_most
from compiler.ir.value import Value, node
from compiler.passes.overwrites import buffer_owner
from compiler.passes.serial.draft import Draft
from compiler.passes.serial.in_place import in_place, is_supported, written_to
from compiler.passes.serial.rules import NestCosts, SerialRules
from compiler.passes.serial.statements import Body

# The tasks' temporaries together take no more than this, unless one task's do.
_MOST_TEMPORARY_BYTES = 1 << 26
# Each task's part of a temporary is a multiple of this, so that no two share a cache line.
_PART_ELEMENTS = 16


def serial_flow(flow: Value, rules: SerialRules) -> Sequence[Value] | None:
    """The results of a loop or a branch from one nest, unless it is better as launches."""
    if not all(map(is_supported, bodies_of(flow))):
        return None
    like = bodies_of(flow)[0]
    operands: list[Value] = []
    inputs: dict[Value, Value] = {}

    def given(x: Value) -> Value:
        operands.append(x)
        return parameter(len(operands) - 1, x)

    def is_remade(x: Value) -> bool:
        """Whether the nest computes this scalar itself, which saves a launch."""
        is_simple = is_elementwise(x.op) or x.op in SOURCES | {"reshape", "broadcast"}
        return x.size == 1 and is_simple and x.op != "copy"

    args = []
    for position, operand in enumerate(flow.args):
        if flow.op in LOOPS and position < len(like) and operand.size != 1:
            args.append(given(operand))
            continue
        order = walk([operand], inputs, lambda x: x.args if is_remade(x) else ())
        inputs |= {x: given(x) for x in order if not is_remade(x)}
        args += substitute([operand], inputs)
    body = results_of(node(flow.op, BOOLEAN, tuple(args), flow.attr), like)
    results, costs = _call(body, operands, rules)
    return results if rules.suits(costs) else None


def serial_update(update: Value, leaves: Mapping[Value, Value], rules: SerialRules) -> Value:
    """An update in place. `leaves` has each value that it reads, with what now stands for that."""
    inputs = {x: parameter(at, x) for at, x in enumerate(leaves)}
    return _call(substitute([update], inputs), list(leaves.values()), rules)[0][0]


def _call(
    body: Sequence[Value], operands: Sequence[Value], rules: SerialRules
) -> tuple[list[Value], NestCosts]:
    body = in_place(body)
    # For each result, the input that it is left in. Those past the operands are new buffers.
    places: dict[int, Value] = {}
    for position, result in enumerate(body):
        first = buffer_owner(result)
        if result.size != 1 and first.op == "input" and first not in places.values():
            places[position] = first
    new = [at for at in range(len(body)) if at not in places]
    overwritten = [x.attr for x in places.values()]
    places |= {at: parameter(position, body[at]) for position, at in enumerate(new, len(operands))}
    read_only = [at for at in range(len(operands)) if at not in overwritten]
    slots = {at: slot for slot, at in enumerate([*read_only, *(x.attr for x in places.values())])}
    dtypes = [*(operands[at].dtype for at in read_only), *(x.dtype for x in places.values())]
    draft = Draft(dtypes, rules)
    whole, own = Body(draft), {x.attr for x in places.values()}
    results = whole.run(written_to(places, body), slots, own, places)
    for position in new:
        if isinstance(scalar := results[position], Value):
            draft.write(slots[places[position].attr], (), (), scalar)
    fusion = _fusion(draft, len(read_only), whole.work)
    args = tuple(operands[at] for at in (*read_only, *overwritten))
    like = tuple(parameter(0, body[at]) for at in places)
    found = results_of(node("serial", BOOLEAN, args, SerialCall(fusion, like)), like)
    by_position = dict(zip(places, found, strict=True))
    costs = NestCosts(draft.sweeps, fusion.nest.is_shared, draft.shareable)
    return [by_position[at] for at in range(len(body))], costs


def _fusion(draft: Draft, read_only: int, work: int | None) -> SerialFusion:
    statements, rules = tuple(draft.statements), draft.rules
    dtypes = draft.buffers[len(draft.buffers) - len(draft.temporaries) :]
    lengths = [round_up(size, _PART_ELEMENTS) for size in draft.temporaries]
    part_bytes = [size * dtype.itemsize for size, dtype in zip(lengths, dtypes, strict=True)]
    is_worthwhile = work is None or not surely_at_most(work, rules.least_shared)
    is_shared = is_worthwhile and _may_be_shared(statements, read_only)
    tasks = 1
    if is_shared and isinstance(last := statements[-1], For):
        # Tasks that have vectors share the outermost loop alone.
        loops = [last] if rules.vector_bytes else independent_loops(last)
        bounds = [draft.most[loop.counter] for loop in loops]
        trips = math.prod(rules.most_tasks if most is None else most for most in bounds)
        affordable = _MOST_TEMPORARY_BYTES // largest(1, sum(part_bytes))
        tasks = largest(1, smallest(rules.most_tasks, affordable, trips))
    parts = tuple(draft.argument(length, "part").attr for length in lengths)
    nest = SerialNest((*draft.buffers, INT32), read_only, statements, parts, is_shared)
    sizes = tuple(size for size, _ in draft.sizes)
    temporary_bytes = tuple(tasks * size for size in part_bytes)
    return SerialFusion(nest, sizes, tuple(draft.faults), temporary_bytes, tasks, work)


def _may_be_shared(statements: Statements, read_only: int) -> bool:
    """Whether tasks can share the trips of the last statement.

    Every task runs the statements before that loop, so those must not read what it writes.
    """
    *first, last = statements
    values = [x for one in first if isinstance(one, Assign) for x in one.values]
    return (
        isinstance(last, For)
        and last.is_independent
        and all(isinstance(x, Assign | Check) for x in first)
        and all(x.attr.of.slot < read_only for x in walk(values) if x.op == "load")
    )
