"""The builder that also takes bounded tensors, which have a size that only a run can tell.

An elementwise op works on their storage, and any other op needs a rule in `bounded_rules.py`.
Without one it raises `SizeNeeded`, and the caller may try again with the exact sizes.
"""

from collections.abc import Sequence
from typing import Any

from compiler.errors import LimitError
from compiler.frontend.bounded_rules import RULES
from compiler.frontend.builder import Attrs
from compiler.frontend.extents import (
    Extent,
    ExtentBuilder,
    SizeNeeded,
    extents_in,
    storage,
)
from compiler.ir.value import Value
from compiler.ops.table import Op

# Past this many elements, the bounds of a result may waste more than a cut would cost.
_LARGE = 1 << 20


class BoundedBuilder(ExtentBuilder):
    def call_all(self, name: str, *operands: Value, **attrs: object) -> tuple[Value, ...]:
        shape: Any = attrs.get("shape")
        if shape and (extents := extents_in(tuple(shape))):
            result = RULES[name](self, name, *operands, **attrs) if name in RULES else None
            if result is None:
                raise SizeNeeded(next(iter(extents.values())).length)
            return (result,)
        for extent in _extents_among(list(attrs.values())):
            raise SizeNeeded(extent.length)
        return super().call_all(name, *operands, **attrs)

    def apply(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> tuple[Value, ...]:
        if not any(x.op == "bounded" for x in operands):
            return super().apply(op, operands, attrs)
        needed = SizeNeeded(next(x for y in operands for x in extents_in(y.shape).values()).length)
        try:
            results = self._by_bounds(op, operands, attrs)
        except LimitError:
            raise needed from None
        if not results or self._is_wasteful(results[0], operands):
            raise needed
        return results

    def _by_bounds(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> tuple[Value, ...]:
        if op.elementwise:
            shape = self.broadcast_shape([x.shape for x in operands])
            stored = [storage(self.stretched(x, shape)) for x in operands]
            return tuple(self.shaped(x, shape) for x in super().apply(op, stored, attrs))
        rule = RULES.get(op.name)
        result = rule and rule(self, op.name, *operands, **dict(attrs))
        return () if result is None else (result,)

    def _is_wasteful(self, result: Value, operands: Sequence[Value]) -> bool:
        """Whether several bounds multiply into so much work that exact sizes would be faster."""
        if self.is_in_body or self.only_types or len(extents_in(result.shape)) < 2:
            return False
        size = storage(result).size
        return size > _LARGE and all(size > 8 * storage(x).size for x in operands)


def _extents_among(x: object) -> list[Extent]:
    if isinstance(x, list | tuple):
        return [extent for item in x for extent in _extents_among(item)]
    return [x] if isinstance(x, Extent) else []
