"""The allowlist of ATen operators on state-dependent tensors, with their arguments and dtypes."""

import inspect
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from ctrl_rl.compilation.tracing.array_rules import ArrayRules
from ctrl_rl.compilation.tracing.formulas import ELEMENTWISE
from ctrl_rl.compilation.tracing.shadow_memory import Nodes, ShadowMemory, Unsupported
from ctrl_rl.compilation.tracing.tape import Op


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _split_names("_to_copy clone")
REARRANGING = _split_names("""
    block_diag cat constant_pad_nd copy diag_embed diagonal_backward diagonal_copy diagonal_scatter flip
    gather index index_put index_select repeat roll rot90 select_backward select_scatter slice_backward
    slice_scatter stack take tril triu
""")
"""These only move elements and pad with zeros, so they are run on the node numbers."""
SHAPE_ONLY = _split_names("""
    empty_like fill full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like zero
    zeros_like
""")
"""These read only the shape and dtype of their first argument."""
DECOMPOSED = _split_names("""
    _log_softmax _prelu_kernel _softmax _softmax_backward_data _weight_norm_interface addcdiv addcmul addmv
    addr aminmax baddbmm celu deg2rad elu_backward gelu_backward glu hardshrink hardsigmoid hardswish
    hardtanh_backward heaviside leaky_relu_backward lerp linalg_cross log_sigmoid_forward logit masked_fill
    mish native_layer_norm_backward rad2deg sigmoid_backward silu_backward sinc softplus_backward softshrink
    tanh_backward threshold threshold_backward trace
""")
"""These are traced through torch's own decompositions into other operators."""
INTEGER_RESULTS = _split_names("""
    abs add amax amin argmax argmin clamp max maximum min minimum mul neg prod rsub sub sum where
""")
"""These have the same formula in integers as in real numbers."""
BOOLEAN_RESULTS = _split_names("""
    all amax amin any eq ge gt isnan le logical_and logical_not logical_or logical_xor lt max maximum min
    minimum mul ne where
""")
INDEX_ARGUMENTS = ("index", "indices")
FLOAT_DTYPES = (torch.float32, torch.float64)
INTEGER_DTYPES = (torch.int32, torch.int64)
MAX_INTEGER = 2**31 - 1


def get_operator_name(operator: OpOverload) -> str:
    """Return the operator's name without its namespace and overload."""
    return str(operator.overloadpacket.__name__)


def bind_arguments(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return every argument in the operator's schema by name and in order, with defaults filled in."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(operator._schema.arguments)
    }


class OperatorRules:
    """Computes the nodes of an operator's results from those of its arguments."""

    def __init__(self, memory: ShadowMemory) -> None:
        self.memory = memory
        self.tape = memory.tape
        self._arrays = ArrayRules(self.tape)
        self._integer_bounds: dict[int, float] = {}

    def check_operator(self, operator: OpOverload, arguments: dict[str, Any]) -> None:
        """Raise Unsupported unless there is a rule for the operator. This precedes running it."""
        name = get_operator_name(operator)
        if name in ("_local_scalar_dense", "equal", "allclose"):
            raise Unsupported("it reads a tensor's value by if, float or .item; use torch.where")
        indices = tree_leaves([arguments.get(key) for key in INDEX_ARGUMENTS])
        if name != "embedding" and any(map(self.memory.is_symbolic, indices)):
            raise Unsupported("it indexes by a value that depends on the state; use torch.where")
        is_known = name in CASTS | REARRANGING | DECOMPOSED or hasattr(self._arrays, f"trace_{name}")
        if not (is_known or name.replace("bitwise_", "logical_") in ELEMENTWISE or name == "gelu"):
            raise Unsupported(f"it uses torch's {name}")

    def trace_operator(self, operator: OpOverload, arguments: dict[str, Any], result: Tensor) -> Any:
        """Return the nodes of each result of an operator that is not decomposed.

        Args:
            operator: Has passed `check_operator`.
            arguments: As `bind_arguments` returns them.
            result: The first result of running the operator, which gives the dtype.
        """
        name = get_operator_name(operator)
        dtype = result.dtype
        if name in CASTS:
            return self.cast(arguments["self"], dtype, name)
        if name in REARRANGING:
            return self._rearrange(operator, arguments, dtype)
        if dtype == torch.bool:
            is_plain_sum = name == "add" and arguments["alpha"] == 1
            name = "logical_or" if is_plain_sum else name.replace("bitwise_", "logical_")
            arguments = {key: value for key, value in arguments.items() if not is_plain_sum or key != "alpha"}
        is_allowed = name in (BOOLEAN_RESULTS if dtype == torch.bool else INTEGER_RESULTS)
        if not (dtype in FLOAT_DTYPES or (is_allowed and dtype in (torch.bool, *INTEGER_DTYPES))):
            raise Unsupported(f"it uses torch's {name} with a result of {dtype}")
        if hasattr(self._arrays, f"trace_{name}"):
            nodes = self._apply_array_rule(operator, arguments, dtype)
        else:
            nodes = self._apply_formula(name, arguments, dtype)
        values = nodes[0] if isinstance(nodes, tuple) else nodes
        if dtype in INTEGER_DTYPES:
            self._check_integer_range(values)
        elif dtype == torch.bool:
            self._integer_bounds.update(dict.fromkeys(values.ravel().tolist(), 1.0))
        return nodes

    def cast(self, value: Any, dtype: torch.dtype, operator_name: str) -> Nodes:
        """Return the nodes of a tensor or a number, converted to `dtype` as torch converts it."""
        if not (dtype in (*FLOAT_DTYPES, *INTEGER_DTYPES) or dtype == torch.bool):
            raise Unsupported(f"it converts a value to {dtype}, by {operator_name}")
        if not self.memory.is_symbolic(value):
            constant = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            nodes = self.memory.read(constant.to(dtype), dtype)
        elif dtype in INTEGER_DTYPES and value.is_floating_point():
            raise Unsupported(f"it truncates {value.dtype} to {dtype}, by {operator_name}; use torch.floor")
        elif dtype == torch.bool and value.dtype != torch.bool:
            nodes = self._arrays.apply("ne", self.memory.read(value), self.tape.zero)
        else:
            nodes = self.memory.read(value)
        if dtype in INTEGER_DTYPES:
            self._check_integer_range(nodes)
        return nodes

    def _apply_formula(self, name: str, arguments: dict[str, Any], dtype: torch.dtype) -> Nodes:
        operands = [value for key, value in arguments.items() if key not in ("rounding_mode", "approximate")]
        if variant := arguments.get("rounding_mode") or arguments.get("approximate"):
            name = f"{name}_{variant}"
        if name not in ELEMENTWISE or len(inspect.signature(ELEMENTWISE[name]).parameters) <= len(operands):
            raise Unsupported(f"it uses torch's {name} with the arguments {', '.join(arguments)}")
        if name.startswith("logical_"):
            return self._arrays.apply(name, *(self.cast(value, torch.bool, name) for value in operands))
        nodes = [None if value is None else self.memory.read(value, dtype) for value in operands]
        if any(self.memory.is_symbolic(value) and value.dtype == torch.int32 for value in operands):
            for value, operand in zip(operands, nodes, strict=True):  # torch wraps these into int32
                if isinstance(value, int) or getattr(value, "dtype", None) == torch.int64:
                    self._check_integer_range(operand)
        return self._arrays.apply(name, *nodes)

    def _apply_array_rule(self, operator: OpOverload, arguments: dict[str, Any], dtype: torch.dtype) -> Any:
        name = get_operator_name(operator)
        rule = getattr(self._arrays, f"trace_{name}")
        parameters = inspect.signature(rule).parameters
        first, *others = operator._schema.arguments
        options = {}
        for argument in others:
            value = arguments[argument.name]
            if argument.name in parameters:
                options[argument.name] = self.memory.read(value, dtype) if torch.is_tensor(value) else value
            elif argument.name not in ("keepdim", "dtype", "check_errors") and (
                not argument.has_default_value() or value != argument.default_value
            ):
                raise Unsupported(f"it uses torch's {name} with {argument.name}={value}")
        operand = arguments[first.name]
        is_index = name in ("argmax", "argmin")
        return rule(self.memory.read(operand) if is_index else self.cast(operand, dtype, name), **options)

    def _rearrange(self, operator: OpOverload, arguments: dict[str, Any], dtype: torch.dtype) -> Nodes:
        name = get_operator_name(operator)
        if arguments.get("accumulate"):
            raise Unsupported("it accumulates into a tensor by index")

        def encode(value: Any) -> Tensor:
            """The offset makes the operator's zero padding the node of the constant 0."""
            return torch.as_tensor(self.cast(value, dtype, name) - self.tape.zero)

        encoded = {
            key: value if key in INDEX_ARGUMENTS else tree_map_only(Tensor, encode, value)
            for key, value in arguments.items()
        }
        if name == "constant_pad_nd":
            encoded["value"] = int(encode(arguments["value"]))
        positional = [encoded.pop(each.name) for each in operator._schema.arguments if not each.kwarg_only]
        return np.asarray(operator(*positional, **encoded).numpy() + self.tape.zero)

    def _check_integer_range(self, nodes: Any) -> None:
        if not all(self._bound_integer(node) <= MAX_INTEGER for node in np.ravel(nodes).tolist()):
            raise Unsupported(f"it computes integers that may exceed {MAX_INTEGER} and overflow")

    def _bound_integer(self, index: int) -> float:
        """Return a bound on the magnitude of a node that is built from comparisons and constants."""
        if index not in self._integer_bounds:
            node = self.tape.nodes[index]
            bounds = map(self._bound_integer, node.arguments)
            match node.op:
                case Op.STEP:
                    bound = 1.0
                case Op.CONSTANT:
                    bound = abs(node.number)
                case Op.SUM:
                    bound = math.sumprod(map(abs, node.weights), bounds)
                case Op.PRODUCT:
                    bound = math.prod(bounds)
                case Op.RELU | Op.SELECT:
                    bound = max(bounds)
                case _:
                    bound = math.inf
            self._integer_bounds[index] = bound
        return self._integer_bounds[index]
