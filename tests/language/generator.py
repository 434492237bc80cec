"""Random NumPy programs. NumPy runs each line as it is made, and one that it objects to is dropped.

Only values that every dtype holds exactly are used again, so the order of a sum, or the rounding
of a half, cannot tip a later comparison.
"""

import warnings

import numpy as np

DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
).split()
OPERATORS = "+ - * / // % < <= == != > >= & | ^ + - *".split()
BINARY = (
    "maximum minimum fmax hypot arctan2 copysign logical_and logical_xor heaviside fmod".split()
)
UNARY = (
    "abs negative sign square floor rint sqrt exp tanh log2 isfinite conj real imag logical_not "
    "invert cbrt ravel transpose squeeze zeros_like flip atleast_2d"
).split()
ALONG = (
    "sum prod mean max min argmax argmin any all var std count_nonzero ptp median nansum".split()
)
ALONG_ONE = "cumsum sort flip diff".split()
NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "2.0", "-1.5", "True", "1j", "k", "s"]


class Program:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs = {"k": 2, "s": 0.5}
        self.scope = {"np": np, **self.inputs}
        self.lines, self.exact, self.results = [], [], []
        shape = self.rng.integers(1, 5, self.rng.integers(1, 4)).tolist()
        for at in range(3):
            self._add_input(f"x{at}", shape[self.rng.integers(len(shape)) * (at > 1) :])

    def _add_input(self, name, shape):
        dtype = np.dtype(self.pick(DTYPES))
        values = self.rng.integers(
            0 if dtype.kind in "bu" else -4, 2 if dtype.kind == "b" else 5, shape
        )
        self.inputs[name] = (values / 2 if dtype.kind in "fc" else values).astype(dtype)
        self.scope[name] = self.inputs[name].copy()
        self.exact.append(name)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def operand(self):
        return self.pick(self.exact) if self.rng.random() < 0.6 else f"({self.pick(NUMBERS)})"

    def axis(self, x):
        rank = np.ndim(self.scope[x])
        return int(self.rng.integers(-rank, rank)) if rank else None

    def key(self, x):
        def part(size):
            def bound():
                return self.pick(["", "", "k", *map(str, range(-size - 1, size + 2))])

            def positions(*shape):
                return str(self.rng.integers(-size, max(size, 1 - size), shape).tolist())

            step = self.pick(["", "", ":2", ":-1", ":-2"])
            whole = self.pick([str(self.rng.integers(-size, max(size, 1 - size))), "k - 2"])
            ranges = [":", f"{bound()}:{bound()}{step}"] * 2
            return self.pick([*ranges, whole, whole, positions(2), positions(3, 1)])

        parts = [part(size) for size in np.shape(self.scope[x])]
        cut = sorted(self.rng.integers(len(parts) + 1, size=2))
        if self.rng.random() < 0.4:
            parts[cut[0] : cut[1]] = ["..."]
        if self.rng.random() < 0.3:
            parts.insert(cut[0], "None")
        return ", ".join(parts) or "..."

    def formula(self):
        x, y, axis = self.pick(self.exact), self.operand(), None
        axis, other = self.axis(x), self.pick(self.exact)
        keep = self.pick(["", ", keepdims=True"])
        sides = self.pick([(x, y), (y, x)])
        return self.pick(
            [
                *[f"{sides[0]} {self.pick(OPERATORS)} {sides[1]}"] * 5,
                *[f"np.{self.pick(UNARY)}({x})"] * 2,
                *[f"np.{self.pick(ALONG)}({x}, axis={self.pick([axis, axis, None])}{keep})"] * 3,
                *[f"{x}[{self.key(x)}]"] * 4,
                f"np.{self.pick(BINARY)}({sides[0]}, {sides[1]})",
                f"np.{self.pick(ALONG_ONE)}({x}, axis={axis})",
                f"np.where({other} > 0, {sides[0]}, {sides[1]})",
                f"np.clip({x}, {y}, {self.operand()})",
                f"abs({x}).astype(np.{self.pick(DTYPES)})",
                f"{x} ** {self.pick([0, 1, 2, 3, 2.0])}",
                f"np.{self.pick(['concatenate', 'stack'])}([{x}, {other}], {axis or 0})",
                f"np.{self.pick(['dot', 'matmul', 'outer', 'inner'])}({x}, {other}.T)",
                f"np.roll({x}, {self.pick([1, -2, 5, 'k'])}, {axis})",
                f"np.pad({x}, (1, 2), {self.pick(['constant', 'edge', 'reflect', 'wrap'])!r})",
                f"np.{self.pick(['repeat', 'take'])}({x}, {self.pick([0, 1, 'k'])}, {axis})",
            ]
        )

    def statement(self, name):
        if self.rng.random() < 0.75:
            return f"{name} = {self.formula()}"
        x, y = self.pick(self.exact), self.operand()
        place = self.pick([f"[{self.key(x)}]"] * 3 + [f"[{name} > 0]", "[...]"])
        # A negative number has no value as an unsigned one, and NumPy's is an accident.
        write = f"{name}{place} {self.pick(['=', '=', '+=', '*='])} abs({y})"
        if self.rng.random() < 0.3:
            write = f"for _ in range({self.pick([2, 3, 'k'])}):\n    {write}"
        return f"{name} = {x}.copy()\n{write}"

    def add_line(self):
        name = f"t{len(self.lines)}"
        line = self.statement(name)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                exec(line, self.scope)
        except (ArithmeticError, IndexError, TypeError, ValueError, Warning):
            return
        value = np.asarray(self.scope[name])
        is_exact = value.dtype.kind in "biu" or (value * 4 == np.round(value * 4)).all()
        if (
            value.size > 500
            or not np.isfinite(value).all()
            or ("copysign" in line and not value.all())
        ):
            return
        self.lines.append(line)
        self.results.append(name)
        # NumPy orders complex numbers, and we refuse to.
        if is_exact and value.dtype.kind != "c" and (abs(value.astype(float)) <= 8).all():
            self.exact += [name] * 2


def random_program(seed):
    """A text that gives each of its values, and its inputs."""
    program = Program(seed)
    for name in [x for x in program.exact if program.inputs[x].dtype.kind == "c"]:
        program.scope[f"{name}_real"] = program.scope[name].real
        program.lines.append(f"{name}_real = {name}.real")
        program.exact[program.exact.index(name)] = f"{name}_real"
    while len(program.results) < 6:
        program.add_line()
    return "\n".join([*program.lines, ", ".join(program.results)]), program.inputs


def random_loop(seed):
    """A loop over three integer vectors that rebinds, aliases, slices and overwrites them."""
    rng = np.random.default_rng(seed)
    forms = [
        *("{0} = {1} + {2} * 3", "{0} = {1} - step", "{0} = {1}[::-1] + 1", "{0} = {1}.copy()"),
        *("{0} = {1}", "{0}, {1} = {1}, {0}", "{0} = {1}[::-1]", "{0} += {1}", "{0} *= 3"),
        *("{0}[1:] = {1}[:-1] + 1", "{0}[step % 4] = {1}[0] + step", "{0}[{1} % 2 == 0] -= 1"),
        *("part = {0}[:2]", "part += {0}[2:]", "{0}[:2] += part", "bump({0})", "n = n + 1"),
        *("n = {0}[1] % 5", "{0} = {0} + n", "{0} = np.where({1} % 3 == 0, step, {2})"),
    ]

    def statements(count, indent):
        lines = (rng.choice(forms).format(*rng.permutation([*"abc"])) for _ in range(count))
        return [" " * indent + line for line in lines]

    lines = ["def bump(v):", " v[0] += 7", "part, n, step = a[2:].copy(), 0, 0", *statements(1, 0)]
    lines += [f"for step in range({rng.choice([2, 5, 26])}):", *statements(rng.integers(1, 5), 1)]
    if rng.random() < 0.25:
        lines += [" for _ in range(3):", *statements(2, 2)]
    lines += [*statements(1, 0), f"{', '.join(rng.permutation([*'abc'])[:2])}, part + n"]
    return "\n".join(lines), {name: rng.integers(-9, 10, 4) for name in "abc"}
