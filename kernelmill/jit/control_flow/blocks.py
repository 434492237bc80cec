"""A translated loop or branch as one line of a trace. It is interpreted once, for its types."""

import ast
import contextlib
import re
import string
from collections.abc import Iterator
from typing import Any

from compiler.dtypes import DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.cells import Cell, changes, in_cell
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.untyped import Untyped, is_number
from compiler.frontend.counts import is_count
from compiler.frontend.expression.flow.bindings import MaybeBound, Unreadable
from compiler.frontend.expression.interpreter import Interpreter
from compiler.frontend.expression.scopes import UNBOUND
from compiler.frontend.expression.source import Source
from compiler.frontend.tracing import MustUnroll, TracingContext
from compiler.ir.value import Value
from compiler.request import Limits
from kernelmill import wire
from kernelmill.jit.control_flow.translation import Block
from kernelmill.jit.text.lines import Line, Place, statements_in
from kernelmill.jit.text.names import with_users_names
from kernelmill.jit.tracing.arguments import mapped
from kernelmill.jit.tracing.hints import Untranslatable
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import UNKNOWN, Tracer


def interpreted(trace: Trace, site: object, block: Block, is_loop: bool) -> dict[str, Any]:
    """Add the block to the trace, and give the variables that it leaves."""
    written = [*statements_in(block.statements)]
    template = ast.unparse(ast.fix_missing_locations(ast.Module(block.statements, [])))
    used = sorted({int(x) for _, x, _, _ in string.Formatter().parse(template) if x})
    slots = block.rendering.slots
    template = re.sub(
        r"{{|}}|{(\d+)}", lambda x: f"{{{used.index(int(x[1]))}}}" if x[1] else x[0], template
    )
    given = [slots[at] for at in used]
    tracers = [x for x in given if type(x) is Tracer]
    are_known = all(map(trace.has_value, tracers))
    ops = trace.tracing.ops
    names, changed = _run(trace, site, block, template, given)
    line_slots = block.rendering.line_slots([x.content for x in tracers])
    places: tuple[Place, ...] = tuple(vars(x)["place"] for x in written)
    trace.is_strict = True
    trace.lines.append(
        Line(
            tuple(block.results.values()),
            template,
            tuple(line_slots[at] for at in used),
            changes=True,
            places=places,
            is_block=True,
            ops=trace.tracing.ops - ops,
            writes=changed,
        )
    )
    results = {
        name: _result(trace, new, names[new], tracers)
        for name, new in block.results.items()
        if names.get(new, UNBOUND) is not UNBOUND
    }
    leaves: list[Any] = []
    mapped(results, leaves.append)
    if is_loop and (are_known or any(type(x) is Tracer and x.is_python for x in leaves)):
        trace.hides_values[site] = are_known
    return results


def _run(
    trace: Trace, site: object, block: Block, template: str, given: list[Any]
) -> tuple[dict[str, object], tuple[Cell, ...]]:
    """Interpret the block, and return its variables and the memory that it writes to.

    If it cannot be interpreted, this raises `Untranslatable` and leaves all memory as it was.
    """
    text = template.format(*[f"_{at}" for at in range(len(given))])
    source = Source(f"{text}\n({''.join(f'{x}, ' for x in block.results.values())})")
    *statements, _ = source.statements
    interpreter = Interpreter(source, trace.tracing, {})
    interpreter.is_strict = True
    trees = [x for one in statements for x in ast.walk(one)]
    for at, tree in enumerate(trees):
        if isinstance(tree, ast.stmt | ast.expr):
            trace.flows[tree] = key = site, at
            interpreter.peeled.update([tree] * (key in trace.hints.peeled))
            if key in trace.hints.written_out:
                interpreter.unrolled[tree] = trace.hints.written_out[key]

    for made in statements[: block.lists]:
        if made.targets[0].id not in block.growing:  # type: ignore[attr-defined]
            interpreter.growth.barred.add(made.value)  # type: ignore[attr-defined]

    def run() -> dict[str, object]:
        interpreter.run(statements[: block.lists])
        lists = [(x, [*x]) for x in interpreter.scope.names.values() if isinstance(x, list)]
        interpreter.run(statements[block.lists :])
        if any([*map(id, now)] != [*map(id, before)] for now, before in lists):
            raise ProgramError("it changes a list that exists before it")
        for name in block.results.values():
            _check_result(name, interpreter.scope.names.get(name))
        return interpreter.scope.names

    def within_block() -> dict[str, object]:
        try:
            return run()
        except MustUnroll as stop:
            if stop.flow in trees:
                raise
            raise trace.with_flow_unrolled(stop) from None

    def planned() -> dict[str, object]:
        contents = [x.content if type(x) is Tracer else x.value for x in given]
        interpreter.scope.names = {f"_{at}": x for at, x in enumerate(contents)}
        return interpreter.retraced(within_block)

    try:
        with _within_limits_of_a_text(trace.tracing), changes() as changed:
            names = trace.inputs.with_values(planned)
    except ProgramError as error:
        pairs = zip(statements_in(statements), statements_in(block.statements), strict=True)
        found = [vars(x) for one, x in pairs if one.lineno == error.line]
        marks = found[0] if found else {}
        reason = marks.get("reason") or with_users_names(error.cause)
        raise Untranslatable(reason, marks.get("place")) from None
    trace.has_growing_list |= bool(interpreter.growth.layouts)
    written = [x for x, now in changed.items() if now.base is None and now.content is not x.content]
    for cell, last in changed.items():
        cell.replace(*last)
    for cell in written:
        trace.note_write(cell, updates_values=False)
    return names, tuple(written)


@contextlib.contextmanager
def _within_limits_of_a_text(tracing: TracingContext) -> Iterator[None]:
    """A trace may be cut into several texts, but each block has to fit in one."""
    limits = Limits()
    before = tracing.limits, tracing.ops, tracing.steps_left
    tracing.limits, tracing.ops = limits, 0
    tracing.steps_left = TracingContext(limits, (), None).steps_left
    try:
        yield
    finally:
        tracing.ops += before[1]
        tracing.limits, _, tracing.steps_left = before


def _check_result(name: str, content: object) -> None:
    """Raise unless Python can be given something that stands for a variable's content."""
    content = content.value if isinstance(content, MaybeBound) else content
    if isinstance(content, Unreadable):
        raise content.error
    if isinstance(content, list | tuple):
        for item in content:
            _check_result(name, item)
    elif not (content is UNBOUND or is_number(content) or isinstance(content, _RESULTS)):
        raise ProgramError(f"it leaves {name} as a function, a range or an iterator")


_RESULTS = (Cell, Value, Untyped, TracedList, DType, str, type(None))


def _result(trace: Trace, name: str, content: object, given: list[Tracer]) -> Any:
    """What Python is given for a variable that a block leaves."""
    # A variable that may be unassigned stays a tracer, so that the text checks it where it is read.
    is_assigned = not isinstance(content, MaybeBound)
    content = content.value if isinstance(content, MaybeBound) else content
    if isinstance(content, list | tuple):
        items = []
        for at, item in enumerate(content):
            trace.lines.append(Line((part := f"t{len(trace.lines)}_0",), f"{{0}}[{at}]", (name,)))
            items.append(_result(trace, part, item, given))
        return items if isinstance(content, list) else tuple(items)
    if isinstance(content, DType):
        return wire.numpy_dtype(content.name)
    if is_number(content) and not trace.keeps_sizes and is_assigned:
        return int(content) if is_count(content) else content
    if content is None or isinstance(content, str):
        return content
    for same in (
        x for x in given if x.content is content and (x.is_array or x.is_list) and is_assigned
    ):
        return same
    is_python = is_number(content) or isinstance(content, Untyped)
    is_python |= isinstance(content, Value) and content in trace.tracing.python_bools
    tracer = Tracer(trace, name, in_cell(content), UNKNOWN, frozenset(), is_python)
    if is_number(content) and is_assigned:
        trace.size_checks.expose(tracer)
    return tracer
