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
