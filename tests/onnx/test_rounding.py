"""Where ONNX leaves rounding open we agree with ONNX Runtime, and an exact tie is exact."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from tests.onnx.graphs import assert_close, model_of, normal, reference

TRANSFORMS = (
    "asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel align_corners "
    "tf_half_pixel_for_nn tf_crop_and_resize"
).split()
EXACT_TRANSFORMS = ["asymmetric", "half_pixel", "half_pixel_symmetric", "align_corners"]
HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}
ROUND_SCALES = sorted({a / b for a in range(1, 13) for b in (1, 2, 3, 4, 5, 6, 7, 10) if a < 4 * b})
MODES = list(itertools.product(TRANSFORMS, ROUNDINGS))
SWEPT = pytest.mark.sweep


def nearest(transform, rounding, inputs="roi, s", by="float[1] s"):
    return model_of(
        f'(float[N] x, {by}) => (y) {{ y = Resize<mode = "nearest", nearest_mode = "{rounding}", '
        f'coordinate_transformation_mode = "{transform}", extrapolation_value = -1.0>'
        f"(x, {inputs}) }}",
        19,
        roi=np.float32([0.1, 1.1]),
    )


def exact_source(transform, at, scale, size, resized):
    centred = (at + HALF) / scale - HALF
    return {
        "asymmetric": at / scale,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (size - resized / scale) / 2,
        "align_corners": Fraction(at * (size - 1), max(1, resized - 1)),
    }[transform]


def test_a_scale_of_a_third_takes_every_third(engine):
    model = engine.load(nearest("asymmetric", "floor"))
    for device in ("cpu", "gpu"):
        assert model(np.arange(12, dtype="f4"), [1 / 3], device=device).tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("transform", "rounding", "sizes"),
    [
        *((*mode, None) for mode in MODES[::3]),
        *(pytest.param(*mode, [7, 60], marks=SWEPT) for mode in MODES),
    ],
)
def test_nearest_by_round_scales(engine, transform, rounding, sizes):
    model = engine.load(proto := nearest(transform, rounding))
    for size, scale in itertools.product(sizes or [60], ROUND_SCALES if sizes else [1 / 3, 1.2]):
        inputs = {"x": np.arange(size, dtype="f4"), "s": np.float32([scale])}
        (expected,) = reference(proto, inputs)
        if len(expected) == size and transform == "tf_crop_and_resize":
            continue  # ONNX Runtime then forgets to crop.
        if transform == "half_pixel_symmetric" and len(expected) != size:
            given = Fraction(float(inputs["s"][0]))
            for at in range(len(expected)):
                source = exact_source(transform, at, given, size, len(expected))
                if source.denominator <= 2:
                    expected[at] = np.clip(ROUNDINGS[rounding](source), 0, size - 1)
        np.testing.assert_array_equal(model(inputs), expected, f"{size} by {scale}")


@pytest.mark.parametrize(
    ("transform", "rounding"),
    [
        pytest.param(*mode, marks=[SWEPT] * bool(number % 5))
        for number, mode in enumerate(itertools.product(EXACT_TRANSFORMS, ROUNDINGS))
    ],
)
def test_nearest_to_a_size_is_exact(engine, transform, rounding):
    """In float32, as ONNX Runtime has it, the second of 2 from 14 would be 6 and not 7."""
    model = engine.load(nearest(transform, rounding, '"", "", s', "int64[1] s"))
    for size, resized in [(14, 2), (28, 8), (30, 9), (7, 39), (10, 26), (3, 11)]:
        scale = Fraction(resized, size)
        sources = [exact_source(transform, at, scale, size, resized) for at in range(resized)]
        expected = np.clip([*map(ROUNDINGS[rounding], sources)], 0, size - 1)
        np.testing.assert_array_equal(model(np.arange(size, dtype="f4"), [resized]), expected)


@pytest.mark.parametrize("sizes", [[7, 60], [60, 7]])
def test_a_scale_that_leaves_a_named_size_as_it_is_copies(engine, sizes):
    model = engine.load(proto := nearest("asymmetric", "floor"))
    for size in sizes:
        inputs = {"x": np.arange(size, dtype="f4"), "s": np.float32([1.1])}
        np.testing.assert_array_equal(model(inputs), *reference(proto, inputs))


def test_a_kept_aspect_ratio_is_exact(engine):
    model = engine.load(
        model_of(
            '(float[H, W] x, int64[2] s) => (y) { y = Resize<nearest_mode = "floor", '
            'coordinate_transformation_mode = "asymmetric", keep_aspect_ratio_policy = '
            '"not_larger">(x, "", "", s) }'
        )
    )
    for height, width, rows in [(10, 45, 7), (14, 21, 18), (10, 30, 11), (22, 11, 15)]:
        x, scale = normal(height, width), Fraction(rows, height)
        picks = [[int(at / scale) for at in range(int(n * scale + HALF))] for n in x.shape]
        np.testing.assert_array_equal(model(x, [rows, 1000]), x[np.ix_(*picks)])


IMAGE = np.random.default_rng(0).integers(0, 256, (1, 2, 7, 10))
# Its points fall halfway between the pixels of a 6 by 6 image, inside it and outside.
GRID = np.stack(np.meshgrid(*[np.linspace(-2, 2, 25, dtype="f4")] * 2), -1)[None]


def resize(attributes, scale, x, opset=19):
    inputs = '"", s' if opset > 10 else "s"
    return f"y = Resize<{attributes}>(x, {inputs})", opset, x, np.float32([1, 1, scale, scale])


CASES = {
    "bytes are cut": resize('mode = "linear"', 2, IMAGE.astype("u1")),
    "signed bytes are cut towards zero": resize('mode = "linear"', 0.5, IMAGE.astype("i1")),
    "antialiased bytes": resize('mode = "linear", antialias = 1', 2, IMAGE.astype("u1")),
    "a scale too small to add a pixel": resize('mode = "linear"', 1.05, normal(1, 2, 7, 10)),
    "opset 10 shrinks": resize('mode = "nearest"', 0.7, normal(1, 1, 30, 20), 10),
    "opset 10 grows": resize('mode = "nearest"', 1.2, normal(1, 1, 30, 20), 10),
    **{
        f"a grid's ties with {padding}": (
            f'y = GridSample<mode = "nearest", padding_mode = "{padding}">(x, s)',
            20,
            normal(1, 1, 6, 6),
            GRID,
        )
        for padding in ("zeros", "border", "reflection")
    },
    "quantised halves": (
        "y = QuantizeLinear(x, s)",
        21,
        np.arange(0, 25, 0.05).astype("f2"),
        np.array(0.1, "f2"),
    ),
    "nothing to quantise": ("y, a, b = DynamicQuantizeLinear(x)", 11, normal(0, 3), normal(1)),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(engine, name):
    body, opset, x, weight = CASES[name]
    element = "float" if x.dtype == np.float32 else x.dtype.name
    proto = model_of(f"({element}{list(x.shape)} x) => (y) {{ {body} }}", opset, s=weight)
    assert_close(engine.load(proto)(x), reference(proto, {"x": x}), 0)


def test_a_flat_image_of_bytes_stays_flat(engine):
    body, opset, x, scales = resize('mode = "linear"', 1.7, np.full((1, 1, 9, 11), 255, "u1"))
    proto = model_of(f"(uint8[1, 1, 9, 11] x) => (y) {{ {body} }}", opset, s=scales)
    assert (engine.load(proto)(x) == 255).all()
