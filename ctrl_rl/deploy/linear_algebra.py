"""ONNX has no matrix solve or inverse, which a plant's mass matrix needs. So export unrolls them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _eliminate(matrix: Tensor, right_side: Tensor) -> Tensor:
    """Solve by unrolled Gauss-Jordan elimination with partial pivoting. Masks select the pivot rows."""
    size = matrix.shape[-1]
    zeros = 0 * (matrix[..., :1] + right_side[..., :1])  # It broadcasts both batch shapes.
    augmented = torch.cat([matrix + zeros, right_side + zeros], -1)
    unused_rows = 1 + zeros
    row_indices = torch.arange(size, device=matrix.device)[:, None]
    pivot_masks = []
    for index in range(size):
        column = augmented[..., index : index + 1]
        pivot_index = (column.abs() * unused_rows).argmax(-2, keepdim=True)
        pivot_mask = (row_indices == pivot_index).to(augmented.dtype)
        pivot = (pivot_mask * column).sum(-2, keepdim=True)
        pivot_row = (pivot_mask * augmented).sum(-2, keepdim=True) / pivot
        augmented = augmented - (column - pivot_mask) * pivot_row
        unused_rows = unused_rows - pivot_mask
        pivot_masks.append(pivot_mask)
    return torch.cat(pivot_masks, -1).transpose(-1, -2) @ augmented[..., size:]


def _solve(A: Tensor, B: Tensor) -> Tensor:
    is_vector = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    return _eliminate(A, B[..., None])[..., 0] if is_vector else _eliminate(A, B)


def _invert(A: Tensor) -> Tensor:
    return _eliminate(A, torch.eye(A.shape[-1], dtype=A.dtype, device=A.device))


REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch.linalg.solve: _solve,
    torch.linalg.inv: _invert,
    torch.inverse: _invert,
    Tensor.inverse: _invert,
}


class UnrolledSolves(TorchFunctionMode):
    """Replaces matrix solves and inverses with elementary operations."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (func if kwargs else REPLACEMENTS.get(func, func))(*args, **kwargs or {})
