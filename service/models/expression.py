"""An expression as a model: each name in it is a declared input or a weight."""

import re
import unicodedata

from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.model import ModelDefinition, TensorSpec, WeightFiles
from compiler.frontend.operands import input_names, output_names
from compiler.request import Limits, Program

# A computed key, as in weights[f"layer.{i}.bias"], may read any weight.
_COMPUTED_KEY = re.compile(r"""\bweights\s*\[(?!\s*(["'])[^"']*\1\s*\])""")


def import_expression(
    source: memoryview, files: WeightFiles, declared: tuple[TensorSpec, ...] | None, limits: Limits
) -> ModelDefinition:
    files.check_only_arrays("an expression's")
    if len(source) > limits.expression_bytes:
        raise LimitError(f"the expression is over the limit of {limits.expression_bytes:,} bytes")
    try:
        program = Program(expr=str(source, "utf-8-sig"), is_model=True)
    except UnicodeDecodeError:
        raise ProgramError("the program is not UTF-8 text; save it as UTF-8") from None
    inputs = declared or ()
    read = input_names(program, limits)
    wanted = set(map(_as_python_reads, input_names(program, limits, optional=True)))
    files.check_not_left_out(wanted - {spec.name for spec in inputs})
    reads_any = _COMPUTED_KEY.search(program.expr or "")
    weights = {
        name: array
        for name, array in files.arrays.items()
        if reads_any or _as_python_reads(name) in wanted
    }
    known = {_as_python_reads(name) for name in (*weights, *(spec.name for spec in inputs))}
    if missing := [name for name in read if _as_python_reads(name) not in known]:
        raise ProgramError(
            f'the program reads {quoted(missing, 200)}: declare each in "inputs", or send it as a '
            f"weight; the weights are {quoted(list(files.arrays), 200)}"
        )
    names = output_names(program, limits)
    taken = [*names, *(f"output{position}" for position, name in enumerate(names) if not name)]
    outputs = [
        TensorSpec(name if name and taken.count(name) == 1 else f"output{position}")
        for position, name in enumerate(names)
    ]
    return ModelDefinition(program, inputs, tuple(outputs), weights)


def _as_python_reads(name: str) -> str:
    return unicodedata.normalize("NFKC", name)
