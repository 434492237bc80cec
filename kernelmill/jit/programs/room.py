"""A call in which a list has outgrown its buffer is made again with a larger one."""

import re

from compiler.frontend.arrays.lists import OUT_OF_ROOM
from kernelmill.jit.programs.program import TracedProgram
from kernelmill.jit.text.lines import Text

_OUT_OF_ROOM = re.compile(re.escape(OUT_OF_ROOM).replace(r"\{\}", r"(\d+)"))
_HEAD = re.compile(r"^import strict(; reserve_lists\(\d+\))?")
_GROWTH = 8
_MOST_ROOM = 2**32


def with_more_room(program: TracedProgram, error: Exception) -> TracedProgram | None:
    """The program with larger buffers for its lists, if that is the cure for the error."""
    found = _OUT_OF_ROOM.search(str(error))
    if not found or (room := _GROWTH * int(found[1])) > _MOST_ROOM:
        return None

    def roomier(text: Text) -> Text:
        """The text keeps its line numbers, which errors refer to."""
        return text._replace(expr=_HEAD.sub(f"import strict; reserve_lists({room})", text.expr))

    earlier = tuple(x._replace(text=roomier(x.text)) for x in program.earlier)
    if (text := roomier(program.text)) == program.text and earlier == program.earlier:
        return None
    return program._replace(text=text, earlier=earlier)
