"""Numbers that a plan needs and that only a run can tell, such as `k` in `np.zeros(x.max())`.

The program is cut there. Tracing stops with a *probe*, a plan whose output is those numbers. The
engine runs it, adds the numbers to the request as a *reading*, and plans again. They are then sizes
like any other, and tracing goes on to the program's end or to the next probe.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from compiler.dtypes import FLOAT64, INT64, UINT64
from compiler.errors import Fault, LimitError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.tensors import reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Number, Value
from compiler.request import Reading

MOST_READINGS = 16


class ReadingNeeded(Exception):
    """Tracing cannot go on until a run has given the elements of an int64 vector."""

    def __init__(self, vector: Value, refusal: Fault) -> None:
        self.vector, self.refusal = vector, refusal


class Readings:
    """The readings that a request has brought, which one trace uses in order."""

    def __init__(self, given: Sequence[Reading]) -> None:
        self._given = given
        # The vector behind each reading that has been used so far.
        self.vectors: list[Value] = []
        self._numbers: dict[Value, Reading] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _readings.set(self)
        try:
            yield
        finally:
            _readings.reset(token)

    def __contains__(self, value: object) -> bool:
        return value in self._numbers

    def read(self, values: Sequence[Value], what: str) -> list[list[Number]]:
        """The elements of small tensors. `what` says, for an error, what they decide."""
        if new := [x for x in values if x not in self._numbers]:
            words = iter(self._next(new, what))
            self._numbers.update({x: tuple(itertools.islice(words, x.size)) for x in new})
        return [[_decoded(word, x) for word in self._numbers[x]] for x in values]

    def _next(self, values: Sequence[Value], what: str) -> Reading:
        tracing, number = current(), len(self.vectors)
        # A probe runs even though its trace is not finished, so the lists that grow must already
        # have room for what has been appended.
        for append in tracing.appends[-1:]:
            append.owner.check_every_room()
        if number == MOST_READINGS:
            raise LimitError(
                f"{what} depends on an array's values, and a program may wait for such values at "
                f"most {MOST_READINGS} times: in a loop, give each array a size that is fixed"
            )
        vector = op("ConcatV2", *(reshaped(_encoded(x), (x.size,)) for x in values), axis=0)
        if tracing.token is not None and not tracing.builder.is_in_body:
            # An assertion that comes first must fail first.
            vector = tracing.builder.check(vector, op("LogicalNot", tracing.token), "")
        # The engine may offer the numbers of an earlier call, which went another way.
        if number == len(self._given) or len(self._given[number]) != vector.size:
            cause = (
                f"{what} depends on an array's values, so the program has no plan until it runs: "
                "execute it, or give that number as an input"
            )
            raise ReadingNeeded(vector, Fault(cause, tracing.builder.place))
        self.vectors.append(vector)
        return self._given[number]


def _encoded(x: Value) -> Value:
    """Every number travels as an int64, so that a NaN equals itself and 0 differs from -0."""
    return (
        op("Bitcast", implicit_cast(x, FLOAT64), to=INT64)
        if x.dtype.kind == "float"
        else implicit_cast(x, INT64)
    )


def _decoded(word: int, x: Value) -> Number:
    if x.dtype.kind == "float":
        return float(struct.unpack("d", struct.pack("q", int(word)))[0])
    if x.dtype.kind == "bool":
        return bool(word)
    return word + 2**64 if x.dtype is UINT64 and word < 0 else word


@contextlib.contextmanager
def no_cuts() -> Iterator[None]:
    """The context in which a value that is out of reach raises, and is not taken from a reading."""
    token = _readings.set(None)
    try:
        yield
    finally:
        _readings.reset(token)


_readings: ContextVar[Readings | None] = ContextVar("readings", default=None)
# This returns None unless the program may be cut.
current_readings = _readings.get
