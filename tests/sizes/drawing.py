"""A program with named sizes as it is being drawn, both as an expression and as an ONNX graph.

NumPy runs each line at several points, which give the names their values. At the first point the
sizes are unrelated. At the others they are 0, 1, equal to each other or equal to the constants.
Elements are small whole numbers, so most results are exact in any order of operations.
"""

import copy
import math
import random
import warnings

import numpy as np
import onnx

from tests.sizes.formulas import NAMES

_MOST_ELEMENTS = 6000
_MOST_RANK = 5
_LARGEST = 2000


class UnfitError(Exception):
    """The step does not suit the value that it was drawn for."""


def require(condition):
    if not condition:
        raise UnfitError


class Drawing:
    """A size is a tuple here, with a value for each point, or None where NumPy has refused."""

    def __init__(self, seed, dtype, most_names):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype, self.most_names = dtype, most_names
        self.constants = self.random.sample([2, 2, 3, 3, 4, 6, 8, 16], 2)
        self.is_legal = [True] * 5
        self.sizes, self.declared, self.weights, self.arrays = {}, {}, {}, {}
        self.lines, self.nodes, self.initializers = [], [], {}
        # Each result, and whether it is exact.
        self.is_exact, self.unused = {}, {}
        rank = self.random.choice([1, 2, 2, 2, 3, 3, 4])
        shape = [self.any_size() for _ in range(rank)]
        while max(map(math.prod, zip(*shape, strict=True))) > _MOST_ELEMENTS // 2:
            shape.pop()
        self.latest = self.input(shape)

    def attempt(self, step, x):
        """Leaves the program as it was if the step does not fit."""
        before = {k: copy.copy(x) for k, x in vars(self).items() if type(x) in (list, dict, str)}
        try:
            step(self, x)
        except UnfitError:
            vars(self).update(before)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def constant(self):
        return self.random.choice(self.constants)

    def fixed(self, number):
        return (number,) * len(self.is_legal)

    def any_size(self):
        if self.sizes and self.chance(0.3):
            return self.pick(*self.sizes.values())
        if self.chance(0.3) or len(self.sizes) >= self.most_names:
            return self.fixed(self.constant())
        first, second = self.constants
        size = (
            self.pick(4, 5, 6, 7, 9, 12, 18, 35),
            first,
            self.pick(first, second, first * second, first + 1, 2, 3),
            self.pick(1, 1, first, second, 5),
            self.pick(0, 0, 1, first, second),
        )
        self.sizes[f"N{len(self.sizes)}"] = size
        return size

    def shape(self, x):
        arrays = list(zip(self.arrays[x], self.is_legal, strict=True))
        axes = range(self.rank(x))
        return [tuple(a.shape[axis] if legal else None for a, legal in arrays) for axis in axes]

    def rank(self, x):
        return self.arrays[x][0].ndim

    def axis(self, x):
        require(self.rank(x))
        return self.random.randrange(self.rank(x))

    def agree(self, size, other):
        return all(a == b or None in (a, b) for a, b in zip(size, other, strict=True))

    def _spelling(self, size):
        """A number or a name. A new name is tied to the others only by what the program does."""
        if self.agree(size, self.fixed(size[0])):
            return size[0]
        names = [name for name, values in self.sizes.items() if self.agree(size, values)]
        if len(self.sizes) < self.most_names and (not names or self.chance(0.2)):
            names = [f"N{len(self.sizes)}"]
            self.sizes[names[0]] = tuple(2 if n is None else n for n in size)
        require(names)
        return self.pick(*names)

    def input(self, shape):
        """A new input, or a weight if its sizes are all fixed."""
        name, spelled = f"x{len(self.arrays)}", list(map(self._spelling, shape))
        sizes = [self.sizes.get(size) or self.fixed(size) for size in spelled]
        shapes = [[size[at] for size in sizes] for at in range(len(self.is_legal))]
        require(max(map(math.prod, shapes)) <= _MOST_ELEMENTS)
        self.arrays[name] = [self.numbers.integers(-3, 4, x).astype(self.dtype) for x in shapes]
        self.is_exact[name] = True
        if self.declared and all(type(size) is int for size in spelled) and self.chance(0.7):
            self.weights[name] = self.arrays[name][0]
            self.arrays[name] = [self.weights[name]] * len(shapes)
        else:
            self.declared[name] = tuple(spelled)
        return name

    def operand(self, shape):
        """An exact value of this shape, old or new. None stands for any size."""

        def fits(x):
            pairs = zip(shape, self.shape(x), strict=False)
            return self.rank(x) == len(shape) and all(not a or self.agree(a, b) for a, b in pairs)

        known = [x for x in self.arrays if self.is_exact[x] and fits(x)]
        if known and self.chance(0.6):
            return self.pick(*known)
        return self.input([size or self.any_size() for size in shape])

    def node(self, op, *inputs, outputs=1, **attrs):
        """An ONNX node's result. An input that is no name becomes an initializer."""
        names = [x if isinstance(x, str) else self._initializer(x) for x in inputs]
        results = [f"n{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(onnx.helper.make_node(op, names, results, **attrs))
        return results[0] if outputs == 1 else results

    def _initializer(self, value):
        name = f"c{len(self.initializers)}"
        self.initializers[name] = np.asarray(value)
        return name

    def add(self, formula, node, is_exact=True):
        """A line of the program, with the ONNX result that equals it."""
        name, code = f"t{len(self.lines)}", compile(formula, "line", "eval")
        used = [x for x in code.co_names if x in self.arrays]
        results = [self._value(code, used, at) for at in range(len(self.is_legal))]
        self.is_legal = [x is not None for x in results]
        require(self.is_legal[0] and results[0].size and sum(self.is_legal) >= 3)
        for x in (x for x in results if x is not None):
            require(x.size <= _MOST_ELEMENTS and x.ndim <= _MOST_RANK)
            require(np.abs(x).max(initial=0) <= _LARGEST)
        self.lines.append(f"{name} = {formula}")
        self.nodes.append(onnx.helper.make_node("Identity", [node], [name]))
        self.arrays[name], self.latest = results, name
        self.is_exact[name] = is_exact and all(self.is_exact[x] for x in used)
        self.unused = dict.fromkeys([*(x for x in self.unused if x not in used), name])
        return name

    def _value(self, code, used, at):
        if not self.is_legal[at]:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            try:
                result = np.asarray(eval(code, NAMES | {x: self.arrays[x][at] for x in used}))
            except (ValueError, IndexError, RuntimeWarning):
                return None
        assert result.dtype == self.dtype
        return result
