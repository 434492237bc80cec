"""Python's expressions as text for the interpreter, with the helpers that they call as `def`s."""

import ast
import collections
import copy
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from compiler.frontend.expression.free_names import parameters, stored_names
from kernelmill.jit.control_flow.definitions import Definition
from kernelmill.jit.control_flow.meanings import (
    BUILTINS,
    WITH_TEXT,
    Known,
    Library,
    Meaning,
    Spread,
    Variables,
    answer_of,
    compared,
    is_dtype,
    is_operand,
    is_plain_object,
    key_of,
    known,
    truth_of,
)
from kernelmill.jit.text.lines import Place, statements_in
from kernelmill.jit.text.names import Names
from kernelmill.jit.tracing.builtin_names import STAND_INS
from kernelmill.jit.tracing.hints import Untranslatable
from kernelmill.jit.tracing.libraries import language_name
from kernelmill.jit.tracing.rendering import Rendering
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import Tracer

# Applied to a generator, these become loops. Each has its first value and its step for an item.
FOLDS = {
    "sum": (0, "{total} = {total} + {item}"),
    "any": (False, "if {item}: return True"),
    "all": (True, "if not {item}: return False"),
}
# A helper is written once for each set of plain objects that it is given, which limits recursion.
_MOST_VARIANTS = 4
_EXPRESSIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Slice)
_EXPRESSIONS += (ast.Tuple, ast.List, ast.Starred)  # type: ignore[assignment]


class ExpressionTranslation:
    def __init__(
        self,
        trace: Trace,
        definition_of: Callable[[types.CodeType], Definition | None],
        outermost: Variables,
        place: Place,
    ) -> None:
        """`outermost` is the scope of the block, and `place` that of the statement in hand."""
        self._outermost, self._place = outermost, place
        self._trace, self._definition_of = trace, definition_of
        self._rendering = Rendering(trace, writes_values=False)
        # The name of each of Python's lists, and the statement that makes it, by the list's id.
        self._lists: dict[int, tuple[str, ast.stmt]] = {}
        self._defs: list[ast.stmt] = []
        # The name of each helper's `def`, by the function and the plain objects that it is given.
        self._helpers: dict[tuple[object, ...], tuple[str, object]] = {}
        self._calling: list[types.CodeType] = []
        # An untranslated statement becomes one that fails if it is reached.
        self._uses_numpy = self._has_untranslated = False
        # The block's variables that a helper reads, and the `def`s that a statement needs first.
        self._shared: set[str] = set()
        self._needed: list[ast.stmt] = []

    def _statements(self, body: Sequence[ast.stmt], variables: Variables) -> list[ast.stmt]:
        raise NotImplementedError

    def _bind(self, variables: Variables, names: Sequence[str]) -> None:
        """Give the text's names to a scope's variables. `names` has one for each assignment."""
        counts = collections.Counter(names)
        variables.renamed = variables.renamed | {
            x: self._trace.names.local(x) for x in sorted(counts)
        }
        variables.single = {name for name, count in counts.items() if count == 1}
        variables.aliases = {k: x for k, x in variables.aliases.items() if k not in counts}

    def _inner(self, variables: Variables, names: Sequence[str]) -> Variables:
        self._bind(inner := copy.copy(variables), names)
        inner.is_outermost = False
        return inner

    def _with_texts(self, tree: Any, variables: Variables) -> Any:
        """A node of the same kind, with each of its parts translated."""

        def new(x: Any) -> Any:
            if isinstance(x, list) and x and isinstance(x[0], ast.stmt):
                return self._statements(x, variables)
            if isinstance(x, list):
                return list(map(new, x))
            return self._text(x, variables) if isinstance(x, ast.expr) else x

        return type(tree)(**{field: new(x) for field, x in ast.iter_fields(tree)})

    def _parameters(self, tree: ast.arguments, outer: Variables, inner: Variables) -> ast.arguments:
        """The parameters of a function that the block defines. Calls may use them as keywords."""
        inner.renamed |= {name: Names.parameter(name) for name in parameters(tree)}
        new: ast.arguments = self._with_texts(tree, outer)
        for field in ("posonlyargs", "args", "kwonlyargs"):
            setattr(new, field, [ast.arg(inner.renamed[x.arg]) for x in getattr(tree, field)])
        new.vararg, new.kwarg = (
            x and ast.arg(inner.renamed[x.arg]) for x in (tree.vararg, tree.kwarg)
        )
        return new

    def _text(self, tree: ast.expr, variables: Variables) -> ast.expr:
        return self._written(self._meaning(tree, variables))

    def _written(self, meaning: Meaning) -> ast.expr:
        if isinstance(meaning, Library):
            self._uses_numpy |= not meaning.name.startswith("math")
            return ast.Name(meaning.name)
        if isinstance(meaning, Spread):
            if meaning.is_named:
                raise Untranslatable("a dict cannot be a value in compiled code")
            return ast.Tuple([*map(self._written, meaning.items.values())])
        return self._rendered(meaning.value) if isinstance(meaning, Known) else meaning

    def _rendered(self, x: Any) -> ast.expr:
        if type(x) is Tracer or isinstance(x, WITH_TEXT) or is_dtype(x):
            self._uses_numpy |= type(x) is not Tracer and isinstance(x, np.generic)
            if isinstance(x, range):
                return ast.Name(f"range{self._rendering((x.start, x.stop, x.step))}")
            return ast.Name(self._rendering(x))
        if isinstance(x, tuple):
            return ast.Tuple([self._rendered(item) for item in x])
        if type(x) is list:
            if id(x) not in self._lists:
                items, name = ast.List([*map(self._rendered, x)]), self._trace.names.local("items")
                self._lists[id(x)] = name, assignment(name, items, self._place)
                self._helpers[id(x),] = name, x  # This keeps its id from being reused.
            return ast.Name(self._lists[id(x)][0])
        if dotted := language_name(x):
            return self._written(Library(dotted))
        raise Untranslatable(f"a {type(x).__name__} cannot be a value in compiled code")

    def _meaning(self, tree: ast.expr, variables: Variables) -> Meaning:
        match tree:
            case ast.Constant(value=value):
                return Known(value)
            case ast.Name(id=name) if name in variables.aliases:
                return variables.aliases[name]  # type: ignore[no-any-return]
            case ast.Name(id=name) if name in variables.renamed:
                return ast.Name(variables.renamed[name])
            case ast.Name(id=name):
                return known(variables.value(name))
            case ast.Attribute():
                return self._attribute(tree, self._meaning(tree.value, variables))
            case ast.Subscript():
                return self._subscript(tree, variables)
            case ast.Call():
                return self._call(tree, variables)
            case ast.Lambda(args=args, body=body):
                inner = self._inner(variables, parameters(args))
                inner.is_within_expression = True
                return ast.Lambda(self._parameters(args, variables, inner), self._text(body, inner))
            case ast.ListComp() | ast.GeneratorExp():
                return self._comprehension(tree, variables)  # type: ignore[no-any-return]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as value)):
                return Known(-value)
            case ast.Compare(left=left, ops=[symbol], comparators=[right]):
                sides = [self._meaning(x, variables) for x in (left, right)]
                if (answer := compared(symbol, *sides)) is not None:
                    return Known(answer)
                first, second = map(self._written, sides)
                return ast.Compare(first, [symbol], [second])
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                truth = truth_of(meaning := self._meaning(operand, variables))
                return (
                    ast.UnaryOp(tree.op, self._written(meaning))
                    if truth is None
                    else Known(not truth)
                )
            case ast.BoolOp(op=word, values=[first, *others]):
                meaning = self._meaning(first, variables)
                rest = others[0] if len(others) == 1 else ast.BoolOp(word, others)
                if (truth := truth_of(meaning)) is None:
                    return ast.BoolOp(word, [self._written(meaning), self._text(rest, variables)])
                return (
                    meaning if truth == isinstance(word, ast.Or) else self._meaning(rest, variables)
                )
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                if (truth := truth_of(self._meaning(test, variables))) is not None:
                    return self._meaning(then if truth else otherwise, variables)
        if not isinstance(tree, _EXPRESSIONS):
            raise Untranslatable(f"`{ast.unparse(tree):.40}` cannot be compiled")
        return self._with_texts(tree, variables)  # type: ignore[no-any-return]

    def _comprehension(self, tree: ast.ListComp | ast.GeneratorExp, outer: Variables) -> Any:
        inner = self._inner(outer, list(stored_names(x.target for x in tree.generators)))
        inner.is_within_expression = True
        clauses = [
            ast.comprehension(
                self._text(x.target, inner),
                self._text(x.iter, inner if at else outer),
                [self._text(test, inner) for test in x.ifs],
                0,
            )
            for at, x in enumerate(tree.generators)
        ]
        return type(tree)(self._text(tree.elt, inner), clauses)

    def _fold(self, name: str, items: ast.GeneratorExp, outer: Variables) -> ast.expr:
        """The call of a `def` with a loop, as the interpreter would unroll a generator."""
        clauses = self._comprehension(items, outer)
        (first, step), place = FOLDS[name], self._place
        total, function = self._trace.names.local("total"), self._trace.names.local(name)
        body = ast.parse(step.format(total=total, item="item")).body
        for tree in ast.walk(body[0]):
            for field, x in ast.iter_fields(tree):
                if isinstance(x, ast.Name) and x.id == "item":
                    setattr(tree, field, clauses.elt)
        for clause in reversed(clauses.generators):
            for test in reversed(clause.ifs):
                body = [ast.If(test, body, [])]
            body = [ast.For(clause.target, clause.iter, body, [])]
        body = [assignment(total, ast.Constant(first), place), *body, ast.Return(ast.Name(total))]
        self._needed.append(function_def(function, [], [*body], place))
        for statement in statements_in(body):
            placed(statement, place)
        return ast.Call(ast.Name(function), [], [])

    def _attribute(self, tree: ast.Attribute, owner: Meaning) -> Meaning:
        name = tree.attr
        if isinstance(owner, Library):
            return Library(f"{owner.name}.{name}")
        if not isinstance(owner, Known) or is_operand(x := owner.value) or is_dtype(x):
            return ast.Attribute(self._written(owner), name)
        if isinstance(tree.ctx, ast.Store):
            raise Untranslatable(f"it assigns to {ast.unparse(tree)}, an attribute of an object")
        member = inspect.getattr_static(x, name, None)
        if isinstance(member, property) and not isinstance(x, type):
            return self._called(Known(member.fget), [owner], {})
        try:
            return known(getattr(x, name))
        except AttributeError as error:
            raise Untranslatable(str(error)) from None

    def _subscript(self, tree: ast.Subscript, variables: Variables) -> Meaning:
        owner, key = (self._meaning(x, variables) for x in (tree.value, tree.slice))
        if isinstance(owner, Known) and not is_operand(x := owner.value):
            if isinstance(tree.ctx, ast.Store):
                raise Untranslatable(f"it assigns to an item of a {type(x).__name__}")
            is_key = isinstance(key, Known) and not self._trace.is_unknown(key.value)
            if is_key and isinstance(x, dict | list | tuple):
                try:
                    return known(x[key.value])  # type: ignore[union-attr]
                except (LookupError, TypeError) as error:
                    raise Untranslatable(f"it raises {error!r}") from None
        return ast.Subscript(self._written(owner), self._written(key))

    def _call(self, tree: ast.Call, variables: Variables) -> Meaning:
        callee = self._meaning(tree.func, variables)
        # `print` is refused first, as the error for its arguments would be less clear.
        if isinstance(callee, Known) and callee.value in (print, STAND_INS["print"]):
            raise Untranslatable("it calls print")
        if isinstance(callee, Known) and callee.value is super and not tree.args:
            first = ast.Name(parameters(variables.definition.tree.args)[0])
            if isinstance(owner := self._meaning(first, variables), Known):
                return Known(super(variables.value("__class__"), owner.value))
        name = BUILTINS.get(id(callee.value), "") if isinstance(callee, Known) else ""
        if name in FOLDS and not tree.keywords and not variables.is_within_expression:
            match tree.args:
                case [ast.GeneratorExp() as items]:
                    return self._fold(name, items, variables)
        args: list[Any] = []
        keywords: dict[str, Any] = {}
        for x in tree.args:
            meaning = self._meaning(x.value if isinstance(x, ast.Starred) else x, variables)
            if not isinstance(x, ast.Starred):
                args.append(meaning)
            elif isinstance(meaning, Known) and isinstance(meaning.value, list | tuple):
                args += map(known, meaning.value)
            elif isinstance(meaning, Spread):
                args += meaning.items.values()
            else:
                args.append(ast.Starred(self._written(meaning)))
        for keyword in tree.keywords:
            meaning = self._meaning(keyword.value, variables)
            if keyword.arg:
                keywords[keyword.arg] = meaning
            elif isinstance(meaning, Spread):
                keywords |= meaning.items
            elif isinstance(meaning, Known) and isinstance(meaning.value, dict):
                keywords |= {name: known(x) for name, x in meaning.value.items()}
            else:
                raise Untranslatable("`**` needs a dict that exists before the loop or the branch")
        return self._called(callee, args, keywords)

    def _called(self, callee: Meaning, args: list[Any], keywords: dict[str, Any]) -> Meaning:
        if isinstance(callee, ast.Name):  # The block defines it.
            keywords = {Names.parameter(name): x for name, x in keywords.items()}
        if isinstance(callee, Known):
            function = self._trace.prepared(callee.value)
            if (answer := answer_of(function, args, keywords)) is not None:
                return answer
            if isinstance(function, functools.partial):
                given = {name: known(x) for name, x in function.keywords.items()}
                args = [*map(known, function.args), *args]
                return self._called(known(function.func), args, given | keywords)
            if isinstance(function, types.MethodType):
                args = [Known(function.__self__), *args]
                return self._called(Known(function.__func__), args, keywords)
            if isinstance(function, types.FunctionType) and id(function) not in BUILTINS:
                return self._helper(function, args, keywords)
            if id(function) in BUILTINS:
                callee = ast.Name(BUILTINS[id(function)])
            elif not is_dtype(function):
                name = getattr(function, "__qualname__", type(function).__name__)
                raise Untranslatable(f"it calls {name}")
            self._uses_numpy |= isinstance(callee, Known)
        named = [ast.keyword(name, self._written(x)) for name, x in keywords.items()]
        return ast.Call(self._written(callee), [*map(self._written, args)], named)

    def _helper(
        self, function: types.FunctionType, args: list[Any], keywords: dict[str, Any]
    ) -> ast.expr:
        """The call of a `def` that has the function's plain objects built in."""
        code, name = function.__code__, function.__name__
        if (definition := self._definition_of(code)) is None:
            is_builtin = any(function is x for x in STAND_INS.values())
            why = "" if is_builtin else ", whose source is not at hand"
            raise Untranslatable(f"it calls {name.lstrip('_') if is_builtin else name}{why}")
        stored = list(stored_names(definition.body))
        passed: dict[str, ast.expr] = {}

        def parameter(name: str, meaning: Any) -> Any:
            if isinstance(meaning, Spread) and name not in stored:
                items = {k: parameter(f"{name}_{k}_", x) for k, x in meaning.items.items()}
                return meaning._replace(items=items)
            if name not in stored and is_plain_object(meaning):
                return meaning
            passed[name] = self._written(meaning)
            return ast.Name(Names.parameter(name))

        given = {k: parameter(k, x) for k, x in self._arguments(function, args, keywords).items()}
        key = code, id(function.__globals__), *map(id, function.__closure__ or ())
        key += (key_of(Spread(given, True)),)
        if key not in self._helpers:
            if self._calling.count(code) == _MOST_VARIANTS:
                raise Untranslatable(f"{name} calls itself with ever other Python objects")
            new = self._trace.names.local(name if name.isidentifier() else "function")
            self._helpers[key] = new, (function, given)
            variables = self._variables_of(function, definition)
            self._bind(variables, [name for name in stored if name not in given])
            variables.renamed |= {name: Names.parameter(name) for name in passed}
            variables.aliases |= {name: x for name, x in given.items() if name not in passed}
            self._calling.append(code)
            body = self._statements(definition.body, variables)
            self._calling.pop()
            place = definition.file, definition.tree.lineno
            self._defs.append(function_def(new, [*map(Names.parameter, passed)], body, place))
        return ast.Call(ast.Name(self._helpers[key][0]), [*passed.values()], [])

    def _arguments(
        self, function: types.FunctionType, args: list[Any], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        """What each of the function's parameters is given."""
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            if any(isinstance(x, ast.Starred) for x in args):
                raise TypeError("`*` needs a tuple that exists before the loop or the branch")
            given = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise Untranslatable(f"in the call of {function.__name__}, {error}") from None
        found: dict[str, Any] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                found[name] = Spread(dict(enumerate(given.get(name, ()))), is_named=False)
            elif parameter.kind is parameter.VAR_KEYWORD:
                found[name] = Spread(given.get(name, {}), is_named=True)
            else:
                found[name] = given[name] if name in given else known(parameter.default)
        return found

    def _variables_of(self, function: types.FunctionType, definition: Definition) -> Variables:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure, unbound = {}, set()
        for name, cell in cells:
            try:
                closure[name] = cell.cell_contents
            except ValueError:
                unbound.add(name)
        scopes = [closure, function.__globals__, cast(Any, function).__builtins__]
        variables, block = Variables(definition, scopes, unbound), self._outermost
        outer = definition.outer
        while outer and outer is not block.definition:
            outer = outer.outer
        # A function that is defined beside the block reads the variables that the block binds.
        shared = [x for x in function.__code__.co_freevars if outer and x in block.renamed]
        variables.renamed = {name: block.renamed[name] for name in shared}
        self._shared.update(shared)
        return variables


def placed(statement: Any, place: Place) -> Any:
    statement.place = place
    return statement


def assignment(name: str, value: ast.expr, place: Place) -> ast.stmt:
    return placed(ast.Assign([ast.Name(name)], value), place)  # type: ignore[no-any-return]


def function_def(
    name: str, names: list[str], body: list[ast.stmt], place: Place
) -> ast.FunctionDef:
    args = ast.arguments([], [ast.arg(x) for x in names], None, [], [], None, [])
    tree = ast.FunctionDef(name=name, args=args, body=body, decorator_list=[])
    return placed(tree, place)  # type: ignore[no-any-return]
