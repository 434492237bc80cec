"""Python's statements as text for the interpreter, with the helpers that they call as `def`s.

A name that the statements do not bind has a value already. If that is an array or a number, it gets
a slot. Anything else, such as `self`, a dict or a function, is looked into here and leaves no mark:

    for _ in range(n):                     def step(u):
        u = self.step(u)                       return u * {0}
                                           u = {1}
                                           for _ in range({2}):
                                               u = step(u)

A statement that has no text becomes a call that fails, since it may be in a branch that never runs.
"""

import ast
import builtins
import collections
import copy
import functools
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.frontend.expression.free_names import parameters, stored_names
from kernelmill.jit.builtin_names import STAND_INS
from kernelmill.jit.definitions import Definition
from kernelmill.jit.hints import Untranslatable
from kernelmill.jit.libraries import language_name
from kernelmill.jit.lines import Place
from kernelmill.jit.names import Names
from kernelmill.jit.rendering import Rendering
from kernelmill.jit.trace import Trace
from kernelmill.jit.tracer import Tracer
from kernelmill.tensors import KeptTensor

UNTRANSLATED = "untranslated"

_CALLED = (
    "abs all any bool complex divmod enumerate float int len list max min pow range reversed round "
    "slice sum tuple zip"
).split()
_BUILTINS = {id(x): name for name in _CALLED for x in (vars(builtins)[name], STAND_INS.get(name))}
del _BUILTINS[id(None)]
# These only ask about their arguments, so one answer holds for every trip.
_QUESTIONS = [
    x
    for name in ("isinstance", "hasattr", "getattr", "callable", "type")
    for x in (vars(builtins)[name], STAND_INS.get(name))
    if x
]
_OPERANDS = (np.ndarray, np.generic, KeptTensor, int, float, complex)
_WITH_TEXT = (*_OPERANDS, str, type(None), type(...), slice, range, np.dtype)
_EXPRESSIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Slice)
_EXPRESSIONS += (ast.Tuple, ast.List, ast.Starred)  # type: ignore[assignment]
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.For, ast.While, ast.If, ast.Return, ast.Expr)
_STATEMENTS += (ast.Break, ast.Continue, ast.Pass)  # type: ignore[assignment]


class Known(NamedTuple):
    """The value of an expression, which is the same in every trip."""

    value: Any


class Library(NamedTuple):
    """A module or a function, by its name in the language."""

    name: str


class Spread(NamedTuple):
    """What a helper's `*args` or `**keywords` is given, by position or by name."""

    items: dict[Any, Any]
    is_named: bool


Part = ast.expr | Known | Library | Spread


class Block(NamedTuple):
    statements: list[ast.stmt]
    rendering: Rendering
    # How many of the first statements make lists that Python has too, and which must not change.
    lists: int
    # The text's name for each variable that the block leaves. "return" is the function's result.
    results: dict[str, str]


class Variables:
    """What the names mean in one scope."""

    def __init__(
        self, definition: Definition, scopes: Sequence[Mapping[str, Any]], unbound: Collection[str]
    ) -> None:
        self.definition, self.scopes, self.unbound = definition, scopes, unbound
        # The text's name for each variable that it binds.
        self.renamed: dict[str, str] = {}
        # Those that are assigned once, and so may simply stand for a plain object.
        self.single: set[str] = set()
        self.aliases: dict[str, Any] = {}

    def value(self, name: str) -> Any:
        for scope in () if name in self.unbound else self.scopes:
            if name in scope:
                return scope[name]
        raise Untranslatable(f"{name} has no value")


class Translation:
    def __init__(
        self, trace: Trace, definition_of: Callable[[types.CodeType], Definition | None]
    ) -> None:
        self._trace, self._definition_of = trace, definition_of
        self._rendering = Rendering(trace, writes_values=False)
        self._lists: dict[int, tuple[str, ast.stmt]] = {}
        self._defs: list[ast.stmt] = []
        # The name of each helper's `def`, by the function and the plain objects that it is given.
        self._helpers: dict[tuple[object, ...], tuple[str, object]] = {}
        self._calling: list[types.CodeType] = []
        self._uses_numpy = False

    @property
    def is_plain(self) -> bool:
        """Whether the block works on numbers that Python has, and on nothing else."""
        tracers = [x for x in self._rendering.slots if type(x) is Tracer]
        return not self._uses_numpy and all(x.is_python and x.register is not None for x in tracers)

    def block(
        self,
        statements: list[ast.stmt],
        variables: Variables,
        read: Collection[str],
        live: Collection[str],
        returns: bool,
    ) -> Block:
        """The variables that are `read` before they are bound, and those that are `live` after."""
        self._outermost, first = variables, statements[0]
        self._place = place = variables.definition.file, first.lineno
        self._bind(variables, list(stored_names(statements)))
        variables.single -= {*read, *live}
        try:
            initial = [
                _assignment(new, self._rendered(variables.value(name)), place)
                for name, new in variables.renamed.items()
                if name in read and name in variables.scopes[1]
            ]
            if isinstance(first, ast.For) and self._is_pythons_to_run(first, variables):
                raise Untranslatable("it runs over a Python container")
        except Untranslatable as refusal:
            raise Untranslatable(refusal.reason, place) from None
        body = self._statements(statements, variables)
        body = [*initial, *self._defs, *body]
        results = {name: new for name, new in variables.renamed.items() if name in live}
        if returns:
            name, results = (
                self._trace.names.local("rest"),
                {"return": self._trace.names.local("result")},
            )
            call = ast.Call(ast.Name(name), [], [])
            body = [_def(name, [], body, place), _assignment(results["return"], call, place)]
        lists = [statement for _, statement in self._lists.values()]
        return Block([*lists, *body], self._rendering, len(lists), results)

    def _is_pythons_to_run(self, loop: ast.For, variables: Variables) -> bool:
        """Either would unroll such a loop, but only the text can stop it on an array's value."""
        over = self._part(loop.iter, variables)
        has_jumps = any(
            isinstance(x, ast.Break | ast.Continue | ast.Return) for x in ast.walk(loop)
        )
        return isinstance(over, Known) and isinstance(over.value, list | tuple) and not has_jumps

    def _bind(self, variables: Variables, names: Sequence[str]) -> None:
        counts = collections.Counter(names)
        variables.renamed = variables.renamed | {
            x: self._trace.names.local(x) for x in sorted(counts)
        }
        variables.single = {name for name, count in counts.items() if count == 1}
        variables.aliases = {k: x for k, x in variables.aliases.items() if k not in counts}

    def _inner(self, variables: Variables, names: Sequence[str]) -> Variables:
        self._bind(inner := copy.copy(variables), names)
        return inner

    def _statements(self, body: Sequence[ast.stmt], variables: Variables) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        for tree in body:
            self._place = place = variables.definition.file, tree.lineno
            try:
                new = self._statement(tree, variables)
            except Untranslatable as refusal:
                new = [ast.Expr(ast.Call(ast.Name(UNTRANSLATED), [], []))]
                vars(new[0])["reason"] = refusal.reason
            for statement in new:
                vars(statement).setdefault("place", place)
            found += new
        return found or [_placed(ast.Pass(), self._place)]

    def _statement(self, tree: ast.stmt, variables: Variables) -> list[ast.stmt]:
        text = functools.partial(self._text, variables=variables)
        match tree:
            case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
                return []
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return self._statement(ast.Assign([target], value), variables)
            case ast.Assign(targets=[ast.Name(id=name) as target], value=value):
                part = self._part(value, variables)
                if name in variables.single and _is_plain_object(part):
                    variables.aliases[name] = part
                    return []
                return [ast.Assign([text(target)], self._written(part))]
            case ast.AugAssign(target=ast.Attribute() | ast.Subscript() as target):
                read = copy.copy(target)
                read.ctx = ast.Load()
                # `self.u += x` changes an array in place, and leaves the attribute as it is.
                if isinstance(part := self._part(read, variables), Known) and _is_array(part.value):
                    whole = ast.Subscript(self._written(part), ast.Constant(...))
                    return [ast.AugAssign(whole, tree.op, text(tree.value))]
            case ast.If(test=test, body=then, orelse=otherwise):
                if (truth := _truth(self._part(test, variables))) is not None:
                    return self._statements(then if truth else otherwise, variables)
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
                if self._part(callee, variables) == Library("np.errstate"):
                    return self._statements(body, variables)
            case ast.FunctionDef(name=name, decorator_list=[]):
                inner = self._inner(variables, [*parameters(tree.args), *stored_names(tree.body)])
                new = _def(variables.renamed[name], [], [], self._place)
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
        return [self._with_parts(tree, variables)]

    def _message(self, tree: ast.expr | None) -> ast.expr | None:
        """The values in an f-string are not known, so their expressions stand for them."""
        if isinstance(tree, ast.JoinedStr):
            parts = [getattr(x, "value", None) for x in tree.values]
            words = [x if isinstance(x, str) else f"<{ast.unparse(x)}>" for x in parts if x]
            return self._rendered("".join(words))
        is_text = isinstance(tree, ast.Constant) and isinstance(tree.value, str)
        return self._rendered(tree.value) if is_text else None  # type: ignore[union-attr]

    def _with_parts(self, tree: Any, variables: Variables) -> Any:
        """The same kind of node, made of its parts' texts."""

        def new(x: Any) -> Any:
            if isinstance(x, list) and x and isinstance(x[0], ast.stmt):
                return self._statements(x, variables)
            if isinstance(x, list):
                return list(map(new, x))
            return self._text(x, variables) if isinstance(x, ast.expr) else x

        return type(tree)(**{field: new(x) for field, x in ast.iter_fields(tree)})

    def _parameters(self, tree: ast.arguments, outer: Variables, inner: Variables) -> ast.arguments:
        """Those of a function that the block itself defines. Calls may name them, so they stay."""
        inner.renamed |= {name: Names.parameter(name) for name in parameters(tree)}
        new: ast.arguments = self._with_parts(tree, outer)
        for field in ("posonlyargs", "args", "kwonlyargs"):
            setattr(new, field, [ast.arg(inner.renamed[x.arg]) for x in getattr(tree, field)])
        new.vararg, new.kwarg = (
            x and ast.arg(inner.renamed[x.arg]) for x in (tree.vararg, tree.kwarg)
        )
        return new

    def _text(self, tree: ast.expr, variables: Variables) -> ast.expr:
        return self._written(self._part(tree, variables))

    def _written(self, part: Part) -> ast.expr:
        if isinstance(part, Library):
            self._uses_numpy |= not part.name.startswith("math")
            return ast.Name(part.name)
        if isinstance(part, Spread):
            if part.is_named:
                raise Untranslatable("a dict cannot be a value in compiled code")
            return ast.Tuple([*map(self._written, part.items.values())])
        return self._rendered(part.value) if isinstance(part, Known) else part

    def _rendered(self, x: Any) -> ast.expr:
        if type(x) is Tracer or isinstance(x, _WITH_TEXT) or _is_dtype(x):
            self._uses_numpy |= type(x) is not Tracer and isinstance(x, np.generic)
            if isinstance(x, range):
                return ast.Name(f"range{self._rendering((x.start, x.stop, x.step))}")
            return ast.Name(self._rendering(x))
        if isinstance(x, tuple):
            return ast.Tuple([self._rendered(item) for item in x])
        if type(x) is list:
            if id(x) not in self._lists:
                items, name = ast.List([*map(self._rendered, x)]), self._trace.names.local("items")
                self._lists[id(x)] = name, _assignment(name, items, self._place)
                self._helpers[id(x),] = name, x  # This keeps its id from passing to another.
            return ast.Name(self._lists[id(x)][0])
        if dotted := language_name(x):
            return self._written(Library(dotted))
        raise Untranslatable(f"a {type(x).__name__} cannot be a value in compiled code")

    def _part(self, tree: ast.expr, variables: Variables) -> Part:
        match tree:
            case ast.Constant(value=value):
                return Known(value)
            case ast.Name(id=name) if name in variables.aliases:
                return variables.aliases[name]  # type: ignore[no-any-return]
            case ast.Name(id=name) if name in variables.renamed:
                return ast.Name(variables.renamed[name])
            case ast.Name(id=name):
                return _known(variables.value(name))
            case ast.Attribute():
                return self._attribute(tree, self._part(tree.value, variables))
            case ast.Subscript():
                return self._subscript(tree, variables)
            case ast.Call():
                return self._call(tree, variables)
            case ast.Lambda(args=args, body=body):
                inner = self._inner(variables, parameters(args))
                return ast.Lambda(self._parameters(args, variables, inner), self._text(body, inner))
            case ast.ListComp() | ast.GeneratorExp():
                return self._comprehension(tree, variables)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as value)):
                return Known(-value)
            case ast.Compare(left=left, ops=[symbol], comparators=[right]):
                sides = [self._part(x, variables) for x in (left, right)]
                if (answer := _compared(symbol, *sides)) is not None:
                    return Known(answer)
                first, second = map(self._written, sides)
                return ast.Compare(first, [symbol], [second])
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                truth = _truth(part := self._part(operand, variables))
                return (
                    ast.UnaryOp(tree.op, self._written(part)) if truth is None else Known(not truth)
                )
            case ast.BoolOp(op=word, values=[first, *others]):
                part = self._part(first, variables)
                rest = others[0] if len(others) == 1 else ast.BoolOp(word, others)
                if (truth := _truth(part)) is None:
                    return ast.BoolOp(word, [self._written(part), self._text(rest, variables)])
                return part if truth == isinstance(word, ast.Or) else self._part(rest, variables)
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                if (truth := _truth(self._part(test, variables))) is not None:
                    return self._part(then if truth else otherwise, variables)
        if not isinstance(tree, _EXPRESSIONS):
            raise Untranslatable(f"`{ast.unparse(tree):.40}` cannot be compiled")
        return self._with_parts(tree, variables)  # type: ignore[no-any-return]

    def _comprehension(self, tree: ast.ListComp | ast.GeneratorExp, outer: Variables) -> ast.expr:
        inner = self._inner(outer, list(stored_names(x.target for x in tree.generators)))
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

    def _attribute(self, tree: ast.Attribute, owner: Part) -> Part:
        name = tree.attr
        if isinstance(owner, Library):
            return Library(f"{owner.name}.{name}")
        if not isinstance(owner, Known) or _is_operand(x := owner.value) or _is_dtype(x):
            return ast.Attribute(self._written(owner), name)
        if isinstance(tree.ctx, ast.Store):
            raise Untranslatable(f"it assigns to {ast.unparse(tree)}, an attribute of an object")
        member = inspect.getattr_static(x, name, None)
        if isinstance(member, property) and not isinstance(x, type):
            return self._called(Known(member.fget), [owner], {})
        try:
            return _known(getattr(x, name))
        except AttributeError as error:
            raise Untranslatable(str(error)) from None

    def _subscript(self, tree: ast.Subscript, variables: Variables) -> Part:
        owner, key = (self._part(x, variables) for x in (tree.value, tree.slice))
        if isinstance(owner, Known) and not _is_operand(x := owner.value):
            if isinstance(tree.ctx, ast.Store):
                raise Untranslatable(f"it assigns to an item of a {type(x).__name__}")
            is_key = isinstance(key, Known) and not self._trace.is_unknown(key.value)
            if is_key and isinstance(x, dict | list | tuple):
                try:
                    return _known(x[key.value])  # type: ignore[union-attr]
                except (LookupError, TypeError) as error:
                    raise Untranslatable(f"it raises {error!r}") from None
        return ast.Subscript(self._written(owner), self._written(key))

    def _call(self, tree: ast.Call, variables: Variables) -> Part:
        callee = self._part(tree.func, variables)
        if isinstance(callee, Known) and callee.value in (print, STAND_INS["print"]):
            raise Untranslatable("it calls print")
        args: list[Any] = []
        keywords: dict[str, Any] = {}
        for x in tree.args:
            part = self._part(x.value if isinstance(x, ast.Starred) else x, variables)
            if not isinstance(x, ast.Starred):
                args.append(part)
            elif isinstance(part, Known) and isinstance(part.value, list | tuple):
                args += map(_known, part.value)
            elif isinstance(part, Spread):
                args += part.items.values()
            else:
                args.append(ast.Starred(self._written(part)))
        for keyword in tree.keywords:
            part = self._part(keyword.value, variables)
            if keyword.arg:
                keywords[keyword.arg] = part
            elif isinstance(part, Spread):
                keywords |= part.items
            elif isinstance(part, Known) and isinstance(part.value, dict):
                keywords |= {name: _known(x) for name, x in part.value.items()}
            else:
                raise Untranslatable("`**` needs a dict that exists before the loop or the branch")
        return self._called(callee, args, keywords)

    def _called(self, callee: Part, args: list[Any], keywords: dict[str, Any]) -> Part:
        if isinstance(callee, ast.Name):  # The block defines it.
            keywords = {Names.parameter(name): x for name, x in keywords.items()}
        if isinstance(callee, Known):
            function = self._trace.prepared(callee.value)
            if (answer := _answer(function, args, keywords)) is not None:
                return answer
            if isinstance(function, functools.partial):
                given = {name: _known(x) for name, x in function.keywords.items()}
                args = [*map(_known, function.args), *args]
                return self._called(_known(function.func), args, given | keywords)
            if isinstance(function, types.MethodType):
                args = [Known(function.__self__), *args]
                return self._called(Known(function.__func__), args, keywords)
            if isinstance(function, types.FunctionType) and id(function) not in _BUILTINS:
                return self._helper(function, args, keywords)
            if id(function) in _BUILTINS:
                callee = ast.Name(_BUILTINS[id(function)])
            elif not _is_dtype(function):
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
            raise Untranslatable(f"it calls {name}, whose source is not at hand")
        if code in self._calling:
            raise Untranslatable(f"{name} calls itself")
        stored = list(stored_names(definition.body))
        passed: dict[str, ast.expr] = {}

        def parameter(name: str, part: Any) -> Any:
            if isinstance(part, Spread) and name not in stored:
                items = {k: parameter(f"{name}_{k}_", x) for k, x in part.items.items()}
                return part._replace(items=items)
            if name not in stored and _is_plain_object(part):
                return part
            passed[name] = self._written(part)
            return ast.Name(Names.parameter(name))

        given = {k: parameter(k, x) for k, x in self._arguments(function, args, keywords).items()}
        key = code, id(function.__globals__), *map(id, function.__closure__ or ())
        key += (_key_of(Spread(given, True)),)
        if key not in self._helpers:
            variables = self._variables_of(function, definition)
            self._bind(variables, [name for name in stored if name not in given])
            variables.renamed |= {name: Names.parameter(name) for name in passed}
            variables.aliases |= {name: x for name, x in given.items() if name not in passed}
            self._calling.append(code)
            body = self._statements(definition.body, variables)
            self._calling.pop()
            new = self._trace.names.local(name if name.isidentifier() else "function")
            place = definition.file, definition.tree.lineno
            self._defs.append(_def(new, [*map(Names.parameter, passed)], body, place))
            self._helpers[key] = new, (function, given)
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
                found[name] = given[name] if name in given else _known(parameter.default)
        return found

    def _variables_of(self, function: types.FunctionType, definition: Definition) -> Variables:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure, unbound = {}, set()
        for name, cell in cells:
            try:
                closure[name] = cell.cell_contents
            except ValueError:
                unbound.add(name)
        scopes = [closure, function.__globals__, function.__builtins__]  # type: ignore[attr-defined]
        variables, block = Variables(definition, scopes, unbound), self._outermost
        outer = definition.outer
        while outer and outer is not block.definition:
            outer = outer.outer
        # A function that is defined beside the block reads the variables that the block binds.
        shared = [x for x in function.__code__.co_freevars if outer and x in block.renamed]
        variables.renamed = {name: block.renamed[name] for name in shared}
        return variables


def _known(x: Any) -> Known | Library:
    name = None if _is_operand(x) or _is_dtype(x) else language_name(x)
    return Library(name) if name else Known(x)


def _key_of(part: object) -> object:
    if isinstance(part, Spread):
        return tuple((name, _key_of(x)) for name, x in part.items.items())
    return (
        id(part.value) if isinstance(part, Known) else part if isinstance(part, Library) else None
    )


def _is_operand(x: object) -> bool:
    return type(x) is Tracer or isinstance(x, _OPERANDS)


def _is_array(x: Any) -> bool:
    return x.is_array if type(x) is Tracer else isinstance(x, np.ndarray)


def _is_dtype(x: object) -> bool:
    if type(x) is Tracer or not isinstance(x, type):
        return type(x) is not Tracer and isinstance(x, np.dtype)
    return x in (bool, int, float, complex) or issubclass(x, np.generic)


def _is_plain_object(part: object) -> bool:
    """Whether it is known, and is more than an array or a number that could be passed."""
    if isinstance(part, Known):
        return type(part.value) is bool or not _is_operand(part.value)
    return isinstance(part, Library)


def _truth(part: object) -> bool | None:
    if isinstance(part, Known) and _is_plain_object(part):
        return bool(part.value)
    return True if isinstance(part, Library) else None


def _compared(symbol: ast.cmpop, left: object, right: object) -> bool | None:
    """The answer, if it does not depend on any array's or number's value."""
    if not all(isinstance(x, Known | Library) for x in (left, right)):
        return None
    sides: list[Any] = [side.value if isinstance(side, Known) else side for side in (left, right)]
    x, y = sides
    if isinstance(symbol, ast.Is | ast.IsNot) and (
        _is_plain_object(left) or _is_plain_object(right)
    ):
        return (x is y or (type(x) is type(y) is Library and x == y)) == isinstance(symbol, ast.Is)
    if any(_is_operand(side) or isinstance(side, list | tuple) for side in (x, y)):
        return None
    if isinstance(symbol, ast.Eq | ast.NotEq):
        return bool(x == y) == isinstance(symbol, ast.Eq)
    return (
        (x in y) == isinstance(symbol, ast.In) if isinstance(symbol, ast.In | ast.NotIn) else None
    )


def _answer(function: Any, args: list[Any], keywords: dict[str, Any]) -> Known | Library | None:
    """The result of a call that only asks about known values."""
    if keywords or not all(isinstance(x, Known) for x in args):
        return None
    values, owner = [x.value for x in args], getattr(function, "__self__", None)
    if isinstance(owner, dict) and function.__name__ in ("get", "items", "keys", "values"):
        found = function(*values)
        return _known(found if function.__name__ == "get" else tuple(found))
    is_length = _BUILTINS.get(id(function)) == "len" and not any(map(_is_operand, values))
    if is_length or any(function is x for x in _QUESTIONS):
        try:
            return _known(function(*values))
        except (TypeError, AttributeError) as error:
            raise Untranslatable(f"it raises {error!r}") from None
    return None


def _placed(statement: Any, place: Place) -> Any:
    statement.place = place
    return statement


def _assignment(name: str, value: ast.expr, place: Place) -> ast.stmt:
    return _placed(ast.Assign([ast.Name(name)], value), place)  # type: ignore[no-any-return]


def _def(name: str, names: list[str], body: list[ast.stmt], place: Place) -> ast.FunctionDef:
    args = ast.arguments([], [ast.arg(x) for x in names], None, [], [], None, [])
    tree = ast.FunctionDef(name=name, args=args, body=body, decorator_list=[])
    return _placed(tree, place)  # type: ignore[no-any-return]
