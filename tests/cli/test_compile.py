"""`kernelmill compile`, `explain` and `ops`."""

import json
from pathlib import Path

import numpy as np
import pytest


def test_compile_writes_what_the_service_gives(either_cli, http):
    line = "compile Maximum 1024x512 512 --dtype uint32 --target sm_90 -o 'my kernels/max'"
    either_cli(line)
    inputs = [{"shape": [1024, 512]}, {"shape": [512]}]
    request = {"op": "Maximum", "dtype": "uint32", "inputs": inputs, "target": "sm_90"}
    expected = http.post("/v1/compile", json=request).json()
    folder = Path("my kernels/max")
    plan = json.loads((folder / "plan.json").read_text())
    assert (plan["id"], plan["launches"]) == (expected["id"], expected["launches"])
    for kind, path in expected["artifacts"].items():
        assert (folder / f"kernel.{kind}").read_bytes() == http.get(path).content
    assert either_cli(line) == f"{plan['id']}: cached\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "x=float16:4x8 k=float16:scalar",
        "'x=f16[4, 8]' 'k=FP16()'",
        "'x=(4,8,)' k=[] --dtype torch.half",
        "x=half k=scalar --dtype half --shape 4X8",
        "x.npy k=tf.float16:scalar",
    ],
)
def test_the_ways_to_write_a_type(cli, arguments):
    np.save("x.npy", np.zeros((4, 8), ">f2"))
    assert json.loads(cli(f"compile 'x * k' {arguments}"))["inputs"] == [
        {"name": "x", "dtype": "float16", "shape": [4, 8]},
        {"name": "k", "dtype": "float16", "shape": []},
    ]


def test_no_shape_is_unranked_and_an_op_takes_attributes(either_cli):
    assert json.loads(either_cli("compile Neg --dtype int8"))["abi"]["entry"] == "neg_int8"
    plan = json.loads(either_cli("compile Sum int8:4x8 axis=1"))
    assert plan["outputs"] == [{"dtype": "int8", "shape": [4]}]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile Exp", "--dtype"),
        ("compile Exp --dtype int8", "float16"),
        ("compile Exp --dtype f32 --shape 8by8", "write 1024x512"),
        ("compile Exp --dtype f32 --target sm_1", "sm_90"),
        ("compile 'x * k' x=8 k=0.5 --dtype f32", "scalar"),
        ("explain Neg --dtype int8 --stage sass", "the stages are tf, hlo"),
        ("ops Maximun", "did you mean Maximum"),
    ],
)
def test_a_mistake_gets_one_clear_line(either_cli, line, words):
    assert words in either_cli.fails(line)


def test_explain(either_cli, client):
    stages = client.explain("-x", dtype="int8", target="sm_90")
    line = "explain -x --dtype int8 --target sm_90"
    assert either_cli(f"{line} --stage hlo").rstrip() == stages["hlo"].rstrip()
    everything = either_cli(line)
    assert all(
        f"===== {name} =====\n{text.rstrip()}" in everything for name, text in stages.items()
    )


def test_ops(either_cli, client):
    assert json.loads(either_cli("ops --json"))["ops"] == client.ops()
    assert len(either_cli("ops").splitlines()) == len(client.ops())
    for_bool = either_cli("ops --dtype bool")
    assert "LogicalAnd(x, y)" in for_bool
    assert "Exp(" not in for_bool
    assert "ksize=" in either_cli("ops max_pool")
