"""A call option's price from a million paths, whose numbers are drawn on the device.

Only the seed and the terms are sent, and only the price and its standard error come back.
"""

import math
import os

import numpy as np

from kernelmill import Client, ops

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


@mill.jit
def price(seed, spot, strike, years, rate, volatility, paths=1_000_000):
    shocks = ops.random_normal(seed, paths)
    drift = (rate - volatility**2 / 2) * years
    final = spot * np.exp(drift + volatility * math.sqrt(years) * shocks)
    payoff = math.exp(-rate * years) * np.maximum(final - strike, 0)
    return payoff.mean(), payoff.std() / math.sqrt(paths)


if __name__ == "__main__":
    estimate, error = price(1, spot=100.0, strike=100.0, years=1.0, rate=0.05, volatility=0.2)
    exact = 10.4506  # By Black and Scholes's formula.
    assert abs(estimate - exact) < 4 * error
    print(f"the price is {estimate:.1f}, give or take {error:.3f}")
