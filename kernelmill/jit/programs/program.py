"""What a finished trace leaves for later calls: a text, its inputs, and the form of its result."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from compiler.request import Limits
from kernelmill.jit.capture.captured import Captured
from kernelmill.jit.capture.guards import CallGuard
from kernelmill.jit.programs.parts import Part, fits, parts_of
from kernelmill.jit.text.formulas import Formula
from kernelmill.jit.text.lines import Line, Text, names_read, text_of, without_dead_lines
from kernelmill.jit.text.number_inputs import LiteralHistory, with_computed_inputs
from kernelmill.jit.tracing.memory import MemoryLayout
from kernelmill.jit.tracing.trace import Trace
from kernelmill.tensors import KeptTensor


@dataclass(frozen=True)
class Output:
    """A result that is one of the text's outputs."""

    position: int
    is_python: bool
    # Whether it stands for the list of its rows.
    is_list: bool = False


@dataclass(frozen=True)
class Computed:
    """A result that is in a register, and so needs no output of the text."""

    register: int


class Writes(NamedTuple):
    """How a call changes the caller's arrays.

    They are numbered: first the `count` inputs among the arguments, and then those `captured`.
    """

    count: int  # type: ignore[assignment]
    captured: list[Any]
    layout: MemoryLayout
    # The number of each array that changes, and the position of the output that it gets.
    targets: tuple[tuple[int, int], ...]
    # The name of each input that is the common memory of some arrays, and their numbers.
    common: tuple[tuple[str, tuple[int, ...]], ...]
    # How many of the outputs are results.
    results: int


class TracedProgram(NamedTuple):
    text: Text
    # The name and the register of each input that differs between calls.
    arguments: tuple[tuple[str, int], ...]
    # The text's other inputs.
    constants: dict[str, Any]
    # The formulas that fill the registers, and what those past the arguments hold at first.
    steps: tuple[Formula, ...]
    registers: list[Any]
    # The function's result, with an `Output` for each of the text's.
    result: Any
    # The arguments whose values the trace has used, so that other values need another trace.
    seen: frozenset[int]
    # These check all else that it has read. None if they cannot, so that every call is traced.
    guards: tuple[CallGuard, ...] | None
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
    literals: LiteralHistory,
) -> TracedProgram:
    """`outputs` are the variables that the text gives."""
    extras: dict[str, Any] = {}

    def add(wish: str, value: Any) -> str:
        extras[name := trace.names.input(wish)] = value
        return name

    # A loop or a branch may fail, so it is run even if it gives nothing.
    has_text = bool(outputs) or any(x.is_block for x in trace.lines)
    items = ", ".join(f"{{{at}}}" for at in range(len(outputs))) or "np.array(0)"
    lines = [
        *trace.size_checks.needed_lines(),
        Line((), f"({items})", tuple(outputs), changes=True),
    ]
    lines = without_dead_lines(lines)
    formulas, count = trace.inputs.formulas, trace.inputs.argument_count
    used = {x.name for x in trace.inputs.described}.intersection(names_read(lines))
    room = Limits().operands - len(used)
    lines, computed = with_computed_inputs(lines, formulas, room, trace.names.input)
    lines = literals.with_inputs(lines, room - len(computed), functools.partial(add, "number"))
    read = set(names_read(lines))
    constants = {
        x.name: data
        for x, data in zip(trace.inputs.described[count:], trace.inputs.data[count:], strict=True)
    } | extras
    registers = {x.name: x.position for x in trace.inputs.described[:count]} | computed
    inputs = read & {*constants, *registers}
    for name, _ in writes.common if writes else ():
        del constants[name]
    if trace.keeps_sizes or fits(lines, inputs):
        parts, text = [], text_of(lines, trace.is_strict) if has_text else Text("", {})
    else:
        parts = parts_of(trace, lines, inputs)
        text = parts[-1].text if len(parts) > 1 else text_of(lines, trace.is_strict)
    guards = [
        *captured.guards,
        *(_same_bytes(trace.inputs.data[at]) for at in trace.inputs.seen if at >= count),
    ]
    arrays = [x for x, _ in captured.arrays]
    return TracedProgram(
        text,
        tuple((name, at) for name, at in registers.items() if name in read),
        {name: value for name, value in constants.items() if name in read},
        formulas.steps(),
        formulas.values[count:],
        result,
        frozenset(at for at in trace.inputs.seen if 0 <= at < count),
        tuple(guards) if captured.is_guarded else None,
        (arrays, first_occurrences(arrays + trace.inputs.data[:count]))
        if captured.compares_identities
        else None,
        writes,
        tuple(parts[:-1]),
        parts[-1].inputs if parts else {},
        trace.has_compiled_loop,
        trace.has_loop_near_try,
    )


def _same_bytes(array: Any) -> CallGuard:
    data = np.asarray(array).tobytes()
    return lambda: np.asarray(array).tobytes() == data
