"""Nodes of a graph as the text of an expression, with a line for each."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node

from kernelmill.pytorch.calls import Call, call_of
from kernelmill.pytorch.rules import definitions
from kernelmill.pytorch.values import (
    SYMBOLIC,
    Unsupported,
    dtype_name,
    number_text,
    results_of,
    symbol_of,
    symbols_in,
    value_of,
)

_aten, _flow = torch.ops.aten, torch.ops.higher_order
# These only tell a compiler what it may assume.
HINTS = (
    _aten._assert_tensor_metadata.default,
    _aten.sym_constrain_range.default,
    _aten.sym_constrain_range_for_size.default,
)
# A line also has a name, and its arguments' are longer than their places.
_PER_LINE = 8


def is_number(node: Node) -> bool:
    """Whether it is a formula of sizes, and of numbers that earlier nodes have read."""
    is_plain = isinstance(value_of(node), (bool, int, float, *SYMBOLIC))
    reads_data = node.target is _aten._local_scalar_dense.default
    return is_plain and not reads_data and node.target is not operator.getitem


def is_view(node: Node) -> bool:
    """Whether its result shares its first argument's memory."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is _aten._unsafe_view.default


def name_of(node: Node) -> str:
    """An op as users know it, such as aten.sort.stable."""
    if isinstance(target := node.target, torch._ops.HigherOrderOperator):
        # Some only wrap an op, to order its effects or to replay its random numbers.
        inner = [x for x in node.args[:2] if isinstance(x, torch._ops.OpOverload)]
        return str(inner[0]) if inner else f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__


def translation_of(node: Node) -> Call:
    """It is kept with the node, which may be written into several texts. Raises Unsupported."""
    if "kernelmill" not in node.meta or node.meta["kernelmill"][0] is not node:
        node.meta["kernelmill"] = node, call_of(node)
    call: Call = node.meta["kernelmill"][1]
    return call


class Text:
    """Symbols keep PyTorch's names, and each is defined from the first tensor that has it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self.defined: set[sympy.Symbol] = set()
        self.used: set[sympy.Symbol] = set()
        self._functions: set[str] = set()
        self._counter = itertools.count()
        self._indent = ""

    def __str__(self) -> str:
        return "\n".join(["import numpy as np", *definitions(self._functions), *self.lines, ""])

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def let(self, text: str) -> str:
        self.line(f"{(name := self._fresh())} = {text}")
        return name

    def give(self, node: Node, name: str) -> None:
        """A node's value has this name from here on, and so have the symbols that it brings."""
        self.names[node], value = name, value_of(node)
        if isinstance(value, torch.Tensor):
            for axis, size in enumerate(value.shape):
                self.define(symbol_of(size), f"{name}.shape[{axis}]")
        elif isinstance(value, torch.SymFloat):
            self.define(symbol_of(value), f"float({name})")
        elif isinstance(value, SYMBOLIC):
            self.define(symbol_of(value), f"int({name})")

    def define(self, symbol: sympy.Symbol | None, text: str) -> None:
        if symbol is not None and symbol not in self.defined:
            self.defined.add(symbol)
            self.line(f"{symbol} = {text}")

    def number(self, number: Any) -> str:
        self.used.update(symbols_in(number))
        return number_text(number)

    def value(self, x: Any) -> str:
        if isinstance(x, Node) and x in self.names:
            return self.names[x]
        if isinstance(x, Node) and not is_number(x):
            raise Unsupported("a constant within a branch or a loop")
        return self.number(value_of(x) if isinstance(x, Node) else x)

    def add(self, node: Node) -> None:
        """Raises Unsupported."""
        if node.target is operator.getitem or node.target in HINTS or is_number(node):
            return
        if node.target is _aten._assert_scalar.default:
            self.line(f"assert {self.value(node.args[0])}, 'a check in the PyTorch program'")
        elif (write := _CONTROL_FLOW.get(node.target)) is not None:
            name = write(self, *node.args)
            self._pick(node, {at: f"{name}[{at}]" for at in range(len(results_of(node)))})
        else:
            call = translation_of(node)
            self.used |= call.symbols
            self._functions.add(call.function or "")
            text = call.text.format(*map(self.value, call.reads))
            if isinstance(value_of(node), list | tuple):
                name = self.let(text)
                self._pick(node, {at: x.format(name) for at, x in call.results.items()})
            else:
                self.give(node, self.let(call.results.get(0, "{}").format(text)))

    def _pick(self, node: Node, results: dict[int, str]) -> None:
        for user in node.users:
            if user.target is operator.getitem and user.args[1] in results:
                self.give(user, self.let(results[user.args[1]]))

    def _fresh(self) -> str:
        return f"v{next(self._counter)}"

    def _listed(self, items: Iterable[Any]) -> str:
        return "".join(f"{self.value(x)}, " for x in items)

    def _function(self, attribute: Node) -> str:
        """Writes a subgraph as a `def`, and gives its name. It returns a tuple."""
        module: GraphModule = getattr(attribute.graph.owning_module, attribute.target)
        parameters = {x: self._fresh() for x in module.graph.find_nodes(op="placeholder")}
        name, outer = self._fresh(), (self._indent, set(self.defined))
        self.line(f"def {name}({', '.join(parameters.values())}):")
        self._indent += "    "
        for parameter, own in parameters.items():
            self.give(parameter, own)
        for node in module.graph.nodes:
            if node.op == "call_function":
                try:
                    self.add(node)
                except Unsupported as error:
                    raise Unsupported(f"{name_of(node)} within it: {error}") from None
        (results,) = module.graph.output_node().args
        self.line(
            f"return ({self._listed(results if isinstance(results, Sequence) else [results])})"
        )
        self.used -= self.defined - outer[1]
        self._indent, self.defined = outer
        return name

    def _branch(self, condition: Any, then: Node, otherwise: Node, operands: Sequence[Any]) -> str:
        arms = [f"{self._function(x)}({self._listed(operands)})" for x in (then, otherwise)]
        return self.let(f"{arms[0]} if {self.value(condition)} else {arms[1]}")

    def _while(self, test: Node, body: Node, state: Sequence[Any], others: Sequence[Any]) -> str:
        names = [self.let(self.value(x)) for x in state]
        arguments = f"{', '.join(names)}, {self._listed(others)}"
        calls = [f"{self._function(x)}({arguments})" for x in (test, body)]
        self.line(f"while {calls[0]}[0]:")
        self.line(f"    {', '.join(names)}, = {calls[1]}")
        return self.let(f"({', '.join(names)},)")

    def _scan(
        self, body: Node, state: Sequence[Any], rows: Sequence[Node], others: Sequence[Any]
    ) -> str:
        """Each trip gives the next state, and then a row of each result."""
        function, names = self._function(body), [self.let(self.value(x)) for x in state]
        module = getattr(body.graph.owning_module, body.target)
        count, trip, step = f"{self.value(rows[0])}.shape[0]", self._fresh(), self._fresh()
        stacks = [
            self.let(f"np.zeros([{count}, {self._listed(x.shape)}], np.{dtype_name(x.dtype)})")
            for x in map(value_of, module.graph.output_node().args[0][len(state) :])
        ]
        arguments = ", ".join([*names, *(f"{self.value(x)}[{trip}]" for x in rows)])
        self.line(f"for {trip} in range({count}):")
        self.line(f"    {step} = {function}({arguments}, {self._listed(others)})")
        for at, target in enumerate([*names, *(f"{x}[{trip}]" for x in stacks)]):
            self.line(f"    {target} = {step}[{at}]")
        return self.let(f"({', '.join([*names, *stacks])},)")

    def _map(self, body: Node, rows: Sequence[Node], others: Sequence[Any]) -> str:
        return self._scan(body, [], rows, others)


_CONTROL_FLOW: dict[object, Callable[..., str]] = {
    _flow.cond: Text._branch,
    _flow.while_loop: Text._while,
    _flow.scan: Text._scan,
    _flow.map_impl: Text._map,
}


class Needs(NamedTuple):
    """The tensors and the symbols that a node's text reads, and about how long that is."""

    tensors: list[Node]
    symbols: set[sympy.Symbol]
    characters: int


def needs_of(node: Node) -> Needs:
    """Raises Unsupported."""
    if node.target not in _CONTROL_FLOW:
        call = translation_of(node)
        length = sum(len(x) + _PER_LINE for x in (call.text, *call.results.values()))
        return Needs(list(call.reads), set(call.symbols), length + 4 * len(call.reads))
    trial = Text()
    tensors = [x for x in node.all_input_nodes if isinstance(value_of(x), torch.Tensor)]
    trial.names = dict.fromkeys(tensors, "x")
    trial.add(node)
    return Needs(tensors, trial.used, sum(len(x) + _PER_LINE for x in trial.lines))
