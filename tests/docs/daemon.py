"""Runs a command that would never end, such as `kernelmill serve`, until it is ready."""

import os
import re
import signal
import subprocess
import sys

import httpx

_READY = re.compile(r"serving on (?P<url>http://\S+)|\bready\b")


def run_until_ready(command):
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as process:
        for line in process.stdout:
            print(line, end="")
            if ready := _READY.search(line):
                break
        else:
            sys.exit("it ended before it was ready")
        try:
            if ready["url"]:
                httpx.get(f"{ready['url']}/healthz", timeout=60, trust_env=False).raise_for_status()
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            process.communicate()


if __name__ == "__main__":
    run_until_ready(sys.argv[1:])
