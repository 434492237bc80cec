"""A StableHLO file as a model: its entry function's signature, its program and its weights."""

import re
from collections.abc import Sequence
from typing import Any

from compiler.errors import ProgramError, quoted
from compiler.float_mode import in_default_float_mode
from compiler.frontend.model import Array, ModelDefinition, Size, TensorSpec, WeightFiles
from compiler.frontend.stablehlo import mlir
from compiler.frontend.stablehlo.module import Block, Module, Type
from compiler.frontend.stablehlo.reader import ModuleReader
from compiler.request import Limits, Program

# With symbolic sizes, JAX's entry function checks them and then calls this one with their values.
_JAX_INNER_ENTRY = "_wrapped_jax_export_main"


@in_default_float_mode
def import_stablehlo(
    source: memoryview, files: WeightFiles, declared: tuple[TensorSpec, ...] | None, limits: Limits
) -> ModelDefinition:
    files.check_only_arrays("a StableHLO module's")
    module = mlir.parse(bytes(source))
    functions = _functions(module)
    entry = _entry(functions)
    # A module for several platforms takes the platform's index first. Any index gives the same.
    skipped = int(_global_constant_names(functions[entry])[:1] == ["_platform_index"])
    count = len(_parameters(functions[entry])) - skipped
    reader = ModuleReader(functions, count, limits.for_models())
    reader.read(entry)
    parameters = _inputs(functions, entry, reader.blocks[entry], skipped)
    weights = _bound_weights(parameters, files)
    inputs = [spec for spec in parameters if spec.name not in weights]
    positions = {name: at for at, name in enumerate([*(x.name for x in inputs), *weights])}
    arguments = [*[None] * skipped, *(positions[spec.name] for spec in parameters)]
    weights |= {f"constant:{number}": array for number, array in enumerate(reader.weights)}
    return ModelDefinition(
        Program.imported("stablehlo", Module(entry, arguments, reader.blocks).as_text()),
        tuple(inputs) if declared is None else _checked_declaration(declared, inputs),
        _outputs(functions[entry]),
        weights,
    )


def _functions(module: Any) -> dict[str, Any]:
    ops = [view.operation for view in module.body.operations]
    defined = [op for op in ops if op.name == "func.func" and len(op.regions[0].blocks)]
    return {mlir.plain(op.attributes["sym_name"]): op for op in defined}


def _entry(functions: dict[str, Any]) -> str:
    public = [
        name for name, op in functions.items() if _attribute(op, "sym_visibility") != "private"
    ]
    if "main" not in functions and len(public) != 1:
        raise ProgramError(
            "the module must have a function called main, or just one public function, "
            f"but has {quoted(public, 200)}"
        )
    return "main" if "main" in functions else public[0]


def _attribute(op: Any, key: str) -> Any:
    return mlir.plain(op.attributes[key]) if key in op.attributes else None


def _parameters(function: Any) -> list[Any]:
    return list(function.regions[0].blocks[0].arguments)


def _attribute_of_each(function: Any, table: str, key: str) -> list[str | None]:
    """An attribute of each parameter or result, from the function's `arg_attrs` or `res_attrs`."""
    entries = function.attributes[table] if table in function.attributes else ()  # noqa: SIM401
    return [str(mlir.plain(entry[key])) if key in entry else None for entry in entries]


def _global_constant_names(function: Any) -> list[str | None]:
    return _attribute_of_each(function, "arg_attrs", "jax.global_constant")


def _inputs(functions: dict[str, Any], entry: str, block: Block, skipped: int) -> list[TensorSpec]:
    parameters = _parameters(functions[entry])[skipped:]
    inner = functions.get(_JAX_INNER_ENTRY, functions[entry])
    hints = [mlir.name_of(x) for x in _parameters(inner)[::-1][: len(parameters)]][::-1]
    names = _names(hints, len(parameters), "input")
    size_names = _size_names(block, _global_constant_names(inner))
    specs = []
    for name, parameter, number in zip(names, parameters, block.parameters[skipped:], strict=True):
        if (type := mlir.type_of(parameter)) is None:
            raise ProgramError(f"input {quoted(name)} is a tuple: pass its tensors one by one")
        shape = [size_names.get((number, i)) if n is None else n for i, n in enumerate(type.shape)]
        specs.append(TensorSpec(name, type.name, tuple(shape)))
    return specs


def _size_names(entry: Block, names: Sequence[str | None]) -> dict[tuple[int, int], str]:
    """JAX's names for dynamic sizes, by parameter and axis. A size that is a formula has none."""
    axes: dict[int, tuple[int, int]] = {}
    compared: dict[int, list[int]] = {}
    equal: list[list[int]] = []
    found: dict[tuple[int, int], str] = {}
    for op in entry.operations:
        if op.name == "stablehlo.get_dimension_size":
            axes[op.results[0]] = op.operands[0], op.attributes["dimension"]
        elif op.name == "stablehlo.convert" and op.operands[0] in axes:
            axes[op.results[0]] = axes[op.operands[0]]
        elif op.attributes.get("comparison_direction") == "EQ" and axes.keys() >= {*op.operands}:
            compared[op.results[0]] = op.operands
        elif op.name == "@shape_assertion":
            equal += [compared[x] for x in op.operands[:1] if x in compared]
        elif op.regions == [_JAX_INNER_ENTRY]:
            pairs = zip(op.operands, names, strict=False)
            found = {axes[x]: name for x, name in pairs if name and x in axes}
    return found | {axes[x]: found[axes[y]] for x, y in equal if axes[y] in found}


def _outputs(function: Any) -> tuple[TensorSpec, ...]:
    pending = list(function.regions[0].blocks[0].operations[-1].operands)[::-1]
    types: list[Type] = []
    while pending:
        if type := mlir.type_of(value := pending.pop()):
            types.append(type)
        elif getattr(value.owner, "name", None) == "stablehlo.tuple" and len(types) < 1000:
            pending += list(value.owner.operands)[::-1]
        else:
            raise ProgramError("the module returns a tuple: return its tensors one by one")
    if not types:
        raise ProgramError("the module's entry function returns nothing")
    paths = _attribute_of_each(function, "res_attrs", "jax.result_info")
    hints = [path.removeprefix("result") if path and "'" in path else None for path in paths]
    shapes: list[tuple[Size, ...]] = [type.shape for type in types]
    names = _names(hints, len(types), "output")
    return tuple(map(TensorSpec, names, [type.name for type in types], shapes))


def _names(paths: Sequence[str | None], count: int, stem: str) -> list[str]:
    """Names from paths into a JAX tree, so that params['w'][0] becomes params.w.0.

    Unless that gives distinct names, they are all the stem and a number.
    """
    numbered = [f"{stem}{position}" for position in range(count)]
    words = [".".join(re.findall(r"\w+", path or "", re.ASCII))[:200] for path in paths]
    names = [word or other for word, other in zip(words, numbered, strict=False)]
    return names if len(set(names)) == count == len(paths) else numbered


def _bound_weights(parameters: list[TensorSpec], files: WeightFiles) -> dict[str, Array]:
    """The weights that were sent, each of which takes the place of the parameter of its name."""
    specs = {spec.name: spec for spec in parameters}
    files.check_not_left_out(specs)
    for name, array in files.arrays.items():
        if name not in specs:
            raise ProgramError(
                f"the weight {quoted(name)} is none of the module's inputs, "
                f"{quoted(list(specs), 200)}"
            )
        _check_fits(TensorSpec(name, array.dtype.name, array.shape), specs[name])
    return dict(files.arrays)


def _checked_declaration(
    declared: tuple[TensorSpec, ...], inputs: list[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """Declared inputs rename the module's, in order, and may name or fix its dynamic sizes."""
    if len(declared) != len(inputs):
        raise ProgramError(f"the module has {len(inputs)} inputs, but {len(declared)} are declared")
    names = [spec.name for spec in inputs]
    if sorted(spec.name for spec in declared) == sorted(names):
        declared = tuple(sorted(declared, key=lambda spec: names.index(spec.name)))
    for given, own in zip(declared, inputs, strict=True):
        _check_fits(given, own)
    return declared


def _check_fits(given: TensorSpec, own: TensorSpec) -> None:
    shape, wanted = given.shape or (), own.shape or ()
    differs = any(isinstance(b, int) and a != b for a, b in zip(shape, wanted, strict=False))
    if given.dtype != own.dtype or len(shape) != len(wanted) or differs:
        raise ProgramError(
            f"{quoted(given.name)} is {given.dtype} {list(shape)}, but the module takes "
            f"{own.dtype} {list(wanted)}"
        )
