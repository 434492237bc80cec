"""Assertions that make a text which keeps its sizes refuse those that it was not traced for.

Each size that Python is given is a source, as an input is, but with a negative number. It has a
line that asserts its value, and that line stays in the text only if Python has used the value.
"""

from compiler.frontend.counts import is_count
from kernelmill.jit.text.lines import Line, Literal
from kernelmill.jit.tracing.tracer import Tracer

_OTHER_SIZES = "the function was traced for other sizes"


class SizeChecks:
    def __init__(self, lines: list[Line], seen: set[int]) -> None:
        """It adds to the trace's `lines`, and to the sources whose values have been `seen`."""
        self._lines, self._seen = lines, seen
        # The position of each size's assertion among the lines, by the size's source.
        self._positions: dict[int, int] = {}

    def expose(self, size: Tracer) -> None:
        """Give a concrete value to a number that follows from sizes."""
        source = -1 - len(self._positions)
        size.value = int(size.content) if is_count(size.content) else size.content
        size.sources = frozenset([source])
        self._positions[source] = len(self._lines)
        slots = size.name, Literal(size.value)
        self._lines.append(Line((), f"assert {{0}} == {{1}}, {_OTHER_SIZES!r}", slots, True))

    def add_for_result(self, line: Line, result: object, operands: list[Tracer]) -> None:
        """Refuse the sizes that would change a line's result, which Python is given untraced."""
        sizes = {at for x in operands if x.is_python for at in x.sources if at < 0}
        if sizes and isinstance(result, bool):
            check = f"assert {'' if result else 'not '}({line.template}), {_OTHER_SIZES!r}"
            self._lines.append(line._replace(template=check, changes=True))
        else:
            self._seen |= sizes

    def needed_lines(self) -> list[Line]:
        """The trace's lines, without the assertions of sizes that Python has not used."""
        unseen = {at for source, at in self._positions.items() if source not in self._seen}
        return [line for at, line in enumerate(self._lines) if at not in unseen]
