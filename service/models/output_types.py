"""A model's outputs' dtypes and shapes, with their named sizes, as trial plans find them."""

from collections.abc import Sequence

from compiler.errors import ProgramError, SizesRefused, quoted
from compiler.float_mode import in_default_float_mode
from compiler.frontend.model import ModelDefinition, Size, TensorSpec
from compiler.ir.sizes import Symbolic, hint_of, is_from_data
from compiler.plan import Tensor
from compiler.request import Limits, Operand
from service.models.trial_plans import Formulas, Sizes, TrialPlanner, trial_sizes


@in_default_float_mode
def checked_outputs(
    definition: ModelDefinition, weights: Sequence[Operand], limits: Limits, example: Sizes
) -> tuple[TensorSpec, ...]:
    """Plan the model, which refuses what cannot be compiled, and give its outputs with types."""
    names = [*(spec.name for spec in definition.inputs), *definition.weights]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ProgramError(f"{quoted(twice)} names two inputs, or both an input and a weight")
    planner, outputs, failures = TrialPlanner(definition, weights, limits), definition.outputs, []
    for sizes in trial_sizes(planner, example):
        try:
            found = planner.outputs(sizes)
            break
        except ProgramError as error:
            failures.append(error)
    else:
        # The failure may lie in a guessed value alone, such as the shape for a reshape.
        # Or the program takes only sizes that we did not try.
        may_be_sound = planner.has_guessed or all(isinstance(x, SizesRefused) for x in failures)
        may_be_sound |= len(set(map(str, failures))) > 1  # Each error is about the sizes tried.
        if may_be_sound and all(spec.dtype and spec.shape is not None for spec in outputs):
            return outputs
        raise min(failures, key=lambda error: isinstance(error, SizesRefused))
    if len(outputs) != len(found):  # One name or call stood for a tuple.
        outputs = tuple(TensorSpec(f"output{position}") for position in range(len(found)))
    if all(map(_is_settled, outputs, found)):
        pairs = zip(outputs, found, strict=True)
        return tuple(TensorSpec(spec.name, x.dtype.name, x.known_shape) for spec, x in pairs)
    ranks = [len(x.shape or ()) for x in found]
    is_declared = planner.has_guessed and all(spec.shape is not None for spec in outputs)
    formulas = planner.at(sizes, guess=1) if is_declared else planner.formulas(sizes)
    seen = [x for x in formulas if list(map(len, x.shapes)) == ranks]
    return tuple(
        _inferred(spec._replace(dtype=x.dtype.name), at, seen, planner.has_guessed)
        for at, (spec, x) in enumerate(zip(outputs, found, strict=True))
    )


def _is_settled(spec: TensorSpec, found: Tensor) -> bool:
    """Whether each size is from data, or is the number that the file gives, as a detector's are."""
    shape = found.known_shape or ()
    if not found.varying or spec.shape is None or len(spec.shape) != len(shape):
        return False
    return all(size in (None, given) for size, given in zip(shape, spec.shape, strict=True))


def _inferred(
    spec: TensorSpec, position: int, seen: Sequence[Formulas], has_guessed: bool
) -> TensorSpec:
    """An output's type, in which an axis has a name or a number if it has it in every region."""
    if not seen:
        return spec
    if spec.shape is not None and has_guessed:
        found = seen[-1].shapes[position]
        if len(found) != len(spec.shape):
            return spec
        declared_sizes = zip(spec.shape, found, strict=True)
        return spec._replace(
            shape=tuple(None if b is None or is_from_data(b) else a for a, b in declared_sizes)
        )
    # What held for one guess at an input's values may not hold for another.
    is_sure = not has_guessed or any(x.guess != 1 for x in seen)
    if any(x.is_pinned for x in seen):
        is_sure &= all(len({hint_of(x.sizes[n]) for x in seen}) > 1 for n in seen[0].sizes)
    names = [name for name in seen[0].sizes if "[" not in name]
    shape: list[Size] = []
    for axis, sizes in enumerate(zip(*(x.shapes[position] for x in seen), strict=True)):
        declared = spec.shape[axis] if spec.shape and axis < len(spec.shape) else None
        pairs = list(zip(sizes, seen, strict=True))
        if any(size is None for size in sizes):
            shape.append(None)
            continue
        followed = [n for n in names if all(_is_equal(size, x.sizes[n]) for size, x in pairs)]
        if followed:
            shape.append(declared if declared in followed else followed[0])
        elif all(not isinstance(size, Symbolic) and size == sizes[0] for size in sizes):
            shape.append(sizes[0] if is_sure else declared)
        else:
            is_own_name = isinstance(declared, str) and declared not in seen[0].sizes
            shape.append(declared if is_own_name else None)
    return spec._replace(shape=tuple(shape))


def _is_equal(size: int, other: int) -> bool:
    """Whether they are equal all over their region: by formula, or because a guard says so."""
    difference = size - other
    if not isinstance(difference, Symbolic):
        return difference == 0
    return any(difference.trace.proves(x, "==") for x in (difference, -difference))  # type: ignore[arg-type]
