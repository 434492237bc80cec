"""Ops that rearrange elements, or that put a tensor in place of a view of another."""

from kernelmill.pytorch.library.axes import key_on, on_axis, positions_along, with_item
from kernelmill.pytorch.library.making import all_equal
from kernelmill.pytorch.rules import DType, Sizes, Tensor, helper, implements, np, same_as, tf

same_as(
    {
        """alias clone detach lift_fresh lift_fresh_copy alias_copy prims.clone prims.view_of
        prims.copy_strided""": "tf.Identity",
        "t": "tf.Transpose",
    },
    "x",
    ignores="stride",
)
same_as(
    {
        """view.default _unsafe_view _reshape_alias view_copy.default squeeze unsqueeze
        prims.collapse prims.collapse_view prims.reshape prims.split_dim
        prims.squeeze""": "tf.Reshape",
        "expand": "tf.BroadcastTo",
    },
    "x shape",
    ignores="*",
)
same_as({"permute permute_copy": "tf.Transpose", "flip prims.rev": "tf.ReverseV2"}, "x dims")
same_as({"prims.transpose": "tf.Transpose"}, "x permutation")
same_as({"transpose.int": "np.swapaxes"}, "x dim0 dim1")
same_as({"diagonal": "np.diagonal"}, "x offset dim1 dim2")
same_as({"tril": "np.tril", "triu": "np.triu"}, "x diagonal")
same_as({"repeat": "np.tile"}, "x repeats")
same_as({"stack": "np.stack"}, "tensors dim", "result")


@implements("unbind.int")
def parts_along(x: Tensor, dim: int) -> Tensor:
    return np.unstack(x, axis=dim)


@implements("prims.broadcast_in_dim")
def spread_out(x: Tensor, shape: Sizes, broadcast_dimensions: Sizes) -> Tensor:
    spaced = [1] * len(shape)
    for at, axis in list(enumerate(broadcast_dimensions)):
        spaced[axis] = x.shape[at]
    return np.broadcast_to(x.reshape(spaced), shape)


@implements("view.dtype view_copy.dtype prims.view_of_dtype")
def reinterpreted(x: Tensor, shape: Sizes, dtype: DType) -> Tensor:
    if dtype.itemsize > x.dtype.itemsize:
        x = x.reshape([*shape, dtype.itemsize // x.dtype.itemsize])
    return tf.Bitcast(x, to=dtype).reshape(shape)


@implements("view_as_real")
def as_pairs(x: Tensor) -> Tensor:
    return np.stack([x.real, x.imag], -1)


@implements("view_as_complex")
def from_pairs(x: Tensor) -> Tensor:
    return tf.Complex(x[..., 0], x[..., 1])


@implements("slice.Tensor")
def sliced(x: Tensor, dim: int, start: int, end: int, step: int) -> Tensor:
    return tf.StridedSlice(
        x,
        begin=with_item([None] * x.ndim, dim, start),
        end=with_item([None] * x.ndim, dim, end),
        strides=with_item([1] * x.ndim, dim, step),
    )


@implements("select.int")
def selected(x: Tensor, dim: int, index: int) -> Tensor:
    return x[key_on(x, dim, index)]


@implements("split_with_sizes unsafe_split_with_sizes")
def split_into(x: Tensor, split_sizes: Sizes, dim: int) -> Tensor:
    return tf.Split(x, axis=dim, size_splits=split_sizes)


@implements("cat prims.cat", "result")
def joined(tensors: list[Tensor], dim: int, shape: Sizes) -> Tensor:
    """PyTorch skips an empty vector among tensors of a higher rank."""
    return tf.ConcatV2([x for x in tensors if x.ndim == len(shape)], axis=dim)


@implements("constant_pad_nd")
def padded(x: Tensor, pad: Sizes, value: float) -> Tensor:
    """`pad` starts with the last axis. Negative padding crops."""
    pairs = [[pad[2 * at], pad[2 * at + 1]] for at in range(len(pad) // 2)]
    paddings = [[0, 0]] * (x.ndim - len(pairs)) + pairs[::-1]
    return tf.PadV2(x, all_equal(value, (), x.dtype), paddings=paddings)


@implements("unfold")
def unfolded(x: Tensor, dimension: int, size: int, step: int, shape: Sizes) -> Tensor:
    x = np.atleast_1d(x)
    window = with_item([1] * x.ndim, dimension, size)
    strides = with_item([1] * x.ndim, dimension, step)
    return tf.ExtractWindows(x, window=window, strides=strides).reshape(shape)


@implements("slice_scatter")
def with_slice(x: Tensor, src: Tensor, dim: int, start: int, end: int, step: int) -> Tensor:
    return x.at[key_on(x, dim, slice(start, end, step))].set(src.astype(x.dtype))


@implements("select_scatter")
def with_selection(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return x.at[key_on(x, dim, index)].set(src.astype(x.dtype))


@implements("diagonal_scatter")
def with_diagonal(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    x = np.moveaxis(x, (dim1, dim2), (-2, -1))
    steps = positions_along(src, -1).ravel()
    key = (..., steps + max(0, -offset), steps + max(0, offset))
    return np.moveaxis(x.at[key].set(src.astype(x.dtype)), (-2, -1), (dim1, dim2))


@helper
def strided_places(size: Sizes, stride: Sizes, storage_offset: int | None) -> Tensor:
    places = np.full([1] * len(size), 0 if storage_offset is None else storage_offset, np.int64)
    for axis in list(range(len(size))):
        steps = np.arange(size[axis], dtype=np.int64) * stride[axis]
        places = places + on_axis(steps, axis, len(size))
    return places


@implements("as_strided as_strided_copy")
def strided(x: Tensor, size: Sizes, stride: Sizes, storage_offset: int, order: Sizes) -> Tensor:
    """`order` lists the axes of `x` as they lie in PyTorch's memory, from the outermost."""
    return np.transpose(x, order).ravel()[strided_places(size, stride, storage_offset)]


@implements("as_strided_scatter")
def with_strided(
    x: Tensor, src: Tensor, size: Sizes, stride: Sizes, storage_offset: int, order: Sizes
) -> Tensor:
    in_memory = np.transpose(x, order)
    places = strided_places(size, stride, storage_offset)
    written = in_memory.ravel().at[places].set(src.astype(x.dtype))
    return np.moveaxis(written.reshape(in_memory.shape), list(range(x.ndim)), order)
