"""Runs a command that would never end, such as `kernelmill serve`, until it is ready."""

import os
import re
import signal
import subprocess
import sys

import httpx

_READY = re.compile(r"serving on (?P<url>http://\S+)| takes jobs for ")
_PATIENCE_SECONDS = 120


def run_until_ready(command):
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as process:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("it never said that it was ready"))
        signal.alarm(_PATIENCE_SECONDS)
        try:
            _await_ready(process.stdout)
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            process.communicate()


def _await_ready(log):
    for line in log:
        print(line, end="")
        if ready := _READY.search(line):
            if ready["url"]:
                httpx.get(f"{ready['url']}/healthz", timeout=60, trust_env=False).raise_for_status()
            return
    sys.exit("it ended before it was ready")


if __name__ == "__main__":
    run_until_ready(sys.argv[1:])
