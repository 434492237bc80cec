"""Seeded operands and attributes for scans, sorts and scatters."""

import math

import numpy as np

from tests.programs.structured_cases import Cases
from tests.reference import STRUCTURED
from tests.reference.formats import group_of

_SPECIAL = (0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan)


class OrderingCases(Cases):
    def flag(self):
        return bool(self.rng.random() < 0.4)

    def tied(self, shape):
        """A tensor with many equal values, and the extremes of its type."""
        x = self.tensor(shape)
        if x.size and group_of(x.dtype) != "B":
            limits = np.iinfo(x.dtype) if group_of(x.dtype) == "I" else None
            special = np.array([limits.min, limits.max] if limits else _SPECIAL, x.dtype)
            common = self.rng.choice(np.concatenate([special, x.ravel()[:5]]), shape)
            x = np.where(self.rng.random(shape) < 0.4, common, x)
        return x

    def scan(self, x):
        return [x], {"axis": self.axis(x.ndim), "exclusive": self.flag(), "reverse": self.flag()}

    def sort(self, x):
        return [self.tied(x.shape)], {"axis": self.axis(x.ndim), "descending": self.flag()}

    def top_k(self, x):
        return [self.tied(x.shape)], {"k": min(x.shape[-1], self.pick([1, 1, 2, 5, 70]))}

    def search(self, x):
        sequence = STRUCTURED["Sort"].compute(self.tied([self.pick([0, *self.sizes])]))
        values = self.rng.choice(np.concatenate([sequence, self.tied([9])]), x.shape)
        return [sequence, values], {"side": self.pick(["left", "right"])}

    def scatter(self, x):
        depth, mode = self.between(1, x.ndim), self.pick(["error", "error", "drop"])
        own = [self.pick(self.sizes) for _ in range(self.between(0, 2))]
        while math.prod([*own, *x.shape[depth:]]) > 5000 and own:
            own.pop()
        own = [0] if 0 in x.shape[:depth] and mode == "error" else own
        beyond = 2 * (mode == "drop")
        columns = [self.rng.integers(-n - beyond, n + beyond or 1, own) for n in x.shape[:depth]]
        indices = np.stack(columns, -1).astype(self.pick(["int64", "int32", "int16"]))
        updates = self.tensor(self.pick([*[[*own, *x.shape[depth:]]] * 3, []]))
        return [x, indices, updates], {"mode": mode}

    def segments(self, x):
        count = self.pick(self.sizes)
        ids = self.rng.integers(-1, count, x.shape[: self.between(0, x.ndim)])
        return [x, np.asarray(ids, self.pick(["int64", "int8"]))], {"num_segments": count}


MAKERS = {
    **dict.fromkeys(["Cumsum", "Cumprod", "Cummax", "Cummin"], OrderingCases.scan),
    **dict.fromkeys(["Sort", "ArgSort"], OrderingCases.sort),
    "TopKV2": OrderingCases.top_k,
    "SearchSorted": OrderingCases.search,
    **{f"TensorScatter{x}": OrderingCases.scatter for x in ("Update", "Add", "Mul", "Min", "Max")},
    "UnsortedSegmentSum": OrderingCases.segments,
}


def case(op, seed):
    """Seeds go through the op's dtypes in turn, and every seventh has an empty operand."""
    dtypes = STRUCTURED[op].dtypes
    dtype = dtypes[(11 * seed + list(MAKERS).index(op) + 9) % len(dtypes)]
    cases = OrderingCases(np.random.default_rng([seed, *op.encode()]), dtype)
    return MAKERS[op](cases, cases.tensor(cases.shape(1, empty=seed % 7 == 2)))


def random_chain(seed, elements):
    """NumPy text that mixes these ops with moves and sums, and its inputs. Integers stay exact."""
    cases = Cases(np.random.default_rng(seed), "int64")
    shape = [cases.pick([2, 3, 4, 6, 17, 40]) for _ in range(cases.between(1, 3))]
    shape[cases.axis(len(shape))] *= max(1, elements // math.prod(shape))
    names = {"np": np, "x": cases.rng.integers(-99, 99, shape)}
    inputs, lines = {"x": names["x"]}, []
    for _ in range(cases.between(3, 7)):
        x = names["x"]
        axis, size = cases.between(0, x.ndim - 1), len(x)
        steps = [
            f"x = np.cumsum(x % 7, {axis}) - x",
            f"x = np.maximum.accumulate(x, {axis})[::-1] + x",
            f"x = np.sort(x, {axis}) * 3 + x",
            f"x = np.argsort(x, {axis}, stable=True)",
            f"x = np.take_along_axis(x, np.argsort(x % 5, {axis}, stable=True), {axis})",
            "x = np.searchsorted(np.sort(x.ravel()[:99]), x)",
            f"i = x.ravel()[:{size}] % {size}\nz = x + 1\nnp.add.at(z, i, x[::-1])\nx = z",
            f"z = np.zeros_like(x).ravel()\nz[x % {x.size}] = x * 2\nx = z.reshape(x.shape)",
            "x = x.T",
            "x = x.T.ravel().reshape(x.shape)",
            "x = x.ravel()",
            f"x = x.reshape(-1, {x.shape[axis]})",
            f"x = x - x.max({axis}, keepdims=True)",
            f"x = x.sum({axis}, keepdims=True) + x[:1]",
            f"x = np.roll(x, 1, {axis})",
            "x = np.pad(x, 1)[::2]",
        ]
        lines.append(cases.pick(steps))
        exec(lines[-1], names)
    return "\n".join([*lines, "x"]), inputs, names["x"]
