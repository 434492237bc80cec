"""What is measured, and the record that a measurement leaves."""

import hashlib
from typing import NamedTuple

import numpy as np

from compiler.request import Operand, Program, Request
from tests.reference import REFERENCES
from tests.reference.errors import describe
from tests.reference.formats import dtype_names
from tests.reference.registry import Approximate

# Exact ops whose every input is worth a sweep: the rest are one comparison or one bit operation.
SWEPT_EXACT_OPS = ("Sqrt", "Reciprocal", "Ceil", "Floor", "Rint")


class Case(NamedTuple):
    op: str
    dtype: str
    attrs: dict

    @property
    def reference(self):
        return REFERENCES[self.op][self.dtype]

    @property
    def function(self):
        flags = [name for name, value in self.attrs.items() if value]
        return f"{self.op} ({', '.join(flags)})" if flags else self.op

    def __str__(self):
        return f"{self.function} {self.dtype}"

    def run(self, engine, *operands):
        return engine.run(self.op, *operands, device="cpu", **self.attrs)

    def digest(self, engine):
        """Of the scalar stage, which decides every bit of the results on every device."""
        operands = (Operand(),) * self.reference.arity
        request = Request(Program.of(self.op, attrs=self.attrs), operands, self.dtype)
        return hashlib.sha256(engine.explain(request)["scalar"].encode()).hexdigest()[:12]


def all_cases():
    return [
        Case(op, dtype, attrs)
        for op, by_dtype in sorted(REFERENCES.items())
        for dtype in dtype_names("F C")
        if isinstance(by_dtype.get(dtype), Approximate)
        or (op in SWEPT_EXACT_OPS and dtype in by_dtype)
        for attrs in by_dtype[dtype].variants
    ]


class Worst:
    """The largest errors so far, inside the promised domain and outside it."""

    def __init__(self, keep=5):
        self.keep = keep
        self.distance = self.error = self.elsewhere = 0.0
        self.bound = self.failures = 0
        self.lanes, self.lanes_elsewhere = [], []

    def add(self, operands, got, errors):
        def merged(known, among):
            lanes = np.flatnonzero(among)
            lanes = lanes[np.argsort(-errors.error[lanes])[: self.keep]]
            lines = describe(operands, got, errors, lanes)
            found = zip(errors.error[lanes].tolist(), lines, strict=True)
            return sorted({*known, *found}, reverse=True)[: self.keep]

        self.bound = errors.bound
        self.failures += int(np.count_nonzero(errors.failing))
        self.distance = errors.distance.max(where=errors.promised, initial=self.distance)
        self.error = errors.error.max(where=errors.promised, initial=self.error)
        self.elsewhere = errors.distance.max(where=~errors.promised, initial=self.elsewhere)
        self.lanes = merged(self.lanes, errors.promised)
        self.lanes_elsewhere = merged(self.lanes_elsewhere, ~errors.promised)
