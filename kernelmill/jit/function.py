"""A function under `jit`."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import ProgramError
from compiler.request import parse_precision
from kernelmill.errors import JitError, RequestError
from kernelmill.jit.programs.failures import RunError, at_users_line, is_beyond_compiled_numbers
from kernelmill.jit.programs.program import Computed, Output, TracedProgram, first_occurrences
from kernelmill.jit.programs.room import with_more_room
from kernelmill.jit.running import trace_function
from kernelmill.jit.standalone import Standalone, standalone, traced_for_any_size
from kernelmill.jit.text.formulas import replay
from kernelmill.jit.text.lines import Text
from kernelmill.jit.text.number_inputs import LiteralHistory
from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.arguments import mapped, signature
from kernelmill.jit.tracing.hints import Hints
from kernelmill.jit.tracing.memory import common_memory, layout_of
from kernelmill.profiles import Profile, Source, collecting_in, current_profile
from kernelmill.tensors import Keep

if TYPE_CHECKING:
    from kernelmill.mill import Mill

_MOST_PROGRAMS = 256


class Jitted:
    """Call it as the function itself. It is traced once for each set of dtypes and shapes."""

    def __init__(
        self,
        mill: "Mill",
        function: Callable[..., Any],
        device: str,
        keep: Keep,
        precision: str | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._mill, self._device, self._keep = function, mill, device, keep
        self._precision = None if precision is None else parse_precision(precision)
        self._literals = LiteralHistory()
        # For each signature, the arguments whose values a trace has used.
        self._seen: dict[object, tuple[int, ...]] = {}
        # A key is a signature, with those values and the arrays' layout where they matter.
        self._programs: dict[object, TracedProgram] = {}

    @property
    def traced_function(self) -> Callable[..., Any]:
        return self._function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if (trace := active.get()) is not None:
            return trace.prepared(self._function)(*args, **keywords)
        program, values = self._program(args, keywords)
        while True:
            inputs = {name: values[at] for name, at in program.arguments} | program.constants
            try:
                is_profiled = current_profile() is not None and program.text.expr
                if program.writes or program.earlier or is_profiled:
                    outputs: Any = self._run_in_steps(program, values, inputs)
                elif outputs := program.text.expr:
                    outputs = self._mill.evaluate(
                        outputs, inputs, self._device, self._keep, precision=self._precision
                    )
                break
            except (ProgramError, RequestError) as error:
                if roomier := with_more_room(program, error):
                    keys = [key for key, x in self._programs.copy().items() if x is program]
                    self._programs.update(dict.fromkeys(keys, program := roomier))
                    continue
                failure = at_users_line(error, program.text)
                if not self._unrolls_instead(program, failure, args, keywords):
                    raise failure from None
                return self(*args, **keywords)
        if type(program.result) is Output and not program.writes:
            return _result(program.result, outputs, values)
        several = outputs if isinstance(outputs, tuple) else (outputs,)
        return mapped(
            program.result,
            lambda x: _result(x, several[x.position] if type(x) is Output else None, values),
        )

    def expr(self, /, *args: Any, **keywords: Any) -> str:
        """The function's text for such arguments. At other sizes it is right, or it is refused."""
        return traced_for_any_size(self._function, args, keywords)[0].text.expr

    def standalone(self, inputs: Any, dtype: object = None, shape: Any = None) -> Standalone:
        """The function as a program of its own, which `export` and `load` ask for."""
        return standalone(self._function, inputs, dtype, shape)._replace(precision=self._precision)

    def _unrolls_instead(
        self,
        program: TracedProgram,
        failure: Exception,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> bool:
        """Whether the call has been traced again with Python running its loops.

        That may succeed if an integer has outgrown int64, or if the function handles the error.
        """
        if not program.has_loops or program.guards is None or not isinstance(failure, RunError):
            return False
        if not (program.has_try or is_beyond_compiled_numbers(failure)):
            return False
        values: list[Any] = []
        key = (*keywords, *[signature(x, values) for x in (*args, *keywords.values())])
        self._programs = {}
        try:
            self._traced(key, args, keywords, values, Hints(unrolls_all=True))
        except JitError:
            return False
        return True

    def _traced(
        self, key: object, args: Any, keywords: dict[str, Any], values: list[Any], hints: Hints
    ) -> TracedProgram:
        keeps = self._keep is not False
        program = trace_function(
            self._function, args, keywords, values, self._literals, hints, keeps
        )
        self._remember(key, program, values)
        if program.writes:
            self._remember((key, program.writes.layout), program, values)
        return program

    def _run_in_steps(
        self, program: TracedProgram, values: list[Any], inputs: dict[str, Any]
    ) -> Any:
        """Run a program that has several parts or that writes, and return its outputs.

        The caller's arrays change only once every output has been computed.
        """
        keep, writes = self._keep, program.writes
        if writes:
            arrays = values[: writes.count] + writes.captured
            for name, members in writes.common:
                inputs[name] = common_memory([arrays[at] for at in members])
            keep = keep and [at for at in range(writes.results) if keep is True or at in keep]
        for part in program.earlier:
            given = {name: inputs[x] for name, x in part.inputs.items()}
            for name in part.dropped:
                del inputs[name]
            inputs.update(zip(part.outputs, self._evaluate(part.text, given, True), strict=False))
        if program.earlier:
            inputs = {name: inputs[x] for name, x in program.last_inputs.items()}
        outputs = self._evaluate(program.text, inputs, keep)
        for at, position in writes.targets if writes else ():
            np.copyto(arrays[at], outputs[position])
        return outputs if writes or len(outputs) > 1 else outputs[0]

    def _evaluate(self, text: Text, inputs: dict[str, Any], keep: Keep) -> tuple[Any, ...]:
        try:
            with _at_users_lines(text):
                outputs = self._mill.evaluate(
                    text.expr, inputs, self._device, keep, precision=self._precision
                )
        except (ProgramError, RequestError) as error:
            raise at_users_line(error, text) from None
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def _program(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[TracedProgram, list[Any]]:
        """The program for these arguments, and its registers."""
        values: list[Any] = []
        parts: list[object] = [*keywords]
        for x in (*args, *keywords.values()) if keywords else args:
            if type(x) is np.ndarray:
                values.append(x)
                parts.append((x.dtype, x.shape, False))
            else:
                parts.append(signature(x, values))
        key = tuple(parts)
        registers = _registers(program := self._programs.get(key), values)
        if registers is None:
            program, registers = self._found(key, values)
        if program and program.writes:
            layout = layout_of(values + program.writes.captured)
            if layout != program.writes.layout:
                program, registers = self._found((key, layout), values)
        if program is None or registers is None:
            program = self._traced(key, args, keywords, values, Hints())
            registers = values + program.registers
        return program, registers

    def _found(
        self, key: object, values: list[Any]
    ) -> tuple[TracedProgram | None, list[Any] | None]:
        seen = self._seen.get(key)
        for whole in [key] if not seen else [key, _with_values(key, seen, values)]:
            if (registers := _registers(program := self._programs.get(whole), values)) is not None:
                return program, registers
        return None, None

    def _remember(self, key: object, program: TracedProgram, values: list[Any]) -> None:
        """Keep the program for later calls. Each change to a dict is atomic, so no lock is held."""
        if program.guards is None:
            self._programs.pop(key, None)
            return
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs, self._seen = {}, {}
        if program.seen:
            seen = self._seen[key] = tuple(sorted(program.seen.union(self._seen.get(key, ()))))
            key = _with_values(key, seen, values)
        self._programs[key] = program


@contextlib.contextmanager
def _at_users_lines(text: Text) -> Iterator[None]:
    """Add the kernels that run within to the profile, under the user's lines, not the text's."""
    if (profile := current_profile()) is None:
        yield
        return
    with collecting_in(own := Profile()):
        yield
    for kernel in own:
        places = {text.places[x.line] for x in kernel.sources if x.line in text.places}
        sources = tuple(Source(line, file=file) for file, line in sorted(places))
        profile.add([kernel._replace(sources=sources)])


def _registers(program: TracedProgram | None, values: list[Any]) -> list[Any] | None:
    """The registers for this call, or None if the program is not valid for it."""
    if program is None:
        return None
    for guard in program.guards or ():
        if not guard():
            return None
    if (known := program.identities) and first_occurrences(known[0] + values) != known[1]:
        return None
    registers = values + program.registers
    return registers if not program.steps or replay(program.steps, registers) else None


def _with_values(key: object, seen: tuple[int, ...], values: list[Any]) -> object:
    known = [values[at] for at in seen]
    return key, seen, *[x if type(x) is int else np.asarray(x).tobytes() for x in known]


def _result(x: Any, output: Any, registers: list[Any]) -> Any:
    if type(x) is Computed:
        return registers[x.register]
    if type(x) is not Output:
        return x.copy() if isinstance(x, np.ndarray) else x
    if x.is_list and type(output) is np.ndarray:
        return output.tolist() if x.is_python else list(output)
    if type(output) is not np.ndarray or output.ndim:
        return output
    return output.item() if x.is_python else output[()]
