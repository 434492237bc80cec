"""Programs that never end, or not for years: one for each way in which a loop can run."""

import numpy as np

_SMALL, _LARGE = np.ones(8, np.float32), np.ones(2**19, np.float32)
_SPIN = "s = x[0]\nwhile s > 0:\n    s = s * 0.5 + 1\n"
_YEARS = "for i in range(10**15):\n"

# By name: a text, and its input `x`.
ENDLESS = {
    "a nest": (f"{_SPIN}s", _SMALL),
    "while True": ("s = x[0]\nwhile True:\n    s = s * 0.5 + 1\n    if s < 0: break\ns", _SMALL),
    "an idle body": ("s = x[0]\nwhile s > 0:\n    pass\nx * 2", _SMALL),
    "unused, in a branch": ("if x[0] > 0:\n    while True:\n        pass\nx * 2", _SMALL),
    "unused, in a loop": (
        "for i in range(len(x)):\n    while x[i] > 0:\n        pass\nx * 2",
        _SMALL,
    ),
    "a shared nest": (
        "y = x * 0\nfor i in range(len(x)):\n    s = x[i]\n    while s > 0:\n"
        "        s = s * 0.5 + 1\n    y[i] = s\ny",
        _SMALL,
    ),
    "one trip of a shared nest": (
        "y = x * 0\nfor i in range(len(x)):\n    s = x[i] + i\n    while s > 7:\n"
        "        s = s * 0.5 + 5\n    y[i] = s\ny",
        _SMALL,
    ),
    "independent trips": (f"y = x * 0\n{_YEARS}    if x[0] < 0:\n        y[i] = 1\ny", _SMALL),
    "trips that only check": (f"{_YEARS}    assert x[i % 8] > 0\nx * 2", _SMALL),
    "nested in a nest": (
        "s = x[0]\nwhile s > 0:\n    for j in range(5):\n        s = s * 0.5 + x[j]\ns",
        _SMALL,
    ),
    "a counted nest": (f"s = x[0]\n{_YEARS}    s = s * 0.5 + x[i % 8]\ns", _SMALL),
    "a sum": (f"s = x[0]\n{_YEARS}    s += x[i % 8]\ns", _SMALL),
    "steps": ("while x.sum() > 0:\n    x = x * 0.5 + 1\nx", _LARGE),
    "counted steps": (f"{_YEARS}    x = x / x.mean()\nx", _LARGE),
    "nested steps": (
        "while x.sum() > 0:\n    while x.max() > 0:\n        x = x * 0.5 + 1\n    x = x + 1\nx",
        _LARGE,
    ),
    "a nest among steps": (
        "while x.sum() > 0:\n    s = x[0]\n    while s > 0:\n        s = s * 0.5 + 1\n"
        "    x = x + s\nx",
        _LARGE,
    ),
    "a nest before many launches": (
        f"{_SPIN}for i in range(2000):\n    x = x / x.mean() + s\nx",
        _LARGE,
    ),
    "elementwise": (f"{_YEARS}    x = x * 0.5 + 1\nx", _SMALL),
    "elementwise, counted by data": (
        "for i in range(int(x[0]) * 10**15):\n    x = x * 0.5 + 1\nx",
        _LARGE,
    ),
}
