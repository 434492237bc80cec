"""The GPU benchmark's results file: each step's outcome, the figures, and the goals they meet."""

import collections
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from benchmarks.gpu.kernels import Row
from benchmarks.gpu.steps import Step
from benchmarks.harness import hardware, report, save

PASSED, FAILED, LEFT_OUT = "passed", "failed", "left out"

_GOALS = [
    ("memory-bound kernels, of a copy's bandwidth", ("memory",), "of copy", 0.95),
    ("softmax and norms, of a copy's bandwidth", ("rows",), "of copy", 0.95),
    (
        "elementwise kernels and reductions, against the fastest peer",
        ("memory", "function", "fused", "reduction"),
        "vs fastest",
        0.95,
    ),
    ("fused expressions, against eager CuPy and PyTorch", ("fused",), "vs eager", 2.0),
    ("float32 MatMul, against cuBLAS", ("matmul",), "vs eager", 0.5),
    ("large MatMul of halves, against cuBLAS", ("tensor",), "vs eager", 0.7),
    ("MiniLM's architecture at batch 1, against eager PyTorch", ("model",), "vs eager", 2.0),
]
_STEPS, _TARGETS, _KERNELS, _PEERS = "Steps", "Targets", "Kernels, ms", "Peers left out"


class Results:
    """Each row names the step that made it. `setting` is what two runs must share to be joined."""

    def __init__(self, folder: Path, every_step: Sequence[Step], setting: Row) -> None:
        self.path = folder / "gpu.json"
        self._steps, self._setting = every_step, setting
        self._hardware = hardware()
        self._tables = collections.defaultdict[str, list[Row]](list)

    def resume(self) -> None:
        """Load the saved figures. Raises ValueError if they were taken in another setting."""
        if self.path.exists():
            saved = json.loads(self.path.read_text())
            for key, value in self._setting.items():
                if (old := saved["summary"].get(key)) != value:
                    raise ValueError(f"{self.path} has {old!r} for {key}, and this run {value!r}")
            self._tables |= saved["tables"]

    def outcome(self, step: Step) -> str | None:
        return next((x["outcome"] for x in self._tables[_STEPS] if x["step"] == step.name), None)

    def note(self, step: Step, tables: Mapping[str, list[Row]] | None = None, **outcome) -> None:
        """Record a step's outcome and rows, in place of its earlier ones."""
        for rows in self._tables.values():
            rows[:] = [row for row in rows if row.get("step") != step.name]
        for title, rows in {**(tables or {}), _STEPS: [outcome]}.items():
            self._tables[title] += [{"step": step.name} | row for row in rows]

    def lost_peers(self) -> list[str]:
        """The peers that failed on every case that they were meant for."""
        timed = {column for row in self._tables[_KERNELS] for column in row}
        return sorted({row["peer"] for row in self._tables[_PEERS]} - timed)

    def save(self) -> None:
        tables, summary = self._contents()
        save(self.path, {"hardware": self._hardware, "summary": summary, "tables": tables})

    def report(self) -> None:
        tables, summary = self._contents()
        report("gpu", tables, summary, self.path.parent)
        lost = [f"{peer} ran no case" for peer in self.lost_peers()]
        print(f"Steps: {summary['steps']}", *lost, sep="; ")

    def _contents(self) -> tuple[dict[str, list[Row]], Row]:
        untimed = {step.kind for step in self._steps if self.outcome(step) != PASSED}
        self._tables[_TARGETS] = targets(self._tables[_KERNELS], untimed)
        counts = collections.Counter(self.outcome(step) for step in self._steps)
        summary = self._setting | {"peers that ran no case": ", ".join(self.lost_peers())}
        summary["steps"] = (
            f"{counts[PASSED]} passed, {counts[FAILED]} failed, "
            f"{counts[LEFT_OUT]} left out, {counts[None]} not chosen"
        )
        return {title: rows for title, rows in self._tables.items() if rows}, summary


def targets(rows: list[Row], untimed_kinds: Collection[str | None] = ()) -> list[Row]:
    """The worst case for each goal that was set for an H100. It is met only if all were timed."""
    verdicts = []
    for title, kinds, column, goal in _GOALS:
        verdict: Row = {"target": title, "goal": goal, "met": "not measured"}
        if measured := [row for row in rows if row["kind"] in kinds and column in row]:
            worst = min(measured, key=lambda row: row[column])
            so_far = "partly measured" if set(kinds) & set(untimed_kinds) else "yes"
            verdict["met"] = so_far if worst[column] >= goal else "no"
            verdict |= {"worst": worst[column], "in": worst["step"]}
        verdicts.append(verdict)
    return verdicts
