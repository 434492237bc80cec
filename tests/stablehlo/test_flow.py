"""Loops and branches that data decides, against JAX, and the `while` that is really counted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from compiler.steps import While, each_step, launch_count
from tests.stablehlo.modules import assert_close, exported, plan, run

pytestmark = pytest.mark.xla


def newton(x, n):
    def step(state):
        y, trips = state
        return (y + (abs(x) + 1) / y) / 2, trips + 1

    return lax.while_loop(lambda s: abs(s[0] ** 2 - abs(x) - 1).max() > 0.01, step, (x * 0 + 9, n))


def collatz(x, n):
    def step(state):
        k, trips = state
        return lax.cond(k % 2 == 0, lambda: k // 2, lambda: 3 * k + 1), trips + 1

    return lax.while_loop(lambda s: s[0] > 1, step, (n + 20, 0))


def triangle(x, n):
    def row(i, x):
        return lax.fori_loop(i, n % 7, lambda j, x: x.at[j].add(x[i] / 4), x)

    return lax.fori_loop(0, n % 9, row, x)


def scan_with_flow(x, n):
    def step(total, item):
        item = lax.while_loop(lambda y: abs(y) > 0.25, lambda y: y / 2, item)
        return lax.cond(item > 0, jnp.add, jnp.maximum, total, item), item

    return lax.scan(step, 0.0, x[:40], reverse=True)


def counter(start, test, step, dtype=jnp.int32):
    return lambda x, n: lax.while_loop(
        lambda s: test(s[0], n.astype(dtype)),
        lambda s: (s[0] + step, s[1] / 2 + s[0]),
        (dtype(start), x),
    )


FUNCTIONS = {
    "newton": newton,
    "collatz": collatz,
    "traced bound": lambda x, n: lax.fori_loop(-1, n, lambda i, y: y * 0.99 + i * x / 256, x),
    "switch": lambda x, n: lax.switch(n, [jnp.sin, jnp.cumsum, jnp.sort, jnp.flip, jnp.abs], x),
    "triangle": triangle,
    "scan with flow": scan_with_flow,
    "mapped": lambda x, n: jax.vmap(newton, (0, None))(x, n),
    "branch in a reduction": lambda x, n: lax.reduce(
        x, -jnp.inf, lambda a, b: lax.cond(a > b, lambda: a, lambda: b), (0,)
    ),
    "up in threes": counter(-4, lambda i, n: i <= n, 3),
    "down": counter(9, lambda i, n: i > n, -1),
    "two limits": counter(0, lambda i, n: (i < n) & (i * 2 < 15), 1),
    "unsigned": counter(2, lambda i, n: i < n, 1, jnp.uint8),
    "wrapping": counter(100, lambda i, n: (i < 127) & (i != 3 * n), 5, jnp.int8),
}
_QUICK = ("newton", "collatz", "traced bound", "switch", "two limits", "branch in a reduction")


def check(name, size, engine=None, counts=(0, 1, 3, -2, 8, 600)):
    x = np.random.default_rng(size).standard_normal(size, np.float32)
    module = exported(FUNCTIONS[name], x, np.int32(0)).mlir_module_serialized
    function = jax.jit(FUNCTIONS[name])
    for n in map(np.int32, counts):
        assert_close(run(module, x, n, engine=engine), jax.tree.leaves(function(x, n)), 2048)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in _QUICK else pytest.mark.sweep) for x in FUNCTIONS]
)
def test_on_a_few_elements(name):
    check(name, 9)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == "traced bound" else pytest.mark.sweep) for x in FUNCTIONS],
)
def test_on_enough_elements_for_launches(name):
    check(name, 300_001)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [9, 1100])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_a_gpu(gpu_engine, name, size):
    check(name, size, gpu_engine, counts=(0, 3, 8))


def test_a_case_out_of_range_is_the_last():
    module = """func.func @main(%i: tensor<i32>) -> tensor<i32> {
      %y = "stablehlo.case"(%i) ({ %a = stablehlo.constant dense<10> : tensor<i32>
        stablehlo.return %a : tensor<i32> }, { %b = stablehlo.constant dense<11> : tensor<i32>
        stablehlo.return %b : tensor<i32> }, { %c = stablehlo.negate %i : tensor<i32>
        stablehlo.return %c : tensor<i32> }) : (tensor<i32>) -> tensor<i32>
      return %y : tensor<i32> }"""
    assert [run(module, np.int32(i))[0] for i in (0, 1, 2, 7, -1)] == [10, 11, -2, -7, 1]


@pytest.mark.parametrize("trips", [10**3, 10**7])
def test_fori_loop_and_scan_are_counted(trips):
    def function(x):
        def step(y, _):
            return lax.fori_loop(0, 7, lambda i, y: y @ x, y), None

        return lax.scan(step, x, length=trips)[0]

    x = np.zeros((64, 64), np.float32)
    steps = plan(exported(function, x).mlir_module_serialized, x).steps
    assert not any(isinstance(step, While) for step, _ in each_step(steps))
    assert launch_count(steps) >= 7 * trips
