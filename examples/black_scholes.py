"""Black-Scholes prices and Greeks of call options: plain NumPy, and one kernel."""

import os

import numpy as np
from scipy.special import ndtr

from kernelmill import Client

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


@mill.jit
def call_option(spot, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    d2 = d1 - spread
    density = np.exp(-(d1**2) / 2) / np.sqrt(2 * np.pi)
    paid = strike * np.exp(-rate * years) * ndtr(d2)
    return {
        "price": spot * ndtr(d1) - paid,
        "delta": ndtr(d1),
        "gamma": density / (spot * spread),
        "vega": spot * density * np.sqrt(years),
        "theta": -spot * density * spread / (2 * years) - rate * paid,
        "rho": years * paid,
    }


if __name__ == "__main__":
    book = np.linspace(80, 120, 5), 100.0, np.linspace(0.5, 1.5, 5), 0.05, 0.2
    compiled, plain = call_option(*book), call_option.__wrapped__(*book)
    for name, values in compiled.items():
        np.testing.assert_allclose(values, plain[name], rtol=1e-12)
        print(f"{name:5} {values[2]:.4f}")
