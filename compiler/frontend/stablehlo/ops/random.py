"""Counter-based random bits. The specification leaves their layout open, so they are XLA's."""

import math

from compiler.dtypes import UINT32, UINT64
from compiler.errors import ProgramError
from compiler.frontend.known import known
from compiler.frontend.stablehlo.module import Type
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.tensors import Integers, converted, flat_iota, sliced_along
from compiler.frontend.tensors import reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value


@rule("rng_bit_generator", "@stablehlo.dynamic_rng_bit_generator")
def rng_bit_generator(
    state: Value, shape: Value | None = None, *, rng_algorithm: str, result: Type
) -> list[Value]:
    is_threefry, dtype = rng_algorithm == "THREE_FRY", result.dtype
    if state.dtype is not UINT64 or state.shape not in ((2,), (2 if is_threefry else 3,)):
        raise ProgramError("the state must be 2 numbers of uint64, or 3 for Philox")
    if not dtype.is_integer or (is_threefry and dtype.bits < 32):
        raise ProgramError(f"{rng_algorithm} is not supported for {dtype}")
    sizes = result.sizes if shape is None else known(shape, "a shape")
    key, *counter = (reshaped(sliced_along(state, 0, at, at + 1), ()) for at in range(state.size))
    generate = _threefry_bits if is_threefry else _philox_bits
    following, bits = generate(key, counter, sizes, dtype.bits == 64)
    return [op("Pack", key, *following), converted(bits, dtype)]


def _split(x: Value) -> list[Value]:
    return [converted(x, UINT32), converted(op("RightShift", x, 32), UINT32)]


def _joined(low: Value, high: Value) -> Value:
    return op("BitwiseOr", converted(low, UINT64), op("LeftShift", converted(high, UINT64), 32))


def _philox_bits(
    key: Value, counter: list[Value], shape: Integers, is_wide: bool
) -> tuple[list[Value], Value]:
    """With a state of two numbers, the key is also the counter's high half."""
    low, high = (*counter, key)[:2]
    size, each = math.prod(shape), 2 if is_wide else 4
    blocks = ceil_div(size, each)

    def advanced(steps: Value | int) -> list[Value]:
        total = op("AddV2", low, steps)
        return [total, op("AddV2", high, converted(op("Less", total, low), UINT64))]

    counters = advanced(flat_iota([blocks], UINT64))
    a, b, c, d = current().builder.call_all(
        "Philox", *(word for half in (*counters, key) for word in _split(half))
    )
    words = [_joined(a, b), _joined(c, d)] if is_wide else [a, b, c, d]
    bits = sliced_along(reshaped(op("Pack", *words, axis=1), [blocks * each]), 0, 0, size)
    return advanced(blocks)[: len(counter)], reshaped(bits, shape)


def _threefry_bits(
    key: Value, counter: list[Value], shape: Integers, is_wide: bool
) -> tuple[list[Value], Value]:
    """A block's two words are neighbours along the first even axis, or else the longest."""
    sizes = list(shape) or [1]
    axis = next((i for i, n in enumerate(sizes) if n % 2 == 0), sizes.index(max(sizes)))
    blocks = sizes if is_wide else [*sizes[:axis], ceil_div(sizes[axis], 2), *sizes[axis + 1 :]]
    words = _threefry(_split(key), *_split(op("AddV2", counter[0], flat_iota(blocks, UINT64))))
    if is_wide:
        bits = _joined(*words)
    else:
        paired = [*blocks[:axis], 2 * blocks[axis], *blocks[axis + 1 :]]
        bits = sliced_along(
            reshaped(op("Pack", *words, axis=axis + 1), paired), axis, 0, sizes[axis]
        )
    return [op("AddV2", counter[0], math.prod(blocks))], reshaped(bits, shape)


def _threefry(key: list[Value], x: Value, y: Value) -> list[Value]:
    """Threefry 2x32 with 20 rounds."""
    keys = [*key, op("BitwiseXor", op("BitwiseXor", *key), 0x1BD11BDA)]
    for group in range(6):
        x = op("AddV2", x, keys[group % 3])
        y = op("AddV2", y, op("AddV2", keys[(group + 1) % 3], group))
        for distance in ((13, 15, 26, 6), (17, 29, 16, 24))[group % 2] if group < 5 else ():
            x = op("AddV2", x, y)
            rotated = op(
                "BitwiseOr", op("LeftShift", y, distance), op("RightShift", y, 32 - distance)
            )
            y = op("BitwiseXor", rotated, x)
    return [x, y]
