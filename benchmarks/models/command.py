"""The options and the output that the benchmarks over a list of models share."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from benchmarks.harness import Row, geometric_mean, report, table
from service.system.resources import usable_cores


def parse_options(module: str, description: str, models: Collection[str]) -> argparse.Namespace:
    """The command line's options. Their `names` are the models that `--only` has chosen."""
    parser = argparse.ArgumentParser(f"python -m {module}", description=description)
    parser.add_argument("--only", default="", help=f"a regular expression for {', '.join(models)}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    options.names = [name for name in models if re.search(options.only, name)]
    if not options.names:
        parser.error(f"no model matches {options.only!r}; choose from {', '.join(models)}")
    return options


def mean_by_model(rows: Sequence[Mapping[str, Any]], column: str) -> dict[str, float]:
    """The geometric mean of each model's rows, so that it counts once however many it has."""
    names = dict.fromkeys(row["model"] for row in rows)
    return {x: geometric_mean(row[column] for row in rows if row["model"] == x) for x in names}


def report_if_whole(
    name: str, rows: Sequence[Row], summary: Row, options: argparse.Namespace
) -> None:
    """Only a run of all the models on all the cores is saved. Any other is just printed."""
    if options.only or options.threads != usable_cores():
        figures = [{"figure": key, "value": value} for key, value in summary.items()]
        print(table(rows), table(figures), sep="\n\n")
    else:
        report(name, {"Models": rows}, summary)
