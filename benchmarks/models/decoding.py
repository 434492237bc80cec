"""Steps of SmolLM2-135M on the CPU, with its cache kept, in each form that `tools.decoders` makes.

    python -m benchmarks.models.decoding [FORM ...] [--threads N] [--rounds N]

A step reads every weight once, so in float32 it is set against a plain read of as many bytes by
the same threads. ONNX Runtime runs the same file, and keeps its cache as its own values too. Each
contender's logits are first compared with ONNX Runtime's.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.harness import Call, Row, interleaved, report
from benchmarks.models.contenders import onnxruntime_session
from service.devices.cpu import CpuDevice
from service.engine import Engine
from service.system.resources import usable_cores
from tools import decoders

SHORT, LONG = 32, 1024
# Each sample starts from the same past, and takes this many steps from it.
_STEPS = 8
_PROMPT = 128
_ROW_BYTES = 2**18
# These are shares of the largest logit. ONNX Runtime rounds activations to int8 where it may.
_TOLERANCES = {"gqa-q4": 0.2}

Run = Callable[[dict[str, Any]], list[Any]]


def inputs_for(names: list[str], tokens: int, past: int, cache: list[Any]) -> dict[str, Any]:
    positions = np.arange(past, past + tokens)[None]
    given = {"input_ids": 1000 + 37 * positions % 9000, "position_ids": positions}
    given["attention_mask"] = np.ones((1, past + tokens), np.int64)
    rest = iter(cache)
    return {name: given[name] if name in given else next(rest) for name in names}


def steps_after(run: Run, names: list[str], empty: list[Any], past: int) -> Callable[[], Any]:
    """A call that takes some steps after a prompt of this length, and gives the last logits."""
    start = run(inputs_for(names, past, 0, empty))[1:]

    def steps() -> Any:
        cache = start
        for length in range(past, past + _STEPS):
            logits, *cache = run(inputs_for(names, 1, length, cache))
        return logits

    return steps


def in_onnxruntime(session: onnxruntime.InferenceSession) -> Run:
    def run(inputs: dict[str, Any]) -> list[Any]:
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        values = {k: wrap(x) if isinstance(x, np.ndarray) else x for k, x in inputs.items()}
        logits, *cache = session.run_with_ort_values(None, values)
        return [logits.numpy(), *cache]

    return run


def reading(engine: Engine, nbytes: int) -> Call:
    rows = engine.put(np.ones((nbytes // _ROW_BYTES, _ROW_BYTES // 4), np.uint32))
    return functools.partial(engine.evaluate, "max(x, axis=1)", {"x": rows})


def measure(form: str, threads: int, rounds: int) -> Row:
    path, engine = decoders.model_path(form), Engine(cpu=CpuDevice(threads))
    model = engine.load(path)
    names, keep = list(model.inputs), range(1, len(model.outputs))
    empty = [np.zeros((1, decoders.KEY_HEADS, 0, decoders.HEAD_SIZE), np.float32)] * len(keep)
    runs: dict[str, Run] = {"ours": lambda inputs: list(model(inputs, keep=keep))}
    runs["theirs"] = in_onnxruntime(onnxruntime_session(path, threads))
    calls: dict[str, Callable[[], Any]] = {}
    for past in (SHORT, LONG):
        steps = {
            f"{name} {past}": steps_after(run, names, empty, past) for name, run in runs.items()
        }
        ours, theirs = (call() for call in steps.values())
        bound = _TOLERANCES.get(form, 1e-4) * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, 0, bound)
        calls |= steps
    prompt = inputs_for(names, _PROMPT, 0, empty)
    calls |= {f"{name} prompt": functools.partial(run, prompt) for name, run in runs.items()}
    nbytes = sum(file.stat().st_size for file in path.parent.glob("*.data"))
    calls["read"] = reading(engine, nbytes)
    seconds = interleaved(calls, rounds=rounds, sample_seconds=0.05)
    ms = {
        name: 1e3 * each / (_STEPS if name[-1].isdigit() else 1) for name, each in seconds.items()
    }
    short, long = ms[f"ours {SHORT}"], ms[f"ours {LONG}"]
    return {
        "form": form,
        "step, ms": short,
        "read, GB/s": nbytes / seconds["read"] / 1e9,
        "share of the read rate": ms["read"] / short,
        "vs ONNX Runtime": ms[f"theirs {SHORT}"] / short,
        f"cost at {LONG:,} past tokens": long / short,
        f"vs ONNX Runtime at {LONG:,}": ms[f"theirs {LONG}"] / long,
        f"vs ONNX Runtime, prompt of {_PROMPT}": ms["theirs prompt"] / ms["ours prompt"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", help=f"of {', '.join(decoders.MAKERS)}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    rows = [measure(x, options.threads, options.rounds) for x in options.forms or decoders.MAKERS]
    summary: dict[str, Any] = {}
    for title, column, is_packed, worst in [
        ("float32, share of the read rate (at least 0.9)", "share of the read rate", False, min),
        ("4 bits, vs ONNX Runtime (at least 1.2)", "vs ONNX Runtime", True, min),
        ("float32, cost at 1,024 (at most 1.25)", "cost at 1,024 past tokens", False, max),
    ]:
        if found := [row[column] for row in rows if ("q4" in str(row["form"])) == is_packed]:
            summary[title] = worst(found)
    tables = {"SmolLM2-135M, one token after 32 unless stated": rows}
    is_whole = not options.forms and options.threads == usable_cores()
    report("decoding", tables, summary, is_whole=is_whole)


if __name__ == "__main__":
    main()
