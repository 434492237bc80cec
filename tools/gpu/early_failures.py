"""A pytest plugin that prints each failure at once, as a run that is cut short prints none."""

import os
from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
