"""Under `jit`, the caller's arrays change as they do in NumPy."""

import random

import numpy as np
import pytest

from kernelmill import JitError
from tests.language.test_jit import traces

__all__ = ["traces"]

STATE = np.zeros(3)


def sweep(a, b):
    for i in range(1, len(a)):
        a[i] += b[i - 1]
    b *= 2
    return a, a.sum() + b.sum()


VIEWS = {
    "apart": lambda m: (m[0], m[1]),
    "the same": lambda m: (m[0], m[0]),
    "one object": lambda m: (m, m),
    "shifted": lambda m: (m[0, 1:], m[0, :-1]),
    "reversed": lambda m: (m[0], m[0, ::-1]),
    "interleaved": lambda m: (m[:, 0], m[:, 1]),
    "crossing": lambda m: (m[:, 2], m[1]),
    "transposed": lambda m: (m, m.T),
    "blocks": lambda m: (m[1:, :-1], m[:-1, 1:][::-1]),
}


@pytest.mark.parametrize("mill", ["engine", "client"])
def test_arguments_change_as_in_numpy_however_they_overlap(request, mill, traces):
    jitted = request.getfixturevalue(mill).jit(sweep)
    for turn in range(2):
        for name, views in VIEWS.items():
            ours, theirs = np.arange(16.0).reshape(4, 4), np.arange(16.0).reshape(4, 4)
            (same, total), (_, expected) = jitted(*(given := views(ours))), sweep(*views(theirs))
            np.testing.assert_array_equal(ours, theirs, err_msg=name)
            assert same is given[0] and total == expected, name
        assert turn == 0 or len(traces) == len(VIEWS)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.sweep) for x in range(1, 30))]
)
def test_random_views_of_one_array(engine, seed):
    def mix(a, b, c):
        a += 1
        b[...] = b * 2 + a.sum()
        return c.sum()

    rng, jitted = random.Random(seed), engine.jit(mix)
    keys = [
        1,
        slice(None),
        slice(1, None),
        slice(None, None, -1),
        slice(None, None, 2),
        slice(0, 0),
    ]
    for _ in range(6):
        chosen = [(rng.choice(keys), rng.choice(keys), ...) for _ in range(3)]
        order = rng.choice("CF")
        ours, theirs = (np.arange(12).reshape(3, 4).copy(order) for _ in range(2))
        assert jitted(*[ours[k] for k in chosen]) == mix(*[theirs[k] for k in chosen]), chosen
        np.testing.assert_array_equal(ours, theirs, err_msg=str(chosen))


def test_every_way_to_write(engine, tmp_path):
    def writes(x, parts):
        x.reshape(2, 2)[0] = 7
        np.negative(x, out=x)
        parts["y"].sort()

    jitted = engine.jit(writes)
    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=4)
    for x in (np.ones(4), np.ones(8)[::2], np.ones(4, ">f8"), mapped):
        x[:], y = 1, np.array([2, 1])
        assert jitted(x, {"y": y}) is None
        assert (x.tolist(), y.tolist()) == ([-7, -7, -1, -1], [1, 2])


def test_a_reshape_of_an_argument_is_a_view_where_numpys_surely_is(engine):
    def flat(x):
        x.reshape(-1)[1] = 7

    jitted, x = engine.jit(flat), np.zeros((2, 3))
    jitted(x)
    assert x[0, 1] == 7
    with pytest.raises(JitError, match=r"\.copy\(\)"):
        jitted(np.zeros((3, 2)).T)


def test_captured_arrays_change_too(engine, traces):
    class Field:
        def __init__(self):
            self.u = np.ones(3)

        def advance(self, steps):
            for _ in range(steps):
                self.u += self.u

    def accumulate(x):
        STATE[:] += x
        return x + 0

    field, STATE[:] = Field(), 1
    advance, add = engine.jit(field.advance), engine.jit(accumulate)
    for _ in range(2):
        advance(2)
        add(np.ones(3))
    assert (field.u.tolist(), STATE.tolist(), len(traces)) == ([16] * 3, [3] * 3, 2)
    assert add(STATE).tolist() == STATE.tolist() == [6] * 3


@pytest.mark.parametrize("mill", ["engine", "client"])
def test_what_cannot_change_is_refused(request, mill):
    def double(x):
        for i in range(len(x)):
            x[i] *= 2

    mill, x = request.getfixturevalue(mill), np.ones(3)
    jitted = mill.jit(double)
    jitted(x)
    x.flags.writeable = False
    for given, words in [(x, "read-only"), (mill.put(x), "a kept tensor never changes")]:
        with pytest.raises(JitError, match=words) as raised:
            jitted(given)
        assert raised.value.line == double.__code__.co_firstlineno + 2
    y = np.ones(4)
    with pytest.raises(JitError, match="different elements"):
        mill.jit(sweep)(y, y.view(np.int64))


def test_results_are_kept_and_arguments_still_change(engine):
    x = np.ones(3)
    same, total = engine.jit(sweep, keep=True)(x, np.ones(3))
    assert same.numpy().tolist() == x.tolist() == [1, 2, 2] and total.numpy() == 11
