"""The steps that a program is drawn from. Each adds lines to the drawing `d`, going on from `x`."""

import numpy as np
import onnx

from tests.sizes.drawing import require

FLOAT, UINT8, INT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8, onnx.TensorProto.INT8
STEPS = []


def step(weight):
    return lambda function: STEPS.extend([function] * weight) or function


def _size(d, x, axis):
    return d.node("Shape", x, start=axis, end=axis + 1)


def _reshape(d, x, sizes):
    """Each size is a formula with its ONNX result."""
    texts, nodes = zip(*sizes, strict=True)
    shape = d.node("Concat", *nodes, axis=0)
    return d.add(f"{x}.reshape({', '.join(texts)})", d.node("Reshape", x, shape, allowzero=1))


def _sizes(d, x):
    return [(f"{x}.shape[{axis}]", _size(d, x, axis)) for axis in range(d.rank(x))]


def _is_float(d):
    return d.dtype.startswith("float")


@step(2)
def unary(d, x):
    match d.pick("Neg", "Abs", "Relu", "Tanh"):
        case "Relu":
            d.add(f"np.maximum({x}, 0)", d.node("Relu", x))
        case "Tanh":
            require(_is_float(d) and d.is_exact[x])
            d.add(f"np.tanh({x})", d.node("Tanh", x), is_exact=False)
        case op:
            d.add(f"-{x}" if op == "Neg" else f"abs({x})", d.node(op, x))


@step(6)
def binary(d, x):
    one, shape = d.fixed(1), d.shape(x)
    shape = [d.pick(None, one) if d.agree(n, one) else d.pick(n, n, one) for n in shape]
    a, b = d.random.sample([x, d.operand(d.pick(shape, shape, shape[1:], [None, *shape]))], 2)
    match d.pick(("add", "Add"), ("subtract", "Sub"), ("multiply", "Mul"), ("maximum", "Max"), ()):
        case name, op:
            d.add(f"np.{name}({a}, {b})", d.node(op, a, b))
        case _:
            require(d.is_exact[x])
            chosen = d.node("Where", d.node("Less", a, b), d.node("Neg", a), b)
            d.add(f"np.where({a} < {b}, -{a}, {b})", chosen)


@step(6)
def reduction(d, x):
    axes = sorted({d.axis(x) for _ in range(d.pick(1, 1, 1, 2, 3))})
    name, keep = d.pick("sum", "sum", "sum", "max", "min", "mean"), d.chance(0.7)
    require(name != "mean" or _is_float(d))
    node = d.node(f"Reduce{name.title()}", x, axes, keepdims=keep)
    y = d.add(f"{x}.{name}({tuple(axes)}, keepdims={keep})", node, is_exact=name != "mean")
    if d.chance(0.3):
        d.add(f"{x} - {y}", d.node("Sub", x, y))
    elif d.chance(0.4):
        d.pick(tile, expand)(d, y)


@step(1)
def argmax(d, x):
    require(d.is_exact[x])
    axis = d.axis(x)
    node = d.node("Cast", d.node("ArgMax", x, axis=axis), to=FLOAT)
    d.add(f"np.argmax({x}, {axis}, keepdims=True).astype(np.{d.dtype})", node)


@step(2)
def tile(d, x):
    require(d.rank(x))
    times = [d.pick(1, d.constant()) for _ in d.shape(x)]
    d.add(f"np.tile({x}, {times})", d.node("Tile", x, times))


@step(1)
def expand(d, x):
    others = [*_sizes(d, d.pick(*d.arrays)), *((str(n), [n]) for n in d.constants)]
    pairs = zip(d.shape(x), _sizes(d, x), strict=True)
    sizes = [d.pick(*others) if d.agree(n, d.fixed(1)) else own for n, own in pairs]
    texts, nodes = zip(*[d.pick(*others)] * (not sizes or d.chance(0.3)), *sizes, strict=True)
    node = d.node("Expand", x, d.node("Concat", *nodes, axis=0))
    d.add(f"np.broadcast_to({x}, [{', '.join(texts)}])", node)


@step(3)
def transpose(d, x):
    require(d.rank(x) > 1)
    order = d.random.sample(range(d.rank(x)), d.rank(x))
    d.add(f"{x}.transpose({order})", d.node("Transpose", x, perm=order))


@step(6)
def reshape(d, x):
    sizes, axis, n = _sizes(d, x), d.axis(x), d.constant()
    match d.pick("merge", "merge", "shuffle", "split", "split", "unit", "like"):
        case "merge":
            require(axis)
            (a, first), (b, second) = sizes[axis - 1 : axis + 1]
            sizes[axis - 1 : axis + 1] = [(f"{a} * {b}", d.node("Mul", first, second))]
        case "shuffle":
            d.random.shuffle(sizes)
        case "split":
            part = d.pick((str(n), [n]), d.pick(*sizes))
            sizes[axis : axis + 1] = d.random.sample([part, ("-1", [-1])], 2)
        case "unit":
            sizes.insert(axis + d.pick(0, 1), ("1", [1]))
        case "like":
            sizes = _sizes(d, d.pick(*d.arrays))
    require(sizes)
    _reshape(d, x, sizes)


@step(3)
def concatenate(d, x):
    axis = d.axis(x)
    shape = [None if at == axis else size for at, size in enumerate(d.shape(x))]
    pieces = [x, *(d.operand(shape) for _ in range(d.pick(1, 1, 2)))]
    d.random.shuffle(pieces)
    d.add(f"np.concatenate([{', '.join(pieces)}], {axis})", d.node("Concat", *pieces, axis=axis))


@step(2)
def pad(d, x):
    axis, mode = d.axis(x), d.pick("constant", "constant", "edge", "reflect", "wrap")
    widths = (0, 1, 2, d.constant()) if mode in ("constant", "edge") else (0, 1)
    sides = [d.pick(*widths), d.pick(*widths)]
    require(mode != "reflect" or 1 not in d.shape(x)[axis])
    pairs = [sides if at == axis else [0, 0] for at in range(d.rank(x))]
    d.add(f"np.pad({x}, {pairs}, {mode!r})", d.node("Pad", x, sides, "", [axis], mode=mode))


@step(4)
def take_slice(d, x):
    axis, n = d.axis(x), d.constant()
    ends = [("", [2**62]), ("", [2**62]), ("-1", [-1]), (str(n), [n])]
    start, stride = d.pick(0, 0, 1, -n), d.pick(1, 1, 2, n)
    text, end = d.pick(*ends, *_sizes(d, d.pick(*d.arrays))[:2])
    if d.chance(0.2):
        start, (text, end), stride = -1, ("", [-(2**62)]), -stride
    node = d.node("Slice", x, [start], end, [axis], [stride])
    d.add(f"{x}[{':, ' * axis}{start}:{text}:{stride}]", node)


@step(3)
def gather(d, x):
    axis = d.axis(x)
    if d.chance(0.3):
        at = d.pick(0, -1, [0, -1, 0], [1, 0])
        require(all(n is None or n > np.max(at, initial=0) for n in d.shape(x)[axis]))
        d.add(f"np.take({x}, {at}, {axis})", d.node("Gather", x, at, axis=axis))
        return
    is_along = d.chance(0.4)
    shape = [None if at == axis else size for at, size in enumerate(d.shape(x))]
    y = d.operand(shape if is_along else [None] * d.pick(1, 1, 2))
    whole = d.node("Cast", y, to=onnx.TensorProto.INT64)
    at = d.node("Mod", whole, d.node("Max", _size(d, x, axis), [1]))
    node = d.node("GatherElements" if is_along else "Gather", x, at, axis=axis)
    name = "take_along_axis" if is_along else "take"
    d.add(f"np.{name}({x}, {y}.astype(np.int64) % {x}.shape[{axis}], {axis})", node)


def _factor(d, x):
    require(d.rank(x))
    *batch, depth = d.shape(x)
    return d.operand(d.pick([depth, None], [depth, None], [*batch[:-1], depth, None], [depth]))


@step(5)
def product(d, x):
    if d.rank(x) > 1 and d.chance(0.3):
        y = d.operand([None, d.shape(x)[-2]])
        return d.add(f"{y} @ {x}", d.node("MatMul", y, x))
    y = _factor(d, x)
    return d.add(f"{x} @ {y}", d.node("MatMul", x, y))


@step(2)
def quantised_product(d, x):
    require(d.is_exact[x] and d.rank(x) > 1)
    y, zero = d.operand([d.shape(x)[-1], None]), d.pick(0, 1, -2)
    b = d.node("Cast", d.node("Clip", y, np.float32(-3), np.float32(3)), to=INT8)
    right = f"(np.clip({y}, -3, 3).astype(np.int8).astype(np.int32) - {zero})"
    a = d.node("Cast", d.node("Min", d.node("Abs", x), np.float32(9)), to=UINT8)
    left = f"np.minimum(abs({x}), 9).astype(np.uint8)"
    least, point = d.pick((f"{left}.min()", d.node("ReduceMin", a, keepdims=0)), ("3", np.uint8(3)))
    node = d.node("Cast", d.node("MatMulInteger", a, b, point, np.int8(zero)), to=FLOAT)
    d.add(f"(({left}.astype(np.int32) - {least}) @ {right}).astype(np.{d.dtype})", node)


@step(2)
def softmax(d, x):
    require(_is_float(d) and d.is_exact[x])
    axis = d.axis(x)
    d.add(f"softmax({x}, axis={axis})", d.node("Softmax", x, axis=axis), is_exact=False)


@step(2)
def attention(d, x):
    require(_is_float(d) and d.is_exact[x] and d.rank(x) > 1)
    scores = product(d, x)
    if d.chance(0.5):
        binary(d, scores)
    require(d.rank(d.latest))
    node = d.node("Softmax", d.node("Div", d.latest, np.float32(4)), axis=-1)
    weights = d.add(f"softmax({d.latest} / 4, axis=-1)", node, is_exact=False)
    v = _factor(d, weights)
    d.add(f"{weights} @ {v}", d.node("MatMul", weights, v))


def _image(d, x):
    require(2 <= d.rank(x) <= 4 and _is_float(d))
    return x if d.rank(x) == 4 else _reshape(d, x, [("1", [1])] * (4 - d.rank(x)) + _sizes(d, x))


def _sliding(d, size):
    """The same stride and padding as an expression's keywords, and as a node's attributes."""
    stride, is_same = d.pick(1, min(size, 2)), d.chance(0.6)
    text = f"strides={stride}, padding={'SAME' if is_same else 'VALID'!r}, data_format='NCHW'"
    return text, {"strides": [stride] * 2, "auto_pad": "SAME_UPPER" if is_same else "VALID"}


@step(3)
def convolution(d, x):
    x, size = _image(d, x), d.pick(1, 2, 3)
    w = d.input([d.fixed(size), d.fixed(size), d.shape(x)[1], d.fixed(d.pick(d.constant(), 8))])
    text, attrs = _sliding(d, size)
    node = d.node("Conv", x, d.node("Transpose", w, perm=[3, 2, 0, 1]), **attrs)
    d.add(f"Conv2D({x}, {w}, {text})", node)


@step(2)
def pool(d, x):
    x, size = _image(d, x), d.pick(2, 3)
    name, op = d.pick(("MaxPool", "MaxPool"), ("AvgPool", "AveragePool"))
    text, attrs = _sliding(d, size)
    node = d.node(op, x, kernel_shape=[size] * 2, **attrs)
    d.add(f"{name}({x}, ksize={size}, {text})", node, is_exact=name == "MaxPool")


@step(2)
def scan(d, x):
    axis = d.axis(x)
    d.add(f"np.cumsum({x}, {axis})", d.node("CumSum", x, axis))


@step(2)
def sort(d, x):
    axis = d.axis(x)
    k = _size(d, x, axis)
    if is_cut := d.chance(0.4):
        k = d.node("Min", k, [2])
    values, order = d.node("TopK", x, k, axis=axis, largest=0, outputs=2)
    cut = f"[{':, ' * axis}:2]" * is_cut
    if d.is_exact[x] and d.chance(0.4):
        text = f"np.argsort({x}, {axis}, kind='stable'){cut}.astype(np.{d.dtype})"
        d.add(text, d.node("Cast", order, to=FLOAT))
    else:
        d.add(f"np.sort({x}, {axis}){cut}", values)


@step(2)
def positions(d, x):
    require(d.rank(x))
    if d.rank(x) > 1 and d.chance(0.4):
        d.add(f"np.tril({x})", d.node("Trilu", x, upper=0))
        return
    length = d.node("Squeeze", _size(d, x, d.rank(x) - 1))
    node = d.node("Add", x, d.node("Cast", d.node("Range", 0, length, 1), to=FLOAT))
    d.add(f"{x} + np.arange({x}.shape[-1]).astype(np.{d.dtype})", node)
