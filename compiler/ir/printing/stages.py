"""The `tf`, `lhlo` and `scalar` stages as text. Equal programs print alike in every process."""

import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence

from compiler.dtypes import DType
from compiler.ir.hlo.flow import TRIP, bodies_of, parameter
from compiler.ir.kinds import SLICING
from compiler.ir.loops import Nest, Part
from compiler.ir.rewrite import walk
from compiler.ir.serial import (
    Assign,
    Check,
    Fold,
    For,
    If,
    SerialNest,
    Spend,
    Statements,
    Values,
    While,
    Write,
)
from compiler.ir.value import Value, node
from compiler.request import Shape


def tensor_type(dtype: DType, shape: Shape) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{dtype.mlir}>"


def print_tf(outputs: Sequence[Value], input_names: Sequence[str]) -> str:
    lines, results = _TfPrinter(input_names).block(outputs, {})
    return "\n".join([*lines, f"return {results}", ""])


class _TfPrinter:
    """Gives every value a name of its own. A body refers to outer values by their outer names."""

    def __init__(self, input_names: Sequence[str]) -> None:
        self._input_names, self._numbers = input_names, itertools.count()

    def block(self, outputs: Sequence[Value], given: Mapping[Value, str]) -> tuple[list[str], str]:
        lines, names = [], dict(given)
        order = walk(outputs, given)
        groups = {value.args[0] for value in order if value.op == "result"}
        for value in order:
            operands = [names[arg] for arg in value.args]
            if value.op == "located":
                names[value] = operands[0]
                continue
            names[value] = self._name()
            typed = "" if value in groups else f" : {tensor_type(value.dtype, value.shape)}"
            remark = (
                f"  // {value.attr.error()}" if value.op == "check" and value.attr.cause else ""
            )
            remark = " ".join(remark.splitlines())
            lines.append(f"{names[value]} = {self._text(value, operands)}{typed}{remark}")
        return lines, ", ".join(names[output] for output in outputs)

    def _name(self) -> str:
        return f"%{next(self._numbers)}"

    def _text(self, value: Value, operands: Sequence[str]) -> str:
        listed = ", ".join(operands)
        match value.op:
            case "input":
                return f"input {self._input_names[value.attr]!r}"
            case "literal":
                parts = [part.number for part in value.attr.args or [value.attr]]
                return f"literal {complex(*parts) if len(parts) == 2 else parts[0]}"
            case "count":
                return f"size {value.attr}"
            case "table":
                return f"literal {[node('const', value.dtype, (), x).number for x in value.attr]}"
            case "result":
                return f"{listed}[{value.attr}]"
            case "for" | "while" | "if":
                return self._flow(value, operands)
            case op if op in SLICING or op in ("check", "implicit_cast"):
                return f"{op}({listed})"
        attrs = ", ".join(f"{name} = {attr}" for name, attr in value.attr)
        return f"tf.{value.op}({listed})" + (f" {{{attrs}}}" if attrs else "")

    def _flow(self, flow: Value, operands: Sequence[str]) -> str:
        """A loop's state starts as its head says, and is then what each trip yields."""
        names, given = list(operands), dict[Value, str]()
        head = f"if {operands[0]}"
        if flow.op != "if":
            given[TRIP] = trip = self._name()
            state = [self._name() for _ in flow.attr.following]
            names[: len(state)] = state
            count = operands[-1] if flow.attr.trips is None else flow.attr.trips
            head = (
                f"for {trip} < {count}" if flow.op == "for" else f"while {state[0]} counting {trip}"
            )
            head += f" with {', '.join(map('{} = {}'.format, state, operands))}"
        given |= {parameter(at, x): names[at] for at, x in enumerate(flow.args)}
        blocks = [self.block(body, given) for body in bodies_of(flow)]
        bodies = ["\n".join([*lines, f"yield {results}"]) for lines, results in blocks]
        return f"{head} " + " else ".join(f"{{\n{textwrap.indent(x, '  ')}\n}}" for x in bodies)


Mnemonic = Callable[[Value], str]


def print_nest(nest: Nest | SerialNest, name: str, mnemonic: Mnemonic = lambda x: x.op) -> str:
    buffers = ", ".join(f"buffer{slot}: {dtype}" for slot, dtype in enumerate(nest.buffers))
    if isinstance(nest, SerialNest):
        notes = f" reads {nest.read_only}" + " shared" * nest.is_shared
        notes += f" parts {', '.join(nest.parts)}" * bool(nest.parts)
        lines = _SerialPrinter(mnemonic).block(nest.statements, {})
        return "\n".join([f"serial @{name}({buffers}){notes}", *lines, ""])
    loops = ", ".join(f"{'reduce ' * flag}i{loop}" for loop, flag in enumerate(nest.reduced))
    lines, names = [f"{nest.kind} @{name}({buffers})", f"  for {loops}:"], {}
    for value in walk(nest.results):
        if value.op == "const":
            names[value] = _constant(value)
            continue
        names[value] = f"%{len(lines) - 2}"
        lines.append(f"    {_definition(value, names, mnemonic)}")
    for access, values in nest.stores:
        lines.append(f"    {access} = {', '.join(names[value] for value in values)}")
    return "\n".join([*lines, ""])


def _definition(value: Value, names: Mapping[Value, str], mnemonic: Mnemonic) -> str:
    words = [mnemonic(value), _attribute(value), ", ".join(names[arg] for arg in value.args)]
    return f"{names[value]} = {' '.join(filter(None, words))} : {value.dtype}"


class _SerialPrinter:
    def __init__(self, mnemonic: Mnemonic) -> None:
        self._mnemonic, self._numbers = mnemonic, itertools.count()

    def block(
        self, statements: Statements, outer: Mapping[Value, str], *last: str | Values
    ) -> list[str]:
        """The statements' lines, and then a closing line that is made of the pieces in `last`."""
        names, lines = dict(outer), list[str]()
        for statement in statements:
            match statement:
                case Assign(targets, values):
                    self._line(lines, names, targets, " = ", values)
                case Write(slot, position, values):
                    self._line(lines, names, f"buffer{slot}[", (position,), "] = ", values)
                case Check(is_wrong, code):
                    self._line(lines, names, "if ", (is_wrong,), f": fail with {code}")
                case Spend(work):
                    self._line(lines, names, "spend ", (work,))
                case Fold(targets, combiner, counters, extents, terms, is_long, vectors):
                    notes = " long" * is_long + f" in {vectors} vectors" * bool(vectors)
                    head = targets, f" = {combiner} over ", counters, " < ", extents
                    self._line(lines, names, *head, f"{notes}:")
                    lines += self.block((), names, "yield ", terms)
                case If(condition, then, otherwise, targets, then_values, otherwise_values):
                    self._line(lines, names, "if ", (condition,), ":")
                    lines += self.block(then, names, *_setting(targets, then_values))
                    others = self.block(otherwise, names, *_setting(targets, otherwise_values))
                    lines += ["else:", *others] * bool(others)
                case For() | While():
                    self._line(lines, names, *_setting(statement.state, statement.initial))
                    self._line(lines, names, *_loop_head(statement))
                    last_line = _setting(statement.state, statement.following)
                    lines += self.block(statement.body, names, *last_line)
        self._line(lines, names, *last)
        return [f"  {line}" for line in lines]

    def _line(self, lines: list[str], names: dict[Value, str], *pieces: str | Values) -> None:
        """Adds a line, after those that define its values.

        A load is printed again for each statement that uses it, as memory may have changed.
        """
        order = walk([x for piece in pieces if not isinstance(piece, str) for x in piece], names)
        loaded: set[Value] = set()
        for value in order:
            if value.op in ("const", "count"):
                names[value] = _constant(value) if value.op == "const" else value.attr
            elif value.op == "variable":
                names[value] = f"v{_attribute(value)}"
            else:
                names[value] = f"%{next(self._numbers)}"
                lines.append(_definition(value, names, self._mnemonic))
                if value.op == "load" or not loaded.isdisjoint(value.args):
                    loaded.add(value)
        words = [x if isinstance(x, str) else ", ".join(names[y] for y in x) for x in pieces]
        lines += ["".join(words)] * bool(words)
        for value in loaded:
            del names[value]


def _setting(variables: Values, values: Values) -> tuple[str | Values, ...]:
    return (variables, " = ", values) if variables else ()


def _loop_head(loop: For | While) -> tuple[str | Values, ...]:
    if isinstance(loop, While):
        return "while ", loop.state[:1], " counting ", (loop.counter,), ":"
    notes = " independent" * loop.is_independent + f" in {loop.vectors} vectors" * bool(
        loop.vectors
    )
    return "for ", (loop.counter,), " < ", (loop.extent,), f"{notes}:"


def _constant(value: Value) -> str:
    number = value.number
    return f"{value.dtype}({number if number == number else f'nan {value.attr:#x}'})"


def _attribute(value: Value) -> str:
    match value.attr:
        case Part(of, part):
            return ("" if of is None else str(of)) + ".imag" * part
        case (label, index) if value.op == "carried":
            # Only a counted loop's label is the same in every process.
            return f"{label}." * isinstance(label, str) + ("trip" if index < 0 else str(index))
        case loop if value.op == "coordinate":
            return f"i{loop}"
        case name if value.op in ("count", "check"):
            return str(name)
        case table if value.op == "lookup":
            return f"[{', '.join(map(hex, table))}]"
    return "" if value.attr is None else f"#{value.attr}"
