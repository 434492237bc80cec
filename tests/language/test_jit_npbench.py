"""NPBench's kernels under `jit`."""

from pathlib import Path

import pytest

from tests.language.npbench import KERNELS, arguments, assert_same_outcome, kernel_in, outcome


@pytest.mark.sweep
@pytest.mark.skipif(not KERNELS, reason="NPBENCH names no folder of kernels")
@pytest.mark.parametrize("mill", ["engine", "client"])
@pytest.mark.parametrize("folder", KERNELS or [Path()], ids=lambda x: x.name)
def test_a_kernel_has_numpys_results_and_effects(request, mill, folder):
    kernel, args = kernel_in(folder, "numpy"), arguments(folder, "S")
    jitted = request.getfixturevalue(mill).jit(kernel)
    assert_same_outcome(folder, outcome(jitted, args), outcome(kernel, args))
