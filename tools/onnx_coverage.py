"""Write docs/onnx-coverage.md, by running all of ONNX's node tests on the CPU.

python -m tools.onnx_coverage
"""

import collections
import re
import textwrap
from pathlib import Path

import onnx

from compiler.frontend.onnx.ops import ONNX_OPS
from compiler.frontend.onnx.reading.inlining import has_body, nodes_in
from service.engine import Engine
from tests.onnx.node_cases import DRAWN, RECOMPUTED, node_cases, refusal_of

PAGE = Path(__file__).parents[1] / "docs" / "onnx-coverage.md"


def subject_of(name):
    """The op that a case tests. One that is `_expanded` tests the body of a function op."""
    case = node_cases().get(re.sub(r"_expanded(_ver\d+)?$", "", name)) or node_cases()[name]
    nodes = case.model.graph.node
    plain = name.replace("_", "")
    named = [x for x in nodes_in(nodes) if plain.startswith(x.op_type.lower())]
    node = nodes[0] if len(nodes) == 1 or not named else max(named, key=lambda x: len(x.op_type))
    return node.domain, node.op_type


def _causes(refusal):
    types = re.findall(r"type (\w+) is not supported", refusal)
    ops = re.search(r"ops are not supported: ([^;]+)", refusal)
    kinds = ["narrow types" if re.search(r"\D[2468](e|$)", x) else f"{x}s" for x in types]
    return kinds or ([f"uses {ops[1]}"] if ops else [refusal.partition(": ")[2].split(":")[0]])


def _row(domain, op, passed, refusals):
    is_ours = not domain and (op in ONNX_OPS or op == "Constant")
    how = "mapped" if is_ours else "its body" if has_body(op, domain) else ""
    causes = sorted({cause for refusal in refusals for cause in _causes(refusal)}) if how else []
    name = f"{domain}.{op}".lstrip(".")
    return f"| {name} | {how or 'refused'} | {passed} | {len(refusals)} | {'; '.join(causes)} |"


def page(refusals):
    """The page's text, given each case's refusal, or None for a case that ran."""
    passed, refused = collections.Counter(), collections.defaultdict(list)
    for name, refusal in refusals.items():
        if refusal:
            refused[subject_of(name)].append(refusal)
        elif name not in (*RECOMPUTED, *DRAWN):
            passed[subject_of(name)] += 1
    ops = sorted({(x.domain, x.name) for x in onnx.defs.get_all_schemas()})
    summary = (
        f"Of the {len(refusals):,} node tests of onnx {onnx.__version__}, {passed.total():,} pass "
        f"on the CPU at the suite's own tolerance, and {sum(map(len, refused.values()))} are "
        f"refused by name. {len(DRAWN)} draw random numbers, so only their types are checked. "
        f"The other {len(RECOMPUTED)} ({', '.join(RECOMPUTED)}) miss the stored "
        "answer, which has rounding errors of its own, and are within that tolerance of the "
        "float64 answer. An op is mapped onto ours, or expanded to its body from the `onnx` "
        "package, or refused. Narrow types are the floats of 8 bits or fewer, and the integers of "
        "4 or 2."
    )
    lines = [
        "# ONNX coverage\n",
        "`python -m tools.onnx_coverage` writes this page. [ONNX](onnx.md) is the guide.\n",
        textwrap.fill(summary, 120) + "\n",
        "| Op | How | Passed | Refused | Why |",
        "|---|---|--:|--:|---|",
        *(_row(*op, passed[op], refused[op]) for op in ops),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    engine = Engine()
    PAGE.write_text(page({name: refusal_of(engine, x) for name, x in node_cases().items()}))
