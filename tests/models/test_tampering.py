"""Whatever is done to a store's files under live services and workers, each answer is right or a
503, no process dies, and a new upload mends it."""

import collections
import contextlib
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

from tests.fleet.rig import Rig, wait_for_workers
from tests.models.damages import DAMAGES, cut_short, flip_a_bit
from tests.servers import wait_until
from tests.service.calls import answer, framed, unframed

COLUMNS = 20_000
X = np.float32([[1, 2, 4, 8]])
INPUTS = '[{"name": "x", "dtype": "float32", "shape": [1, 4]}]'


def weights(seed):
    """`w` is packed and `b` is read where it lies. All models share `b`."""
    w, b = (np.random.default_rng(x).integers(1, 99, (4, COLUMNS)) for x in (seed + 1, 0))
    return {"w": w.astype(np.float32), "b": b[0].astype(np.float32)}


def form(name, seed):
    """The model "arrays" has a blob for each weight, and "onnx" has them inside its program's."""
    if name == "arrays":
        packed = safetensors.numpy.save(weights(seed))
        files = {"program": ("p.py", "x @ w + b"), "weights": ("w.safetensors", packed)}
        return {"files": files, "data": {"inputs": INPUTS}}
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["y"])],
        name,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 4])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, COLUMNS])],
        [numpy_helper.from_array(array, key) for key, array in weights(seed).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    return {"files": {"program": ("p.onnx", model.SerializeToString())}}


class Trial:
    """The services, and what each version that they have been given must answer."""

    def __init__(self, store, services):
        self.store, self.services = store, services
        self.seeds, self.may_be_gone = {}, set()
        self.statuses = collections.Counter()
        self._backup, self._backed_up = store.with_name("backup"), set()

    def upload(self, service, name, seed):
        version = answer(service.http.put(f"/v1/models/{name}", **form(name, seed)))["version"]
        reference = f"{name}:{version}"
        assert reference not in self.seeds
        self.seeds[reference] = seed
        for other in self.services:
            assert answer(other.http.get(f"/v1/models/{name}"))["version"] == version
        return reference

    def delete(self, service, reference):
        self.may_be_gone.add(reference)
        assert service.http.delete(f"/v1/models/{reference}").status_code in (204, 404)

    def ask(self, service, reference):
        request = framed({"model": reference, "inputs": [{}]}, X)
        response = service.http.post("/v1/execute", **request)
        self.statuses[status := response.status_code] += 1
        if status == 200:
            w, b = weights(self.seeds[reference]).values()
            assert unframed(response)[1] == (X @ w + b).tobytes(), f"{reference} is wrong"
        else:
            assert status == 503 or (status == 404 and reference in self.may_be_gone), response.text
        return status

    def back_up(self):
        shutil.rmtree(self._backup, ignore_errors=True)
        self._remove_all_but_files()
        subprocess.run(["cp", "-r", self.store, self._backup], check=True)
        self._backed_up = set(self.seeds)

    def put_back(self, *command):
        if "--delete" in command:
            self.may_be_gone |= set(self.seeds) - self._backed_up
        self._remove_all_but_files()
        subprocess.run([*command, f"{self._backup}/.", self.store], check=True)

    def _remove_all_but_files(self):
        """A copy would stop at a pipe or a folder that is in a file's place."""
        for path in (*self.store.glob("*/blobs/*"), *self.store.glob("*/models/*/*")):
            if not path.is_file():
                path.rmdir() if path.is_dir() else path.unlink()

    @contextlib.contextmanager
    def under_load(self, seed):
        is_over = threading.Event()

        def keep_asking(service, draw):
            while not is_over.wait(0.01):
                self.ask(service, draw.choice(list(self.seeds)[-6:]))

        with ThreadPoolExecutor() as threads:
            clients = [
                threads.submit(keep_asking, service, random.Random(seed + index))
                for index, service in enumerate(self.services)
            ]
            try:
                yield
            finally:
                is_over.set()
        for client in clients:
            client.result()


def tamper(folder, seed, events, names, size):
    """An event is a damage and the folder of the file that it befalls, or a copying command.

    There are `size` services and as many workers. If there are several, one more service has none.
    """
    draw, store = random.Random(seed), folder / "store"
    # Devices have room for one model, so that weights are read again and again.
    with Rig(folder, store=store, max_kept_bytes=30 * COLUMNS, lease_seconds=10) as rig:
        alone = [rig.serve(redis="")] if size > 1 else []
        fleet, workers = [rig.serve() for _ in range(size)], [rig.worker() for _ in range(size)]
        for service in fleet:
            wait_for_workers(service, len(workers))
        trial = Trial(store, services := [*alone, *fleet])
        live = [trial.upload(draw.choice(services), name, 0) for name in names]
        trial.back_up()
        with trial.under_load(seed):
            for event in events:
                if isinstance(event[0], str):
                    trial.put_back(*event)
                else:
                    damage, kind = event
                    paths = sorted((store / "model-store" / kind).rglob("*"))
                    paths = [x for x in paths if x.is_file() and x.stat().st_size]
                    sizes = [x.stat().st_size ** 0.5 for x in paths]
                    damage(draw.choices(paths, sizes)[0], draw)
                for service in services:
                    for reference in live * 2:
                        trial.ask(service, reference)
                    answer(service.http.get("/v1/models"))
                    index = answer(service.http.post("/v2/repository/index"))
                    trial.statuses.update(one["state"] for one in index)

                for at, old in enumerate(live):
                    name, its_seed = old.partition(":")[0], trial.seeds[old]
                    its_seed += draw.random() < 0.3
                    live[at] = trial.upload(draw.choice(services), name, its_seed)
                    assert [trial.ask(x, live[at]) for x in services] == [200] * len(services)
                for one in answer(services[0].http.post("/v2/repository/index")):
                    reference = f"{one['name']}:{one['version']}"
                    if reference not in live and (one["state"] != "READY" or draw.random() < 0.6):
                        trial.delete(draw.choice(services), reference)
                if draw.random() < 0.2:
                    trial.back_up()
        wait_until(lambda: all(trial.ask(x, one) == 200 for x in services for one in live))
        assert all(x.process.poll() is None for x in rig.processes)
        assert [len(worker.started) for worker in workers] == [1] * len(workers)
    print(dict(trial.statuses))
    return trial.statuses


@pytest.mark.sweep
def test_a_sample_of_tampering_gives_no_wrong_answer(tmp_path):
    events = [(flip_a_bit, "blobs"), ("cp", "-r"), (cut_short, "models")]
    assert tamper(tmp_path, 0, events, ["arrays"], size=1)["UNAVAILABLE"]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [1, 2])
def test_every_kind_of_tampering_gives_no_wrong_answer(tmp_path, seed):
    events = [(damage, kind) for damage in DAMAGES for kind in ("blobs", "blobs", "models")]
    events += 2 * [("cp", "-r"), ("cp", "-a"), ("rsync", "-a"), ("rsync", "-a", "--delete")]
    events += 2 * [("rsync", "-r", "--inplace", "--delete")]
    random.Random(seed).shuffle(events)
    assert tamper(tmp_path, seed, events, ["arrays", "onnx"], size=2)[503]
