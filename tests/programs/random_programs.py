"""Random programs that move, gather, broadcast, reduce and multiply, with several outputs.

Integer arithmetic wraps the same way in any order, and float arithmetic on small whole numbers is
exact, so each device must give the reference's values whatever it fuses or splits.
"""

import math

import numpy as np

from tests.programs.structured_cases import LEAST_RANK, Cases
from tests.programs.tensors import tensor
from tests.reference import REFERENCES, STRUCTURED
from tests.reference.structured import Accumulated

# The sizes of axes, and the most elements in a value. Large programs are split among threads.
SMALL = (1, 2, 3, 4, 6, 7, 16, 33), 30_000
LARGE = (1, 2, 3, 5, 64, 130, 257, 1024, 4099, 70_001), 1_500_000
# A million products of two such values still sum exactly in float64.
_LARGEST_FLOAT = 2**16
_MOVES = [
    *("Transpose", "Transpose", "StridedSlice", "StridedSlice", "TensorStridedSliceUpdate", "Pad"),
    *("PadV2", "MirrorPad", "ConcatV2", "Pack", "Tile", "ReverseV2", "BroadcastTo", "Diagonal"),
    *("ExtractWindows", "GatherV2", "GatherNd", "TakeAlongAxis"),
]


class RandomProgram:
    def __init__(self, rng, dtype, scale, moves):
        self.moves = moves
        self.rng, self.dtype, (self.sizes, self.most) = rng, dtype, scale
        self.lines, self.inputs, self.values = [], {}, {}
        shape = rng.choice(self.sizes, rng.integers(1, 4)).tolist()
        while math.prod(shape) > self.most:
            shape.pop()
        self.latest = self._input(tuple(shape))

    def _pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _input(self, shape):
        name = f"x{len(self.inputs)}"
        if self.dtype == "float64":
            self.inputs[name] = self.rng.integers(-3, 4, shape).astype(self.dtype)
        else:
            self.inputs[name] = tensor(shape, self.dtype, self.rng.integers(1 << 30))
        self.values[name] = self.inputs[name]
        return name

    def _known(self, fits):
        """An earlier value whose shape suits, more often than not, if there is one."""
        names = [name for name, x in self.values.items() if fits(x.shape)]
        return self._pick(names) if names and self.rng.random() < 0.7 else None

    def _elementwise(self, x, shape):
        def broadcasts(other):
            return all(
                a == b or 1 in (a, b) for a, b in zip(shape[::-1], other[::-1], strict=False)
            )

        fresh = [self._pick([size, 1]) if size > 1 else self._pick([1, 5]) for size in shape]
        y = self._known(broadcasts) or self._input(tuple(fresh[self.rng.integers(2) :]))
        return self._pick(["AddV2", "Sub", "Mul", "Maximum"]), self._pick([[x, y], [y, x]]), {}

    def _reduction(self, x, shape):
        axes = [axis for axis in range(len(shape)) if self.rng.random() < 0.4]
        attrs = {"axis": axes or (-1 if shape else None), "keepdims": self.rng.random() < 0.6}
        return self._pick(["Sum", "Sum", "Max", "Min"]), [x], attrs

    def _fold_away(self, x):
        """A formula whose constants fold, perhaps until nothing of `x` is needed."""
        value = self.values[x]
        zeros, ones = np.zeros_like(value), np.ones_like(value)
        choices = {f"{x} ** 0": ones, f"where(True, 1, {x})": ones, f"0 * {x}": zeros}
        choices |= {f"where(False, 1, {x})": value, f"{x} * (3 - 2) + 0": value}
        formula = self._pick(list(choices))
        self._assign(formula, choices[formula])

    def _mix_accumulators(self, x):
        """Two reductions of one operand in other types, which hold the sums of bytes exactly."""
        axes = [axis for axis in range(self.values[x].ndim) if self.rng.random() < 0.5]
        small = self.values[x].astype(np.int64).astype(np.uint8)
        source = f"cast(cast({x}, to=int64), to=uint8)"
        terms, total = [], 0
        for dtype in self.rng.choice(["float64", "int64", "uint32", "complex128", "int32"], 2):
            op = "sum" if dtype == "complex128" else self._pick(["sum", "sum", "max"])
            term = f"{op}(cast({source}, to={dtype}), axis={axes})"
            terms.append(f"cast({f'real({term})' if dtype == 'complex128' else term}, to=int64)")
            total += getattr(small.astype(np.int64), op)(tuple(axes))
        formula = f"cast(({' + '.join(terms)}) % 101, to={self.dtype})"
        self._assign(formula, np.asarray(total % 101, self.dtype))

    def _assign(self, formula, value):
        self.latest = f"t{len(self.lines)}"
        self.values[self.latest] = value
        self.lines.append(f"{self.latest} = {formula}")

    def _reshape(self, x, shape):
        left, sizes = math.prod(shape), []
        for _ in range(self._pick([0, 1, 1, 2, 3])):
            sizes.append(self._pick([n for n in range(1, min(left, 99) + 1) if left % n == 0]))
            left //= sizes[-1]
        return "Reshape", [x], {"shape": [*sizes, -1]}

    def _expand(self, x, shape):
        return "ExpandDims", [x], {"axis": int(self.rng.integers(len(shape) + 1))}

    def _product(self, x, shape):
        if not shape:
            return self._reshape(x, shape)
        flipped = len(shape) > 1 and self.rng.random() < 0.3
        depth = shape[-2 if flipped else -1]
        if y := self._known(lambda other: other[1:] == (depth,)):
            return "MatMul", [x, y], {"transpose_a": flipped, "transpose_b": True}
        columns = self._pick([(), *((size,) for size in self.sizes if size * depth < self.most)])
        return "MatMul", [x, self._input((depth, *columns))], {"transpose_a": flipped}

    def _pool(self, x, shape):
        if len(shape) != 4:
            return self._expand(x, shape)
        attrs = {"ksize": self._pick([2, 3]), "strides": self._pick([1, 2]), "padding": "SAME"}
        return "MaxPool", [x], attrs | {"data_format": self._pick(["NHWC", "NCHW"])}

    def _move(self, x):
        """One of the structural ops, with operands and attributes drawn as for its own test."""
        value, op = self.values[x], self._pick(_MOVES)
        if value.ndim < LEAST_RANK.get(op, 1) or value.ndim > 4 or value.size > self.most // 20:
            return
        cases = Cases(self.rng, self.dtype)
        cases.tensor = lambda shape: self.inputs[self._input(tuple(shape))]
        operands, attrs = getattr(cases, op)(value)
        result = np.asarray(STRUCTURED[op].compute(*operands, **attrs))
        names = [self._name_of(operand) for operand in operands]
        self.values = {name: x for name, x in self.values.items() if x.size}
        if 0 < result.size <= self.most:
            call = f"{op}({', '.join([*names, *(f'{key}={x!r}' for key, x in attrs.items())])})"
            self._assign(f"cast({call}, to={self.dtype})", result.astype(self.dtype))

    def _name_of(self, array):
        known = [name for name, x in self.values.items() if x is array]
        if not known:  # Indices, which no later line takes as a value.
            known = [f"x{len(self.inputs)}"]
            self.inputs[known[0]] = array
        return known[0]

    def add_line(self):
        x = self.latest if self.rng.random() < 0.75 else self._pick(list(self.values))
        if self.moves and self.rng.random() < 0.5:
            self._move(x)
            return
        if self.rng.random() < 0.15:
            self._pick([self._fold_away, self._fold_away, self._mix_accumulators])(x)
            return
        kinds = [self._elementwise] * 4 + [self._reduction] * 3 + [self._reshape] * 2
        kind = self._pick([*kinds, self._product, self._product, self._pool])
        op, names, attrs = kind(x, self.values[x].shape)
        operands = [self.values[name] for name in names]
        if op == "MatMul":
            depth = operands[0].shape[-2 if attrs["transpose_a"] else -1]
            steps = operands[0].size * operands[1].size // depth
            too_large = steps > 8 * self.most or steps // depth > self.most
        else:
            too_large = math.prod(np.broadcast_shapes(*(x.shape for x in operands))) > self.most
        if too_large:
            return
        value = (STRUCTURED.get(op) or REFERENCES[op][self.dtype]).compute(*operands, **attrs)
        value = np.asarray(value.value if isinstance(value, Accumulated) else value, self.dtype)
        inexact = self.dtype == "float64" and abs(value).max() > _LARGEST_FLOAT
        if not inexact:
            arguments = [*names, *(f"{key}={setting!r}" for key, setting in attrs.items())]
            self._assign(f"{op}({', '.join(arguments)})", value)


def random_program(seed, scale=SMALL):
    """A program's text, its inputs and its outputs."""
    rng = np.random.default_rng(seed)
    program = RandomProgram(
        rng, ["int32", "float64", "int64", "uint8", "int16"][seed % 5], scale, moves=seed % 4 > 0
    )
    while len(program.lines) < 3 + seed % 8:
        program.add_line()
    outputs = [program.latest, *rng.choice(list(program.values), seed % 3).tolist()]
    text = "\n".join([*program.lines, ", ".join(outputs)])
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    inputs = {name: x for name, x in program.inputs.items() if name in words}
    print(text, {name: (x.dtype, x.shape) for name, x in inputs.items()})
    return text, inputs, [program.values[name] for name in outputs]
