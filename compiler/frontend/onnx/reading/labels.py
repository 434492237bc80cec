"""What an error or a profile calls a node, in terms of the file that the user has."""

from collections.abc import Mapping

import onnx

from compiler.frontend.onnx.graph import DESCRIBED
from compiler.frontend.onnx.reading.inlining import full_name, nodes_in

_LONGEST_NAME = 80


def name_of(node: onnx.NodeProto, callers: Mapping[str, str]) -> str:
    """The `Node.name` for a node. `callers` comes from `callers_of`."""
    name = str(node.name)[-_LONGEST_NAME:].lstrip(DESCRIBED)
    if caller := callers.get(_output(node)):
        return f"{DESCRIBED}{f'{name!r} ' if name else ''}in {caller}"
    return name or DESCRIBED + _by_output(node)


def callers_of(original: onnx.GraphProto, inlined: onnx.GraphProto) -> dict[str, str]:
    """Maps each output of an inlined node to the label of the call that the node came from.

    Inlining keeps the names of a call's outputs. The rest of its body is what leads up to those.
    """
    makers = {name: node for node in nodes_in(original.node) for name in node.output if name}
    nodes = list(nodes_in(inlined.node))
    callers: dict[str, str] = {}
    for node in reversed(nodes):
        caller = next(filter(None, map(callers.get, node.output)), None)
        call = next((makers[x] for x in node.output if x in makers), None)
        if call is not None and full_name(call) != full_name(node):
            own = repr(str(call.name)[-_LONGEST_NAME:]) if call.name else _by_output(call)
            caller = f"{full_name(call)} node {own}"
        if caller:
            callers |= dict.fromkeys(filter(None, node.output), caller)
            callers |= {x: caller for x in node.input if x and x not in makers}
    return callers


def _output(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output), "")


def _by_output(node: onnx.NodeProto) -> str:
    return f"with the output {str(_output(node))[-_LONGEST_NAME:]!r}"
