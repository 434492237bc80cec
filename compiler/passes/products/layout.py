"""Convolutions run with their channels last, and what lies between two of them stays that way.

A window's channels are then adjacent in memory, and the filter is the operand that is packed. This
pass works on `tf`, where an op still says which axis is which. Each value that it moves is also
offered transposed back, for the ops that cannot follow, and transposes that meet cancel.

    conv(relu(conv(x))), in NCHW    ->    to_nchw(conv(relu(conv(to_nhwc(x))))), in NHWC
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler.ir.hlo.movement import inverse_order
from compiler.ir.hlo.windows import MOST_UNROLLED
from compiler.ir.rewrite import chain_end, walk
from compiler.ir.sizes import surely_at_most, surely_equal
from compiler.ir.value import Value, node, padded
from compiler.ops.attributes import resolve_axes
from compiler.ops.table import OPS
from compiler.request import Shape

# With fewer output channels than this, a vector is better filled with pixels than with channels.
LEAST_CHANNELS = 8

# By name, the position of the operand that is an image.
_CONVOLUTIONS = {"Conv2D": 0, "DepthwiseConv2dNative": 0, "Conv2DBackpropInput": 1}
# The ops that follow their image's layout, and their attributes that go by axis.
_FOLLOWERS = {*_CONVOLUTIONS, "MaxPool", "AvgPool", "BiasAdd", "Pad", "PadV2", "MirrorPad"}
_BY_AXIS = {"strides", "dilations", "ksize", "explicit_paddings", "paddings", "input_sizes"}
_BY_AXIS |= {"begin", "end", "shape"}
_REDUCTIONS = ("Sum", "Mean", "Max", "Min")
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
# These ops fold a transformer's tokens into an image, enlarge it, and join it to others.
_KEEPING_CHANNELS = {*_RESHAPES, "GatherV2", "BroadcastTo", "ConcatV2"}


class _Moved(NamedTuple):
    """A value with its channels last. A reshape may have split them into several axes."""

    value: Value
    channel_axes: int = 1


def channels_last(outputs: Sequence[Value]) -> Sequence[Value]:
    order = walk(outputs)
    if all(value.op not in _CONVOLUTIONS for value in order):
        return outputs
    layout = _Layout(order)
    for value in order:
        layout.add(value)
    return [layout.new[output] for output in outputs]


class _Layout:
    def __init__(self, order: Sequence[Value]) -> None:
        self.new: dict[Value, Value] = {}
        self.last: dict[Value, _Moved] = {}
        images = [x.args[_CONVOLUTIONS[x.op]] for x in order if _is_planar_convolution(x)]
        self.before_convolution = set(walk(images))
        neighbours = collections.defaultdict(list)
        for value in filter(_is_elementwise, order):
            for x in value.args:
                if len(x.shape) == len(value.shape) > 2 and not _lies_alike(x.shape):
                    neighbours[x].append(value)
                    neighbours[value].append(x)
        for value in order:
            if value.op in _KEEPING_CHANNELS:
                neighbours[value] += value.args
        # The values that make up a convolution's image, or meet it as a residual does.
        self.beside_image = set(walk(images, children=neighbours.__getitem__))

    def add(self, value: Value) -> None:
        self.new[value] = value.with_args(tuple([self.new[x] for x in value.args]))
        if value.op == "Transpose":
            self._transpose(value)
        elif value.op in _RESHAPES:
            self._reshape(value)
        elif value.op in _REDUCTIONS:
            self._reduce(value)
        elif (moved := self._followed(value)) is not None:
            self._move(value, _Moved(moved))

    def _move(self, value: Value, moved: _Moved) -> None:
        order = _to_last(len(value.shape), moved.channel_axes)
        self.last[value], self.new[value] = moved, _transposed(moved.value, inverse_order(order))

    def _is_last(self, x: Value, rank: int) -> bool:
        return x in self.last and len(x.shape) == rank and self.last[x].channel_axes == 1

    def _with_channels_last(self, x: Value, rank: int) -> Value:
        """An operand with its channels last, in a shape of this rank."""
        whole = (
            self.new[x] if len(x.shape) == rank else _reshaped(self.new[x], padded(x.shape, rank))
        )
        return _transposed(whole, _to_last(rank))

    def _transpose(self, value: Value) -> None:
        (x,), perm = value.args, _perm_of(value)
        count = self.last[x].channel_axes if x in self.last else 1
        if x in self.last or value in self.beside_image:
            self.new[value] = _transposed(self.new[x], perm)
            moved = _transposed(self.new[value], _to_last(len(perm), count))
            # A channel shuffle only exchanges the axes that the channels were split into.
            keeps_roles = x in self.last and perm[0] == 0 and max(perm[: 1 + count]) == count
            if keeps_roles and count > 1:
                # Its readers would each gather it, where one kernel can interleave the groups.
                moved = node("copy", moved.dtype, (moved,), None, moved.shape)
            if keeps_roles or (value in self.beside_image and moved.op != "Transpose"):
                self._move(value, _Moved(moved, count))

    def _reshape(self, value: Value) -> None:
        source = chain_end(value, lambda x: x.op in _RESHAPES)
        shape, old = value.shape, source.shape
        if source not in self.last or len(shape) < 3 or not surely_equal(shape[0], old[0]):
            return
        channels = math.prod(old[1:][: self.last[source].channel_axes])
        for count in range(1, len(shape) - 1):
            if surely_equal(math.prod(shape[1:][:count]), channels):
                reordered = tuple(shape[axis] for axis in _to_last(len(shape), count))
                self._move(value, _Moved(_reshaped(self.last[source].value, reordered), count))
                return

    def _reduce(self, value: Value) -> None:
        (x,), attrs, rank = value.args, dict(value.attr), len(value.args[0].shape)
        if not self._is_last(x, rank):
            return
        order, axes = _to_last(rank), resolve_axes(attrs["axis"], rank)
        own = attrs | {"axis": tuple(sorted(map(order.index, axes))), "keepdims": True}
        shape = tuple(1 if axis in axes else x.shape[axis] for axis in order)
        moved = node(value.op, value.dtype, (self.last[x].value,), tuple(own.items()), shape)
        if attrs["keepdims"]:
            self._move(value, _Moved(moved))
        else:
            self.new[value] = _reshaped(_transposed(moved, inverse_order(order)), value.shape)

    def _followed(self, value: Value) -> Value | None:
        """The value with its channels last, if it is best computed that way."""
        rank, is_op = len(value.shape), value.op in OPS
        attrs: dict[str, Any] = dict(value.attr) if is_op else {}
        starts = _is_planar_convolution(value)
        starts = starts and not surely_at_most(value.shape[1], LEAST_CHANNELS - 1)
        starts = starts and (value in self.before_convolution or not _is_one_formula(value))
        if not starts and not any(self._is_last(x, rank) for x in value.args):
            return None
        order, args = _to_last(rank), [self.new[x] for x in value.args]
        if value.op == "ConcatV2":
            args, attrs["axis"] = (
                [self._with_channels_last(x, rank) for x in value.args],
                attrs["axis"] % rank,
            )
        elif _is_elementwise(value):
            are_alike = (x in self.last or _lies_alike(padded(x.shape, rank)) for x in value.args)
            if value not in self.before_convolution and not all(are_alike):
                return None
            args = [
                self._with_channels_last(x, rank) if x.shape else self.new[x] for x in value.args
            ]
        else:
            at = _CONVOLUTIONS.get(value.op, 0)
            follows = self._is_last(value.args[at], rank) and self._follows(value, attrs)
            if not (starts or follows):
                return None
            args[at] = self._with_channels_last(value.args[at], rank)
        if "axis" in attrs:
            attrs["axis"] = order.index(attrs["axis"] % rank)
        for name in attrs.keys() & _BY_AXIS:
            if attrs[name] is not None and len(attrs[name]) == rank:
                attrs[name] = tuple(attrs[name][axis] for axis in order)
        attrs |= {"data_format": "NHWC"} if "data_format" in attrs else {}
        shape = tuple(value.shape[axis] for axis in order)
        return node(
            value.op, value.dtype, tuple(args), tuple(attrs.items()) if is_op else None, shape
        )

    def _follows(self, value: Value, attrs: dict[str, Any]) -> bool:
        """Whether an op on one image takes that image's layout."""
        if value.op == "StridedSlice":
            has_masks = any(x for name, x in attrs.items() if name.endswith("_mask"))
            return not has_masks and len(attrs["begin"]) == len(value.shape)
        if value.op == "GatherV2" and (attrs["mode"] != "clip" or attrs["batch_dims"]):
            return False
        if value.op in ("GatherV2", "BroadcastTo"):
            # An image that is enlarged on its way out is better transposed while it is small.
            return value in self.before_convolution
        return value.op in _FOLLOWERS and attrs.get("data_format") != "NHWC"


def _is_planar_convolution(value: Value) -> bool:
    return value.op in _CONVOLUTIONS and dict(value.attr)["data_format"] != "NHWC"


def _is_one_formula(convolution: Value) -> bool:
    """Whether it is a small depthwise window, which is elementwise and so needs no transposes."""
    if convolution.op == "Conv2DBackpropInput":
        return False
    image, (*window, depth, _) = convolution.args[0], convolution.args[1].shape
    is_depthwise = convolution.op == "DepthwiseConv2dNative" or depth == 1 != image.shape[1]
    is_wide = not surely_at_most(image.shape[-1], LEAST_CHANNELS)
    return is_depthwise and is_wide and surely_at_most(math.prod(window), MOST_UNROLLED)


def _is_elementwise(value: Value) -> bool:
    if value.op == "Bitcast":
        return value.dtype.bits == value.args[0].dtype.bits
    return value.op == "implicit_cast" or (value.op in OPS and OPS[value.op].elementwise)


def _lies_alike(shape: Sequence[int]) -> bool:
    """Whether its elements are in the same order in both layouts."""
    return shape[1] == 1 or all(size == 1 for size in shape[2:])


def _to_last(rank: int, channel_axes: int = 1) -> Shape:
    return (0, *range(1 + channel_axes, rank), *range(1, 1 + channel_axes))


def _perm_of(transpose: Value) -> Shape:
    rank, perm = len(transpose.shape), dict(transpose.attr)["perm"]
    return tuple(range(rank)[::-1] if perm is None else [axis % rank for axis in perm])


def _transposed(x: Value, perm: Shape) -> Value:
    if x.op == "Transpose":
        x, perm = x.args[0], tuple(_perm_of(x)[axis] for axis in perm)
    if perm == tuple(range(len(perm))):
        return x
    return node("Transpose", x.dtype, (x,), (("perm", perm),), tuple(x.shape[i] for i in perm))


def _reshaped(x: Value, shape: Shape) -> Value:
    return node("Reshape", x.dtype, (x,), (("shape", shape),), shape)
