"""Van der Pol's oscillator, by the Bogacki-Shampine method. The error decides each step's size."""

import os

import numpy as np

from kernelmill import Client

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


def van_der_pol(t, y, mu):
    position, speed = y
    return np.array([speed, mu * (1 - position**2) * speed - position])


@mill.jit
def integrate(f, y, t_end, *args, tolerance=1e-8):
    """The state at `t_end`, and how many steps were taken and how many rejected."""
    t, h = 0.0, 1e-3
    taken = rejected = 0
    k1 = f(t, y, *args)
    while t < t_end:
        h = min(h, t_end - t)
        k2 = f(t + h / 2, y + h / 2 * k1, *args)
        k3 = f(t + 3 * h / 4, y + 3 * h / 4 * k2, *args)
        proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = f(t + h, proposal, *args)
        estimate = h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - k4 / 8)
        error = np.max(np.abs(estimate) / (tolerance * (1 + np.abs(y))))
        if error <= 1:
            t, y, k1 = t + h, proposal, k4
            taken += 1
        else:
            rejected += 1
        h *= min(5.0, max(0.2, 0.9 * error ** (-1 / 3)))
        if h < 1e-14 and t < t_end:
            raise RuntimeError("the step has become too small")
    return y, taken, rejected


if __name__ == "__main__":
    start = np.array([2.0, 0.0])
    state, taken, rejected = integrate(van_der_pol, start, 20.0, 5.0)
    expected, _, _ = integrate.__wrapped__(van_der_pol, start, 20.0, 5.0)
    np.testing.assert_allclose(state, expected, rtol=1e-6)
    print(f"{state.round(4)} after {taken} steps, and {rejected} more that were rejected")
