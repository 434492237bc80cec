"""Ordinary NumPy gives NumPy's dtypes, shapes and values, as text and through jit."""

import re
from pathlib import Path

import pytest

from tests.language.oracle import (
    assert_agrees,
    by_jit,
    by_numpy,
    inputs_for,
    narrowest_epsilon,
    used_by,
)

_TEXT = re.sub(r"(?m)^#.*\n", "", Path(__file__).with_name("lines.txt").read_text())
LINES = [x.replace("\n    ", "\n") for x in re.split(r"\n+(?=\S)", _TEXT.strip())]
# The second and the third are planned with symbols, and the third from the second's template.
SIZES = [(7, 4, 5), (9, 6, 8), (12, 8, 7)]


def sample(texts, every):
    marks = [() if at % every == 0 else pytest.mark.sweep for at in range(len(texts))]
    pairs = zip(texts, marks, strict=True)
    return [pytest.param(x, marks=mark, id=" ".join(x.split())[:60]) for x, mark in pairs]


def flat(results):
    if not isinstance(results, tuple | list):
        return [results]
    return [leaf for result in results for leaf in flat(result)]


@pytest.mark.parametrize("line", sample(LINES, 7))
def test_as_text(engine, line):
    for seed, sizes in enumerate(SIZES):
        inputs = used_by(line, inputs_for(seed, *sizes))
        got = engine.evaluate(line, inputs)
        assert_agrees(flat(got), flat(by_numpy(line, inputs)), narrowest_epsilon(inputs))


@pytest.mark.parametrize("line", sample(LINES, 7))
def test_through_jit(engine, line):
    inputs = used_by(line, inputs_for())
    assert_agrees(by_jit(engine, line, inputs), by_numpy(line, inputs), narrowest_epsilon(inputs))
