"""`kernelmill run`: its arguments."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.ptx import StandInGpus
from tests.servers import KERNELMILL, ROOT, environment, free_port


@pytest.fixture(autouse=True)
def files(cli):
    np.save("a.npy", np.float32([[1, 2], [4, 8]]))
    np.save("b.npy", np.float32([3, 5]))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("Maximum a.npy b.npy", "float32 [2, 2] [[3.0, 5.0], [4.0, 8.0]]"),
        ("tf.subtract y=b.npy x=1", "float32 [2] [-2.0, -4.0]"),
        ("'x * y' x=b.npy y=2.5", "float32 [2] [7.5, 12.5]"),
        ("'sum(a), -b' a.npy b.npy", "float32 [] 15.0 float32 [2] [-3.0, -5.0]"),
        ("'-floor(x)' x=-1.5", "float32 [] 2.0"),
        ("Abs -3 --dtype=i8", "int8 [] 3"),
        ("--dtype DT_HALF -- Neg '[0, -Inf, nan]'", "float16 [3] [-0.0, inf, nan]"),
        ("Invert 0xff --dtype uint64", "uint64 [] 18446744073709551360"),
        ("Sum a.npy axis=0 keepdims=true", "float32 [1, 2] [[5.0, 10.0]]"),
        ("Reshape b.npy shape=-1,1", "float32 [2, 1] [[3.0], [5.0]]"),
        ("Pad b.npy paddings=[[1,0]]", "float32 [3] [0.0, 3.0, 5.0]"),
        ("StridedSlice b.npy begin=[null] end=[1]", "float32 [1] [3.0]"),
        ("Cast b.npy to=torch.int", "int32 [2] [3, 5]"),
        ("where [True,False] 1 0 --dtype bool", "bool [2] [True, False]"),
        ("Conj 1-2j", "complex64 [] (1+2j)"),
        ("Conj [1,2j] --dtype c64", "complex64 [2] [(1-0j), -2j]"),
        ("x x=b.npy", "float32 [2] [3.0, 5.0]"),
    ],
)
def test_it_prints_a_small_result(either_cli, arguments, printed):
    assert either_cli(f"run {arguments}").split() == printed.split()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("Maximun a.npy b.npy", "did you mean Maximum"),
        ("Maximum a.npy", "takes the operands (x, y)"),
        ("Maximum a.npy x=b.npy", "each operand of Maximum once"),
        ("Maximum a.npy z=b.npy", "no operand 'z'"),
        ("Exp", "there are no inputs"),
        ("Sum a.npy along=0", "no attribute 'along'"),
        ("'x + y' x=a.npy", "line 1, column 5: 'y' is not defined"),
        ("'x + 1'", "write x=VALUE"),
        ("'exp(x)' a.npy", "'a.npy' has no name"),
        ("x + y x=1 y=2", "one argument, in quotes"),
        ("a.npy Exp", "comes first"),
        ("'exp(x)' x=1 x=2", "'x' is given twice"),
        ("'exp(x)' x=2,5", "x='2,5' is ambiguous"),
        ("'exp(x)' x=1e999", "too large"),
        ("'exp(x)' x=two", "not a number"),
        ("'exp(x)' x=[1,2]", "needs --dtype"),
        ("Neg [1,300] --dtype uint8", "[1] is 300"),
        ("Neg a.npy --dtype float16", "cast(x, to='float16')"),
        ("Neg 1 --dtype float", "ambiguous"),
        ("Neg 1 --device tpu", "'gpu'"),
        ("@missing.txt", "missing.txt: No such file"),
    ],
)
def test_a_mistake_gets_one_clear_line(either_cli, arguments, words):
    assert words in either_cli.fails(f"run {arguments}").replace('"', "'")


def test_a_program_file_may_come_from_windows(cli):
    text = "# Scaled\r\nt = b * 2\r\nt + 1\r\n"
    Path("my program.txt").write_bytes(text.encode("utf-8-sig"))
    assert cli("run '@my program.txt' b.npy") == "float32 [2]\n[7.0, 11.0]\n"
    Path("my program.txt").write_bytes(text.encode("utf-16"))
    assert "save it as UTF-8" in cli.fails("run '@my program.txt' b.npy")


def test_every_option_is_a_variable_too(cli, monkeypatch):
    monkeypatch.setenv("KERNELMILL_DTYPE", "int16")
    monkeypatch.setenv("KERNELMILL_OUTPUT", "my result.npy")
    assert cli("run Neg [1]") == ""
    assert np.load("my result.npy").dtype == np.int16
    for command in ("run", "compile", "explain", "ops"):
        options = cli(f"{command} --help").partition("Options:")[2].replace("\n", " ")
        lines = [line for line in cli(f"{command} -h").splitlines() if line.startswith("  -")]
        assert options.count("KERNELMILL_") == len(lines) - 1  # All but --help.


def test_as_a_process_it_fails_with_one_line_on_stderr():
    command = [*KERNELMILL, "run", "Neg", "1", "--url", f"127.0.0.1:{free_port()}"]
    result = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("kernelmill: cannot reach http://127.0.0.1:")


def test_in_process_it_uses_the_machines_gpu(tmp_path):
    gpus = StandInGpus(tmp_path, targets=["sm_90"])
    env = environment(cache_dir=tmp_path / "cache") | gpus.environment
    command = [*KERNELMILL, "run", "Neg", tmp_path / "b.npy"]
    printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert printed == "float32 [2]\n[-3.0, -5.0]\n"
    assert gpus.launch_pids()


def test_a_profile_goes_to_stderr(either_cli):
    code, printed = either_cli._call("run 'y = x * 2\ny.sum()' x=[1,2,3] --dtype int32 --profile")
    assert not code and printed.out.split()[-1] == "12"
    head, row = printed.err.splitlines()
    assert head.split() == ["ms", "share", "calls", "kernel", "sources"]
    assert row.endswith("lines 1, 2")
