"""Modules that JAX does not write, against XLA or against what the specification says."""

import ml_dtypes
import numpy as np
import pytest

from compiler.errors import ProgramError
from tests.programs.tensors import few_values, tensor
from tests.stablehlo.modules import assert_close, run, run_in_xla

pytestmark = pytest.mark.xla

F32, I32, I1 = "tensor<f32>", "tensor<i32>", "tensor<i1>"


def module(parameters, results, body):
    """The parameters are %x0, %x1 and so on, and the body's %y holds every result."""
    named = ", ".join(f"%x{at}: {type}" for at, type in enumerate(parameters))
    returned, types = ", ".join(f"%y#{at}" for at in range(len(results))), ", ".join(results)
    return f"func.func @main({named}) -> ({types}) {{\n{body}\nreturn {returned} : {types}\n}}"


def one_op(name, parameters, results, rest):
    operands = ", ".join(f"%x{at}" for at in range(len(parameters)))
    signature = f"({', '.join(parameters)}) -> ({', '.join(results)})"
    line = f'%y:{len(results)} = "stablehlo.{name}"({operands}) {rest} : {signature}'
    return module(parameters, results, line)


def agree(text, *arrays):
    assert_close(run(text, *arrays), run_in_xla(text, *arrays))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_half_is_rounded_after_each_op(name, dtype):
    type = f"tensor<99x{name}>"
    body = f"%s = stablehlo.add %x0, %x1 : {type}\n%y = stablehlo.subtract %s, %x0 : {type}"
    x, y = dtype(100) * tensor((99,), np.dtype(dtype).name), tensor((99,), np.dtype(dtype).name, 1)
    (got,) = run(module([type] * 2, [type], body), x, y)
    assert got.tolist() == ((x + y) - x).tolist() != y.tolist()


@pytest.mark.parametrize("size", [1, 13])
def test_a_comparator_that_compares_no_keys(size):
    values, tags = f"tensor<{size}x3xi32>", f"tensor<{size}x3xf32>"
    region = f"""({{^bb0(%a: {I32}, %b: {I32}, %c: {F32}, %d: {F32}):
      %zero = stablehlo.constant dense<0> : {I32}
      %gap = stablehlo.subtract %a, %b : {I32}
      %r = stablehlo.compare GT, %gap, %zero : ({I32}, {I32}) -> {I1}
      stablehlo.return %r : {I1}}}) {{dimension = 0 : i64, is_stable = true}}"""
    arrays = few_values([-2, 0, 1, 5], (size, 3), "int32"), tensor((size, 3), "float32")
    agree(one_op("sort", [values, tags], [values, tags], region), *arrays)


@pytest.mark.parametrize("size", [0, 1, 11])
def test_a_reduction_keeps_its_terms_in_order(size):
    """It finds the last term that is not 0."""
    region = f"""({{^bb0(%a: {I32}, %b: {I32}):
      %keeps = stablehlo.convert %b : ({I32}) -> {I1}
      %r = stablehlo.select %keeps, %b, %a : {I1}, {I32}
      stablehlo.return %r : {I32}}}) {{dimensions = array<i64: 2, 0>}}"""
    text = one_op("reduce", [f"tensor<{size}x5x2xi32>", I32], ["tensor<5xi32>"], region)
    x = few_values([0, 0, 0, 1, 2, 3], (size, 5, 2), "int32")
    expected = [[0, *filter(None, x[:, column].flat)][-1] for column in range(5)]
    assert run(text, x, np.int32(0))[0].tolist() == expected


_ADD = f"""({{^bb0(%a: {F32}, %b: {F32}):
  %r = stablehlo.add %a, %b : {F32}
  stablehlo.return %r : {F32}}})"""


@pytest.mark.parametrize("padding", [(9, 0), (0, 9), (3, 0), (0, 4), (12, 0)])
def test_windows_that_all_reach_one_end(padding):
    edges = f"dense<[{[*padding]}]> : tensor<1x2xi64>"
    rest = f"{_ADD} {{window_dimensions = array<i64: 9>, padding = {edges}}}"
    text = one_op("reduce_window", ["tensor<8xf32>", F32], [f"tensor<{sum(padding)}xf32>"], rest)
    agree(text, tensor((8,), "float32"), np.float32(0))


@pytest.mark.parametrize(("name", "dtype"), [("i8", "int8"), ("i64", "int64"), ("ui64", "uint64")])
def test_a_gather_clamps_and_a_scatter_drops_the_whole_window(name, dtype):
    limits = np.iinfo(dtype)
    starts = np.array([limits.min, -1 if limits.min else 0, 2, 4, limits.max], dtype)
    x, rows = np.arange(6, dtype=np.float32), tensor((5, 3), "float32")
    vector, index, matrix = "tensor<6xf32>", f"tensor<5x{name}>", "tensor<5x3xf32>"
    numbers = "offset_dims = [1], start_index_map = [0], index_vector_dim = 1"
    rest = f"{{dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = array<i64: 3>}}"
    (got,) = run(one_op("gather", [vector, index], [matrix], rest), x, starts)
    assert got.tolist() == [x[min(max(at, 0), 3) :][:3].tolist() for at in starts.tolist()]
    numbers = "update_window_dims = [1], scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
    rest = f"{_ADD} {{scatter_dimension_numbers = #stablehlo.scatter<{numbers}>}}"
    (got,) = run(one_op("scatter", [vector, index, matrix], [vector], rest), x, starts, rows)
    for start, row in zip(starts.tolist(), rows, strict=True):
        if 0 <= start <= 3:
            x[start : start + 3] += row
    assert got.tolist() == x.tolist()


@pytest.mark.parametrize(
    ("algorithm", "length", "bits"),
    [
        ("PHILOX", 3, "3x7xui32"),
        ("THREE_FRY", 2, "3x7xui32"),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                *(("PHILOX", 3, bits) for bits in ("5xui64", "9xui8", "9xui16", "ui32")),
                *(("THREE_FRY", 2, bits) for bits in ("5xui64", "3x4x6xui32", "ui32")),
                ("DEFAULT", 2, "6xui32"),
            ]
        ),
    ],
)
def test_random_bits_are_xlas(algorithm, length, bits):
    state, rest = (
        f"tensor<{length}xui64>",
        f"{{rng_algorithm = #stablehlo<rng_algorithm {algorithm}>}}",
    )
    text = one_op("rng_bit_generator", [state], [state, f"tensor<{bits}>"], rest)
    agree(text, np.array([0x123456789ABCDEF, 2**64 - 2, 77][:length], np.uint64))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "operands", "results"),
    [("inference", "xvvvv", "x"), ("training", "xvv", "xvv"), ("grad", "xvvvx", "xvv")],
)
def test_batch_normalisation(name, operands, results):
    types = {"x": "tensor<4x3x5xf32>", "v": "tensor<3xf32>"}
    rest = "{epsilon = 0.01 : f32, feature_index = 1 : i64}"
    text = one_op(f"batch_norm_{name}", *([types[x] for x in y] for y in (operands, results)), rest)
    shapes = [(4, 3, 5) if kind == "x" else (3,) for kind in operands]
    agree(text, *(abs(tensor(shape, "float32", seed)) for seed, shape in enumerate(shapes)))


def test_tuples_maps_and_branches():
    vector, pair = "tensor<4xf32>", f"tuple<tensor<4xf32>, {I1}>"
    body = f"""%t = stablehlo.tuple %x0, %x1 : {pair}
      %p = stablehlo.get_tuple_element %t[1] : ({pair}) -> {I1}
      %y = "stablehlo.if"(%p) ({{
        %m = "stablehlo.map"(%x0, %x0) {_ADD} {{dimensions = array<i64: 0>}}
          : ({vector}, {vector}) -> {vector}
        stablehlo.return %m : {vector}
      }}, {{stablehlo.return %x0 : {vector}}}) : ({I1}) -> {vector}"""
    for truth in (False, True):
        agree(module([vector, I1], [vector], body), tensor((4,), "float32"), np.bool_(truth))


def test_a_loop_keeps_its_shapes():
    vector = "tensor<?xf32>"
    body = f"""%zero = stablehlo.constant dense<0> : {I32}
      %one = stablehlo.constant dense<1> : {I32}
      %y:2 = stablehlo.while(%x = %x0, %i = %zero) : {vector}, {I32} cond {{
        %more = stablehlo.compare LE, %i, %one : ({I32}, {I32}) -> {I1}
        stablehlo.return %more : {I1}
      }} do {{
        %next = stablehlo.add %i, %one : {I32}
        %longer = stablehlo.concatenate %x, %x, dim = 0 : ({vector}, {vector}) -> {vector}
        stablehlo.return %longer, %next : {vector}, {I32}
      }}"""
    with pytest.raises(ProgramError, match="state must keep its type"):
        run(module([vector], [vector], body), tensor((3,), "float32"))


def test_dynamic_sizes_do_not_broadcast():
    text = one_op("add", ["tensor<?xf32>"] * 2, ["tensor<?xf32>"], "")
    with pytest.raises(ProgramError, match=r"stablehlo.add: the shapes \[3\] and \[1\]"):
        run(text, tensor((3,), "float32"), tensor((1,), "float32"))
