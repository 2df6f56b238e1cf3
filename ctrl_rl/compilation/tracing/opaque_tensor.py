"""Tensors without memory, and a guard on the methods that expose memory.

The guard names the method. The missing memory closes every other route, such as a C extension or a thread.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ctrl_rl.compilation.tracing.shadow_memory import ShadowMemory, Unsupported

READING_METHODS = ("tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__")
ALIASING_METHODS = (
    *("numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage", "storage"),
    *("apply_", "map_", "map2_"),
)


@dataclass
class TraceState:
    """The state that the modes of one trace have in common.

    Attributes:
        memory: The nodes of the tensors that depend on the state.
        is_active: False once the traced call has returned.
        failure: The first Unsupported that was raised.
    """

    memory: ShadowMemory
    is_active: bool = True
    failure: Unsupported | None = None

    @contextmanager
    def remember_failure(self) -> Iterator[None]:
        """Keep the first Unsupported, so that the traced function cannot catch it and take another branch."""
        try:
            yield
        except Unsupported as error:
            self.failure = self.failure or error
            raise


class OpaqueTensor(Tensor):
    """Has the shape, strides and dtype of `concrete`, and no memory."""

    concrete: Tensor
    state: TraceState

    @staticmethod
    def __new__(cls, concrete: Tensor, state: TraceState) -> OpaqueTensor:
        """Wrap `concrete` for the trace that `state` belongs to."""
        wrapper: OpaqueTensor = Tensor._make_wrapper_subclass(
            cls,
            concrete.shape,
            concrete.stride(),
            concrete.storage_offset(),
            dtype=concrete.dtype,
            device=concrete.device,
        )
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
        wrapper.concrete = concrete
        wrapper.state = state
        return wrapper

    def unwrap_constant(self) -> Tensor:
        """Return the real tensor for use in a later trace, unless it depends on the state."""
        if self.state.memory.is_symbolic(self.concrete):
            raise Unsupported("it is stateful: it uses a value from the state of an earlier call")
        return self.concrete

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if _exposes_memory(func):
                for wrapper in _find_wrappers(args):
                    _check_access(wrapper.state, func, args)
                args = tree_map_only(OpaqueTensor, lambda wrapper: wrapper.concrete, args)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only outside the trace's modes: in another thread, or after the trace has ended."""
        for wrapper in _find_wrappers((args, kwargs)):
            if wrapper.state.is_active:
                with wrapper.state.remember_failure():
                    raise Unsupported(f"it runs {func} outside the trace, such as in another thread")
        args, kwargs = tree_map_only(OpaqueTensor, lambda wrapper: wrapper.concrete, (args, kwargs or {}))
        return func(*args, **kwargs)


def _find_wrappers(tree: Any) -> list[OpaqueTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, OpaqueTensor)]


def _exposes_memory(function: Any) -> bool:
    return getattr(function, "__name__", "") in (*READING_METHODS, *ALIASING_METHODS)


def _check_access(state: TraceState, method: Any, args: Any) -> None:
    if not state.is_active:
        return
    with state.remember_failure(), torch._C.DisableTorchFunction():
        for tensor in (argument for argument in args if isinstance(argument, Tensor)):
            concrete = tensor.concrete if isinstance(tensor, OpaqueTensor) else tensor
            if not torch._C._has_storage(concrete) or state.memory.is_symbolic(concrete):
                raise Unsupported(f"a value that depends on the state leaves torch, by {method.__name__}")
            if method.__name__ in ALIASING_METHODS:
                state.memory.mark_exported(concrete)


class MemoryGuard(TorchFunctionMode):
    """Refuses the methods that reach a state-dependent tensor's memory without the dispatcher."""

    def __init__(self, state: TraceState) -> None:
        super().__init__()
        self.state = state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            with self.state.remember_failure():
                raise Unsupported("it assigns to a tensor's .data")
        if not _exposes_memory(func):
            return func(*args, **(kwargs or {}))
        _check_access(self.state, func, args)
        args = tree_map_only(OpaqueTensor, lambda wrapper: wrapper.concrete, args)
        with torch.utils._python_dispatch._disable_current_modes():  # the operands are constants
            return func(*args, **(kwargs or {}))


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo. Enter it only within `disable_compilation`."""

    @classmethod
    @override
    def _should_skip_dynamo(cls) -> bool:
        """Torch's default wraps the mode in a function that imports Dynamo, which takes seconds."""
        return False


@contextmanager
def disable_compilation() -> Iterator[None]:
    """Run functions that are wrapped in `torch.compile` eagerly. There are none before Dynamo is imported."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


class OpaqueMode(EagerDispatchMode):
    """Unwraps each operator's operands for the mode below it, and wraps the results."""

    def __init__(self, state: TraceState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def unwrap(wrapper: OpaqueTensor) -> Tensor:
            return wrapper.concrete if wrapper.state is self.state else wrapper

        with torch._C.DisableTorchFunction():
            concrete_args, concrete_kwargs = tree_map_only(OpaqueTensor, unwrap, (args, kwargs or {}))
            result = func(*concrete_args, **concrete_kwargs)
            wrapped = tree_map_only(Tensor, lambda tensor: OpaqueTensor(tensor, self.state), result)
            if func._schema.is_mutable:
                return return_and_correct_aliasing(func, args, kwargs or {}, wrapped)
            return wrapped
