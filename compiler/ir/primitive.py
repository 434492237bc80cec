"""Elementwise functions that stay one node in `hlo` and expand on the way to `scalar`."""

from collections.abc import Callable

from compiler.ir.value import Value, ValueLike, elementwise

Rule = Callable[..., Value]

PRIMITIVES: dict[str, "Primitive"] = {}
COMPLEX_RULES: dict[str, Rule] = {}


class Primitive:
    """A math function. Calling it builds a node, and `body` gives its code for real operands."""

    def __init__(self, body: Rule, hlo: str | Rule | None) -> None:
        self.name = body.__name__
        self.body = body
        self.hlo = hlo

    def __call__(self, *operands: ValueLike) -> Value:
        return elementwise(self.name, *operands)


def primitive(hlo: str | Rule | None = None) -> Callable[[Rule], Primitive]:
    """Declare a function whose operands and result share one type.

    `hlo` is how the stage prints it: a StableHLO or CHLO op, or an equivalent formula. With
    neither, the body is printed, and may then hold no `lookup` or `repeat`.
    """

    def declare(body: Rule) -> Primitive:
        PRIMITIVES[body.__name__] = Primitive(body, hlo)
        return PRIMITIVES[body.__name__]

    return declare


def complex_rule(op: Primitive | str) -> Callable[[Rule], Rule]:
    """Declare what a primitive, or a machine op such as "mul", means for complex operands.

    The rule may use any other op on complex values, as long as no cycle results.
    """

    def declare(rule: Rule) -> Rule:
        COMPLEX_RULES[op if isinstance(op, str) else op.name] = rule
        return rule

    return declare
