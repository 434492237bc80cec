"""Starting the service, or a peer of it, in a process of its own."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.serving.bare_client import Connection, message
from tests.servers import KERNELMILL, environment, free_port, wait_until


@contextlib.contextmanager
def running(command: Sequence[str], ready_path: str) -> Iterator[tuple[int, int]]:
    """Run a server, and give its port and process id once it answers."""
    port = free_port()

    def answers() -> bool:
        with contextlib.suppress(ConnectionRefusedError):
            return bool(Connection(port).ask(message(f"GET {ready_path}", {})))
        return False

    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        env = environment(cache_dir=folder, store=Path(folder, "store"))
        with subprocess.Popen([*command, "--port", str(port)], env=env, stderr=log) as process:
            try:
                wait_until(answers)
                yield port, process.pid
            finally:
                process.terminate()


def service() -> contextlib.AbstractContextManager[tuple[int, int]]:
    """Run `kernelmill serve` with its defaults, which log every request."""
    return running([*KERNELMILL, "serve"], "/readyz")
