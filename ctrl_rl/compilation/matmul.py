"""Matrix multiplications that are faster than torch's default kernels.

On the CPU, large ones go to oneDNN, since MKL leaves AVX-512 unused on AMD. On a GPU, cuBLAS's kernels for a
layer's transposed weights and fused bias are slow at these sizes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

USES_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
"""With AVX2 alone, MKL is faster."""
MIN_MULTIPLICATIONS = 4_000_000
"""Below this, oneDNN's overhead per call exceeds its speedup."""


def _onednn_mm(left: Tensor, right: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), None, "none", [], "")


# A custom operator, because Inductor accepts oneDNN's only with constant weights.
_library = torch.library.Library("ctrl_rl", "DEF")
_library.define("mm(Tensor left, Tensor right) -> Tensor")
_library.impl("mm", _onednn_mm, "CPU")
_library.impl("mm", lambda left, right: left @ right.contiguous(), "CUDA")
_library.impl("mm", lambda left, right: left.new_empty(left.shape[0], right.shape[1]), "Meta")


def _mm(left: Tensor, right: Tensor) -> Any:
    is_large = left.numel() * right.shape[1] >= MIN_MULTIPLICATIONS
    if not (USES_ONEDNN and is_large and left.is_cpu and left.dtype == torch.float32):
        return NotImplemented
    return torch.ops.ctrl_rl.mm(left.contiguous(), right)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, for eager code that needs no gradient.

    Args:
        left: Shape (m, k).
        right: Shape (k, n).
    """
    result: Tensor = _mm(left, right)
    return left @ right if result is NotImplemented else result


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    if scales:
        return NotImplemented
    result = torch.ops.ctrl_rl.mm(left, right) if left.is_cuda else _mm(left, right)
    return result if result is NotImplemented else result + bias


FAST_MATMULS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
}
