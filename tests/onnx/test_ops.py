"""What the node tests do not sample: older opsets, rarer attributes, and sizes that vary."""

import itertools

import numpy as np
import onnx
import pytest

from compiler.errors import LimitError, ProgramError
from compiler.frontend.onnx.ops import FIRST_OPSET, LAST_OPSET, ONNX_OPS
from compiler.request import Limits
from tests.onnx.graphs import assert_close, model_of, normal, random_inputs, read, reference

IMAGE = "(float[N, 4, H, W] x) => (y)"
MATRIX = "(float[N, W] x) => (y)"
SIZES = [{"N": 2, "H": 7, "W": 10}, {"N": 3, "H": 9, "W": 6}]


def ints(name, *numbers):
    return f"{name} = Constant<value = int64[{len(numbers)}] {{{str(numbers)[1:-1].strip(',')}}}>()"


def whole(name, number):
    return f"{name} = Constant<value = int64 {{{number}}}>()"


def scales(*numbers):
    return f"s = Constant<value = float[4] {{1, 1, {numbers[0]}, {numbers[1]}}}>()"


CASES = {
    "softmax flattens": (11, IMAGE, "y = Softmax<axis = 2>(x)"),
    "log-softmax flattens": (7, IMAGE, "y = LogSoftmax(x)"),
    "hardmax flattens": (11, IMAGE, "y = Hardmax<axis = -2>(x)"),
    "clip by attribute": (7, MATRIX, "y = Clip<min = -0.5>(x)"),
    "pad by attribute": (7, MATRIX, "y = Pad<pads = [1, 0, 0, -2], value = 3.0>(x)"),
    "reflect and crop": (7, MATRIX, 'y = Pad<pads = [0, 2, 0, -1], mode = "reflect">(x)'),
    "slice by attribute": (9, MATRIX, "y = Slice<starts = [-4], ends = [1000], axes = [1]>(x)"),
    "slice backwards": (
        13,
        MATRIX,
        f"{ints('a', -100, -2)} {ints('b', -200, 1 - 2**63)} {ints('c', 0, 1)} {ints('d', -1, -3)} "
        "y = Slice(x, a, b, c, d)",
    ),
    "split by attribute": (11, IMAGE, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
    "squeeze by attribute": (
        11,
        MATRIX,
        "a = Unsqueeze<axes = [-1, 0]>(x) y = Squeeze<axes = [0]>(a)",
    ),
    "top k by attribute": (9, IMAGE, "y, i = TopK<k = 2, axis = 1>(x)"),
    "dropout": (7, MATRIX, "y = Dropout<ratio = 0.3>(x)"),
    "reduce by attribute": (11, IMAGE, "y = ReduceLogSumExp<axes = [-1, 1], keepdims = 0>(x)"),
    "upsample": (7, IMAGE, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
    "upsample linearly": (9, IMAGE, f'{scales(2, 2.5)} y = Upsample<mode = "linear">(x, s)'),
    "resize 10": (10, IMAGE, f"{scales(0.6, 1.7)} y = Resize(x, s)"),
    "resize by 0.7": (13, IMAGE, f'{scales(2, 0.7)} y = Resize<mode = "linear">(x, "", s)'),
    "resize with antialias": (
        19,
        IMAGE,
        f'{scales(0.5, 0.4)} y = Resize<mode = "cubic", antialias = 1>(x, "", s)',
    ),
    "resize to a shape": (
        13,
        IMAGE,
        f'a = Shape(x) {ints("b", 0, 0, 4, -2)} c = Add(a, b) y = Resize<mode = "cubic", '
        'coordinate_transformation_mode = "align_corners">(x, "", "", c)',
    ),
    "same padding": (
        11,
        IMAGE,
        'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3], group = 2>(x, filter)',
    ),
    "transposed groups": (
        11,
        IMAGE,
        "y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 2, 1], dilations = [2, 1], "
        "output_padding = [1, 2]>(x, filter)",
    ),
    "average as PyTorch's": (
        19,
        IMAGE,
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 3], pads = [1, 1, 1, 1], "
        "ceil_mode = 1, count_include_pad = 1>(x)",
    ),
    "pool's indices": (
        12,
        "(float[N, 4, H, W] x) => (y, i)",
        "y, i = MaxPool<kernel_shape = [2, 3], pads = [1, 1, 0, 1], storage_order = 1, "
        "dilations = [2, 1]>(x)",
    ),
    "response norm": (13, IMAGE, "y = LRN<size = 3, alpha = 0.5>(x)"),
    "groups' scales": (18, IMAGE, "y = GroupNormalization<num_groups = 2>(x, pair, pair)"),
    "sizes as data": (
        13,
        MATRIX,
        f"a = Shape(x) {whole('b', -1)} c = Gather(a, b) d = Cast<to = 1>(c) e = Sqrt(d) "
        "y = Div(x, e)",
    ),
    "a fraction of a size": (
        15,
        MATRIX,
        "a = Shape(x) b = Cast<to = 1>(a) f = Constant<value = float {0.7}>() c = Mul(b, f) "
        f"d = Cast<to = 7>(c) {ints('e', 0, 0)} y = Slice(x, e, d)",
    ),
    "a shape's product": (
        13,
        IMAGE,
        f"a = Shape(x) {ints('b', 1)} {ints('c', 9)} d = Slice(a, b, c) e = ReduceProd(d) "
        f"{ints('f', -1)} g = Concat<axis = 0>(f, e) y = Reshape(x, g)",
    ),
    "if on a size": (
        15,
        MATRIX,
        f"a = Shape<end = 1>(x) {ints('b', 2)} c = Equal(a, b) y = If(c) <"
        "then_branch = t () => (float p) { p = Transpose(x) }, "
        "else_branch = e () => (float q) { q = Neg(x) }>",
    ),
    "if on data": (
        15,
        MATRIX,
        "a = ReduceMax<keepdims = 0>(x) b = Constant<value = float {1.9}>() c = Less(a, b) "
        "y = If(c) <then_branch = t () => (float p) { p = Abs(x) }, "
        "else_branch = e () => (float q) { q = Neg(x) }>",
    ),
    "loop over a size": (
        15,
        "(float[N, W] x) => (y, z)",
        'n = Size(x) y, z = Loop(n, "", x) <body = b (int64 i, bool c, s) => '
        "(bool d, t, u) { d = Identity(c) f = Cast<to = 1>(i) g = Cos(f) "
        "t = Add(s, g) u = ReduceMax<axes = [0]>(t) }>",
    ),
    "loop that grows": (
        15,
        MATRIX,
        f'{whole("n", 3)} y = Loop(n, "", x) <body = b (int64 i, bool c, float[?, ?] s) => '
        "(bool d, float[?, ?] t) { d = Identity(c) t = Concat<axis = 0>(s, x) }>",
    ),
    "loop that stops": (
        15,
        MATRIX,
        f"{whole('n', 2**63 - 1)} {whole('m', 3)} go = Constant<value = bool {{1}}>() "
        "y = Loop(n, go, x) <body = b (int64 i, bool c, float s) => (bool d, float t) "
        "{ d = Less(i, m) t = Add(s, s) }>",
    ),
    "scan backwards": (
        16,
        "(float[N, W] x, float[N] h) => (y, z)",
        "y, z = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1], "
        "scan_input_directions = [1], scan_output_directions = [1], body = b (float[N] s, "
        "float[N] e) => (float[N] t, float[N] u) { v = Tanh(s) t = Add(v, e) u = Neg(t) }>",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime_at_several_sizes(engine, name):
    opset, signature, body = CASES[name]
    weights = {"filter": normal(4, 2, 3, 2), "pair": normal(2)}
    proto = model_of(f"{signature} {{ {body} }}", opset, **weights)
    model = engine.load(proto)
    for inputs in (random_inputs(proto, sizes) for sizes in SIZES):
        assert_close(model(inputs), reference(proto, inputs))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("op", "gates", "more"),
    [
        ("RNN", 1, 'activations = ["LeakyRelu", "Softsign"], activation_alpha = [0.3]'),
        ("GRU", 3, "linear_before_reset = 1"),
        ("GRU", 3, "clip = 0.4"),
        ("LSTM", 4, "input_forget = 1"),
        ("LSTM", 4, "clip = 0.7"),
    ],
)
def test_recurrent_layers_both_ways_over_uneven_lengths(engine, op, gates, more):
    proto = model_of(
        f"(float[T, 3, 4] x, int32[3] lengths, float[2, 3, 5] h) => (y, z) {{ y, z = {op}"
        f'<hidden_size = 5, direction = "bidirectional", {more}>(x, w, r, b, lengths, h) }}',
        14,
        w=normal(2, 5 * gates, 4, scale=0.5),
        r=normal(2, 5 * gates, 5, scale=0.5),
        b=normal(2, 10 * gates),
    )
    inputs = random_inputs(proto, {"T": 6}) | {"lengths": np.int32([6, 1, 4])}
    assert_close(engine.load(proto)(inputs), reference(proto, inputs))


def attention_with_a_mask(keys, opset):
    return model_of(
        f"(float[1, 1, 2, 4] q, float[1, 1, 3, 4] k, float[1, 1, 3, 5] v, float[2, {keys}] m) "
        "=> (y) { y = Attention(q, k, v, m) }",
        opset,
    )


def test_opset_23_broadcasts_an_attention_mask_along_the_keys(engine):
    inputs = random_inputs(attention_with_a_mask(1, 23), {})
    expected = reference(attention_with_a_mask(3, 23), inputs | {"m": inputs["m"].repeat(3, 1)})
    assert_close(engine.load(attention_with_a_mask(1, 23))(inputs), expected)


@pytest.mark.parametrize("opset", [23, 24])
def test_an_attention_mask_with_more_keys_than_there_are_is_refused(opset):
    with pytest.raises(ProgramError, match="broadcast"):
        read(attention_with_a_mask(5, opset))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_kernel_shape_that_contradicts_the_weights_is_refused(op):
    text = f"(float[1, 1, 4] x, float[1, 1, 2] w) => (y) {{ y = {op}<kernel_shape = [3]>(x, w) }}"
    with pytest.raises(ProgramError, match="kernel_shape"):
        read(model_of(text))


def test_a_bias_cannot_enlarge_a_gemm():
    text = "(float[1, 2] a, float[2, 2] b, float[3, 2] c) => (y) { y = Gemm(a, b, c) }"
    with pytest.raises(ProgramError, match="must broadcast"):
        read(model_of(text))


def test_an_empty_threshold_of_a_suppression_is_left_out(engine):
    proto = model_of(
        "(float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[?, 3] y) "
        "{ y = NonMaxSuppression(boxes, scores, most, overlap) }",
        most=np.int64([5]),
        overlap=np.float32([]),
    )
    boxes = np.float32([[[0, 0, 2, 2], [1, 1, 3, 3], [5, 5, 6, 6]]])
    kept = engine.load(proto)({"boxes": boxes, "scores": np.float32([[[0.5, 0.6, 0.1]]])})
    assert kept.tolist() == [[0, 0, 1], [0, 0, 2]]


def test_a_long_fourier_transform_is_split(engine):
    x = normal(2, 4 * 67 * 3, 2)
    y = np.fft.fft(x.astype(np.float64) @ [1, 1j])
    model = engine.load(model_of("(float[N, L, 2] x) => (y) { y = DFT(x) }"))
    assert_close(model(x), [np.stack([y.real, y.imag], -1).astype(np.float32)], 1e-7)


@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("shape", ["N, L, 1", "2, 0, 2"])
def test_a_fourier_transform_of_no_samples_is_empty(engine, inverse, shape):
    proto = model_of(f"(float[{shape}] x) => (y) {{ y = DFT<inverse = {inverse}>(x) }}")
    inputs = {"x": normal(2, 0, int(shape[-1]))}
    assert_close(engine.load(proto)(inputs), reference(proto, inputs))


def test_a_fourier_transform_to_a_length_of_zero_is_refused():
    with pytest.raises(ProgramError, match="a length of at least 1, not 0"):
        read(model_of("(float[2, 4, 2] x) => (y) { y = DFT(x, n) }", n=np.int64(0)))


def joining(axis):
    return model_of(f"(float[A, B] a, float[C, D] b) => (y) {{ y = Concat<axis = {axis}>(a, b) }}")


@pytest.mark.parametrize(
    ("axis", "empty"), [(0, (0, 4)), (0, (0, 5)), (1, (0, 0)), (-1, (2, 0))], ids=str
)
def test_a_part_that_is_empty_along_the_axis_joins_any_other(engine, axis, empty):
    model = engine.load(joining(axis))
    for a, b in itertools.permutations([normal(*empty), normal(3, 4)]):
        assert_close(model(a, b), reference(joining(axis), {"a": a, "b": b}))


def test_a_part_that_is_empty_across_the_axis_has_nothing_to_fill_its_place(engine):
    with pytest.raises(ProgramError, match=r"cannot join shapes \[0, 4\] and \[3, 4\]"):
        engine.load(joining(1))(normal(0, 4), normal(3, 4))


def test_sizes_that_are_equal_only_because_the_graph_needs_it(engine):
    """Files often leave a fixed size free, or give one size two names."""
    proto = model_of(
        "(float[N, K] x, float[M, L] z, float[T, ?] m) => (float[20, ?] y) { a = MatMul(x, w) "
        "b = MatMul(z, w) c = Concat<axis = 0>(a, b) d = Transpose(c) y = MatMul(d, m) }",
        w=normal(3, 20),
    )
    model = engine.load(proto)
    for rows, more in ((2, 5), (4, 3)):
        inputs = {"x": normal(rows, 3), "z": normal(more, 3), "m": normal(rows + more, 6)}
        assert_close(model(inputs), reference(proto, inputs))


def test_local_functions_with_attributes(engine):
    proto = model_of(
        "(float[N, W] x) => (y) { a = local.Leak<slope = 0.5>(x) y = local.Leak<slope = 3.0>(a) }",
        functions='<domain: "local", opset_import: ["" : 21]> Leak<slope>(p) => (q) '
        "{ t = LeakyRelu<alpha: float = @slope>(p) q = Mish(t) }",
    )
    inputs = random_inputs(proto, SIZES[0])
    assert_close(engine.load(proto)(inputs), reference(proto, inputs))


def test_nodes_may_come_in_any_order_and_unused_ones_may_be_anything(engine):
    text = "(float[2] x) => (y) { y = Neg(a) unused = NonZero(x) a = Abs(x) }"
    assert engine.load(model_of(text))([1, -2]).tolist() == [-1, -2]


def test_an_input_that_decides_a_shape_is_read_on_each_call(engine):
    model = engine.load(model_of("(float[6] x, int64[2] s) => (float[?, ?] y) {y = Reshape(x, s)}"))
    for shape in ([2, 3], [3, -1], [2, 3]):
        assert_close(model(normal(6), shape), [normal(6).reshape(shape)])
    with pytest.raises(ProgramError, match=r"Reshape node with .*: cannot reshape \[6\]"):
        model(normal(6), [4, 2])


def test_a_repeated_call_notices_that_a_deciding_input_has_changed(engine):
    text = "(float[6] x, int64[2] s) => (float[?, ?] y) {z = Add(x, w) y = Reshape(z, s)}"
    model, shape = engine.load(model_of(text, w=normal(6))), np.empty(2, np.int64)
    for shape[:] in ([2, 3], [2, 3], [2, 3], [3, 2], [3, 2], [2, 3]):
        assert_close(model(normal(6), shape), [2 * normal(6).reshape(shape)])


def test_an_index_out_of_range_is_an_error(engine):
    text = "(int64[N] ids) => (y) { y = Gather(table, ids) }"
    model = engine.load(model_of(text, table=normal(20, 3)))
    assert_close(model([19, -20]), [normal(20, 3)[[19, 0]]])
    with pytest.raises(ProgramError, match="out of range"):
        model([3, 20])


def test_a_shape_may_depend_on_computed_values(engine):
    text = "(float[5000] x) => (y) { a = ArgMax(x) y = ConstantOfShape(a) }"
    model = engine.load(model_of(text))
    assert model.outputs["y"].shape == (None,)
    assert model(np.eye(1, 5000, 77, np.float32)[0]).shape == (77,)


def test_a_loop_that_grows_for_ever_is_refused():
    text = (
        '(float[2] x) => (y) { go = Constant<value = bool {1}>() y = Loop("", go, x) '
        "<body = b (int64 i, bool c, float s) => (bool c, float t) {t = Concat<axis = 0>(s, x)}> }"
    )
    with pytest.raises(LimitError, match="over the limit of 100 ops"):
        read(model_of(text), Limits(expression_ops=100))


def test_every_attribute_of_every_opset_has_a_parameter():
    """Those that take any keyword pass them on to a function that names them."""
    for name, opset in itertools.product(ONNX_OPS, range(FIRST_OPSET, LAST_OPSET + 1)):
        parameters = ONNX_OPS[name].parameters
        if onnx.defs.has(name, opset) and parameters.isdisjoint(("sliding", "attrs", "_unused")):
            assert set(onnx.defs.get_schema(name, opset).attributes) <= parameters, (name, opset)
