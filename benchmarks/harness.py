"""What all benchmarks share: timing side by side, ratios, tables and the results files."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

RESULTS = Path(__file__).with_name("results")

Call = Callable[[], object]
Row = Mapping[str, object]

geometric_mean = statistics.geometric_mean

_PACKAGES = (
    *("numpy", "scipy", "llvmlite", "nvidia-nvjitlink", "nvidia-cuda-nvrtc"),
    *("jaxlib", "numexpr", "onnxruntime", "openvino", "triton", "cupy-cuda13x", "torch", "numba"),
)


def wall_clock(call: Call, repeats: int) -> float:
    """The seconds that `repeats` calls take."""
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - started


def interleaved(
    contenders: Mapping[str, Call],
    *,
    rounds: int = 7,
    sample_seconds: float = 0.005,
    clock: Callable[[Call, int], float] = wall_clock,
) -> dict[str, float]:
    """The median seconds per call of each contender.

    Each is first called once, untimed. Then they take turns, in an order that rotates, so that a
    change in the machine's load falls on all alike. A sample repeats a call until it has lasted
    about `sample_seconds`; with 0, every sample is one call.
    """
    repeats = dict.fromkeys(contenders, 1)
    for name, call in contenders.items():
        clock(call, 1)
        if sample_seconds:
            repeats[name] = max(1, round(sample_seconds / max(clock(call, 1), 1e-7)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            samples[name].append(clock(contenders[name], repeats[name]) / repeats[name])
        order.append(order.pop(0))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def against_fastest(
    seconds: Mapping[str, float], ours: str = "kernelmill", peers: Iterable[str] | None = None
) -> tuple[str, float]:
    """The fastest peer, and how many times faster than it we are. By default all are peers."""
    named = set(seconds) - {ours} if peers is None else set(peers) & set(seconds)
    fastest = min(named, key=seconds.__getitem__)
    return fastest, seconds[fastest] / seconds[ours]


def table(rows: Sequence[Row]) -> str:
    """Markdown, with a column for each key. Numbers have three digits and align right."""
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(key) for row in rows]
        cells = [key, *map(_cell, values)]
        width = max(3, *map(len, cells))
        is_text = any(isinstance(value, str) for value in values)
        padded = [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]
        columns.append([padded[0], "-" * (width - 1) + ("-" if is_text else ":"), *padded[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")
    return "" if value is None else str(value).replace("|", r"\|")


def hardware() -> dict[str, object]:
    """The machine, and the versions of what is being compared."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "cpu": model[1] if model else platform.machine(),
        "architecture": get_host_cpu_name(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {
            name: installed.version
            for name in _PACKAGES
            for installed in importlib.metadata.distributions(name=name)
        },
    }


def report(
    name: str,
    tables: Mapping[str, Sequence[Row]],
    summary: Row,
    folder: Path = RESULTS,
    *,
    is_whole: bool = True,
) -> None:
    """Print the titled tables and the summary. Only a whole run replaces `<folder>/<name>.json`."""
    machine = hardware()
    for title, rows in tables.items():
        print(f"\n{title}\n\n{table(rows)}")
    print(f"\nOn {machine['cores']} cores of {machine['cpu']}:")
    for key, value in summary.items():
        print(f"  {key}: {_cell(value)}")
    if is_whole:
        path = folder / f"{name}.json"
        save(path, {"hardware": machine, "summary": summary, "tables": tables})
        print(f"Written to {path}")


def save(path: Path, results: Row) -> None:
    """The file is replaced in one step, so that a run which is killed leaves a whole one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    # A line for each row, so that two runs can be compared as text.
    partial.write_text(json.dumps(_rounded(results)).replace("}, {", "},\n{") + "\n")
    partial.replace(path)


def _rounded(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    return [_rounded(item) for item in value] if isinstance(value, list | tuple) else value
