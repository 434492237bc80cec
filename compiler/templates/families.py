"""Plans as formulas in their sizes, so that a new shape costs an evaluation and not a planning.

A program is planned with symbols for the sizes that the request names or, if it names none, for
those that have been seen to vary. The plan and its guards then become a template. A *family* is the
requests that differ only in their sizes, with the templates that serve them.
"""

import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import cachetools

from compiler.caching import HashedKey
from compiler.errors import CompilerError, ProgramError, ValuesNeeded, quoted
from compiler.ir.sizes import LEAST_SYMBOL, READING, SizeTrace, Symbolic
from compiler.plan import Kernel, Origin, Plan
from compiler.planning.planner import make_plan
from compiler.request import Limits, Operand, Request, Shape
from compiler.templates.formulas import Template, ValueRequest
from compiler.templates.shelves import Shelf, Shelved

_MOST_TEMPLATES = 32
_MOST_BYTES = 64 * 2**20
# About what one of a template's instructions or constants takes.
_VALUE_BYTES = 400
_OPERAND_BYTES = 200
_SHORT_TEXT = 200


class _Member(NamedTuple):
    template: Template
    origin: Origin
    # The shelves that it has been read from or written to.
    shelves: "weakref.WeakSet[Any]"


class _Family(NamedTuple):
    """What is known of the requests that differ only in their sizes."""

    # Each size, or None once it has been seen to vary.
    steady: tuple[int | None, ...]
    members: tuple[_Member, ...]
    nbytes: int


def _forget() -> None:
    global _families, _lock
    _families = cachetools.LRUCache(_MOST_BYTES, lambda family: family.nbytes)
    _lock = threading.Lock()


_families: cachetools.LRUCache[Hashable, _Family]
_lock: threading.Lock
_forget()
os.register_at_fork(after_in_child=_forget)


def plan_by_template(
    request: Request, target: str, limits: Limits, shelf: Shelf | None = None
) -> Plan:
    """The request's plan, from a template if there is one.

    With a shelf, a template that this process lacks is looked for there, or else made and put
    there.
    """
    sizes, key = sizes_of(request), family_of(request, target, limits)
    # One op is planned as quickly as it could be fetched.
    shelved = Shelved(shelf, key, target) if shelf and request.program.op is None else None
    with _lock:
        family = _families.get(key)
    for member in family.members if family else ():
        if result := member.template(request, sizes):
            if shelved and shelf not in member.shelves:
                _shelve(member, result, shelved)
            return _plan_or_raise(result)
    family = family or _Family(
        tuple(sizes), (), request.program.text_length + _OPERAND_BYTES * (1 + len(request.operands))
    )
    steady = _alike(family.steady, sizes)
    for template, origin in shelved or ():
        steady = _alike(steady, origin.steady)
        if result := template(request, sizes):
            member = _Member(template, origin, weakref.WeakSet([shelf]))
            break
    else:
        varies = None in steady and len(family.members) < _MOST_TEMPLATES
        origin = Origin(target, steady, bool(varies or request.readings or _is_named(request)))
        if not (origin.has_symbols or shelved):
            result = _planned(request, origin, limits, SizeTrace())
            _keep(key, family)
            return result
        member = _Member(_template(request, origin, limits), origin, weakref.WeakSet())
        result = member.template(request, sizes)
        assert result is not None, "the sizes that were traced pass their own guards"
        if shelved:
            _shelve(member, result, shelved)
    if member.origin.has_symbols:  # A template for one set of sizes saves its caller nothing more.
        members = (member, *family.members)[:_MOST_TEMPLATES]
        family = _Family(steady, members, family.nbytes + _nbytes(member.template, result))
    _keep(key, family)
    return _plan_or_raise(result)


def plan_if_traced(request: Request, target: str, limits: Limits) -> Plan | None:
    """The plan, if this process has a template for it, which takes only an evaluation."""
    with _lock:
        family = _families.get(family_of(request, target, limits))
    results = (x.template(request, sizes_of(request)) for x in (family.members if family else ()))
    return plan if isinstance(plan := next(filter(None, results), None), Plan) else None


def with_definitions(plan: Plan) -> tuple[Kernel, ...]:
    """The plan's kernels, ready to be built. If it came from a shelf, it is planned again."""
    if not plan.kernels or isinstance(origin := plan.kernels[0].definition, bytes):
        return plan.kernels
    again = planned_again(plan, origin)
    found = {x.id: x for part in (*again.earlier, again) for x in part.kernels}
    if any(kernel.id not in found for kernel in plan.kernels):
        raise CompilerError(f"planning {plan.id} again gave other kernels")
    return tuple(found[kernel.id] for kernel in plan.kernels)


def planned_again(plan: Plan, origin: Origin) -> Plan:
    """The whole program's plan with the same kernels, but with symbols where its template had."""
    return _planned(plan.request, origin, plan.limits, SizeTrace(takes_functions=True))


def family_of(request: Request, target: str, limits: Limits) -> HashedKey:
    """A key that is the same for requests that differ only in their sizes."""
    operands = [
        x if x.constant else (x[:2], x.shape and len(x.shape), x[3:])
        for x in _with_values(request, lambda _name, _size: None).operands
    ]
    return HashedKey(
        request.program,
        request.dtype,
        request.precision,
        bool(request.room),
        request.shape and len(request.shape),
        target,
        limits,
        tuple(map(len, request.readings)),
        *operands,
    )


def _keep(key: HashedKey, family: _Family) -> None:
    with _lock:
        if family.nbytes <= _MOST_BYTES:
            _families[key] = family


def _shelve(member: _Member, result: Plan | ValueRequest, shelved: Shelved) -> None:
    member.shelves.add(shelved.shelf)
    if not (isinstance(result, Plan) and _is_quick_to_plan(result)):
        shelved.add(member.template, member.origin)


def _is_quick_to_plan(plan: Plan) -> bool:
    """Whether it is a short formula for one kernel, which is as quick to plan as to store."""
    is_short = 0 < len(plan.request.program.expr or "") <= _SHORT_TEXT
    return is_short and len(plan.kernels) == 1 and not plan.earlier


def _alike(sizes: Sequence[int | None], others: Sequence[int | None]) -> tuple[int | None, ...]:
    """Each size on which the two agree, and None for the others."""
    return tuple(x if x == other else None for x, other in zip(sizes, others, strict=True))


def _is_named(request: Request) -> bool:
    return any(any(x.size_names) or _sizes_among_values(request, x) for x in request.operands)


def _planned(request: Request, origin: Origin, limits: Limits, trace: SizeTrace) -> Plan:
    if origin.has_symbols:
        request = with_symbols(request, trace, _fixed(request, origin))
    return dataclasses.replace(make_plan(request, origin.target, limits), origin=origin)


def _fixed(request: Request, origin: Origin) -> Sequence[int | None]:
    """The `steady` for `with_symbols`. In a request that names some sizes, no other varies."""
    return () if _is_named(request) else origin.steady


def _template(request: Request, origin: Origin, limits: Limits) -> Template:
    trace = SizeTrace(takes_functions=True)
    try:
        plan = _planned(request, origin, limits, trace)
    except ValuesNeeded as needed:
        asked = (
            with_symbols(request, trace, _fixed(request, origin)) if origin.has_symbols else request
        )
        return Template.of(ValueRequest(needed.position, needed.args), sizes_of(asked), trace)
    return Template.of(plan, sizes_of(plan.request), trace)


def _nbytes(template: Template, result: Plan | ValueRequest) -> int:
    parts = (*result.earlier, result) if isinstance(result, Plan) else ()
    definitions = sum(len(kernel.definition) for part in parts for kernel in part.kernels)
    return definitions + _VALUE_BYTES * (len(template.instructions) + len(template.constants))


def _plan_or_raise(result: Plan | ValueRequest) -> Plan:
    if isinstance(result, ValueRequest):
        raise result.error()
    return result


def trace_plan(
    request: Request,
    target: str,
    limits: Limits,
    trace: SizeTrace,
    steady: Sequence[int | None] = (),
) -> Plan:
    """Plan `with_symbols`. The plan's numbers may be `Symbolic`, as may its request's shapes."""
    return make_plan(with_symbols(request, trace, steady), target, limits)


def with_symbols(request: Request, trace: SizeTrace, steady: Sequence[int | None] = ()) -> Request:
    """The request with symbols for named sizes, readings, and sizes that are None in `steady`.

    Sizes of 0 and 1 stay plain numbers. Unnamed sizes that are equal share a symbol.
    """
    values, places = dict[str, int](), itertools.count()

    def symbolic(size: int, name: str | None, is_constant: bool) -> int:
        place = len(steady) if is_constant else next(places)
        if name is not None and values.setdefault(name, size) != size:
            raise ProgramError(f"the size {quoted(name)} is both {values[name]} and {size}")
        varies = name is not None or (place < len(steady) and steady[place] is None)
        if not varies or is_constant or size < LEAST_SYMBOL:
            return size
        return trace.symbol(name or str(size), size, named=name is not None)

    def shape(x: Operand) -> Shape | None:
        names = itertools.chain(x.size_names, itertools.repeat(None))
        named = zip(x.shape or (), names, strict=False)
        return x.shape and tuple([symbolic(size, name, x.constant) for size, name in named])

    operands = tuple(x._replace(shape=shape(x)) for x in request.operands)
    own_shape = shape(Operand(shape=request.shape))
    readings = tuple(
        tuple(symbolic(size, f"{READING}{number}[{at}]", False) for at, size in enumerate(reading))
        for number, reading in enumerate(request.readings)
    )
    room = request.room and trace.symbol("<room>", request.room, named=True)
    request = request._replace(operands=operands, shape=own_shape, readings=readings, room=room)
    return _with_values(request, lambda name, size: trace.symbol(name, size, named=True))


def _is_like_a_size(request: Request, operand: Operand, value: object) -> bool:
    """Whether an input's element gets a symbol, as those of an ONNX Reshape's shape do."""
    if request.program.format != "onnx" or operand.constant:
        return False
    return isinstance(value, Symbolic) or (type(value) is int and LEAST_SYMBOL <= value < 2**31 - 1)


def _sizes_among_values(request: Request, operand: Operand) -> list[Any]:
    return [x for x in operand.values or () if _is_like_a_size(request, operand, x)]


def _with_values(request: Request, replace: Callable[[str, Any], Any]) -> Request:
    """The request with something else for each value that is like a size, given a name for it."""

    def replaced(position: int, operand: Operand) -> Operand:
        values = [
            replace(f"value {position}[{at}]", x) if _is_like_a_size(request, operand, x) else x
            for at, x in enumerate(operand.values or ())
        ]
        return operand._replace(values=tuple(values))

    if not any(x.values for x in request.operands):
        return request
    operands = [replaced(at, x) if x.values else x for at, x in enumerate(request.operands)]
    return request._replace(operands=tuple(operands))


def sizes_of(request: Request) -> list[int]:
    """The sizes that may vary within a family, which a constant operand's may not."""
    shapes = [x.shape for x in request.operands if not x.constant]
    shapes += [(request.room,)] * bool(request.room)
    shapes += [tuple(_sizes_among_values(request, x)) for x in request.operands if x.values]
    return [size for shape in (*shapes, request.shape, *request.readings) for size in shape or ()]
