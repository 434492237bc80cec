"""What a trace that has failed teaches the next trace of the same call."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelmill.jit.text.lines import Place


@dataclass
class Hints:
    # Whether a mask whose value is known becomes indices. Otherwise later calls may change it.
    resolves_masks: bool = False
    # Whether the text says which of the caller's arrays are contiguous.
    knows_layout: bool = False
    # Whether a compiled loop or branch may append to a list. Otherwise Python runs it.
    grows_lists: bool = True
    # Whether methods get twins as functions do, so that their calls of NumPy are traced too.
    copies_methods: bool = True
    # The groups of the caller's arrays that overlap, and of which one is written to.
    shared: list[list[Any]] = field(default_factory=list)
    # The loops that Python must run, each with the reason and the line that causes it.
    unrolled: dict[object, tuple[str, Place | None]] = field(default_factory=dict)
    # Whether Python runs short loops, so that their trips fuse. A loop has to be compiled if it
    # carries an array whose size depends on data.
    fuses_short_loops: bool = True
    # Whether Python runs every loop.
    unrolls_all: bool = False
    # The loops over Python's numbers that are too long for Python to run.
    long: set[object] = field(default_factory=set)
    # The loops within blocks whose first trip the interpreter must take apart from the rest.
    peeled: set[object] = field(default_factory=set)
    # The loops and branches within blocks that the interpreter must unroll, each with the reason.
    written_out: dict[object, str] = field(default_factory=dict)


class Untranslatable(Exception):
    """A loop or a branch cannot be written as text, because of the statement at `place`."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        self.reason, self.place = reason, place


class Unrolled(NamedTuple):
    """A loop that Python is running, and why it is not compiled."""

    site: object
    place: Place
    reason: str
    cause_place: Place | None
    # Whether that is only because it works on Python's numbers alone.
    is_plain: bool
