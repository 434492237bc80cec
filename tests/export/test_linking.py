"""Several libraries in one program, under each way that their users build."""

import functools
import io
import resource
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

from kernelmill import Client, TensorType
from service.cli.commands import export as command_line
from service.engine import Engine
from service.errors import UsageError
from tests.export.libraries import OK, Library, make, needs_compiler, unpacked
from tests.servers import Server

pytestmark = needs_compiler

MAIN = """
#include <stdio.h>
#include "a.h"
#include "b.h"
int main(void) {
    const int32_t x[4] = {1, 2, 3, 4};
    int32_t y[4], z[4];
    a_t *a;
    b_t *b;
    if (a_create(&a, 1) || b_create(&b, 1) || a_run(a, x, y) || b_run(b, x, z)) return 1;
    return printf("%d %d", y[3], z[3]) < 0;
}
"""
CMAKE = """
cmake_minimum_required(VERSION 3.13)
project(both C)
add_executable(both main.c)
foreach(name a b)
    file(GLOB objects ${name}/${name}.*.o)
    add_library(${name} ${name}/${name}.c ${objects})
    target_include_directories(${name} PUBLIC a b)
    target_link_libraries(both ${name} -pthread)
endforeach()
"""
SOURCES = "main.c a/a.c b/b.c a/a.*.o b/b.*.o -pthread -o both"
LINK = "cc -Ia -Ib main.c -pthread -o both"
WITH_CMAKE = "cmake -S . -B build {} && cmake --build build && cp build/both ."


@pytest.fixture(scope="module")
def scaling(tmp_path_factory):
    """Gives the archive of a library that multiplies by a weight."""
    engine, program = Engine(), tmp_path_factory.mktemp("program") / "scale.py"

    @functools.cache
    def archive(name, factor, target="cpu", text="x * w"):
        program.write_text(text)
        weights, inputs = {"w": np.full(4, factor, np.int32)}, {"x": TensorType("int32", (4,))}
        model = engine.load(program, weights=weights, inputs=inputs)
        return engine.export(model, name=name, targets=[target])

    return archive


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(f"cc -Ia -Ib {SOURCES}", id="cc"),
        pytest.param(f"cc -O1 -flto -iquote a -iquote b {SOURCES}", id="lto"),
        pytest.param(WITH_CMAKE.format(""), id="cmake"),
        slow("cd b && cc -I../a -I. ../main.c ../?/?.c ../?/*.o -pthread -o ../both", id="inside"),
        slow(f"cc -static -Wl,--gc-sections -Ia -Ib {SOURCES}", id="static"),
        slow(f"make -f a/Makefile && make -f b/Makefile && {LINK} ?/lib?.so", id="make-shared"),
        slow(
            f"for x in a b; do make -C $x CFLAGS='-O2 -flto'; done && {LINK} -flto ?/lib?.a",
            id="make-lto",
        ),
        slow(
            WITH_CMAKE.format("-DBUILD_SHARED_LIBS=ON -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON"),
            id="cmake-shared-lto",
        ),
    ],
)
def test_each_library_keeps_its_own_weights(scaling, tmp_path, build):
    if "cmake" in build and not shutil.which("cmake"):
        pytest.skip("needs CMake")
    unpacked(scaling("a", 10), tmp_path / "a")
    unpacked(scaling("b", 100), tmp_path / "b")
    (tmp_path / "main.c").write_text(MAIN)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    shell(build, tmp_path)
    assert shell("./both", tmp_path) == "40 400"


@pytest.mark.parametrize("flags", ["", slow("-O2 -flto", id="lto")])
def test_each_gpu_library_keeps_its_own_kernels(scaling, tmp_path, flags):
    unpacked(scaling("a", 0x1234567, "sm_80"), tmp_path / "a")
    unpacked(scaling("b", 0x7654321, "sm_80", "x + w"), tmp_path / "b")
    sources = " ".join(map(str, tmp_path.glob("?/*.[co]")))
    shell(f"cc {flags} -Ia -Ib -fPIC -shared {sources} -ldl -o both.so", tmp_path)
    images = [x.read_bytes() for kind in ("cubin", "ptx") for x in tmp_path.glob(f"?/*.{kind}")]
    weights = [np.full(4, x, np.int32).tobytes() for x in (0x1234567, 0x7654321)]
    linked = (tmp_path / "both.so").read_bytes()
    assert [part in linked for part in {*images, *weights}] == [True] * 6


def test_libraries_share_a_folder_and_a_new_export_is_rebuilt(scaling, tmp_path):
    (tmp_path / "main.c").write_text(MAIN)
    unpacked(scaling("a", 10), tmp_path)
    for factor in (100, 10):
        unpacked(scaling("b", factor), tmp_path)
        # `unzip` gives files the date in the archive, which is older than anything built.
        names = zipfile.ZipFile(io.BytesIO(scaling("b", factor))).namelist()
        shell(f"touch -t 198001020000 {' '.join(names)}", tmp_path)
        shell(f"make CFLAGS=-O0 && {LINK} liba.a libb.a", tmp_path)
        assert shell("./both", tmp_path) == f"40 {4 * factor}"


def export_to(folder, name, target="cpu"):
    command_line.export("Neg", folder, ["int32:4"], name, target)


def test_the_command_says_when_it_replaces_a_library_and_leaves_none_of_it(tmp_path, capsys):
    export_to(tmp_path, "a")
    export_to(tmp_path, "b")
    assert "replaced" not in capsys.readouterr().out
    export_to(tmp_path, "a", "sm_80")
    assert "replaced" in capsys.readouterr().out
    assert not list(tmp_path.glob("a.*.o"))
    shell("make CFLAGS=-O0 && ls liba.so libb.so", tmp_path)


@pytest.mark.parametrize("own", ["Makefile", "a.c", "a.h"])
def test_the_command_keeps_a_users_own_files(tmp_path, own):
    (tmp_path / own).write_text("mine")
    with pytest.raises(UsageError, match=f"{own} .* another folder"):
        export_to(tmp_path, "a")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {own: "mine"}


@pytest.mark.sweep
def test_a_full_temporary_folder_is_a_507(tmp_path):
    """A limit on the size of a file stands in for the full disk, once the model is stored."""
    (tmp_path / "big.py").write_text("x + w")
    server = Server(tmp_path)
    try:
        with Client(server.url) as client:
            weights, inputs = {"w": np.ones(2**20, "i4")}, {"x": TensorType("int32", (2**20,))}
            client.load(tmp_path / "big.py", weights=weights, inputs=inputs)
        for limit, status in ((2**21, 507), (resource.RLIM_INFINITY, 200)):
            limits = limit, resource.RLIM_INFINITY
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
            answer = server.http.post("/v1/export", json={"model": "big"})
            assert answer.status_code == status
            assert status == 200 or "temporary folder" in answer.text
    finally:
        server.stop()


@pytest.mark.sweep
def test_over_two_gibibytes_of_weights(tmp_path):
    rows = 2**18 + 2**12
    weights = {name: np.zeros((rows, 1024), np.int32) for name in "uv"}
    for factor, table in zip((1, 1000), weights.values(), strict=True):
        table[:, -1] = factor * np.arange(rows)
    (tmp_path / "tables.py").write_text("(u[i] + v[i])[:, -1]")
    engine, inputs = Engine(), {"i": TensorType("int32", (2,))}
    model = engine.load(tmp_path / "tables.py", weights=weights, inputs=inputs)
    folder = unpacked(engine.export(model, name="big"), tmp_path / "out")
    try:
        make(folder)
        i, got = np.int32([1, rows - 1]), np.zeros(2, np.int32)
        with Library(folder, "big") as big:
            assert big.run(big.handle, [i, got], []) == OK
        assert got.tolist() == [1001, 1001 * (rows - 1)]
        (folder / "main.c").write_text(
            '#include <stdio.h>\n#include "big.h"\n'
            "int main(void) { big_t *big; int32_t i[2] = {1, -1}, y[2];\n"
            'return big_create(&big, 0) || big_run(big, i, y) || printf("%d", y[1]) < 0; }'
        )
        assert shell("cc main.c libbig.a -pthread && ./a.out", folder) == str(got[1])
    finally:
        shutil.rmtree(folder)
