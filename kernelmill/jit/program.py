"""What a finished trace leaves for later calls: a text, its inputs, and the form of its result."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from compiler.request import Limits
from kernelmill.errors import JitError
from kernelmill.jit.arguments import mapped, with_tracers
from kernelmill.jit.captured import Captured, Guard
from kernelmill.jit.formulas import Step
from kernelmill.jit.lines import (
    Block,
    Line,
    Literal,
    lines_in,
    names_read,
    text_of,
    with_slots,
    without_dead_lines,
)
from kernelmill.jit.rolling import Roller
from kernelmill.jit.tables import Tables
from kernelmill.jit.trace import Trace, active
from kernelmill.jit.tracer import Tracer

_WRITES_ARGUMENT = "this writes to the argument {0}, and jit never changes one: write to {0}.copy()"
_MOST_REMEMBERED_FORMS = 64
_RESULTS = (int, float, complex, str, bytes, type(None), np.generic, np.ndarray, np.dtype)


@dataclass(frozen=True)
class Output:
    position: int
    is_python: bool


@dataclass(frozen=True)
class Computed:
    """A result that Python has, without the text."""

    register: int


class Program(NamedTuple):
    text: str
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


def first_occurrences(inputs: list[Any]) -> list[int]:
    """For each array, the position at which the same object first stands."""
    firsts: dict[int, int] = {}
    return [
        firsts.setdefault(id(x), at) if isinstance(x, np.ndarray) else at
        for at, x in enumerate(inputs)
    ]


class Literals:
    """Turns a number that has differed between traces into an input, so that it compiles once."""

    def __init__(self) -> None:
        self._steady: dict[tuple[str, ...], list[str | None]] = {}

    def lifted(self, block: Block, room: int, add: Callable[[Any], str]) -> Block:
        lines = list(lines_in(block))
        form = tuple(line.template for line in lines)
        numbers = [repr(x.value) for line in lines for x in line.slots if _is_operand(x)]
        before = self._steady.get(form, numbers)
        steady = [x if x == y else None for x, y in itertools.zip_longest(numbers, before)][
            : len(numbers)
        ]
        if len(self._steady) >= _MOST_REMEMBERED_FORMS:
            self._steady.clear()
        self._steady[form] = steady
        if not 0 < steady.count(None) <= room:
            return block
        flags = iter(steady)
        return with_slots(
            block, lambda x: add(x.value) if _is_operand(x) and next(flags) is None else x
        )


def _is_operand(slot: object) -> TypeGuard[Literal]:
    return isinstance(slot, Literal) and slot.is_operand


def trace_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: dict[str, Any],
    inputs: list[Any],
    literals: Literals,
    keeps_sizes: bool = False,
) -> Program:
    """`inputs` are the arrays and numbers among the arguments.

    With `keeps_sizes` the text is for any inputs: it reads their sizes, or asserts them.
    """
    for resolves_masks in (False, True):
        trace = Trace(inputs, resolves_masks, keeps_sizes)
        captured = Captured(trace)
        outputs: dict[str, Output] = {}
        token = active.set(trace)
        try:
            with trace.tracing.active(), captured.effects():
                result = _run(function, args, keywords, inputs, captured, trace)
                result = mapped(result, functools.partial(_output, trace, outputs))
            break
        except JitError:
            # A mask is better left a mask, as its value may then change. Some uses need its count.
            if resolves_masks or not trace.has_known_mask:
                raise
        finally:
            active.reset(token)
    extras: dict[str, Any] = {}

    def add(wish: str, value: Any) -> str:
        extras[name := trace.new_name(wish)] = value
        return name

    last = Line(
        (),
        f"({', '.join(f'{{{at}}}' for at in range(len(outputs)))})",
        tuple(outputs),
        changes=True,
    )
    lines = without_dead_lines([*trace.needed_lines(), last])
    formulas = trace.formulas
    tables = Tables(formulas, trace.new_name)
    block = Roller(tables).rolled(lines)
    used = {x.name for x in trace.inputs}.intersection(names_read(block))
    block = tables.with_inputs(block, Limits().operands - len(used))
    used |= tables.registers.keys()
    block = literals.lifted(block, Limits().operands - len(used), functools.partial(add, "number"))
    read = set(names_read(block))
    count = len(inputs)
    constants = {
        x.name: data for x, data in zip(trace.inputs[count:], trace.data[count:], strict=True)
    } | extras
    registers = {x.name: x.position for x in trace.inputs[:count]} | tables.registers
    guards = [*captured.guards, *(_holds(trace.data[at]) for at in trace.seen if at >= count)]
    arrays = [x for x, _ in captured.arrays]
    return Program(
        text_of(block) if outputs else "",
        tuple((name, at) for name, at in registers.items() if name in read),
        {name: value for name, value in constants.items() if name in read},
        formulas.steps(),
        formulas.values[count:],
        result,
        frozenset(at for at in trace.seen if 0 <= at < count),
        tuple(guards) if captured.is_guarded else None,
        (arrays, first_occurrences(arrays + inputs)) if captured.compares_identities else None,
    )


def _run(
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: dict[str, Any],
    inputs: list[Any],
    captured: Captured,
    trace: Trace,
) -> Any:
    given = [*zip(parameter_names(function), args, strict=False), *keywords.items()]
    names: list[str] = []
    for name, value in given:
        with_tracers(value, name, names.append, lambda x, _: x)
    # The arguments are the first inputs, whatever is captured among them.
    tracers = [
        trace.input(name, x, _WRITES_ARGUMENT.format(name), is_constant=False)
        for name, x in zip(names, inputs, strict=True)
    ]
    rest = iter(tracers)
    values = [
        with_tracers(value, name, lambda _: next(rest), captured.visit) for name, value in given
    ]
    twin = captured.visit(function, "function")
    if captured.compares_identities and not trace.keeps_sizes:
        values = _with_one_tracer_each(
            values, [*captured.arrays, *zip(inputs, tracers, strict=True)]
        )
    captured.forbid_changes(zip((name for name, _ in given), values, strict=True))
    try:
        result = twin(*values[: len(args)], **dict(zip(keywords, values[len(args) :], strict=True)))
    except Exception as error:
        # NumPy turns some of a tracer's errors into its own, which say less.
        if trace.failure is None or isinstance(error, JitError):
            raise
        raise trace.failure.with_traceback(error.__traceback__) from None
    if trace.failure:
        raise trace.failure
    captured.check_unchanged()
    return result


def _with_one_tracer_each(values: list[Any], pairs: list[tuple[Any, Any]]) -> list[Any]:
    """The arguments, in which an array that occurs twice has the same stand-in both times."""
    firsts = first_occurrences([array for array, _ in pairs])
    same = {id(x): pairs[at][1] for (_, x), at in zip(pairs, firsts, strict=True)}
    return [mapped(value, lambda x: same.get(id(x), x)) for value in values]


def parameter_names(function: Callable[..., Any]) -> Iterator[str]:
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return itertools.chain(names, (f"arg{at}" for at in itertools.count(len(names))))


def _output(trace: Trace, outputs: dict[str, Output], x: Any) -> Any:
    x = trace.revived(x)
    if type(x) is not Tracer:
        if not isinstance(x, _RESULTS):
            raise trace.error(
                f"a function under jit returns arrays and numbers, and tuples, "
                f"lists and dicts of those, not a {type(x).__name__}"
            )
        return x
    is_python = x.is_python
    if is_python and x.register is not None:
        return Computed(x.register)
    if x.traced_shape == () and is_python:
        x = trace.record(lambda text: f"np.array({text(x)})", None)
    return outputs.setdefault(x.name, Output(len(outputs), is_python))


def _holds(array: Any) -> Guard:
    data = np.asarray(array).tobytes()
    return lambda: np.asarray(array).tobytes() == data
