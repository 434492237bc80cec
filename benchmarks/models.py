"""Pretrained models through `Engine.load`, beside ONNX Runtime with the same number of threads.

Both are given the same file and NumPy arrays, and their outputs are compared first.
"""

import argparse
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.harness import geometric_mean, interleaved, report, table
from service.devices.cpu import CpuDevice
from service.engine import Engine
from service.system.resources import usable_cores
from tools.real_models import model_path

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], Sequence[np.ndarray]]
# What is timed: it is given a way to run the model, and gives the output that is compared.
Job = Callable[[Run], np.ndarray]

_TEXTS = ((1, 8), (1, 32), (1, 128), (1, 512), (16, 64))
_PROMPT_TOKENS, _DECODED_TOKENS = 32, 16


def _once(inputs: Inputs) -> Job:
    return lambda run: run(inputs)[0]


def _texts(_: Run) -> Iterator[tuple[str, Job]]:
    for batch, tokens in _TEXTS:
        ids = np.random.default_rng(tokens).integers(1000, 30000, (batch, tokens))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        yield f"{batch}x{tokens}", _once(inputs)


def _images(_: Run) -> Iterator[tuple[str, Job]]:
    for batch in (1, 4):
        images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
        yield f"batch {batch}", _once({"images": images})


def _generation(reference: Run) -> Iterator[tuple[str, Job]]:
    names = [f"past_{kind}{layer}" for layer in range(6) for kind in ("keys", "values")]
    ids = np.random.default_rng(0).integers(0, 50257, (1, _PROMPT_TOKENS + _DECODED_TOKENS))
    empty = dict.fromkeys(names, np.zeros((1, 12, 0, 64), np.float32))
    prompt = {"input_ids": ids[:, :_PROMPT_TOKENS], **empty}
    _, *first_cache = reference(prompt)

    def decode(run: Run) -> np.ndarray:
        cache = first_cache
        for at in range(_PROMPT_TOKENS, ids.shape[1]):
            past = dict(zip(names, cache, strict=True))
            logits, *cache = run({"input_ids": ids[:, at : at + 1], **past})
        return logits

    yield f"a prompt of {_PROMPT_TOKENS}", _once(prompt)
    yield f"decoding {_DECODED_TOKENS}", decode


JOBS = {
    "minilm": _texts,
    "minilm-int8": _texts,
    "distilgpt2": _generation,
    "resnet18": _images,
    "resnet50": _images,
}


def _contenders(name: str, threads: int) -> dict[str, Run]:
    path, options = model_path(name), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin within a run, as by default, but not on through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    model = Engine(cpu=CpuDevice(threads)).load(path, weights=list(path.parent.glob("*.data")))

    def ours(inputs: Inputs) -> Sequence[np.ndarray]:
        outputs = model(inputs)
        return outputs if isinstance(outputs, tuple) else [outputs]

    return {"kernelmill": ours, "onnxruntime": lambda inputs: session.run(None, inputs)}


def _check(name: str, ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference, as a share of the largest output."""
    difference = float(abs(ours - theirs).max() / abs(theirs).max())
    if name.endswith("int8"):  # A last bit can move a value to the next of its 256 steps.
        cosine = np.vdot(ours, theirs) / (np.linalg.norm(ours) * np.linalg.norm(theirs))
        assert cosine > 0.99, f"{name}: the cosine is {cosine}"
    else:
        assert difference < 1e-4, f"{name}: the outputs differ by {difference}"
    return difference


def measure(name: str, threads: int, rounds: int) -> Iterator[dict[str, Any]]:
    runs = _contenders(name, threads)
    for case, job in JOBS[name](runs["onnxruntime"]):
        difference = _check(name, *map(job, runs.values()))
        calls = {who: functools.partial(job, run) for who, run in runs.items()}
        seconds = interleaved(calls, rounds=rounds, sample_seconds=0.05)
        yield {
            "model": name,
            "case": case,
            **{f"{who} ms": 1e3 * time for who, time in seconds.items()},
            "speedup": seconds["onnxruntime"] / seconds["kernelmill"],
            "difference": f"{difference:.0e}",
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--only", default="", help=f"a regular expression for {', '.join(JOBS)}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    names = [name for name in JOBS if re.search(options.only, name)]
    rows = [row for name in names for row in measure(name, options.threads, options.rounds)]
    summary: dict[str, object] = {"threads": options.threads}
    for name in names:
        speedups = [row["speedup"] for row in rows if row["model"] == name]
        summary[f"{name}: geometric mean speedup"] = geometric_mean(speedups)
    summary["lowest speedup"] = min(row["speedup"] for row in rows)
    if options.only or options.threads != usable_cores():
        print(table(rows), table([summary]), sep="\n\n")  # Only a whole run is published.
    else:
        report("models", {"Models": rows}, summary)


if __name__ == "__main__":
    main()
