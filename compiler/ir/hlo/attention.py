"""The `attention` node of `hlo`: softmax(f(q @ k.T)) @ v, with no scores in memory."""

from typing import NamedTuple

from compiler.dtypes import INT32
from compiler.ir.hlo.tensor import count
from compiler.ir.machine import maximum, minimum
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value, broadcast, const, node
from compiler.request import Precision, Shape

# The most elements in a query, a key or a value.
WIDEST_HEAD = 256
# The weighted sums of the values, the score that the weights are relative to, and their total.
PARTIAL_RESULTS = ("sums", "peak", "total")
# A split's keys are whole tiles of every kernel.
_SPLIT_KEYS = 64


class Scoring(NamedTuple):
    """The node's attribute: how a score is computed.

    A formula's input 0 is the product of a query and a key, and the others are the node's extras.
    """

    formula: Value
    # The formula without its masking steps, for the keys that the mask is known to leave alone.
    open_formula: Value
    # Whether a row whose softmax is NaN has weights of 0 instead, as in PyTorch.
    zeroes_nan: bool
    precision: Precision
    # Whether it takes a share of each row's keys, and has the `PARTIAL_RESULTS`, all of one shape.
    # Its last two extras are then the number of its share, and how many there are.
    is_partial: bool = False


class KeyRange(NamedTuple):
    """An int32 for each query. The score of a key outside range(start, stop) is -inf."""

    start: Value
    stop: Value
    # The open formula holds from `start` to here.
    open_stop: Value

    @classmethod
    def whole(cls, scores: Shape) -> "KeyRange":
        stop = broadcast(count(scores[-1], INT32), scores[:-1])
        return cls(const(0, INT32, scores[:-1]), stop, stop)

    def share(self, number: Value, shares: Value) -> "KeyRange":
        """The part of each range that split `number` takes, when there are `shares` splits."""
        first, whole = self.start & -_SPLIT_KEYS, shares * _SPLIT_KEYS
        length = (maximum(self.stop - first, 0) + (whole - 1)) / whole * _SPLIT_KEYS
        start = first + number * length
        stop = minimum(self.stop, start + length)
        return KeyRange(maximum(self.start, start), stop, minimum(self.open_stop, stop))


class Attention(NamedTuple):
    """The node's operands, which all have the same batch axes.

    The extras are the further tensors that a score needs, such as a mask, and have the scores'
    shape.
    """

    q: Value
    k: Value
    v: Value
    keys: KeyRange
    extras: tuple[Value, ...]
    scoring: Scoring

    @property
    def scores(self) -> Shape:
        return (*self.q.shape[:-1], self.k.shape[-2])

    @property
    def node(self) -> Value:
        operands = (self.q, self.k, self.v, *self.keys, *self.extras)
        shape = (*self.q.shape[:-1], self.v.shape[-1])
        return node("attention", self.v.dtype, operands, self.scoring, shape)

    def scored(self, formula: Value, open_formula: Value) -> "Attention":
        """The same attention with other formulas, and only the extras that those need."""
        inputs = [x for x in walk([formula]) if x.op == "input" and x.attr]
        numbered = {x: node("input", x.dtype, (), at) for at, x in enumerate(inputs, 1)}
        formula, open_formula = substitute([formula, open_formula], numbered)
        return self._replace(
            extras=tuple(self.extras[x.attr - 1] for x in inputs),
            scoring=self.scoring._replace(formula=formula, open_formula=open_formula),
        )
