"""The main job, with real processes: an op is compiled over HTTP, cached in Redis and run by a
worker. This needs no test package, and `python -m tests.gpu.main_job` runs it on a real GPU."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from kernel_cache.entry import FORMAT, Entry
from kernelmill import Client
from tests.fleet.rig import Rig
from tests.servers import KERNELMILL, wait_until


@contextlib.contextmanager
def fleet(folder, device="gpu", command=KERNELMILL, worker_env=None):
    """A Redis, a service and a worker. Gives the rig and a client."""
    with Rig(folder) as rig:
        # A service that saw the card would run some jobs itself.
        service = rig.serve(command=command, env={"CUDA_VISIBLE_DEVICES": ""})
        worker = rig.worker(device, command, worker_env)
        wait_until(
            lambda: worker.started or "cannot start" in worker.log or worker.process.poll(),
            seconds=180,
            what="a worker to start",
        )
        assert worker.started, worker.log
        wait_until(lambda: service.http.get("/v1/workers").json()["workers"])
        with Client(service.url) as client:
            yield rig, client


def run_main_job(folder, device="gpu", **fleet_options):
    """Gives the `Execution`."""
    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 512, 1024), np.uint32)
    with fleet(folder, device, **fleet_options) as (rig, client):
        kernel = client.compile("Maximum", [x, y[0]])
        assert not kernel.cached and kernel.cubin.startswith(b"\x7fELF")
        stored = rig.redis.client.get(f"kernelmill:{FORMAT}:{kernel.id}")
        assert Entry.decode(kernel.id, stored).binary == kernel.cubin

        # The plan is made for these shapes, and moves 16 bytes with each access.
        assert kernel.abi is None and len(kernel.launches) == 1
        assert kernel.id != client.compile("Maximum", dtype="uint32").id
        assert "ld.global.nc.v4" in kernel.ptx and "st.global.v4" in kernel.ptx

        done = client.execute("Maximum", [x, y[0]], device=device)
        np.testing.assert_array_equal(done.outputs[0], np.maximum(x, y[0]), strict=True)
        assert done.device == device and done.worker in dict(rig.processes[-1].started)
        if device == "gpu":
            # The worker has compiled nothing, so it ran the very cubin that is in Redis.
            assert (done.kernel, done.cached) == (kernel.id, True)
        return done


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        done = run_main_job(Path(scratch))
    print(f"The GPU worker {done.worker} ran Maximum from its cubin in Redis: {done.timings_ms}")
