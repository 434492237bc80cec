"""What rewritten code calls at each loop, branch and call. Outside a trace, Python runs them."""

import ast
import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from compiler.frontend.expression.free_names import stored_names
from kernelmill.jit.control_flow.blocks import interpreted
from kernelmill.jit.control_flow.definitions import Definition, FunctionTree, live_before, own_nodes
from kernelmill.jit.control_flow.lists import rebound_lists, unshared
from kernelmill.jit.control_flow.meanings import Variables
from kernelmill.jit.control_flow.translation import Translation
from kernelmill.jit.tracing.active import active
from kernelmill.jit.tracing.hints import Unrolled, Untranslatable
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import Tracer

# The names that a translated tree has for its condition, for its result, and for the middle of a
# chain of comparisons. No variable can have them.
CONDITION, RESULT, MIDDLE = " condition", " result", " kept"

# Python runs a loop over its own numbers alone for this many trips, before it is compiled instead.
_MOST_PLAIN_TRIPS = 1000
_MOST_TRIPS_IN_A_SECOND_TRY = 20_000


class _Pending(threading.local):
    """What one call of a site leaves for the next, which follows at once."""

    value: Any = None
    middle: Any = None
    variables: dict[str, Any]
    unrolled: Unrolled


_pending = _Pending()


class Site:
    def __init__(self, definition: Definition, tree: ast.stmt | ast.expr, is_test: bool) -> None:
        """`is_test` says that only the expression's truth matters, and not its value."""
        self._definition, self._tree, self._is_test = definition, tree, is_test

    @staticmethod
    def definition_of(code: CodeType) -> Definition | None:
        """The definition that rewritten code was made from. None for any other code."""
        sites = [x for x in code.co_consts if type(x) is Site]
        return next((x._definition for x in sites if isinstance(x._tree, FunctionTree)), None)

    def same(self, x: Any) -> Any:
        return x

    def keep_middle(self, x: Any) -> Any:
        """Keep the `b` of `a < b < c`, which must be evaluated only once."""
        _pending.middle = x
        return x

    def middle(self) -> Any:
        return _pending.middle

    def taken(self) -> Any:
        """The value that `takes`, `compiles_loop` or `compiles_fold` has just left."""
        value, _pending.value = _pending.value, None
        return value

    def binds(self, name: str) -> bool:
        """Whether the block that has just been compiled leaves a value for this variable."""
        return name in _pending.variables

    def value(self, name: str) -> Any:
        return _pending.variables.pop(name)

    def callee(self, function: Any) -> Any:
        if (trace := active.get()) is None:
            return function
        if any(function is x for x in (bool, int, float, complex)):
            return _conversion(trace, function)
        return _sum if function is sum else trace.prepared(function)

    def identical(self, x: Any, y: Any) -> Any:
        """`x is y`. Bools compare by value, since a tracer may stand for True or False."""
        return x == y if isinstance(x, bool) and isinstance(y, bool) else x is y

    def negated(self, x: Any) -> Any:
        if (trace := active.get()) and trace.is_unknown(x):
            return trace.record(lambda text: f"not bool({text(x)})", None, gives="python")
        return not x

    def takes(self, condition: Any) -> bool:
        """Whether the branch is compiled. `taken` then gives its value, and else the condition."""
        trace, tree = active.get(), self._tree
        if trace is None or not trace.is_unknown(condition):
            _pending.value = condition
            return False
        if not condition.is_list and any(size != 1 for size in condition.traced_shape):
            raise trace.error(
                "an array is neither true nor false: write np.where(c, a, b), any() or all()"
            )
        given = {CONDITION: condition, MIDDLE: _pending.middle}
        try:
            self._compile(trace, sys._getframe(1), given, self._with_condition())
        except Untranslatable as refusal:
            if trace.unrolled and (_leaves_loop(tree) or self._returns_from_loop()):
                raise trace.unknown_branch(condition) from None
            raise trace.error(
                f"an array's value decides the branch at line {tree.lineno}, which jit cannot "
                f"compile: {refusal.reason}",
                refusal.place,
                needs=condition,
            ) from None
        return True

    def _returns_from_loop(self) -> bool:
        returns = any(isinstance(x, ast.Return) for x in own_nodes([self._tree]))
        return returns and self._definition.rest(self._tree) is None  # type: ignore[arg-type]

    def _with_condition(self) -> ast.stmt:
        """The site as a statement, whose condition has been evaluated."""
        condition, tree = ast.Name(CONDITION, ast.Load()), self._tree
        new: Any
        match tree:
            case ast.BoolOp(op=word, values=[_, rest]):
                new = ast.BoolOp(word, [condition, rest])
            case _:
                new = copy.copy(tree)
                new.test = condition
        if self._is_test:
            new = ast.If(new, *[[_result_of(ast.Constant(x), tree)] for x in (True, False)])
        statement = new if isinstance(new, ast.stmt) else _result_of(new, tree)
        return ast.fix_missing_locations(ast.copy_location(statement, tree))

    def compiles_loop(self) -> bool:
        place = self._definition.file, self._tree.lineno
        if (trace := active.get()) is None:
            return False
        refusal, is_plain = trace.hints.unrolled.get(self), False
        try:
            assert isinstance(self._tree, ast.stmt)
            if not refusal and self._compile(trace, sys._getframe(1), {}, self._tree):
                return True
            is_plain = not refusal
        except Untranslatable as found:
            refusal = found.reason, found.place
        _pending.unrolled = Unrolled(self, place, *refusal or ("", place), is_plain)
        return False

    def compiles_fold(self) -> bool:
        """Whether `sum`, `any` or `all` of a generator is compiled. `taken` gives its value."""
        if (trace := active.get()) is None or self in trace.hints.unrolled:
            return False
        assert isinstance(self._tree, ast.expr)
        try:
            return self._compile(trace, sys._getframe(1), {}, _result_of(self._tree, self._tree))
        except Untranslatable:
            return False

    @contextlib.contextmanager
    def unrolled(self) -> Iterator[None]:
        """Note, for as long as it lasts, that Python is running this loop."""
        if (trace := active.get()) is None:
            yield
            return
        trace.unrolled.append(loop := _pending.unrolled)
        try:
            yield
        finally:
            trace.unrolled.remove(loop)

    def trip(self) -> None:
        """Called as each trip that Python makes begins."""
        if (trace := active.get()) is None:
            return
        if (plain := [x for x in trace.unrolled if x.is_plain]) or trace.hints.unrolls_all:
            trace.plain_trips += 1
        if plain and trace.plain_trips > _MOST_PLAIN_TRIPS:
            trace.hints.long.add(plain[0].site)
            raise trace.again()
        if trace.hints.unrolls_all and trace.plain_trips > _MOST_TRIPS_IN_A_SECOND_TRY:
            raise trace.error("the loop is too long for Python to run")

    def _compile(self, trace: Trace, frame: Any, given: dict[str, Any], first: ast.stmt) -> bool:
        """Add the statement to the trace as a block. False if Python had better run it."""
        definition, tree, statements = self._definition, self._tree, [first]
        place = definition.file, tree.lineno
        live = definition.live_after(tree) if isinstance(tree, ast.stmt) else frozenset([RESULT])
        returns = any(isinstance(x, ast.Return) for x in own_nodes(statements))
        if _leaves_loop(tree):
            raise Untranslatable("it leaves a loop that Python runs", place)
        if returns:
            if (rest := definition.rest(tree)) is None:  # type: ignore[arg-type]
                raise Untranslatable(
                    "it returns from a try, or from a loop that Python runs", place
                )
            statements, live = [first, *rest], frozenset()
        if not given and trace.hints.unrolls_all:
            raise Untranslatable("it needs Python's own numbers", place)
        stored = set(stored_names(statements))
        if outside := sorted(stored & definition.declared):
            raise Untranslatable(f"it assigns to {outside[0]}, outside the function", place)
        changed = rebound_lists(definition, ast.Module(statements, []))
        may_grow = isinstance(tree, ast.stmt) and trace.hints.grows_lists
        lists = unshared(changed, frame.f_locals) if may_grow else []
        scopes = [given, dict(frame.f_locals), frame.f_globals, frame.f_builtins]
        own = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
        variables = Variables(definition, scopes, own - scopes[1].keys())
        translation = Translation(trace, self.definition_of, variables, place)
        read = live_before(statements, live)
        with trace.translating(), contextlib.ExitStack() as ending:
            # A reference that lingered in a cycle would make the function's lists look shared.
            ending.callback(scopes[1].clear)
            ending.callback(vars(translation).clear)
            block = translation.block(statements, read, live, returns, lists)
            if not given and translation.is_plain and self not in trace.hints.long:
                return False
            if not given and trace.hints.fuses_short_loops and translation.is_short(tree, block):
                trace.has_short_loop = True
                raise Untranslatable("it is short", place)
            _pending.variables = interpreted(trace, self, block, is_loop=not given)
        if not given:
            trace.has_compiled_loop = True
            trace.has_loop_near_try |= definition.has_try
        _pending.value = block.rebuild(
            _pending.variables.pop("return" if returns else RESULT, None)
        )
        return True


def _result_of(value: ast.expr, place: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(RESULT, ast.Store())], value), place)


def _leaves_loop(tree: ast.AST) -> bool:
    """Whether it has a `break` or a `continue` of a loop around it."""
    if isinstance(tree, ast.For | ast.While):
        return any(map(_leaves_loop, tree.orelse))
    is_jump = isinstance(tree, ast.Break | ast.Continue)
    return is_jump or any(map(_leaves_loop, ast.iter_child_nodes(tree)))


def _sum(items: Any, /, *start: Any, **keywords: Any) -> Any:
    """Python's own `sum` would take the items of a list that grows one by one."""
    if type(items) is Tracer and items.is_list and not keywords:
        return items.reduced("sum", *start)
    return sum(items, *start, **keywords)


def _conversion(trace: Trace, kind: type) -> Callable[..., Any]:
    """A stand-in for `bool`, `int`, `float` or `complex`, which takes unknown values too."""

    def convert(*args: Any, **keywords: Any) -> Any:
        if keywords or not any(map(trace.is_unknown, args)):
            return kind(*args, **keywords)
        items = [
            x.item() if type(x) is Tracer and x.is_array and x.traced_shape else x for x in args
        ]
        return trace.record(
            lambda text: f"{kind.__name__}({text.arguments(items, {})})", None, gives="python"
        )

    return convert
