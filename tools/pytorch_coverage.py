"""Write docs/pytorch-coverage.md, by running all of PyTorch's float32 op samples on the CPU.

python -m tools.pytorch_coverage
"""

import collections
import gc
import logging
import sys
import textwrap
from pathlib import Path

import torch

from tests.pytorch.op_samples import float32_ops, outcome_of, samples_of

PAGE = Path(__file__).parents[1] / "docs" / "pytorch-coverage.md"
_METHOD = """A result passes if it is within `torch.testing.assert_close`'s tolerance of eager
mode's. Failing that, its largest error against float64 may be 4 times eager mode's, plus 16
epsilons of the largest result. The arguments are compared too, after the call."""


def _row(name, outcomes):
    fallbacks = [x for x in outcomes if x.kind == "fallback"]
    ops = {
        op.removeprefix("aten.").removesuffix(".default")
        for x in fallbacks
        for op in x.detail.split()
    }
    traced = sum(x.kind != "untraced" for x in outcomes)
    return (
        f"| `{name}` | {len(fallbacks)} of {traced} | {', '.join(f'`{x}`' for x in sorted(ops))} |"
    )


def page_for(outcomes):
    counts = collections.Counter(x.kind for some in outcomes.values() for x in some)
    traced, strict = counts.total() - counts["untraced"], counts["compiled"] + counts["no kernel"]
    kinds = {name: {x.kind for x in some} - {"untraced"} for name, some in outcomes.items()}
    falling_back = sorted(name for name, some in kinds.items() if "fallback" in some)
    ops = sum(map(bool, kinds.values()))
    summary = f"""PyTorch {torch.__version__.partition("+")[0]} has {counts.total():,} float32
    samples in its `op_db`, and can trace {traced:,} of them as one graph. Of those, {strict:,}
    ({strict / traced:.1%}) pass with `"strict": True`, {counts["fallback"]:,} fall back, and
    {counts["wrong"]} give a wrong value, shape or dtype. Among the first are
    {counts["no kernel"]:,} that need no kernel: views, tensors that are returned as they are, and
    random numbers. Counted by op, {ops - len(falling_back)} of {ops} never fall back."""
    paragraphs = [
        "# PyTorch coverage",
        "`python -m tools.pytorch_coverage` writes this page. [PyTorch](pytorch.md) is the guide.",
        *(textwrap.fill(" ".join(x.split()), 120) for x in (summary, _METHOD)),
        "| Op in `op_db` | Samples that fall back | What PyTorch runs |\n|---|--:|---|",
    ]
    return "\n".join(["\n\n".join(paragraphs), *(_row(x, outcomes[x]) for x in falling_back), ""])


def main():
    logging.getLogger("kernelmill.pytorch").propagate = False
    gc.freeze()  # Each sample resets Dynamo, which collects garbage.
    outcomes = {}
    for name in float32_ops():
        outcomes[name] = [outcome_of(name, sample) for sample in samples_of(name)]
        print(name, dict(collections.Counter(x.kind for x in outcomes[name])), flush=True)
        for outcome in outcomes[name]:
            if outcome.kind == "wrong":
                print(outcome.detail, file=sys.stderr, flush=True)
    PAGE.write_text(page_for(outcomes))


if __name__ == "__main__":
    main()
