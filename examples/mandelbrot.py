"""The Mandelbrot set, with masks as NumPy's users write it. All the steps are one launch."""

import os

import numpy as np

from kernelmill import Client

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


@mill.jit
def escape_times(c, steps):
    z = np.zeros_like(c)
    times = np.zeros(c.shape, dtype=np.int32)
    for _ in range(steps):
        bounded = z.real**2 + z.imag**2 <= 4
        z[bounded] = z[bounded] ** 2 + c[bounded]
        times += bounded
    return times


if __name__ == "__main__":
    c = np.linspace(-2, 0.6, 40) + 1j * np.linspace(-1.1, 1.1, 11)[:, None]
    times = escape_times(c, 100)
    np.testing.assert_array_equal(times, escape_times.__wrapped__(c, 100))
    for row in times:
        print("".join("#" if time == 100 else "." for time in row))
