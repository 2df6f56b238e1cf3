"""Conversions between a torch module's state and its part of a checkpoint."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ctrl_rl.runs.run import Arrays


def to_arrays(prefix: str, tensors: Mapping[str, Tensor]) -> Arrays:
    """Return `tensors` as numpy arrays, with `prefix` before each key."""
    return {prefix + name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}


def select_arrays(prefix: str, arrays: Arrays) -> Arrays:
    """Return the `arrays` whose keys begin with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def to_tensors(prefix: str, arrays: Arrays) -> dict[str, Tensor]:
    """Return the `arrays` whose keys begin with `prefix` as a state dict, without copying them."""
    return {name: torch.from_numpy(array) for name, array in select_arrays(prefix, arrays).items()}
