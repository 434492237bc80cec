"""Runs Python with the packages and the redis-server that `make pack-gpu` has put beside this file.

Its arguments are Python's own, as in `python3 .kmgpu/run.py -m tools.gpu.trial --seconds 300`.
It uses the source tree that it is started in, and anywhere else the one that was packed.
"""

import hashlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def unpacked(name: str) -> Path:
    """The archive's folder in the user's cache. It is unpacked the first time."""
    archive = HERE / f"{name}.tar.xz"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelmill-packs")
    folder = cache / f"{name}-{hashlib.sha256(archive.read_bytes()).hexdigest()[:16]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch, tarfile.open(archive) as tar:
            tar.extractall(Path(scratch, name), filter="data")
            Path(scratch, name).rename(folder)
    return folder


def main() -> None:
    wanted = json.loads((HERE / "contents.json").read_text())["python"]
    if (found := "{}.{}".format(*sys.version_info)) != wanted:
        sys.exit(
            f"{HERE} is for Python {wanted}, and this is {found}: "
            f"pack again with `make pack-gpu ARGS='--python {found}'`"
        )
    packages = unpacked("packages")
    source = Path.cwd() if Path("tools/gpu/run.py").exists() else unpacked("source")
    for name, paths in [("PYTHONPATH", [source, packages / "site"]), ("PATH", [packages / "bin"])]:
        os.environ[name] = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))
    # The machine's own plugins were not made for the packed pytest.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="xdist.plugin")
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
