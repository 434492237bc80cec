"""Other projects' clients. Their requirements conflict with ours, so each has an environment."""

import subprocess
import sys
from pathlib import Path

GENERATOR = "openapi-python-client==0.29.1"
KSERVE = "kserve==0.21.0"
MLSERVER = "mlserver==1.7.0"


def python_with(requirement):
    """The interpreter of an environment inside this one, which is installed on first use."""
    folder = Path(sys.prefix, "clients", requirement.replace("==", "-"))
    python, installed = folder / "bin/python", folder / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        # pip's resolver finds no versions that suit MLServer's requirements, and uv's does.
        install = ["pip", "install", "--quiet", "--python", python, requirement]
        subprocess.run([sys.executable, "-m", "uv", *install], check=True)
        installed.touch()
    return python
