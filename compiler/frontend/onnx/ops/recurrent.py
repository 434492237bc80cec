"""RNN, GRU and LSTM: a cell for each, and one loop over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.functions.moving import flip
from compiler.frontend.onnx.ops.activations import elu, hard_sigmoid, leaky_relu, thresholded_relu
from compiler.frontend.onnx.ops.common import add, clipped, less, mul, sub, within
from compiler.frontend.onnx.ops.control import scan_loop, slice_for_trip
from compiler.frontend.onnx.ops.quantisation import dynamic_integer_matmul
from compiler.frontend.onnx.ops.table import extension_op, onnx_op
from compiler.frontend.tensors import cast, full, permuted, reshaped, select
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

Activation = Callable[[Value], Value]

_WRONG_LENGTH = "each of sequence_lens must be from 0 to the length of the sequence"

# Each activation is listed with the defaults of the parameters that it takes.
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
    "leakyrelu": (leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (thresholded_relu, {"alpha": 1}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (elu, {"alpha": 1}),
}


class _Weights(NamedTuple):
    """Weights of shape [directions, gate elements, inputs], with scales if they are quantised."""

    rows: Value
    scale: Value | None = None
    zero: Value | None = None

    def times(self, x: Value, direction: int, start: int = 0, stop: int | None = None) -> Value:
        """The product of `x` with some of a direction's rows, or with all if they are quantised."""
        matrix = permuted(slice_axis(_row(self.rows, direction), 0, start, stop), [1, 0])
        if self.scale is None:
            return op("MatMul", x, matrix)
        zero = None if self.zero is None else _row(self.zero, direction)
        return dynamic_integer_matmul(x, matrix, _row(self.scale, direction), zero)


# The inputs are the sequence, its weights, the state's weights, the biases and the lengths.
_Inputs = tuple[Value, _Weights, _Weights, Value | None, Value | None]


class _Direction(NamedTuple):
    """What a cell needs in one direction."""

    number: int
    weights: _Weights
    bias: Value
    activations: Sequence[Activation]
    limit: Activation

    def recurrent(self, h: Value, gates: slice = slice(None)) -> Value:
        """The hidden state's contribution to some of the gates."""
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
    """The named functions. Those that take an alpha or a beta use up the lists in order."""
    given, found = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        function, defaults = _ACTIVATIONS[choice(name.lower(), "its activation", *_ACTIVATIONS)]
        parameters = {key: next(given[key], default) for key, default in defaults.items()}
        found.append(functools.partial(function, **parameters))
    return found


def _run(
    cell: Callable[..., list[Value]],
    default_activations: list[str],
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
    """Loops over time. `cell` maps a direction, a projected input and the state to a new state."""
    x, w, r, bias, lengths = inputs
    kind = choice(direction, "its direction", "forward", "reverse", "bidirectional")
    backward = [False, True] if kind == "bidirectional" else [kind == "reverse"]
    directions, rows, size = r.rows.shape
    if directions != len(backward):
        raise ProgramError(f"it is {kind}, but has weights for {directions} directions")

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
    functions = _activations(
        activations or default_activations * 2, activation_alpha, activation_beta
    )

    def run(number: int) -> list[Value]:
        biases, *state = (_row(y, number) for y in (bias, *states))
        own = functions[number * len(default_activations) :]
        limit: Activation = (lambda y: y) if clip is None else lambda y: clipped(y, -clip, clip)
        this_direction = _Direction(number, r, slice_axis(biases, 0, rows, None), own, limit)
        projected = add(w.times(x, number), slice_axis(biases, 0, None, rows))

        def step(trip: Value, *state: Value) -> list[Value]:
            time = sub(steps - 1, trip) if backward[number] else trip
            following = cell(this_direction, slice_for_trip(projected, time), *state)
            if lengths is None:
                return [*following, following[0]]
            is_inside = less(time, reshaped(lengths, (batch, 1)))
            kept = [select(is_inside, *pair) for pair in zip(following, state, strict=True)]
            return [*kept, select(is_inside, following[0], 0)]

        *last, every = scan_loop(steps, state, step)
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
    def cell(direction: _Direction, projected: Value, h: Value) -> list[Value]:
        return [direction.activate(0, add(projected, direction.recurrent(h)))]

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
    def cell(direction: _Direction, projected: Value, h: Value) -> list[Value]:
        count = 3 if linear_before_reset else 2  # Otherwise the third needs the reset first.
        from_input, from_state = (
            _gates(projected, 3),
            _gates(direction.recurrent(h, slice(count)), count),
        )
        update, reset = (
            direction.activate(0, add(from_input[at], from_state[at])) for at in range(2)
        )
        if linear_before_reset:
            recalled = mul(reset, from_state[2])
        else:
            recalled = direction.recurrent(mul(reset, h), slice(2, 3))
        candidate = direction.activate(1, add(from_input[2], recalled))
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
    def cell(direction: _Direction, projected: Value, h: Value, c: Value) -> list[Value]:
        gates = _gates(add(projected, direction.recurrent(h)), 4)

        def gate(number: int, memory: Value) -> Value:
            if peepholes is None:
                return direction.activate(0, gates[number])
            seen = mul(_gates(_row(peepholes, direction.number), 3)[number], memory)
            return direction.activate(0, add(gates[number], seen))

        entering = gate(0, c)
        kept = sub(1, entering) if input_forget else gate(2, c)
        c = add(mul(kept, c), mul(entering, direction.activate(1, gates[3])))
        return [mul(gate(1, c), direction.activations[2](c)), c]

    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], inputs, initial, **attrs)
