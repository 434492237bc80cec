"""Products and convolutions of halves and bytes on the tensor cores."""

import functools
import itertools
import re

import numpy as np
import pytest

from compiler import pipeline
from compiler.dtypes import parse_dtype
from compiler.request import Program
from compiler.targets import capability, gpu_targets
from service.numbers import NUMPY_DTYPES
from tests.both_devices import Devices, devices, request_for
from tests.compiler.plans import built, plan_for
from tests.gpu.engines import gpu_engine
from tests.gpu.spills import spilled_bytes
from tests.programs.tensors import check, few_values, tensor
from tests.programs.test_packing import Model, small
from tests.ptx import interpreted_engine
from tests.reference import STRUCTURED

__all__ = ["devices", "gpu_engine"]

CONVOLUTION = {"padding": "SAME", "strides": [1, 1], "dilations": [1, 1], "data_format": "NHWC"}
FLIPS = list(itertools.product([False, True], repeat=2))
# For each tile: whole chunks, runs of 8 and of 4 bytes, and odd sizes. The last fills the card.
SHAPES = [
    ((), 48, 160, 80),
    ((), 35, 37, 67),
    ((2,), 16, 272, 144),
    ((2,), 144, 48, 16),
    ((2,), 32, 32, 32),
    ((3,), 68, 72, 100),
    ((), 34, 2100, 24),
    ((33,), 144, 80, 160),
]


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@functools.cache
def devices_for(target):
    return Devices(interpreted_engine(target))


def ptx_of(devices, expr, inputs):
    return devices.engine.compile(request_for(Program.of(expr=expr), inputs)).entry.ptx


def check_product(devices, dtype, shape, flips):
    (batch, rows, depth, columns), (flip_a, flip_b) = shape, flips
    a = tensor((*batch, *(rows, depth)[:: -1 if flip_a else 1]), dtype)
    b = tensor((*batch, *(depth, columns)[:: -1 if flip_b else 1]), dtype, 1)
    check(devices, "MatMul", a, b, transpose_a=flip_a, transpose_b=flip_b)


@pytest.mark.parametrize("dtype", ["float16", sweep("int8")])
@pytest.mark.parametrize(("shape", "flips"), list(zip(SHAPES, FLIPS * 2, strict=True)), ids=str)
def test_every_tile(devices, dtype, shape, flips):
    check_product(devices, dtype, shape, flips)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_75", "float16"), ("sm_75", "int8"), ("sm_80", "bfloat16"), ("sm_80", "uint8")],
)
def test_each_instruction(target, dtype):
    for flips in [(False, False), (True, True)]:
        check_product(devices_for(target), dtype, SHAPES[0], flips)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "float32", "complex128"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_tile_in_every_layout(target, dtype, shape):
    for flips in FLIPS:
        check_product(devices_for(target), dtype, shape, flips)


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), sweep("int8", "int8")])
def test_bytes_widen_to_int32_within_the_product(devices, left, right):
    inputs = {"a": tensor((40, 208), left), "b": tensor((208, 48), right, 1)}
    text = "cast(a, to=int32) @ cast(b, to=int32)"
    expected = inputs["a"].astype(np.int32) @ inputs["b"].astype(np.int32)
    np.testing.assert_array_equal(devices.evaluate(text, inputs)[0], expected, strict=True)
    assert devices.launch_counts(text, inputs)[1] == 1
    assert f".s32.{left[0].replace('i', 's')}8.s8.s32" in ptx_of(devices, text, inputs)


def test_slices_and_epilogues_need_no_other_launch(devices):
    shapes = {"a": (80, 50), "b": (70, 72), "bias": (64,), "gain": (40, 1)}
    inputs = {x: few_values([-1, 0, 2], shapes[x], "float16", i) for i, x in enumerate(shapes)}
    a, b, bias, gain = (x.astype(np.float64) for x in inputs.values())
    text = "relu(a[::-2, 1:49] @ b[3:51, 8:] + bias) * gain"
    expected = np.maximum(a[::-2, 1:49] @ b[3:51, 8:] + bias, 0) * gain
    np.testing.assert_array_equal(devices.evaluate(text, inputs)[0], expected)
    assert devices.launch_counts(text, inputs)[1] == 1
    assert "mma.sync" in ptx_of(devices, text, inputs)


@pytest.mark.parametrize(
    ("dtype", "image", "filter", "attrs"),
    [
        ("float16", (2, 9, 11, 16), (3, 3, 16, 24), {}),
        ("float16", (2, 13, 11, 3), (5, 5, 3, 24), {"strides": [2, 2]}),
        ("int8", (1, 9, 11, 32), (3, 3, 32, 48), {"dilations": [2, 1]}),
        ("bfloat16", (2, 8, 9, 11), (3, 3, 8, 24), {"data_format": "NCHW"}),
        sweep("float16", (2, 9, 11, 32), (3, 3, 16, 48), {}),
        sweep("float16", (1, 7, 7, 256), (3, 3, 256, 32), {}),
        sweep("int8", (2, 5, 9, 11), (3, 2, 5, 24), {"data_format": "NCHW", "strides": [1, 2]}),
    ],
    ids=str,
)
def test_convolutions(devices, dtype, image, filter, attrs):
    arrays, attrs = [tensor(image, dtype), tensor(filter, dtype, 1)], CONVOLUTION | attrs
    check(devices, "Conv2D", *arrays, **attrs)
    text = f"Conv2D(x, w, {', '.join(f'{name}={value!r}' for name, value in attrs.items())})"
    assert "mma.sync" in ptx_of(devices, text, dict(zip("xw", arrays, strict=True)))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float16", ((), 1025, 37, 19)),
        sweep("int8", ((), 1025, 37, 1027)),
        sweep("float16", ((2,), 17, 40, 1027)),
    ],
    ids=str,
)
def test_odd_operands_that_are_used_often_are_aligned_first(devices, dtype, shape):
    check_product(devices, dtype, shape, (False, False))


def test_large_odd_products_copy_whole_chunks():
    plan = plan_for("a @ b", a=("float16", (4095, 4093)), b=("float16", (4093, 4091)))
    ptx = pipeline.build_ptx(plan.kernels[-1]).ptx
    assert len(plan.launches) == 3 and "cp.async.cg" in ptx and "ld.global" not in ptx


def test_awkward_weights_are_laid_out_once(gpu_engine):
    x = few_values([-1, 0, 2], (1, 16, 6, 7), "float16")
    w = few_values([-1, 0, 1], (24, 16, 3, 3), "float16", 1)
    text = 'Conv2D(x, w.transpose(2, 3, 1, 0), padding="SAME", data_format="NCHW")'
    model = Model(gpu_engine, text, w=w)
    np.testing.assert_array_equal(model("gpu", x=x), model("cpu", x=x))
    (setup,) = gpu_engine.plan(model.request(x=x), "sm_90").setups
    assert setup.result.nbytes == w.nbytes


def test_a_quantised_convolution_pads_with_its_zero_point(devices):
    inputs = {"x": tensor((1, 6, 7, 16), "uint8"), "w": tensor((3, 3, 16, 32), "int8", 1)}
    text = 'Conv2D(cast(x, to=int32) - 7, cast(w, to=int32), padding="SAME")'
    wide = (inputs["x"].astype(np.int32) - 7, inputs["w"].astype(np.int32))
    expected = STRUCTURED["Conv2D"].compute(*wide, **CONVOLUTION)
    np.testing.assert_array_equal(devices.evaluate(text, inputs)[0], expected)
    assert "mma.sync" in ptx_of(devices, text, inputs)


def test_a_special_value_spoils_only_its_own_row_or_column(devices):
    a, b = abs(tensor((48, 152), "float16")), abs(tensor((152, 80), "float16", 1))
    a[47, 151], a[7, 0], b[151, 79], b[0, 3] = np.inf, np.nan, np.inf, -np.inf
    check(devices, "MatMul", a, b)


@pytest.mark.parametrize(
    ("batches", "depth"), [(1, 2040), (1, 40_000), sweep(132, 4200), sweep(132, 40_000)]
)
def test_truncated_sums_stay_within_64_epsilons_of_float32(devices, batches, depth):
    """Each instruction's 16 terms add up to just under an ulp of the first, and would be cut."""
    a = np.full((batches, 9, depth), 31 * 2.0**-16, np.float16)
    b = np.full((batches, depth, 17), 2.0**-16 * 4, np.float16)
    a[..., 0], b[:, 0] = 4, 1
    text = "cast(a, to=float32) @ cast(b, to=float32)"
    got = devices.engine.evaluate(text, {"a": a, "b": b}, "gpu")
    np.testing.assert_allclose(got, 4 + (depth - 1) * 31 * 2.0**-30, rtol=64 * 2.0**-23)
    assert "mma.sync" in ptx_of(devices, text, {"a": a, "b": b})


@pytest.mark.parametrize(
    ("dtype", "batches", "depth"),
    [sweep("float16", 132, 4200), sweep("float16", 132, 60_000), sweep("bfloat16", 132, 40_000)],
)
def test_sums_that_stay_in_the_tensor_cores_lose_under_a_quarter_of_an_epsilon(
    devices, dtype, batches, depth
):
    """The terms are those of the last test. Subtracting the first shows what has been lost."""
    a = np.full((batches, 9, depth), 31 * 2.0**-16, NUMPY_DTYPES[parse_dtype(dtype)])
    b = np.full((batches, depth, 17), 2.0**-16 * 4, a.dtype)
    a[..., 0], b[:, 0] = 4, 1
    a[0, 0, 5], a[0, 1, 5], a[0, 2, -1] = np.inf, np.nan, -np.inf
    expected = a.astype(np.float64) @ b.astype(np.float64) - 4
    got = devices.engine.evaluate("a @ b - 4", {"a": a, "b": b}, "gpu").astype(np.float64)
    np.testing.assert_allclose(got, expected, rtol=0, atol=4 * parse_dtype(dtype).epsilon / 4)
    assert got[1].min() > 0, "what follows the first run is kept"


@pytest.mark.parametrize(
    ("shape", "flips"),
    [
        *zip(SHAPES[:2], FLIPS[::3], strict=True),
        *(sweep(shape, flips) for shape in SHAPES[2:] for flips in FLIPS),
    ],
    ids=str,
)
def test_float32_of_high_precision_is_rounded_to_tf32(devices, shape, flips):
    (batch, rows, depth, columns), rng = shape, np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, (*batch, *x)).astype("f4") for x in [(rows, depth), (depth, columns)])
    inputs = {"a": a.mT.copy() if flips[0] else a, "b": b.mT.copy() if flips[1] else b}
    text = f"MatMul(a, b, transpose_a={flips[0]}, transpose_b={flips[1]})"
    got = devices.engine.evaluate(text, inputs, "gpu", precision="high")
    a, b = (np.round(x.astype(np.float64) * 1024) / 1024 for x in (a, b))
    np.testing.assert_allclose(got, a @ b, rtol=max(depth, 64) * 2.0**-23 * 3 / 4)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "is_weight"),
    [
        ((20, 32), (32, 256), True),
        sweep((2, 10, 37), (37, 257), True),
        sweep((256, 24), (24, 256), False),
        sweep((256, 24), (2, 24, 256), False),
        sweep((2, 256, 24), (2, 24, 256), False),
    ],
    ids=str,
)
def test_float32_of_medium_precision_is_rounded_to_bfloat16(devices, a_shape, b_shape, is_weight):
    a, b = small(a_shape, "float32"), small(b_shape, "float32", 1)
    # bfloat16 rounds these back to the whole numbers, and TF32 does not.
    inputs = {"a": a * np.float32(1 - 2**-10), "b": b * np.float32(1 - 2**-10)}
    model = Model(devices.engine, "a @ b", **({"b": inputs.pop("b")} if is_weight else {}))
    np.testing.assert_array_equal(model("gpu", "medium", **inputs), a @ b)


@pytest.mark.parametrize("channels", [sweep(3), sweep(8)])
def test_a_convolution_of_medium_precision_is_rounded_to_bfloat16(devices, channels):
    x, w = small((1, 4, 5, channels), "float32"), small((3, 3, channels, 256), "float32", 1)
    model = Model(devices.engine, 'Conv2D(x, w, strides=[1, 1], padding="SAME")', w=w)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    got = model("gpu", "medium", x=x * np.float32(1 - 2**-10))
    np.testing.assert_array_equal(got, np.einsum("nhwcij,ijco->nhwo", windows, w))


@pytest.mark.parametrize("other", ["float32", "float16"])
def test_by_default_float32_never_reaches_the_tensor_cores(other):
    plan = plan_for("a @ cast(b, to=float32)", a=("float32", (64, 64)), b=(other, (64, 64)))
    assert not re.search("mma|tf32", built(plan).ptx)


@pytest.mark.parametrize(
    "target",
    [x if x in ("sm_75", "sm_80", "sm_87", "sm_90", "sm_120") else sweep(x) for x in gpu_targets()],
)
def test_every_target_assembles_its_own_instructions(target):
    shape, is_ampere = (32, 32), capability(target) >= 80
    inputs = {"h": ("float16", shape), "b": ("bfloat16", shape), "i": ("int8", shape)}
    ptx = built(plan_for("h @ h, b @ b, i @ i", target, **inputs)).ptx
    expected = {"m16n8k16 f16", "m16n8k16 bf16", "m16n8k32 s8"}
    found = set(map(" ".join, re.findall(r"mma\.sync\.aligned\.(\w+)\.row\.col\.\w+\.(\w+)", ptx)))
    assert found == (expected if is_ampere else {"m16n8k8 f16", "m8n8k16 s8"})
    assert "ldmatrix" in ptx and ("cp.async" in ptx) == is_ampere


@pytest.mark.parametrize(
    "target", [sweep("sm_75"), "sm_80", *map(sweep, ["sm_86", "sm_90", "sm_120"])]
)
@pytest.mark.parametrize(
    ("dtype", "side"),
    [("float16", 2048), ("bfloat16", 4096), sweep("int8", 4096), sweep("float16", 4095)],
)
def test_large_tiles_do_not_spill(target, dtype, side):
    matrix = (dtype, (side, side))
    plan = plan_for("relu(a @ b + c)", target, a=matrix, b=matrix, c=(dtype, (side,)))
    assert spilled_bytes(built(plan).ptx, target) == [0] * len(plan.kernels)
