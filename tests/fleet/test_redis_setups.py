"""Redis as operators really run it: with an ACL, with snapshots, and with a failover."""

import re
import tempfile
from pathlib import Path

import pytest

from tests.docs.pages import blocks
from tests.fleet.load import add
from tests.fleet.rig import Rig, wait_for_workers
from tests.servers import ROOT, wait_until

LARGE = 40_000  # Too many elements to ride in a job's message.


def documented(start):
    (block,) = (x for x in blocks(ROOT / "docs/deployment.md") if x.text.startswith(start))
    return block.text


@pytest.mark.sweep
def test_the_documented_user_is_enough_and_a_worker_that_is_refused_says_why(tmp_path):
    with Rig(tmp_path, lease_seconds=2) as rig:

        def set_rules(*rules):
            rig.redis.client.execute_command("ACL", "SETUSER", "kernelmill", *rules)

        set_rules(*documented("ACL SETUSER").split()[3:], "-info", "-config|get")
        url = f"redis://kernelmill:PASSWORD@127.0.0.1:{rig.redis.port}"
        foreign = {"CELERY_RESULT_BACKEND": "db+nonsense://", "CELERY_LOADER": "missing"}
        api, worker = rig.serve(redis=url, env=foreign), rig.worker(redis=url, env=foreign)
        for forbidden in (None, "@scripting", "brpop"):
            if forbidden:
                set_rules(f"-{forbidden}")
                wait_for_workers(api, 0)
                reason = f"{'brpop' if forbidden == 'brpop' else 'evalsha'}' command"
                assert re.search(f"cannot take jobs: .*{reason}", worker.log)
                wait_until(lambda reason=reason: re.search(f"is failing: .*{reason}", api.log))
                assert api.metric("failing_workers", device="cpu") == 1
                assert add(api.http)[:2] == (200, "local")
                set_rules(f"+{forbidden}")
            wait_for_workers(api, 1)
            assert add(api.http, LARGE)[:2] == (200, worker.name)
            assert api.http.post("/v1/compile", json={"op": "Abs", "dtype": "int8"}).is_success
        assert api.metric("cache_lookups_total", outcome="error") == 0
        assert "Redis forbids INFO" in api.log


@pytest.mark.sweep
def test_the_service_warns_of_a_redis_that_saves_and_the_documented_one_does_not(tmp_path):
    lines = [line.split() for line in documented("maxmemory").splitlines()]
    options = [word for name, value in lines for word in (f"--{name}", value.strip('"'))]
    with Rig(tmp_path, "--save", "60 1", "--appendonly", "yes", *options) as rig:
        assert rig.serve().http and "WARNING" not in rig.processes[-1].log
        rig.redis.client.config_set("save", "3600 1")
        assert rig.serve().http and "Redis saves to its disk" in rig.processes[-1].log


@pytest.mark.sweep
def test_a_failover_is_followed(tmp_path, start_redis):
    """A link to a socket stands for the DNS name that a managed Redis moves to its new primary."""
    with tempfile.TemporaryDirectory() as folder, Rig(tmp_path, lease_seconds=2) as rig:
        old, new = (start_redis("--unixsocket", f"{folder}/{name}") for name in ("old", "new"))
        name = Path(folder, "primary")
        name.symlink_to("old")
        api, worker = rig.serve(redis=f"unix://{name}"), rig.worker(redis=f"unix://{name}")
        wait_for_workers(api, 1)
        assert add(api.http, LARGE)[:2] == (200, worker.name)

        old.client.replicaof("127.0.0.1", new.port)
        wait_until(lambda: api.metric("redis_up") == 0)
        assert "read-only replica" in api.log
        Path(folder, "moved").symlink_to("new")
        Path(folder, "moved").replace(name)

        wait_until(lambda: "takes jobs again" in worker.log and api.metric("redis_up"))
        wait_for_workers(api, 1)
        for size in (3, LARGE, 3, LARGE):
            assert add(api.http, size)[:2] == (200, worker.name)
        assert api.metric("retries_total") == 0
        compiled = api.http.post("/v1/compile", json={"op": "Abs", "dtype": "int8"}).json()
        assert new.client.keys(f"*{compiled['id']}")
