"""Python's statements as text for the interpreter.

A name that the statements do not bind has a value already. If that is an array or a number, it gets
a slot. Anything else, such as `self`, a dict or a function, is a plain object and is resolved here:

    for _ in range(n):                     def step(u):
        u = self.step(u)                       return u * {0}
                                           u = {1}
                                           for _ in range({2}):
                                               u = step(u)

A statement that has no text becomes a call that fails, since it may be in a branch that never runs.
"""

import ast
import copy
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.frontend.expression.free_names import parameters, stored_names
from kernelmill.jit.control_flow.expressions import (
    ExpressionTranslation,
    assignment,
    function_def,
    placed,
)
from kernelmill.jit.control_flow.meanings import (
    Known,
    Library,
    Variables,
    holds_object,
    is_mutable,
    is_plain_object,
    known,
    truth_of,
)
from kernelmill.jit.tracing.hints import Untranslatable
from kernelmill.jit.tracing.rendering import Rendering
from kernelmill.jit.tracing.tracer import Tracer

_UNTRANSLATED = "untranslated"
# A loop is unrolled if it has at most this many trips, and this many syntax nodes in all of them.
_MOST_FUSED_TRIPS, _MOST_FUSED_NODES = 9, 500
# These always evaluate their first part, and do so first.
_FROM_THE_LEFT = ast.Compare | ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Call | ast.Attribute
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.For, ast.While, ast.If, ast.Return, ast.Expr)
_STATEMENTS += (ast.Break, ast.Continue, ast.Pass)  # type: ignore[assignment]


class Block(NamedTuple):
    statements: list[ast.stmt]
    rendering: Rendering
    # How many of the first statements make lists that Python has too, and which must not change.
    lists: int
    # The text's name for each variable that the block leaves. "return" is the function's result.
    results: dict[str, str]
    # Turns what the text returns into the dict or the named tuple that the function returns.
    rebuild: Callable[[Any], Any]
    # The text's names for those of the lists that may grow.
    growing: list[str]


class Translation(ExpressionTranslation):
    @property
    def is_plain(self) -> bool:
        """Whether the block works on numbers that Python has, and on nothing else."""
        tracers = [x for x in self._rendering.slots if type(x) is Tracer]
        are_python_numbers = all(x.is_python and x.register is not None for x in tracers)
        return are_python_numbers and not (self._uses_numpy or self._has_untranslated)

    def block(
        self,
        statements: list[ast.stmt],
        read: Collection[str],
        live: Collection[str],
        returns: bool,
        growing: Collection[str],
    ) -> Block:
        """Translate the statements.

        `read` are the variables that they read before they bind them, and `live` are those that
        are read afterwards. The lists in the `growing` variables belong to the text from here on.
        """
        variables, place, first = self._outermost, self._place, statements[0]
        variables.is_outermost = True
        # The keys of each dict, or the class of each named tuple, that is returned as a tuple.
        self._returned: set[Any] = set()
        self._bind(variables, [*stored_names(statements), *growing])
        variables.single -= {*read, *live}
        try:
            if isinstance(first, ast.For) and self._items_of(first, variables) is not None:
                raise Untranslatable("it runs over a list")
            body = self._statements(statements, variables)
            if len(self._returned) > 1:
                raise Untranslatable("it returns different kinds of things")
            initial = [
                assignment(new, self._rendered(variables.value(name)), place)
                for name, new in variables.renamed.items()
                if (name in read or name in self._shared) and name in variables.scopes[1]
            ]
        except Untranslatable as refusal:
            raise Untranslatable(refusal.reason, place) from None
        body = [*initial, *self._defs, *body]
        results = {name: new for name, new in variables.renamed.items() if name in live}
        if returns:
            name = self._trace.names.local("rest")
            results = {"return": self._trace.names.local("result")}
            call = ast.Call(ast.Name(name), [], [])
            body = [function_def(name, [], body, place), assignment(results["return"], call, place)]
        lists = [statement for _, statement in self._lists.values()]
        rebuild = functools.partial(_rebuilt, next(iter(self._returned), None))
        own = [self._lists.get(id(variables.value(name)), ("",))[0] for name in growing]
        return Block([*lists, *body], self._rendering, len(lists), results, rebuild, own)

    def is_short(self, tree: ast.AST, block: Block) -> bool:
        """Whether the tree is a loop so short that unrolling it, so that its trips fuse, pays."""
        nodes = [x for statement in block.statements for x in ast.walk(statement)]
        loops = [x for x in ast.walk(tree) if isinstance(x, ast.For)]
        flow = ast.For | ast.While | ast.Break | ast.Continue | ast.If
        if (
            not loops
            or self._has_untranslated
            or sum(isinstance(x, flow) for x in nodes) != len(loops)
        ):
            return False
        if any(isinstance(x, ast.Return) for x in ast.walk(tree)):
            return False
        trips = math.prod(map(self._count_of, loops))
        return trips <= _MOST_FUSED_TRIPS and trips * len(nodes) <= _MOST_FUSED_NODES

    def _count_of(self, loop: ast.For) -> float:
        """The loop's trips if it runs over a range of constants, and otherwise infinity."""
        match loop.iter:
            case ast.Call(func=ast.Name(id="range"), args=args):
                ends = [getattr(self._meaning(x, self._outermost), "value", None) for x in args]
                if all(type(x) is int for x in ends) and ends[2:] != [0]:
                    return len(range(*ends))  # type: ignore[arg-type]
        return math.inf

    def _result(self, tree: ast.expr | None, variables: Variables) -> ast.expr | None:
        """What the traced function returns. The language has no dicts and no named tuples."""
        kind: Any = None
        items: Sequence[ast.expr] = ()
        if isinstance(tree, ast.Dict) and all(isinstance(x, ast.Constant) for x in tree.keys):
            kind, items = tuple(x.value for x in tree.keys), tree.values  # type: ignore[union-attr]
        elif isinstance(tree, ast.Call):
            callee = getattr(self._meaning(tree.func, variables), "value", None)
            fields = getattr(callee, "_fields", ()) if isinstance(callee, type) else ()
            given = dict(zip(fields, tree.args, strict=False)) | {
                x.arg: x.value for x in tree.keywords
            }
            if fields and given.keys() == {*fields}:
                kind, items = callee, [given[name] for name in fields]
        self._returned.add(kind)
        return tree and self._text(tree if kind is None else ast.Tuple([*items]), variables)

    def _over_indices(self, loop: ast.For, variables: Variables) -> list[ast.stmt] | None:
        """A loop over `itertools.count`, `itertools.product` or `np.ndindex`, as plainer loops."""
        if not isinstance(over := loop.iter, ast.Call) or over.keywords or loop.orelse:
            return None
        callee, local = self._meaning(over.func, variables), self._trace.names.local
        function, targets = getattr(callee, "value", None), getattr(loop.target, "elts", [])
        is_grid = function is np.ndindex or callee == Library("np.ndindex")
        if not (is_grid or function is itertools.product or function is itertools.count):
            return None
        args = [self._text(x, variables) for x in over.args]
        if function is itertools.count:
            start, step = args + [ast.Constant(x) for x in (0, 1)][len(args) :]
            number, stride = ast.Name(local("number")), ast.Name(local("step"))
            head = [
                placed(ast.Assign([self._text(loop.target, variables)], number), self._place),
                assignment(number.id, ast.BinOp(number, ast.Add(), stride), self._place),
            ]
            body = [*head, *self._statements(loop.body, variables)]
            return [
                ast.Assign([number], start),
                ast.Assign([stride], step),
                ast.While(ast.Constant(True), body, []),
            ]
        are_ranges = all(getattr(getattr(x, "func", None), "id", "") == "range" for x in args)
        if not targets or not (is_grid or are_ranges) or any(map(_breaks, loop.body)):
            return None
        names: list[ast.expr] = [ast.Name(local("axis")) for _ in targets]
        whole = args[0] if is_grid and len(args) == 1 else ast.Tuple(args)
        place, body = self._place, self._statements(loop.body, variables)
        for target, name in zip(targets[::-1], names[::-1], strict=True):
            items = ast.Call(ast.Name("range"), [name], []) if is_grid else name
            body = [placed(ast.For(self._text(target, variables), items, body, []), place)]
        return [ast.Assign([ast.Tuple(names)], whole), *body]

    def _items_of(self, loop: ast.For, variables: Variables) -> Sequence[Any] | None:
        """The items, if the loop runs over a known list and has no break, continue or return."""
        try:
            over = self._meaning(loop.iter, variables)
        except Untranslatable:
            return None
        jumps = ast.Break | ast.Continue | ast.Return
        is_list = isinstance(over, Known) and issubclass(type(over.value), list | tuple)
        is_whole = not any(isinstance(x, jumps) for x in ast.walk(loop))
        return over.value if is_list and is_whole else None  # type: ignore[union-attr]

    def _written_out(self, loop: ast.For, items: Sequence[Any], outer: Variables) -> list[ast.stmt]:
        """A loop over plain objects, such as a model's layers, with its body once for each."""
        found: list[ast.stmt] = []
        for item in items:
            variables = copy.copy(outer)
            variables.aliases = dict(outer.aliases)
            waiting = [(loop.target, item)]
            for target, x in waiting:
                parts = getattr(target, "elts", ())
                if isinstance(x, list | tuple) and len(x) == len(parts) > 0:
                    waiting += zip(parts, x, strict=True)
                elif not isinstance(target, ast.Name) or target.id in stored_names(loop.body):
                    raise Untranslatable("it assigns to a variable that holds a Python object")
                elif is_plain_object(known(x)):
                    if target.id in outer.definition.read_outside_loops:
                        raise Untranslatable(f"{target.id} holds a Python object after its loop")
                    variables.aliases[target.id] = known(x)
                else:
                    found.append(ast.Assign([self._text(target, outer)], self._rendered(x)))
            found += self._statements(loop.body, variables)
        return found + self._statements(loop.orelse, outer)

    def _statements(self, body: Sequence[ast.stmt], variables: Variables) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        for tree in body:
            self._place = place = variables.definition.file, tree.lineno
            outer, self._needed = self._needed, []
            try:
                new = self._statement(tree, variables)
                new = [*self._needed, *new]
            except Untranslatable as refusal:
                self._has_untranslated = True
                new = [ast.Expr(ast.Call(ast.Name(_UNTRANSLATED), [], []))]
                vars(new[0])["reason"] = refusal.reason
            self._needed = outer
            for statement in new:
                vars(statement).setdefault("place", place)
            found += new
        return found or [placed(ast.Pass(), self._place)]

    def _statement(self, tree: ast.stmt, variables: Variables) -> list[ast.stmt]:
        text = functools.partial(self._text, variables=variables)
        if plainer := _without_walrus(tree):
            return self._statements(plainer, variables)
        match tree:
            case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
                return []
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return self._statement(ast.Assign([target], value), variables)
            case ast.Assign(targets=[ast.Name(id=name) as target], value=value):
                meaning = self._meaning(value, variables)
                if name in variables.single and is_plain_object(meaning):
                    variables.aliases[name] = meaning
                    return []
                return [ast.Assign([text(target)], self._written(meaning))]
            case ast.AugAssign(target=ast.Attribute() | ast.Subscript() as target):
                read = copy.copy(target)
                read.ctx = ast.Load()
                # `self.u += x` changes an array in place, and leaves the attribute as it is.
                if isinstance(meaning := self._meaning(read, variables), Known) and is_mutable(
                    meaning.value
                ):
                    whole = ast.Subscript(self._written(meaning), ast.Constant(...))
                    return [ast.AugAssign(whole, tree.op, text(tree.value))]
            case ast.If(test=test, body=then, orelse=otherwise):
                if (truth := truth_of(self._meaning(test, variables))) is not None:
                    return self._statements(then if truth else otherwise, variables)
            case ast.For() if any(
                map(holds_object, items := self._items_of(tree, variables) or ())
            ):
                return self._written_out(tree, items, variables)
            case ast.For() if loops := self._over_indices(tree, variables):
                return loops
            case ast.Return(value=result) if variables.is_outermost:
                return [ast.Return(self._result(result, variables))]
            case ast.Delete(targets=targets) if all(isinstance(x, ast.Name) for x in targets):
                return []
            case ast.Assert(test=test, msg=message):
                return [ast.Assert(text(test), self._message(message))]
            case ast.Raise(exc=ast.expr() as error):
                kind, given = (
                    (error.func, error.args) if isinstance(error, ast.Call) else (error, [])
                )
                name = getattr(kind, "attr", None) or getattr(kind, "id", "Exception")
                args = [x for x in map(self._message, given[:1]) if x]
                return [ast.Raise(ast.Call(ast.Name(name), args, []))]
            case ast.With(items=[ast.withitem(context_expr=ast.Call(func=callee))], body=body):
                if self._meaning(callee, variables) == Library("np.errstate"):
                    return self._statements(body, variables)
            case ast.FunctionDef(name=name, decorator_list=[]):
                inner = self._inner(variables, [*parameters(tree.args), *stored_names(tree.body)])
                new = function_def(variables.renamed[name], [], [], self._place)
                new.args = self._parameters(tree.args, variables, inner)
                new.body = self._statements(tree.body, inner)
                return [new]
            case ast.Import(names=names) | ast.ImportFrom(names=names) if all(
                x.asname or x.name.isidentifier() for x in names
            ):
                imports = copy.copy(tree)
                imports.names = [
                    ast.alias(x.name, variables.renamed[x.asname or x.name]) for x in names
                ]
                return [imports]
        if not isinstance(tree, _STATEMENTS):
            raise Untranslatable(f"`{ast.unparse(tree).split()[0].rstrip(':')}` cannot be compiled")
        return [self._with_texts(tree, variables)]

    def _message(self, tree: ast.expr | None) -> ast.expr | None:
        """An error's message. An f-string's values are unknown, so their source stands for them."""
        if isinstance(tree, ast.JoinedStr):
            parts = [getattr(x, "value", None) for x in tree.values]
            words = [x if isinstance(x, str) else f"<{ast.unparse(x)}>" for x in parts if x]
            return self._rendered("".join(words))
        is_text = isinstance(tree, ast.Constant) and isinstance(tree.value, str)
        return self._rendered(tree.value) if is_text else None  # type: ignore[union-attr]


def _rebuilt(kind: Any, result: Any) -> Any:
    if kind is None:
        return result
    return dict(zip(kind, result, strict=True)) if isinstance(kind, tuple) else kind(*result)


def _breaks(tree: ast.AST) -> bool:
    """Whether the tree has a `break` of the loop around it."""
    inner = (
        getattr(tree, "orelse", ())
        if isinstance(tree, ast.For | ast.While)
        else ast.iter_child_nodes(tree)
    )
    return isinstance(tree, ast.Break) or any(map(_breaks, inner))


def _without_walrus(tree: ast.stmt) -> list[ast.stmt] | None:
    """An `if` or a `while` whose condition begins with a `:=`, with that as an assignment."""
    if not isinstance(tree, ast.If | ast.While) or (isinstance(tree, ast.While) and tree.orelse):
        return None
    first: Any = tree.test
    while isinstance(first, _FROM_THE_LEFT):
        first = next(x for x in ast.iter_child_nodes(first) if isinstance(x, ast.expr))
    if not isinstance(first, ast.NamedExpr):
        return None
    test = copy.deepcopy(tree.test, {id(first): ast.Name(first.target.id, ast.Load())})
    assign = ast.copy_location(ast.Assign([first.target], first.value), tree)
    if isinstance(tree, ast.If):
        return [assign, ast.copy_location(ast.If(test, tree.body, tree.orelse), tree)]
    leave = ast.If(ast.UnaryOp(ast.Not(), test), [ast.copy_location(ast.Break(), tree)], [])
    body = [assign, ast.copy_location(leave, tree), *tree.body]
    return [ast.copy_location(ast.While(ast.Constant(True), body, []), tree)]
