"""The options and the output that the benchmarks over a list of models share."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from benchmarks.harness import geometric_mean
from service.system.resources import usable_cores


def parse_options(module: str, description: str, models: Collection[str]) -> argparse.Namespace:
    """The command line's options, with the `names` that `--only` has chosen and `is_whole`."""
    parser = argparse.ArgumentParser(f"python -m {module}", description=description)
    parser.add_argument("--only", default="", help=f"a regular expression for {', '.join(models)}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    options.names = [name for name in models if re.search(options.only, name)]
    if not options.names:
        parser.error(f"no model matches {options.only!r}; choose from {', '.join(models)}")
    options.is_whole = not options.only and options.threads == usable_cores()
    return options


def mean_by_model(rows: Sequence[Mapping[str, Any]], column: str) -> dict[str, float]:
    """The geometric mean of each model's rows, so that it counts once however many it has."""
    names = dict.fromkeys(row["model"] for row in rows)
    return {x: geometric_mean(row[column] for row in rows if row["model"] == x) for x in names}
