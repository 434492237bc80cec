"""Fusion changes no bits."""

import numpy as np
import pytest

from tests.reference import REFERENCES
from tests.reference.errors import assert_same_bits
from tests.reference.formats import ALL, HALVES, numpy_dtype
from tests.reference.inputs import mixed, random_values, special_values

# Each of these is thousands of instructions, and adds nothing that the others lack.
_LARGE = {"Zeta", "Polygamma"}
_LITERALS = (0, 1, 2, 3)


class RandomExpression:
    """Lines of ops on earlier values, each also run by itself as it is added.

    A half is carried as float32, so `values` holds that, and `dtypes` the type that it stands for.
    """

    def __init__(self, engine, rng, dtype):
        self.engine, self.rng = engine, rng
        self.lines, self.inputs, self.values, self.dtypes, self.needs = [], {}, {}, {}, {}
        self.shape = rng.choice([1, 2, 3, 8, 19], rng.integers(1, 4))
        self.latest = self._add_input(dtype, self.shape)

    def _run(self, op, *operands, **attrs):
        return self.engine.run(op, *operands, device="cpu", **attrs)

    def _name(self, name, dtype, value, needs):
        self.values[name] = value.astype(np.float32) if dtype in HALVES else value
        self.dtypes[name], self.needs[name] = dtype, needs
        return name

    def _add_input(self, dtype, shape):
        count, rng, name = int(np.prod(shape)), self.rng, f"x{len(self.inputs)}"
        choices = [random_values(rng, dtype, count) for _ in range(4)]
        data = mixed(rng, *choices, rng.choice(special_values(dtype), count))
        self.inputs[name] = data.reshape(shape)
        return self._name(name, dtype, self.inputs[name], {name})

    def _operand(self, dtype):
        known = [name for name in self.values if self.dtypes[name] == dtype]
        if known and self.rng.random() < 0.55:
            return str(self.rng.choice(known))
        shape = np.where(self.rng.random(len(self.shape)) < 0.6, self.shape, 1)
        return self._add_input(dtype, shape[self.rng.integers(len(shape) + 1) :])

    def add_line(self):
        rng, dtype = self.rng, self.dtypes[self.latest]
        ops = [op for op in REFERENCES if dtype in REFERENCES[op] and op not in _LARGE]
        everyday = [op for op in ("AddV2", "Sub", "Mul", "Div", "Neg", "Cast") if op in ops]
        op = str(rng.choice(ops if rng.random() < 0.6 else everyday))
        if op == "NextAfter" and dtype in HALVES:  # It steps in the half, so it is tested apart.
            return
        reference = REFERENCES[op][dtype]
        attrs = reference.variants[rng.integers(len(reference.variants))]
        names = [self.latest, *(self._operand(dtype) for _ in range(reference.arity - 1))]
        if len(names) > 1 and dtype != "bool" and op != "Pow" and rng.random() < 0.25:
            names[1] = int(rng.choice(_LITERALS))
        names = [names[i] for i in rng.permutation(len(names))]
        if op == "SelectV2":
            names = [self._operand("bool"), self.latest, self._operand(dtype)]
        carrier = self.values[self.latest].dtype
        operands = [self.values[n] if n in self.values else np.array(n, carrier) for n in names]
        value = self._run(op, *operands, **attrs)
        keeps_type = op != "Cast" and value.dtype == carrier
        arguments = [*map(str, names), *(f"{key}={value!r}" for key, value in attrs.items())]
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join(arguments)})")
        needs = set().union(*(self.needs.get(n, ()) for n in names))
        self.latest = self._name(name, dtype if keeps_type else value.dtype.name, value, needs)

    def output(self, name):
        return self._run("Cast", self.values[name], to=self.dtypes[name])


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seed", [*range(38), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(38, 1200))]
)
def test_fused_equals_unfused_on_both_devices_in_one_launch(devices, seed):
    rng = np.random.default_rng(seed)
    dtypes = [*ALL, *HALVES, "float32", "float32"]
    expression = RandomExpression(devices.engine, rng, dtypes[seed % len(dtypes)])
    while len(expression.lines) < 2 + seed % 7:
        expression.add_line()
    outputs = [expression.latest, *([f"t{rng.integers(len(expression.lines))}"] * (seed % 3 == 0))]
    text = "\n".join([*expression.lines, ", ".join(outputs)])
    inputs = {n: x for n, x in expression.inputs.items() if n in expression.needs[outputs[0]]}
    print(text, {name: (x.dtype, x.shape) for name, x in inputs.items()})
    for got, name in zip(devices.evaluate(text, inputs), outputs, strict=True):
        assert_same_bits(got, expression.output(name))
    assert devices.launch_counts(text, inputs) == [1, 1]


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("float32", "float16"),
        ("float32", "bfloat16"),
        ("float64", "float32"),
        ("float64", "float16"),
        ("float32", "int8"),
        ("int64", "int16"),
        ("int32", "float32"),
        ("complex128", "complex64"),
        ("complex64", "float32"),
        ("uint8", "bool"),
    ],
)
def test_a_narrowing_cast_keeps_its_rounding(devices, wide, narrow):
    x = random_values(np.random.default_rng(0), wide, 1001)
    (got,) = devices.evaluate(f"cast(cast(x, to='{narrow}'), to='{wide}')", {"x": x})
    cast = REFERENCES["Cast"][wide].compute
    with np.errstate(all="ignore"):
        assert_same_bits(got, cast(cast(x, narrow), wide))
    assert not np.array_equal(got, x, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_round_only_at_an_output_or_a_cast(devices, dtype):
    x = np.linspace(300, 900, 67).astype(numpy_dtype(dtype))
    wide = x.astype(np.float32)
    text = f"x * x / x, (x + 0.01) - x, cast(x + 0.01, to='{dtype}') - x, x * 1e-8 * 1e4"
    expected = [wide, (wide + 0.01) - wide, wide - wide, wide * 1e-8 * 1e4]
    for got, carried in zip(devices.evaluate(text, {"x": x}), expected, strict=True):
        assert_same_bits(got, carried.astype(x.dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_next_after_steps_in_the_half_inside_an_expression(devices, dtype):
    x = np.arange(1, 68).astype(numpy_dtype(dtype))
    (got,) = devices.evaluate("next_after(x * 2, inf) - x * 2", {"x": x})
    assert_same_bits(got, np.spacing(x + x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_exact_rewrites_are_made(devices, dtype):
    rng = np.random.default_rng(0)
    x, y, z = (np.r_[special_values(dtype), random_values(rng, dtype, 500)] for _ in range(3))
    formulas = [
        *("x * y + z", "x + 0", "x - x", "x * 0", "0 - x", "x / x", "x / 3", "x / 2", "x * -1"),
        *("(x + 1e10) - 1e10", "x + y + z", "x * y / y", "-(x - y)", "1 / (1 / x)", "x * 3 * 7"),
        *("x == x", "~(x < y)", "x - -0.0", "x * 0.5 * 2", "x / 1e-39", "-x * -y"),
    ]
    outputs = devices.evaluate(", ".join(formulas), {"x": x, "y": y, "z": z})
    for formula, got in zip(formulas, outputs, strict=True):
        with np.errstate(all="ignore"):
            assert_same_bits(got, eval(formula, {"x": x, "y": y, "z": z}), [x, y, z])


def test_small_literal_powers_are_products(devices):
    x = random_values(np.random.default_rng(0), "float32", 1001)
    with np.errstate(all="ignore"):
        expected = [x * x, (x * x) * x, (x * x) * (x * x)]
    for got, product in zip(devices.evaluate("x**2, x**3, x**4", {"x": x}), expected, strict=True):
        assert_same_bits(got, product)
