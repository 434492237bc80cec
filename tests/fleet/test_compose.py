"""The compose file, with no Docker engine: its own commands and environment, run as processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import redis
import yaml

from kernel_cache.redis_store import key_of
from service.settings import PREFIX, Settings
from tests.fleet.load import add
from tests.models.dense import check_runs, upload
from tests.ptx import StandInGpus
from tests.servers import ROOT, environment, free_port, wait_until
from tests.service.calls import answer

DOCKER = ROOT / "docker"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SECRETS = {"REDIS_PASSWORD": "a", "KERNELMILL_API_KEYS": "b"}


def new_secrets(folder):
    subprocess.run([DOCKER / "new-secrets.sh"], cwd=folder, check=True, capture_output=True)
    return dict(line.split("=") for line in (folder / ".env").read_text().split())


def services_with(variables):
    """The services as Compose reads them, where `.env` holds these variables."""

    def substitute(found):
        name, kind, fallback = found.groups()
        return variables[name] if kind == "?" else variables.get(name, fallback)

    text = (DOCKER / "compose.yaml").read_text()
    while "${" in text:  # The innermost first.
        text = re.sub(r"\$\{(\w+):([-?])([^{}]*)}", substitute, text)
    services = yaml.safe_load(text)["services"]
    for service in services.values():
        given = {name: x or variables.get(name) for name, x in service["environment"].items()}
        service["environment"] = {name: str(x) for name, x in given.items() if x is not None}
    return services


def install_as_the_image_does(folder, python, constraints):
    """A new environment, made by the Dockerfile's own lines from the files that it copies."""
    source, venv = folder / "source", folder / "venv"
    source.mkdir()
    dockerfile = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
    for name in copied_into_the_image():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    if constraints is not None:
        (source / "constraints.txt").write_text(constraints)
    line = re.search(r"^RUN python (.*pip install.*)", dockerfile, re.M)[1]
    command = f"'{python}' {line.replace('/opt/kernelmill', str(venv))}"
    # Writing bytecode for modules that are never imported would take most of the time.
    env = outside_this_checkout() | {"EXTRAS": "", "PIP_COMPILE": "0", "PIP_QUIET": "2"}
    subprocess.run(["sh", "-c", command], cwd=source, env=env, check=True)
    return venv


def copied_into_the_image():
    lines = re.findall(r"COPY (\w.*) \S+", (DOCKER / "Dockerfile").read_text())
    return {name for names in lines for name in names.split()}


def outside_this_checkout():
    """Processes keep their bytecode, or each would compile the installed packages again."""
    left_out = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    return {name: x for name, x in environment().items() if name not in left_out}


def lowest_versions():
    dependencies = PROJECT["project"]["dependencies"]
    bounds = [re.match(r"([\w-]+).*?>=([\d.]+)", one).groups() for one in dependencies]
    return "".join(f"{name}=={version}\n" for name, version in bounds)


def newest_python():
    """Of those on the PATH and those that pyenv has installed."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]
    found = {
        (int(path.suffix[1:]), path)
        for folder in folders
        for path in folder.glob("python3.[1-9][0-9]")
        if subprocess.run([path, "-c", "import ensurepip"], capture_output=True).returncode == 0
    }
    return max(found)[1]


class LocalCompose(contextlib.ExitStack):
    """Only addresses are changed, to free ones on loopback."""

    def __init__(self, folder, services, venv):
        super().__init__()
        self.port, self.redis_port = str(free_port()), str(free_port())
        self._folder, self._services = folder, services
        self._programs = {name: venv / "bin" / name for name in ("kernelmill", "python")}
        # The stand-in for CuPy needs the tests, and must not bring the checkout's packages along.
        gpus = StandInGpus(folder / "gpus")
        (folder / "gpus/tests").symlink_to(ROOT / "tests")
        self._gpu_env = gpus.environment | {"PYTHONPATH": f"{gpus.import_path}:{folder}/gpus"}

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
        command = [self._programs.get(program, program), *([port, self.redis_port] if port else [])]
        env = outside_this_checkout() | (self._gpu_env if name == "gpu-worker" else {})
        env |= {key: self._moved(x) for key, x in self._services[name]["environment"].items()}
        return runner([*command, *arguments, *more], cwd=self._folder, env=env, **options)

    def _moved(self, text):
        text = re.sub(r"\b8000\b", self.port, text).replace("0.0.0.0", "127.0.0.1")
        text = text.replace("/var/lib/kernelmill", str(self._folder / "volume"))
        return text.replace("@redis:6379", f"@127.0.0.1:{self.redis_port}")


@pytest.mark.parametrize(
    "versions",
    ["pinned", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("lowest", "newest python"))],
)
def test_a_plain_install_serves_from_its_workers_and_its_warmed_cache(tmp_path, versions):
    """It needs a package index."""
    python = newest_python() if versions == "newest python" else sys.executable
    constraints = lowest_versions() if versions == "lowest" else None
    venv = install_as_the_image_does(tmp_path, python, constraints)
    secrets = new_secrets(tmp_path)
    services = services_with(secrets | {"WARM_TARGETS": "sm_90"})
    with LocalCompose(tmp_path, services, venv) as compose:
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
            compiled = answer(http.post("/v1/compile", json={"op": "Erf", "dtype": "float64"}))
            cubin = http.get(compiled["artifacts"]["cubin"]).content
            assert (cubin[:4], compiled["cached"]) == (b"\x7fELF", False)
            upload(http, "dense")
            assert (tmp_path / "volume/model-store/models/dense/1.json").exists()
            check_runs(http, "dense")
            store = redis.Redis(port=compose.redis_port, password=secrets["REDIS_PASSWORD"])
            assert store.get(key_of(compiled["id"])).endswith(cubin)

        run = [venv / "bin/kernelmill", "run", "x * 2", "x=[1, 21]", "--dtype", "int8"]
        assert b"42" in subprocess.check_output(run, cwd=tmp_path, env=outside_this_checkout())

        ping = ["redis-cli", "-p", compose.redis_port, "ping"]
        assert "NOAUTH" in subprocess.run(ping, capture_output=True, text=True).stdout
        for process in processes.values():
            process.terminate()
        assert [process.wait(60) for process in processes.values()] == [0, 0, 0]
    for log in tmp_path.glob("*.log"):
        assert not any(word in log.read_text() for word in [*secrets.values(), "Traceback"])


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
    services = services_with(SECRETS)
    assert {name: one["ports"] for name, one in services.items() if "ports" in one} == {
        "api": ["127.0.0.1:8000:8000"]
    }
    assert all("restart" in service for service in services.values())
    assert "--maxmemory-policy noeviction" in " ".join(services["redis"]["command"])


def test_settings_in_the_env_file_reach_the_containers_and_nothing_else_does():
    # The compose file decides the address, and with Redis the cache has no folder.
    fixed = {"host", "port", "cache_dir", "cache_disk_bytes"}
    settings = {PREFIX + name.upper(): "300" for name in Settings.model_fields.keys() - fixed}
    services = services_with(SECRETS | settings | {"STRIPE_KEY": "unrelated"})
    assert services["api"]["environment"].items() >= settings.items(), "list it in x-environment"
    for name, service in services.items():
        assert "env_file" not in service
        assert "STRIPE_KEY" not in service["environment"]
        assert ("KERNELMILL_API_KEYS" in service["environment"]) == (name == "api")
        assert name == "redis" or service["stop_grace_period"] == "300s10s"


def test_some_service_waits_for_each_one_that_exits():
    """Or `docker compose up --wait` would take that exit for a failure."""
    services = services_with(SECRETS)
    awaited = {
        name
        for service in services.values()
        for name, dependency in service.get("depends_on", {}).items()
        if dependency["condition"] == "service_completed_successfully" and "profiles" not in service
    }
    assert awaited == {name for name, service in services.items() if "healthcheck" not in service}


def test_the_image_is_built_from_every_package_and_does_not_run_as_root():
    dockerfile = (DOCKER / "Dockerfile").read_text()
    copied = copied_into_the_image()
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied == {*packages, "pyproject.toml", "constraints.txt", PROJECT["project"]["readme"]}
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
    secrets = new_secrets(tmp_path)
    ours = services_with(secrets)
    assert json.loads(config().stdout)["services"].keys() == ours.keys() - {"gpu-worker"}
    more = {"KERNELMILL_EXECUTE_SECONDS": "120.5", "KERNELMILL_REDIS": "redis://other", "X": "y"}
    with (tmp_path / ".env").open("a") as settings:
        settings.writelines(f"{name}={value}\n" for name, value in more.items())
    theirs = json.loads(config("--profile", "gpu").stdout)["services"]
    assert theirs["api"]["stop_grace_period"] == "2m10.5s"
    assert theirs["api"]["build"]["context"] == str(tmp_path)
    for name, service in services_with(secrets | more).items():
        assert theirs[name]["command"] == service["command"]
        given = {key: x for key, x in theirs[name]["environment"].items() if x is not None}
        assert given == service["environment"]
