"""A real S3 server on loopback: SeaweedFS, which conda-forge has as `seaweedfs`."""

import contextlib
import json
import shutil
import subprocess

import httpx
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.servers import free_port, wait_until

KEY, SECRET = "store-key", "hush-7d20aa"
URL = "s3://models/team"


class Seaweed:
    def __init__(self, folder):
        if not shutil.which("weed"):
            pytest.skip("SeaweedFS's `weed` is not on the PATH")
        identity = {"name": "tests", "actions": ["Admin", "Read", "List", "Write"]}
        identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{end}": free_port() for part in parts for end in ("", ".grpc")}
        command = [
            *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
            *("-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with (folder / "weed.log").open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        self.env = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        config = {name.lower(): value for name, value in self.env.items()}
        self.bucket = S3Store.from_url(
            f"{URL}/model-store",
            config=config,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def wait_until_ready(self):
        def takes_an_object():
            assert self.process.poll() is None, "SeaweedFS exited"
            with contextlib.suppress(httpx.TransportError, BaseError, FileNotFoundError):
                httpx.post(f"{self._filer}/buckets/models/", trust_env=False)
                self.bucket.put("probe", b"1")
                self.bucket.delete("probe")
                return True

        wait_until(takes_an_object, seconds=120)

    def sizes(self):
        return {one["path"]: one["size"] for one in self.bucket.list().collect()}

    def stop(self):
        self.process.kill()
        self.process.wait()
