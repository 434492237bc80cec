"""Run benchmarks one after another, each in a process of its own, and publish their figures."""

import argparse
import os
import subprocess
import sys

from benchmarks.publish import publish

COMMANDS = {
    "compile": ["benchmarks.compile"],
    "cpu": ["benchmarks.cpu", "headline"],
    "programs": ["benchmarks.jit.programs"],
    "npbench": ["benchmarks.jit.npbench"],
    "stencils": ["benchmarks.jit.stencils"],
    "products": ["benchmarks.cpu.products"],
    "fourier": ["benchmarks.cpu.fourier"],
    "linear_algebra": ["benchmarks.cpu.linear_algebra"],
    "models": ["benchmarks.models"],
    "precision": ["benchmarks.models.precision"],
    "decoding": ["benchmarks.models.decoding"],
    "pytorch": ["benchmarks.pytorch"],
    "model_start": ["benchmarks.model_start"],
    "serving": ["benchmarks.serving"],
    "wire": ["benchmarks.serving.wire"],
    "sweep": ["benchmarks.cpu", "sweep"],
    "fleet": ["benchmarks.fleet"],
    "tensors": ["benchmarks.serving.tensors"],
    "interfaces": ["benchmarks.serving.interfaces"],
    "jit": ["benchmarks.jit"],
    "export": ["benchmarks.cpu.export"],
    "sass": ["benchmarks.sass"],
}
DEFAULT = ["compile", "cpu", "programs", "products", "wire"]


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(COMMANDS)}, or all")
    names = parser.parse_args().names or DEFAULT
    if unknown := set(names) - {*COMMANDS, "all"}:
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(COMMANDS)}")
    # These would hold NumPy's BLAS to older kernels than the processor can run.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    # BLAS's threads spin for 2^20 cycles, and not for so long that they take the next one's turn.
    environment["OPENBLAS_THREAD_TIMEOUT"] = "20"
    for name in COMMANDS if "all" in names else names:
        subprocess.run([sys.executable, "-m", *COMMANDS[name]], env=environment, check=True)
    publish()


if __name__ == "__main__":
    main()
