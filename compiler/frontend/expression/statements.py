"""Interpreting statements when planning: assignments, imports, branches, loops and jumps."""

import ast
import functools

from compiler.caching import cached_property
from compiler.errors import Failure, LimitError, ProgramError, TooManyTrips
from compiler.frontend.arrays.arguments import known_ints
from compiler.frontend.arrays.cells import Cell, in_cell
from compiler.frontend.arrays.conversion import as_operand, as_tensor, describe
from compiler.frontend.arrays.indexing import set_item
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.sequences import (
    LazyIterator,
    PythonList,
    Range,
    contents,
    items_of,
    iterate,
    length,
    random_access,
)
from compiler.frontend.arrays.untyped import Operand, Untyped
from compiler.frontend.counts import as_count
from compiler.frontend.expression import list_methods, namespaces
from compiler.frontend.expression.evaluator import Evaluator, need_shapes_unless_mask
from compiler.frontend.expression.flow.branches import Exit, branch
from compiler.frontend.expression.flow.liveness import Liveness, always_jumps
from compiler.frontend.expression.flow.loops import Loop, TracedLoop, unless_broken
from compiler.frontend.expression.list_methods import position
from compiler.frontend.expression.operators import decided
from compiler.frontend.expression.scopes import UNBOUND
from compiler.frontend.expression.source import Source
from compiler.frontend.functions.elementwise import in_place
from compiler.frontend.known import DependsOnData
from compiler.frontend.tracing import MustUnroll, TracingContext, op
from compiler.ir.value import Value

_UNUSED = "this line's value is not used: write `name = value`, or make it the last line"
_GOES_ON = Exit()
_FEW_TRIPS = 8


class StatementRunner(Evaluator):
    """Runs blocks of statements. Each block gives an `Exit`, which says how it has ended."""

    def __init__(self, source: Source, tracing: TracingContext, inputs: dict[str, object]) -> None:
        super().__init__(source, tracing, inputs)
        # The loops whose first trip is traced apart from the others.
        self.peeled: set[object] = set()
        # For each loop, the names of the arrays that it has been found to write to.
        self.written: dict[Loop, set[str]] = {}

    @cached_property
    def liveness(self) -> Liveness:
        result = self.source.result
        names = [x.id for x in ast.walk(result) if isinstance(x, ast.Name)] if result else []
        return Liveness(self.source.statements, names)

    def run(self, body: list[ast.stmt]) -> Exit:
        for at, statement in enumerate(body):
            self.tracing.spend(1)
            try:
                with self.tracing.at(self.source.place(statement)):
                    if isinstance(statement, ast.If):
                        ended, is_finished = self._if(statement, body[at + 1 :])
                    else:
                        ended, is_finished = self._execute(statement), False
            except ProgramError as error:
                raise self.located(error, statement) from None
            if is_finished or (ended.jumped is not False and at + 1 == len(body)):
                return ended
            if ended.jumped is not False:
                return self._unless_jumped(ended, statement, body[at + 1 :])
        return _GOES_ON

    def _unless_jumped(self, ended: Exit, statement: ast.stmt, rest: list[ast.stmt]) -> Exit:
        if ended.jumped is True:
            return ended
        jumped, live = ended._replace(jumped=True), self.liveness.after[rest[-1]]
        if ended.returned is ended.jumped:
            jumped = jumped._replace(broke=True, returned=True)
        return branch(
            self.scope, statement, ended.jumped, lambda: jumped, lambda: self.run(rest), live
        )

    def _if(self, statement: ast.If, rest: list[ast.stmt]) -> tuple[Exit, bool]:
        """The exit of an `if`, and whether it has also run the `rest` of its block.

        If one arm always jumps, the rest of the block is traced as part of the other arm.
        """
        condition = self.flag(statement, self.test(statement.test))
        arms = [statement.body, statement.orelse]
        last: ast.stmt = statement
        if isinstance(condition, bool):
            return self.run(arms[not condition]), False
        if takes_rest := bool(rest) and any(map(always_jumps, arms)):
            arms, last = [arm if always_jumps(arm) else [*arm, *rest] for arm in arms], rest[-1]
        then, otherwise = (functools.partial(self.run, arm) for arm in arms)
        self.tracing.count_op()
        live = self.liveness.after[last]
        return branch(self.scope, statement, condition, then, otherwise, live), takes_rest

    def run_function(self, body: list[ast.stmt]) -> object:
        ended = self.run(body)
        if ended.value is UNBOUND or ended.value is None:
            return None
        if isinstance(ended.returned, Value):
            cause = "the function has come to its end without returning a value"
            self.tracing.fail_if(op("LogicalNot", ended.returned), cause)
        return ended.value

    def _execute(self, statement: ast.stmt) -> Exit:
        match statement:
            case ast.Assign(targets=targets, value=value):
                result = in_cell(self.evaluate(value))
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
            case ast.For() | ast.While():
                return self._loop(statement)
            case ast.Return(value=returned):
                return Exit(True, True, True, returned and in_cell(self.evaluate(returned)))
            case ast.Break() | ast.Continue():
                return Exit(jumped=True, broke=isinstance(statement, ast.Break))
            case ast.Assert(test=test, msg=message):
                cause = f"this assertion fails{_message(message)}"
                if isinstance(holds := self.test(test), Value):
                    self.tracing.fail_if(op("LogicalNot", holds), cause)
                elif not holds:
                    raise Failure(cause)
            case ast.Raise(exc=ast.expr() as error):
                arguments = error.args if isinstance(error, ast.Call) else []
                raise Failure(f"this raises {_last_name(error)}{_message(*arguments[:1])}")
            case ast.FunctionDef(name=name, decorator_list=decorators):
                if any(_last_name(x) != "jit" for x in decorators):
                    raise ProgramError("a function takes no decorator here, except a `jit`")
                self.scope.names[name] = self.closure(statement)
            case ast.Import(names=[ast.alias(name="strict", asname=None)]):
                self.is_strict = True
            case ast.Import() | ast.ImportFrom():
                self._import(statement)
            case _:
                is_unused = isinstance(statement, ast.Expr)
                raise ProgramError(
                    _UNUSED if is_unused else "this kind of statement is not supported"
                )
        return _GOES_ON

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
                self.scope.names[name] = in_cell(value)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part, item in zip(parts, _unpacked(value, parts), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript():
                self._store(*self.owner_and_key(target), value)
            case ast.Attribute(value=owner, attr="shape") if isinstance(
                array := self.evaluate(owner), Cell
            ):
                self.tracing.changing(array.serial, "an array's shape")
                array.reshape(known_ints(contents(value), "a shape"))
            case _:
                raise ProgramError("only a name, an index or a tuple of those can be assigned to")

    def _store(self, owner: object, key: object, value: object) -> None:
        if isinstance(owner, list) and not isinstance(key, slice):
            self.tracing.changing(getattr(owner, "serial", -1), "a list")
            owner[position(key, len(owner))] = in_cell(value)
        elif isinstance(owner, Cell):
            need_shapes_unless_mask(key)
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
        if isinstance(old, TracedList) and isinstance(statement.op, ast.Add):
            if not isinstance(items := self.evaluate(statement.value), list | tuple):
                raise ProgramError("`+=` adds a list to a list that grows: write append or extend")
            return list_methods.extend(old, items)
        new = self.operate(statement.op, old, self.evaluate(statement.value))
        if isinstance(old, list) and isinstance(new, list):
            self.growth.resizing(old)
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

    def _loop(self, loop: Loop) -> Exit:
        over = in_cell(self.evaluate(loop.iter)) if isinstance(loop, ast.For) else None
        items = random_access(over)
        if loop in self.unrolled or (isinstance(loop, ast.For) and items is None):
            ended = self._unrolled(loop, over)
        else:
            for source in (*items.sources, over) if items else ():
                if isinstance(source, LazyIterator):
                    source.exhaust(MustUnroll(loop, "its iterator is used again"))
            if not (traced := TracedLoop(self, loop, items)).is_short:
                self.growth.foresee(loop, self.scope)
            ended = traced.run()
        left = Exit(ended.returned, ended.returned, ended.returned, ended.value)
        if not loop.orelse:
            return left
        otherwise, live = functools.partial(self.run, loop.orelse), self.liveness.after[loop]
        return branch(self.scope, loop, ended.broke, lambda: left, otherwise, live)

    def _unrolled(self, loop: Loop, over: object) -> Exit:
        def trip(item: object) -> Exit:
            if isinstance(loop, ast.For):
                self.assign(loop.target, item)
            return self.run(loop.body)

        ended, why = _GOES_ON, self.unrolled.get(loop)
        try:
            if isinstance(loop, ast.For):
                items = iterate(over)
                if isinstance(over, Range) and length(over) > _FEW_TRIPS:
                    # As kernels' arguments, the numbers let trips that are alike share kernels.
                    items = (as_count(x) if type(x) is int and abs(x) < 2**62 else x for x in items)
            else:
                items = iter(lambda: decided(self.test(loop.test)), False)
            for item in items:
                ended = unless_broken(self, loop, ended, functools.partial(trip, item))
                if ended.broke is True:
                    break
        except DependsOnData as error:
            if why is None or error.line is not None:
                raise
            raise DependsOnData(f"an array's values end this loop, and {why}") from None
        except LimitError as error:
            if why is None or "unrolled" in error.cause:
                raise
            raise TooManyTrips(f"{error.cause}. This loop is unrolled, because {why}") from None
        return ended


def _message(text: ast.expr | None = None) -> str:
    return f": {text.value!s:.200}" if isinstance(text, ast.Constant) else ""


def _in_place_of(old: Value | Untyped, new: Operand) -> Value | Untyped:
    if isinstance(old, Untyped) and isinstance(new, Value | Untyped) and new.shape == old.shape:
        return new
    return in_place(new, as_tensor(old), "an update in place")


def _unpacked(value: object, targets: list[ast.expr]) -> list[object]:
    stars = [at for at, x in enumerate(targets) if isinstance(x, ast.Starred)]
    value = items_of(value) if isinstance(value, LazyIterator) else value
    count = length(value)
    if len(stars) > 1 or (count < len(targets) - 1 if stars else count != len(targets)):
        raise ProgramError(f"{count} values cannot be unpacked into {len(targets)} names")
    items = items_of(value)
    for at in stars:
        rest = slice(at, at + len(items) - len(targets) + 1)
        items[rest] = [PythonList(items[rest])]
    return items


def _last_name(tree: ast.expr) -> str | None:
    tree = tree.func if isinstance(tree, ast.Call) else tree
    return getattr(tree, "attr", None) or getattr(tree, "id", None)
