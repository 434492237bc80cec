"""Which lines or nodes each kernel came from. It is recorded only when a profile asks for it.

Values are interned, so their places are kept in a table beside the graph, and three rules keep
that table true through any pass:

- A value that is rebuilt on other operands keeps its places.
- What replaces a value takes its places, as do the new values under the replacement. A pass need
  not say what it has replaced: that shows when it rebuilds the reader of the old value.
- A place that is left with no value, as a softmax is within an attention, goes to the kernels of
  the places that read it.
"""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar

from compiler.errors import Place
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, observer

Places = frozenset[Place]

_NOWHERE: Places = frozenset()
# No line of the program computes these ops.
_GIVEN = ("input", "number", "state")
# These ops cost nothing in a kernel that does other work, so their places are not listed for it.
_FREE = ("copy", "reshape")


class Provenance:
    def __init__(self) -> None:
        self._places: dict[Value, Places] = {}
        # The place that last made each of the front end's values, and the places that read each.
        self._makers: dict[Value, Place] = {}
        self._readers: dict[Place, set[Place]] = {}
        # The places of the loops and branches themselves, and of all that the open one holds.
        self._heads: set[Place] = set()
        self._scope: Places | None = None
        self._reads_input: dict[Value, bool] = {}
        # The kernels that each place has work in. None stands for any set-up's.
        self._entries: dict[Place, set[str | None]] = collections.defaultdict(set)
        self._is_setup = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        tokens = _current.set(self), observer.set(self)
        try:
            yield
        finally:
            _current.reset(tokens[0])
            observer.reset(tokens[1])

    def traced(self, values: Iterable[Value], place: Place, given: Iterable[Value] = ()) -> None:
        """Notes that a place has read the `given` values, and made whatever is new in `values`."""
        if place != Place():
            self._note_reader(given, place)
            for value in self._claim(values, frozenset([place])):
                self._note_maker(value, place)

    def built(self, value: Value, place: Place) -> None:
        """As `traced`, for a value that the place computes even if another has done so too."""
        self.traced([value], place)
        if value in self._places and place != Place():
            self._add(value, frozenset([place]))
            self._note_maker(value, place)

    def closed(self, body: Sequence[Value], results: Sequence[Value], place: Place) -> None:
        """Gives a loop or a branch its own place, and those of the values in its open bodies."""
        self.traced(results, place)
        self._heads.add(place)
        places = self._of(self._varying(body)) | {place}
        for value in (*results, *(x.args[0] for x in results[:1])):
            self._add(value, places)

    def rebuilt(self, old: Value, new: Value) -> None:
        for before, after in zip(old.args, new.args, strict=False):
            # What is done to an input on its way here, such as a copy, is the reader's work.
            self.replaced(old if before.op in _GIVEN else before, after)
        self._add(new, self._places.get(old, _NOWHERE))

    def replaced(self, old: Value, new: Value) -> None:
        if new not in self._places and (places := self._places.get(old)):
            self._claim([new], places)

    @contextlib.contextmanager
    def within(self, flow: Value) -> Iterator[None]:
        """Limits kernels to the places of this loop or branch, while its bodies are lowered.

        Bodies number their inputs alike, so they share values that came from other places.
        """
        outer, self._scope = self._scope, self._in_scope(self._of([flow])) or self._scope
        try:
            yield
        finally:
            self._scope = outer

    @contextlib.contextmanager
    def in_setup(self) -> Iterator[None]:
        self._is_setup = True
        try:
            yield
        finally:
            self._is_setup = False

    def launched(self, entry: str, writes: Collection[Value], reads: Collection[Value]) -> None:
        """Notes that a kernel computes the values that it writes from those that it reads."""
        computed = [*writes, *self._varying(walk(writes, {*reads} - {*writes}))]
        work = [
            x for x in computed if x.op not in _FREE and (x in writes or not self._is_common(x))
        ]
        places = self._in_scope(self._of(work)) or self._in_scope(self._of(computed))
        # A kernel that a pass has added, to count trips or to copy, is its loop's or its operand's.
        for place in places or (self._scope or _NOWHERE) & self._heads or self._of(reads):
            self._entries[place].add(None if self._is_setup else entry)

    def sources(self) -> dict[str, tuple[Place, ...]]:
        """By each kernel's entry point, its places: lines in order, and nodes as they ran."""
        entries = dict(self._entries)

        def readers(place: Place) -> list[Place]:
            return [] if place in self._entries else list(self._readers[place])

        for place in walk(self._readers, children=readers):
            if place not in entries:
                entries[place] = {x for y in readers(place) for x in entries.get(y, ())}
        found = collections.defaultdict(list)
        for place in sorted(self._readers, key=lambda x: (x.line or 0, x.column or 0)):
            for entry in filter(None, entries[place]):
                found[entry].append(place)
        return {entry: tuple(places) for entry, places in found.items()}

    def _claim(self, values: Iterable[Value], places: Places) -> list[Value]:
        """Give these places to the values, and to those under them, that have none yet."""
        new = [x for x in walk(values, self._places) if x.op not in _GIVEN]
        self._places.update(dict.fromkeys(new, places))
        return new

    def _add(self, value: Value, places: Places) -> None:
        if not places <= (known := self._places.get(value, _NOWHERE)):
            self._places[value] = known | places if known else places

    def _note_maker(self, value: Value, place: Place) -> None:
        self._makers[value] = place
        self._note_reader(value.args, place)

    def _note_reader(self, operands: Iterable[Value], place: Place) -> None:
        self._readers.setdefault(place, set())
        for operand in operands:
            if operand in self._makers:
                self._readers[self._makers[operand]].add(place)

    def _varying(self, values: Sequence[Value]) -> list[Value]:
        """The values that depend on an input. A constant is shared by all places that use it."""
        for x in walk(values, self._reads_input):
            self._reads_input[x] = x.op in _GIVEN or any(map(self._reads_input.get, x.args))
        return [x for x in values if self._reads_input[x]]

    def _is_common(self, value: Value) -> bool:
        """Whether it is a scalar of several places, such as a zero point that layers share."""
        return not value.shape and len(self._places.get(value, _NOWHERE)) > 1

    def _of(self, values: Iterable[Value]) -> Places:
        return _NOWHERE.union(*{self._places.get(x, _NOWHERE) for x in values})

    def _in_scope(self, places: Places) -> Places:
        return places if self._scope is None else places & self._scope


_current = ContextVar[Provenance | None]("provenance", default=None)
# The provenance that this thread's planning records to, if there is one.
current_provenance = _current.get
