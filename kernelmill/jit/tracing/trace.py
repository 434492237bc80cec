"""One run of a function on tracers. The front end interprets each line as it is recorded.

That gives every result its dtype and shape, and any error the user's own line.
"""

import ast
import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.dtypes import DType
from compiler.errors import ProgramError
from compiler.frontend.arrays import sequences
from compiler.frontend.arrays.cells import Cell, in_cell
from compiler.frontend.arrays.conversion import as_operand
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.untyped import Operand, Untyped, is_number, kind_of, shape_of
from compiler.frontend.counts import is_count
from compiler.frontend.expression.interpreter import Interpreter
from compiler.frontend.expression.source import Source
from compiler.frontend.extents import extents_in
from compiler.frontend.known import DependsOnData
from compiler.frontend.tracing import MustUnroll, TracingContext
from compiler.ir.value import Value
from compiler.request import Limits
from kernelmill import wire
from kernelmill.arrays import Number
from kernelmill.jit.text.lines import Line, Place
from kernelmill.jit.text.names import Names
from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.attempt import Attempt
from kernelmill.jit.tracing.concrete_values import (
    ConcreteValues,
    Eager,
    frozen,
    read_only,
    values_of,
)
from kernelmill.jit.tracing.hints import Hints
from kernelmill.jit.tracing.inputs import TraceInputs
from kernelmill.jit.tracing.memory import Memory
from kernelmill.jit.tracing.rendering import Rendering
from kernelmill.jit.tracing.size_checks import SizeChecks
from kernelmill.jit.tracing.tracer import UNKNOWN, Tracer

_MOST_LINES = 200_000
# Whether a scalar result is NumPy's number or Python's. "alike" is Python's if all operands are.
Gives = typing.Literal["numpy", "python", "alike"]


@functools.lru_cache(maxsize=4096)
def _source_of(template: str, count: int) -> Source:
    return Source(template.format(*[f"_{at}" for at in range(count)]))


class Trace(Attempt):
    def __init__(self, arguments: Sequence[Any], hints: Hints, keeps_sizes: bool) -> None:
        """`arguments` are the arrays and numbers that will be the first inputs.

        With `keeps_sizes`, sizes are traced too, so that the text may be run at other ones.
        """
        super().__init__(hints)
        self.keeps_sizes = keeps_sizes
        self.lines: list[Line] = []
        self.tracers: dict[str, Tracer] = {}
        self.names, self.memory, self.inputs = Names(), Memory(self), TraceInputs(self, arguments)
        self.size_checks = SizeChecks(self.lines, self.inputs.seen)
        self._concrete = ConcreteValues()
        self.written_at: dict[Cell, Place] = {}
        self.is_printing = False
        # Whether the text needs Python's own rules for numbers.
        self.is_strict = False
        # Gives what the function calls in place of a callable, so that its loops are compiled too.
        self.prepared: Callable[[Any], Any] = lambda function: function
        limits = Limits(expression_ops=10 * _MOST_LINES)
        self.tracing = TracingContext(limits, self.inputs.described, None)
        self.tracing.builder.only_types = True
        self._interpreter = Interpreter(Source("0"), self.tracing, {})

    def is_unknown(self, x: object) -> bool:
        return type(x) is Tracer and x.owner is self and not self.has_value(x)

    @property
    def needs_true_text(self) -> bool:
        """Whether the function could go on to use `str(tracer)`, so that a stand-in will not do."""
        return active.get() is self and not self.is_printing

    def operand_of(self, tracer: Tracer) -> Operand:
        try:
            return as_operand(sequences.contents(tracer.content))
        except MustUnroll as stop:
            raise self.with_flow_unrolled(stop) from None
        except ProgramError as error:
            raise self.error(error.cause) from None

    def revived(self, x: Any) -> Any:
        """`x`, or its value if it is a number that has outlived its trace, as a cache's key may."""
        is_left = type(x) is Tracer and x.owner is not self and x.register is not None
        return x.value if is_left else x

    def check_writable(self, target: Any) -> None:
        if type(target) is not Tracer:
            raise self.error(
                "this writes a traced value into an array that jit did not make: make it with "
                "np.zeros or np.array in the function itself, or write a = a + b for a += b"
            )

    def value(self, tracer: Tracer, need: str) -> Any:
        """The tracer's value, for Python to use, or else an error with the message `need`.

        The trace is then valid only for the present values of the tracer's sources.
        """
        if not self.has_value(tracer):
            is_head = self.unrolled and self.unrolled[-1].place == self.place()
            raise self.unknown_branch(tracer) if is_head else self.error(need, needs=tracer)
        self.inputs.seen |= tracer.sources
        return frozen(tracer.value)

    def has_value(self, tracer: Tracer) -> bool:
        return self._concrete.has_value(tracer)

    def record(
        self,
        write: Callable[[Rendering], str],
        eager: Eager | None,
        changed: Tracer | None = None,
        gives: Gives = "numpy",
        writes_values: bool = False,
    ) -> Any:
        """Add the line that `write` gives. Returns its result, or the array that it `changed`.

        `eager` does the same in NumPy, and is used where all the operands have concrete values.
        If planning needs some integers, the line is tried again with `writes_values`.
        """
        if (trace := active.get()) and trace is not self:
            return trace.record(write, eager, changed, gives)
        if not trace and eager and changed is None:
            return eager(functools.partial(values_of, of=self._left_over))
        self._check_open()
        rendering = Rendering(self, writes_values)
        template = write(rendering)
        tracers = [x for x in rendering.slots if type(x) is Tracer]
        contents = [x.content if type(x) is Tracer else x.value for x in rendering.slots]
        is_python = gives == "python" or (gives == "alike" and all(x.is_python for x in tracers))
        eager = eager if all(map(self.has_value, tracers)) else None
        sources = frozenset[int]().union(*[x.sources for x in tracers if eager])
        if is_python and eager and tracers and all(x.register is not None for x in tracers):
            return self._left_to_python(eager, sources)
        memory = changed.content.root if changed is not None and changed.is_array else None
        eager = None if memory in self.memory.roots else eager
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
                return self.record(write, eager, changed, gives, writes_values=True)
            if eager is None or changed is not None:
                unknown = next((x for x in tracers if not self.has_value(x)), None)
                raise self.error(error.cause, needs=unknown) from None
            return self._left_to_python(eager, sources, tracers)
        has_extent = extents_in(getattr(_inner(result), "shape", ()))
        if has_extent and changed is None and not writes_values:
            return self.record(write, eager, changed, gives, writes_values=True)
        if changed is None and isinstance(result, Cell):
            for same in (x for x in tracers if x.content is result):
                return same
        line = Line((), template, rendering.line_slots(contents), places=(self.place(),))
        line = line._replace(ops=self.tracing.ops - ops)
        if self.keeps_sizes and any(map(is_count, _parts(result))):
            return self._add_sizes(line, result)
        if changed is None and not any(map(_is_traced, _parts(result))):
            self.size_checks.add_for_result(line, result, tracers)
            return eager(values_of) if eager and not tracers else _as_python(result)
        value = self._concrete.computed(eager, map(_inner, [*contents, *_parts(result)]))
        if eager and value is not UNKNOWN and self._is_mistyped(result, value, is_python):
            return self._left_to_python(eager, sources)
        if changed is None:
            return self._add_results(line, result, value, sources, is_python)
        roots = () if memory is None else (memory, changed.content.root, *memory.sharers)
        self.lines.append(line._replace(changes=True, writes=roots))
        for root in roots:
            self.note_write(root, value is not UNKNOWN and sources <= changed.sources)
        return changed

    def note_write(self, root: Cell, updates_values: bool) -> None:
        """`updates_values` says whether the write has also been made to the concrete values."""
        self.written_at[root] = self.place()
        if not updates_values:
            self._concrete.forget(root)

    def _add_sizes(self, line: Line, result: Any) -> Any:
        """Add a line whose results follow from the inputs' sizes."""
        made = self._add_results(line, result, UNKNOWN, frozenset(), is_python=True)
        for size in _parts(made):
            if is_number(size.content):
                self.size_checks.expose(size)
        return made

    def _left_over(self, value: Any) -> Any:
        """A tracer's value after its trace has ended. Only a number may still be used then."""
        if not isinstance(value, Number | np.generic):
            self._check_open()
        return value

    def _check_open(self) -> None:
        """Raise unless this trace is still running, and has room for another line."""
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
        """Whether the text would give the result another type than the function does.

        In a text, `2 ** n` is whole even if n is negative, and comparing two of Python's numbers
        never gives NumPy's bool.
        """
        if isinstance(result, Untyped):
            return kind_of(value) != result.kind
        return not is_python and isinstance(result, Value) and result in self.tracing.python_bools

    def _left_to_python(
        self, eager: Eager, sources: frozenset[int], operands: Sequence[Tracer] = ()
    ) -> Any:
        """Have Python compute a line that the text cannot, and make its result a constant."""
        self.inputs.seen |= sources
        result = eager(read_only)
        adopted = self.inputs.adopted(result)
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

    def _interpreted(self, template: str, contents: list[Any]) -> Any:
        """The front end's result for one line, whose slots hold `contents`."""
        interpreter = self._interpreter
        interpreter.source = source = _source_of(template, len(contents))

        def run() -> Any:
            interpreter.scope.names = {f"_{at}": x for at, x in enumerate(contents)}
            (statement,) = source.statements
            if isinstance(statement, ast.Expr):
                return interpreter.evaluate(statement.value)
            return interpreter.run([statement])

        return self.inputs.with_values(run)


_VIEWED = "NumPy has made a view of this array that jit cannot follow: write to a .copy() of it"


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
