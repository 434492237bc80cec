"""The compose file, with no Docker engine: its own commands and environment, run as processes."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tomllib

import httpx
import pytest
import yaml

from tests.fleet.load import add
from tests.ptx import StandInGpus
from tests.servers import KERNELMILL, ROOT, environment, free_port, wait_until
from tests.service.calls import answer

DOCKER = ROOT / "docker"
PROGRAMS = {"kernelmill": KERNELMILL, "python": [sys.executable]}


def new_secrets(folder):
    subprocess.run([DOCKER / "new-secrets.sh"], cwd=folder, check=True, capture_output=True)
    return dict(line.split("=") for line in (folder / ".env").read_text().split())


def services_with(variables):
    def substitute(found):
        name, kind, fallback = found.groups()
        return variables[name] if kind == "?" else variables.get(name, fallback)

    text = re.sub(r"\$\{(\w+):([-?])([^}]*)}", substitute, (DOCKER / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


class LocalCompose(contextlib.ExitStack):
    """Only addresses are changed, to free ones on loopback."""

    def __init__(self, folder, services):
        super().__init__()
        self.port, self.redis_port = str(free_port()), str(free_port())
        self._folder, self._services = folder, services
        self._gpus = StandInGpus(folder / "gpus")

    def start(self, name):
        service = self._services[name]
        words = ["kernelmill", *service["command"]] if "build" in service else service["command"]
        binding = ["--bind", "127.0.0.1", "--dir", self._folder] if name == "redis" else []
        with (self._folder / f"{name}.log").open("wb") as log:
            process = self._run(subprocess.Popen, name, words, *binding, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def is_healthy(self, name):
        kind, *words = self._services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self._run(subprocess.run, name, words, capture_output=True).returncode == 0

    def _run(self, runner, name, words, *more, **options):
        program, *arguments = map(self._moved, words)
        port = {"redis-server": "--port", "redis-cli": "-p"}.get(program)
        command = [*PROGRAMS.get(program, [program]), *([port, self.redis_port] if port else [])]
        env = environment() | (self._gpus.environment if name == "gpu-worker" else {})
        env |= {key: self._moved(x) for key, x in self._services[name]["environment"].items()}
        return runner([*command, *arguments, *more], cwd=ROOT, env=env, **options)

    def _moved(self, text):
        text = re.sub(r"\b8000\b", self.port, text).replace("0.0.0.0", "127.0.0.1")
        return text.replace("@redis:6379", f"@127.0.0.1:{self.redis_port}")


def test_the_stack_serves_from_its_workers_and_its_warmed_cache(tmp_path):
    secrets = new_secrets(tmp_path)
    services = services_with(secrets | {"WARM_TARGETS": "sm_90"})
    with LocalCompose(tmp_path, services) as compose:
        assert not compose.is_healthy("redis")
        compose.start("redis")
        wait_until(lambda: compose.is_healthy("redis"))
        assert not compose.is_healthy("api")
        processes = {name: compose.start(name) for name in services if name != "redis"}
        assert processes.pop("warm").wait(240) == 0
        for name in processes:
            wait_until(lambda name=name: compose.is_healthy(name), what=name)

        with httpx.Client(base_url=f"http://127.0.0.1:{compose.port}", trust_env=False) as http:
            assert http.get("/v1/workers").status_code == 401
            http.headers["Authorization"] = f"Bearer {secrets['KERNELMILL_API_KEYS']}"
            http.timeout = 120
            wait_until(lambda: len(answer(http.get("/v1/workers"))["workers"]) == 2)
            for worker in answer(http.get("/v1/workers"))["workers"]:
                assert add(http, device=worker["device"])[:2] == (200, worker["name"])
            request = {"op": "Exp", "dtype": "bfloat16", "shape": [2**20]}
            compiled = answer(http.post("/v1/compile", json=request))
            assert (compiled["target"], compiled["cached"]) == ("sm_90", True)

        ping = ["redis-cli", "-p", compose.redis_port, "ping"]
        assert "NOAUTH" in subprocess.run(ping, capture_output=True, text=True).stdout
        for process in processes.values():
            process.terminate()
        assert [process.wait(60) for process in processes.values()] == [0, 0, 0]
    for log in tmp_path.glob("*.log"):
        assert not any(secret in log.read_text() for secret in secrets.values())


def test_secrets_are_random_private_and_never_overwritten(tmp_path):
    secrets = new_secrets(tmp_path)
    assert len(set(secrets.values())) == 2
    assert all(re.fullmatch("[0-9a-f]{48}", secret) for secret in secrets.values())
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600
    with pytest.raises(subprocess.CalledProcessError):
        new_secrets(tmp_path)
    for name in secrets:
        with pytest.raises(KeyError, match=name):
            services_with({other: "x" for other in secrets if other != name})


def test_only_the_service_is_published_and_only_on_loopback():
    services = services_with({"REDIS_PASSWORD": "a", "KERNELMILL_API_KEYS": "b"})
    assert {name: one["ports"] for name, one in services.items() if "ports" in one} == {
        "api": ["127.0.0.1:8000:8000"]
    }
    assert all("restart" in service for service in services.values())
    assert "--maxmemory-policy noeviction" in " ".join(services["redis"]["command"])


def test_the_image_is_built_from_every_package_and_does_not_run_as_root():
    dockerfile = (DOCKER / "Dockerfile").read_text()
    copied = {
        name for names in re.findall(r"COPY (\w.*) \S+", dockerfile) for name in names.split()
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied == {*packages, "pyproject.toml", "constraints.txt", project["project"]["readme"]}
    allowed = re.findall(r"^!(.*)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.M)
    assert set(allowed) == copied
    assert re.search(r"^USER [1-9]", dockerfile.rpartition("FROM")[2], re.M)


def compose_command():
    for command in (["docker", "compose"], ["docker-compose"]):
        version = shutil.which(command[0]) and subprocess.run(
            [*command, "version"], capture_output=True, text=True
        )
        if version and version.stdout.startswith("Docker Compose version"):
            return command
    pytest.skip("Docker Compose is not installed")


def test_docker_compose_reads_the_files_as_these_tests_do(tmp_path):
    command = compose_command()
    shutil.copytree(DOCKER, tmp_path / "docker")
    shutil.copy(ROOT / "compose.yaml", tmp_path)

    def config(*options):
        return subprocess.run(
            [*command, *options, "config", "--format", "json"],
            cwd=tmp_path,
            env=environment(),
            capture_output=True,
            text=True,
        )

    assert "run docker/new-secrets.sh first" in config().stderr
    ours = services_with(new_secrets(tmp_path))
    assert json.loads(config().stdout)["services"].keys() == ours.keys() - {"gpu-worker"}
    with (tmp_path / ".env").open("a") as settings:
        settings.write("KERNELMILL_REQUIRE_GPU=1\n")
    theirs = json.loads(config("--profile", "gpu").stdout)["services"]
    assert theirs["api"]["environment"]["KERNELMILL_REQUIRE_GPU"] == "1"
    assert theirs["api"]["build"]["context"] == str(tmp_path)
    for name, service in ours.items():
        assert theirs[name]["command"] == service["command"]
        assert theirs[name]["environment"].items() >= service["environment"].items()
