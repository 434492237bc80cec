"""Threads and memory follow the container's limits, and what an engine remembers is bounded."""

import gc
import os
import tracemalloc

import pytest

from compiler.request import HOST, Program, Request
from service.engine import Engine
from service.executor import plans
from service.system import resources

V1 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n1:name=systemd:/\n0::/\n"
PERIOD = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "150000 100000", "memory.max": 2**28}, 2, 2**28),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        (
            "0::/pod/box\n",
            {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}
            | {"pod/memory.max": 2**29, "pod/box/memory.max": 2**28},
            3,
            2**28,
        ),
        # Docker mounts the container's own group where the root would be.
        (V1, PERIOD | {"cpu/cpu.cfs_quota_us": 50000}, 1, None),
        (V1, PERIOD | {"cpu/cpu.cfs_quota_us": -1}, 64, None),
        (V1, {"memory/pod/memory.limit_in_bytes": 2**28}, 64, 2**28),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64, None),
    ],
)
def test_a_containers_limits_are_read(tmp_path, monkeypatch, membership, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    whole_machine = resources.usable_memory(tmp_path)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
    assert resources.usable_cores(tmp_path) == cores
    assert resources.usable_memory(tmp_path) == (memory or whole_machine)


def test_many_shapes_of_a_large_program_take_bounded_memory(monkeypatch):
    limit = 2**18
    monkeypatch.setattr(plans, "_PLAN_CACHE_BYTES", limit)
    mill = Engine()
    program = Program.of(expr="y = x\n" + "y = y @ x\n" * 20 + "y")

    def plan(size):
        mill.plan(Request(program, dtype="float32", shape=(size, size)), HOST)

    plan(299)
    tracemalloc.start()
    try:
        for size in range(300, 325):
            plan(size)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < limit
    finally:
        tracemalloc.stop()
