"""Small programs as users of NumPy write them, each with the inputs that it is timed on.

JAX runs the same text with `jax.numpy` for `np`. One that writes to an array has a second form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]
# From a random generator to one input.
Maker = Callable[[np.random.Generator], Any]


class NumpyProgram(NamedTuple):
    family: str
    function: Function
    inputs: tuple[Maker, ...]
    for_jax: Function


PROGRAMS: dict[str, NumpyProgram] = {}


def program(family: str, *inputs: Maker, jax: Function | None = None) -> Callable[[Function], None]:
    def declare(function: Function) -> None:
        PROGRAMS[function.__name__] = NumpyProgram(family, function, inputs, jax or function)

    return declare


def normal(*shape: int, dtype: str = "float32") -> Maker:
    return lambda rng: rng.standard_normal(shape).astype(dtype)


def below(limit: int, *shape: int, dtype: str = "int64") -> Maker:
    return lambda rng: rng.integers(0, limit, shape).astype(dtype)


def ascending(size: int, dtype: str = "float64") -> Maker:
    return lambda rng: np.sort(rng.standard_normal(size)).astype(dtype)


def _laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


@program("stencil", normal(1200, 1500), jax=lambda u: u.at[1:-1, 1:-1].add(0.1 * _laplacian(u)))
def heat_step(u):
    v = u.copy()
    v[1:-1, 1:-1] += 0.1 * _laplacian(u)
    return v


@program("stencil", normal(90, 110, 130, dtype="float64"))
def laplacian_3d(u):
    across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * u[1:-1, 1:-1, 1:-1]


@program("stencil", below(2, 1000, 1300, dtype="uint8"))
def game_of_life(cells):
    rows = cells + np.roll(cells, 1, 0) + np.roll(cells, -1, 0)
    near = rows + np.roll(rows, 1, 1) + np.roll(rows, -1, 1) - cells
    return ((near == 3) | ((near == 2) & (cells == 1))).astype(np.uint8)


@program("stencil", normal(1080, 1920))
def sobel(image):
    p = np.pad(image, 1, mode="edge")
    dx, dy = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    gx, gy = dx[:-2] + 2 * dx[1:-1] + dx[2:], dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]
    return np.sqrt(gx * gx + gy * gy)


@program("transpose", normal(1100, 1100, dtype="float64"))
def symmetrise(a):
    return (a + a.T) / 2


@program("transpose", below(256, 12, 224, 224, 3, dtype="uint8"), normal(3))
def image_to_planes(images, mean):
    return np.transpose(images.astype(np.float32) / 255 - mean, (0, 3, 1, 2)).copy()


@program("transpose", normal(8, 197, 768))
def split_heads(x):
    return (x.reshape(8, 197, 12, 64).transpose(0, 2, 3, 1) * 0.125).copy()


@program("gather", normal(30_000, 300), below(30_000, 200, 40))
def embedding_bag(table, words):
    return table[words].mean(axis=1)


@program("gather", normal(256), below(256, 1080, 1920, dtype="uint8"))
def colour_table(table, image):
    return table[image]


@program("gather", normal(700, 5000), below(5000, 700))
def cross_entropy(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    picked = np.take_along_axis(shifted, labels[:, None], axis=1)[:, 0]
    return (np.log(np.exp(shifted).sum(axis=1)) - picked).mean()


@program("gather", normal(400_000, dtype="float64"), ascending(900), normal(900, dtype="float64"))
def interpolate(x, knots, values):
    return np.interp(x, knots, values)


def _bin_of(x):
    return np.clip((x + 5) * 100, 0, 999).astype(np.int32)


@program(
    "scatter",
    normal(1000),
    normal(1_500_000),
    normal(1_500_000),
    jax=lambda counts, x, weights: counts.at[_bin_of(x)].add(weights),
)
def histogram(counts, x, weights):
    counts = counts.copy()
    np.add.at(counts, _bin_of(x), weights)
    return counts


@program(
    "scatter",
    normal(20_000, 48),
    below(20_000, 120_000),
    below(20_000, 120_000),
    jax=lambda nodes, sources, targets: nodes.at[targets].add(nodes[sources]),
)
def graph_messages(nodes, sources, targets):
    sums = nodes.copy()
    np.add.at(sums, targets, nodes[sources])
    return sums


@program(
    "scatter",
    normal(700_000, dtype="float64"),
    lambda rng: rng.permutation(700_000),
    jax=lambda x, order: np.zeros_like(x).at[order].set(x),
)
def undo_permutation(x, order):
    result = np.zeros_like(x)
    result[order] = x
    return result


@program("scan", normal(3_000_000, dtype="float64"))
def moving_average(x):
    sums = np.cumsum(x)
    return (sums[50:] - sums[:-50]) / 50


@program("scan", below(256, 1080, 1920, dtype="uint8"))
def integral_image(image):
    return image.astype(np.int32).cumsum(axis=0, dtype=np.int32).cumsum(axis=1, dtype=np.int32)


@program("scan", normal(5000, 252, dtype="float64"))
def worst_drawdown(returns):
    prices = np.cumprod(1 + 0.01 * returns, axis=1)
    return (1 - prices / np.maximum.accumulate(prices, axis=1)).max(axis=1)


@program("sort", normal(1_300_000))
def sort_vector(x):
    return np.sort(x)


@program("sort", normal(3000, 301, dtype="float64"))
def row_medians(x):
    return np.median(x, axis=1)


@program("sort", normal(300_000), normal(300_000))
def order_by_score(scores, values):
    return values[np.argsort(scores, stable=True)]


@program("sort", normal(60_000, 20))
def trimmed_means(x):
    return np.sort(x, axis=1)[:, 2:-2].mean(axis=1)


@program("distance", normal(1500, 3, dtype="float64"), normal(1100, 3, dtype="float64"))
def pairwise_distances(a, b):
    return np.sqrt(((a[:, None] - b[None]) ** 2).sum(axis=-1))


@program("distance", normal(20_000, 24), normal(30, 24))
def nearest_centre(points, centres):
    return ((points[:, None] - centres) ** 2).sum(axis=-1).argmin(axis=1)


@program("distance", normal(1300, 3), normal(1300))
def n_body(places, masses):
    apart = places[None] - places[:, None]
    pull = masses * ((apart**2).sum(axis=-1) + 0.01) ** -1.5
    return (apart * pull[:, :, None]).sum(axis=1)


@program("distance", normal(400, 100), normal(350, 100))
def manhattan(a, b):
    return np.abs(a[:, None] - b).sum(axis=-1)


@program("product", normal(90_000, 3, 3), normal(90_000, 3, 3))
def compose_rotations(a, b):
    return a @ b


@program("product", normal(70_000, 4, 4, dtype="float64"), normal(70_000, 4, dtype="float64"))
def quadratic_forms(matrices, x):
    return np.einsum("bi,bij,bj->b", x, matrices, x)


@program("product", normal(2000, 40, 12))
def covariances(x):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred.transpose(0, 2, 1) @ centred / 39
