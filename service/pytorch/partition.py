"""Cutting a graph into parts that we compile, and the nodes that PyTorch runs between them.

Views, sizes and empty tensors compute nothing, so each side makes the ones that it needs. A result
that is a view is then PyTorch's own view of a part's output, with eager mode's strides and aliases.
"""

import dataclasses
import operator
from collections.abc import Callable

import sympy
import torch
from torch.fx import Graph, Node

from kernelmill.pytorch.expression import HINTS, is_number, is_view, name_of, needs_of
from kernelmill.pytorch.values import Unsupported, results_of, symbols_of, value_of

# A model has at most 256 KiB of text, the library's functions included, and 4,096 inputs.
_MOST_CHARACTERS, _MOST_INPUTS = 180_000, 3000
_EMPTY = {"empty", "empty_strided", "empty_permuted"}
# They read no tensor's values. They draw from PyTorch's generator, so a seed gives eager's numbers.
_DRAWS = set(
    """bernoulli.p cauchy exponential geometric log_normal normal.float_float normal_functional rand
    rand_like randint randint_like randn randn_like random randperm uniform""".split()
)
# These write a result back to an input, read a number or raise an error, and compute no tensor.
_WRITES = {"copy_", "index_put_", "resize_", "set_"}
_READS = {"_assert_scalar", "_linalg_check_errors", "_local_scalar_dense", "_print"}
_LEFT_TO_PYTORCH = _DRAWS | _WRITES | _READS


@dataclasses.dataclass(eq=False)
class Part:
    """Its dicts are ordered sets. Each node comes after those that it reads."""

    device: torch.device
    nodes: dict[Node, None] = dataclasses.field(default_factory=dict)
    inputs: dict[Node, None] = dataclasses.field(default_factory=dict)
    outputs: dict[Node, None] = dataclasses.field(default_factory=dict)
    symbols: set[sympy.Symbol] = dataclasses.field(default_factory=set)
    characters: int = 0

    @property
    def is_full(self) -> bool:
        return self.characters > _MOST_CHARACTERS or len(self.inputs) > _MOST_INPUTS


class Partition:
    """`steps` are the parts and PyTorch's nodes, in an order in which they can run."""

    def __init__(self, graph: Graph, on_fallback: Callable[[Node, str], None]) -> None:
        self.steps: list[Part | Node] = []
        self._on_fallback = on_fallback
        self._owners: dict[Node, Part] = {}
        self._open: Part | None = None
        # The nodes that are made wherever they are needed. A part can make those that are shared.
        self._lazy: set[Node] = set()
        self._shared: set[Node] = set()
        # The node from which each symbol's value can be read.
        self._sources: dict[sympy.Symbol, Node] = {}
        for node in graph.nodes:
            if node.op == "output":
                self._close()
                self._export(node.all_input_nodes)
            elif node.op == "call_function" and node.target not in HINTS:
                self._place(node)
            self._note_symbols(node)

    def _note_symbols(self, node: Node) -> None:
        """A number is cheaper to send than a tensor that has it as a size."""
        is_given_number = node.op == "placeholder" and is_number(node)
        for symbol in symbols_of(value_of(node)):
            if symbol not in self._sources or is_given_number:
                self._sources[symbol] = node

    def _place(self, node: Node) -> None:
        if node.target is operator.getitem and (owner := self._owners.get(node.args[0])):
            self._owners[node] = owner
        elif node.target is operator.getitem or is_number(node):
            self._lazy.add(node)
        elif _is_among(node, _LEFT_TO_PYTORCH) or _is_transfer(node):
            self._leave(node)
        else:
            is_free = is_view(node) or _is_among(node, _EMPTY)
            try:
                self._check(node)
            except Unsupported as error:
                if not is_free:
                    self._on_fallback(node, str(error))
                return self._leave(node)
            if is_free:
                self._lazy.add(node)
                self._shared.add(node)
            else:
                self._compile(node)

    def _check(self, node: Node) -> None:
        tensors, symbols, _ = needs_of(node)
        if not symbols <= self._sources.keys():
            raise Unsupported("a size that no input gives")
        if any(x is not None and not isinstance(x, torch.Tensor) for x in results_of(node)):
            raise Unsupported("it gives a number")
        if _device_of(node, tensors).type not in ("cpu", "cuda"):
            raise Unsupported(f"it is on {_device_of(node, tensors)}")
        # An offset counts from the start of a storage, and an input may lie anywhere in its own.
        if _is_among(node, {"as_strided"}) and any(
            x.op == "placeholder" for x in self._roots(tensors)
        ):
            raise Unsupported("strides into an input")

    def _leave(self, node: Node) -> None:
        """To PyTorch, which runs it before the open part if it can."""
        owners = [self._owners.get(x) for x in self._roots(node.all_input_nodes)]
        if _is_among(node, _WRITES) or self._open in owners:
            self._close()
        self._export(node.all_input_nodes)
        self.steps.append(node)

    def _compile(self, node: Node) -> None:
        device = _device_of(node, needs_of(node).tensors)
        if self._open and (self._open.device != device or self._open.is_full):
            self._close()
        self._owners[node] = self._open = self._open or Part(device)
        self._add(self._open, node)
        # What follows a size that data decides is planned for that size, as for any other.
        if any(symbol not in self._sources for x in results_of(node) for symbol in symbols_of(x)):
            self._close()

    def _add(self, part: Part, node: Node) -> None:
        tensors, symbols, characters = needs_of(node)
        for x in tensors:
            maker = x.args[0] if x.target is operator.getitem else x
            if maker in self._shared and maker not in part.nodes:
                self._add(part, maker)
            elif maker not in part.nodes:
                part.inputs[x] = None
        part.nodes[node] = None
        part.symbols |= symbols
        part.characters += characters

    def _close(self) -> None:
        part, self._open = self._open, None
        if part is not None:
            given = {symbol for x in part.inputs for symbol in symbols_of(value_of(x))}
            for symbol in sorted(part.symbols - given, key=str):
                part.inputs[self._sources[symbol]] = None
            self._export([*part.inputs])
            self.steps.append(part)

    def _roots(self, nodes: list[Node]) -> list[Node]:
        """These nodes, with those that are made on demand replaced by what they are made of."""
        roots, seen, waiting = [], set(nodes), list(nodes)[::-1]
        while waiting:
            if (node := waiting.pop()) in self._lazy:
                waiting += [x for x in node.all_input_nodes if x not in seen]
                seen.update(node.all_input_nodes)
            else:
                roots.append(node)
        return roots

    def _export(self, nodes: list[Node]) -> None:
        for root in self._roots(nodes):
            if root in self._owners:
                self._owners[root].outputs[root] = None


def _is_among(node: Node, names: set[str]) -> bool:
    namespace, _, overload = name_of(node).partition(".")
    return namespace == "aten" and not names.isdisjoint([overload, overload.partition(".")[0]])


def _is_transfer(node: Node) -> bool:
    """Whether it copies a tensor to another device."""
    if not (_is_among(node, {"_to_copy", "copy"}) or name_of(node) == "prims.device_put.default"):
        return False
    values = map(value_of, (node, *node.all_input_nodes))
    return len({x.device for x in values if isinstance(x, torch.Tensor)}) > 1


def _device_of(node: Node, reads: list[Node]) -> torch.device:
    values = [*results_of(node), *map(value_of, reads)]
    return next(x.device for x in values if isinstance(x, torch.Tensor))
