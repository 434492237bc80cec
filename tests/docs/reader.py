"""Someone who types a page's blocks in order, in an empty folder beside a running service."""

import contextlib
import io
import linecache
import re
import shlex
import subprocess
import sys

from tests.servers import ROOT, environment

_PYTHON = shlex.quote(sys.executable)
_SERVICE_URL = re.compile(r"http://(127\.0\.0\.1|localhost):8000")
_REDIS_URL = re.compile(r"""redis://[^\s"']+""")

# The last --host and --port win, which keeps every server on a free loopback port.
_COMMANDS = {
    "python": f'exec {_PYTHON} "$@"',
    "kernelmill": """
        case "$*" in
        *--help*) exec python -m service "$@";;
        serve*) exec python -m tests.docs.daemon python -m service "$@" --host 127.0.0.1 --port 0;;
        worker*) exec python -m tests.docs.daemon python -m service "$@";;
        *) exec python -m service "$@";;
        esac""",
    # Of the project's own targets, one is this very test run, and others take many minutes.
    "make": f"""
        PATH="${{PATH#*:}}"
        case "$*" in
        *-C*) exec make "$@";;
        *) exec make --dry-run -C {shlex.quote(str(ROOT))} "$@";;
        esac""",
}


def pointed_at(text, service_url):
    return _SERVICE_URL.sub(lambda _: service_url(), text)


class Reader:
    """`service_url` and `redis_url` are called only if a block needs that server."""

    def __init__(self, scratch, service_url, redis_url):
        self._service_url = service_url
        self._redis_url = redis_url
        self._variables = {"__name__": "__main__"}
        self._folder, commands = scratch / "work", scratch / "bin"
        self._folder.mkdir()
        commands.mkdir()
        (self._folder / "examples").symlink_to(ROOT / "examples")
        for name, script in _COMMANDS.items():
            (commands / name).write_text(f"#!/bin/sh\n{script}\n")
            (commands / name).chmod(0o755)
        env = environment(cache_dir=scratch / "cache", store=scratch / "store", compile_processes=1)
        self._env = env | {
            "PATH": f"{commands}:{env['PATH']}",
            "PYTHONPATH": str(ROOT),
            "no_proxy": "127.0.0.1",
        }

    def run(self, block):
        """What the block prints."""
        text = pointed_at(block.text, self._service_url)
        text = _REDIS_URL.sub(lambda _: self._redis_url(), text)
        return {"sh": self._shell, "python": self._python}[block.language](text, block.place)

    def _shell(self, text, place):
        # The examples' own default is port 8000.
        service = {"KERNELMILL_URL": self._service_url()} if "examples/" in text else {}
        result = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", text],
            cwd=self._folder,
            env=self._env | service,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, f"{place} failed:\n{result.stdout}"
        return result.stdout

    def _python(self, text, place):
        with contextlib.chdir(self._folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            linecache.cache[place] = len(text), None, text.splitlines(keepends=True), place
            exec(compile(text, place, "exec"), self._variables)
        return printed.getvalue()
