"""Loops, views and iterators give NumPy's answer, as text and under `jit`."""

import collections
import functools
import re

import numpy as np
import pytest

from compiler.errors import ProgramError
from kernelmill import JitError
from tests.language.control_flow import random_control_flow
from tests.language.oracle import assert_agrees, by_jit, by_numpy, used_by

INPUTS = {
    "x": np.array([1.0, 2, 3, 4]),
    "i": np.array([2, 0, 1]),
    "h": np.float16([1, 2, 3]),
    "z": np.array([1 + 2j, 3 - 4j]),
    "A": np.arange(9.0).reshape(3, 3),
}
PROGRAMS = [
    "best = None\nfor k in range(np.argmax(x), 1):\n if best is None: best = x[k]\n"
    "x[:np.argmax(x)].sum()",
    "y = x\nfor k in range(np.argmax(x), 1):\n if x[1] > 0: y = x * 2\n for t in x: y[0] = t\n"
    "ys = [x[0]]\nfor k in range(np.argmax(x) * 3): ys.append(x[1])\ny + 0, np.array(ys)",
    "s = x[0]\nfor k in range(30): s = x[k % 4] * k\nelse: x[0] = s\nx",
    "s = x[0]\nwhile x[0] < 5:\n x += 1\n s = x[1]\nelse: x[0] = s\nx",
    "a, c = x + 1, x * 2\nfor _ in range(3):\n b = np.flip(a)\n a = c\nc -= 2\nb",
    "u = x * 1\nfor _ in range(4):\n v = x * 0\n for _ in range(12): v = v * 0.5 + u\n u = v\nu",
    "u = x * 1\nfor _ in range(4):\n v = u\n for _ in range(4):\n  w = x * 0\n"
    "  for _ in range(12): w = w * 0.5 + v - u / 4\n  v = w\n u = v\nu",
    "for k in range(4):\n x = x[::-1]\n b = x[1:]\n b += 1\nb[0] = 9\nx",
    "for k in range(4):\n t = x * k\n a, b = t[1:], t[:-1]\na[0] = 9\nb",
    "old = x.copy()\nkept = old\nnew = x + 1\nfor _ in range(9):\n"
    " new[0] = old[1]\n old, new = new, old\nkept",
    "y = x\nfor _ in range(21):\n y = y[::-1]\n y[0] += 1\nx",
    "for k, t in enumerate(x[:-1]): x[k + 1] += t\nx",
    "for k, t in zip(range(3), x): x[k + 1] += t\nx",
    "for t in reversed(x): x[0] += t\nx",
    "for t in x:\n x[2] += t\n if len(x) > 9: break\nx",
    "for t in (2 * s for s in x): x[3] += t\nx",
    "items = [x]\nfor t in items:\n if len(items) < 3: items.append(t + 1)\nitems[-1]",
    "g = (t * 2 for t in x)\nx + sum(g) + sum(g)",
    "g = zip(x, x)\nfor a, b in g: x = x + a\nfor a, b in g: x = x * b\nx",
    "g = reversed(range(3))\nfor k in g: x = x * 2 + k\nfor k in g: x = x + 1\nx",
    "g = enumerate(x)\nfor _ in range(5): x = x + len(list(g))\nx",
    "g = (t * s for t in x)\ns = 2\ns = 3\nx + sum(g)",
    "g = (t for t in x)\nx + sum(a * b for a, b in zip(g, g))",
    "y = x * 2\nfor k in range(6):\n r = x if k % 2 == 0 else y\n r += x[::-1]\nx, y",
    "y = x * 2\nfor k in range(6):\n r = x if k % 2 == 0 else y\nx += 1\ny += 1\nr",
    "r = np.flip(x[0, ...])\nr += 1\nx",
    "w = x[0, ...]\nw += 1\nx",
    "w = x[1, ...]\nx *= 2\nw + 0",
    "s = np.zeros(())\nt = s\nfor k in range(30): s += x[k % 4]\nt + x",
    "s = np.array(x[0])\nt = s\ns += 1\nu = x[0]\nv = u\nu += 1\nt + v",
    "s = np.float64(2)\nt = s\ns += 1\nt + x",
    "s = x[:1].reshape(())\ns[...] = 7\nx",
    "y = A.copy()\nflat = y.reshape(-1)\nflat[::4] = 0\ny",
    "y = np.sin(A.copy()) * 2 + x[1:]\ny.ravel()[::4] = 0\ny[1:].reshape(-1)[2] = 7\ny",
    "def power(y, n): return y if n == 1 else y @ power(y, n - 1)\npower(A, 3)",
    "k = 0\nfor r in range(4):\n for s in range(r, 3): k = int(x[r])\nx + k",
    "y = x\nif x[0] > x[1]: y = y / 2\ny[0] = 7\nx, y",
    "y = x\nif x[0] < x[1]: y = y / 2\ny[0] = 7\nx, y",
    "for r in range(3): x[:np.ones(i[r] + 1).size] += np.arange(i[r] + 1)\nx",
    "while x[0] < 9: x[0] += np.arange(int(x[0])).sum() + 1\nx",
    "done = np.zeros(4, bool)\nwhile not done.all():\n at = np.argmin(np.where(done, 9, x))\n"
    " done[at] = True\n x[at] += done.sum()\nx",
    "lo = np.inf\nfor v in i + 2**60: lo = min(lo, v)\ni + 2**60 - lo",
    "hi = -np.inf\nfor v in i:\n if v > hi: hi = v\nhi",
    "y = x[x > 1] * 2\nlen(x) * x[0], y, np.array(len(x))",
    "y = np.zeros((2, 2))\ny.ravel()[1:] = x[1:]\ny",
]
# NumPy answers these with a view, with the argument itself, or with a copy that looks like one.
RESULTS = """
np.einsum('ii->i', A); np.einsum('ij->ji', A); np.einsum('ji', A); np.einsum('...', A)
np.einsum('ij->i', A); np.einsum('i,i->i', x, x); np.diff(x, 0); np.linalg.matrix_power(A, 1)
A.T; A.mT; np.transpose(a=A); A.transpose(1, 0); A.swapaxes(0, 1); np.moveaxis(A, 0, 1)
np.flip(A); np.flipud(A); np.fliplr(A); np.rot90(A); np.rot90(A, 4); np.squeeze(A[None])
np.expand_dims(x, 0); np.atleast_1d(x); np.atleast_2d(x); np.atleast_3d(x); x.reshape(2, 2)
np.split(x, 2)[1]; np.array_split(x, 3)[0]; np.hsplit(A, 3)[1]; np.vsplit(A, 3)[2]
np.unstack(A)[1]; np.broadcast_arrays(x, x)[1]; np.broadcast_arrays(x[0], x)[1]; np.ix_(i, i)[1]
np.asarray(x); np.asarray(h, np.float16); np.asarray(x, np.float32); np.asanyarray(x)
np.array(x, copy=None); np.array(x, copy=False); np.array(x); np.float64(x); np.float32(x)
x.astype(float, copy=False); x.astype(float); x.conj(); x.conjugate(); z.conj(); np.conj(x)
x.real; z.real; z.imag; x.view(np.int64); x.view(); i.round(); np.round(i); +x; x.flatten()
x[...]; x[()]; np.histogram(i, x)[1]; np.meshgrid(x)[0]; np.tile(x, 1); np.roll(x, 0)
np.pad(x, 0); np.clip(x, None, None); np.hstack([x]); np.sum(x, ()); np.nan_to_num(i)
np.diag(A); np.diagonal(A); np.broadcast_to(x, (2, 4)); np.broadcast_arrays(x[:3], A)[0]
np.lib.stride_tricks.sliding_window_view(x, 2); x.ravel(); np.ascontiguousarray(x); A.ravel()
A.T.ravel(); x[::2].ravel(); A[:, :2].reshape(-1); np.ascontiguousarray(A.T); A.reshape(9)
"""
# Whether these copy depends on the layout, which a program does not know of its inputs.
BY_LAYOUT = ("ravel()", "ascontiguousarray", "reshape(-1)", "reshape(9)")


def runners(engine):
    return {"text": engine.evaluate, "jit": functools.partial(by_jit, engine)}


@pytest.mark.parametrize("way", ["text", "jit"])
@pytest.mark.parametrize("text", PROGRAMS, ids=lambda text: " ".join(text.split())[:60])
def test_a_program_agrees_with_numpy(engine, text, way):
    inputs = used_by(text, INPUTS)
    assert_agrees(runners(engine)[way](text, inputs), by_numpy(text, inputs))


@pytest.mark.parametrize("way", ["text", pytest.param("jit", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("call", RESULTS.strip().replace("\n", "; ").split("; "))
def test_a_result_shares_memory_where_numpys_does(engine, call, way):
    inputs = used_by(call, INPUTS)
    names = ", ".join(inputs)
    is_writable = "x[:3], A" not in call and by_numpy(call, inputs).flags.writeable
    lines = [f"r = {call}", *(f"{name} *= 2" for name in inputs), "seen = r.copy()"]
    text = "\n".join([*lines, *["r[..., -1] = 1"] * is_writable, f"seen, r, {names}"])
    try:
        got = runners(engine)[way](text, inputs)
    except (ProgramError, JitError) as error:
        assert ".copy()" in str(error) and any(x in call for x in BY_LAYOUT), error
    else:
        assert_agrees(got, by_numpy(text, inputs))


def test_an_argument_of_rank_0_is_an_array(engine):
    def bump(s):
        s += 1
        return s

    def shared(s):
        t = u = s.copy()
        t += 1
        return u

    s = np.array(1.0)
    assert engine.jit(bump)(s) is s and s == 2
    assert engine.jit(bump)(np.float64(1)) == 2
    assert engine.jit(shared)(np.array(1.0)) == 2
    assert engine.jit(shared)(np.float64(1)) == 1


def test_a_view_that_numpy_made_in_a_trace_is_not_read_stale(engine):
    def late(x):
        table = np.zeros(4)
        view = np.real_if_close(table)
        table += x
        return view + 1

    with pytest.raises(JitError, match=r"\.copy\(\)"):
        engine.jit(late)(INPUTS["x"])


BATCHES = [pytest.param(range(x, x + 100), marks=pytest.mark.sweep) for x in range(0, 5000, 100)]


@pytest.mark.parametrize(
    "seeds", [[*range(12), 430, 1274], *BATCHES], ids=lambda x: f"{x[0]}-{x[-1]}"
)
def test_random_control_flow_agrees_with_numpy(engine, seeds):
    refusals = collections.Counter()
    for seed in seeds:
        text, inputs = random_control_flow(seed)
        expected = by_numpy(text, inputs)
        for way, run in runners(engine).items():
            try:
                assert_agrees(run(text, inputs), expected)
            except (ProgramError, JitError) as error:
                is_over_a_limit = re.search("over the limit|too many steps", str(error))
                assert is_over_a_limit, f"seed {seed}, {way}:\n{text}"
                refusals[way] += 1
            except Exception as error:
                error.add_note(f"seed {seed}, {way}:\n{text}")
                raise
    print(f"refused: {dict(refusals)}")
    assert refusals.total() <= 1 + len(seeds) // 25


@pytest.mark.parametrize("number", ["10**9", "0.1"])
@pytest.mark.parametrize(
    "text",
    [
        "t = 0\nfor k in range(90): t = t + np.where(y > k / 30, {0}, 0)",
        "t = np.where(y > 1, {0}, 0)\nwhile y[0] < 5:\n t = t * 2 + 1\n y = y + 1",
        "t = np.where(y > 1, {0} * 7, 0) if y[0] > 0 else np.where(y > 2, {0}, 1)",
        "t = np.where(y > 1, 3, 0)\nif y[0] > 0: t = t * {0}",
        "t = np.where(y > 1, {0} * 7, 0)\nif y[0] < 0: t = y.astype(np.float64)",
        "u = []\nfor k in range(90): u.append(np.where(y > k / 30, {0} * 7, 0))\nt = np.array(u)",
        "t = np.where(y > 2, {0}, 0)\nwhile y[0] < 5:\n y = y + 3\n"
        " t = np.where(y[y > 5] > 6, {0} * 7, 1)",
    ],
)
def test_an_array_with_no_dtype_keeps_its_width_through_loops_and_branches(engine, text, number):
    text = text.format(number) + "\nt + np.float64(0)"
    inputs = {"y": np.float32([1, 2, 3, 4, 5])}
    np.testing.assert_allclose(engine.evaluate(text, inputs), by_numpy(text, inputs), rtol=1e-14)
