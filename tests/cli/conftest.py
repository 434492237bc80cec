"""The command, called in this process to save a second of imports on each test."""

import os
import shlex
import sys

import pytest

from service.cli import main


class Terminal:
    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def __call__(self, line):
        """What a command that succeeds prints."""
        code, printed = self._call(line)
        assert not code
        return printed.out

    def fails(self, line):
        """The one line that a command that fails gives. Python prints it and exits with 1."""
        code, printed = self._call(line)
        assert isinstance(code, str), printed
        assert (printed.out, printed.err, "\n" in code) == ("", "", False)
        return code

    def _call(self, line):
        self._monkeypatch.setattr(sys, "argv", ["kernelmill", *shlex.split(line)])
        self._monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, self._capsys.readouterr()


@pytest.fixture
def cli(tmp_path, tmp_path_factory, monkeypatch, capsys):
    """In an empty folder, with no service."""
    for name in [name for name in os.environ if name.startswith("KERNELMILL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELMILL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    return Terminal(monkeypatch, capsys)


@pytest.fixture(params=["in process", "by url"])
def either_cli(request, cli, monkeypatch):
    if request.param == "by url":
        monkeypatch.setenv("KERNELMILL_URL", request.getfixturevalue("server").url)
    return cli
