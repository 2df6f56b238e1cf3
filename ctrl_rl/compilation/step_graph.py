"""Tracing a step into an FX graph, and finding the tensors that the graph mutates."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ctrl_rl.errors import InputError

Step = Callable[..., Any]

UNTRACED_CONVERSIONS = frozenset({"numpy", "__array__", "__dlpack__", "tolist"})
"""The tracer does not see these, so their results would become constants of the graph."""
DATA_DEPENDENT_MESSAGE = (
    "your phi, loss or dynamics reads a tensor's value in Python (by if, float, .item, .tolist or .numpy). "
    "Use torch operations such as torch.where"
)


class _RejectUntracedConversions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in UNTRACED_CONVERSIONS:
            raise InputError(DATA_DEPENDENT_MESSAGE)
        return func(*args, **kwargs or {})


def trace_step(step: Step, inputs: Sequence[Tensor]) -> tuple[fx.GraphModule, list[Tensor]]:
    """Run `step` once and record its operations.

    Constants created on the host, such as those of `x.new_tensor`, are moved to the inputs' device here,
    because a CUDA graph cannot copy from the host.

    Args:
        step: Returns one tensor or None.
        inputs: Its arguments, which must be distinct tensors.

    Returns:
        The graph, and the tensors that the step captured. The graph takes those after `inputs`.

    Raises:
        InputError: The step reads a tensor's value in Python.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    from ctrl_rl.compilation.matmul import FAST_MATMULS

    def call_step(*tensors: Tensor) -> tuple[Tensor, ...]:
        with _RejectUntracedConversions():
            output = step(*tensors)
        return () if output is None else (output,)

    try:
        traced = make_fx(call_step, decomposition_table=FAST_MATMULS)(*inputs)
    except RuntimeError as error:
        if "data-dependent" not in str(error):
            raise
        raise InputError(DATA_DEPENDENT_MESSAGE) from error
    graph = traced.graph
    device = inputs[0].device
    captured: list[Tensor] = []
    placeholders: dict[int, fx.Node] = {}
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(traced, node.target)
        if id(tensor) not in placeholders:
            with graph.inserting_before(first_operation):
                placeholders[id(tensor)] = graph.placeholder(f"captured_{len(captured)}")
            captured.append(tensor.detach().to(device))
        node.replace_all_uses_with(placeholders[id(tensor)])
    for node in graph.find_nodes(op="get_attr"):
        graph.erase_node(node)
    for node in graph.nodes:
        node.meta.clear()
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    return fx.GraphModule({}, graph), captured


def find_mutated_inputs(graph: fx.Graph) -> set[int]:
    """Return the indices of the graph's inputs that it writes to, directly or through a view."""
    base_indices = {node: {index} for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    mutated: set[int] = set()
    for node in graph.nodes:
        if node.target is operator.getitem:
            base_indices[node] = base_indices.get(node.args[0], set())
        elif isinstance(node.target, torch._ops.OpOverload):
            parameters = node.target._schema.arguments
            arguments = {
                parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)
            }
            arguments |= node.kwargs
            base_indices[node] = set()
            for parameter in parameters:
                if parameter.alias_info is None:
                    continue
                for source in torch.utils._pytree.tree_leaves(arguments.get(parameter.name)):
                    base_indices[node] |= base_indices.get(source, set())
                    if parameter.alias_info.is_write:
                        mutated |= base_indices.get(source, set())
    return mutated
