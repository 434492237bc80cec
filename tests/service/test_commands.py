"""`kernelmill serve` and `kernelmill warm`, and their settings."""

import subprocess

import pytest

from service.errors import UsageError
from service.factory import open_cache
from service.settings import Settings
from tests.servers import KERNELMILL, ROOT, environment
from tests.service.calls import answer


def kernelmill(*arguments, **settings):
    env = environment(compile_processes=1, **settings)
    command = [*KERNELMILL, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)


def failure(*arguments, **settings):
    result = kernelmill(*arguments, **settings)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_help_imports_nothing_slow():
    script = "import sys, service.cli; print(*sys.modules)"
    modules = subprocess.check_output([KERNELMILL[0], "-c", script], cwd=ROOT, text=True).split()
    assert not {"numpy", "llvmlite", "fastapi", "pydantic", "redis", "celery"} & set(modules)
    assert "KERNELMILL_API_KEYS" in kernelmill("serve", "--help").stdout


def test_serve_refuses_to_go_beyond_loopback_without_keys():
    assert "--api-keys" in failure("serve", host="0.0.0.0", port=0)


@pytest.mark.parametrize("name", ["api_keys", "api_key"])
def test_serve_refuses_an_empty_variable_for_keys(name):
    assert f"KERNELMILL_{name.upper()} is empty" in failure("serve", port=0, **{name: ""})


@pytest.mark.sweep
def test_serve_says_when_its_port_is_taken(server):
    assert "already in use" in failure("serve", "--port", server.http.base_url.port)


def test_an_option_overrides_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    for name, value in {"PORT": "1", "REDIS": "", "MAX_JSON_BYTES": "1 MiB"}.items():
        monkeypatch.setenv(f"KERNELMILL_{name}", value)
    settings = Settings.load(port=2, host=None)
    assert (settings.port, settings.redis, settings.max_json_bytes) == (2, None, 2**20)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("redis", "localhost:6379"),
        ("redis", "redis://:secret#1@localhost"),
        ("redis", "redis://:12/secret@localhost"),
        ("api_keys", ""),
        ("api_keys", " , "),
        ("api_keys", "a secret"),
        ("target", "sm_1"),
        ("max_rank", 0),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_repeated(name, value):
    with pytest.raises(UsageError, match=f"KERNELMILL_{name.upper()}") as raised:
        Settings.load(**{name: value})
    assert "secret" not in str(raised.value)


def test_an_unknown_option_in_the_redis_url_is_refused_at_the_start():
    with pytest.raises(UsageError, match="option"):
        open_cache(Settings.load(redis="redis://127.0.0.1:1?pasword=secret"))


def test_warm_fills_the_cache_that_a_server_reads(tmp_path, start_server):
    choice = ("--op", "exp,where", "--op", "cast", "--dtype", "f16,int8", "--target", "sm_90")
    first = kernelmill("warm", "--cache-dir", tmp_path, *choice)
    assert first.stdout.endswith(" compiled, 0 already cached\n"), first.stderr
    http = start_server(cache_dir=tmp_path, target="sm_90").http
    for request in (
        {"op": "Exp", "dtype": "float16"},
        {"op": "Exp", "dtype": "float16", "shape": [1000, 37]},
        {"op": "SelectV2", "dtype": "int8", "shape": [5]},
        {"op": "Cast", "dtype": "int8", "attrs": {"to": "float16"}},
    ):
        assert answer(http.post("/v1/compile", json=request))["cached"], request


def test_warm_fails_when_its_kernels_would_be_lost(redis_server):
    redis_server.stop()
    assert "shared cache" in failure("warm", "--redis", redis_server.url, "--op", "Neg")


def test_warm_says_when_there_is_nothing_to_compile():
    assert "accepts int8" in failure("warm", "--op", "Exp", "--dtype", "i8")
