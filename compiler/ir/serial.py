"""The `lhlo` and `scalar` stages of a serial nest: one kernel that holds loops and branches.

Other kernels never read what they write, so their loads have no order. A serial nest is a list of
statements instead, and a `load` sees every store of the statements before its own. Expressions are
shapeless values over `variable`s, each of which one statement sets. As in other kernels, sizes are
arguments, and in `scalar` a complex value is two.

    for v0 < size0:
      v1 = buffer0[v0]
      buffer0[v0 + 1] = v1 * 2
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from compiler.dtypes import DType
from compiler.errors import Fault
from compiler.ir.hlo.tensor import Combiner
from compiler.ir.linear import linear
from compiler.ir.rewrite import from_table, to_table, walk
from compiler.ir.value import Value

Values = tuple[Value, ...]
Statement: TypeAlias = "Assign | Write | Check | Spend | Fold | For | While | If"
Statements: TypeAlias = "tuple[Statement, ...]"


class Element(NamedTuple):
    """What a `load` reads, at the position that is its operand."""

    slot: int
    # If the position may lie outside the buffer, and the element is then unused: the argument
    # that is the buffer's length.
    limit: str | None = None

    def __repr__(self) -> str:
        return f"buffer{self.slot}" + f" below {self.limit}" * bool(self.limit)


class Assign(NamedTuple):
    targets: Values
    values: Values


class Write(NamedTuple):
    slot: int
    position: Value
    values: Values


class Check(NamedTuple):
    """If something is wrong, set the status word to the named argument, and end the kernel."""

    is_wrong: Value
    code: str


class Spend(NamedTuple):
    """Adds to the count of work done. At intervals of that count, the kernel polls for a stop."""

    work: Value


class Fold(NamedTuple):
    """A reduction over counters, each of which goes from 0 to its extent."""

    targets: Values
    combiner: Combiner
    counters: Values
    extents: Values
    terms: Values
    # Whether there may be so many terms that a float sum must be compensated.
    is_long: bool
    # How many vectors go along the last counter at a time, or 0 for one term at a time.
    vectors: int = 0


class For(NamedTuple):
    """`state` starts as `initial`, and is `following` after each trip, the last one included."""

    counter: Value
    extent: Value
    body: Statements
    state: Values = ()
    initial: Values = ()
    following: Values = ()
    # Whether no trip touches what another writes, so that they may run in any order.
    is_independent: bool = False
    # How many vectors of trips are made at a time, or 0 for one trip at a time.
    vectors: int = 0


class While(NamedTuple):
    """As `For`, for as long as the first value of the state is true."""

    counter: Value
    body: Statements
    state: Values
    initial: Values
    following: Values


class If(NamedTuple):
    condition: Value
    then: Statements
    otherwise: Statements = ()
    targets: Values = ()
    then_values: Values = ()
    otherwise_values: Values = ()


def blocks_of(statement: Statement) -> Sequence[Statements]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, For | While) else ()


def each_statement(statements: Statements) -> Iterator[Statement]:
    """Every statement at any depth, in the order that they are written."""
    for statement in statements:
        yield statement
        for block in blocks_of(statement):
            yield from each_statement(block)


def own_values(statement: Statement) -> list[Value]:
    """A statement's variables and expressions, without those of the statements inside it."""
    items = [x for field in statement for x in (field if type(field) is tuple else [field])]
    return [x for x in items if isinstance(x, Value)]


def mapped(item: Any, change: Callable[[Value], Sequence[Any]]) -> Any:
    """Statements with each value changed. In a tuple of values, one may become several."""
    result: Any = item
    if isinstance(item, Value):
        (result,) = change(item)
    elif type(item) is tuple:
        parts = [change(x) if isinstance(x, Value) else [mapped(x, change)] for x in item]
        result = tuple(x for part in parts for x in part)
    elif isinstance(item, tuple):
        result = type(item)(*[mapped(x, change) for x in item])
    return result


def independent_loops(loop: For) -> list[For]:
    """An independent loop, and those directly within it whose extents do not move with it."""
    loops = [loop]
    while len(body := loops[-1].body) == 1 and isinstance(inner := body[0], For):
        if not inner.is_independent or depends_on([inner.extent], {x.counter for x in loops}):
            break
        loops.append(inner)
    return loops


def lane_variables(counter: Value, body: Statements) -> set[Value]:
    """The variables that differ between lanes when those go along a counter."""
    found = {counter}
    for statement in each_statement(body):
        if isinstance(statement, Fold):
            found.update(statement.targets)
        elif isinstance(statement, For):
            found.update(statement.state)
        elif isinstance(statement, Assign) and depends_on(statement.values, found):
            found.update(statement.targets)
    return found


def vector_width(statements: Statements, buffers: Sequence[DType], vector_bytes: int) -> int:
    """The lanes that a register has for the widest data in the statements. Indices do not count."""
    every = list(each_statement(statements))
    data = [x for one in every for x in getattr(one, "values", getattr(one, "terms", ()))]
    loads = [x for x in walk(data, children=_data_operands) if x.op == "load"]
    written = [buffers[x.slot] for x in every if isinstance(x, Write)]
    dtypes = [*(x.dtype for x in (*data, *loads)), *written]
    return vector_bytes // max([4, *(dtype.part.itemsize for dtype in dtypes)])


def _data_operands(value: Value) -> Sequence[Value]:
    return () if value.op == "load" else value.args[:1] if value.op == "check" else value.args


def depends_on(values: Sequence[Value], variables: Container[Value]) -> bool:
    return any(x in variables for x in walk(values))


def step_along(position: Value, counter: Value, varying: Container[Value]) -> int | None:
    """The distance from one lane's position to the next one's, if that is a constant."""
    terms = linear(position).terms
    others = [x for x in terms if x is not counter]
    return None if depends_on(others, varying) else terms.get(counter, 0)


class SerialNest(NamedTuple):
    """A kernel of statements.

    Its buffers are those that it only reads, those that it writes, and then the status word.
    """

    buffers: tuple[DType, ...]
    read_only: int
    statements: Statements
    # Temporaries are the last buffers written, and each task has its own part of each. These are
    # the arguments that give those parts' lengths.
    parts: tuple[str, ...]
    # Whether tasks share the trips of its last statement, which is then an independent `For`.
    is_shared: bool

    @property
    def kind(self) -> str:
        return "serial"

    @property
    def has_status(self) -> bool:
        return True

    @property
    def has_scalar_loop(self) -> bool:
        """Whether some innermost loop makes one trip at a time."""

        def loops(body: Statements) -> list[For | While]:
            return [x for x in each_statement(body) if isinstance(x, For | While)]

        innermost = [x for x in loops(self.statements) if not loops(x.body)]
        return any(not getattr(x, "vectors", 0) for x in innermost)

    @property
    def results(self) -> list[Value]:
        """All its expressions."""
        return [x for statement in each_statement(self.statements) for x in own_values(statement)]

    def find(self, *ops: str) -> list[Value]:
        return [value for value in walk(self.results) if value.op in ops]

    def __reduce__(self) -> tuple[Any, ...]:
        table, numbers = to_table(self.results)
        statements = mapped(self.statements, lambda x: [_Numbered(numbers[x])])
        return _nest_from_table, (table, self._asdict() | {"statements": statements})


class _Numbered(int):
    """A value in a pickled nest."""


def _nest_from_table(table: list[Any], fields: dict[str, Any]) -> SerialNest:
    values = from_table(table)

    def restored(item: Any) -> Any:
        if isinstance(item, tuple):
            items = [restored(x) for x in item]
            return tuple(items) if type(item) is tuple else type(item)(*items)
        return values[item] if isinstance(item, _Numbered) else item

    return SerialNest(**fields | {"statements": restored(fields["statements"])})


class SerialFusion(NamedTuple):
    """A serial nest with the sizes of one request."""

    nest: SerialNest
    # The arguments size0, size1 and so on, and what the arguments fault0, fault1... report.
    sizes: tuple[int, ...]
    faults: tuple[Fault, ...]
    temporary_bytes: tuple[int, ...]
    # How many tasks share it, or on a GPU how many threads.
    tasks: int
    # An upper estimate of the instructions that it runs, or None if it has no bound.
    work: int | None


class SerialCall(NamedTuple):
    """The attribute of `serial`, whose operands are the nest's first buffers.

    It has a result for each buffer that the nest writes, but for temporaries: first the operands
    that it overwrites, and then new tensors. `results` are values of their types.
    """

    fusion: SerialFusion
    results: Values
