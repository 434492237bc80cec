"""A trace that is over an expression's limits, cut into texts that are run one after another.

Only loops that Python has run make such a trace. Each cut is made at the same line of the loop
where it can be, so that the parts have one text and compile once.
"""

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from compiler.frontend.arrays.cells import Cell
from compiler.frontend.extents import extents_in
from compiler.ir.value import Value
from compiler.request import Limits
from kernelmill.jit.text.lines import (
    Line,
    Slot,
    Text,
    names_read,
    text_of,
    with_slots,
    without_dead_lines,
)
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import Tracer

_LIMITS = Limits()
# A longer part would save few calls, and take longer to compile.
_OPS_IN_A_PART = 200
# A view is taken again if it is read after this many lines.
_VIEW_LIFETIME = 20


class Part(NamedTuple):
    text: Text
    # A call keeps its values by name. This gives that name for each of the text's inputs.
    inputs: dict[str, str]
    # The names under which the call keeps the outputs, and those that no later part reads.
    outputs: tuple[str, ...]
    dropped: tuple[str, ...]


def fits(lines: Sequence[Line], inputs: Collection[str]) -> bool:
    length = sum(len(x.template) + 8 * len(x.slots) for x in lines)
    return (
        sum(x.ops for x in lines) <= 0.9 * _LIMITS.expression_ops
        and length <= _LIMITS.expression_bytes
        and len(inputs) <= _LIMITS.operands
    )


def parts_of(trace: Trace, lines: list[Line], inputs: Collection[str]) -> list[Part]:
    """Cut the lines into parts. The last line gives the whole trace's outputs."""
    lines = without_dead_lines(_with_views_retaken(trace, lines))
    last_read = {name: at for at, line in enumerate(lines) for name in names_read([line])}
    can_pass = _passing(trace, lines)
    parts, start = [], 0
    texts: dict[tuple[Line, ...], Text] = {}
    for end in _cuts(lines, inputs, last_read, can_pass):
        own = lines[start:end]
        made = {name for x in own for name in x.targets}
        read = dict.fromkeys(x for x in names_read(own) if x not in made)
        changed = {root for x in own for root in x.writes}
        outputs = [
            name
            for name in (*read, *(name for x in own for name in x.targets))
            if last_read.get(name, 0) >= end
            and (name in made or (name in trace.tracers and _root(trace, name) in changed))
        ]
        own, names = _standing_alone(
            trace, own, [*read], inputs, outputs if end < len(lines) else None
        )
        if (key := tuple(own)) not in texts:
            texts[key] = text_of(own, trace.is_strict)
        dropped = tuple(x for x in read if last_read[x] < end)
        parts.append(Part(texts[key], names, tuple(outputs), dropped))
        start = end
    return parts


def _with_views_retaken(trace: Trace, lines: list[Line]) -> list[Line]:
    """A view cannot pass between parts, so an old one is taken again where it is read."""
    views: dict[str, tuple[int, Line]] = {}
    found: list[Line] = []

    def retaken(slot: Slot) -> Slot:
        if slot not in views or len(found) - views[str(slot)][0] < _VIEW_LIFETIME:
            return slot
        (line,) = with_slots([views[str(slot)][1]], retaken)
        found.append(line._replace(targets=(name := f"t{len(found)}_000",)))
        trace.tracers[name] = trace.tracers[str(slot)]
        return name

    for line in lines:
        found.extend(with_slots([line], retaken))
        if len(line.targets) == 1 and not (line.changes or line.unpacks):
            cell = getattr(trace.tracers.get(line.targets[0]), "content", None)
            if isinstance(cell, Cell) and cell.view and not cell.is_reshaped:
                views[line.targets[0]] = len(found), line
    return found


def _root(trace: Trace, name: str) -> Cell | None:
    content = trace.tracers[name].content
    return content.root if isinstance(content, Cell) else None


def _passing(trace: Trace, lines: list[Line]) -> Callable[[str, int], bool]:
    """Tells whether a variable keeps its meaning as an input of a part that begins at some line."""
    last_write = {root: at for at, line in enumerate(lines) for root in line.writes}

    def can_pass(name: str, at: int) -> bool:
        if name not in trace.tracers:
            return False
        content = trace.tracers[name].content
        if not isinstance(content, Cell):
            return not trace.tracers[name].is_list
        roots = (content.root, *content.root.sharers)
        is_whole = content.base is None and not content.sharers
        if not is_whole and any(last_write.get(x, -1) >= at for x in roots):
            return False
        return isinstance(content.content, Value) and not extents_in(content.content.shape)

    return can_pass


def _cuts(
    lines: list[Line],
    inputs: Collection[str],
    last_read: dict[str, int],
    can_pass: Callable[[str, int], bool],
) -> Iterator[int]:
    """The position at which each part ends."""
    live: set[str] = set()
    read: set[str] = set()
    made: set[str] = set()
    ops, phase = 0, None
    for at, line in enumerate(lines):
        names = set(names_read([line]))
        is_full = len((read | names) - made) > _LIMITS.operands - 4
        is_full |= len(made & live) > _LIMITS.operands // 2 or ops + line.ops > 2 * _OPS_IN_A_PART
        is_due = ops >= _OPS_IN_A_PART and phase in (None, (line.template, line.places))
        if (is_full or is_due) and made and all(can_pass(x, at) for x in live):
            yield at
            ops, phase, read, made = 0, (line.template, line.places), set(), set()
        ops += line.ops
        read |= names
        made.update(line.targets or [""])
        live.update(x for x in line.targets if x in last_read)
        live -= {x for x in names if last_read[x] == at}
    yield len(lines)


def _as_it_was(tracer: Tracer) -> str:
    """The template that makes a part's input the kind of value that the tracer was.

    An input always has a dtype, has no known layout, and is a scalar if its rank is 0.
    """
    if not tracer.is_array:
        return "{0}.item()" if tracer.is_python else "{0}"
    cell = tracer.content
    return "np.array({0}).copy()" if cell.is_row_major or not cell.content.shape else "{0}"


def _standing_alone(
    trace: Trace,
    lines: list[Line],
    read: list[str],
    inputs: Collection[str],
    outputs: list[str] | None,
) -> tuple[list[Line], dict[str, str]]:
    """The lines renamed from scratch, so that equal parts have one text, and `Part.inputs`."""
    new: dict[str, str] = collections.defaultdict(lambda: f"t{len(new)}_0")
    given, head = {f"x{at}": name for at, name in enumerate(read)}, []
    for own, name in given.items():
        form = "{0}" if name in inputs else _as_it_was(trace.tracers[name])
        head.append(Line((new[name],), form, (own,), changes=True))
    if outputs is not None:
        forms = [
            f"np.array({{{at}}}), " if trace.tracers[x].is_python else f"{{{at}}}, "
            for at, x in enumerate(outputs)
        ]
        lines = [
            *lines,
            Line((), f"({''.join(forms) or 'np.array(0)'})", tuple(outputs), changes=True),
        ]
    kept = {name for x in lines if x.is_block for name in x.targets}
    renamed = with_slots(lines, lambda x: new[x] if isinstance(x, str) and x not in kept else x)
    return head + [
        x._replace(targets=tuple(y if y in kept else new[y] for y in x.targets), writes=())
        for x in renamed
    ], given
