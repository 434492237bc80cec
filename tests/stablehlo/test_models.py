"""Modules as users load them: through a service or an engine, whole or damaged."""

import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compiler.errors import LimitError, ProgramError
from compiler.frontend.model import TensorSpec, WeightFiles
from compiler.frontend.stablehlo.importer import import_stablehlo
from compiler.request import Limits
from kernelmill import TensorType
from service.engine import Engine
from tests.programs.tensors import tensor
from tests.servers import ROOT
from tests.stablehlo.modules import assert_close, define, exported, plan, request_of, run
from tools import stablehlo_reference

pytestmark = pytest.mark.xla

X = tensor((3,), "float32")
VECTOR = "tensor<3xf32>"


def function(name, *lines):
    body = "\n".join(lines)
    return f"func.func @{name}(%x: {VECTOR}) -> {VECTOR} {{\n{body}\nreturn %y : {VECTOR}\n}}\n"


def calling(callee, result="%y", operand="%x"):
    return f"{result} = call @{callee}({operand}) : ({VECTOR}) -> {VECTOR}"


def train(params, x, y, unused):
    def loss(params):
        logits = jnp.tanh(x @ params["w"] + params["b"]) @ params["v"]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()

    def step(_, params):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))

    params = jax.lax.fori_loop(0, 20, step, params)
    return {"loss": loss(params), "params": params}


def test_a_training_step_with_a_symbolic_batch_over_http(client):
    shapes = {"w": (8, 16), "b": (16,), "v": (16, 4)}
    params = {name: tensor(shape, "float32") / 8 for name, shape in shapes.items()}
    (batch,) = jax.export.symbolic_shape("batch")
    x, y = jax.ShapeDtypeStruct((batch, 8), "float32"), jax.ShapeDtypeStruct((batch,), "int32")
    model = client.load(jax.export.export(jax.jit(train))(params, x, y, 0.0), name="jax-training")
    assert [x.shape for x in model.inputs.values()][3:] == [("batch", 8), ("batch",), ()]
    assert list(model.outputs) == ["loss", "params.b", "params.v", "params.w"]
    for size in (5, 33):
        arguments = params, tensor((size, 8), "float32"), np.arange(size, dtype=np.int32) % 4, 0.0
        assert_close(
            model(*jax.tree.leaves(arguments)), jax.tree.leaves(jax.jit(train)(*arguments))
        )


def test_a_bad_upload_names_every_cause_and_the_service_lives(http):
    text = function(
        "main",
        f"%a = stablehlo.custom_call @mine(%x) : ({VECTOR}) -> {VECTOR}",
        f"%b = stablehlo.convert %a : ({VECTOR}) -> tensor<3xf8E5M2>",
        "%c = stablehlo.replica_id : tensor<ui32>",
        f'%y = "tf.Relu"(%a) : ({VECTOR}) -> {VECTOR}',
    )
    answer = http.put("/v1/models/refused", files={"program": ("refused.mlir", text)})
    assert answer.status_code == 422
    assert "@mine, stablehlo.replica_id, tf.Relu, the type f8E5M2" in answer.text
    assert http.get("/v1/models/refused").status_code == 404


@pytest.mark.sweep
def test_damaged_uploads_are_refused_and_the_service_lives(http):
    whole = exported(jnp.sort, X).mlir_module_serialized
    for content in (whole[:-9], whole[:40] + bytes(200) + whole[240:], b"\x89PNG\r\n"):
        answer = http.put("/v1/models/damaged", files={"program": ("damaged.mlirbc", content)})
        assert answer.status_code == 422
        assert "damaged" in answer.text or "neither MLIR" in answer.text
    assert http.put("/v1/models/whole", files={"program": ("whole.mlirbc", whole)}).is_success


@pytest.mark.sweep
def test_explain_loads_back(client, tmp_path):
    types = {"x": TensorType("float32", (3,))}
    (tmp_path / "own.mlir").write_text(client.explain("softmax(x) * 2", types)["hlo"])
    expected = client.evaluate("softmax(x) * 2", {"x": X})
    np.testing.assert_array_equal(client.load(tmp_path / "own.mlir")(X), expected)


@pytest.mark.sweep
def test_a_tensorflow_function(tmp_path):
    python = os.environ.get("TENSORFLOW_PYTHON") or (
        pytest.importorskip("tensorflow") and sys.executable
    )
    subprocess.run(
        [python, "-I", Path(__file__).with_name("tensorflow_source.py"), tmp_path], check=True
    )
    model = Engine().load(tmp_path / "network.mlir", weights=tmp_path / "variables.npz")
    outputs = model(*np.load(tmp_path / "inputs.npz").values())
    assert_close(outputs, np.load(tmp_path / "results.npz").values())


@pytest.mark.sweep
def test_damaged_bytecode_is_refused_or_read(tmp_path):
    """MLIR may crash on it, which ends only the child that reads it."""
    whole, engine = exported(jnp.sort, X).mlir_module_serialized, Engine()
    for chance in map(random.Random, range(25)):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        (tmp_path / "damaged.mlirbc").write_bytes(damaged)
        try:
            assert engine.load(tmp_path / "damaged.mlirbc")(X).shape == X.shape
        except ProgramError as error:
            assert 0 < len(str(error)) < 1000


def test_a_worker_plans_without_jaxlib():
    request = request_of(define(exported(jnp.cumsum, X).mlir_module_serialized), [X])
    script = (
        "import pickle, sys; sys.modules['jaxlib'] = None; from compiler import pipeline\n"
        "print(pipeline.plan(pickle.load(sys.stdin.buffer), 'host').outputs[0].shape)"
    )
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, input=pickle.dumps(request), cwd=ROOT) == b"(3,)\n"


def test_large_constants_are_weights_and_stay_out_of_the_program():
    table = tensor((3, 5000), "float32")
    definition = define(exported(lambda x: x @ table + x @ table.copy(), X).mlir_module_serialized)
    assert [x.tolist() for x in definition.weights.values()] == [table.tolist()]
    assert len(definition.program.source) < 2000


def test_inputs_have_jaxs_names_and_may_be_declared_or_given_as_weights():
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * n, 3"), "float32")
    module = exported(lambda params, x: x * params["scale"], {"scale": X}, example)

    def load(declared=None, **weights):
        source = memoryview(module.mlir_module_serialized)
        return import_stablehlo(source, WeightFiles(weights, {}), declared, Limits())

    assert [(x.name, x.shape) for x in load().inputs] == [("params.scale", (3,)), ("x", (None, 3))]
    rows = TensorSpec("rows", "float32", ("N", 3))
    assert load((rows,), **{"params.scale": X}).inputs == (rows,)
    with pytest.raises(ProgramError, match="has 2 inputs, but 1 are declared"):
        load((rows,))
    with pytest.raises(ProgramError, match=r"is float32 \[2\], but the module takes float32 \[3\]"):
        load(**{"params.scale": X[:2]})
    with pytest.raises(ProgramError, match="'scale' is none of the module's inputs"):
        load(scale=X)


def test_a_constraint_that_few_sizes_meet_does_not_stop_a_load():
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("13 * n,"), "float32")
    model, x = Engine().load(exported(jnp.negative, example)), tensor((26,), "float32")
    assert model(x).tolist() == (-x).tolist()
    with pytest.raises(ProgramError, match="remainder 3"):
        model(X)


def test_text_with_a_byte_order_mark_and_windows_line_ends():
    text = function("negated", f"%y = stablehlo.negate %x : {VECTOR}").replace("\n", "\r\n")
    assert run(text.encode("utf-8-sig"), X)[0].tolist() == (-X).tolist()


def test_every_truncation_is_refused():
    module = exported(jnp.sin, X)
    whole, text = module.mlir_module_serialized, module.mlir_module()
    for length in range(4, len(whole), 7):
        with pytest.raises(ProgramError, match="truncated"):
            define(whole[:length])
    with pytest.raises(ProgramError, match=r"text is not valid.*line \d+"):
        define(text[: text.index("return")])


_DOUBLING = "".join(
    function(f"f{n}", calling(f"f{n + 1}", "%h"), calling(f"f{n + 1}", operand="%h"))
    for n in range(40)
)
_REFUSED = {
    "must have a function called main": "",
    "neither MLIR bytecode nor UTF-8": b"\x08\x07\x12\xff\xfe",
    "text is not valid": "y = np.sin(x)",
    "is XLA's HLO": "HloModule jit_f, entry_computation_layout={(f32[3]{0})->f32[3]{0}}",
    "calls recurse": function("main", calling("main")),
    "does not define it": function("main", calling("f"))
    + f"func.func private @f({VECTOR}) -> {VECTOR}",
    "elided": function("main", f"%y = stablehlo.constant dense_resource<__elided__> : {VECTOR}"),
    "wrong operands": function(
        "main", f"%y = stablehlo.custom_call @mhlo.topk(%x) : ({VECTOR}) -> {VECTOR}"
    ),
    "over the limit of 2^38": function(
        "main",
        "%c = stablehlo.constant dense<1.0> : tensor<1000000x1000000x1000000xf32>",
        f"%y = stablehlo.negate %x : {VECTOR}",
    ),
    "inlined, the module is over the limit": function("main", calling("f0"))
    + _DOUBLING
    + function("f40", f"%y = stablehlo.negate %x : {VECTOR}"),
}


@pytest.mark.parametrize("cause", _REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(ProgramError) as refusal:
        plan(_REFUSED[cause], X)
    assert cause in str(refusal.value)


@pytest.mark.sweep
def test_too_many_ops():
    lines = [f"%v{n} = stablehlo.negate %x : {VECTOR}" for n in range(50_000)]
    with pytest.raises(LimitError, match="50,000 ops"):
        define(function("main", *lines, f"%y = stablehlo.negate %x : {VECTOR}"))


def test_the_coverage_table_is_current():
    if stablehlo_reference.HEADING not in stablehlo_reference.PAGE.read_text():
        pytest.skip("the table lists the ops of another jaxlib")
    assert stablehlo_reference.PAGE.read_text() == stablehlo_reference.page_text()
