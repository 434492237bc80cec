"""A process's memory and children. They are read from /proc, so this needs Linux."""

import re
from pathlib import Path


def status_mib(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def resident_mib(pid):
    """Pages of files do not count: the system drops idle ones, which could hide a leak."""
    return status_mib(pid, "RssAnon")


def peak_mib(pid):
    """The most that has been resident at once, with the pages of files."""
    return status_mib(pid, "VmHWM")


def children_of(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return {int(child) for thread in threads for child in (thread / "children").read_text().split()}
