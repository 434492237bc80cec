"""Static int8 graphs, against their meaning in floats as ONNX Runtime computes it unoptimised."""

import functools
import platform

import numpy as np
import pytest

from compiler import pipeline
from compiler.backends.cpu.backend import CpuBackend
from compiler.backends.cpu.processor import Processor, detect
from compiler.request import HOST, Operand, Request
from service.devices.buffers import pool
from service.engine import Engine
from tests.compiler.plans import object_files, use_backend
from tests.compiler.test_hosts import LIBRARY_CALLS
from tests.export.libraries import OK, Library, make, needs_compiler, unpacked
from tests.onnx.graphs import LIMITS, assert_close, read, reference
from tests.onnx.quantised_graphs import Network, assert_rounds_alike
from tests.programs.fences import fenced

STYLES = {
    "u8s8": {},
    "s8s8": {"activations": "int8", "per_channel": False},
    "u8u8": {"weights": "uint8", "symmetric": False},
    "s8u8": {"activations": "int8", "weights": "uint8", "per_channel": False, "symmetric": False},
    "trained": {"trained": True},
}
SAME = {"pads": [1, 1, 1, 1]}
AVX2 = "+avx2,+fma,+f16c,+bmi2"


def residual_network(net):
    """A stem, a pool, and two residual blocks, of which one has a strided shortcut."""
    x = net.input(2, 3, 13, 11, named=[0])
    x = net.requantised(net.node("Relu", net.conv(x, 16, (5, 5), strides=[2, 1], pads=[2] * 4)))
    x = net.requantised(net.node("MaxPool", x, kernel_shape=[3, 3], **SAME), net.scales[x])
    y = net.requantised(net.conv(x, 16, (3, 3), **SAME))
    x = net.requantised(net.node("Relu", net.node("Add", x, y)))
    y = net.requantised(net.conv(x, 24, (3, 3), strides=[2, 2], **SAME))
    shortcut = net.requantised(net.conv(x, 24, (1, 1), strides=[2, 2]))
    return net.requantised(net.node("Add", shortcut, y))


def mobile_network(net):
    """An inverted residual block with SiLU and squeeze-and-excite, then a classifier."""
    x = net.input(1, 8, 8, 8)
    y = net.node("Clip", net.conv(x, 40, (1, 1)), np.float32(0), np.float32(6))
    y = net.requantised(net.conv(net.requantised(y), 40, (3, 3), group=40, **SAME))
    y = net.requantised(net.node("Mul", y, net.requantised(net.node("Sigmoid", y))))
    gate = net.requantised(net.conv(net.requantised(net.node("GlobalAveragePool", y)), 10, (1, 1)))
    gate = net.node("HardSigmoid", net.requantised(net.conv(gate, 40, (1, 1))), alpha=0.25)
    y = net.requantised(net.node("Mul", y, net.requantised(gate)))
    y = net.requantised(net.node("Add", x, net.requantised(net.conv(y, 8, (1, 1)))))
    w, scale = net.weight(11, 512)
    return net.node("Gemm", net.node("Flatten", y), w, net.bias(y, scale, 11), transB=1)


def u_network(net):
    x = net.requantised(net.conv(net.input(1, 4, 6, 8), 8, (3, 3), **SAME))
    y = net.requantised(net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), net.scales[x])
    y = net.requantised(net.conv(y, 12, (2, 2), op="ConvTranspose", strides=[2, 2]))
    y = net.requantised(net.node("Concat", x, y, axis=1))
    y = net.requantised(net.node("Pad", y, np.array([0, 0, 1, 0, 0, 0, 1, 2])), net.scales[y])
    return net.requantised(net.conv(y, 2, (3, 3)))


def encoder(net):
    """Products with weights, and between activations, with heads split off by moves."""
    x = net.input(2, 9, 16, named=[0, 1])

    def heads(order):
        y = net.node("Reshape", net.requantised(net.matmul(x, 16)), np.array([0, 0, 2, 8]))
        return net.node("Transpose", y, perm=order)

    scores = net.requantised(net.node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])))
    y = net.requantised(net.node("MatMul", scores, heads([0, 2, 1, 3])))
    moved = net.node("Transpose", y, perm=[0, 2, 1, 3])
    y = net.requantised(net.node("Reshape", moved, np.array([0, 0, 16])), net.scales[y])
    return net.requantised(net.node("Add", x, net.requantised(net.matmul(y, 16))))


def grouped_network(net):
    """Groups that fill more than a register, and groups that share one."""
    x = net.requantised(net.conv(net.input(1, 48, 5, 6), 48, (3, 3), group=2, **SAME))
    return net.requantised(net.conv(x, 48, (3, 2), group=6, strides=[2, 1]))


NETWORKS = [grouped_network, residual_network, mobile_network, u_network, encoder]
CASES = {f"{build.__name__}-{style}": (build, style) for style in STYLES for build in NETWORKS}


def with_quick(cases, *quick):
    """Only the quick cases run by default."""
    return [pytest.param(x, marks=[pytest.mark.sweep] * (x not in quick)) for x in cases]


def check_network(engine, case, device="cpu"):
    build, style = CASES[case]
    net = Network(0, **STYLES[style])
    model = net.model(build(net))
    (expected,) = reference(model, net.inputs)
    assert len(np.unique(expected)) > 9
    np.testing.assert_array_equal(engine.load(model)(net.inputs, device=device), expected)


@pytest.mark.parametrize(
    "case",
    with_quick(
        CASES, "grouped_network-u8s8", "mobile_network-s8s8", "u_network-trained", "encoder-u8u8"
    ),
)
def test_with_scales_that_round_nothing_a_network_is_exact(engine, case):
    check_network(engine, case)


@pytest.mark.parametrize("case", with_quick(CASES, "grouped_network-u8s8"))
def test_a_network_is_exact_on_the_gpu(gpu_engine, case):
    check_network(gpu_engine, case, "gpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize("case", with_quick(CASES, "grouped_network-s8s8"))
def test_a_network_is_exact_with_avx2(monkeypatch, case):
    use_backend(monkeypatch, CpuBackend(Processor.of(detect().triple, "x86-64-v3", AVX2)))
    check_network(Engine(), case)


@pytest.mark.sweep
@pytest.mark.parametrize("added", ["avxvnni", "avx512f avx512bw avx512dq avx512vl"])
@pytest.mark.parametrize("build", NETWORKS)
def test_a_network_is_exact_with_other_instructions(monkeypatch, build, added):
    features = [f"+{name}" for name in added.split()]
    if not set(features) <= set(detect().features.split(",")):
        pytest.skip(f"needs {added}")
    processor = Processor.of(detect().triple, "x86-64-v3", ",".join([AVX2, *features]))
    use_backend(monkeypatch, CpuBackend(processor))
    check_network(Engine(), f"{build.__name__}-u8s8")


@pytest.mark.sweep
@pytest.mark.parametrize("build", NETWORKS)
def test_a_network_compiles_for_aarch64(monkeypatch, build):
    use_backend(monkeypatch, CpuBackend(Processor.of("aarch64-unknown-linux-gnu", "generic", "")))
    net = Network(0)
    binary = b"".join(object_files(plan_of(net, build(net))))
    assert binary and not any(prefix in binary for prefix in LIBRARY_CALLS)


def random_layer(net):
    rng = net.rng
    channels, results = (int(rng.choice([1, 3, 4, 7, 16, 24, 33, 72, 80, 130])) for _ in range(2))
    if rng.random() < 0.2:
        return net.matmul(
            net.input(*rng.integers(1, 12, rng.integers(1, 3)).tolist(), channels), results
        )
    rank, kind = rng.choice([1, 2, 2, 2, 3]), rng.choice(["dense", "depthwise", "groups", "up"])
    window = rng.choice([[1, 3, 9], [1, 2, 3, 3, 5, 7], [1, 2, 3]][rank - 1], rank)
    strides, dilations = rng.choice([1, 1, 2, 3], rank), rng.choice([1, 1, 1, 2], rank)
    reach, pads = (window - 1) * dilations + 1, rng.integers(0, (window + 1) // 2, (2, rank))
    sizes = reach + rng.integers(0, [90, 17, 4][rank - 1], rank)
    group = {"depthwise": channels, "groups": int(rng.choice([2, 3, 4, 6]))}.get(kind, 1)
    if kind == "groups":
        channels, results = (group * int(rng.choice([3, 4, 4, 8, 8, 12, 16, 24])) for _ in range(2))
    results = channels if kind == "depthwise" else results
    x = net.input(int(rng.integers(1, 3)), channels, *sizes.tolist(), named=[0][: rng.integers(2)])
    attrs = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
    attrs = {name: numbers.tolist() for name, numbers in attrs.items()}
    op = "ConvTranspose" if kind == "up" else "Conv"
    y = net.conv(x, results, window.tolist(), group, op, **attrs)
    return net.node("Relu", y) if rng.random() < 0.3 else y


@pytest.mark.parametrize("seed", with_quick(range(200), 3))
def test_a_random_layer_differs_only_near_ties(engine, seed):
    net = Network(seed, exact=False, **[*STYLES.values()][seed % len(STYLES)])
    real = random_layer(net)
    scale, zero = net.parameters(real)
    found = engine.load(net.model(net.node("QuantizeLinear", real, scale, zero)))(net.inputs)
    assert_rounds_alike(found, *net.values(real), scale, zero)


def plan_of(net, output):
    model = read(net.model(output))
    weights = [Operand(name, x.dtype.name, x.shape) for name, x in model.weights.items()]
    inputs = [Operand(name, "float32", x.shape) for name, x in net.inputs.items()]
    operands = (*inputs, *(x._replace(constant=True) for x in weights))
    return pipeline.plan(Request(model.program, operands), HOST, LIMITS)


@pytest.mark.parametrize("style", with_quick(["s8s8", "trained"], "trained"))
def test_equal_layers_share_a_kernel_and_pass_no_floats(style):
    net = Network(1, exact=False, **STYLES[style])
    x = net.requantised(net.conv(net.input(1, 32, 10, 10), 32, (1, 1)))
    for n in range(1, 13, 2):
        first, second = ((np.float32(0.01 * k), net.activations.type(k)) for k in (n, n + 1))
        y = net.requantised(net.conv(x, 32, (1, 1)), first)
        x = net.requantised(net.node("Add", x, y), second)
    plan = plan_of(net, x)
    assert len(plan.launches) <= 9 and len({x.entry for x in plan.launches}) <= 5
    # An x86 processor without VNNI multiplies pairs of int16, so a product's input is that wide.
    itemsize = 2 if detect().is_x86 and not detect().has_vnni else 1
    assert max(plan.scratch_bytes) < 2 * itemsize * 32 * 10 * 10


@pytest.mark.parametrize("pads", with_quick([0, 1], 0))
def test_a_first_convolution_copies_no_windows(pads):
    net = Network(1)
    y = net.conv(net.input(1, 3, 40, 40), 8, (5, 5), pads=[pads] * 4)
    assert max(plan_of(net, net.requantised(y)).scratch_bytes) < 2 * 8 * 40 * 40


def test_a_sum_that_would_overflow_int32_is_right(engine):
    net, depth = Network(0), 70_000
    x = net.input(2, depth)
    net.inputs = {name: np.full_like(array, 9) for name, array in net.inputs.items()}
    w = net.node("DequantizeLinear", np.full((depth, 3), -128, np.int8), np.float32(1))
    x = net.requantised(x, (np.float32(2**-10), np.uint8(0)))
    found = engine.load(net.model(net.node("MatMul", x, w)))(net.inputs)
    np.testing.assert_allclose(found, np.full((2, 3), depth * 255 * -128 / 1024), 1e-5)


@pytest.mark.parametrize("scale", with_quick([-0.25, 2.0**-70, 2.0**70], -0.25))
def test_an_unusual_scale_keeps_its_meaning(engine, scale):
    net = Network(2)
    x = net.node("Mul", net.input(1, 8, 6, 6), np.float32(40 * abs(scale)))
    x = net.requantised(x, (np.float32(scale), np.uint8(99)))
    y = net.node("Relu", net.node("MaxPool", x, kernel_shape=[2, 2]))
    model = net.model(net.requantised(y, net.scales[x]))
    np.testing.assert_array_equal(engine.load(model)(net.inputs), *reference(model, net.inputs))


@pytest.mark.parametrize("seed", with_quick(range(60), 1))
def test_a_depthwise_convolution_is_exact(monkeypatch, seed):
    """On odd seeds, as on a processor that cannot permute bytes. No access may pass a buffer."""
    processor = detect()
    if seed % 2:
        processor = processor._replace(
            features=processor.features.replace("+avx512vbmi", "-avx512vbmi")
        )
    use_backend(monkeypatch, CpuBackend(processor))
    monkeypatch.setattr(pool, "allocate", functools.partial(fenced, at_end=seed % 4 < 2))
    net = Network(seed, ["uint8", "int8"][seed % 3 == 0])
    window, strides = (
        net.rng.choice([1, 2, 3, 3, 3, 4, 5, 5, 7, 9], 2),
        net.rng.choice([1, 1, 2, 3], 2),
    )
    pads = net.rng.integers(0, window + 1, (2, 2))
    positions = net.rng.choice([1, 2, 7, 9, 14, 33], 2)
    sizes = np.maximum(1, (positions - 1) * strides + window - pads.sum(0))
    sizes = np.maximum(sizes, window - pads.sum(0)).tolist()
    channels = int(net.rng.choice([8, 16, 24, 70, 144]))
    x = net.input(1 + seed % 2, channels, *sizes, named=[0, 2, 3] if seed % 4 == 3 else [])
    attrs = {"strides": strides.tolist(), "pads": pads.ravel().tolist()}
    model = net.model(net.requantised(net.conv(x, channels, window.tolist(), channels, **attrs)))
    np.testing.assert_array_equal(Engine().load(model)(net.inputs), *reference(model, net.inputs))


@pytest.mark.sweep
def test_an_encoder_is_exact_at_any_length(engine):
    net = Network(0)
    proto = net.model(encoder(net))
    model, (name,) = engine.load(proto), net.inputs
    for shape in [(2, 9), (3, 12), (2, 70), (1, 1), (1, 3), (2, 64), (4, 5)]:
        inputs = {name: net.rng.normal(0, 1, (*shape, 16)).astype(np.float32)}
        np.testing.assert_array_equal(model(inputs), *reference(proto, inputs))


@pytest.mark.parametrize("columns", with_quick([300, 21], 300))
def test_a_softmax_between_products_differs_only_near_ties(engine, columns):
    net = Network(3, exact=False)
    real = net.node("Softmax", net.input(2, 5, columns))
    scale, zero = net.parameters(real)
    weights = net.node("QuantizeLinear", real, scale, zero)
    values = net.input(2, columns, 8)
    y = net.node("MatMul", net.node("DequantizeLinear", weights, scale, zero), values)
    steps, product = engine.load(net.model(weights, y))(net.inputs)
    exact, right = net.values(real, values)
    assert_rounds_alike(steps, exact, scale, zero)
    np.testing.assert_allclose(product, (steps - np.float64(zero)) * scale @ right, 1e-5, 1e-6)


@pytest.mark.parametrize("op", with_quick(["Add", "HardSwish", "Mul", "Elu"], "Add"))
def test_a_function_of_one_byte_keeps_its_ties(engine, op):
    """Adding 1 in steps of 2/255 puts every result half way between two steps."""
    net = Network(4, "int8", exact=False)
    x = net.requantised(net.input(3, 700), (np.float32(2 / 255), np.int8(0)))
    y = net.node(op, x, *{"Add": [np.float32(1)], "Mul": [np.float32(0.5)]}.get(op, []))
    model = net.model(net.requantised(y, (np.float32(2 / 255), np.int8(-99))))
    np.testing.assert_array_equal(engine.load(model)(net.inputs), *reference(model, net.inputs))


def whole(*numbers):
    return np.array(numbers, np.int64)


MOVES = {
    "slice": lambda net, x: net.node(
        "Slice", x, whole(9, 1), whole(0, 8), whole(1, 3), whole(-2, 1)
    ),
    "expand": lambda net, x: net.node("Expand", x, whole(2, 1, 1, 1)),
    "tile": lambda net, x: net.node("Tile", x, whole(1, 2, 1, 2)),
    "resize": lambda net, x: net.node("Resize", x, "", np.float32([1, 1, 2, 1.5])),
    "reflect": lambda net, x: net.node("Pad", x, whole(0, 0, 1, 2, 0, 0, 2, 1), mode="reflect"),
    "fill": lambda net, x: net.node("Pad", x, whole(0, 0, 1, 2, 0, 0, 2, 1), np.float32(0.5)),
    "gather": lambda net, x: net.node("Gather", x, whole(3, -1, 0, 5, 5, 2), axis=1),
    "squeeze": lambda net, x: net.node("Unsqueeze", net.node("Squeeze", x), whole(0)),
    "transpose": lambda net, x: net.node("Transpose", x),
    "depth to space": lambda net, x: net.node("DepthToSpace", x, blocksize=2),
}


@pytest.mark.parametrize("move", with_quick(MOVES, "slice"))
def test_bytes_are_followed_through_a_move(engine, move):
    net = Network(5, "int8")
    x = net.requantised(net.conv(net.input(1, 4, 8, 9), 16, (1, 1)))
    moved = MOVES[move](net, x)
    net.scales[moved] = net.scales[x]
    outputs = net.requantised(moved, net.scales[x]), net.conv(moved, 8, (1, 1))
    for found, expected in zip(
        engine.load(net.model(*outputs))(net.inputs), net.values(*outputs), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("heads", with_quick([(2, 3), ()]))
def test_attention_whose_weights_stay_floats(engine, heads):
    net = Network(6)
    q, k, v = net.input(*heads, 40, 16), net.input(*heads, 16, 40), net.input(*heads, 40, 16)
    scores = net.requantised(net.node("MatMul", q, k))
    model = net.model(net.node("MatMul", net.node("Softmax", scores), v))
    assert_close(engine.load(model)(net.inputs), reference(model, net.inputs))


@pytest.mark.sweep
@needs_compiler
@pytest.mark.parametrize("build", [residual_network, encoder])
def test_an_exported_network_is_exact(engine, tmp_path, build):
    net = Network(0)
    proto, (x,) = net.model(build(net)), net.inputs.values()
    folder = unpacked(engine.export(engine.load(proto), name="network"), tmp_path / "out")
    make(folder)
    (expected,) = reference(proto, net.inputs)
    found, sizes = np.empty_like(expected), x.shape[: 1 + (build is encoder)]
    with Library(folder, "network") as library:
        assert library.run(library.handle, [x, found], list(sizes)) == OK
    np.testing.assert_array_equal(found, expected)
