"""Which variables may still be read, so that a loop or a branch carries no others."""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compiler.frontend.expression.free_names import parameters, stored_names

Names = frozenset[str]

_DEFERRED = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp)


class _Targets(NamedTuple):
    """What is live where a `break` and a `continue` go."""

    after_loop: Names = frozenset()
    next_trip: Names = frozenset()


class Liveness:
    """The live names in some statements, and in the functions that they define."""

    def __init__(self, statements: Sequence[ast.stmt], at_end: Iterable[str]) -> None:
        # The names that may be read once a statement has ended, by a jump or not.
        self.after: dict[ast.stmt, Names] = {}
        # The names that a loop's trip may read before it binds them.
        self.into_trip: dict[ast.stmt, Names] = {}
        self._scope(statements, frozenset(at_end))

    def _scope(self, statements: Sequence[ast.stmt], at_end: Names) -> None:
        """Analyses one scope. Names that its functions and generators read are live throughout."""
        always: set[str] = set()
        waiting: list[ast.AST] = list(statements)
        while waiting:
            tree = waiting.pop()
            if isinstance(tree, ast.FunctionDef):
                self._scope(tree.body, frozenset())
                always |= _reads(tree) - {*parameters(tree.args), *stored_names(tree.body)}
            elif isinstance(tree, _DEFERRED):
                always |= _reads(tree)
            else:
                waiting += ast.iter_child_nodes(tree)
        self._always = frozenset(always)
        self._block(statements, at_end, _Targets(), is_recorded=True)

    def _block(
        self, body: Sequence[ast.stmt], live: Names, targets: _Targets, is_recorded: bool
    ) -> Names:
        for statement in reversed(body):
            if is_recorded:
                self.after[statement] = live | self._always | targets.after_loop | targets.next_trip
            live = self._statement(statement, live, targets, is_recorded)
        return live

    def _statement(
        self, statement: ast.stmt, live: Names, targets: _Targets, is_recorded: bool
    ) -> Names:
        match statement:
            case ast.Break():
                return targets.after_loop
            case ast.Continue():
                return targets.next_trip
            case ast.Return() | ast.Raise():
                return _reads(statement)
            case ast.If(test=test, body=body, orelse=orelse):
                arms = [self._block(x, live, targets, is_recorded) for x in (body, orelse)]
                return _reads(test).union(*arms)
            case ast.With(items=items, body=body):
                return self._block(body, live, targets, is_recorded).union(*map(_reads, items))
            case ast.For() | ast.While():
                return self._loop(statement, live, targets, is_recorded)
            case ast.FunctionDef(name=name, args=args):
                return live - {name} | _reads(args)
            case ast.AugAssign():
                return live | _reads(statement) | frozenset(stored_names([statement]))
        return live - frozenset(stored_names([statement])) | _reads(statement)

    def _loop(
        self, loop: ast.For | ast.While, live: Names, targets: _Targets, is_recorded: bool
    ) -> Names:
        """The names that are live before a loop.

        One pass over the body finds those at its head: a name is live there because one trip reads
        it, or because what follows the loop does.
        """
        own = frozenset(stored_names([loop.target]) if isinstance(loop, ast.For) else ())
        head = _reads(loop.target if isinstance(loop, ast.For) else loop.test)
        trip = self._block(loop.body, head, _Targets(next_trip=head), is_recorded=False) - own
        into_else = self._block(loop.orelse, live, targets, is_recorded)
        at_head = trip | head | into_else
        if is_recorded:
            self.after[loop] |= into_else  # The `else` runs on what the trips have left.
            self.into_trip[loop] = trip | head | self._always
            self._block(loop.body, at_head | live, _Targets(live, at_head), is_recorded)
        return at_head | live | (_reads(loop.iter) if isinstance(loop, ast.For) else frozenset())


def _reads(tree: ast.AST) -> Names:
    names = [x for x in ast.walk(tree) if isinstance(x, ast.Name)]
    return frozenset(x.id for x in names if isinstance(x.ctx, ast.Load))


def always_jumps(body: Sequence[ast.stmt]) -> bool:
    match body[-1:]:
        case [ast.If(body=then, orelse=otherwise)]:
            return always_jumps(then) and always_jumps(otherwise)
        case [ast.Break() | ast.Continue() | ast.Return() | ast.Raise()]:
            return True
    return False
