"""A real S3 server on loopback: SeaweedFS, which conda-forge has as `seaweedfs`."""

import contextlib
import json
import shutil
import subprocess
import sys

import httpx
import pytest
from obstore.exceptions import BaseError

from tests.models.buckets import KEY, SECRET, Bucket
from tests.servers import free_port, wait_until


class Seaweed(Bucket):
    def __init__(self, folder):
        # `make sweep` installs it in the environment, unless it is on the PATH.
        if not (weed := shutil.which("weed") or shutil.which(f"{sys.prefix}/seaweedfs/bin/weed")):
            pytest.skip("SeaweedFS's `weed` is not installed")
        identity = {"name": "tests", "actions": ["Admin", "Read", "List", "Write"]}
        identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{end}": free_port() for part in parts for end in ("", ".grpc")}
        command = [
            *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
            *("-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with (folder / "weed.log").open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        super().__init__(ports["s3.port"])

    def wait_until_ready(self):
        def takes_objects():
            assert self.process.poll() is None, "SeaweedFS exited"
            with contextlib.suppress(httpx.TransportError, BaseError, FileNotFoundError):
                httpx.post(f"{self._filer}/buckets/models/", trust_env=False)
                # A new server takes one write, and holds the next for 15 s while it adds volumes.
                for _ in range(2):
                    self.client.put("probe", b"1")
                self.client.delete("probe")
                return True

        wait_until(takes_objects, seconds=120)

    def stop(self):
        self.process.kill()
        self.process.wait()
