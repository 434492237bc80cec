"""An `ExportedProgram` as a model: an expression, its weights, and its inputs with named sizes."""

import ast
import collections
import keyword
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from kernelmill.arrays import Array, as_array
from kernelmill.pytorch.decompositions import decompositions
from kernelmill.pytorch.expression import Text, is_number, name_of
from kernelmill.pytorch.values import (
    Unsupported,
    dtype_name,
    example_of,
    formula_of,
    in_language,
    symbol_of,
    value_of,
)

# PyTorch records this least size where it takes 0 and 1 too.
_USUAL_LEAST = 2
# An argument of these types was a constant when the program was exported.
_FIXED = (bool, int, float, str, type(None))
# Export would spell attention out in a form that our kernels do not take, and unroll recurrences.
_LEFT_WHOLE = ("scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu")


class ExportedModel(NamedTuple):
    text: str
    weights: dict[str, Array]
    # As an upload declares them.
    inputs: list[dict[str, Any]]


def model_of(exported: ExportedProgram) -> ExportedModel:
    """Raises ValueError for what a model cannot do."""
    composite = torch.export.default_decompositions().materialize()
    table = {op: x for op, x in composite.items() if _is_taken_apart(op)}
    program = exported.run_decompositions(table | decompositions())
    _check_no_writes(program)
    text, weights, inputs = Text(), dict[str, Array](), dict[str, Node]()
    state = program.state_dict | program.constants
    placeholders = program.graph.find_nodes(op="placeholder")
    first_names: dict[int, str] = {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT and not isinstance(value_of(node), _FIXED):
            inputs[node.name] = node
            text.give(node, text.let(f"weights[{node.name!r}]"))
        elif spec.kind != InputKind.USER_INPUT and node.users:
            # A tied weight is stored once. An input may have a parameter's name.
            own = spec.target + "_" * any(x.name == spec.target for x in placeholders)
            name = first_names.setdefault(id(state[spec.target]), own)
            weights[name] = as_array(state[spec.target].cpu())
            text.give(node, text.let(f"weights[{name!r}]"))
    _write_constraints(text, exported, program, inputs)
    _write_nodes(text, program)
    _write_outputs(text, program)
    names = _size_names(exported, inputs)
    declared = [_declared(name, value_of(node), names) for name, node in inputs.items()]
    return ExportedModel(str(text), weights, declared)


def _is_taken_apart(op: Any) -> bool:
    """Eager mode takes a composite op apart too, but export must be asked to."""
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return is_composite and op.overloadpacket.__name__ not in _LEFT_WHOLE


def _check_no_writes(program: ExportedProgram) -> None:
    written = [x for x in program.graph_signature.output_specs if x.kind != OutputKind.USER_OUTPUT]
    if written:
        raise ValueError(
            f"a model has no state, but this program writes to {written[0].target or 'a token'}: "
            "call module.eval() before exporting it, or return the new value"
        )


def _write_nodes(text: Text, program: ExportedProgram) -> None:
    lacking = {}
    for node in program.graph.nodes:
        if node.op == "call_function":
            try:
                text.add(node)
            except Unsupported as error:
                lacking[name_of(node)] = str(error)
                for unknown in (node, *node.users):
                    text.names[unknown] = "None"
    if lacking:
        raise ValueError(
            "this program has ops that only PyTorch can run: "
            + "; ".join(f"{name} ({reason})" for name, reason in lacking.items())
            + ". For dropout call module.eval() first. Random numbers can come by way of "
            "torch.onnx.export"
        )


def _write_outputs(text: Text, program: ExportedProgram) -> None:
    """One that is in a dict, as those of transformers are, is named by its key."""
    (results,) = program.graph.output_node().args
    nested = pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    named: dict[str, str] = {}
    for path, at in pytree.tree_flatten_with_path(nested)[0]:
        words = [str(getattr(x, "key", getattr(x, "name", getattr(x, "idx", "")))) for x in path]
        name = re.sub(r"\W", "_", "_".join(words), flags=re.ASCII)
        is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in named
        if (result := results[at]) is not None:
            is_tensor = isinstance(result, Node) and not is_number(result)
            value = text.value(result) if is_tensor else _as_scalar(text, result)
            named[name if is_usable else f"output{len(named)}"] = value
    if not named:
        raise ValueError("the program returns no tensor")
    text.line(f"{', '.join(named)}, = {', '.join(named.values())},")


def _as_scalar(text: Text, number: Any) -> str:
    example = example_of(value_of(number) if isinstance(number, Node) else number)
    return f"np.asarray({text.value(number)}, {type(example).__name__})"


def _write_constraints(
    text: Text, exported: ExportedProgram, program: ExportedProgram, inputs: dict[str, Node]
) -> None:
    """The graph may be wrong for sizes that break what was assumed when it was traced."""
    for name, node in inputs.items():
        for axis, size in enumerate(getattr(value_of(node), "shape", ())):
            formula, actual = formula_of(size), f"{text.names[node]}.shape[{axis}]"
            if isinstance(formula, int):
                continue
            for symbol in formula.free_symbols - text.defined:  # As in 2 * batch + 1.
                offset, factor = formula.subs(symbol, 0), formula.coeff(symbol)
                text.define(symbol, f"({actual} - {offset}) // {factor}")
            where = f"axis {axis} of the input {name}"
            if symbol_of(size) is None:
                _require(text, f"{actual} == {text.number(size)}", f"{where} must follow its Dim")
            bounds = program.range_constraints.get(formula)
            if bounds is not None and bounds.lower > _USUAL_LEAST:
                _require(
                    text, f"{actual} >= {bounds.lower}", f"{where} must be at least {bounds.lower}"
                )
            if bounds is not None and bounds.upper.is_Integer:
                _require(
                    text, f"{actual} <= {bounds.upper}", f"{where} must be at most {bounds.upper}"
                )
    names = {path: text.names[inputs[name]] for path, name in _paths(exported) if name in inputs}
    for guard in exported._guards_code:
        code = re.sub(r"(L\[.*?)\.size\(\)", lambda x: f"{names.get(x[1], x[0])}.shape", guard)
        if re.search(r"L\[.*\.size\(\)", code):
            raise ValueError(f"the program holds only if {guard}, which we cannot check")
        # The others are about strides, or rule out a size of 1 only because tracing does.
        if "L[" not in code and not code.endswith(" != 1"):
            _require(text, in_language(code), f"the program was exported for sizes with {guard}")
    for size in _squeezed_sizes(exported):
        if formula_of(size).free_symbols <= text.defined:
            message = "squeeze() would drop an axis whose size varies: name the axes to drop"
            _require(text, f"{text.number(size)} != 1", message)


def _squeezed_sizes(exported: ExportedProgram) -> Iterator[Any]:
    """Tracing takes a size that varies never to be 1, so it keeps such an axis."""
    for node in exported.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (
            torch.ops.aten.squeeze,
            torch.ops.aten.squeeze_,
        ):
            shape = value_of(node.args[0]).shape
            axes = pytree.tree_leaves((node.args[1:], node.kwargs)) or range(len(shape))
            yield from (
                shape[at] for at in axes if shape and not isinstance(formula_of(shape[at]), int)
            )


def _require(text: Text, condition: str, message: str) -> None:
    text.line(f"assert {ast.unparse(ast.parse(condition))}, {message!r}")


def _paths(exported: ExportedProgram) -> Iterator[tuple[str, str]]:
    """How PyTorch's guards spell each input, as in L['x'], with the input's name."""
    specs = exported.graph_signature.input_specs
    names = [x.arg.name for x in specs if x.kind == InputKind.USER_INPUT]
    args, kwargs = pytree.tree_unflatten(names, exported.call_spec.in_spec)
    parameters = exported.module_call_graph[0].signature.forward_arg_names or ()
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    for path, name in pytree.tree_flatten_with_path(arguments)[0]:
        yield f"L{pytree.keystr(path)}", name
        # The items of `*xs` have the names xs_0 and so on.
        yield re.sub(r"^\['(\w+)_(\d+)'\]", r"L['\1'][\2]", pytree.keystr(path)), name


def _size_names(exported: ExportedProgram, inputs: dict[str, Node]) -> dict[sympy.Basic, str]:
    """Those that the user gave in `Dim`s. A program that has been saved no longer has them."""
    names = {}
    originals = {x.name: value_of(x) for x in exported.graph.find_nodes(op="placeholder")}
    for path, name in _paths(exported):
        for axis, size in enumerate(getattr(originals.get(name), "shape", ())):
            if name in inputs and not isinstance(formula_of(size), int):
                given = size.node.shape_env.source_name_to_debug_name
                if own := given.get(f"{path}.size()[{axis}]"):
                    names[formula_of(size)] = own
    counts = collections.Counter(names.values())
    return {formula: name for formula, name in names.items() if counts[name] == 1}


def _declared(name: str, value: Any, names: dict[sympy.Basic, str]) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor):
        return {"name": name, "dtype": "int64", "shape": []}
    formulas = map(formula_of, value.shape)
    shape = [x if isinstance(x, int) else names.get(x, str(x)) for x in formulas]
    example = list(map(example_of, value.shape))
    return {"name": name, "dtype": dtype_name(value.dtype), "shape": shape, "example": example}
