"""Seeded operands and attributes for the ops that move, make, pick and slide."""

import math

import numpy as np

from tests.programs.tensors import few_values, tensor
from tests.reference import STRUCTURED
from tests.reference.formats import dtype_names

SIZES = (1, 2, 3, 4, 5, 8, 17, 33, 70)
_EQUATIONS = (
    *("ij,jk->ik", "ij,kj->ki", "bij,bjk->bik", "bhqd,bhkd->bhqk", "...ij,...jk", "ii->i", "ii"),
    *(
        "ij->",
        "i,j->ij",
        "i,i",
        "ij,j",
        "ij,jk,kl->il",
        "abc,cb->a",
        "iij,jk->ki",
        "a...,b...->...ba",
    ),
)


class Cases:
    """Each method gives (operands, attributes) for the op of its name, with `x` as the first."""

    def __init__(self, rng, dtype, sizes=SIZES):
        self.rng, self.dtype, self.sizes = rng, dtype, sizes

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, least_rank=0, empty=False):
        shape = [self.pick(self.sizes) for _ in range(self.between(least_rank, 4))]
        while math.prod(shape) > 4 * self.sizes[-1] ** 1.5:
            shape[shape.index(max(shape))] = self.between(1, 3)
        if shape and empty:
            shape[self.between(0, len(shape) - 1)] = 0
        return shape

    def tensor(self, shape):
        return tensor(tuple(shape), self.dtype, self.between(0, 2**30))

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def indices(self, shape, size):
        dtype = np.dtype(self.pick(["int32", "int64", "int64", "uint8", "int16", "uint64"]))
        size = min(size, np.iinfo(dtype).max)
        return self.rng.integers(-size if dtype.kind == "i" else 0, size or 1, shape).astype(dtype)

    def Transpose(self, x):
        return [x], {"perm": self.pick([None, *[self.rng.permutation(x.ndim).tolist()] * 3])}

    def ReverseV2(self, x):
        return [x], {"axis": [axis for axis in range(x.ndim) if self.rng.random() < 0.6]}

    def BroadcastTo(self, x):
        return [x], {"shape": [self.between(1, 3), *(n if n != 1 else 3 for n in x.shape)]}

    def Tile(self, x):
        return [x], {"multiples": [self.pick([1, 1, 2, 3]) for _ in x.shape]}

    def Diagonal(self, x):
        first, second = self.rng.permutation(x.ndim)[:2].tolist()
        return [x], {"offset": self.between(-2, 2), "axis1": first, "axis2": second - x.ndim}

    def ConcatV2(self, x):
        axis, others = self.axis(x.ndim), []
        for _ in range(self.pick([0, 1, 1, 2, 3, 10])):
            shape = list(x.shape)
            shape[axis] = self.pick([0, *self.sizes[:7]])
            others.append(self.tensor(shape))
        return [x, *others], {"axis": axis}

    def Pack(self, x):
        others = [self.tensor(x.shape) for _ in range(self.pick([0, 1, 2, 9]))]
        return [x, *others], {"axis": self.axis(x.ndim + 1)}

    def Split(self, x):
        axis = self.axis(x.ndim)
        cuts = [0, *sorted(self.between(0, x.shape[axis]) for _ in range(2)), x.shape[axis]]
        equal = {"num_split": self.pick([n for n in (1, 2, 3, 4) if x.shape[axis] % n == 0])}
        return [x], {"axis": axis} | self.pick([equal, {"size_splits": np.diff(cuts).tolist()}])

    def Pad(self, x):
        amounts = [[self.pick([0, 0, 1, 2, 5, -(n // 2)]) for _ in "ab"] for n in x.shape]
        return [x], {"paddings": amounts}

    def PadV2(self, x):
        return [x, self.tensor(())], self.Pad(x)[1]

    def MirrorPad(self, x):
        mode = self.pick(["REFLECT", "SYMMETRIC"])
        most = [max(0, min(3, n - (mode == "REFLECT"))) for n in x.shape]
        return [x], {
            "paddings": [[self.between(0, n), self.between(0, n)] for n in most],
            "mode": mode,
        }

    def StridedSlice(self, x):
        kinds = ["new_axis", "begin", "end", "shrink_axis", *[""] * 4]
        entries, axis, skipped = [], 0, self.between(0, x.ndim)
        while axis < x.ndim:
            size, kind = x.shape[axis], self.pick(kinds)
            ends = sorted(self.between(0, size + 1) for _ in "ab")
            step = self.pick([1, 1, 1, 2, 3, 5, -1, -1, -2])
            start, stop = self.pick(
                [[None, None], ends[:: 1 if step > 0 else -1], [1, -1], [-99, None]]
            )
            if axis == skipped:
                kind, skipped = "ellipsis", None
            elif kind == "shrink_axis":
                kind, start = (kind, self.between(-size, size - 1)) if size else ("", start)
            entries.append((start, stop, step, kind))
            axis += kind != "new_axis"
        attrs = dict(
            zip(["begin", "end", "strides"], map(list, zip(*entries, strict=True)), strict=False)
        )
        for at, (*_, kind) in enumerate(entries):
            attrs |= {f"{kind}_mask": attrs.get(f"{kind}_mask", 0) | 1 << at} if kind else {}
        return [x], attrs

    def TensorStridedSliceUpdate(self, x):
        attrs = self.StridedSlice(x)[1]
        shape = np.shape(STRUCTURED["StridedSlice"].compute(x, **attrs))
        return [x, self.tensor(self.pick([shape, shape, shape[1:], ()]))], attrs

    def ExtractWindows(self, x):
        window = [self.between(1, min(3, n)) for n in x.shape]
        dilations = [1 + (n > 4 and self.between(0, 1)) for n in x.shape]
        return [x], {
            "window": window,
            "strides": [self.between(1, 3) for _ in window],
            "dilations": dilations,
        }

    def Bitcast(self, x):
        to = self.pick(dtype_names("I F C"))
        ratio = np.dtype(to).itemsize // x.itemsize
        return [self.tensor([*x.shape[:2], ratio]) if ratio > 1 else x], {"to": to}

    def Range(self, x):
        is_whole = np.dtype(self.dtype).kind in "iu"
        ends = [self.between(0, 100), self.between(0, 100)]
        delta = self.pick([1, 3, 7] if is_whole else [1, 0.1, 2.5]) * (
            1 if ends[0] < ends[1] else -1
        )
        return [], {
            "start": ends[0],
            "limit": self.pick([ends[1]] * 5 + ends[:1]),
            "delta": delta,
            "to": self.dtype,
        }

    def Fill(self, x):
        return [self.tensor(())], {"dims": list(x.shape)}

    def OneHot(self, x):
        indices, depth = self.indices(x.shape[:2], 20), self.pick([1, 3, 19])
        attrs = {"depth": depth, "axis": self.axis(indices.ndim + 1)}
        return [indices, self.tensor(()), self.tensor(())], attrs

    def StatelessRandomUniform(self, x):
        attrs = {"shape": list(x.shape[:2]), "to": self.pick(dtype_names("F"))}
        return [self.tensor(self.pick([(), (2,)]))], attrs

    StatelessRandomNormal = StatelessRandomUniform

    def Philox(self, x):
        return [x, *(self.tensor(self.pick([(), x.shape])) for _ in range(5))], {}

    def GatherV2(self, x):
        axis, mode = self.between(0, x.ndim - 1), self.pick(["error", "error", "clip"])
        batch = self.pick([0, 0, self.between(0, axis)])
        own = [self.pick(self.sizes[:7]) for _ in range(self.between(0, 2))] if x.size else [0]
        indices = self.indices([*x.shape[:batch], *own], x.shape[axis] + 9 * (mode == "clip"))
        return [x, indices], {"axis": axis, "batch_dims": batch, "mode": mode}

    def GatherNd(self, x):
        batch = self.between(0, x.ndim - 1)
        depth, count = self.between(1, x.ndim - batch), self.pick(self.sizes[:7]) * bool(x.size)
        indices = self.indices(
            [*x.shape[:batch], count, depth], min(x.shape[batch : batch + depth])
        )
        return [x, indices], {"batch_dims": batch}

    def TakeAlongAxis(self, x):
        axis = self.axis(x.ndim)
        shape = [self.pick([n, n, 1]) for n in x.shape]
        shape[axis] = self.pick(self.sizes[:7]) * bool(x.shape[axis])
        return [x, self.indices(shape, x.shape[axis])], {"axis": axis}

    def ArgMax(self, x):
        if x.dtype.kind not in "biu" and self.rng.random() < 0.5:
            x = few_values(
                [0, -0.0, 1, 1, -np.inf, -np.inf, self.pick([1, np.nan])], x.shape, self.dtype
            )
        attrs = {
            "axis": self.pick([None, *[self.axis(x.ndim)] * 3]),
            "keepdims": self.pick([True, False]),
        }
        return [x], attrs | {"to": self.pick(["int64", "int32"])}

    ArgMin = ArgMax

    def All(self, x):
        x = np.asarray(self.rng.random(x.shape) < self.pick([0.03, 0.97]))
        return [x], {
            "axis": self.pick([None, self.axis(x.ndim)]),
            "keepdims": self.pick([True, False]),
        }

    Any = All

    def Einsum(self, x):
        equation = self.pick(_EQUATIONS)
        sizes = {letter: self.pick(self.sizes[:7]) for letter in sorted(set(equation))}
        sizes[self.pick(list(sizes))] *= bool(x.size)
        terms = equation.partition("->")[0].replace("...", ".").split(",")
        terms = terms[:2] if len(terms) > 2 and np.dtype(self.dtype).itemsize == 2 else terms
        operands = [self.tensor([sizes[letter] for letter in term]) for term in terms]
        return operands, {
            "equation": equation if len(terms) == equation.count(",") + 1 else "ij,jk"
        }

    def BatchMatMulV2(self, x):
        adj_x, adj_y = self.pick([True, False]), self.pick([True, False])
        y = self.tensor(
            [x.shape[-2 if adj_x else -1], self.pick(self.sizes)][:: -1 if adj_y else 1]
        )
        return [x, y], {"adj_x": adj_x, "adj_y": adj_y}

    def _sliding(self, x, channels):
        """An image's shape, a window for it, and the attributes."""
        rank = self.pick([1, 2, 2, 2, 3])
        sizes = [self.pick([2, 5, 8, 19][: 5 - rank]) for _ in range(rank)]
        window = [self.pick([1, 2, 3, 3, 5]) for _ in sizes]
        attrs = {"strides": [self.pick([1, 1, 2, 3]) for _ in sizes]}
        attrs |= {"padding": self.pick(["SAME", "VALID", "EXPLICIT"])}
        attrs |= {"data_format": self.pick(["NHWC", "NCHW"])}
        if attrs["padding"] == "EXPLICIT":
            attrs["explicit_paddings"] = [[self.between(0, n - 1) for _ in "ab"] for n in window]
        batch = self.between(1, 2) * bool(x.size)
        shape = (
            [batch, *sizes, channels]
            if attrs["data_format"] == "NHWC"
            else [batch, channels, *sizes]
        )
        return shape, window, attrs

    def AvgPool(self, x):
        shape, window, attrs = self._sliding(x, self.pick([1, 3, 20]))
        return [self.tensor(shape)], attrs | {"ksize": window}

    def Conv2D(self, x):
        groups, depth = self.pick([1, 1, 2, 5]), self.pick([1, 3, 18])
        shape, window, attrs = self._sliding(x, groups * depth)
        weights = self.tensor([*window, depth, groups * self.pick([1, 2, 7, 20])])
        return [self.tensor(shape), weights], attrs | {
            "dilations": [self.pick([1, 1, 2]) for _ in window]
        }

    def DepthwiseConv2dNative(self, x):
        channels = self.pick([1, 3, 20])
        shape, window, attrs = self._sliding(x, channels)
        weights = self.tensor([*window, channels, self.between(1, 2)])
        return [self.tensor(shape), weights], attrs | {
            "dilations": [self.pick([1, 2]) for _ in window]
        }

    def Conv2DBackpropInput(self, x):
        (image, weights), attrs = self.Conv2D(x)
        result = STRUCTURED["Conv2D"].compute(image, weights, **attrs)
        grad = self.tensor(getattr(result, "value", result).shape)
        return [weights, grad], attrs | {"input_sizes": list(image.shape)}


OPS = [name for name in vars(Cases) if name[0].isupper()]
LEAST_RANK = {"Diagonal": 2, "BatchMatMulV2": 2, "Transpose": 0, "Pack": 0, "Fill": 0, "Bitcast": 0}
NEVER_EMPTY = ("ArgMax", "ArgMin", "ExtractWindows")


def case(op, seed):
    """Seeds go through the op's dtypes in turn, and every seventh has an empty operand."""
    dtypes = STRUCTURED[op].dtypes
    dtype = dtypes[
        (4 * seed + OPS.index(op)) % len(dtypes) if len(dtypes) % 2 else seed % len(dtypes)
    ]
    cases = Cases(np.random.default_rng([seed, *op.encode()]), dtype)
    shape = cases.shape(LEAST_RANK.get(op, 1), empty=seed % 7 == 3 and op not in NEVER_EMPTY)
    return getattr(cases, op)(cases.tensor(shape))
