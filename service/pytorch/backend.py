"""`torch.compile(model, backend="kernelmill")`.

AOTAutograd turns what Dynamo has captured into graphs of ATen ops with no writes in them: one for
inference, or a forward and a backward one. Each becomes a short graph that calls our parts.
"""

import functools
import logging
import operator
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch.fx import Graph, GraphModule, Node

from compiler.errors import Fault, ProgramError
from compiler.request import Precision, parse_precision
from kernelmill.errors import RequestError
from kernelmill.pytorch.decompositions import decompositions
from kernelmill.pytorch.expression import name_of
from kernelmill.pytorch.values import Unsupported
from service.pytorch.options import Options, parse_options
from service.pytorch.partition import Part, Partition
from service.pytorch.programs import PartProgram, program_of
from service.pytorch.tensors import laid_out
from service.pytorch.writes import forward_and_backward, write_in_place

_log = logging.getLogger("kernelmill.pytorch")
_logged: set[str] = set()


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """A `mode` tunes Inductor, and means nothing here."""
    chosen = parse_options(options or {})
    frozen = [chosen.freeze and isinstance(x, torch.nn.Parameter) for x in example_inputs]

    def compile_inference(graph: GraphModule, _: object) -> Callable[..., Any]:
        if chosen.url is None:  # On a service each cut would cost a request.
            write_in_place(graph.graph)
        static = _static_inputs(graph.graph)
        constants = {x for x in static if x.op == "get_attr" or frozen[x.meta["desc"].idx]}
        return _compile(chosen, graph, static, constants if chosen.freeze else ())

    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=lambda graph, _: _compile(chosen, graph, _static_inputs(graph.graph), ()),
        bw_compiler=lambda graph, _: _compile(chosen, graph, (), ()),
        partition_fn=forward_and_backward,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return compiled


def _compile(
    options: Options, module: GraphModule, static: Container[Node], frozen: Container[Node]
) -> Callable[..., Any]:
    partition = Partition(module.graph, functools.partial(_fall_back, options))
    outer, copies = Graph(), dict[Node, Node]()

    def copied(node: Node) -> Node:
        if node not in copies:
            copies[node] = outer.node_copy(node, copied)
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        copied(node)
    for step in partition.steps:
        if not isinstance(step, Part):
            copied(step)
        elif step.outputs or any(not x.users for x in step.nodes):
            program, arguments = program_of(step, static, frozen)
            call = outer.call_function(_part(program, options), (*map(copied, arguments),))
            for at, node in enumerate(step.outputs):
                copies[node] = outer.call_function(operator.getitem, (call, at))
    copied(module.graph.output_node())
    outer.set_codegen(torch.fx.graph._BoxedCodeGen())
    forward = GraphModule(module, outer).forward

    def run(arguments: list[Any]) -> Any:
        # Autograd must not take an output for a view of a tensor that only we have seen.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _static_inputs(graph: Graph) -> set[Node]:
    """A forward graph's constants, and the parameters and buffers that it does not write to."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    inputs = graph.find_nodes(op="placeholder")[len(metadata.tokens) :]
    unwritten = [
        at for at in metadata.static_input_indices if not metadata.input_info[at].mutates_data
    ]
    # The others are parts of tensor subclasses, or bases that several inputs are views of.
    plain = {inputs[at] for at in unwritten if isinstance(inputs[at].meta["desc"], PlainAOTInput)}
    return plain | set(graph.find_nodes(op="get_attr"))


def _fall_back(options: Options, node: Node, reason: str) -> None:
    name = name_of(node)
    if options.strict:
        raise Unsupported(
            f'Kernelmill cannot compile {name} ({reason}). Without "strict" it would run in '
            f"PyTorch.\n{node.meta.get('stack_trace') or ''}".rstrip()
        )
    if name not in _logged:
        _logged.add(name)
        _log.warning("%s runs in PyTorch, as Kernelmill cannot compile it (%s)", name, reason)


def _part(program: PartProgram, options: Options) -> Callable[..., Any]:
    # A client of a service needs no LLVM, and may be on a system that has none.
    if options.url is None:
        from service.pytorch.local import runner_for
    else:
        from service.pytorch.remote import runner_for  # type: ignore[assignment]
    runner, specs = runner_for(program, options), program.outputs
    is_plain = not any(x.axes or x.restride for x in specs)
    is_on_host = program.device.type == "cpu"

    def kernelmill_part(*arguments: Any) -> Sequence[torch.Tensor]:
        try:
            outputs = runner(arguments, _precision())
        except (ProgramError, RequestError) as error:
            # Its line would be one of a text that the user has never seen.
            cause = re.sub(r"^line \d+, column \d+: ", "", str(error))
            raise (IndexError if Fault(cause).is_index else RuntimeError)(cause) from error
        outputs = outputs if is_on_host else [x.to(program.device) for x in outputs]
        return outputs if is_plain else list(map(laid_out, outputs, specs))

    return kernelmill_part


def _precision() -> Precision:
    try:
        return parse_precision(torch.get_float32_matmul_precision())
    except RuntimeError:  # The setting has been made for each of PyTorch's libraries apart.
        return "highest"
