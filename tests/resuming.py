"""`--resume`, with which a sweep that was stopped, or that is run in parts, goes on where it was.

A test that has passed is left out until the product's source or the test's own file changes.
"""

import functools
import hashlib

import pytest

from tests.servers import ROOT

_PACKAGES = ("compiler", "kernel_cache", "kernelmill", "service")


def pytest_addoption(parser):
    parser.addoption("--resume", action="store_true", help=__doc__.splitlines()[-1])


def pytest_configure(config):
    if config.option.resume:
        config.pluginmanager.register(_Record(config))


def _digest_of(paths):
    hasher = hashlib.sha256()
    for path in sorted(paths):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()[:16]


class _Record:
    def __init__(self, config):
        files = [x for name in _PACKAGES for x in (ROOT / name).rglob("*") if x.is_file()]
        source = _digest_of(x for x in files if x.suffix != ".pyc")
        self._path = config.cache.mkdir("passed") / source
        self._path.touch()
        self._config, self._called = config, set()
        self._file_digest = functools.cache(lambda name: _digest_of([config.rootpath / name]))

    def _line(self, nodeid):
        return f"{self._file_digest(nodeid.partition('::')[0])} {nodeid}"

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        passed = set(self._path.read_text().splitlines())
        done = {x for x in items if self._line(x.nodeid) in passed}
        self._config.hook.pytest_deselected(items=list(done))
        items[:] = [x for x in items if x not in done]

    def pytest_runtest_logreport(self, report):
        """A test counts once its teardown has passed too. Under xdist the controller writes."""
        if report.when == "call" and report.passed:
            self._called.add(report.nodeid)
        is_done = report.when == "teardown" and report.passed and report.nodeid in self._called
        if is_done and not hasattr(self._config, "workerinput"):
            with self._path.open("a") as file:
                print(self._line(report.nodeid), file=file)

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._path.stat().st_size:
            session.exitstatus = pytest.ExitCode.OK
