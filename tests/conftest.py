"""Fixtures that all tests share, and the choice of whether to collect those for a real GPU."""

import collections
import contextlib
import gc
import os
import uuid
from pathlib import Path

import pytest

from kernelmill import Client
from service.engine import Engine
from service.system.resources import usable_cores
from tests.gpu.engines import has_gpu
from tests.servers import RedisServer, Server

# JAX is only a reference here. On a GPU, each of its processes would take most of the memory.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# In each new process, OpenBLAS's idle threads would spin, and take time from other tests.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
_PYTORCH = Path(__file__).with_name("pytorch")


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests only wait for a server or a deadline."""
    return usable_cores() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Tens of thousands of cases last the whole run, so the garbage collector need not see them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # Compiles make many objects and few cycles.
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """Those tests import PyTorch, which takes seconds, and which `make test` does not install."""
    return (collection_path == _PYTORCH and "pytorch" not in config.option.markexpr) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    cases = collections.Counter()
    for item in items:
        if item.path.parent == _PYTORCH:
            item.add_marker("pytorch")
        is_plain = not any(map(item.get_closest_marker, ("sweep", "gpu")))
        if is_plain and (sampled := item.get_closest_marker("sampled")):
            if cases[item.function] % sampled.kwargs.get("every", 3):
                item.add_marker("sweep")
            cases[item.function] += 1
    # Thousands of skips would hide the few that matter. `-m gpu` still selects these tests.
    if not (has_gpu() or "gpu" in config.option.markexpr):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("gpu")])
        items[:] = [x for x in items if not x.get_closest_marker("gpu")]


@pytest.fixture(scope="session", autouse=True)
def _session_cache_folder(tmp_path_factory):
    os.environ["KERNELMILL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _cache_folder(monkeypatch, _session_cache_folder):
    """A test's own engines and processes start with nothing on disk."""
    folder = os.path.join(os.environ["KERNELMILL_CACHE_DIR"], uuid.uuid4().hex)
    monkeypatch.setenv("KERNELMILL_CACHE_DIR", folder)


@pytest.fixture(scope="session")
def cpu_engine():
    """For a test that runs nothing on a GPU, and so needs no twin for a real one."""
    return Engine()


@contextlib.contextmanager
def _starter(kind, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            started = kind(tmp_path_factory.mktemp(kind.__name__), *arguments, **options)
            stack.callback(started.stop)
            return started

        yield start


@pytest.fixture
def start_redis(tmp_path_factory):
    """start_redis(*redis_options, password=None) gives a RedisServer for this test."""
    with _starter(RedisServer, tmp_path_factory) as start:
        yield start


@pytest.fixture
def redis_server(start_redis):
    return start_redis()


@pytest.fixture
def start_server(tmp_path_factory):
    """start_server(*arguments, env=None, **settings) gives a Server for this test."""
    with _starter(Server, tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="module")
def start_module_server(tmp_path_factory):
    """As start_server, for a fixture that a module's tests share."""
    with _starter(Server, tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with the default settings. Other tests use it too, so its cache is not empty."""
    with _starter(Server, tmp_path_factory) as start:
        yield start()


@pytest.fixture(scope="session")
def http(server):
    """An httpx client on that server."""
    return server.http


@pytest.fixture(scope="session")
def client(server):
    """A kernelmill.Client on that server."""
    with Client(server.url) as client:
        yield client
