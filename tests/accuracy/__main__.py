"""Measure each function's error, and print its worst inputs."""

import argparse
import sys
import time

import numpy as np

from compiler.frontend.names import find_op
from service.devices.cpu import CpuDevice
from service.engine import Engine
from tests.accuracy import report
from tests.accuracy.cases import Worst, all_cases
from tests.accuracy.exhaustive import measure_every_float32
from tests.accuracy.sampled import measure_every_half, measure_samples
from tests.reference.formats import HALVES, dtype_names

# Inputs judged by a wider type and by mpmath, at an effort of 1.
WIDE_SAMPLES, MPMATH_SAMPLES = 2_000_000, 20_000
QUICK_STRIDE, QUICK_EFFORT = 509, 0.05


def measure_case(engine, case, worst, options):
    """Measure one case, and say on which inputs."""
    reference = case.reference
    if reference.arity == 1 and case.dtype in HALVES:
        measure_every_half(engine, case, worst)
        return {"stride": 1}
    if reference.arity == 1 and case.dtype == "float32":
        by_binade = measure_every_float32(engine, case, worst, options.stride)
        if options.stride > 1:
            measure_samples(engine, case, worst, int(WIDE_SAMPLES * options.effort), False)
        return {"stride": options.stride, "by_binade": np.round(by_binade, 2).tolist()}
    wide = int(WIDE_SAMPLES * options.effort)
    precise = int(MPMATH_SAMPLES * options.effort)
    if not hasattr(reference, "precise") or case.dtype in HALVES:
        wide, precise = wide // 4, 0
    elif case.dtype.startswith("complex"):
        wide, precise = wide // 4, precise // 4
    elif not reference.long_double:
        wide, precise = (0, precise * 2) if case.dtype == "float64" else (wide // 4, precise // 4)
    measure_samples(engine, case, worst, wide, False, options.seed)
    measure_samples(engine, case, worst, precise, True, options.seed)
    return {"wide": wide, "mpmath": precise}


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.accuracy", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", help="the default is every function")
    add("--dtype", action="append", choices=dtype_names("F C"))
    add("--full", action="store_true", help="every float32 input, and 20 times the samples")
    add("--stride", type=int, help="take every n-th float32 input; n should be odd")
    add("--effort", type=float, help=f"scales the samples: {QUICK_EFFORT}, or 1 with --full")
    add("--seed", type=int, default=0)
    add("--show", type=int, default=3, help="how many of the worst inputs to print")
    add("--write", action="store_true", help="merge the results into docs/accuracy.md")
    add("--changed", action="store_true", help="skip what is recorded for the same scalar code")
    options = parser.parse_args()
    options.stride = options.stride or (1 if options.full else QUICK_STRIDE)
    options.effort = options.effort or (1 if options.full else QUICK_EFFORT)
    return options


def main():
    options = parse_options()
    ops = {find_op(spelling).name for spelling in options.ops}
    cases = [
        case
        for case in all_cases()
        if case.op in (ops or [case.op]) and case.dtype in (options.dtype or [case.dtype])
    ]
    if not cases:
        sys.exit("nothing to measure: exact ops are checked by tests/ops")
    engine, failed = Engine(cpu=CpuDevice(threads=1)), []
    for case in cases:
        digest = case.digest(engine) if options.write or options.changed else None
        recorded = report.load().get(str(case), {}) if options.changed else {}
        fresh = recorded.get("digest") == digest and recorded.get("stride", 1) <= options.stride
        if options.changed and fresh and recorded["distance"] <= recorded["bound"]:
            continue
        started, worst = time.process_time(), Worst(max(options.show, 1))
        inputs = measure_case(engine, case, worst, options)
        print(
            f"{'FAIL' if worst.failures else 'ok  '} {case}: distance {worst.distance:.3g} "
            f"(bound {worst.bound}), error {worst.error:.3f}, {time.process_time() - started:.1f} s"
        )
        lines = [line for _, line in worst.lanes]
        if getattr(case.reference, "elsewhere", None):
            lines += [f"no bound: {line}" for _, line in worst.lanes_elsewhere]
        print(*(f"       {line}\n" for line in lines if options.show), sep="", end="", flush=True)
        if worst.failures:
            failed.append(str(case))
        if options.write:
            report.record(case, worst, {"digest": digest, **inputs})
    if options.write:
        report.write_page()
    if failed:
        sys.exit(f"past the bound: {', '.join(failed)}")


if __name__ == "__main__":
    main()
