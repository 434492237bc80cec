"""A function as a text that runs without it, at any size: for `expr`, `export` and `load`."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelmill import wire
from kernelmill.arrays import as_attribute, has_type, is_python_number
from kernelmill.bodies import TensorType
from kernelmill.errors import JitError
from kernelmill.jit.programs.program import Output, TracedProgram
from kernelmill.jit.running import parameter_names, trace_function
from kernelmill.jit.text.lines import literal_text
from kernelmill.jit.text.number_inputs import LiteralHistory
from kernelmill.jit.tracing.arguments import mapped, signature
from kernelmill.jit.tracing.hints import Hints

# A captured array of up to this size is written into the text.
_MOST_WRITTEN = 64
# A function with named sizes is traced twice, with sizes that start from these unremarkable ones.
# If the two texts differ, Python has used a size.
_TRIAL_SIZES = (37, 53)


class Standalone(NamedTuple):
    name: str
    text: str
    inputs: dict[str, TensorType]
    weights: dict[str, Any]
    precision: str | None = None

    def text_without_weights(self) -> str:
        if self.weights:
            raise JitError(
                f"the function needs the arrays {', '.join(self.weights)}, which only a model "
                "can hold: write mill.export(mill.load(function, inputs=...))"
            )
        return self.text


def traced_for_any_size(
    function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[TracedProgram, list[Any]]:
    """The program of a trace that keeps its sizes, and that program's registers."""
    values: list[Any] = []
    for x in (*args, *keywords.values()):
        signature(x, values)
    program = trace_function(
        function, args, keywords, values, LiteralHistory(), Hints(), keeps_sizes=True
    )
    return program, values + program.registers


def standalone(function: Callable[..., Any], given: Any, dtype: object, shape: Any) -> Standalone:
    """An argument that is given as a type or an example array is an input. Others are fixed."""
    if not isinstance(given, Mapping):
        given = dict(zip(parameter_names(function), given, strict=False))
    inputs = {name: _declared(x, dtype, shape) for name, x in given.items() if has_type(x)}
    bound = functools.partial(function, **{k: x for k, x in given.items() if k not in inputs})
    sizes = [x for declared in inputs.values() for x in declared.shape or ()]
    varying = sorted({x or "a size" for x in sizes if isinstance(x, str | None)})
    (text, weights), *others = (
        _written(bound, _examples(inputs, first)) for first in _TRIAL_SIZES[: 1 + bool(varying)]
    )
    if any(other != text for other, _ in others):
        raise JitError(
            "the function hands a size that varies to Python, as int(n) or a comprehension "
            f"over an array does: give {' or '.join(varying)} as a number, or compute with the size"
        )
    name = getattr(function, "__name__", "")
    return Standalone(name if name.isidentifier() else "function", text, inputs, weights)


def _declared(x: Any, dtype: object, shape: Any) -> TensorType:
    shape = shape if x.shape is None else x.shape
    if shape is None:
        raise JitError("a function is traced for shapes: give each input one, such as ('N', 3)")
    sizes = [shape] if isinstance(shape, int | str) else shape
    dtype = x.dtype if x.dtype is not None else "float32" if dtype is None else dtype
    return TensorType(as_attribute(dtype), tuple(sizes))


def _examples(inputs: dict[str, TensorType], first: int) -> dict[str, Any]:
    """Arrays that take no memory, in which each named size has a value of its own."""
    numbers, named = itertools.count(first, 2), dict[str, int]()

    def size_of(x: int | str | None) -> int:
        if x is None:
            return next(numbers)
        return named.setdefault(x, next(numbers)) if isinstance(x, str) else x

    return {
        name: np.broadcast_to(
            np.zeros((), wire.numpy_dtype(x.dtype)), [*map(size_of, x.shape or ())]
        )
        for name, x in inputs.items()
    }


def _written(function: Callable[..., Any], examples: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text, which reads the inputs by their own names, and the weights that it needs."""
    program, registers = traced_for_any_size(function, (), examples)
    results: list[Any] = []
    if program.result is not None or not program.writes:
        mapped(program.result, results.append)
    positions = [x.position if type(x) is Output else None for x in results]
    if not (results or program.writes) or positions != [*range(len(results))]:
        raise JitError("each result must be computed from the inputs, and be returned once")
    names, lines, weights = [*examples], [], {}
    constants = dict(program.constants)
    for name, at in program.arguments:
        if at >= len(names):
            constants[name] = registers[at]
        elif name != names[at]:
            lines.append(f"{name} = {names[at]}")
    for name, x in constants.items():
        if is_python_number(x):
            lines.append(f"{name} = {literal_text(x)}")
        elif (array := np.asarray(x)).size <= _MOST_WRITTEN:
            items = ", ".join(map(literal_text, array.ravel().tolist()))
            lines.append(f"{name} = np.array([{items}], np.{array.dtype}).reshape({array.shape})")
        else:
            weights[name] = array
    return "\n".join([*lines, program.text.expr]), weights
