"""The manual's blocks that need PyTorch, and the back end as a new process finds it."""

import subprocess
import sys

from tests.docs.pages import blocks
from tests.docs.reader import Reader
from tests.docs.test_blocks import check
from tests.servers import ROOT

SCRIPT = """
import sys, torch
assert "kernelmill" not in sys.modules
torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Linear(6, 4))
if sys.argv[1] == "again":
    from compiler import pipeline
    from compiler.planning import planner
    pipeline.build = planner._plan = None
for options in ({"dynamic": True}, {"options": {"freeze": True}}):
    fast, x = torch.compile(module, backend="kernelmill", **options), torch.randn(2, 3, 8, 8)
    with torch.set_grad_enabled("dynamic" in options):
        torch.testing.assert_close(y := fast(x), module(x))
    if y.requires_grad:
        y.sum().backward()
"""


def test_the_page_works_as_written(tmp_path, server):
    reader, printed = Reader(tmp_path, service_url=lambda: server.url, redis_url=None), ""
    for block in blocks(ROOT / "docs/pytorch.md"):
        printed = check(block, reader, printed)


def test_it_needs_no_import_and_a_second_process_plans_and_compiles_nothing():
    for run in ("first", "again"):
        subprocess.run([sys.executable, "-c", SCRIPT, run], check=True, cwd=ROOT)
