"""One run of a function on tracers. The front end interprets each line as it is recorded.

That gives every result its dtype and shape, and any error the user's own line.
"""

import ast
import contextlib
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from compiler.dtypes import BOOLEAN, DTYPES, DType, parse_dtype
from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.arrays import sequences
from compiler.frontend.arrays.cells import Cell, in_cell
from compiler.frontend.arrays.conversion import as_operand
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.untyped import Operand, Untyped, is_number, kind_of, shape_of
from compiler.frontend.counts import is_count
from compiler.frontend.expression.interpreter import Interpreter
from compiler.frontend.expression.source import Source
from compiler.frontend.extents import extents_in
from compiler.frontend.graph import input_value
from compiler.frontend.inputs import Input
from compiler.frontend.known import DependsOnData
from compiler.frontend.tracing import MustUnroll, TracingContext
from compiler.ir.value import Value
from compiler.request import Limits
from kernelmill import wire
from kernelmill.arrays import Number
from kernelmill.jit.text.formulas import Formulas
from kernelmill.jit.text.lines import Line, Literal, Place
from kernelmill.jit.text.names import Names
from kernelmill.jit.tracing.arguments import why_not_plain
from kernelmill.jit.tracing.attempt import Attempt
from kernelmill.jit.tracing.gpu_arrays import GpuArray
from kernelmill.jit.tracing.hints import Hints
from kernelmill.jit.tracing.memory import Memory
from kernelmill.jit.tracing.mirrors import frozen, is_equal, read_only, values_of
from kernelmill.jit.tracing.rendering import Rendering, dtype_name
from kernelmill.jit.tracing.tracer import UNKNOWN, Tracer
from kernelmill.tensors import KeptTensor

_MOST_LINES = 200_000
# Up to this size, an array that depends on no array argument also has its value worked out, for
# Python to branch on or to pass to a function that we lack.
_MOST_MIRRORED = 4096
# So have larger ones, such as a mask, up to this many elements in a whole trace.
_MIRRORED_IN_ALL = 2**24

# Does what a line does in NumPy, given the function that turns tracers into their values.
Mirror = Callable[[Callable[[Any], Any]], Any]
# Whose number a scalar result is. "alike": Python's if the operands are.
Gives = typing.Literal["numpy", "python", "alike"]

active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


@functools.lru_cache(maxsize=4096)
def _source_of(template: str, count: int) -> Source:
    return Source(template.format(*[f"_{at}" for at in range(count)]))


class Trace(Attempt):
    def __init__(self, arguments: Sequence[Any], hints: Hints, keeps_sizes: bool) -> None:
        """`arguments` are the arrays and numbers that will be the first inputs."""
        super().__init__(hints)
        self.argument_count = len(arguments)
        # Whether a mask whose value is known has been used.
        self.has_known_mask = False
        self.has_growing_list = False
        self.names, self.memory = Names(), Memory(self)
        self.tracers: dict[str, Tracer] = {}
        self.lines: list[Line] = []
        # Whether sizes are traced too, for a text that may be run at other ones. Each size is a
        # source with a negative number, and has a line that asserts it, in case Python sees it.
        self.keeps_sizes = keeps_sizes
        self._size_checks: dict[int, int] = {}
        self.is_printing = False
        self.inputs: list[Input] = []
        self.data: list[Any] = []
        # The inputs whose values Python, or a shape, has seen: other values need another trace.
        self.seen: set[int] = set()
        self.formulas = Formulas(arguments, self.seen)
        # By position, the register of each computed input; and those whose values planning needs.
        self._registers: dict[int, int] = {}
        self.planned: set[int] = set()
        self._left_to_mirror = _MIRRORED_IN_ALL
        self.written_at: dict[Cell, Place] = {}
        # Whether the text needs Python's own rules for numbers.
        self.is_strict = False
        # What the function calls in place of a callable, so that its loops are seen too.
        self.prepared: Callable[[Any], Any] = lambda function: function
        limits = Limits(expression_ops=10 * _MOST_LINES)
        self.tracing = TracingContext(limits, self.inputs, None)
        self.tracing.builder.only_types = True
        self._interpreter = Interpreter(Source("0"), self.tracing, {})
        self._constants: dict[int, Tracer] = {}
        # The memory that has been assigned something of which we have no value.
        self._unmirrored: set[Cell] = set()

    def is_unknown(self, x: object) -> bool:
        return type(x) is Tracer and x.owner is self and not self.has_value(x)

    def refusal_for(self, name: str, array: object) -> str | None:
        """Why one of the caller's arrays may not be written to."""
        if isinstance(array, GpuArray):
            return f"this writes to {name}, which is on a GPU: write to a .copy() of it"
        if isinstance(array, KeptTensor):
            return (
                f"this writes to {name}, and a kept tensor never changes: write to a .copy() of it"
            )
        is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
        if is_read_only and not self.keeps_sizes:
            return f"this writes to {name}, which is read-only: write to a .copy() of it"
        return None

    @property
    def needs_true_text(self) -> bool:
        """Whether the function could go on to use the text of a tracer."""
        return active.get() is self and not self.is_printing

    def needed_lines(self) -> list[Line]:
        unseen = {at for source, at in self._size_checks.items() if source not in self.seen}
        return [line for at, line in enumerate(self.lines) if at not in unseen]

    def operand_of(self, tracer: Tracer) -> Operand:
        try:
            return as_operand(sequences.contents(tracer.content))
        except MustUnroll as stop:
            raise self.with_flow_unrolled(stop) from None
        except ProgramError as error:
            raise self.error(error.cause) from None

    def check_plain(self, array: object) -> None:
        if refusal := why_not_plain(array):
            raise self.error(refusal)

    def input(self, wish: str, data: Any, refusal: str | None, is_constant: bool) -> Tracer:
        """`refusal` says why it may not be written to. Python may see the value of a constant."""
        position, name = len(self.inputs), self.names.input(wish)
        is_bare = isinstance(data, Number) and not isinstance(data, np.generic)
        if is_bare:
            described = Input(position, name, None, (), kind_of(data))
        else:
            described = Input(position, name, parse_dtype(dtype_name(data.dtype, self)), data.shape)
        self.inputs.append(described)
        self.data.append(data)
        content = in_cell(input_value(described))
        if isinstance(content, Value) and not is_bare and not isinstance(data, np.generic):
            # To a text, an input of rank 0 is a scalar.
            content, line = (
                Cell(content),
                Line((f"t{len(self.lines)}_0",), "np.array({0})", (name,)),
            )
            self.lines.append(line)
            name = line.targets[0]
        if isinstance(content, Cell) and refusal:
            content.write_error = ProgramError(refusal)
        is_known = is_constant or isinstance(data, Number | np.generic)
        value = data if is_known and not isinstance(data, KeptTensor) else UNKNOWN
        tracer = Tracer(self, name, content, value, frozenset([position]), is_bare)
        if position < self.argument_count and isinstance(data, Number | np.generic):
            tracer.register = position
        return tracer

    def computed(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A result that Python computes at each call, from operands that `is_computable` allows."""
        trace = active.get()
        if trace is None:
            return function(*values_of(operands))
        if trace is not self:
            return trace.computed(function, *operands)
        result = self.formulas.computed(
            function,
            [
                Literal(x.value, register=x.register) if type(x) is Tracer else Literal(x)
                for x in map(self.revived, operands)
            ],
        )
        value, register = result.value, typing.cast(int, result.register)
        sources = self.formulas.sources[register]
        if not sources or type(value) not in (bool, int, float, complex):
            self.seen |= sources
            return value
        position, dtype = len(self.inputs), BOOLEAN if type(value) is bool else None
        self.inputs.append(described := Input(position, "a number", dtype, (), kind_of(value)))
        self.data.append(value)
        self._registers[position] = register
        tracer = Tracer(self, described.name, input_value(described), value, sources, True)
        tracer.register = register
        return tracer

    def revived(self, x: Any) -> Any:
        """A number that outlived its trace, as a key in a cache does, is then a constant."""
        is_left = type(x) is Tracer and x.owner is not self and x.register is not None
        return x.value if is_left else x

    def constant(self, array: Any, name: str = "constant", is_owned: bool = False) -> Tracer:
        """An array that is no argument. It `is_owned` by the function, or is the caller's."""
        self.check_plain(array)
        if is_owned:
            tracer = self.input(name, array.copy(), None, is_constant=True)
            tracer.value = array.copy()  # The input stays as it is when this is written to.
            return tracer
        if name == "constant" and not isinstance(array, KeptTensor):
            # The function may go on to change it, in ways that we cannot see.
            known = self._constants.get(id(array))
            if known is None or not is_equal(known.value, array):
                known = self.input(name, array.copy(), _READ_ONLY.format(name), is_constant=True)
            self._constants[id(array)] = known
            return known
        if self.keeps_sizes or isinstance(array, KeptTensor):
            return self.input(name, array, _READ_ONLY.format(name), is_constant=True)
        tracer = self.input(name, array, self.refusal_for(name, array), is_constant=True)
        return self.memory.tracer_for(array, tracer)

    def check_writable(self, target: Any) -> None:
        if type(target) is not Tracer:
            raise self.error(
                "this writes a traced value into an array that jit did not make: make it with "
                "np.zeros or np.array in the function itself, or write a = a + b for a += b"
            )

    def value(self, tracer: Tracer, need: str) -> Any:
        """Its value, for Python to use. The trace then holds only for its sources' values."""
        if not self.has_value(tracer):
            is_head = self.unrolled and self.unrolled[-1].place == self.place()
            raise self.unknown_branch(tracer) if is_head else self.error(need, needs=tracer)
        self.seen |= tracer.sources
        return frozen(tracer.value)

    def has_value(self, tracer: Tracer) -> bool:
        content = tracer.content
        is_stale = isinstance(content, Cell) and content.root in self._unmirrored
        return tracer.value is not UNKNOWN and not is_stale

    def record(
        self,
        write: Callable[[Rendering], str],
        mirror: Mirror | None,
        changed: Tracer | None = None,
        gives: Gives = "numpy",
        writes_values: bool = False,
    ) -> Any:
        """Add the line that `write` gives. Returns its result, or the array that it `changed`."""
        if (trace := active.get()) and trace is not self:
            return trace.record(write, mirror, changed, gives)
        if not trace and mirror and changed is None:
            return mirror(functools.partial(values_of, of=self._left_over))
        self._check_open()
        rendering = Rendering(self, writes_values)
        template = write(rendering)
        tracers = [x for x in rendering.slots if type(x) is Tracer]
        contents = [x.content if type(x) is Tracer else x.value for x in rendering.slots]
        is_python = gives == "python" or (gives == "alike" and all(x.is_python for x in tracers))
        mirror = mirror if all(map(self.has_value, tracers)) else None
        sources = frozenset[int]().union(*[x.sources for x in tracers if mirror])
        if is_python and mirror and tracers and all(x.register is not None for x in tracers):
            return self._left_to_python(mirror, sources)
        memory = changed.content.root if changed is not None and changed.is_array else None
        mirror = None if memory in self.memory.roots else mirror
        # Python's numbers that come from arrays still follow Python's rules.
        numbers = [x for x in tracers if x.is_python or template.startswith("math.")]
        is_strict = is_python and not all(map(self.has_value, numbers))
        is_strict |= any(x.is_list for x in tracers)
        self._interpreter.is_strict, ops = is_strict, self.tracing.ops
        self.is_strict |= is_strict
        try:
            result = self._interpreted(template, contents)
            is_size = is_count(result) and self.keeps_sizes and all(x.is_python for x in tracers)
            if (isinstance(result, Untyped) or is_size) and not is_python:
                typed = "np.array({0})" if shape_of(result) else "np.array({0})[()]"
                template, result = typed.format(template), self._interpreted(typed, [result])
        except MustUnroll as stop:
            raise self.with_flow_unrolled(stop) from None
        except ProgramError as error:
            if isinstance(error, DependsOnData) and not writes_values:
                return self.record(write, mirror, changed, gives, writes_values=True)
            if mirror is None or changed is not None:
                unknown = next((x for x in tracers if not self.has_value(x)), None)
                raise self.error(error.cause, needs=unknown) from None
            return self._left_to_python(mirror, sources, tracers)
        has_extent = extents_in(getattr(_inner(result), "shape", ()))
        if has_extent and changed is None and not writes_values:
            return self.record(write, mirror, changed, gives, writes_values=True)
        if changed is None and isinstance(result, Cell):
            for same in (x for x in tracers if x.content is result):
                return same
        line = Line((), template, rendering.line_slots(contents), places=(self.place(),))
        line = line._replace(ops=self.tracing.ops - ops)
        if self.keeps_sizes and any(map(is_count, _parts(result))):
            return self._add_sizes(line, result)
        if changed is None and not any(map(_is_traced, _parts(result))):
            self._hold_to(line, result, tracers)
            return mirror(values_of) if mirror and not tracers else _as_python(result)
        value = self._mirrored(mirror, [*contents, *_parts(result)])
        if mirror and value is not UNKNOWN and self._is_mistyped(result, value, is_python):
            return self._left_to_python(mirror, sources)
        if changed is None:
            return self._add_results(line, result, value, sources, is_python)
        roots = () if memory is None else (memory, changed.content.root, *memory.sharers)
        self.lines.append(line._replace(changes=True, writes=roots))
        for root in roots:
            self.note_write(root, value is not UNKNOWN and sources <= changed.sources)
        return changed

    def note_write(self, root: Cell, is_mirrored: bool) -> None:
        """`is_mirrored`: whether the tracers' values have been written to as well."""
        self.written_at[root] = self.place()
        if not is_mirrored:
            self._unmirrored.add(root)

    def _add_sizes(self, line: Line, result: Any) -> Any:
        made = self._add_results(line, result, UNKNOWN, frozenset(), is_python=True)
        for size in _parts(made):
            if is_number(size.content):
                self.hold_to_size(size)
        return made

    def hold_to_size(self, size: Tracer) -> None:
        """Let Python see a number that follows from sizes. If it looks, the text asserts that."""
        source = -1 - len(self._size_checks)
        size.value = int(size.content) if is_count(size.content) else size.content
        size.sources = frozenset([source])
        self._size_checks[source] = len(self.lines)
        slots = size.name, Literal(size.value)
        self.lines.append(Line((), f"assert {{0}} == {{1}}, {_OTHER_SIZES!r}", slots, True))

    def _hold_to(self, line: Line, result: object, operands: list[Tracer]) -> None:
        """Python is given a plain result, so the text must refuse sizes that would change it."""
        sizes = {at for x in operands if x.is_python for at in x.sources if at < 0}
        if sizes and isinstance(result, bool):
            check = f"assert {'' if result else 'not '}({line.template}), {_OTHER_SIZES!r}"
            self.lines.append(line._replace(template=check, changes=True))
        else:
            self.seen |= sizes

    def _left_over(self, value: Any) -> Any:
        """A number that a cache has kept still works as one after the trace."""
        if not isinstance(value, Number | np.generic):
            self._check_open()
        return value

    def _check_open(self) -> None:
        if active.get() is not self:
            raise self.error("this array was left over from another call of a jit function")
        # A call that has failed already should not wait long for a second try.
        if len(self.lines) >= _MOST_LINES // (10 if self.hints.unrolls_all else 1):
            loops = [x for x in self.unrolled if not x.is_plain]
            why = (
                loops[0].reason if loops else "its source is not at hand, or it is a comprehension"
            )
            raise self.error(
                f"the function runs over {_MOST_LINES:,} operations, in a loop that jit cannot "
                f"compile: {why}",
                loops[0].cause_place if loops else None,
            )

    def _is_mistyped(self, result: object, value: Any, is_python: bool) -> bool:
        """In a text, `2 ** n` is whole whatever n is, and no bool of numbers is NumPy's."""
        if isinstance(result, Untyped):
            return kind_of(value) != result.kind
        return not is_python and isinstance(result, Value) and result in self.tracing.python_bools

    def _mirrored(self, mirror: Mirror | None, contents: list[Any]) -> Any:
        """What NumPy gives, if the operands and results are small enough to be worth asking it."""
        if mirror is None:
            return UNKNOWN
        size = max((x.size for x in map(_inner, contents) if isinstance(x, Value)), default=0)
        if size > _MOST_MIRRORED:
            if size > self._left_to_mirror:
                return UNKNOWN
            self._left_to_mirror -= size
        with np.errstate(all="ignore"):
            return mirror(values_of)

    def _left_to_python(
        self, mirror: Mirror, sources: frozenset[int], operands: Sequence[Tracer] = ()
    ) -> Any:
        self.seen |= sources
        result = mirror(read_only)
        adopted = self.adopted(result)
        # A view that NumPy made is sent as a constant, so its base may no longer change.
        for array, tracer in zip(_parts(result), _parts(adopted), strict=True):
            for base in operands if type(tracer) is Tracer and tracer is not array else ():
                if base.is_array and np.may_share_memory(array, base.value):
                    base.content.root.write_error = ProgramError(_VIEWED)
        return adopted

    def _add_results(
        self, line: Line, result: Any, value: Any, sources: frozenset[int], is_python: bool
    ) -> Any:
        contents = _parts(result)
        values = [UNKNOWN] * len(contents) if value is UNKNOWN else _parts(value)
        names = tuple(f"t{len(self.lines)}_{at}" for at in range(len(contents)))
        made = tuple(
            int(content)
            if is_count(content) and not self.keeps_sizes
            else Tracer(self, name, in_cell(content), known, sources, is_python)
            for name, content, known in zip(names, contents, values, strict=True)
        )
        self.lines.append(line._replace(targets=names, unpacks=isinstance(result, tuple)))
        return made if isinstance(result, tuple) else made[0]

    def adopted(self, result: Any) -> Any:
        """What a real NumPy function gave, in a form that traced values can be assigned to."""
        if type(result) is np.ndarray and any(result.dtype.name == x.name for x in DTYPES):
            return self.constant(result, is_owned=result.flags.writeable)
        return type(result)(map(self.adopted, result)) if type(result) in (tuple, list) else result

    def _interpreted(self, template: str, contents: list[Any]) -> Any:
        interpreter = self._interpreter
        interpreter.source = source = _source_of(template, len(contents))

        def run() -> Any:
            interpreter.scope.names = {f"_{at}": x for at, x in enumerate(contents)}
            (statement,) = source.statements
            if isinstance(statement, ast.Expr):
                return interpreter.evaluate(statement.value)
            return interpreter.run([statement])

        return self.with_values(run)

    def with_values(self, interpret: Callable[[], Any]) -> Any:
        """Give the front end the value of each input that it needs, and hold the trace to those."""
        while True:
            try:
                return interpret()
            except ValuesNeeded as needed:
                data = self.data[needed.position]
                values = tuple(np.asarray(data).ravel().tolist())
                self.inputs[needed.position] = self.inputs[needed.position]._replace(values=values)
                if (register := self._registers.get(needed.position)) is None:
                    self.seen.add(needed.position)
                else:
                    self.seen |= self.formulas.sources[register]
                    self.planned.add(register)

    @contextlib.contextmanager
    def within(self, limits: Limits) -> Iterator[None]:
        """Around a block, which has to fit one text."""
        tracing, own = self.tracing, TracingContext(limits, (), None)
        before = tracing.limits, tracing.ops, tracing.steps_left
        tracing.limits, tracing.ops, tracing.steps_left = limits, 0, own.steps_left
        try:
            yield
        finally:
            tracing.ops += before[1]
            tracing.limits, _, tracing.steps_left = before


_OTHER_SIZES = "the function was traced for other sizes"
_VIEWED = "NumPy has made a view of this array that jit cannot follow: write to a .copy() of it"
_READ_ONLY = "this writes to {}, which the function did not make: write to a .copy() of it"


def _parts(result: Any) -> list[Any]:
    return list(result) if issubclass(type(result), tuple | list) else [result]


def _is_traced(content: object) -> bool:
    return isinstance(content, Cell | Value | Untyped | TracedList)


def _inner(content: object) -> object:
    if isinstance(content, Cell):
        return content.content
    return content


def _as_python(result: Any) -> Any:
    return wire.numpy_dtype(result.name) if isinstance(result, DType) else result
