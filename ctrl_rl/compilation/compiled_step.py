"""Turning a whole update, written as ordinary eager torch, into one compiled graph."""

import logging
import os
import shutil
import time
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ctrl_rl.compilation.inductor_cache import build_with_cache, was_interrupted
from ctrl_rl.compilation.step_graph import Step, find_mutated_inputs, trace_step
from ctrl_rl.errors import InputError

__all__ = ["CompiledStep", "Step", "has_compiler"]

# The C++ wrapper has less overhead, and releases the GIL so that two steps can run concurrently.
CPU_OPTIONS: dict[str, Any] = {"cpp_wrapper": True, "cpp.use_decompose_tanh": True, "compile_threads": 1}
# Any compiler that is new enough for torch has these instructions, and each test for them takes seconds.
CPU_OPTIONS["cpp.vec_isa_ok"] = torch.backends.cpu.get_cpu_capability().startswith("AVX") or None
# Choosing kernels by timing them is slow, and would let one seed give different results.
GPU_OPTIONS: dict[str, Any] = {"triton.autotune_pointwise": False, "shape_padding": False}
# Launching dominates small updates, so independent kernels are merged. Each compiler process takes memory.
GPU_OPTIONS |= {"combo_kernels": True, "compile_threads": 4}

ALIGNMENT_BYTES = 16
"""Inductor assumes this alignment for each input that had it at compile time."""
MAX_SIGNATURES = 8
"""A step that is called with more combinations of shapes and dtypes runs eagerly for the others."""
CUDA_WARMUP_CALLS = 3
MAX_REASON_LENGTH = 400

logger = logging.getLogger("ctrl_rl")

_compiled_graphs: dict[str, Step] = {}
"""Graphs take all their tensors as inputs, so later runs in this process can reuse them."""


def has_compiler() -> bool:
    """Return whether a C++ compiler is on the PATH."""
    return shutil.which(os.environ.get("CXX", "c++")) is not None


class _Executable(NamedTuple):
    """A step compiled for one signature."""

    run: Step
    """Takes the step's inputs in any memory layout, and returns a sequence of at most one tensor."""
    mutated_storages: frozenset[int]
    """Addresses of the storages that the step writes to."""


class CompiledStep:
    """Calls a step that takes tensors and returns one tensor or None, with the results of an eager call.

    Inputs may have any strides or alignment. Each new combination of shapes, dtypes and devices is compiled
    separately. The step runs eagerly if compilation fails, or if an input aliases a tensor that it mutates.

    The step may read any other tensor, and may update its owner's parameters and buffers in place. Those
    must never be rebound. Python values are frozen at the first call, so draw noise outside and pass it in.

    Args:
        step: The function to compile.
        owner: The module whose parameters and buffers the step updates.

    Attributes:
        compile_seconds: Wall time spent compiling so far.
    """

    def __init__(self, step: Step, owner: nn.Module) -> None:
        self._step = step
        self._owner = owner
        self._executables: dict[Hashable, _Executable | None] = {}
        self.compile_seconds = 0.0

    @property
    def is_ready(self) -> bool:
        """Whether the first call, which compiles, is over."""
        return bool(self._executables)

    @property
    def is_compiled(self) -> bool:
        """Whether compilation succeeded for every signature so far."""
        return self.is_ready and None not in self._executables.values()

    def __call__(self, *inputs: Tensor) -> Any:
        """Run the step on `inputs`. The first call with each signature compiles it."""
        try:
            signature = tuple([(x.shape, x.dtype, x.device, x.layout, x.requires_grad) for x in inputs])
        except AttributeError:
            types = [type(x).__name__ for x in inputs]
            raise InputError(f"The arguments of a compiled step must be tensors, got {types}.") from None
        executable = self._executables.get(signature)
        if executable is None and signature not in self._executables:
            executable = self._add_signature(signature, inputs)
        if executable is None:
            return self._step(*inputs)
        if executable.mutated_storages:
            for tensor in inputs:
                if tensor.untyped_storage().data_ptr() in executable.mutated_storages:
                    return self._step(*inputs)
        outputs = executable.run(*inputs)
        return outputs[0] if outputs else None

    def _add_signature(self, signature: Hashable, inputs: Sequence[Tensor]) -> _Executable | None:
        if len(self._executables) >= MAX_SIGNATURES:
            return None
        start_time = time.perf_counter()
        executable = None
        try:
            with _undo_updates(self._owner), warnings.catch_warnings(action="ignore"):
                executable = _build_executable(self._step, inputs)
        except Exception as error:
            if was_interrupted(error):
                raise
            with _undo_updates(self._owner):
                self._step(*_copy_inputs(inputs))  # an error in the step itself is raised here
            name = getattr(self._step, "__qualname__", "A step")
            reason = " ".join(str(error).split())[:MAX_REASON_LENGTH] or type(error).__name__
            logger.warning("%s runs uncompiled, and slower, because compilation failed: %s", name, reason)
        self.compile_seconds += time.perf_counter() - start_time
        self._executables[signature] = executable
        return executable


@contextmanager
def _undo_updates(owner: nn.Module) -> Iterator[None]:
    """Tracing and warm-up execute the step. A resumed run does so at another time, so they must not count."""
    tensors = [tensor.detach() for tensor in (*owner.parameters(), *owner.buffers())]
    saved_values = [tensor.clone() for tensor in tensors]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for tensor, value in zip(tensors, saved_values, strict=True):
            tensor.copy_(value)


def _copy_inputs(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]


def _normalize_layout(tensor: Tensor) -> Tensor:
    """Return `tensor` in the layout that graphs are compiled for: contiguous, aligned and materialized."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0:
        return tensor.resolve_conj().resolve_neg()
    return tensor.clone(memory_format=torch.contiguous_format)


def _build_executable(step: Step, inputs: Sequence[Tensor]) -> _Executable:
    # Copies, because the tracer would merge inputs that are the same tensor, or that the step also captures.
    examples = _copy_inputs([_normalize_layout(x) for x in inputs])
    graph, captured = trace_step(step, examples)
    examples = [example.detach() for example in examples]
    mutated_indices = find_mutated_inputs(graph.graph)
    if any(index < len(inputs) for index in mutated_indices):
        raise InputError("it modifies an argument in place.")
    mutated = [captured[index - len(inputs)] for index in mutated_indices]
    mutated_storages = frozenset(x.untyped_storage().data_ptr() for x in mutated if x.numel())
    captured_storages = [x.untyped_storage().data_ptr() for x in captured]
    if any(captured_storages.count(storage) > 1 for storage in mutated_storages):
        raise InputError("it modifies a tensor in place that it also reads through a separate view.")
    return _Executable(_compile_graph(graph, examples, captured), mutated_storages)


def _compile_graph(graph: torch.fx.GraphModule, examples: list[Tensor], captured: list[Tensor]) -> Step:
    from torch._inductor import standalone_compile

    on_gpu = examples[0].is_cuda
    options = {"size_asserts": False} | (GPU_OPTIONS if on_gpu else CPU_OPTIONS)
    tensors: list[Any] = [*examples, *captured]
    layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in tensors]
    key = f"{graph.code} {layouts} {options} {torch.get_num_threads()}"

    @torch.no_grad()
    def compile_and_load() -> Step:
        return standalone_compile(
            graph, tensors, dynamic_shapes="from_example_inputs", options={"config_patches": options}
        )

    if key not in _compiled_graphs:
        _compiled_graphs[key] = build_with_cache(compile_and_load, key)
    compiled = _compiled_graphs[key]

    def run(*inputs: Tensor) -> Any:
        return compiled(*map(_normalize_layout, inputs), *captured)

    return CudaGraphStep(run, examples) if on_gpu else run


class CudaGraphStep:
    """A step, captured once as a CUDA graph. Inputs are copied into the graph's contiguous buffers.

    Args:
        run: The compiled step, which returns a sequence of tensors.
        examples: Inputs of the shapes and dtypes that it will be called with.
    """

    def __init__(self, run: Step, examples: Sequence[Tensor]) -> None:
        self._run = run
        """The graph stores only addresses, so this keeps the captured tensors alive."""
        self._input_buffers = [example.clone() for example in examples]
        # Libraries allocate on first use, which capture forbids; torch asks for the warm-up on a side stream.
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(CUDA_WARMUP_CALLS):
                run(*self._input_buffers)
        torch.cuda.current_stream().wait_stream(side_stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = run(*self._input_buffers)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Replay the graph on `inputs`, and return copies of its outputs."""
        for buffer, tensor in zip(self._input_buffers, inputs, strict=True):
            buffer.copy_(tensor.detach() if tensor.requires_grad else tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
