"""Loops that fail on some data. Each takes a vector `x`, and indices `k` that may be wrong."""

INDEX = "an index is out of range"
_EACH = "y = x * 1\nfor i in range(len(k)):\n"
_STEPS = "y = x * 1\ni = 0\nwhile y.sum() > 0 and i < len(k):\n    y = y / y.mean()\n"

# By name: the text, the line that fails, and the cause.
FAULTY = {
    "a read": (f"{_EACH}    y[0] += x[k[i]]\ny", 3, INDEX),
    "a write": (f"{_EACH}    y[k[i]] = i\ny", 3, INDEX),
    "an update": (f"{_EACH}    y[k[i]] += 1\ny", 3, INDEX),
    "independent reads": (f"{_EACH}    y[i] = x[k[i]]\ny", 3, INDEX),
    "a fancy read": (f"{_EACH}    y[i] = x[k[: i + 1]].sum()\ny", 3, INDEX),
    "a fancy write": (f"{_EACH}    y[k[: i + 1]] = i\ny", 3, INDEX),
    "np.add.at": (f"{_EACH}    np.add.at(y, k, 1.0)\ny", 3, INDEX),
    "a row": (f"{_EACH}    y[:2] += np.stack([x, x], 1)[k[i]]\ny", 3, INDEX),
    "a column": ("m = np.stack([x, x])\nfor j in k:\n    m[:, j] += 1\nm", 3, INDEX),
    "the second of two": (f"{_EACH}    t = x[k[0]]\n    y[i] = t + x[k[i]]\ny", 4, INDEX),
    "in a helper": (f"def at(j):\n    return x[j]\n{_EACH}    y[i] = at(k[i])\ny", 2, INDEX),
    "a read among steps": (f"{_STEPS}    y = y + x[k[i]]\n    i += 1\ny", 5, INDEX),
    "a write among steps": (f"{_STEPS}    y[k[i]] = 2\n    i += 1\ny", 5, INDEX),
    "a scatter among steps": (f"{_STEPS}    y[k] = 2\n    i += 1\ny", 5, INDEX),
    "an assertion": (
        f"{_EACH}    if k[i] != 1:\n        assert abs(k[i] // 2) < 4, 'far'\ny",
        4,
        "far",
    ),
    "a guarded index": (
        f"{_EACH}    assert -8 <= k[i] < 8, 'far'\n    y[k[i]] += 1\ny",
        3,
        "far",
    ),
    "a raise before an index": (
        f"{_EACH}    if not -8 <= k[i] < 8:\n        raise ValueError('far')\n    y[k[i]] += 1\ny",
        4,
        "far",
    ),
    "a raise": (
        f"{_STEPS}    if not -8 <= k[i] < 8:\n        raise ValueError('far')\n    i += 1\ny",
        6,
        "far",
    ),
}
