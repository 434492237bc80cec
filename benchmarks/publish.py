"""Write the figures in docs/performance.md, and its chart, from the results files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import RESULTS, Row, geometric_mean, table

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
MARKER = "<!-- Everything below is written by `make bench`. -->\n"
CHART = "images/speedups.png"

Results = dict[str, Any]


def load(name: str) -> Results:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _summary(results: Results) -> str:
    return table([{"figure": key, "value": value} for key, value in results["summary"].items()])


def _titled(results: Results) -> Iterator[str]:
    for title, rows in results["tables"].items():
        yield f"{title}:\n\n{table(rows)}"


def _hardware(results: Results) -> str:
    machine = results["hardware"]
    packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    return (
        f"{machine['cores']} cores of an {machine['cpu']} ({machine['architecture']}), "
        f"{machine['system']}, "
        f"Python {machine['python']}; {packages}."
    )


def _cases(rows: Sequence[Row]) -> str:
    columns = ("case", "dtype", "elements", "kernelmill µs", "fastest peer", "speedup")
    return table([{column: row[column] for column in columns} for row in rows])


def _by_dtype_and_size(rows: Sequence[Any]) -> str:
    def mean(dtype: str, size: int | None) -> float | None:
        chosen = [
            r["speedup"] for r in rows if r["dtype"] == dtype and size in (None, r["elements"])
        ]
        return geometric_mean(chosen) if chosen else None

    sizes = {f"2^{n.bit_length() - 1}": n for n in sorted({row["elements"] for row in rows})}
    return table(
        [
            {"dtype": dtype}
            | {label: mean(dtype, n) for label, n in (sizes | {"all": None}).items()}
            for dtype in dict.fromkeys(row["dtype"] for row in rows)
        ]
    )


def _cpu(headline: Results, sweep: Results) -> Iterator[str]:
    tables = headline["tables"]
    yield _summary(headline)
    yield "Math functions and fused expressions, geometric mean speedup by number of elements:"
    yield _by_dtype_and_size([*tables["math"], *tables["fused"]])
    yield "The fused expressions:"
    yield table([{k: v for k, v in row.items() if k != "GB/s"} for row in tables["fused"]])
    yield "### The whole table"
    yield table(
        [
            {
                "section": section,
                "cases": len(rows),
                "geometric mean speedup": geometric_mean(row["speedup"] for row in rows),
                "under 1x": sum(row["speedup"] < 1 for row in rows),
                "under 0.8x": sum(row["speedup"] < 0.8 for row in rows),
            }
            for section, rows in sweep["tables"].items()
        ]
    )
    yield "MatMul:"
    yield table(
        [{k: v for k, v in row.items() if k != "GB/s"} for row in sweep["tables"]["matmul"]]
    )
    yield "### Where we lose"
    everything = [*tables["math"], *tables["fused"], *tables["memory"]]
    everything += [row for rows in sweep["tables"].values() for row in rows]
    yield "Every case under 0.8x its fastest peer:"
    yield _cases(sorted((r for r in everything if r["speedup"] < 0.8), key=lambda r: r["speedup"]))


def _gpu() -> Iterator[str]:
    if (RESULTS / "gpu.json").exists():
        yield from [_summary(load("gpu")), *_titled(load("gpu"))]
    else:
        yield "**GPU speed has not been measured.** What follows are counts, not timings."
    yield from [_summary(load("sass")), *_titled(load("sass"))]


def figures() -> str:
    parts = [f"![Speedup over the fastest peer, for every case]({CHART})"]
    parts += ["## Hardware", _hardware(load("cpu_headline"))]
    parts += ["## Cold compile", _summary(load("compile")), *_titled(load("compile"))]
    parts += ["## CPU kernels", *_cpu(load("cpu_headline"), load("cpu_sweep"))]
    whole = {
        "programs": "NumPy programs",
        "products": "CPU products",
        "models": "Models on the CPU",
    }
    for name, title in whole.items():
        if (RESULTS / f"{name}.json").exists():
            parts += [f"## {title}", _summary(load(name)), *_titled(load(name))]
    titles = {"wire": "The wire", "fleet": "Workers", "tensors": "Kept tensors and the GPU path"}
    for name, title in (titles | {"interfaces": "Interfaces"}).items():
        parts += [f"## {title}", _summary(load(name)), *_titled(load(name))]
    return "\n" + "\n\n".join([*parts, "## GPU kernels", *_gpu()]) + "\n"


def _draw_chart() -> None:
    import matplotlib.pyplot as plt
    import numpy as np

    headline, sweep = load("cpu_headline")["tables"], load("cpu_sweep")["tables"]
    groups = {"cold compile": next(iter(load("compile")["tables"].values()))}
    groups |= {f"CPU: {name}": headline[name] for name in ("math", "fused", "memory")}
    groups |= {f"CPU: {name}": rows for name, rows in sweep.items()}
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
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
