"""The heat equation on a plate. The loop becomes a `for`, which compiles once for any count."""

import os

import numpy as np

from kernelmill import Client

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


@mill.jit
def diffuse(plate, dt, steps):
    u = plate.copy()
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += dt * (around - 4 * u[1:-1, 1:-1])
    return u


if __name__ == "__main__":
    plate = np.zeros((32, 32), np.float32)
    plate[0] = 100
    warmed = diffuse(plate, 0.2, 500)
    np.testing.assert_array_equal(warmed, diffuse.__wrapped__(plate, 0.2, 500))
    print(f"the centre is at {warmed[16, 16]:.1f} degrees")
    print(diffuse.expr(plate, 0.2, 500))
