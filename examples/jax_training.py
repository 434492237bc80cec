"""A JAX training step, served by Kernelmill. The parameters stay on the device between steps."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from kernelmill import Client


def loss(w, b, x, y):
    return jnp.mean((x @ w + b - y) ** 2)


def train(w, b, x, y):
    """Ten steps of gradient descent on one batch."""

    def step(_, params):
        gradients = jax.grad(loss, (0, 1))(*params, x, y)
        return jax.tree.map(lambda param, gradient: param - 0.1 * gradient, params, gradients)

    return jax.lax.fori_loop(0, 10, step, (w, b))


if __name__ == "__main__":
    w, b = np.zeros(3, np.float32), np.float32(0)
    (batch,) = jax.export.symbolic_shape("batch")
    x, y = jax.ShapeDtypeStruct((batch, 3), "float32"), jax.ShapeDtypeStruct((batch,), "float32")
    exported = jax.export.export(jax.jit(train))(w, b, x, y)

    random = np.random.default_rng(0)
    with Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000")) as mill:
        model = mill.load(exported, name="regression")
        for size in range(32, 52):
            x = random.standard_normal((size, 3), np.float32)
            w, b = model(w, b, x, x @ np.float32([1, -2, 0.5]) + 3, keep=True)
        print(f"w is {w.numpy().round(3)} and b is {b.numpy():.3f}")
        model.delete()
