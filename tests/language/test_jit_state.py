"""What a function under `jit` assigns outside itself, and the arrays that share memory in it."""

import collections
import types

import numpy as np
import pytest

from kernelmill import JitError
from tests.language.test_jit import X, check

LAST = None


class Plain:
    def __init__(self):
        self.calls, self.last = 0, None

    def count(self, x):
        self.calls += 1
        return x * self.calls

    def keep(self, x):
        self.calls += 1
        self.last = {"doubled": [x * 2]}
        return x + 1

    def keep_and_fail(self, x):
        self.last = x
        raise KeyError


class WithArray(Plain):
    def __init__(self):
        super().__init__()
        self.mean = np.zeros(4)


class Slotted:
    __slots__ = ("calls", "last")
    __init__, count, keep, keep_and_fail = (
        vars(Plain)[name] for name in ("__init__", "count", "keep", "keep_and_fail")
    )


@pytest.mark.parametrize("kind", [Plain, WithArray, Slotted])
def test_an_attribute_takes_plain_values_and_no_traced_ones(engine, kind):
    layer = kind()
    count = engine.jit(layer.count)
    for before in (0, 0, 1, 2):
        layer.calls = before
        np.testing.assert_array_equal(count(X), X * (before + 1))
        assert layer.calls == before + 1
    for _ in range(2):
        with pytest.raises(JitError, match="stores a traced value in last of self"):
            engine.jit(layer.keep)(X)
        with pytest.raises(KeyError):
            engine.jit(layer.keep_and_fail)(X)
        assert (layer.calls, layer.last) == (3, None)
    assert type(getattr(layer, "mean", X)) is np.ndarray


def test_no_traced_value_is_left_anywhere(engine):
    log, recent, memo, last = [1], collections.deque([1]), {}, None
    box = types.SimpleNamespace()

    def in_a_global(x):
        global LAST
        LAST = x

    def in_a_closure(x):
        nonlocal last
        last = x

    for function in (
        in_a_global,
        in_a_closure,
        lambda x: log.append(x),
        lambda x: recent.append(x),
        lambda x: memo.update(x=x),
        lambda x: setattr(box, "later", lambda: x),
        lambda x: setattr(Plain, "shared", x),
    ):
        with pytest.raises(JitError, match="stores a traced value"):
            engine.jit(function)(X)
    assert (LAST, last, log, [*recent], memo, vars(box)) == (None, None, [1], [1], {}, {})
    assert not hasattr(Plain, "shared")


def test_a_mask_that_is_constant(engine):
    chosen = np.array([True, False, True, True])

    def moved(x):
        y = x.copy()
        y[chosen] = x[chosen][::-1]
        y[~chosen] += 1
        return y, x.reshape(2, 2)[[False, True], 1:]

    for size in (2, 70):
        square = np.arange(size * size * 1.0).reshape(size, size)
        check(engine.jit(lambda x: x[~np.eye(len(x), dtype=bool)]), square)
    jitted, first = engine.jit(moved), engine.jit(lambda x, n: x[np.arange(4) < n])
    for n in (0, 3):
        check(jitted, X)
        check(first, X, n)
        chosen[0] = False
    with pytest.raises(JitError, match="did not match"):
        engine.jit(lambda x: x[np.ones(3, bool)])(X)


def test_asarray_gives_the_same_array(engine):
    def doubled(x):
        y = x * 1
        same, other = np.asarray(y), np.asarray(y, np.float64)
        same *= 2
        y += 1
        return y, same, other

    check(engine.jit(doubled), X)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.apply_along_axis(np.sum, 0, x), "apply_along_axis is given a function"),
        (lambda x: setattr(x, "shape", (2, 2)), "reshape"),
        (lambda x: setattr(x.copy(), "dtype", np.int32), "dtype cannot be assigned"),
        (lambda x: setattr(x.copy(), "flat", 1), "flat cannot be assigned"),
        (lambda x: {1: 2}[x[0]], "as a Python number"),
    ],
)
def test_a_refusal_names_its_cause(engine, function, words):
    with pytest.raises(JitError, match=words):
        engine.jit(function)(X)


def test_a_captured_array_is_read_afresh_whatever_its_name(engine):
    constant = np.ones(4, X.dtype)

    def scaled(x):
        return x * constant

    def doubling(x):
        constant[:] *= 2
        return x

    jitted = engine.jit(scaled)
    check(jitted, X)
    constant[0] = 5
    check(jitted, X)
    engine.jit(doubling)(X)
    assert constant.tolist() == [10, 2, 2, 2]


def test_new_keyword_defaults_are_seen(engine):
    def scaled(x, *, by=2):
        return x * by

    jitted = engine.jit(scaled)
    check(jitted, X)
    scaled.__kwdefaults__ = {"by": 3}
    check(jitted, X)


def test_an_object_whose_class_or_dict_has_changed_is_read_afresh(engine):
    class Base:
        by = 2

    class Layer(Base):
        pass

    class Other:
        by = 4

    layer = Layer()
    jitted = engine.jit(lambda x: x * layer.by)
    check(jitted, X)
    Layer.by = 3
    check(jitted, X)
    layer.__class__ = Other
    check(jitted, X)
    layer.__dict__ = {"by": 5}
    check(jitted, X)
