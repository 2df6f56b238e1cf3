"""From a function written in torch to nodes on a tape.

The function runs under a dispatch mode that sees every ATen operator. One with a state-dependent operand
must be on the allowlist. The function itself gets tensors without memory, so no value can leave the trace.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from ctrl_rl.compilation.tracing.opaque_tensor import (
    EagerDispatchMode,
    MemoryGuard,
    OpaqueMode,
    OpaqueTensor,
    TraceState,
    disable_compilation,
)
from ctrl_rl.compilation.tracing.operators import (
    DECOMPOSED,
    SHAPE_ONLY,
    OperatorRules,
    bind_arguments,
    get_operator_name,
)
from ctrl_rl.compilation.tracing.shadow_memory import (
    UNTRACED,
    Nodes,
    ShadowMemory,
    get_storage_key,
    overlaps_partially,
)
from ctrl_rl.compilation.tracing.shadow_memory import Unsupported as Unsupported
from ctrl_rl.compilation.tracing.tape import Tape

UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
"""These return views, although their schemas do not say so."""
IN_PLACE_VIEWS = ("detach_", "squeeze_", "t_", "transpose_", "unsqueeze_")
METADATA_CHECKS = ("_assert_tensor_metadata", "_linalg_check_errors", "is_same_size")
FLOAT32_TOLERANCE = 1e-4
"""Relative. A constant that differs by more between float32 and float64 keeps its float32 value."""


class Trace(NamedTuple):
    """The nodes of a function's output, flattened, and whether it rounds the state to float32 on the way."""

    outputs: list[int]
    uses_float32: bool


def _get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Tracer(EagerDispatchMode):
    """Runs each operator on real tensors, and records the nodes of its results in the shadow memory."""

    def __init__(self, state: TraceState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state = state
        self.memory = state.memory
        self.rules = OperatorRules(self.memory)
        self.uses_float32 = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.state.remember_failure(), torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(OpaqueTensor, OpaqueTensor.unwrap_constant, (args, kwargs or {}))
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        name = get_operator_name(operator)
        if operator.namespace == "prim" and name == "device":
            return operator(*args, **kwargs)
        if operator.namespace not in ("aten", "prims"):
            raise Unsupported(f"it uses the custom operator {operator}")
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite):
            with self:
                return operator._op_dk(composite, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise Unsupported(f"it draws random numbers, by {name}")
        if name == "lift_fresh":
            self.memory.mark_writable(args[0])
        if operator.is_view or name in (*UNDECLARED_VIEWS, *METADATA_CHECKS):
            return operator(*args, **kwargs)
        arguments = bind_arguments(operator, args, kwargs)
        if operator._schema.is_mutable:
            self._trace_mutation(operator, arguments, args, kwargs)
            return operator(*args, **kwargs)
        operands = (args[1:], kwargs) if name in SHAPE_ONLY else (args, kwargs)
        if any(map(self.memory.is_symbolic, _get_tensors(operands))):
            return self._run_symbolic(operator, arguments, args, kwargs)
        return self._run_constant(operator, args, kwargs)

    def _run_constant(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        name = get_operator_name(operator)
        result = operator(*args, **kwargs)
        inputs = _get_tensors((args, kwargs))
        input_keys = set(map(get_storage_key, inputs))
        if any(get_storage_key(output) in input_keys for output in _get_tensors(result)):
            return result
        for output in _get_tensors(result):
            self.memory.mark_writable(output)
            if "empty" in name and output.is_floating_point():
                output.fill_(math.nan)  # so that uninitialized memory has no bounds
        is_arithmetic = name not in SHAPE_ONLY and name != "_to_copy" and "dtype" not in kwargs
        if is_arithmetic and {tensor.dtype for tensor in inputs} == {torch.float32}:
            unrounded_args, unrounded_kwargs = tree_map_only(Tensor, self.memory.read_float64, (args, kwargs))
            unrounded = _get_tensors(operator(*unrounded_args, **unrounded_kwargs))
            for output, values in zip(_get_tensors(result), unrounded, strict=True):
                if output.dtype == torch.float32 and output.shape == values.shape:
                    is_close = values.double().isclose(output.double(), FLOAT32_TOLERANCE, 0)
                    self.memory.write_float64(output, values.where(is_close, output))
        return result

    def _run_symbolic(self, operator: OpOverload, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        name = get_operator_name(operator)
        if operator.namespace != "aten":
            raise Unsupported(f"it uses the operator {operator}")
        self.rules.check_operator(operator, arguments)
        result = operator(*args, **kwargs)
        outputs = _get_tensors(result)
        if name in DECOMPOSED:
            with self:
                parts = _get_tensors(decomposition_table[operator](*args, **kwargs))
            nodes = [
                self.rules.cast(part, output.dtype, name) if part.shape == output.shape else None
                for part, output in zip(parts, outputs, strict=True)
            ]
        else:
            nodes = tree_leaves(self.rules.trace_operator(operator, arguments, outputs[0]))
        for output, output_nodes in zip(outputs, nodes, strict=True):
            self.memory.mark_writable(output)
            self._write(output, UNTRACED if output_nodes is None else output_nodes.reshape(output.shape))
        return result

    def _trace_mutation(
        self, operator: OpOverload, arguments: dict[str, Any], args: Any, kwargs: Any
    ) -> None:
        """Record an in-place or `out=` operator as its functional form, followed by a copy."""
        name = get_operator_name(operator)
        if name in IN_PLACE_VIEWS:
            return
        written = [
            each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        targets = _get_tensors([arguments[key] for key in written])
        if not all(map(self.memory.is_writable, targets)):
            raise Unsupported(
                f"it is stateful: {name} writes to the state, to a tensor that outlives the call, or to "
                "memory that is shared outside torch"
            )
        is_symbolic = any(map(self.memory.is_symbolic, _get_tensors(arguments)))
        functional = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if torch.Tag.inplace_view in operator.tags or (is_symbolic and (len(targets) > 1 or not functional)):
            raise Unsupported(f"it uses torch's {name} in place")
        if is_symbolic:
            [target] = targets
            if any(overlaps_partially(target, tensor) for tensor in _get_tensors(arguments)):
                raise Unsupported(f"the output of {name} overlaps its input, so the result is unspecified")
            source = args[1] if name in ("copy_", "fill_") else None
            if source is None and functional is not None:
                with self:
                    source = functional(*args, **{key: kwargs[key] for key in kwargs if key not in written})
                if source.shape != target.shape or source.dtype != target.dtype:
                    self._check_output_type(name, source, target, is_out=written != ["self"])
            self._write(target, self.rules.cast(source, target.dtype, name), keep_constants=True)
        for target in targets:
            self.memory.discard_float64_values(target)

    @staticmethod
    def _check_output_type(name: str, source: Tensor, target: Tensor, is_out: bool) -> None:
        """The dtype of `out` can change how an operator computes, and another shape resizes it."""
        if is_out or source.shape != target.shape:
            raise Unsupported(
                f"{name} has a result of shape {tuple(source.shape)} and {source.dtype}, but out has shape "
                f"{tuple(target.shape)} and {target.dtype}"
            )

    def _write(self, tensor: Tensor, nodes: Nodes | int, keep_constants: bool = False) -> None:
        self.uses_float32 |= tensor.dtype == torch.float32
        self.memory.write(tensor, nodes, keep_constants)


def trace_call(tape: Tape, function: Callable[[Tensor], Tensor], x: Tensor, is_opaque: bool) -> Trace:
    """Trace one call of `function`.

    Args:
        tape: Has one input for each element of `x`, in row-major order.
        function: Called once, with `x`.
        x: The states. The function gets a copy, which requires a gradient if `x` does.
        is_opaque: Whether the function gets tensors without memory, rather than plain ones.

    Raises:
        Unsupported: The function is not on the allowlist, even if it catches the exception itself.
    """
    state = TraceState(ShadowMemory(tape))
    tracer = _Tracer(state)
    concrete = x.detach().clone()
    state.memory.write(concrete, np.reshape(tape.inputs, x.shape))
    argument = (OpaqueTensor(concrete, state) if is_opaque else concrete).requires_grad_(x.requires_grad)
    opaque_mode = OpaqueMode(state) if is_opaque else nullcontext()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            disable_compilation(),
            MemoryGuard(state),
            tracer,
            opaque_mode,
        ):
            output = function(argument).clone()  # the tracer sees a tensor that an earlier call has left
    except Exception as error:
        if state.failure is None:
            first_line = str(error).partition("\n")[0]
            raise Unsupported(f"torch cannot trace it: {type(error).__name__}: {first_line}") from error
    finally:
        state.is_active = False
    if state.failure is not None:
        raise state.failure
    nodes = state.memory.read(output.concrete if isinstance(output, OpaqueTensor) else output)
    return Trace(nodes.ravel().tolist(), tracer.uses_float32)


def record(tape: Tape, function: Callable[[Tensor], Tensor], example: Sequence[float]) -> list[int]:
    """Return the nodes of `function`'s output for one float64 state, of which `example` is an instance."""
    return trace_call(tape, function, torch.tensor([example], dtype=torch.float64), is_opaque=True).outputs
