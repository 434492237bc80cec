"""A trace's inputs: the call's arguments, other arrays, and the numbers that Python computes."""

import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.dtypes import BOOLEAN, DTYPES, parse_dtype
from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.arrays.cells import Cell, in_cell
from compiler.frontend.arrays.untyped import kind_of
from compiler.frontend.graph import input_value
from compiler.frontend.inputs import Input
from compiler.ir.value import Value
from kernelmill.arrays import Number, is_python_number
from kernelmill.jit.text.formulas import Formulas
from kernelmill.jit.text.lines import Line, Literal
from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.arguments import why_not_plain
from kernelmill.jit.tracing.concrete_values import is_equal, values_of
from kernelmill.jit.tracing.gpu_arrays import GpuArray
from kernelmill.jit.tracing.rendering import dtype_name
from kernelmill.jit.tracing.tracer import UNKNOWN, Tracer
from kernelmill.tensors import KeptTensor

if TYPE_CHECKING:
    from kernelmill.jit.tracing.trace import Trace

_READ_ONLY = "this writes to {}, which the function did not make: write to a .copy() of it"
_NAMELESS = "constant"


class TraceInputs:
    def __init__(self, trace: "Trace", arguments: Sequence[Any]) -> None:
        """`arguments` are the arrays and numbers that will be the first inputs."""
        self._trace = trace
        self.argument_count = len(arguments)
        # These have, by position, what the front end knows of each input, and its array or number.
        self.described: list[Input] = []
        self.data: list[Any] = []
        # The inputs whose values Python, or a shape, has seen. Other values need another trace.
        self.seen: set[int] = set()
        self.formulas = Formulas(arguments, self.seen)
        # The register of each computed input, by the input's position.
        self._registers: dict[int, int] = {}
        # The registers whose values planning has needed.
        self.planned: set[int] = set()
        self._snapshots: dict[int, Tracer] = {}

    def check_plain(self, array: object) -> None:
        if refusal := why_not_plain(array):
            raise self._trace.error(refusal)

    def add(self, wish: str, data: Any, refusal: str | None, is_constant: bool) -> Tracer:
        """A tracer for a new input, which is called `wish` if that name is free.

        `refusal` says why it may not be written to. Python may see the value of a constant.
        """
        position, name = len(self.described), self._trace.names.input(wish)
        is_bare = is_python_number(data)
        if is_bare:
            described = Input(position, name, None, (), kind_of(data))
        else:
            described = Input(
                position, name, parse_dtype(dtype_name(data.dtype, self._trace)), data.shape
            )
        self.described.append(described)
        self.data.append(data)
        content = in_cell(input_value(described))
        if isinstance(content, Value) and not is_bare and not isinstance(data, np.generic):
            # A text takes an input of rank 0 for a scalar, so this line makes it an array.
            content = Cell(content)
            line = Line((f"t{len(self._trace.lines)}_0",), "np.array({0})", (name,))
            self._trace.lines.append(line)
            name = line.targets[0]
        if isinstance(content, Cell) and refusal:
            content.write_error = ProgramError(refusal)
        is_known = is_constant or isinstance(data, Number | np.generic)
        value = data if is_known and not isinstance(data, KeptTensor) else UNKNOWN
        tracer = Tracer(self._trace, name, content, value, frozenset([position]), is_bare)
        if position < self.argument_count and isinstance(data, Number | np.generic):
            tracer.register = position
        return tracer

    def computed(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A result that Python computes at each call, from operands that `is_computable` allows."""
        trace = active.get()
        if trace is None:
            return function(*values_of(operands))
        if trace is not self._trace:
            return trace.inputs.computed(function, *operands)
        result = self.formulas.computed(
            function,
            [
                Literal(x.value, register=x.register) if type(x) is Tracer else Literal(x)
                for x in map(self._trace.revived, operands)
            ],
        )
        value, register = result.value, typing.cast(int, result.register)
        sources = self.formulas.sources[register]
        if not sources or type(value) not in (bool, int, float, complex):
            self.seen |= sources
            return value
        position, dtype = len(self.described), BOOLEAN if type(value) is bool else None
        self.described.append(described := Input(position, "a number", dtype, (), kind_of(value)))
        self.data.append(value)
        self._registers[position] = register
        tracer = Tracer(self._trace, described.name, input_value(described), value, sources, True)
        tracer.register = register
        return tracer

    def captured(self, array: Any, name: str) -> Tracer:
        """A tracer for an array that the function captures, which each call reads afresh."""
        self.check_plain(array)
        if self._trace.keeps_sizes or isinstance(array, KeptTensor):
            return self.add(name, array, _READ_ONLY.format(name), is_constant=True)
        tracer = self.add(name, array, self.refusal_for(name, array), is_constant=True)
        return self._trace.memory.tracer_for(array, tracer)

    def snapshot(self, array: Any) -> Tracer:
        """A tracer for an array as it is now, since the function may go on to change it unseen."""
        if isinstance(array, KeptTensor):
            return self.captured(array, _NAMELESS)
        self.check_plain(array)
        known = self._snapshots.get(id(array))
        if known is None or not is_equal(known.value, array):
            refusal = _READ_ONLY.format(_NAMELESS)
            known = self.add(_NAMELESS, array.copy(), refusal, is_constant=True)
        self._snapshots[id(array)] = known
        return known

    def adopted(self, result: Any) -> Any:
        """What a real NumPy function gave, in a form that traced values can be assigned to."""
        if type(result) is np.ndarray and any(result.dtype.name == x.name for x in DTYPES):
            return self._owned(result) if result.flags.writeable else self.snapshot(result)
        return type(result)(map(self.adopted, result)) if type(result) in (tuple, list) else result

    def _owned(self, array: Any) -> Tracer:
        """A tracer for an array that the function has made, and so may write to."""
        tracer = self.add(_NAMELESS, array.copy(), None, is_constant=True)
        tracer.value = array.copy()  # The input stays as it is when this is written to.
        return tracer

    def refusal_for(self, name: str, array: object) -> str | None:
        """Why one of the caller's arrays may not be written to, or None if it may."""
        if isinstance(array, GpuArray):
            return f"this writes to {name}, which is on a GPU: write to a .copy() of it"
        if isinstance(array, KeptTensor):
            return (
                f"this writes to {name}, and a kept tensor never changes: write to a .copy() of it"
            )
        is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
        if is_read_only and not self._trace.keeps_sizes:
            return f"this writes to {name}, which is read-only: write to a .copy() of it"
        return None

    def with_values(self, interpret: Callable[[], Any]) -> Any:
        """Call `interpret`, again with each input's values that the front end asks for."""
        while True:
            try:
                return interpret()
            except ValuesNeeded as needed:
                data = self.data[needed.position]
                values = tuple(np.asarray(data).ravel().tolist())
                self.described[needed.position] = self.described[needed.position]._replace(
                    values=values
                )
                if (register := self._registers.get(needed.position)) is None:
                    self.seen.add(needed.position)
                else:
                    self.seen |= self.formulas.sources[register]
                    self.planned.add(register)
