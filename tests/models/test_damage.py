"""A store whose files change while it is in use."""

import asyncio
import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from service.errors import UnavailableError
from service.model_store.manifest import Manifest
from service.model_store.scratch import locked
from service.model_store.store import ModelStore
from service.models.names import Reference
from service.scheduling import model_repository
from service.settings import Settings
from tests.fleet.rig import Rig, wait_for_workers
from tests.models.damages import DAMAGES, blob_of, empty, flip_a_bit, overwrite
from tests.models.dense import check_runs, files_in, run, upload, weights
from tests.models.in_process import add
from tests.models.test_formats import FORMAT_1
from tests.servers import wait_until
from tests.service.calls import answer, problem

WIDE = 20_000  # Enough columns that each weight's blob is mapped.


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def service(start_module_server, store):
    return start_module_server(store=store)


def states(http, name):
    index = answer(http.post("/v2/repository/index"))
    return {int(x["version"]): x["state"] for x in index if x["name"] == name}


@pytest.mark.sweep
def test_a_blob_that_is_truncated_under_a_service_does_not_kill_it(service, store):
    http = service.http
    upload(http, "ran", 1, WIDE)
    check_runs(http, "ran", 1, WIDE)
    upload(http, "waited", 2, WIDE)
    for seed in (1, 2):
        for array in weights(seed, WIDE).values():
            empty(blob_of(store, array), None)
    check_runs(http, "ran", 1, WIDE)
    assert "is damaged" in problem(run(http, "waited"), 503)
    problem(http.post("/v1/export", json={"model": "waited"}), 503)
    assert states(http, "waited") == {1: "UNAVAILABLE"}
    assert http.get("/v2/models/ran/ready").status_code == 503
    upload(http, "waited", 2, WIDE)
    check_runs(http, "waited:1", 2, WIDE)
    assert states(http, "waited") == {1: "READY", 2: "READY"}


@pytest.mark.sweep
def test_a_damaged_manifest_is_a_503_and_hides_no_other_version(service, store):
    http = service.http
    assert [upload(http, "record", seed) for seed in (3, 4)] == [1, 2]
    check_runs(http, "record", 4)
    path = store / "model-store/models/record/2.json"
    fields = json.loads(path.read_text())
    fields["sources"]["arrays"][0]["shape"] = [1]  # The bias, which would then be broadcast.
    path.write_text(json.dumps(fields))
    wait_until(lambda: run(http, "record").status_code == 503, seconds=15)
    assert states(http, "record") == {1: "READY", 2: "UNAVAILABLE"}
    listed = {x["name"]: x["version"] for x in answer(http.get("/v1/models"))["models"]}
    assert listed["record"] == 1
    assert http.delete("/v1/models/record:2").status_code == 204
    check_runs(http, "record", 3)


@pytest.mark.sweep
def test_a_changed_digit_in_a_shape_is_never_an_answer(service, store):
    path = store / "model-store/models/!dense/1.json"
    shutil.copytree(FORMAT_1, store, dirs_exist_ok=True)
    fields = json.loads(path.read_text())
    fields["sources"]["arrays"][0]["shape"] = [1]
    path.write_text(json.dumps(fields))
    request = {"model": "Dense:1", "inputs": [{"data": [[1, 2]]}]}
    problem(service.http.post("/v1/execute", json=request), 503)


@pytest.mark.sweep
def test_the_index_and_the_list_show_each_version_as_it_is(service, store):
    http = service.http
    for seed in (5, 6, 7):
        upload(http, "indexed", seed)
    flip_a_bit(blob_of(store, weights(6)["w"]), random.Random(0))
    (store / "model-store/models/indexed/3.json").write_text("{")
    assert states(http, "indexed") == {1: "READY", 2: "UNAVAILABLE", 3: "UNAVAILABLE"}
    assert "indexed" in [x["name"] for x in answer(http.get("/v1/models"))["models"]]


@pytest.fixture(scope="module")
def two_versions(tmp_path_factory):
    """A store's folder, and a way to open copies of it that need no new import."""
    folder = tmp_path_factory.mktemp("versions")
    first = ModelStore(Settings(store=str(folder)))
    for seed in (0, 1):
        add(first, "m", seed, WIDE)
    return lambda copy: ModelStore(Settings(store=str(shutil.copytree(folder, copy))), first._cache)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_weight_is_right_or_refused_whatever_befalls_its_blob(two_versions, tmp_path, damage):
    store, w = two_versions(tmp_path / "store"), weights(1, WIDE)["w"]
    model = store.open("m", 2)
    (weight,) = [x for x in model.weights if x.shape == w.shape]
    damage(blob_of(tmp_path / "store", w), random.Random(0))
    try:
        np.testing.assert_array_equal(weight.value(), w)
    except UnavailableError as error:
        assert "is damaged" in str(error)
    assert [bool(x.reason) for x in store.states()] == [False, True]
    with pytest.raises(UnavailableError, match="upload the model again"):
        store.open("m", 2)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_manifest_is_not_taken_for_a_deleted_one(two_versions, tmp_path, damage):
    store, root = two_versions(tmp_path / "store"), tmp_path / "store/model-store"
    blobs = files_in(root / "blobs")
    assert store.describe(Reference("m"))["version"] == 2
    damage(root / "models/m/2.json", random.Random(0))
    with pytest.raises(UnavailableError, match="m:2"):
        store.describe(Reference("m"))
    store.collect()
    assert files_in(root / "blobs") == blobs
    assert store.delete(Reference("m", 2)) == [2]
    assert store.describe(Reference("m"))["version"] == 1
    assert (root / "models/m/2.json").read_bytes() == b""


def test_a_start_frees_nothing_in_a_store_whose_manifests_are_not_there_yet(two_versions, tmp_path):
    store, root = two_versions(tmp_path / "store"), tmp_path / "store/model-store"
    shutil.rmtree(root / "models")
    store.recover()
    assert len(files_in(root / "blobs")) == 5


@pytest.mark.sweep
def test_a_model_that_is_deleted_elsewhere_gives_its_disk_back(service, store):
    upload(service.http, "elsewhere", 8, WIDE)
    check_runs(service.http, "elsewhere", 8, WIDE)
    (other := ModelStore(Settings(store=str(store)))).delete(Reference("elsewhere"))
    for array in weights(8, WIDE).values():
        blob_of(store, array).unlink(missing_ok=True)  # Other tests' damage stops a collection.
    names = [blob_of(store, array).name for array in weights(8, WIDE).values()]
    maps = Path(f"/proc/{service.process.pid}/maps")
    wait_until(lambda: not any(name in maps.read_text() for name in names), seconds=15)
    assert "elsewhere" not in [x["name"] for x in other.describe_all()]


def test_a_delete_unmaps_a_model_whose_last_request_was_a_while_ago(server):
    store = server.log_path.parent / "store"
    upload(server.http, "rested", 9, WIDE)
    check_runs(server.http, "rested", 9, WIDE)
    time.sleep(1.2)
    assert server.http.delete("/v1/models/rested").status_code == 204
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert blob_of(store, weights(9, WIDE)["w"]).name not in maps


def test_deletes_parse_no_manifest_twice_and_hold_up_no_request(tmp_path, monkeypatch):
    root = shutil.copytree(FORMAT_1, tmp_path / "store") / "model-store"
    for index in range(40):
        shutil.copytree(root / "models/!dense", root / f"models/copy{index}")
    store, parsed, parse = ModelStore(Settings(store=str(root.parent))), [], Manifest.parse
    monkeypatch.setattr(Manifest, "parse", lambda *x: parsed.append(x) or parse(*x))
    time.sleep(0.1)  # What has only just been written is never taken to be unchanged.

    async def delete_while_collections_are_stuck():
        models = model_repository.ModelRepository(store, 100, lambda digests: None)
        with locked(root):
            deletes = [models.delete(Reference(f"copy{index}")) for index in range(10)]
            deletes = asyncio.gather(*deletes)
            await asyncio.sleep(0.2)
            await asyncio.wait_for(models.lookups.run(store.describe, Reference("Dense")), 20)
        await deletes

    asyncio.run(delete_while_collections_are_stuck())
    assert len(store.describe_all()) == 31
    assert len(parsed) == len({x[1:] for x in parsed})


@pytest.mark.sweep
def test_ten_deletes_among_2000_versions_do_not_stall_an_open_model(start_server, tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "store") / "model-store"
    fields = json.loads((root / "models/!dense/1.json").read_text())
    bias = fields["sources"]["arrays"][0]
    fields["sources"]["arrays"] += [bias | {"name": f"layer{i}"} for i in range(100)]
    for index in range(2000):
        (folder := root / f"models/m{index // 10}").mkdir(exist_ok=True)
        (folder / f"{index % 10 + 1}.json").write_text(json.dumps(fields))
    http = start_server(store=root.parent).http
    upload(http, "open")
    check_runs(http, "open")
    with ThreadPoolExecutor(10) as threads:
        started, slowest = time.monotonic(), 0
        deletes = [threads.submit(http.delete, f"/v1/models/m{index}") for index in range(10)]
        while time.monotonic() - started < 2 or not all(x.done() for x in deletes):
            before = time.monotonic()
            check_runs(http, "open")
            slowest = max(slowest, time.monotonic() - before)
    print(f"the slowest request took {slowest:.3f} s of {time.monotonic() - started:.1f} s")
    assert [x.result().status_code for x in deletes] == [204] * 10
    assert slowest < 1.5


@pytest.mark.sweep
def test_a_weight_that_is_damaged_while_open_never_reaches_a_worker(tmp_path):
    with Rig(tmp_path, store=tmp_path / "store") as rig:
        api, worker = rig.serve(), rig.worker()
        wait_for_workers(api, 1)
        upload(api.http, "m", 0, WIDE)
        overwrite(blob_of(tmp_path / "store", weights(0, WIDE)["w"]), random.Random(0))
        assert "is damaged" in problem(run(api.http, "m"), 503)
        upload(api.http, "twin", 0, WIDE)
        for name in ("twin", "m"):
            assert check_runs(api.http, name, 0, WIDE)["worker"] == worker.name


@pytest.mark.sweep
def test_services_agree_on_each_number_once_a_backup_is_put_back(start_server, tmp_path):
    store, backup = tmp_path / "store", tmp_path / "backup"
    one, other = (start_server(store=store).http for _ in range(2))
    upload(one, "m", 0)
    shutil.copytree(store, backup)
    upload(one, "m", 1)
    check_runs(one, "m:2", 1)
    shutil.rmtree(store)
    shutil.copytree(backup, store)
    assert upload(other, "m", 2) == 2  # This service never saw the version that the backup lacks.
    time.sleep(1.1)
    for http in (one, other):
        check_runs(http, "m:2", 2)
    shutil.rmtree(store)
    shutil.copytree(backup, store)
    assert upload(one, "m", 3) == 3
