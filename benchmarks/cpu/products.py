"""float32 products on the shapes of real models, beside NumPy's BLAS and jitted XLA.

No operand is packed beforehand, as a model's weights would be. XLA has arrays of its own.
"""

import argparse
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.comparison import comparison, speedup_summary
from benchmarks.harness import Call, interleaved, report
from compiler.request import Shape
from service.engine import Engine

jax.config.update("jax_platforms", "cpu")


class Case(NamedTuple):
    expr: str
    shapes: dict[str, Shape]
    xla: Callable[..., Any]
    numpy: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        shapes = ", ".join("x".join(map(str, shape)) for shape in self.shapes.values())
        return f"{self.expr}: {shapes}"


def matrix_products() -> Iterator[Case]:
    def case(expr: str, function: Callable[..., Any], a: Shape, b: Shape) -> Case:
        return Case(expr, {"a": a, "b": b}, function, function)

    for a, b in [
        *[((rows, 768), (768, 3072)) for rows in (1, 4, 32, 512)],
        *[((rows, 1536), (1536, 384)) for rows in (8, 128)],
        ((8, 4096), (4096, 4096)),
        ((3072, 768), (768,)),
        ((1024, 1024), (1024, 1024)),
        ((3136, 64), (64, 256)),
        ((49, 4608), (4608, 512)),
        ((4096, 512), (512, 10)),
        ((12, 128, 64), (12, 64, 128)),
        ((96, 128, 128), (96, 128, 64)),
        *[((count, n, n), (count, n, n)) for count, n in [(10**5, 3), (10**5, 4), (10**4, 16)]],
    ]:
        yield case("a @ b", lambda a, b: a @ b, a, b)
    for rows in (1, 16, 256):
        yield case("a @ b.T", lambda a, b: a @ b.T, (rows, 768), (3072, 768))
    yield case("a.T @ b", lambda a, b: a.T @ b, (1024, 768), (1024, 768))
    yield case("a.T @ b", lambda a, b: a.T @ b, (10**5, 64), (10**5, 64))


def attention() -> Iterator[Case]:
    def xla(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        scores = (
            jax.numpy.where(jax.numpy.tri(q.shape[-2], dtype=bool), scores, -np.inf)
            if causal
            else scores
        )
        return jax.nn.softmax(scores) @ v

    for shape in [(12, 512, 32), (12, 512, 64), (12, 1024, 64), (2, 4096, 128)]:
        yield Case("Attention(q, k, v)", dict.fromkeys("qkv", shape), xla)
    shapes = dict.fromkeys("qkv", (12, 1024, 64))
    yield Case("Attention(q, k, v, causal=True)", shapes, functools.partial(xla, causal=True))


def convolutions() -> Iterator[Case]:
    for layout, (size, channels, window, stride, results, groups) in itertools.product(
        ("NHWC", "NCHW"),
        [
            (224, 3, 7, 2, 64, 1),
            (56, 64, 3, 1, 64, 1),
            (28, 128, 3, 2, 256, 1),
            (14, 1024, 1, 1, 256, 1),
            (56, 144, 3, 1, 144, 144),
            (28, 240, 5, 2, 240, 240),
        ],
    ):
        x = (1, size, size, channels) if layout == "NHWC" else (1, channels, size, size)
        xla = functools.partial(
            jax.lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding="SAME",
            dimension_numbers=(layout, "HWIO", layout),
            feature_group_count=groups,
        )
        expr = f"Conv2D(x, w, strides={stride}, padding='SAME', data_format='{layout}')"
        yield Case(expr, {"x": x, "w": (window, window, channels // groups, results)}, xla)


SECTIONS = {"MatMul": matrix_products, "Attention": attention, "Convolution": convolutions}


def measure(engine: Engine, case: Case, rounds: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in case.shapes.items()}
    xla, placed = jax.jit(case.xla), jax.device_put(list(inputs.values()))
    calls: dict[str, Call] = {
        "kernelmill": lambda: engine.evaluate(case.expr, inputs, device="cpu"),
        "xla": lambda: xla(*placed).block_until_ready(),
    }
    if case.numpy:
        calls["numpy"] = functools.partial(case.numpy, *inputs.values())
    expected = np.asarray(calls["xla"]())
    tolerance = 1e-4 * abs(expected).max()
    np.testing.assert_allclose(calls["kernelmill"](), expected, atol=tolerance, err_msg=case.name)
    seconds = interleaved(calls, rounds=rounds)
    return {"case": case.name, **comparison(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu.products", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the case")
    parser.add_argument("--rounds", type=int, default=9)
    options, engine = parser.parse_args(), Engine()
    tables, summary = {}, {}
    for section, cases in SECTIONS.items():
        chosen = [case for case in cases() if re.search(options.only, case.name)]
        if rows := [measure(engine, case, options.rounds) for case in chosen]:
            tables[section] = rows
            summary |= speedup_summary(rows, f"{section}: ")
    report("products", tables, summary, is_whole=not options.only)


if __name__ == "__main__":
    main()
