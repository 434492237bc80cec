"""The example sizes at which a model is compiled before anyone calls it."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler import pipeline
from compiler.errors import LimitError, ProgramError, ValuesNeeded, quoted
from compiler.frontend.model import TensorSpec
from compiler.request import HOST, Limits, Operand, Request, Shape
from compiler.stopping import stopped_by
from kernelmill.wire import numpy_dtype
from service.executor.executor import Executor
from service.models.model import Model
from service.models.signature import Example, checked_shape, leading_names, operand_for
from service.system.deadline import Deadline

MOST_EXAMPLES = 64
_MOST_ELEMENTS = 2**28

_FORMS = 'as in [{"x": [1, 128]}], or by named sizes, as in [{"batch": 1, "length": 128}]'


def parse_examples(text: str | bytes, inputs: Sequence[TensorSpec]) -> tuple[Example, ...]:
    """Each example's shapes, from a JSON list in which each gives shapes or named sizes."""
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, list) or not all(isinstance(x, list | dict) for x in given):
        raise ProgramError(f'"warm" must be a JSON list of examples, {_FORMS}')
    if len(given) > MOST_EXAMPLES:
        raise LimitError(f'"warm" is over the limit of {MOST_EXAMPLES} examples')
    try:
        return tuple(dict.fromkeys(_example(one, inputs) for one in given))
    except ProgramError as error:
        raise type(error)(f'in "warm", {error}') from None


def calls(model: Model, examples: Sequence[Example]) -> Iterator[tuple[Request, list[Any]]]:
    """A request for each example, with inputs of ones.

    A batch of 1 has a plan of its own, so it is also tried as 2, which stands for larger batches.
    """
    inputs, batches = model.signature.inputs, leading_names(model.signature.inputs)

    def doubled(spec: TensorSpec, shape: Shape) -> Shape:
        names = operand_for(spec, shape).size_names or [None] * len(shape)
        return tuple(
            2 if x == 1 and name in batches else x for x, name in zip(shape, names, strict=True)
        )

    larger = [tuple(map(doubled, inputs, example)) for example in examples]
    for example in dict.fromkeys([*examples, *larger]):
        arrays = [
            np.ones(x, numpy_dtype(spec.dtype or ""))
            for spec, x in zip(inputs, example, strict=True)
        ]
        yield model.request([Operand(shape=x) for x in example]), [*arrays, *model.own_values()]


def usual_example(inputs: Sequence[TensorSpec]) -> Example:
    """The example for a model that has none: one row, of a middling length."""
    batches = leading_names(inputs)

    def shape(spec: TensorSpec) -> Shape:
        pairs = itertools.zip_longest(spec.shape or (), operand_for(spec, ()).size_names)
        return tuple(x if isinstance(x, int) else 1 if name in batches else 64 for x, name in pairs)

    return tuple(map(shape, inputs))


def run_examples(executor: Executor, model: Model, examples: Sequence[Example]) -> None:
    """Run them on every device. Their made-up data may be refused, but only after compiling."""
    for (request, values), device in itertools.product(calls(model, examples), executor.weights):
        with contextlib.suppress(ProgramError):
            executor.execute(request, values, device)


def check_examples(
    model: Model, examples: Sequence[Example], limits: Limits, deadline: Deadline
) -> None:
    """Refuse sizes that the model does not take. Their templates then serve its warming."""
    for example in examples:
        try:
            with stopped_by(deadline.check), contextlib.suppress(ValuesNeeded):
                pipeline.plan(model.request([Operand(shape=x) for x in example]), HOST, limits)
        except ProgramError as error:
            shapes = quoted([list(shape) for shape in example], 200)
            raise ProgramError(f'in "warm", the shapes {shapes} are refused: {error}') from None


def _example(given: list[Any] | dict[str, Any], inputs: Sequence[TensorSpec]) -> Example:
    shapes, sizes = _by_name(given, inputs)
    names = {name for spec in inputs for name in spec.shape or () if isinstance(name, str)}
    if unknown := (shapes.keys() - {x.name for x in inputs}) | (sizes.keys() - names):
        known = [*(x.name for x in inputs), *sorted(names)]
        raise ProgramError(f"{quoted(min(unknown))} is none of {quoted(known, 200)}")
    bound = {name: (size, "") for name, size in sizes.items()}
    for spec in inputs:
        if spec.name in shapes:
            checked_shape(spec, Operand(shape=shapes[spec.name]), None, bound)
    example = []
    for spec in inputs:
        # An input that is left out takes the sizes that the others have given its names.
        own = [bound.get(x, [None])[0] if isinstance(x, str) else x for x in spec.shape or ()]
        default = None if None in own else tuple(map(int, own))  # type: ignore[arg-type]
        example.append(checked_shape(spec, Operand(shape=shapes.get(spec.name)), default, bound))
    if sum(map(math.prod, example)) > _MOST_ELEMENTS:
        raise LimitError(f"an example is over the limit of {_MOST_ELEMENTS:,} elements")
    return tuple(example)


def _by_name(
    given: list[Any] | Mapping[str, Any], inputs: Sequence[TensorSpec]
) -> tuple[dict[str, Shape], dict[str, int]]:
    """The inputs' shapes, and the named sizes."""
    if isinstance(given, list) and all(map(_is_size, given)):
        varying = [x.name for x in inputs if not all(isinstance(n, int) for n in x.shape or ())]
        given = dict.fromkeys(varying or [x.name for x in inputs], given)
    elif isinstance(given, list):
        if len(given) != len(inputs):
            raise ProgramError(f"an example has {len(given)} shapes for {len(inputs)} inputs")
        given = {spec.name: shape for spec, shape in zip(inputs, given, strict=True)}
    shapes = {name: x for name, x in given.items() if not _is_size(x)}
    for shape in shapes.values():
        if not (isinstance(shape, list) and all(map(_is_size, shape))):
            raise ProgramError(f"{quoted(shape)} is no shape: write examples {_FORMS}")
    sizes = {name: x for name, x in given.items() if name not in shapes}
    return {name: tuple(shape) for name, shape in shapes.items()}, sizes


def _is_size(x: object) -> bool:
    return type(x) is int and x >= 0
