"""Tiled kernels in Triton's language. Its compiler picks the fragments, swizzles and pipelines."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(
    a,
    b,
    c,
    rows,
    columns,
    depth,
    tile: tl.constexpr,
    step: tl.constexpr,
    b_is_transposed: tl.constexpr,
):
    i = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    j = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    total = tl.zeros((tile, tile), c.dtype.element_ty)
    for start in range(0, depth, step):
        across, down = start + tl.arange(0, step)[None, :], start + tl.arange(0, step)[:, None]
        in_b = j * depth + down if b_is_transposed else down * columns + j
        left = tl.load(a + i * depth + across, (i < rows) & (across < depth), 0)
        right = tl.load(b + in_b, (down < depth) & (j < columns), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + i * columns + j, total, (i < rows) & (j < columns))


@triton.jit
def attention(q, k, v, out, length, tile: tl.constexpr, head: tl.constexpr):
    """Causal, with an online softmax. The grid's second axis counts heads."""
    first = tl.program_id(1) * length * head
    i, d = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, head)
    own = first + i[:, None] * head + d[None, :]
    queries = tl.load(q + own, i[:, None] < length, 0)
    peak = tl.full((tile,), -1e30, tl.float32)
    mass, total = tl.zeros((tile,), tl.float32), tl.zeros((tile, head), tl.float32)
    for start in range(0, length, tile):
        j = start + tl.arange(0, tile)
        theirs = first + j[:, None] * head + d[None, :]
        keys = tl.load(k + theirs, j[:, None] < length, 0)
        values = tl.load(v + theirs, j[:, None] < length, 0)
        scores = tl.dot(queries, tl.trans(keys)) * head**-0.5
        scores = tl.where(j[None, :] <= i[:, None], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = higher
    tl.store(out + own, (total / mass[:, None]).to(out.dtype.element_ty), i[:, None] < length)


def compiled(kernel, types, capability, warps=4, stages=3, **constants):
    """For arguments of these types, all multiples of 16. It needs no GPU."""
    names = kernel.arg_names[: len(types)]
    signature = dict(zip(names, types, strict=True)) | dict.fromkeys(constants, "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(types))}
    return triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps, "num_stages": stages},
    )
