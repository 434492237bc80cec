"""A program as a flat list of steps, before types are known. An op is a script of one call."""

from collections.abc import Hashable
from typing import NamedTuple

from compiler.frontend.names import find_op
from compiler.ir.value import Number
from compiler.ops.table import Op
from compiler.request import Program

Position = tuple[int, int] | tuple[None, None]
NOWHERE: Position = (None, None)


class Literal(NamedTuple):
    number: Number


class Name(NamedTuple):
    """An input, or one of the named constants."""

    name: str
    position: Position = NOWHERE


class Call(NamedTuple):
    """An op applied to earlier steps. `symbol` is the operator, if it was written as one."""

    op: Op
    operands: tuple[int, ...]
    attrs: tuple[tuple[str, Hashable], ...] = ()
    position: Position = NOWHERE
    symbol: str | None = None
    texts: tuple[str, ...] = ()


Step = Literal | Name | Call


class Script(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def names_that_must_be_bool(self) -> set[str]:
        return {
            operand.name
            for step in self.steps
            if isinstance(step, Call)
            for index in step.op.conditions
            if isinstance(operand := self.steps[step.operands[index]], Name)
        }


def op_script(program: Program) -> Script:
    op = find_op(program.op or "")
    attrs = op.parse_attrs({name: value for name, value, _ in program.attrs})
    call = Call(op, tuple(range(len(op.inputs))), attrs, texts=op.inputs)
    return Script((*map(Name, op.inputs), call), (len(op.inputs),))
