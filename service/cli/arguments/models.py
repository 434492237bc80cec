"""A model as a command's PROGRAM: a model's file, or model:NAME for one that a service stores."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import quoted
from kernelmill.arrays import Number
from kernelmill.bodies import TensorType, named
from kernelmill.errors import KernelmillError
from kernelmill.models import Model
from service.cli.arguments import array_files
from service.cli.arguments.programs import ReadValue, read_call
from service.errors import UsageError
from service.models.formats import is_program_file

if TYPE_CHECKING:
    from kernelmill import Client
    from service.cli.in_process import LocalMill

_STORED = "model:"


@contextlib.contextmanager
def open_call(
    mill: "Client | LocalMill",
    program: str,
    words: list[str],
    weights: Sequence[Path],
    defaults: TensorType,
    read_value: ReadValue,
) -> Iterator[tuple[str | Model, Any, dict[str, object]]]:
    """The program, its inputs and its attributes. A model's file is loaded until the block ends."""
    dtype = defaults.dtype
    is_file = is_program_file(program) and not program.startswith("@")
    is_expression = is_file and program.lower().endswith(".py")
    if weights and not is_file:
        raise UsageError("--weights goes with a model's file, such as model.py")
    if program.startswith(_STORED):
        model = mill.model(program.removeprefix(_STORED))
        yield model, _read_inputs(model, words, dtype, read_value), {}
    elif not is_file or (is_expression and not weights):
        yield read_call(f"@{program}" if is_file else program, words, dtype, read_value)
    else:
        # An expression does not state its inputs' types, so they are those that it is given.
        call = read_call(f"@{program}", words, dtype, read_value) if is_expression else None
        declared = _declared(dict(named(call.inputs)), defaults) if call else None
        name = f"temporary-{secrets.token_hex(8)}"
        model = mill.load(program, name=name, weights=weights, inputs=declared)
        try:
            yield model, call.inputs if call else _read_inputs(model, words, dtype, read_value), {}
        finally:
            with contextlib.suppress(KernelmillError):
                model.delete()


def _declared(inputs: dict[Any, Any], defaults: TensorType) -> dict[str, TensorType]:
    """The types of the given inputs. A number takes the dtype of a float array beside it."""
    arrays = [value.dtype for value in inputs.values() if isinstance(value, np.ndarray)]
    floats = next((dtype.name for dtype in arrays if "float" in dtype.name), None)
    dtypes = {
        bool: "bool",
        int: floats or "int32",
        float: floats or "float32",
        complex: "complex64",
    }
    return {
        name: TensorType(defaults.dtype or dtypes[type(value)], ())
        if isinstance(value, Number)
        else _type(name, value, defaults)
        for name, value in inputs.items()
    }


def _type(name: str, value: Any, defaults: TensorType) -> TensorType:
    shape = defaults.shape if value.shape is None else value.shape
    dtype = defaults.dtype if value.dtype is None else value.dtype
    if dtype is None or shape is None:
        raise UsageError(f"a model's input needs a dtype and a shape, as in {name}=float32:8x512")
    return TensorType(dtype, shape)


def _read_inputs(
    model: Model, words: list[str], dtype: str | None, read_value: ReadValue
) -> dict[str, object]:
    """A model's inputs by name.

    A word is NAME=VALUE, an archive of inputs, a file called NAME.npy, or else the next input.
    """
    files = array_files.Reader(dtype)
    given: list[tuple[str, object]] = []
    for word in words:
        name = next((name for name in model.inputs if word.startswith(f"{name}=")), None)
        text = word.removeprefix(f"{name}=") if name else word
        stem = Path(array_files.split_member(text)[0]).stem
        if name is None and array_files.is_archive(text):
            given += files.members(text, model.inputs.__contains__, stem).items()
            continue
        unfilled = [one for one in model.inputs if one not in dict(given)]
        if name is None and (not unfilled or ("=" in word and not os.path.exists(word))):
            raise UsageError(f"{quoted(word)} is none of the model's inputs, {list(model.inputs)}")
        name = name or (stem if stem in model.inputs else unfilled[0])
        if array_files.names_a_file(text):
            given.append((name, files.array(text, name)))
        else:
            given.append((name, read_value(text, name, model.inputs[name].dtype)))
    if len(dict(given)) < len(given):
        names = [name for name, _ in given]
        raise UsageError(f"{max(names, key=names.count)!r} is given twice")
    return dict(given)


def arranged(model: Model, inputs: Any) -> dict[str, Any]:
    try:
        return model.arrange(inputs)
    except TypeError:
        wanted = " ".join(f"{name}=VALUE" for name in model.inputs)
        raise UsageError(f"the model takes {wanted or 'no inputs'}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None
