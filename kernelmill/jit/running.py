"""Running a function on tracers, as often as it takes to find a form that compiles."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from compiler.frontend.extents import extents_in
from kernelmill.errors import JitError
from kernelmill.jit.capture.captured import Captured
from kernelmill.jit.programs.program import (
    Computed,
    Output,
    TracedProgram,
    Writes,
    first_occurrences,
    program_of,
)
from kernelmill.jit.text.number_inputs import LiteralHistory
from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.arguments import mapped, with_tracers
from kernelmill.jit.tracing.hints import Hints
from kernelmill.jit.tracing.memory import USUAL_LAYOUT, layout_of, overlap
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import Tracer

_RESULTS = (int, float, complex, str, bytes, type(None), np.generic, np.ndarray, np.dtype)


def trace_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: dict[str, Any],
    inputs: list[Any],
    literals: LiteralHistory,
    hints: Hints,
    keeps_results: bool = False,
    keeps_sizes: bool = False,
) -> TracedProgram:
    """Trace a call. `inputs` are the arrays and numbers among its arguments.

    With `keeps_sizes` the text is for any inputs: it reads their sizes, or asserts them. With that
    or with `keeps_results`, an argument that is returned is an output like any other.
    """
    first_error = None
    while True:
        trace = Trace(inputs, hints, keeps_sizes)
        captured = Captured(trace)
        outputs: dict[str, Output] = {}
        token = active.set(trace)
        try:
            with trace.tracing.active(), captured.running():
                result = _run(function, args, keywords, inputs, captured, trace)
                returned = {} if keeps_results or keeps_sizes else _arguments(trace, inputs)
                result = mapped(result, functools.partial(_output, trace, outputs, returned))
                writes = _writes(trace, captured, inputs, outputs, keeps_results)
            return program_of(trace, captured, [*outputs], result, writes, literals)
        except JitError as error:
            if not trace.asks_again and not _has_learnt(hints, trace, captured, error):
                raise first_error or error from None
            if (hints.unrolled or not hints.grows_lists) and not trace.asks_again:
                first_error = first_error or error
        finally:
            active.reset(token)


def _has_learnt(hints: Hints, trace: Trace, captured: Captured, error: JitError) -> bool:
    """Change the hints in a way that may avoid the error, if one is left."""
    needed = trace.needed
    needs_number = needed is not None and needed.is_python
    hiding = [site for site, hides_all in trace.hides_values.items() if hides_all or needs_number]
    if captured.has_leaked and captured.has_copied_methods:
        hints.copies_methods = False
    elif "may share its memory" in error.detail and not (hints.knows_layout or trace.keeps_sizes):
        hints.knows_layout = True
    elif trace.has_known_mask and not hints.resolves_masks:
        hints.resolves_masks = True
    elif trace.has_short_loop and needed is not None and not hints.unrolled:
        hints.fuses_short_loops = False
    elif trace.has_growing_list and hints.grows_lists:
        hints.grows_lists = False
    elif needed is not None and hiding:
        hints.unrolled |= dict.fromkeys(hiding, ("Python needs a value that it computes", None))
    else:
        return False
    return True


def _arguments(trace: Trace, inputs: list[Any]) -> dict[str, int]:
    """By its tracer's name, the position of each array among the arguments."""
    positions = {id(x): at for at, x in enumerate(inputs)}
    return {
        x.tracer.name: positions[id(x.array)]
        for x in trace.memory.arrays[::-1]
        if id(x.array) in positions
    }


def _writes(
    trace: Trace, captured: Captured, inputs: list[Any], outputs: dict[str, Output], keeps: bool
) -> Writes | None:
    """Add an output for each of the caller's arrays that has changed."""
    if not (written := trace.memory.written()):
        return None
    given = sum(isinstance(x, np.ndarray) for x in inputs)
    others = [x.array for x in trace.memory.arrays[given:]]
    arrays, results = inputs + others, len(outputs)
    # An array that is passed twice may take either number, as the layout says that both are alike.
    numbers = {id(x): at for at, x in enumerate(arrays)}
    layout = USUAL_LAYOUT if trace.keeps_sizes else layout_of(arrays)
    groups = [[arrays[at] for at, _, _ in group] for group in layout.groups]
    groups = [group for group in groups if any(x.array is y for x in written for y in group)]
    if len(groups) > len(trace.hints.shared):
        trace.hints.shared = groups
        raise trace.again()
    untraced = [x for x, twin in captured.arrays if twin is x and isinstance(x, np.ndarray)]
    targets = {}
    for array, tracer, root, _ in written:
        place = trace.written_at[root]
        if any(overlap(array, x) for x in untraced):
            cause = "this writes to an array that a class reaches too: pass it as an argument only"
            raise trace.error(cause, place)
        with trace.at(place):
            if tracer.traced_shape != array.shape:
                raise trace.error("the shape of the caller's array cannot change: use reshape")
        output = outputs.setdefault(tracer.name, Output(len(outputs), False))
        if output.position < results and keeps:
            output = outputs.setdefault(tracer.copy().name, Output(len(outputs), False))
        targets[numbers[id(array)]] = output.position
    common = tuple(
        (
            trace.inputs.described[position].name,
            tuple(numbers[id(x)] for x in trace.hints.shared[at]),
        )
        for at, (position, _) in trace.memory.common.items()
    )
    return Writes(len(inputs), others, layout, tuple(targets.items()), common, results)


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
    # The arguments become inputs first, so that no captured array takes one of their positions.
    tracers = [
        trace.inputs.add(name, x, trace.inputs.refusal_for(name, x), is_constant=False)
        for name, x in zip(names, inputs, strict=True)
    ]
    tracers = [
        trace.memory.tracer_for(x, tracer) if isinstance(x, np.ndarray) else tracer
        for x, tracer in zip(inputs, tracers, strict=True)
    ]
    rest = iter(tracers)
    values = [
        with_tracers(value, name, lambda _: next(rest), captured.visit) for name, value in given
    ]
    twin = captured.prepared(captured.visit(function, "function"))
    if captured.compares_identities and not trace.keeps_sizes:
        values = _with_one_tracer_each(
            values, [*captured.arrays, *zip(inputs, tracers, strict=True)]
        )
    captured.effects.forbid_changes_to_arguments(
        zip((name for name, _ in given), values, strict=True)
    )
    try:
        result = twin(*values[: len(args)], **dict(zip(keywords, values[len(args) :], strict=True)))
    except Exception as error:
        # NumPy turns some of a tracer's errors into its own, which say less.
        if trace.failure is None or isinstance(error, JitError):
            raise
        raise trace.failure.with_traceback(error.__traceback__) from None
    if trace.failure:
        raise trace.failure
    if changed := captured.effects.forbidden_change():
        raise trace.error(
            f"the function changes {changed}, which it did not make: return the new value"
        )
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


def _output(trace: Trace, outputs: dict[str, Output], arguments: dict[str, int], x: Any) -> Any:
    """What the program's result has for one value that the function returns."""
    x = trace.revived(x)
    if type(x) is not Tracer:
        if not isinstance(x, _RESULTS):
            raise trace.error(
                f"a function under jit returns arrays and numbers, and tuples, "
                f"lists and dicts of those, not a {type(x).__name__}"
            )
        return x
    if x.is_list:
        rows = trace.record(lambda text: f"np.array({text(x)})", None)
        return outputs.setdefault(
            rows.name, Output(len(outputs), x.content.holds_python_numbers, True)
        )
    is_python = x.is_python
    if is_python and x.register is not None:
        return Computed(x.register)
    if trace.has_known_mask and not trace.hints.resolves_masks and extents_in(x.traced_shape):
        trace.hints.resolves_masks = True
        raise trace.again()
    if x.name in arguments:
        return Computed(arguments[x.name])
    if x.traced_shape == () and is_python:
        x = trace.record(lambda text: f"np.array({text(x)})", None)
    return outputs.setdefault(x.name, Output(len(outputs), is_python))
