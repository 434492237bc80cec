"""Poisson's equation on a square, by conjugate gradients. The solver stops on its tolerance."""

import os

import numpy as np

from kernelmill import Client

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


def laplacian(u):
    """The five-point stencil, negated, with zeros around the edge."""
    padded = np.pad(u, 1)
    return 4 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]


@mill.jit
def solve(apply, b, x, tolerance=1e-10, most_steps=1000):
    """Improve the guess x in place, and give the number of steps that it took."""
    r = b - apply(x)
    p = r.copy()
    squared = np.sum(r * r)
    for step in range(most_steps):
        if np.sqrt(squared) <= tolerance * np.linalg.norm(b):
            return step
        q = apply(p)
        alpha = squared / np.sum(p * q)
        x += alpha * p
        r -= alpha * q
        squared, before = np.sum(r * r), squared
        p = r + squared / before * p
    raise RuntimeError("the solver did not converge")


if __name__ == "__main__":
    charge = np.zeros((64, 64))
    charge[16, 16], charge[48, 40] = 1, -1
    potential, expected = np.zeros_like(charge), np.zeros_like(charge)
    steps = solve(laplacian, charge, potential)
    solve.__wrapped__(laplacian, charge, expected)
    np.testing.assert_allclose(potential, expected, atol=1e-9)
    print(f"{steps} steps leave a residual of {abs(laplacian(potential) - charge).max():.0e}")
