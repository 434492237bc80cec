"""Real Redis and Kernelmill processes on free loopback ports."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import redis
from prometheus_client.parser import text_string_to_metric_families
from redis.backoff import NoBackoff
from redis.retry import Retry

ROOT = Path(__file__).parents[1]
KERNELMILL = [sys.executable, "-m", "service"]


def wait_until(condition, seconds=60.0, what=None):
    """The condition's first true value. The time is generous, as the machine may be busy."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what or condition}"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(**settings):
    """This process's environment with only these settings, such as max_rank=4."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("KERNELMILL_")}
    return kept | {f"KERNELMILL_{name.upper()}": str(value) for name, value in settings.items()}


class RedisServer:
    """Keeps nothing on disk, so a restart empties it."""

    def __init__(self, folder, *options, password=None):
        assert shutil.which("redis-server"), "redis-server is missing; `make test` installs it"
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 1))
        self._command = [
            *("redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder),
            *("--save", "", "--maxmemory-policy", "noeviction", *options),
            *(("--requirepass", password) if password else ()),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, what="Redis to start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Server:
    """`kernelmill serve`, with its own cache and store, and one compile process unless told more.

    It starts in the background: `url` and `http` wait for it to be ready.
    """

    def __init__(self, folder, *arguments, env=None, command=KERNELMILL, **settings):
        self.log_path = Path(folder) / "server.log"
        defaults = {"port": 0, "cache_dir": Path(folder) / "cache", "compile_processes": 1}
        defaults["store"] = Path(folder) / "store"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *arguments],
                cwd=ROOT,
                env=environment(**defaults | settings) | (env or {}),
                stdout=log,
                stderr=log,
            )
        self._http = None

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def http(self):
        if self._http is None:
            url = wait_until(self._announced_url, what="the server to start")
            self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
            self._http.get("/readyz")
        return self._http

    @property
    def url(self):
        return str(self.http.base_url).rstrip("/")

    def metric(self, name, **labels):
        """The sum of the samples of kernelmill_<name> that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"kernelmill_{name}" and labels.items() <= sample.labels.items()
        )

    def stop(self):
        if self._http:
            self._http.close()
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()

    def _announced_url(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        found = re.search(r"serving on (http://\S+)\n", self.log)
        return found and found[1]
