"""A Redis, services and workers, as real processes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.servers import KERNELMILL, ROOT, RedisServer, Server, environment, wait_until

PASSWORD = "hush-4e1c9b"
# Workers that die or stall on certain expressions.
FRAGILE = [sys.executable, "-m", "tests.fleet.fragile"]


class WorkerCommand:
    """`kernelmill worker`, in a process group of its own."""

    def __init__(self, log_path, arguments, env, command=KERNELMILL):
        self.log_path = log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *arguments],
                cwd=ROOT,
                env=env,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def started(self):
        """The name and id of each process that has taken jobs so far."""
        found = re.findall(r"(\S+) takes jobs for \w+, as process (\d+)", self.log)
        return [(name, int(pid)) for name, pid in found]

    @property
    def name(self):
        return self.wait_for_starts(1)[0][0]

    def wait_for_starts(self, count):
        def enough():
            assert self.process.poll() is None, f"the worker exited:\n{self.log}"
            return len(self.started) >= count

        wait_until(enough, what="a worker to start")
        return self.started

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        if self.process.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()


class Rig(contextlib.ExitStack):
    """`settings` go to every process. Leaving it stops them all, and checks their logs."""

    def __init__(self, folder, *redis_options, **settings):
        super().__init__()
        self._folder = Path(folder)
        self.processes = []
        self.callback(self._check_logs)
        self.redis = RedisServer(folder, *redis_options, password=PASSWORD)
        self.callback(self.redis.stop)
        self._settings = {"redis": self.redis.url, **settings}

    def serve(self, *arguments, **settings):
        return self._keep(Server(self._new_folder(), *arguments, **self._settings | settings))

    def worker(self, device="cpu", command=KERNELMILL, env=None, **settings):
        settings = {"cache_dir": self._folder / "worker-cache"} | settings
        env = environment(**self._settings | settings) | (env or {})
        log_path = self._new_folder() / "worker.log"
        return self._keep(WorkerCommand(log_path, ["worker", "--device", device], env, command))

    def leftovers(self):
        """The keys that belong to jobs."""
        kinds = ("tensor:*", "job:*", "replies:*", "queue:*", "budget")
        return [key for kind in kinds for key in self.redis.client.keys(f"kernelmill:{kind}")]

    def wait_until_clean(self):
        """In less time than a job's tensors take to expire by themselves."""
        wait_until(lambda: not self.leftovers(), seconds=40, what="Redis to hold nothing of a job")

    def _new_folder(self):
        folder = self._folder / str(len(self.processes))
        folder.mkdir()
        return folder

    def _keep(self, process):
        self.processes.append(process)
        self.callback(process.stop)
        return process

    def _check_logs(self):
        for process in self.processes:
            assert PASSWORD not in process.log
            assert "Traceback" not in process.log, process.log[-5000:]


def listed(server):
    return [worker["name"] for worker in server.http.get("/v1/workers").json()["workers"]]


def wait_for_workers(server, count):
    wait_until(lambda: len(listed(server)) == count, what=f"{count} workers to be listed")
