"""Float models at each precision, against ONNX Runtime's float32 and OpenVINO's bfloat16.

A speedup here may compare unlike arithmetic, so every figure names the precision of both sides.
"""

import functools
from collections.abc import Iterator

from benchmarks.harness import Row, geometric_mean, interleaved, report
from benchmarks.models.cases import CASES
from benchmarks.models.command import mean_by_model, parse_options
from benchmarks.models.contenders import in_kernelmill, in_onnxruntime, in_openvino
from benchmarks.models.measuring import clock_from_rest
from tools.real_models import model_path

MODELS = (
    "minilm",
    "resnet18",
    "resnet50",
    "dinov2-small",
    "mobilenetv3",
    "efficientnet-b0",
    "unet",
)

_EXACT, _NARROW = "onnxruntime float32", "openvino bfloat16"
_PAIRS = (("high", _EXACT), ("medium", _EXACT), ("medium", _NARROW))
# How far each precision may be from ONNX Runtime's output, as a share of its largest element.
_MOST_DIFFERENCE = {"high": 1e-4, "medium": 0.1}


def measure(model: str, threads: int, rounds: int) -> Iterator[Row]:
    path = model_path(model)
    runs = {level: in_kernelmill(path, threads, level) for level in _MOST_DIFFERENCE}
    runs[_EXACT] = in_onnxruntime(path, threads)
    for case in CASES[model](model):
        runs[_NARROW] = in_openvino(path, threads, case.shapes, "bf16")
        calls = {who: functools.partial(case.job, run) for who, run in runs.items()}
        expected = calls[_EXACT]()
        differences = {
            who: float(abs(call() - expected).max() / abs(expected).max())
            for who, call in calls.items()
            if who != _EXACT
        }
        for level, most in _MOST_DIFFERENCE.items():
            assert differences[level] < most, f"{model} at {level} differs by {differences[level]}"
        seconds = interleaved(calls, rounds=rounds, sample_seconds=0.05, clock=clock_from_rest)
        yield {
            "model": model,
            "case": case.name,
            **{f"{who} ms": 1e3 * time for who, time in seconds.items()},
            **{f"{ours} over {peer}": seconds[peer] / seconds[ours] for ours, peer in _PAIRS},
            **{f"{who} difference": f"{x:.0e}" for who, x in differences.items()},
        }


def main() -> None:
    options = parse_options("benchmarks.models.precision", __doc__, MODELS)
    names = options.names
    rows = [row for name in names for row in measure(name, options.threads, options.rounds)]
    summary: dict[str, float] = {"threads": options.threads}
    for figure in (f"{ours} over {peer}" for ours, peer in _PAIRS):
        speedups = mean_by_model(rows, figure)
        summary[f"{figure}: mean of {len(names)} models"] = geometric_mean(speedups.values())
        summary |= {f"{figure}: {name}": speedup for name, speedup in speedups.items()}
    report("precision", {"Models": rows}, summary, is_whole=options.is_whole)


if __name__ == "__main__":
    main()
