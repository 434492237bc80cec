"""Tracing a whole text to its outputs. No part of a text is ever run as Python.

Tracing starts again whenever it finds that a loop must be unrolled, that a branch must be decided
when planning, or that a list must grow at run time.
"""

import ast
from collections.abc import Callable
from typing import TypeVar

from compiler.errors import LimitError, ProgramError, ValuesNeeded
from compiler.frontend.arrays.cells import undone_on_error
from compiler.frontend.arrays.conversion import as_operand
from compiler.frontend.arrays.lists import Retrace, check_room, check_types
from compiler.frontend.arrays.sequences import (
    contents,
)
from compiler.frontend.arrays.untyped import settled
from compiler.frontend.expression.flow.loops import Loop
from compiler.frontend.expression.free_names import WEIGHTS, parameters
from compiler.frontend.expression.scopes import Closure
from compiler.frontend.expression.source import too_deep
from compiler.frontend.expression.statements import StatementRunner
from compiler.frontend.extents import is_bounded, storage
from compiler.frontend.known import Unknown
from compiler.frontend.tracing import MustUnroll, op
from compiler.ir.rewrite import walk
from compiler.ir.sizes import hint_of
from compiler.ir.value import Value

Result = TypeVar("Result")


class Interpreter(StatementRunner):
    """Traces a text to its outputs."""

    def outputs(self) -> list[Value]:
        return self.retraced(self._outputs)

    def retraced(self, work: Callable[[], Result]) -> Result:
        """The result of `work`, which is traced again until its lists' layouts are settled."""
        tracing, lists, names = self.tracing, self.growth, self.scope.names
        before = tracing.ops, tracing.token, tracing.list_room, len(tracing.appends)
        unrolled, peeled, steps = dict(self.unrolled), set(self.peeled), tracing.steps_left

        def checked() -> Result:
            tracing.list_room, tracing.appends[before[3] :] = before[2], []
            try:
                result = work()
            except ProgramError:
                check_room(tracing.appends[before[3] :])
                raise
            check_room(tracing.appends[before[3] :])
            check_types(tracing.appends[before[3] :])
            return result

        while True:
            try:
                result = self._unrolling(checked)
                break
            except Retrace:
                pass
            except ValuesNeeded:
                raise
            except ProgramError as error:
                if not lists.has_other_way(error):
                    raise lists.failure or error from None
                tracing.steps_left = steps
            self.scope.names, (tracing.ops, tracing.token) = names, before[:2]
            self.unrolled, self.peeled = dict(unrolled), set(peeled)
        for layout in lists.layouts.values():
            layout.is_final = True
        return result

    def _unrolling(self, work: Callable[[], Result]) -> Result:
        """The result of `work`, which is traced again each time that a loop must be unrolled.

        It starts from the beginning, as the loop's results may be in use anywhere.
        """
        tracing, names = self.tracing, self.scope.names
        ops, token, steps = tracing.ops, tracing.token, tracing.steps_left
        loop_flags = tracing.loop_flags
        while True:
            self.scope.names, tracing.ops, tracing.token = dict(names), ops, token
            tracing.loop_flags = loop_flags
            try:
                with undone_on_error():
                    return work()
            except MustUnroll as stop:
                tree = stop.flow
                assert isinstance(tree, ast.stmt | ast.expr)
                if stop.may_peel and isinstance(tree, Loop) and tree not in self.peeled:
                    self.peeled.add(tree)
                elif tree in self.unrolled:
                    raise self.source.locate(ProgramError(stop.reason), tree) from None
                else:
                    self.unrolled[tree] = stop.reason
            except (Unknown, LimitError):
                if tracing.guesses_room or not tracing.lacks_room:
                    raise
                # Unrolling has not found the size of an array, so that gets a bound instead.
                tracing.guesses_room, tracing.steps_left = True, steps
                self.unrolled.clear()
            except RecursionError:
                raise too_deep() from None

    def _outputs(self) -> list[Value]:
        *earlier, last = self.source.statements
        is_value = isinstance(last, ast.Expr | ast.Return)
        if self.run(earlier if is_value else [*earlier, last]).jumped is not False:
            jumps = [x for one in self.source.statements for x in _jumps_in(one)]
            raise self.source.locate(
                ProgramError("only the last line can give the output"), jumps[0]
            )
        # Views and masks become arrays only as outputs, and that work belongs to this line too.
        self.tracing.builder.place = self.source.place(last)
        try:
            result = self._result(last)
            several = result if isinstance(result, tuple) and result else [result]
            limit = self.tracing.limits.operands
            if len(several) > limit:
                raise LimitError(f"{len(several)} outputs are over the limit of {limit}")
            if any(isinstance(x, tuple) for x in several):
                raise ProgramError("an output cannot be a tuple itself: list each array")
            return self._with_token([settled(as_operand(contents(x))) for x in several])
        except ProgramError as error:
            raise self.located(error, last) from None

    def _with_token(self, outputs: list[Value]) -> list[Value]:
        """Makes the smallest output depend on the checks and loops that no output needs."""
        token = self.tracing.token
        if flags := self.tracing.loop_flags:
            needed = set(walk([*map(storage, outputs), *([] if token is None else [token])]))
            for flag in (x for x in flags if x.op == "result" and x.args[0] not in needed):
                self.tracing.add_token(op("LogicalNot", flag))
        filled = [at for at, x in enumerate(outputs) if is_bounded(x) or x.size]
        if (token := self.tracing.token) is not None and filled:
            at = min(filled, key=lambda at: hint_of(storage(outputs[at]).size))
            outputs[at] = self.tracing.builder.checked_whole(
                outputs[at], op("LogicalNot", token), ""
            )
        return outputs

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


def _jumps_in(tree: ast.AST) -> list[ast.stmt]:
    """The `break`, `continue` and `return` statements that leave this statement."""
    if isinstance(tree, ast.Break | ast.Continue | ast.Return | ast.FunctionDef):
        return [] if isinstance(tree, ast.FunctionDef) else [tree]
    found = [x for child in ast.iter_child_nodes(tree) for x in _jumps_in(child)]
    return [x for x in found if isinstance(x, ast.Return)] if isinstance(tree, Loop) else found
