"""What a finished trace leaves for later calls: a text, its inputs, and the form of its result."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from compiler.request import Limits
from kernelmill.jit.capture.captured import Captured, Guard
from kernelmill.jit.programs.parts import Part, fits, parts_of
from kernelmill.jit.text.formulas import Step
from kernelmill.jit.text.lines import Line, Text, names_read, text_of, without_dead_lines
from kernelmill.jit.text.number_inputs import Literals, with_computed_inputs
from kernelmill.jit.tracing.memory import Layout
from kernelmill.jit.tracing.trace import Trace
from kernelmill.tensors import KeptTensor


@dataclass(frozen=True)
class Output:
    position: int
    is_python: bool
    # Whether it stands for the list of its rows.
    is_list: bool = False


@dataclass(frozen=True)
class Computed:
    """A result that Python has, without the text."""

    register: int


class Writes(NamedTuple):
    """The caller's arrays are numbered: `count` inputs among the arguments, then those captured."""

    count: int  # type: ignore[assignment]
    captured: list[Any]
    layout: Layout
    # The number of each array that changes, and the position of the output that it gets.
    targets: tuple[tuple[int, int], ...]
    # The name of each input that is the common memory of some arrays, and their numbers.
    common: tuple[tuple[str, tuple[int, ...]], ...]
    # How many of the outputs are results.
    results: int


class Program(NamedTuple):
    text: Text
    # The name and the register of each input that a call decides, and the text's other inputs.
    arguments: tuple[tuple[str, int], ...]
    constants: dict[str, Any]
    # The steps that fill the registers, and what those past the arguments hold at first.
    steps: tuple[Step, ...]
    registers: list[Any]
    # The function's result, with an `Output` for each of the text's.
    result: Any
    # The arguments whose values it holds for, and what else must be as it was. None: trace again.
    seen: frozenset[int]
    guards: tuple[Guard, ...] | None
    # If the function uses `is`: the arrays that it captures, and which inputs were one object.
    identities: tuple[list[Any], list[int]] | None
    writes: Writes | None
    # If the trace is too long for one text: the parts before the last, and the last one's inputs.
    earlier: tuple[Part, ...]
    last_inputs: dict[str, str]
    # Whether a loop has been compiled, and whether one is in a function that has a `try`.
    has_loops: bool
    has_try: bool


def first_occurrences(inputs: list[Any]) -> list[int]:
    """For each array, the position at which the same object first stands."""
    firsts: dict[int, int] = {}
    return [
        firsts.setdefault(id(x), at) if isinstance(x, np.ndarray | KeptTensor) else at
        for at, x in enumerate(inputs)
    ]


def program_of(
    trace: Trace,
    captured: Captured,
    outputs: list[str],
    result: Any,
    writes: Writes | None,
    literals: Literals,
) -> Program:
    """`outputs` are the variables that the text gives."""
    extras: dict[str, Any] = {}

    def add(wish: str, value: Any) -> str:
        extras[name := trace.names.input(wish)] = value
        return name

    # A loop or a branch may fail, so it is run even if it gives nothing.
    has_text = bool(outputs) or any(x.is_block for x in trace.lines)
    items = ", ".join(f"{{{at}}}" for at in range(len(outputs))) or "np.array(0)"
    lines = [*trace.needed_lines(), Line((), f"({items})", tuple(outputs), changes=True)]
    lines = without_dead_lines(lines)
    formulas, count = trace.formulas, trace.argument_count
    used = {x.name for x in trace.inputs}.intersection(names_read(lines))
    room = Limits().operands - len(used)
    lines, computed = with_computed_inputs(lines, formulas, room, trace.names.input)
    lines = literals.lifted(lines, room - len(computed), functools.partial(add, "number"))
    read = set(names_read(lines))
    constants = {
        x.name: data for x, data in zip(trace.inputs[count:], trace.data[count:], strict=True)
    } | extras
    registers = {x.name: x.position for x in trace.inputs[:count]} | computed
    inputs = read & {*constants, *registers}
    for name, _ in writes.common if writes else ():
        del constants[name]
    if trace.keeps_sizes or fits(lines, inputs):
        parts, text = [], text_of(lines, trace.is_strict) if has_text else Text("", {})
    else:
        parts = parts_of(trace, lines, inputs)
        text = parts[-1].text if len(parts) > 1 else text_of(lines, trace.is_strict)
    guards = [*captured.guards, *(_holds(trace.data[at]) for at in trace.seen if at >= count)]
    arrays = [x for x, _ in captured.arrays]
    return Program(
        text,
        tuple((name, at) for name, at in registers.items() if name in read),
        {name: value for name, value in constants.items() if name in read},
        formulas.steps(),
        formulas.values[count:],
        result,
        frozenset(at for at in trace.seen if 0 <= at < count),
        tuple(guards) if captured.is_guarded else None,
        (arrays, first_occurrences(arrays + trace.data[:count]))
        if captured.compares_identities
        else None,
        writes,
        tuple(parts[:-1]),
        parts[-1].inputs if parts else {},
        bool(trace.compiled_loops),
        any(x.has_try for x in trace.compiled_loops),
    )


def _holds(array: Any) -> Guard:
    data = np.asarray(array).tobytes()
    return lambda: np.asarray(array).tobytes() == data
