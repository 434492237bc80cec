"""Real models through `Engine.load`, against the faster of ONNX Runtime and OpenVINO.

All are given the same file, the same NumPy arrays and as many threads.
"""

from benchmarks.harness import geometric_mean, report
from benchmarks.models.cases import CASES
from benchmarks.models.command import mean_by_model, parse_options
from benchmarks.models.measuring import measure


def main() -> None:
    options = parse_options("benchmarks.models", __doc__, CASES)
    names = options.names
    rows = [row for name in names for row in measure(name, options.threads, options.rounds)]
    speedups = mean_by_model(rows, "speedup")
    summary = {
        "threads": options.threads,
        f"geometric mean speedup of {len(names)} models": geometric_mean(speedups.values()),
        "lowest speedup of a model": min(speedups.values()),
        **{f"{name}: speedup": speedup for name, speedup in speedups.items()},
    }
    report("models", {"Models": rows}, summary, is_whole=options.is_whole)


if __name__ == "__main__":
    main()
