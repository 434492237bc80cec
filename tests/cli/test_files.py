"""`kernelmill run`: the files that it reads and writes."""

import errno
import io
import json
import os
import pickle
import random
import unicodedata
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from service.array_files.base import ArrayFileError
from service.cli.arguments.array_files import Reader
from service.cli.output import arrays as outputs
from service.errors import UsageError

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ARRAYS = {
    "fortran": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "both, complex": np.asfortranarray(X * (1 + 2j), ">c8"),
    "0-d": np.array(2.5, ">f4"),
    "empty": X[:0],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_as_numpy_saves_them(either_cli, name):
    x = ARRAYS[name]
    np.save("x.npy", x)
    np.savez_compressed("x.npz", x)
    for source in ("x.npy", "x.npz"):
        either_cli(f"run Neg {source} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), -x, strict=True)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["données d'été.npy", "lr=0.5.npy", "-x.NPY", "a:b.npy", "x.dat"])
def test_any_file_name(cli, name):
    with open(name, "wb") as file:
        np.save(file, X)
    cli(f'run Neg "{name}" -o "résultat 1.npy"')
    cli(f'run "x + y" "x={name}" "y=résultat 1.npy" -o zero.npy')
    assert np.load("zero.npy").tolist() == [[0] * 3] * 2


def test_a_name_matches_however_its_accent_is_encoded(cli):
    name = unicodedata.normalize("NFD", "é.npy")
    np.save(name, np.int8(3))
    assert cli(f"run '-é' {name}").split() == ["int8", "[]", "-3"]


def test_bfloat16_needs_its_dtype_and_can_be_read_back(either_cli):
    np.save("h.npy", np.asfortranarray(X.astype(ml_dtypes.bfloat16)))
    assert "add --dtype bfloat16" in either_cli.fails("run Neg h.npy")
    either_cli("run Neg h.npy --dtype bf16 -o out.npz")
    either_cli("run Cast out.npz to=float32 --dtype bfloat16 -o out.npy")
    assert np.array_equal(np.load("out.npy"), -X)


def test_an_archives_members(cli):
    np.savez("state.npz", y=np.int8(1), x=np.int8(5), note=np.array([None]))
    np.savez("pair.npz", y=np.int8(1), x=np.int8(5))
    for arguments in ("'x - y' state.npz", "Sub pair.npz", "'x - k' x=state.npz k=state.npz:y"):
        assert cli(f"run {arguments}").split()[-1] == "4"
    assert "choose one with pair.npz:NAME" in cli.fails("run '-k' k=pair.npz")
    assert "none of which the program names" in cli.fails("run '-k' pair.npz")


@pytest.mark.sampled
@pytest.mark.parametrize("member", ["dense/kernel:0", "layer.0.w", "lr=0.5", "old.npz", "a.npz:b"])
@pytest.mark.parametrize("path", ["f.npz", "f.safetensors", "run:1.npz", "f.weights"])
def test_any_member_name(cli, path, member):
    arrays = {"other": np.array(1, np.int8), member: np.array(5, np.int8)}
    with open(path, "wb") as file:
        np.savez(file, **arrays) if "npz" in path else file.write(safetensors.numpy.save(arrays))
    assert Reader(None).array(f"{path}:{member}", None) == 5
    assert cli(f"run '-x' x={path}:{member}").split()[-1] == "-5"
    assert cli(f"run Neg {path}:{member}").split()[-1] == "-5"


def zip_as_macos_does(path, folder, **arrays):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/", "")
        for litter in (".DS_Store", "README.txt", "._spare.npy"):
            archive.writestr(folder + litter, "\0\5")
        for name, array in arrays.items():
            np.save(saved := io.BytesIO(), array)
            name = unicodedata.normalize("NFD", name)
            archive.writestr(f"{folder}{name}.npy", saved.getvalue())
            archive.writestr(f"__MACOSX/{folder}._{name}.npy", "\0\5")


@pytest.mark.sampled
@pytest.mark.parametrize("folder", ["", "my data/"])
def test_an_archive_zipped_by_hand(cli, folder):
    zip_as_macos_does("one.npz", folder, é=np.int8(-4))
    zip_as_macos_does("two.npz", folder, y=np.int8(1), x=np.int8(5))
    for arguments in (
        *("Neg one.npz", "'-k' k=one.npz", "Neg one.npz:é", "'-é' one.npz", "Sub two.npz"),
        *("'x - y' two.npz", "'x - y' two.npz:x y=two.npz", f"Sub 'two.npz:{folder}x.npy' 1"),
    ):
        assert cli(f"run {arguments}").split()[-1] == "4"
    zip_as_macos_does("none.npz", folder)
    assert "holds no arrays" in cli.fails("run Neg none.npz")


def write_safetensors(path, dtype, shape, data):
    """By the format's description, with no library."""
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)


def test_bfloat16_in_safetensors_needs_no_dtype(either_cli):
    write_safetensors("h.safetensors", "BF16", [2], bytes.fromhex("c03f 80c7"))
    either_cli("run Neg h.safetensors -o out.safetensors")
    saved = Path("out.safetensors").read_bytes()
    assert json.loads(saved[8:-4])["arr_0"]["dtype"] == "BF16"
    assert saved[-4:] == bytes.fromhex("c0bf 8047")


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_each_dtype_goes_through_safetensors(cli, shape):
    dtypes = [*"?bBhHiIqQefdF", ml_dtypes.bfloat16]
    arrays = [np.arange(np.prod(shape)).reshape(shape).T.astype(dtype) for dtype in dtypes]
    outputs.save(arrays, [Path("all.safetensors")])
    for index, array in enumerate(arrays):
        read = Reader(None).array(f"all.safetensors:arr_{index}", None)
        np.testing.assert_array_equal(read, array, strict=True)


def test_what_safetensors_cannot_say_or_hold(cli):
    safetensors.numpy.save_file({"b": X, "a": X}, "ab.safetensors")
    safetensors.numpy.save_file({"y": np.int8([1]), "x": np.int8([5])}, "xy.safetensors")
    write_safetensors("f8.safetensors", "F8_E4M3", [1], b"\0")
    write_safetensors("short.safetensors", "F32", [2], b"\0")
    Path("lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert cli("run Sub xy.safetensors").split()[-1] == "[4]"
    assert "keeps no order" in cli.fails("run Sub ab.safetensors")
    assert "dtype F8_E4M3" in cli.fails("run Neg f8.safetensors")
    assert "damaged or cut short" in cli.fails("run Neg short.safetensors")
    assert "git lfs pull" in cli.fails("run Neg lfs.safetensors")
    assert "no complex128" in cli.fails("run Neg 1j --dtype complex128 -o z.safetensors")
    assert not Path("z.safetensors").exists()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(cli):
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", np.array([Trap()]))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    assert "never unpickled" in cli.fails("run Neg objects.npy")
    assert "never unpickled" in cli.fails("run Neg objects.npz")
    assert "not a .npy, .npz or safetensors file" in cli.fails("run Neg pickle.npy")
    assert not Path("unpickled").exists()


def test_a_file_that_is_no_array_of_numbers(cli):
    np.save("words.npy", ["a"])
    np.save("short.npy", X)
    os.truncate("short.npy", 140)
    Path("table.dat").write_text("1,2\n")
    Path("folder.npy").mkdir()
    assert "dtype <U1" in cli.fails("run Neg words.npy")
    assert "short.npy is damaged or cut short" in cli.fails("run Neg short.npy")
    assert "numpy.save" in cli.fails("run Neg table.dat")
    assert "not a regular file" in cli.fails("run Neg folder.npy")
    assert "missing.npy: No such file" in cli.fails("run Neg missing.npy")


def save_safetensors(file, array):
    file.write(safetensors.numpy.save({"x": array}))


@pytest.mark.filterwarnings("ignore")  # NumPy's, about the headers that this makes up.
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed, save_safetensors])
def test_random_damage_never_escapes_as_a_traceback(tmp_path, save):
    path, chance, refused = tmp_path / "x.npy", random.Random(0), 0
    with path.open("wb") as file:
        save(file, X)
    whole = path.read_bytes()
    for _ in range(400):
        damaged = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            Reader(None).array(str(path), None)
        except (ArrayFileError, UsageError):
            refused += 1
    assert refused > 200


def test_several_outputs(cli):
    program = "run 'x + 1, x + 2' x=1"
    cli(f"{program} -o one.npy -o two.npy")
    cli(f"{program} -o both.npz")
    assert [np.load("one.npy"), np.load("two.npy")] == list(np.load("both.npz").values()) == [2, 3]
    assert "has 2 outputs" in cli.fails(f"{program} -o one.npy")
    assert "same file" in cli.fails(f"{program} -o one.npy -o ./one.npy")
    assert "no folder" in cli.fails(f"{program} -o nowhere/x.npz")
    assert ".npy, .npz or .safetensors" in cli.fails(f"{program} -o out.csv")


def test_an_output_may_replace_its_input_and_keeps_its_link_and_mode(cli):
    np.save("x.npy", X)
    os.chmod("x.npy", 0o600)
    os.symlink("x.npy", "link.npy")
    cli("run Neg link.npy -o link.npy")
    assert np.array_equal(np.load("x.npy"), -X)
    assert Path("link.npy").is_symlink()
    assert os.stat("x.npy").st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_every_old_file(cli, monkeypatch):
    cli("run 'x, -x' x=1 -o one.npy -o two.npy")
    save = np.save

    def save_until_full(file, array, **options):
        save(file, array, **options)
        if array < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", save_until_full)
    assert "No space left" in cli.fails("run 'x, -x' x=7 -o one.npy -o two.npy")
    assert {name: np.load(name) for name in os.listdir()} == {"one.npy": 1, "two.npy": -1}


def test_a_large_result_is_only_sampled(cli):
    np.save("x.npy", np.arange(10**5, dtype=np.int32))
    assert cli("run Neg x.npy") == "int32 [100000]\n[0, -1, -2, ..., -99997, -99998, -99999]\n"
