"""From the text of an expression to a script. Python's `ast` parses it; nothing evaluates it."""

import ast
import contextlib
import re
import sys
from collections.abc import Hashable, Iterator
from typing import Any

from compiler.errors import LimitError, ProgramError
from compiler.frontend.expression.script import Call, Literal, Name, Position, Script, Step
from compiler.frontend.names import find_op
from compiler.ops.table import OPS, Op
from compiler.request import Limits

_OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("+", "AddV2"),
    ast.Sub: ("-", "Sub"),
    ast.Mult: ("*", "Mul"),
    ast.Div: ("/", "RealDiv"),
    ast.FloorDiv: ("//", "FloorDiv"),
    ast.Mod: ("%", "FloorMod"),
    ast.Pow: ("**", "Pow"),
    ast.MatMult: ("@", "MatMul"),
    ast.BitAnd: ("&", "BitwiseAnd"),
    ast.BitOr: ("|", "BitwiseOr"),
    ast.BitXor: ("^", "BitwiseXor"),
    ast.LShift: ("<<", "LeftShift"),
    ast.RShift: (">>", "RightShift"),
    ast.USub: ("-", "Neg"),
    ast.UAdd: ("+", "Identity"),
    ast.Invert: ("~", "Invert"),
    ast.Eq: ("==", "Equal"),
    ast.NotEq: ("!=", "NotEqual"),
    ast.Lt: ("<", "Less"),
    ast.LtE: ("<=", "LessEqual"),
    ast.Gt: (">", "Greater"),
    ast.GtE: (">=", "GreaterEqual"),
}

_ADVICE: dict[type, str] = {
    ast.BoolOp: "`and` and `or` do not work on tensors: write (a) & (b), or (a) | (b)",
    ast.UnaryOp: "`not` does not work on tensors: write ~(a)",
    ast.IfExp: "`if` does not work on tensors: write where(condition, a, b)",
    ast.Compare: "compare two values at a time, with == != < <= > or >=, as in (a < x) & (x < b)",
    ast.Subscript: "indexing is not supported",
    ast.Attribute: "there are no modules, attributes or methods: write pi, not np.pi",
    ast.Call: "only an op's name can be called: write exp(x), not np.exp(x) or x.exp()",
    ast.Constant: "only numbers can be values",
    ast.Tuple: "a tuple can only be the last line, where it lists the outputs",
}
_ELEMENTWISE_TWIN = {"Max": "maximum", "Min": "minimum"}
# What word processors and web pages turn a formula into. One for one, so that columns hold.
_TYPOGRAPHY = str.maketrans(
    "\u00a0\u2009\u202f\u2212\u2013\u00d7\u00b7\u00f7\u2018\u2019\u201c\u201d", "   --**/''\"\""
)


def parse(text: str, limits: Limits) -> Script:
    if len(text.encode(errors="replace")) > limits.expression_bytes:
        raise LimitError(f"the expression is over the limit of {limits.expression_bytes} bytes")
    return _Parser(text, limits).script()


class _Parser:
    def __init__(self, text: str, limits: Limits) -> None:
        self.limits = limits
        written = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff").translate(_TYPOGRAPHY))
        # There are no blocks, so indentation means nothing.
        self.lines = [line.lstrip() for line in written]
        self.indents = [len(line) - len(line.lstrip()) for line in written]
        self.encoded = [line.encode(errors="replace") for line in self.lines]
        self.steps: list[Step] = []
        self.variables: dict[str, int] = {}
        self.calls = 0

    def script(self) -> Script:
        statements = self._statements()
        if not statements:
            raise ProgramError("the expression is empty")
        outputs: list[int] = []
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    outputs = [self._value(value)]
                    self.variables[name] = outputs[0]
                case ast.Expr(value=value) if statement is statements[-1]:
                    several = value.elts if isinstance(value, ast.Tuple) and value.elts else [value]
                    outputs = [self._value(output) for output in several]
                case _:
                    raise self._error(
                        "each line must be `name = value`, and the last the output", statement
                    )
        if len(outputs) > self.limits.operands:
            raise LimitError(f"{len(outputs)} outputs are over the limit of {self.limits.operands}")
        return Script(tuple(self.steps), tuple(outputs))

    def _statements(self) -> list[ast.stmt]:
        try:
            return ast.parse("\n".join(self.lines)).body
        except SyntaxError as error:
            line = min(error.lineno or 1, len(self.lines))
            cause = error.msg + "; for a product write 2 * x" * ("decimal literal" in error.msg)
            raise ProgramError(cause, line, (error.offset or 1) + self.indents[line - 1]) from None
        except (MemoryError, RecursionError):
            raise LimitError("the expression is nested too deeply: name parts of it") from None
        except ValueError as error:
            raise ProgramError(f"the expression is not valid text: {error}") from None

    def _value(self, root: ast.expr) -> int:
        """Add the steps of one expression, operands first, and give the index of the last."""
        indices: dict[ast.expr, int] = {}
        stack = [root]
        while stack:
            tree = stack[-1]
            operands = self._operands(tree)
            if pending := [operand for operand in operands if operand not in indices]:
                stack += reversed(pending)
            elif isinstance(tree, ast.Name) and tree.id in self.variables:
                indices[stack.pop()] = self.variables[tree.id]
            else:
                self.steps.append(self._step(tree, operands, [indices[x] for x in operands]))
                indices[stack.pop()] = len(self.steps) - 1
        return indices[root]

    def _operands(self, tree: ast.expr) -> list[ast.expr]:
        match tree:
            case ast.Name() | ast.Constant(value=int() | float() | complex()):
                return []
            case ast.BinOp():
                return [tree.left, tree.right]
            case ast.UnaryOp() if type(tree.op) in _OPERATORS:
                return [tree.operand]
            case ast.Compare(ops=[operator]) if type(operator) in _OPERATORS:
                return [tree.left, *tree.comparators]
            case ast.Call(func=ast.Name(id=name)):
                with self._locating(tree):
                    _check_arity(find_op(name), len(tree.args))
                return tree.args
        advice = _ADVICE.get(
            type(tree), "an expression holds names, numbers, operators and ops only"
        )
        raise self._error(advice, tree)

    def _step(self, tree: ast.expr, operands: list[ast.expr], indices: list[int]) -> Step:
        match tree:
            case ast.Name(id=name):
                return Name(name, self._position(tree))
            case ast.Constant(value=int() | float() | complex() as number):
                if _is_beyond_float64(number):
                    raise self._error("this number is too large for any dtype", tree)
                return Literal(number)
        is_signed_number = isinstance(tree, ast.UnaryOp) and isinstance(tree.operand, ast.Constant)
        self.calls += not is_signed_number
        if self.calls > self.limits.expression_ops:
            raise LimitError(
                f"the expression is over the limit of {self.limits.expression_ops} ops"
            )
        with self._locating(tree):
            symbol, op, given = self._callee(tree)
            attrs = op.parse_attrs(given)
        texts = tuple(x.id if isinstance(x, ast.Name) else "..." for x in operands)
        return Call(op, tuple(indices), attrs, self._position(tree), symbol, texts)

    def _callee(self, tree: ast.expr) -> tuple[str | None, Op, dict[str, Hashable]]:
        match tree:
            case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) | ast.Compare(ops=[operator]):
                symbol, name = _OPERATORS[type(operator)]
                return symbol, OPS[name], {}
        assert isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)
        op = find_op(tree.func.id)
        given = {keyword.arg or "**": _attribute(keyword.value) for keyword in tree.keywords}
        if len(given) < len(tree.keywords):
            raise ProgramError(f"{op.name} was given an attribute twice")
        return None, op, given

    def _position(self, tree: ast.expr | ast.stmt) -> Position:
        before = self.encoded[tree.lineno - 1][: tree.col_offset].decode()
        return tree.lineno, self.indents[tree.lineno - 1] + len(before) + 1

    def _error(self, cause: str, tree: ast.expr | ast.stmt) -> ProgramError:
        return ProgramError(cause, *self._position(tree))

    @contextlib.contextmanager
    def _locating(self, tree: ast.expr) -> Iterator[None]:
        try:
            yield
        except ProgramError as error:
            raise self._error(error.cause, tree) from None


def _check_arity(op: Op, given: int) -> None:
    if given == len(op.inputs):
        return
    advice = f"{op.name} takes the operands ({', '.join(op.inputs)}), but was given {given}"
    if given > len(op.inputs) and op.attrs:
        advice += f"; attributes go by keyword, as in {op.attrs[0].name}=..."
    if given == 2 and op.name in _ELEMENTWISE_TWIN:
        advice += f"; to compare two values use {_ELEMENTWISE_TWIN[op.name]}(x, y)"
    raise ProgramError(advice)


def _attribute(tree: ast.expr, nested: bool = False) -> Any:
    match tree:
        case ast.Constant(value=value) if not _is_beyond_float64(value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as number):
            return -_attribute(number)
        case ast.Name(id=word):
            return word
        case ast.List(elts=items) | ast.Tuple(elts=items) if not nested:
            return tuple(_attribute(item, nested=True) for item in items)
    raise ProgramError("an attribute must be a plain number, a word or a flat list of them")


def _is_beyond_float64(value: object) -> bool:
    return isinstance(value, int | float) and value > sys.float_info.max
