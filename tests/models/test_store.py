"""The store in a folder: what it survives."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from service.errors import UsageError
from service.model_store.blobs import map_file
from service.settings import Settings
from tests.models.dense import check_runs, files_in, form, run, upload
from tests.models.test_formats import FORMAT_1
from tests.servers import KERNELMILL, wait_until
from tests.service.calls import answer, problem


@pytest.mark.sweep
def test_services_share_a_folder_and_equal_weights_are_stored_once(start_server, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / ("0" * 64)).write_text("someone else's")
    one, other = (start_server(store=tmp_path) for _ in range(2))
    with ThreadPoolExecutor() as threads:
        versions = threads.map(lambda server: upload(server.http, "m", 0, 10_000), (one, other))
    assert sorted(versions) == [1, 2]
    assert upload(one.http, "twin", 0, 10_000) == 1
    store = tmp_path / "model-store"
    assert len(files_in(store / "blobs")) == 3
    assert f"{store}/blobs/" in Path(f"/proc/{one.process.pid}/maps").read_text()
    check_runs(other.http, "m", 0, 10_000)
    one.http.delete("/v1/models/m")
    wait_until(lambda: run(other.http, "m").status_code == 404)
    check_runs(other.http, "twin", 0, 10_000)
    other.http.delete("/v1/models/twin")
    assert files_in(store) == {"models/m/2.json": 0, "models/twin/1.json": 0}
    assert (tmp_path / "blobs" / ("0" * 64)).exists()


@pytest.mark.sweep
def test_damage_is_reported_and_destroys_nothing_more(start_server, tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "store") / "model-store"
    first, second = (root / f"models/!dense/{version}.json" for version in (1, 2))
    manifest = json.loads(first.read_text())
    (bias,) = [one["blob"] for one in manifest["sources"]["arrays"] if one["name"] == "b"]
    (root / "blobs" / bias).write_bytes(bytes(8))
    second.write_text(json.dumps({"format": 3}))
    (root / "scratch/abandoned").mkdir(parents=True)
    (root / "scratch/abandoned/weights0").write_text("left by a crash")
    blobs = files_in(root / "blobs")
    server = start_server(store=root.parent)
    assert "is damaged" in problem(run(server.http, "Dense:1"), 503)
    assert "later release" in problem(run(server.http, "Dense"), 503)
    assert [x["version"] for x in answer(server.http.get("/v1/models"))["models"]] == [1]
    wait_until(lambda: "unused files stay" in server.log)
    assert (files_in(root / "blobs"), files_in(root / "scratch")) == (blobs, {})
    assert server.http.delete("/v1/models/Dense").status_code == 204
    assert files_in(root / "blobs") == {}


def small_disk(folder):
    """A command that serves with a file system of 2 MiB, which only it sees, on `folder`."""
    mount = f'mount -t tmpfs -o size=2m none "{folder}" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return [*command, *KERNELMILL]


@pytest.mark.sweep
def test_a_full_disk_is_a_clear_error_that_loses_nothing(start_server, tmp_path):
    server = start_server(store=tmp_path, command=small_disk(tmp_path))
    http, disk = server.http, Path(f"/proc/{server.process.pid}/root{tmp_path}")
    upload(http, "kept", 1)
    upload(http, "spare", 2, 10_000)
    before = files_in(disk)
    # The first fills the disk while it arrives, and the second while it is split into blobs.
    for columns in (200_000, 60_000):
        assert "disk is full" in problem(http.put("/v1/models/kept", **form(3, columns)), 507)
        assert files_in(disk) == before
    with (disk / "filler").open("wb", 0) as filler:
        filler.write(bytes(2**21))
    problem(http.put("/v1/models/kept", **form(3)), 507)
    assert check_runs(http, "kept", 1)["model"] == "kept:1"
    assert http.delete("/v1/models/spare").status_code == 204
    assert upload(http, "kept", 3) == 2


def test_mapped_files_hold_no_descriptors_and_outlive_their_names(tmp_path):
    path = tmp_path / "blob"
    path.write_bytes(b"\7" * 2**16)
    before = len(os.listdir("/dev/fd"))
    mapped = [map_file(path)[1:] for _ in range(50)]
    path.unlink()
    assert len(os.listdir("/dev/fd")) <= before
    assert (mapped[0].sum(), mapped[0].flags.writeable) == (7 * (2**16 - 1), False)
    del mapped
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("store", ["", "gs://bucket", "s3://", "s3://key:secret@bucket"])
def test_a_store_that_is_no_folder_or_bucket_is_refused(store):
    with pytest.raises(UsageError, match="s3://BUCKET") as raised:
        Settings.load(store=store)
    assert "secret" not in str(raised.value)
