"""A decoder of GPT-2's architecture with seeded weights, and a loop of steps on its cache."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelmill.arrays import Array
from kernelmill.bodies import TensorType
from kernelmill.mill import Mill
from kernelmill.models import Model


class Decoder(NamedTuple):
    """The sizes are distilgpt2's."""

    dtype: str = "float16"
    layers: int = 6
    heads: int = 12
    head: int = 64
    words: int = 50257
    positions: int = 1024

    def weights(self) -> dict[str, Array]:
        hidden = self.heads * self.head
        shapes = {"words": (self.words, hidden), "places": (self.positions, hidden)}
        shapes |= {"g": (hidden,), "s": (hidden,)}
        matrices = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        for layer in range(self.layers):
            for name, (rows, columns) in matrices.items():
                shapes[f"w_{name}{layer}"] = rows * hidden, columns * hidden
                shapes[f"b_{name}{layer}"] = (columns * hidden,)
            shapes |= {f"{name}{layer}": (hidden,) for name in ("ga", "sa", "gb", "sb")}
        rng = np.random.default_rng(0)
        return {
            name: np.resize(rng.normal(name[0] == "g", 0.03, 10_007).astype(self.dtype), shape)
            for name, shape in shapes.items()
        }

    def source(self) -> str:
        def norm(suffix: str) -> str:
            return (
                "n = h - mean(h, axis=-1, keepdims=True)\n"
                f"n = n * rsqrt(mean(n * n, axis=-1, keepdims=True) + 1e-5) * g{suffix} + s{suffix}"
            )

        lines = ["h = words[token] + places[position]"]
        for i in range(self.layers):
            lines += [
                norm(f"a{i}"),
                f"qkv = (n @ w_qkv{i} + b_qkv{i}).reshape(3, {self.heads}, 1, {self.head})",
                f"keys{i} = concatenate([k{i}, qkv[1]], axis=1)",
                f"values{i} = concatenate([v{i}, qkv[2]], axis=1)",
                f"heads = Attention(qkv[0], keys{i}, values{i}).reshape(1, -1)",
                f"h = h + heads @ w_out{i} + b_out{i}",
                norm(f"b{i}"),
                f"h = h + gelu(n @ w_up{i} + b_up{i}) @ w_down{i} + b_down{i}",
            ]
        cache = "".join(f", keys{i}, values{i}" for i in range(self.layers))
        return "\n".join([*lines, norm(""), f"n @ words.T{cache}"])

    def load(self, mill: Mill) -> Model:
        inputs = dict.fromkeys(["token", "position"], TensorType("int64", (1,)))
        past = TensorType(self.dtype, (self.heads, "past", self.head))
        inputs |= {f"{kind}{i}": past for i in range(self.layers) for kind in "kv"}
        return loaded(mill, self.source(), self.weights(), inputs)

    def first_cache(self, length: int) -> list[Array]:
        shape = (2 * self.layers, self.heads, length, self.head)
        return list(np.random.default_rng(1).normal(size=shape).astype(self.dtype))


def loaded(
    mill: Mill, source: str, weights: dict[str, Array], inputs: dict[str, TensorType]
) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.py")).write_text(source)
        return mill.load(path, weights=weights, inputs=inputs)


def step(model: Model, token: int, cache: list[Any], device: str) -> tuple[Array, list[Any]]:
    """The next word's scores, and the cache with one more position, which stays on the device."""
    numbers = np.array([token]), np.array([cache[0].shape[1]])
    scores, *cache = model(*numbers, *cache, device=device, keep=range(1, 1 + len(cache)))
    return scores, cache
