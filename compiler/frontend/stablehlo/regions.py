"""An op's regions: traced once on stand-ins, then matched against idioms or applied to tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import DType
from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.stablehlo.module import Block
from compiler.frontend.stablehlo.tensors import before_rounding
from compiler.frontend.tensors import broadcast_to, select_each
from compiler.frontend.tracing import current
from compiler.ir.hlo.flow import TensorBranch, replace_flow, results_of
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, common_shape, node
from compiler.ops.table import OPS

_labels = itertools.count()


class Region(NamedTuple):
    block: Block
    run: Callable[..., list[Any]]


def _stand_in(dtype: DType) -> Value:
    """A fresh scalar, which stands for a parameter and must not reach the finished graph."""
    return node("state", dtype, (), ("region", next(_labels)), ())


class ScalarFunction:
    """A function of scalars. Calling it on tensors applies it element by element."""

    def __init__(self, parameters: Sequence[Value], results: Sequence[Value]) -> None:
        self.parameters, self.results = list(parameters), list(results)
        varying = dict.fromkeys(parameters)
        for value in walk(results):
            if any(arg in varying for arg in value.args):
                varying[value] = None
        self._steps = list(varying)[len(parameters) :]

    @classmethod
    def traced(
        cls, run: Callable[..., Sequence[Value]], dtypes: Sequence[DType]
    ) -> "ScalarFunction":
        parameters = [_stand_in(dtype) for dtype in dtypes]
        return cls(parameters, replace_flow(run(*parameters), _branches_as_selects))

    def __call__(self, *tensors: Value) -> list[Value]:
        current().spend(len(self._steps))
        new = dict(zip(self.parameters, tensors, strict=True))
        for step in self._steps:
            new[step] = _on_tensors(step, [new.get(arg, arg) for arg in step.args])
        shape = common_shape([x.shape for x in tensors])
        return [broadcast_to(new.get(result, result), shape) for result in self.results]

    def combiners(self) -> list[str | None]:
        """For a function of states and then as many terms, the op that joins each pair, or None.

        "Replace" gives the term. "Sub" is the only other whose operands' order matters.
        """
        count = len(self.results)
        pairs = zip(self.parameters[:count], self.parameters[count:], strict=True)
        return [
            _combiner(before_rounding(x), *pair)
            for x, pair in zip(self.results, pairs, strict=True)
        ]


def _branches_as_selects(flow: Value, wanted: list[int]) -> Sequence[Value]:
    """Each element may take a different arm, so a branch becomes a select."""
    if flow.op != "if":
        return [results_of(flow, flow.attr.following)[at] for at in wanted]
    condition, *arms = TensorBranch.of(flow)
    then, otherwise = (
        replace_flow([arm[at] for at in wanted], _branches_as_selects) for arm in arms
    )
    return select_each(condition, then, otherwise)


def _combiner(result: Value, state: Value, term: Value) -> str | None:
    if result is term:
        return "Replace"
    is_symmetric = result.op in ("AddV2", "Mul", "Maximum", "Minimum", "BitwiseAnd", "BitwiseOr")
    if is_symmetric and set(result.args) == {state, term}:
        return result.op
    return "Sub" if result.op == "Sub" and result.args == (state, term) else None


def _on_tensors(step: Value, operands: list[Value]) -> Value:
    if step.op == "implicit_cast":
        return implicit_cast(operands[0], step.dtype)
    is_elementwise = step.op == "Bitcast" or (step.op in OPS and OPS[step.op].elementwise)
    if not is_elementwise or step.shape or any(arg.shape for arg in step.args):
        raise ProgramError(
            "the region of a reduce, reduce_window, scatter, sort or map may hold only "
            "elementwise ops on scalars"
        )
    return current().builder.apply(OPS[step.op], operands, step.attr)[0]
