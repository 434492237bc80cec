"""RNN, GRU and LSTM: a cell for each, and one loop over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.functions.moving import flip
from compiler.frontend.onnx.ops import activations as named
from compiler.frontend.onnx.ops.common import add, clipped, less, mul, sub, within
from compiler.frontend.onnx.ops.control import item, repeat
from compiler.frontend.onnx.ops.quantisation import dynamic_integer_matmul
from compiler.frontend.onnx.ops.table import extension_op, onnx_op
from compiler.frontend.tensors import cast, full, permuted, reshaped, select
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

Activation = Callable[[Value], Value]

_WRONG_LENGTH = "each of sequence_lens must be from 0 to the length of the sequence"

# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    **{
        name.lower(): (functools.partial(op, name), {})
        for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")
    },
    "affine": (lambda x, alpha, beta: add(mul(x, alpha), beta), {"alpha": 1, "beta": 0}),
    "scaledtanh": (
        lambda x, alpha, beta: mul(op("Tanh", mul(x, beta)), alpha),
        {"alpha": 1, "beta": 1},
    ),
    "leakyrelu": (named.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (named.thresholded_relu, {"alpha": 1}),
    "hardsigmoid": (named.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (named.elu, {"alpha": 1}),
}


class _Weights(NamedTuple):
    """By direction, a row for each element of the gates. Bytes have scales and zero points."""

    rows: Value
    scale: Value | None = None
    zero: Value | None = None

    def times(self, x: Value, direction: int, start: int = 0, stop: int | None = None) -> Value:
        """The product of `x` with some of a direction's rows. Bytes are always taken whole."""
        matrix = permuted(slice_axis(_row(self.rows, direction), 0, start, stop), [1, 0])
        if self.scale is None:
            return op("MatMul", x, matrix)
        zero = None if self.zero is None else _row(self.zero, direction)
        return dynamic_integer_matmul(x, matrix, _row(self.scale, direction), zero)


# The sequence, its weights, the state's weights, the biases, and each sequence's length.
_Inputs = tuple[Value, _Weights, _Weights, Value | None, Value | None]


class _Direction(NamedTuple):
    """What a cell needs in one direction."""

    number: int
    weights: _Weights
    bias: Value
    activations: Sequence[Activation]
    limit: Activation

    def recurrent(self, h: Value, gates: slice = slice(None)) -> Value:
        """The hidden state's share of some gates."""
        size = h.shape[-1]
        rows = (gates.start or 0) * size, gates.stop and gates.stop * size
        return add(self.weights.times(h, self.number, *rows), slice_axis(self.bias, 0, *rows))

    def activate(self, which: int, x: Value) -> Value:
        return self.activations[which](self.limit(x))


def _gates(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [slice_axis(x, len(x.shape) - 1, at * size, (at + 1) * size) for at in range(count)]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Those that take an alpha or a beta use up the lists in order."""
    given, found = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        function, defaults = _ACTIVATIONS[choice(name.lower(), "its activation", *_ACTIVATIONS)]
        parameters = {key: next(given[key], default) for key, default in defaults.items()}
        found.append(functools.partial(function, **parameters))
    return found


def _run(
    cell: Callable[..., list[Value]],
    usual: list[str],
    inputs: _Inputs,
    initial: Sequence[Value | None],
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    """`cell` takes a direction, the input's share of the gates and the state, and gives a state."""
    x, w, r, bias, lengths = inputs
    ways = choice(direction, "its direction", "forward", "reverse", "bidirectional")
    backward = [False, True] if ways == "bidirectional" else [ways == "reverse"]
    directions, rows, size = r.rows.shape
    if directions != len(backward):
        raise ProgramError(f"it is {ways}, but has weights for {directions} directions")

    def by_layout(x: Value) -> Value:
        return permuted(x, [1, 0, 2]) if layout else x

    x = by_layout(x)
    steps, batch, _ = x.shape
    if lengths is not None:
        lengths = cast(lengths, INT64)
        is_wrong = op("LogicalNot", within(lengths, 0, steps))
        lengths = current().builder.check(lengths, is_wrong, _WRONG_LENGTH)
    bias = full(0, x.dtype, (len(backward), 2 * rows)) if bias is None else bias
    states = [
        full(0, x.dtype, (len(backward), batch, size)) if state is None else by_layout(state)
        for state in initial
    ]
    functions = _activations(activations or usual * 2, activation_alpha, activation_beta)

    def run(number: int) -> list[Value]:
        biases, *state = (_row(y, number) for y in (bias, *states))
        own = functions[number * len(usual) :]
        limit: Activation = (lambda y: y) if clip is None else lambda y: clipped(y, -clip, clip)
        way = _Direction(number, r, slice_axis(biases, 0, rows, None), own, limit)
        shares = add(w.times(x, number), slice_axis(biases, 0, None, rows))

        def step(trip: Value, *state: Value) -> list[Value]:
            time = sub(steps - 1, trip) if backward[number] else trip
            following = cell(way, item(shares, time), *state)
            if lengths is None:
                return [*following, following[0]]
            is_inside = less(time, reshaped(lengths, (batch, 1)))
            kept = [select(is_inside, *pair) for pair in zip(following, state, strict=True)]
            return [*kept, select(is_inside, following[0], 0)]

        *last, every = repeat(steps, state, step)
        return [flip(every, (0,)) if backward[number] else every, *last]

    every, *last = zip(*map(run, range(len(backward))), strict=True)
    y = op("Pack", *every, axis=1)
    return [permuted(y, [2, 0, 1, 3]) if layout else y, *(by_layout(op("Pack", *h)) for h in last)]


def _row(x: Value, number: int) -> Value:
    return reshaped(slice_axis(x, 0, number, number + 1), x.shape[1:])


@onnx_op("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    def cell(way: _Direction, share: Value, h: Value) -> list[Value]:
        return [way.activate(0, add(share, way.recurrent(h)))]

    return _run(cell, ["Tanh"], (x, _Weights(w), _Weights(r), bias, lengths), [initial_h], **attrs)


@onnx_op("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int,
    **attrs: Any,
) -> list[Value]:
    def cell(way: _Direction, share: Value, h: Value) -> list[Value]:
        count = 3 if linear_before_reset else 2  # Otherwise the third product awaits the reset.
        ours, theirs = _gates(share, 3), _gates(way.recurrent(h, slice(count)), count)
        update, reset = (way.activate(0, add(ours[at], theirs[at])) for at in range(2))
        if linear_before_reset:
            recalled = mul(reset, theirs[2])
        else:
            recalled = way.recurrent(mul(reset, h), slice(2, 3))
        candidate = way.activate(1, add(ours[2], recalled))
        return [add(mul(sub(1, update), candidate), mul(update, h))]

    inputs = x, _Weights(w), _Weights(r), bias, lengths
    return _run(cell, ["Sigmoid", "Tanh"], inputs, [initial_h], **attrs)


@onnx_op("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    inputs = x, _Weights(w), _Weights(r), bias, lengths
    return _lstm(inputs, [initial_h, initial_c], peepholes, **attrs)


@extension_op("DynamicQuantizeLSTM", like="LSTM")
def quantised_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attrs: Any,
) -> list[Value]:
    """The weights are bytes, transposed. The input and each state are quantised as they come."""
    own = _Weights(permuted(w, [0, 2, 1]), w_scale, w_zero)
    inputs = x, own, _Weights(permuted(r, [0, 2, 1]), r_scale, r_zero), bias, lengths
    return _lstm(inputs, [initial_h, initial_c], peepholes, **attrs)


def _lstm(
    inputs: _Inputs,
    initial: Sequence[Value | None],
    peepholes: Value | None,
    *,
    input_forget: int,
    **attrs: Any,
) -> list[Value]:
    def cell(way: _Direction, share: Value, h: Value, c: Value) -> list[Value]:
        gates = _gates(add(share, way.recurrent(h)), 4)

        def gate(number: int, memory: Value) -> Value:
            if peepholes is None:
                return way.activate(0, gates[number])
            seen = mul(_gates(_row(peepholes, way.number), 3)[number], memory)
            return way.activate(0, add(gates[number], seen))

        entering = gate(0, c)
        kept = sub(1, entering) if input_forget else gate(2, c)
        c = add(mul(kept, c), mul(entering, way.activate(1, gates[3])))
        return [mul(gate(1, c), way.activations[2](c)), c]

    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], inputs, initial, **attrs)
