"""Write the figures in docs/performance.md, and its chart, from the results files."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import RESULTS, Row, geometric_mean, table

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
MARKER = "<!-- Everything below is written by `make bench`. -->\n"
CHART = "images/speedups.png"

Results = dict[str, Any]

_SECTIONS = {
    "Whole programs on the CPU": [
        "models",
        "pytorch",
        "decoding",
        "programs",
        "npbench",
        "stencils",
        "jit",
        "products",
        "linear_algebra",
        "fourier",
        "export",
    ],
    "Single kernels": ["compile", "cpu_headline", "cpu_sweep"],
    "The service": ["serving", "model_start", "wire", "fleet", "tensors", "interfaces"],
    "GPU instructions, counted and not timed": ["sass"],
    "Models at lower precisions": ["precision"],
}
_WHOLE_PROGRAMS = ("models", "pytorch", "programs", "npbench", "stencils", "products")
_WITH_PEERS = (*_WHOLE_PROGRAMS, "linear_algebra", "fourier", "cpu_headline", "cpu_sweep")
_LOSSES_SHOWN, _LONGEST_VALUE = 12, 60


def load(name: str) -> Results:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _machines(names: Sequence[str]) -> Iterator[str]:
    """Benchmarks can be run one at a time, so their figures need not come from one machine."""
    measured_on: dict[str, list[str]] = defaultdict(list)
    packages: dict[str, None] = {}
    for name in names:
        machine = load(name)["hardware"]
        measured_on[
            f"{machine['cores']} cores of an {machine['cpu']} ({machine['architecture']}), "
            f"{machine['system']}, Python {machine['python']}"
        ].append(name)
        packages |= dict.fromkeys(map(" ".join, machine["packages"].items()))
    for machine, results in measured_on.items():
        which = f": {', '.join(results)}" if len(measured_on) > 1 else ""
        yield f"On {machine}{which}."
    yield f"With {', '.join(packages)}."


def _summaries(names: Sequence[str]) -> str:
    rows: list[Row] = []
    for name in names:
        link = f"[{name}](../benchmarks/results/{name}.json)"
        for key, value in load(name)["summary"].items():
            if len(str(value)) <= _LONGEST_VALUE:  # Lists of names stay in the file.
                rows.append({"results": link, "figure": key, "value": value})
                link = ""
    return table(rows)


def _cases(name: str) -> list[Row]:
    """Those that have a speedup over a peer."""
    return [row for rows in load(name)["tables"].values() for row in rows if "speedup" in row]


def _losses() -> Iterator[str]:
    cases = [(name, row) for name in _WITH_PEERS for row in _cases(name)]
    losses = sorted((x for x in cases if x[1]["speedup"] < 0.8), key=lambda x: x[1]["speedup"])
    yield f"{len(losses)} of {len(cases):,} CPU cases are under 0.8x their fastest peer. The worst:"
    yield table(
        [
            {
                "results": name,
                "case": " ".join(str(row[key]) for key in ("model", "case", "dtype") if key in row),
                "elements": row.get("elements"),
                "speedup": row["speedup"],
            }
            for name, row in losses[:_LOSSES_SHOWN]
        ]
    )


def figures() -> str:
    parts = [f"![Speedup over the fastest peer, for every case]({CHART})"]
    parts += _machines([name for names in _SECTIONS.values() for name in names])
    for title, names in _SECTIONS.items():
        parts += [f"### {title}", _summaries(names)]
    if (RESULTS / "gpu.json").exists():
        parts += ["### On a GPU", _summaries(["gpu"]), table(load("gpu")["tables"]["Targets"])]
    return "\n" + "\n\n".join([*parts, "### Where we lose", *_losses()]) + "\n"


def _draw_chart() -> None:
    import matplotlib.pyplot as plt
    import numpy as np

    headline, sweep = load("cpu_headline")["tables"], load("cpu_sweep")["tables"]
    groups = {"cold compile": next(iter(load("compile")["tables"].values()))}
    groups |= {f"CPU: {name}": _cases(name) for name in _WHOLE_PROGRAMS}
    groups |= {f"CPU: {name}": headline[name] for name in ("math", "fused", "memory")}
    groups |= {f"CPU: {name}": rows for name, rows in sweep.items()}
    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    for place, rows in enumerate(groups.values()):
        speedups = [row["speedup"] for row in rows]
        spread = place + np.linspace(-0.3, 0.3, len(rows))
        axes.scatter(speedups, spread, s=7, alpha=0.5, color="tab:blue", linewidths=0)
        axes.scatter(
            geometric_mean(speedups), place, marker="D", color="tab:orange", edgecolors="k"
        )
    axes.axvline(1, color="k", linewidth=0.8)
    axes.axvline(2, color="k", linewidth=0.8, linestyle=":")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speedup over the fastest peer: a dot is a case, a diamond the geometric mean")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    figure.savefig(DOCS / CHART, dpi=110)


def publish() -> None:
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + figures())
    _draw_chart()
    print(f"The figures are in {PAGE}")
