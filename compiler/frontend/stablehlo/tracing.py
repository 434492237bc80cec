"""Tracing an imported module: each op becomes our ops, and every call is inlined."""

from collections.abc import Sequence
from typing import Any

import compiler.frontend.stablehlo.ops  # noqa: F401  (fills the table)
from compiler.dtypes import INT32
from compiler.errors import LimitError, Place, ProgramError, ValuesNeeded
from compiler.frontend.inputs import Input
from compiler.frontend.stablehlo.module import Block, Module, Operation, Type, from_text
from compiler.frontend.stablehlo.ops.table import RULES
from compiler.frontend.stablehlo.regions import Region
from compiler.frontend.stablehlo.tensors import request_operand, rounded_to_dtype
from compiler.frontend.tensors import scalar
from compiler.frontend.tracing import MustUnroll, TracingContext, current
from compiler.ir.provenance import current_provenance
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value
from compiler.request import Limits

MOST_DEPTH = 64

# A scope holds a function's values by number. Each is a tensor, or a tuple of tensors and tuples.
Scope = dict[int, Any]


def trace(text: str, inputs: Sequence[Input], limits: Limits) -> Sequence[Value]:
    module = from_text(text)
    with TracingContext(limits, inputs, None).active():
        arguments = [
            scalar(0, INT32) if at is None else request_operand(at) for at in module.arguments
        ]
        entry = module.functions[module.entry]
        return _flat(_ModuleInterpreter(module).run(entry, f"@{module.entry}", {}, 0, arguments))


class _ModuleInterpreter:
    def __init__(self, module: Module) -> None:
        self._functions = module.functions
        self._ops_left = current().limits.expression_ops

    def run(
        self, block: Block, label: str, scope: Scope, depth: int, arguments: Sequence[Any]
    ) -> list[Any]:
        if depth > MOST_DEPTH:
            raise LimitError(f"calls recurse, or nest deeper than the limit of {MOST_DEPTH}")
        self._ops_left -= len(block.operations)
        if self._ops_left < 0:
            most = current().limits.expression_ops
            raise LimitError(
                f"with its calls inlined, the module is over the limit of {most:,} ops"
            )
        scope.update(zip(block.parameters, arguments, strict=True))
        for number, op in enumerate(block.operations, 1):
            position = f"operation {number} of {label}"
            with current().at(place := Place(node=f"{op.name}, {position}")):
                results = self._results(op, position, scope, depth)
            if provenance := current_provenance():
                provenance.traced([x for x in results if isinstance(x, Value)], place)
            scope.update(zip(op.results, results, strict=True))
        return [scope[number] for number in block.results]

    def _results(self, op: Operation, position: str, scope: Scope, depth: int) -> Sequence[Any]:
        function, keywords, rounds = RULES[op.name]
        given = dict(op.attributes)
        if "result" in keywords:
            given["result"] = op.types[-1]
        if "result_dtypes" in keywords:
            given["result_dtypes"] = [type and type.dtype for type in op.types]
        if "regions" in keywords:
            given["regions"] = [
                self._region(*x, scope, depth + 1) for x in enumerate(op.regions, 1)
            ]
        try:
            results = function(*[scope[number] for number in op.operands], **given)
            results = [results] if isinstance(results, Value) else results
            for result, type in zip(results, op.types, strict=True):
                _check_type(result, type)
        except MustUnroll as error:
            raise ProgramError(f"{op.name}: {error.reason}, so it cannot be planned") from None
        except ProgramError as error:
            if op.regions or isinstance(error, ValuesNeeded):
                raise
            raise error.__class__(f"{op.name}: {error.cause} ({position})") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # MLIR checks no custom call's or composite's operands against what its name means.
            if op.name.startswith(("@", "chlo.")):
                raise ProgramError(f"{op.name} has the wrong operands or attributes") from error
            raise
        return list(map(rounded_to_dtype, results)) if rounds else results

    def _region(self, number: int, region: Block | str, scope: Scope, depth: int) -> Region:
        block, visible = (
            (self._functions[region], {}) if isinstance(region, str) else (region, scope)
        )
        owner = current().builder.place.node
        label = f"@{region}" if isinstance(region, str) else f"region {number} of {owner}"
        return Region(block, lambda *arguments: self.run(block, label, visible, depth, arguments))


def _check_type(result: Any, type: Type | None) -> None:
    """With dynamic sizes, MLIR cannot check that an op gives what it declares."""
    if type is None:
        return
    fits = result.dtype is type.dtype and len(result.shape) == len(type.shape)
    if not fits or any(n is not None and n != m for n, m in zip(type.shape, result.shape)):  # noqa: B905
        found = Type(result.dtype.name, tuple(map(hint_of, result.shape)))
        raise ProgramError(f"the result is {found}, where the module declares {type}")


def _flat(results: Sequence[Any]) -> list[Value]:
    return [x for one in results for x in ([one] if isinstance(one, Value) else _flat(one))]
