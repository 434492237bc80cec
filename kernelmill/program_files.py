"""Each kind of program that `load` takes, as a file in a format that a service reads."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# The version of StableHLO in the oldest jaxlib that the `stablehlo` extra allows.
_OLDEST_STABLEHLO = "1.17.0"

PathLike = str | os.PathLike[str]
# Weights are files, or arrays by name.
Weights = PathLike | Sequence[PathLike] | Mapping[str, object]
# Inputs are declared by name, each as a TensorType or an example array, or as the API lists them.
DeclaredInputs = Mapping[str, Any] | Sequence[Mapping[str, Any]]
# It gives a path for a file of this name, which lasts as long as the model is being loaded.
Temporary = Callable[[str], Path]


class ProgramFile(NamedTuple):
    path: Path
    weights: Weights | None
    inputs: DeclaredInputs | None
    precision: str | None = None


def program_file(
    program: object, weights: Weights | None, inputs: DeclaredInputs | None, temporary: Temporary
) -> ProgramFile:
    """The program's file, with the weights and inputs that it brings, or else those given."""
    if hasattr(program, "standalone"):  # A function under `jit`.
        if weights:
            raise TypeError("a function's weights are the arrays that it captures: give none")
        alone = program.standalone(inputs or {})
        (path := temporary(f"{alone.name}.py")).write_text(alone.text, "utf-8")
        return ProgramFile(path, alone.weights, alone.inputs, alone.precision)
    if _is_from_pytorch(program, "ExportedProgram"):
        from kernelmill.pytorch.exported import model_of

        if weights or inputs:
            raise TypeError("an ExportedProgram has its weights and its inputs: give neither")
        text, weights, inputs = model_of(program)
        (path := temporary("model.py")).write_text(text, "utf-8")
        return ProgramFile(path, weights, inputs)
    return ProgramFile(_as_file(program, temporary), weights, inputs)


def _is_from_pytorch(program: object, name: str) -> bool:
    """Whether it is of PyTorch's class of that name. PyTorch need not be imported to tell."""
    kinds = type(program).__mro__
    return any(x.__name__ == name and x.__module__.startswith("torch.") for x in kinds)


def _as_file(program: Any, temporary: Temporary) -> Path:
    """The file of a program whose weights and inputs are left as the caller gave them."""
    if isinstance(program, str | os.PathLike):
        if (path := Path(os.path.expanduser(program))).suffix == ".pt2":
            raise TypeError(f"PyTorch must open that file: load(torch.export.load({path.name!r}))")
        return path
    if hasattr(program, "SerializeToString"):  # An onnx.ModelProto.
        (path := temporary("model.onnx")).write_bytes(program.SerializeToString())
    elif hasattr(program, "mlir_module_serialized"):  # A jax.export.Exported.
        (path := temporary("model.mlirbc")).write_bytes(_serialised(program))
    elif _is_from_pytorch(program, "ONNXProgram"):
        program.save(path := temporary("model.onnx"), external_data=True)
    elif _is_from_pytorch(program, "Module"):
        raise TypeError(
            "a module does not say what inputs it takes, so export it with examples of them: "
            'mill.load(torch.export.export(module.eval(), (x,)), name="model")'
        )
    else:
        raise TypeError(
            "a model's program is a file's path, an onnx.ModelProto, a jax.export.Exported, or "
            f"PyTorch's ExportedProgram or ONNXProgram, not {type(program).__name__}"
        )
    return path


def _serialised(exported: Any) -> bytes:
    """An exported function's module, with the unused arguments that JAX leaves out put back."""
    if len(exported.module_kept_var_idx) < len(exported.in_avals):
        import jax

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals]
        args, kwargs = jax.tree.unflatten(exported.in_tree, shapes)
        whole = jax.jit(exported.call, keep_unused=True)
        exported = jax.export.export(whole, platforms=exported.platforms)(*args, **kwargs)
    return _for_older_readers(bytes(exported.mlir_module_serialized))


def _for_older_readers(artifact: bytes) -> bytes:
    """The module in a version that a service's older jaxlib can read, if its ops allow that."""
    from jax.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    # An older JAX cannot write that version, and has no need to.
    with contextlib.suppress(ValueError, TypeError), mlir.make_ir_context() as context:
        context.attach_diagnostic_handler(lambda _: True)
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        return bytes(stablehlo.serialize_portable_artifact(module, _OLDEST_STABLEHLO, True))
    return artifact
