"""Interpreting statements when planning. No part of a text is ever run as Python."""

import ast
from typing import NamedTuple

from compiler.errors import LimitError, ProgramError
from compiler.frontend.arrays.cells import Cell, held
from compiler.frontend.arrays.conversion import Masked, as_operand, as_tensor, describe
from compiler.frontend.arrays.indexing import set_item
from compiler.frontend.arrays.sequences import (
    DatedList,
    Lazy,
    Range,
    contents,
    items_of,
    iterate,
    length,
)
from compiler.frontend.arrays.tracing import MustUnroll, Tracing
from compiler.frontend.arrays.untyped import Operand, Untyped, settled
from compiler.frontend.expression import namespaces
from compiler.frontend.expression.evaluator import Evaluator, position
from compiler.frontend.expression.free_names import WEIGHTS, parameters
from compiler.frontend.expression.loops import CountedLoop, LoopFacts
from compiler.frontend.expression.operators import decided
from compiler.frontend.expression.scopes import Closure, Scope
from compiler.frontend.expression.source import Source, too_deep
from compiler.frontend.functions.elementwise import in_place
from compiler.ir.value import Value

_ADVICE: dict[type, str] = {
    ast.While: "`while` is not supported, as a loop's count must be known when planning: "
    "write `for i in range(n)`, and keep finished elements with where()",
    ast.Expr: "this line's value is not used: write `name = value`, or make it the last line",
}


class Jump(NamedTuple):
    """A `return`, `break` or `continue` on its way out of a block."""

    statement: ast.stmt
    value: object = None


class Interpreter(Evaluator):
    def __init__(self, source: Source, tracing: Tracing, inputs: dict[str, object]) -> None:
        super().__init__(source, tracing, inputs)
        self._facts: dict[ast.For, LoopFacts] = {}

    def outputs(self) -> list[Value]:
        contents_at_first = {x: x.content for x in self.inputs.values() if isinstance(x, Cell)}
        while True:
            try:
                return self._outputs()
            except MustUnroll as stop:
                # What it gave may be in use anywhere after it, so planning starts again.
                self.unrolled[stop.loop] = stop.reason
                self.scope, self.tracing.ops = Scope({}, Scope(self.inputs)), 0
                for cell, content in contents_at_first.items():
                    cell.content, cell.refusal = content, None
            except RecursionError:
                raise too_deep() from None

    def _outputs(self) -> list[Value]:
        *earlier, last = self.source.statements
        is_value = isinstance(last, ast.Expr | ast.Return)
        if jump := self.run(earlier if is_value else [*earlier, last]):
            raise self.source.locate(
                ProgramError("only the last line can give the output"), jump.statement
            )
        try:
            result = self._result(last)
            several = result if isinstance(result, tuple) and result else [result]
            limit = self.tracing.limits.operands
            if len(several) > limit:
                raise LimitError(f"{len(several)} outputs are over the limit of {limit}")
            if any(isinstance(x, tuple) for x in several):
                raise ProgramError("an output cannot be a tuple itself: list each array")
            return [settled(as_operand(contents(x))) for x in several]
        except ProgramError as error:
            raise self.source.locate(error, last) from None

    def _result(self, last: ast.stmt) -> object:
        if isinstance(last, ast.FunctionDef):
            function = self.scope.names[last.name]
            assert isinstance(function, Closure)
            # A `weights` parameter stands for the inputs, and is only ever indexed by name.
            given = {WEIGHTS: None} | self.inputs
            names = [x for x in parameters(last.args) if x in given or x not in function.defaults]
            if missing := [name for name in names if name not in given]:
                raise self.undefined(missing[0])
            result = self.call_closure(function, [], {name: given[name] for name in names})
        else:
            result = self.source.result and self.evaluate(self.source.result)
        if result is None:
            raise ProgramError(
                "the last line must give the output, and a closing `def` must return it"
            )
        return result

    def run(self, body: list[ast.stmt]) -> Jump | None:
        for statement in body:
            self.tracing.spend(1)
            try:
                if jump := self._execute(statement):
                    return jump
            except ProgramError as error:
                raise self.source.locate(error, statement) from None
        return None

    def run_function(self, body: list[ast.stmt]) -> object:
        jump = self.run(body)
        if jump and not isinstance(jump.statement, ast.Return):
            raise self.source.locate(ProgramError("this is outside any loop"), jump.statement)
        return jump and jump.value

    def _execute(self, statement: ast.stmt) -> Jump | None:
        match statement:
            case ast.Assign(targets=targets, value=value):
                result = held(self.evaluate(value))
                for target in targets:
                    self.assign(target, result)
            case ast.AugAssign():
                self._update(statement)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self.assign(target, self.evaluate(value))
            case ast.Expr(value=ast.Call() as value):
                self.evaluate(value)
            case ast.Pass() | ast.Expr(value=ast.Constant(value=str())):
                pass
            case ast.If(test=test, body=body, orelse=orelse):
                return self.run(body if decided(self.evaluate(test)) else orelse)
            case ast.For(orelse=[]):
                return self._loop(statement)
            case ast.Return(value=returned):
                return Jump(statement, returned and self.evaluate(returned))
            case ast.Break() | ast.Continue():
                return Jump(statement)
            case ast.Assert(test=test, msg=message):
                if not decided(self.evaluate(test)):
                    why = f": {message.value!s:.200}" if isinstance(message, ast.Constant) else ""
                    raise ProgramError(f"this assertion fails{why}")
            case ast.FunctionDef(name=name, decorator_list=decorators):
                if any(_last_name(x) != "jit" for x in decorators):
                    raise ProgramError("a function takes no decorator here, except a `jit`")
                self.scope.names[name] = self.closure(statement)
            case ast.Import() | ast.ImportFrom():
                self._import(statement)
            case _:
                raise ProgramError(
                    _ADVICE.get(type(statement), "this kind of statement is not supported")
                )
        return None

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                namespaces.module(alias.name)
                path = alias.name if alias.asname else alias.name.partition(".")[0]
                self.scope.names[alias.asname or path] = namespaces.module(path)
                continue
            owner = namespaces.module(statement.module or "")
            if alias.name != "*":
                self.scope.names[alias.asname or alias.name] = namespaces.member(owner, alias.name)

    def assign(self, target: ast.expr, value: object) -> None:
        match target:
            case ast.Name(id=name):
                self.scope.names[name] = held(value)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part, item in zip(parts, _unpacked(value, parts), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript():
                self._store(*self.owner_and_key(target), value)
            case _:
                raise ProgramError("only a name, an index or a tuple of those can be assigned to")

    def _store(self, owner: object, key: object, value: object) -> None:
        if isinstance(owner, list) and not isinstance(key, slice):
            self.changing(owner)
            owner[position(key, len(owner))] = held(value)
        elif isinstance(owner, Cell):
            if not (isinstance(key, Value) and key.dtype.kind == "bool"):
                self.tracing.need_shapes("indexing")
            self.tracing.count_op()
            owner.set(set_item(as_tensor(owner.get()), key, contents(value)))
        else:
            raise ProgramError(
                f"only an array or a list's item can be assigned to, not {describe(owner)}"
            )

    def _update(self, statement: ast.AugAssign) -> None:
        target = statement.target
        place = self.owner_and_key(target) if isinstance(target, ast.Subscript) else None
        old = self.subscript(*place) if place else self.evaluate(target)
        new = self.operate(statement.op, old, self.evaluate(statement.value))
        if isinstance(old, Masked) and isinstance(new, Masked) and isinstance(old.value, Value):
            in_place(new.value, old.value, "an update in place")
        elif isinstance(old, list) and isinstance(new, list):
            self.changing(old)
            old[:], new = new, old
        elif isinstance(old, Cell):
            new = _in_place_of(old.get(), as_operand(new))
            if not place or isinstance(place[0], list):
                old.set(new)
                new = old
        if place:
            self._store(*place, new)
        else:
            self.assign(target, new)

    def _loop(self, loop: ast.For) -> Jump | None:
        over = held(self.evaluate(loop.iter))
        if loop not in self._facts:
            self._facts[loop] = LoopFacts.of(loop, self.source, self.tracing)
        may_count = loop not in self.unrolled and self._facts[loop].is_regular
        over = over.taken_whole() if may_count and isinstance(over, Lazy) else over
        if may_count and isinstance(over, Range | Cell):
            CountedLoop(self, loop, self._facts[loop], over).run()
            return None
        try:
            for item in iterate(over):
                self.assign(loop.target, item)
                if (jump := self.run(loop.body)) and not isinstance(jump.statement, ast.Continue):
                    return jump if isinstance(jump.statement, ast.Return) else None
        except LimitError as error:
            if loop not in self.unrolled or "unrolled" in error.cause:
                raise
            raise LimitError(
                f"{error.cause}. This loop is unrolled, because {self.unrolled[loop]}"
            ) from None
        return None


def _in_place_of(old: Value | Untyped, new: Operand) -> Value | Untyped:
    if isinstance(old, Untyped) and isinstance(new, Value | Untyped) and new.shape == old.shape:
        return new
    return in_place(new, as_tensor(old), "an update in place")


def _unpacked(value: object, targets: list[ast.expr]) -> list[object]:
    stars = [at for at, x in enumerate(targets) if isinstance(x, ast.Starred)]
    value = items_of(value) if isinstance(value, Lazy) else value
    count = length(value)
    if len(stars) > 1 or (count < len(targets) - 1 if stars else count != len(targets)):
        raise ProgramError(f"{count} values cannot be unpacked into {len(targets)} names")
    items = items_of(value)
    for at in stars:
        rest = slice(at, at + len(items) - len(targets) + 1)
        items[rest] = [DatedList(items[rest])]
    return items


def _last_name(tree: ast.expr) -> str | None:
    tree = tree.func if isinstance(tree, ast.Call) else tree
    return getattr(tree, "attr", None) or getattr(tree, "id", None)
