"""The recorded results, and the table and plot in docs/accuracy.md that show them."""

import fcntl
import json
import math
from pathlib import Path

import numpy as np

from tests.accuracy.cases import all_cases
from tests.reference.formats import GROUPS, HALVES

RESULTS = Path(__file__).with_name("results.jsonl")
PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
PLOT = PAGE.parent / "images" / "accuracy.png"
MARKER = "<!-- Everything below is written by `make accuracy`. -->\n"


def _parse(lines):
    return {row["case"]: row for row in map(json.loads, lines)}


def load():
    with RESULTS.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return _parse(file)


def record(case, worst, inputs):
    """Replace one row, under a lock, so that several runs can share the work."""
    row = {"case": str(case), "bound": worst.bound, "distance": round(worst.distance, 3)}
    row |= {"error": round(worst.error, 3), "worst": worst.lanes[0][1]}
    if getattr(case.reference, "elsewhere", None):
        row["elsewhere"] = round(worst.elsewhere, 3)
    with RESULTS.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        rows = _parse(file) | {str(case): row | inputs}
        file.seek(0)
        file.truncate()
        file.writelines(json.dumps(rows[key], separators=(",", ":")) + "\n" for key in sorted(rows))


def _figure(value):
    return f"{math.ceil(value * 10) / 10:g}" if value < 1e4 else f"{value:.1e}"


def _cell(row):
    if row is None:
        return "not measured"
    distance = _figure(row["distance"])
    return f"{distance} ({row['error']:.2f})" if row["bound"] else distance


def _count(number):
    return f"{number / 1e6:g}M" if number >= 1e6 else f"{number / 1e3:g}k"


def _inputs(row):
    if row is None:
        return "none"
    if "stride" in row:
        return "all" if row["stride"] == 1 else f"1 in {row['stride']}"
    counts = [(row["wide"], ""), (row["mpmath"], " mp")]
    return " + ".join(_count(number) + unit for number, unit in counts if number)


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _error_table(results, dtypes):
    cases = {case.function: case for case in all_cases() if case.dtype == dtypes[-1]}
    rows = []
    for function, case in cases.items():
        found = [results.get(f"{function} {dtype}") for dtype in dtypes]
        bound = str(getattr(case.reference, "ulps", 0))
        inputs = [_inputs(row) for row in found]
        if dtypes[0] in HALVES and inputs[0] == inputs[1]:
            del inputs[0]
        rows.append([function, bound, *map(_cell, found), "; ".join(inputs)])
    return _table(["Function", "Bound", *dtypes, "Inputs"], rows)


def _elsewhere_table(results):
    regions = {
        case.function: case.reference.elsewhere
        for case in all_cases()
        if getattr(case.reference, "elsewhere", None)
    }

    def cell(key):
        return _figure(results[key]["elsewhere"]) if key in results else "not measured"

    rows = [
        [function, region, *(cell(f"{function} {dtype}") for dtype in GROUPS["F"])]
        for function, region in regions.items()
    ]
    return _table(["Function", "Where", *GROUPS["F"]], rows)


def page_text():
    results = load()
    return (
        f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n"
        "## Real functions\n\n"
        "The inputs are those of the halves, of float32 and of float64. The halves' bound is 1, "
        "or 0 where the table says 0.\n\n"
        f"{_error_table(results, GROUPS['F'])}\n"
        "![The largest float32 error of each function in each binade of its input]"
        f"({PLOT.relative_to(PAGE.parent)})\n\n"
        f"## Complex functions\n\n{_error_table(results, GROUPS['C'])}\n"
        "## Where no bound is promised\n\n"
        "The largest distance on the same samples. For a negative second operand it is relative "
        "to the largest term of the series.\nThe samples' orders are mostly up to 512. Beyond that "
        "the error grows with the order, to thousands of ulps for float64 Polygamma near "
        "n = 10^9.\n\n"
        f"{_elsewhere_table(results)}"
    )


def _draw_plot():
    from matplotlib.figure import Figure

    rows = [row for row in load().values() if "by_binade" in row and row["bound"]]
    if not rows:
        return
    columns = 5
    figure = Figure(figsize=(13, 1.7 * math.ceil(len(rows) / columns) + 0.8), layout="constrained")
    panels = figure.subplots(math.ceil(len(rows) / columns), columns, squeeze=False).ravel()
    edges, ticks = np.arange(256) - 127, [-126, -16, -4, 0, 4, 16, 127]
    for panel, row in zip(panels, rows, strict=False):
        positive, negative = np.reshape(row["by_binade"], (2, 256))[:, :255]
        panel.stairs(positive, edges, fill=True, color="#8db8dd", label="x > 0")
        panel.stairs(negative, edges, color="#c2491d", linewidth=0.9, label="x < 0")
        panel.axhline(
            row["bound"] + 0.5, color="#333", linestyle="--", linewidth=0.8, label="bound"
        )
        panel.set_xscale("asinh", linear_width=4)
        panel.set(xlim=(-127, 128), ylim=(0, (row["bound"] + 0.5) * 1.12))
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
        panel.tick_params(labelsize=8)
        panel.set_title(row["case"].removesuffix(" float32"), fontsize=10, pad=3)
    for panel in panels[len(rows) :]:
        panel.remove()
    figure.supxlabel("log2 |x|", fontsize=11)
    figure.supylabel("largest float32 error, in spacings from the true value", fontsize=11)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=90)


def write_page():
    PAGE.write_text(page_text())
    _draw_plot()
