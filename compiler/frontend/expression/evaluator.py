"""Interpreting expressions when planning. Each op on arrays adds to the graph."""

import ast
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, DType
from compiler.errors import Failure, LimitError, ProgramError, quoted
from compiler.frontend.arrays.arguments import known_int
from compiler.frontend.arrays.cells import Cell, in_cell
from compiler.frontend.arrays.conversion import as_operand, describe
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.order import note_order
from compiler.frontend.arrays.python_numbers import formula_value
from compiler.frontend.arrays.sequences import (
    LazyIterator,
    PythonList,
    Range,
    contents,
    indexed,
    items_of,
    iterate,
)
from compiler.frontend.arrays.untyped import Untyped, is_operand, kind_of, shape_of, typed
from compiler.frontend.expression import (
    growth,
    list_functions,
    list_methods,
    members,
    operators,
    strict,
)
from compiler.frontend.expression.flow.bindings import MaybeBound, Unreadable
from compiler.frontend.expression.flow.branches import Condition, Exit, branch
from compiler.frontend.expression.free_names import WEIGHTS, defaults_of, words_of
from compiler.frontend.expression.members import AtIndexer, Method
from compiler.frontend.expression.namespaces import PREDEFINED, callee
from compiler.frontend.expression.operators import (
    LONGEST_TEXT,
    decided,
    is_elementwise_truth,
    truth_of,
)
from compiler.frontend.expression.scopes import UNBOUND, Closure, Scope
from compiler.frontend.expression.source import Source
from compiler.frontend.extents import SizeNeeded
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.known import DependsOnData, is_within_reach, scalars
from compiler.frontend.tracing import TracingContext, current, op
from compiler.ir.value import Value

_DEEPEST_RECURSION = 24
_NOT_FORMULAS = "is not supported: an expression holds arrays, numbers, lists, operators and calls"
_UNSUPPORTED = {
    ast.Dict: "a dict",
    ast.Set: "a set",
    ast.NamedExpr: "`:=`",
    ast.Starred: "`*` here",
}


class Weights:
    """What the name `weights` means: every input by its name, which need not be an identifier."""


class Evaluator:
    """Evaluates expressions. A subclass runs the statements of the functions that they call."""

    def __init__(self, source: Source, tracing: TracingContext, inputs: dict[str, object]) -> None:
        self.source, self.tracing, self.inputs = source, tracing, inputs
        self.scope = Scope({}, Scope(inputs))
        # The loops that must be unrolled and the branches that must be decided, each with why.
        self.unrolled: dict[object, str] = {}
        # Whether the text has said `import strict`.
        self.is_strict = False
        self.growth = growth.Growth()
        self._calling: list[ast.AST] = []

    def assign(self, target: ast.expr, value: object) -> None:
        raise NotImplementedError

    def run_function(self, body: list[ast.stmt]) -> object:
        raise NotImplementedError

    def evaluate(self, tree: ast.expr) -> object:
        self.tracing.spend(1)
        try:
            if (rule := _RULES.get(type(tree))) is None:
                raise ProgramError(f"{_UNSUPPORTED.get(type(tree), 'this')} {_NOT_FORMULAS}")
            if not isinstance(tree, ast.Subscript | ast.Call):
                found = rule(self, tree)
            else:  # A fault at run time then names this very part of its statement.
                with self.tracing.at(self.source.place(tree)):
                    found = rule(self, tree)
            return self.growth.made(tree, found, self.scope) if type(found) is PythonList else found
        except ProgramError as error:
            raise self.located(error, tree) from None

    def located(self, error: ProgramError, tree: ast.expr | ast.stmt) -> ProgramError:
        """The error, with its line and column.

        If a size is needed, asking for its value raises `MustUnroll` or an error that says more.
        """
        if isinstance(error, SizeNeeded):
            try:
                formula_value(error.length, "this array's size")
            except ProgramError as unknown:
                error = unknown
        return self.source.locate(error, tree)

    def _constant(self, tree: ast.Constant) -> object:
        if isinstance(tree.value, bytes):
            raise ProgramError(f"bytes {_NOT_FORMULAS}")
        if isinstance(tree.value, int | float) and tree.value > sys.float_info.max:
            raise ProgramError("this number is too large for any dtype")
        return tree.value

    def _name(self, tree: ast.Name) -> object:
        if (found := self.scope.find(tree.id)) is not UNBOUND:
            return self._bound(found)
        if tree.id in PREDEFINED:
            return PREDEFINED[tree.id]
        raise self.undefined(tree.id)

    def _bound(self, found: object) -> object:
        if isinstance(found, Unreadable):
            raise found.error
        if isinstance(found, MaybeBound):
            self.tracing.fail_if(op("LogicalNot", found.is_bound), found.cause)
            return found.value
        return found

    def undefined(self, name: str) -> ProgramError:
        return (Failure if name in self.source.stored else ProgramError)(
            f"{quoted(name)} is not defined; the inputs are {quoted(list(self.inputs), 200)}"
        )

    def _binary(self, tree: ast.BinOp) -> object:
        """Walks the left operands with no recursion, as a long sum is a deep tree on that side."""
        chain = [tree]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.evaluate(chain[-1].left)
        for step in reversed(chain):
            right = self.evaluate(step.right)
            try:
                result = self.operate(step.op, result, right)
            except ProgramError as error:
                raise self.located(error, step) from None
        return result

    def operate(self, symbol: ast.AST, *operands: object) -> object:
        result = (strict if self.is_strict else operators).apply(symbol, *operands)
        note_order(result, operands)
        return self._counted(result)

    def _counted(self, result: object) -> object:
        """Counts the result towards the limit on ops, unless it was worked out when planning."""
        self.tracing.spend(2)
        if isinstance(result, Value | Untyped | Cell):
            self.tracing.count_op()
        return result

    def _unary(self, tree: ast.UnaryOp) -> object:
        operand = self.evaluate(tree.operand)
        if isinstance(tree.op, ast.Not) and not is_elementwise_truth(operand, "not"):
            return self._negated(truth_of(operand))
        return self.operate(tree.op, operand)

    def _negated(self, answer: Condition) -> Condition:
        if isinstance(answer, bool):
            return not answer
        self.tracing.python_bools.add(opposite := op("LogicalNot", answer))
        return opposite

    def test(self, tree: ast.expr) -> Condition:
        """The truth of a condition, whose parts may be of any types."""
        match tree:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._negated(self.test(operand))
            case ast.BoolOp(op=word, values=[first, *others]):
                answer = self.test(first)
                for other in others:
                    arms = (lambda: self.test(other), lambda: isinstance(word, ast.Or))  # noqa: B023
                    found = self.choose(
                        tree, answer, *(arms if isinstance(word, ast.And) else arms[::-1])
                    )
                    answer = truth_of(found)
                return answer
        try:
            return truth_of(self.evaluate(tree))
        except ProgramError as error:
            raise self.located(error, tree) from None

    def flag(self, tree: ast.expr | ast.stmt, condition: Condition) -> Condition:
        """A branch's condition, as a Python bool if the branch must be decided when planning."""
        if tree not in self.unrolled:
            return condition
        try:
            return decided(condition)
        except DependsOnData:
            raise DependsOnData(
                f"this branch depends on an array's values, and {self.unrolled[tree]}"
            ) from None

    def choose(
        self,
        tree: ast.expr,
        condition: Condition,
        then: Callable[[], object],
        otherwise: Callable[[], object],
    ) -> object:
        """The value of one of two expressions. The other is not evaluated."""
        arms = (lambda: Exit(value=in_cell(then()))), (lambda: Exit(value=in_cell(otherwise())))
        condition = self.flag(tree, condition)
        return self._counted(branch(self.scope, tree, condition, *arms).value)

    def _compare(self, tree: ast.Compare) -> object:
        def chain(left: object, at: int) -> object:
            right = self.evaluate(tree.comparators[at])
            holds = self.operate(tree.ops[at], left, right)
            if at + 1 == len(tree.ops):
                return holds
            if is_elementwise_truth(holds, "and"):
                return self.operate(ast.And(), holds, chain(right, at + 1))
            return self._either(tree, ast.And(), holds, lambda: chain(right, at + 1))

        return chain(self.evaluate(tree.left), 0)

    def _logical(self, tree: ast.BoolOp) -> object:
        word = "and" if isinstance(tree.op, ast.And) else "or"
        result = self.evaluate(tree.values[0])
        for following in tree.values[1:]:
            if is_elementwise_truth(result, word):
                other = self.evaluate(following)
                if kind_of(as_operand(contents(other))) != "bool":
                    raise ProgramError(f"`{word}` takes bools: write where(condition, a, b)")
                result = self.operate(tree.op, result, other)
            else:
                result = self._either(
                    tree, tree.op, result, functools.partial(self.evaluate, following)
                )
        return result

    def _either(
        self, tree: ast.expr, word: ast.boolop, first: object, second: Callable[[], object]
    ) -> object:
        """`first and second()`, or the same with `or`. Beside an array it is elementwise."""
        may_be_mixed = tree in self.unrolled and isinstance(first, Value) and first.dtype is BOOLEAN
        if may_be_mixed and is_elementwise_truth(other := second(), "and"):
            return self.operate(word, first, other)
        arms = (second, lambda: first)
        return self.choose(
            tree, truth_of(first), *(arms if isinstance(word, ast.And) else arms[::-1])
        )

    def _choice(self, tree: ast.IfExp) -> object:
        arms = [functools.partial(self.evaluate, x) for x in (tree.body, tree.orelse)]
        condition = self.evaluate(tree.test)
        if is_elementwise_truth(condition, "if"):
            return self._where(condition, *(arm() for arm in arms))
        answer = truth_of(condition)
        if tree in self.unrolled and not is_within_reach(typed(answer, BOOLEAN), scalars):
            # Numbers of two dtypes are promoted, as by `where`.
            choices = [arm() for arm in arms]
            if all(is_operand(x) and not shape_of(x) for x in map(contents, choices)):
                return self._where(answer, *choices)
        return self.choose(tree, answer, *arms)

    def _where(self, *operands: object) -> object:
        return self._counted(members.call(FUNCTIONS["np.where"], operands, {}))

    def _items(self, trees: Sequence[ast.expr]) -> list[object]:
        items: list[object] = []
        for tree in trees:
            if isinstance(tree, ast.Starred):
                items += items_of(self.evaluate(tree.value))
            else:
                items.append(in_cell(self.evaluate(tree)))
        return items

    def _comprehension(self, tree: ast.ListComp | ast.GeneratorExp) -> object:
        scope = Scope({}, self.scope)

        def expand(clauses: list[ast.comprehension], items: Iterator[object]) -> Iterator[object]:
            for item in items:
                self.assign(clauses[0].target, item)
                if not all(decided(self.evaluate(test)) for test in clauses[0].ifs):
                    continue
                if rest := clauses[1:]:
                    yield from expand(rest, iterate(in_cell(self.evaluate(rest[0].iter))))
                else:
                    yield in_cell(self.evaluate(tree.elt))

        # As in Python, only the first iterable is evaluated before an item is asked for.
        steps = expand(tree.generators, iterate(in_cell(self.evaluate(tree.generators[0].iter))))
        items = iter(lambda: self._within(scope, lambda: next(steps, UNBOUND)), UNBOUND)
        return PythonList(list(items)) if isinstance(tree, ast.ListComp) else LazyIterator(items)

    def _within(self, scope: Scope, work: Callable[[], Any]) -> Any:
        outer, self.scope = self.scope, scope
        try:
            return work()
        finally:
            self.scope = outer

    def _text(self, tree: ast.JoinedStr) -> str:
        text = ""
        for part in tree.values:
            if isinstance(part, ast.FormattedValue) and (part.format_spec or part.conversion != -1):
                raise ProgramError("an f-string takes no format here")
            value = self.evaluate(part.value if isinstance(part, ast.FormattedValue) else part)
            text += (
                value
                if isinstance(value, str)
                else str(known_int(contents(value), "a part of an f-string"))
            )
            if len(text) > LONGEST_TEXT:
                raise LimitError(f"a text is over the limit of {LONGEST_TEXT} characters")
        return text

    def _slice(self, tree: ast.Slice) -> slice:
        return slice(*[x and self.evaluate(x) for x in (tree.lower, tree.upper, tree.step)])

    def owner_and_key(self, tree: ast.Subscript) -> tuple[object, object]:
        key = contents(self.evaluate(tree.slice))
        if isinstance(key, str) and isinstance(tree.value, ast.Name) and tree.value.id == WEIGHTS:
            return Weights(), key
        return self.evaluate(tree.value), key

    def subscript(self, owner: object, key: object) -> object:
        if isinstance(owner, Weights) and isinstance(key, str):
            if key not in self.inputs:
                raise self.undefined(key)
            return self.inputs[key]
        if isinstance(owner, Function) and owner.is_indexed:
            return self._counted(owner(key if isinstance(key, tuple) else [key], {}))
        if isinstance(owner, AtIndexer):
            return AtIndexer(owner.array, key)
        if isinstance(owner, TracedList):
            return self._counted(owner.item(key))
        if isinstance(owner, list | tuple | Range):
            items = items_of(owner) if isinstance(owner, Range) else owner
            found = items[list_methods.position(key, len(items))]
            self.tracing.spend(len(items) if isinstance(key, slice) else 0)
            return (
                PythonList(found) if isinstance(key, slice) and isinstance(found, list) else found
            )
        if not (isinstance(owner, Cell) or is_operand(owner)):
            raise ProgramError(f"{describe(owner)} cannot be indexed")
        need_shapes_unless_mask(key)
        return self._counted(indexed(owner, key))

    def _attribute(self, tree: ast.Attribute) -> object:
        owner = self.evaluate(tree.value)
        if isinstance(owner, TracedList):
            return list_methods.of_traced_list(owner, tree.attr)
        if isinstance(owner, list) and tree.attr in growth.CHANGING:
            return list_methods.of_python_list(owner, tree.attr, self.growth)
        return members.attribute(owner, tree.attr)

    def closure(self, tree: ast.FunctionDef | ast.Lambda) -> Closure:
        if tree.args.kwarg:
            raise ProgramError("a function takes no ** here: name its keyword arguments")
        defaults = {name: in_cell(self.evaluate(x)) for name, x in defaults_of(tree.args).items()}
        return Closure(getattr(tree, "name", "lambda"), tree, defaults, self.scope)

    def _call(self, tree: ast.Call) -> object:
        if isinstance(tree.func, ast.Name):
            # A value may be called `max` or `mean`, and the function still be used.
            function = self._bound(self.scope.find(tree.func.id))
            if not isinstance(function, Closure | Function | Method | DType):
                own = strict.BUILTINS.get(tree.func.id) if self.is_strict else None
                function = own or callee(tree.func.id)
        else:
            function = self.evaluate(tree.func)
        args = self._items(tree.args)
        words = [] if isinstance(function, Closure) or not tree.keywords else words_of(tree)
        keywords: dict[str, object] = {}
        for keyword in tree.keywords:
            if keyword.arg is None or keyword.arg in keywords:
                raise ProgramError("each keyword argument must be written out, and once")
            keywords[keyword.arg] = (
                self._word(keyword.value)
                if keyword.value in words
                else in_cell(self.evaluate(keyword.value))
            )
        if isinstance(function, Closure):
            return self.call_closure(function, args, keywords)
        if (result := list_functions.called(function, args, keywords)) is not None:
            return self._counted(result)
        result = members.call(function, args, keywords)
        return self._counted(strict.result_of(function, args, result) if self.is_strict else result)

    def _word(self, tree: Any) -> object:
        """An argument such as `padding=SAME`, where an unbound name stands for its own text."""
        found = self._bound(self.scope.find(tree.id))
        if found is UNBOUND:
            return FUNCTIONS[tree.id] if tree.id in ("float", "int", "complex") else tree.id
        return (
            found
            if found is not self.inputs.get(tree.id, UNBOUND) or is_operand(found)
            else tree.id
        )

    def call_closure(
        self, function: Closure, args: Sequence[object], keywords: dict[str, object]
    ) -> object:
        tree = function.tree
        if self._calling.count(tree) == _DEEPEST_RECURSION:
            raise ProgramError(
                f"{function.name} calls itself over {_DEEPEST_RECURSION} deep. A recursion must "
                "end on shapes or on numbers that are known when planning: write a loop"
            )
        self.tracing.spend(len(tree.args.args) + len(tree.args.kwonlyargs))
        scope = function.bound(args, keywords)
        self._calling.append(tree)
        try:
            if isinstance(tree, ast.Lambda):
                return self._within(scope, lambda: self.evaluate(tree.body))
            return self._within(scope, lambda: self.run_function(tree.body))
        finally:
            self._calling.pop()


def need_shapes_unless_mask(key: object) -> None:
    """A mask is the only index that an unranked kernel can take."""
    if not (isinstance(key, Value) and key.dtype.kind == "bool"):
        current().need_shapes("indexing")


_RULES: dict[type, Callable[[Evaluator, Any], object]] = {
    ast.Constant: Evaluator._constant,
    ast.Name: Evaluator._name,
    ast.BinOp: Evaluator._binary,
    ast.UnaryOp: Evaluator._unary,
    ast.Compare: Evaluator._compare,
    ast.BoolOp: Evaluator._logical,
    ast.IfExp: Evaluator._choice,
    ast.Tuple: lambda self, tree: tuple(self._items(tree.elts)),
    ast.List: lambda self, tree: PythonList(self._items(tree.elts)),
    ast.ListComp: Evaluator._comprehension,
    ast.GeneratorExp: Evaluator._comprehension,
    ast.JoinedStr: Evaluator._text,
    ast.Slice: Evaluator._slice,
    ast.Subscript: lambda self, tree: self.subscript(*self.owner_and_key(tree)),
    ast.Attribute: Evaluator._attribute,
    ast.Lambda: Evaluator.closure,
    ast.Call: Evaluator._call,
}
