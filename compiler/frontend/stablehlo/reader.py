"""Turning a parsed module into plain data, with its large constants set aside as weights."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import compiler.frontend.stablehlo.ops  # noqa: F401  (fills the table)
from compiler.errors import LimitError, ProgramError, quoted
from compiler.frontend.builder import check_shape
from compiler.frontend.known import FEW_ELEMENTS
from compiler.frontend.model import Array
from compiler.frontend.stablehlo import mlir
from compiler.frontend.stablehlo.module import Block, Operation, Type
from compiler.frontend.stablehlo.ops.table import RULES
from compiler.frontend.stablehlo.tracing import MOST_DEPTH
from compiler.request import Limits

_MOST_LISTED = 100
_CALLEES = ("callee", "decomposition", "called_computations")
# A composite or a custom call keeps the attributes of the op that it stands for in one of these.
_WRAPPED_ATTRIBUTES = ("composite_attributes", "mhlo.attributes", "mhlo.backend_config")


class ModuleReader:
    """Reads the functions that the entry reaches. Weights are numbered from `first_weight`."""

    def __init__(self, functions: dict[str, Any], first_weight: int, limits: Limits) -> None:
        self.blocks: dict[str, Block] = {}
        self.weights: list[Array] = []
        self._functions, self._first_weight, self._limits = functions, first_weight, limits
        self._positions: dict[tuple[Type, bytes], int] = {}
        self._unsupported: dict[str, None] = {}
        self._pending: list[str] = []
        self._count = 0

    def read(self, entry: str) -> None:
        self._pending.append(entry)
        while self._pending:
            if (name := self._pending.pop()) not in self._functions:
                raise ProgramError(f"the module calls {quoted(name)}, but does not define it")
            if name not in self.blocks:
                self.blocks[name] = self._block(self._functions[name].regions[0], {}, 0)
        if self._unsupported:
            listed = ", ".join(sorted(self._unsupported)[:_MOST_LISTED])
            raise ProgramError(f"the module uses what is not supported: {listed}")

    @contextlib.contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except mlir.Unsupported as refusal:
            self._unsupported[str(refusal)] = None

    def _block(self, region: Any, numbers: dict[Any, int], depth: int) -> Block:
        if depth > MOST_DEPTH:
            raise LimitError(f"regions nest deeper than the limit of {MOST_DEPTH}")
        if len(region.blocks) != 1 or not len(region.blocks[0].operations):
            self._unsupported["regions with several blocks or none"] = None
            return Block([], [], [])

        def numbered(values: Any) -> list[int]:
            return [numbers.setdefault(value, len(numbers)) for value in values]

        (block,) = region.blocks
        *body, last = (view.operation for view in block.operations)
        for parameter in block.arguments:
            with self._noting_refusals():
                mlir.type_of(parameter)
        operations = []
        for op in body:
            self._count += 1
            if self._count > (most := self._limits.expression_ops):
                raise LimitError(f"the module is over the limit of {most:,} ops")
            name, regions = _name(op), list[Block | str]()
            regions += [self._block(inner, numbers, depth + 1) for inner in op.regions]
            if name not in RULES:
                self._unsupported[name[:80]] = None
            with self._noting_refusals():
                types = [mlir.type_of(result) for result in op.results]
                if name in RULES:
                    regions += self._callees(op, name)
                    attributes = self._attributes(op, name, types)
                    values = numbered(op.operands), numbered(op.results)
                    operations.append(Operation(name, *values, types, attributes, regions))
        return Block(numbered(block.arguments), operations, numbered(last.operands))

    def _callees(self, op: Any, name: str) -> list[str]:
        if "regions" not in RULES[name].keywords:
            return []
        given = [mlir.plain(op.attributes[key]) for key in _CALLEES if key in op.attributes]
        callees = [x for one in given for x in (one if isinstance(one, list) else [one])]
        self._pending += callees
        return callees

    def _attributes(self, op: Any, name: str, types: list[Type | None]) -> dict[str, Any]:
        if "elements" in RULES[name].keywords and types[0]:
            return {"elements": self._elements(op, types[0])}
        wrapped = [op.attributes[key] for key in _WRAPPED_ATTRIBUTES if key in op.attributes]
        holders = filter(mlir.is_dictionary, wrapped)
        return {
            key: mlir.plain(holder[key])
            for holder in (op.attributes, *holders)
            for key in sorted(RULES[name].keywords - {"result", "result_dtypes", "regions"})
            if key in holder
        }

    def _elements(self, constant: Any, type: Type) -> str | int:
        """A small constant's bytes in hexadecimal, or the position of a large one's weight."""
        check_shape(tuple(size or 0 for size in type.shape), self._limits)
        elements = mlir.elements_of(constant, type.dtype)
        if elements.size <= FEW_ELEMENTS:
            return elements.tobytes().hex()
        key = type, hashlib.sha256(elements.view("uint8").data).digest()
        if key not in self._positions:
            self._positions[key] = self._first_weight + len(self.weights)
            self.weights.append(elements.reshape(type.sizes))
        return self._positions[key]


def _name(op: Any) -> str:
    """An op's key in the table. A composite that only wraps a CHLO op counts as that op."""
    if op.name == "stablehlo.custom_call":
        return f"@{mlir.plain(op.attributes['call_target_name'])}"
    if op.name == "stablehlo.composite":
        wrapped: str = mlir.plain(op.attributes["name"])
        is_function = wrapped.startswith("chlo.") and "constant" not in wrapped
        return wrapped if is_function and wrapped in RULES else op.name
    return str(op.name)
