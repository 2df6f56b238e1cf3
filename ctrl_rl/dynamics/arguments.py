"""Validation of the numbers and functions that describe a plant."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ctrl_rl.dynamics.box import Box
from ctrl_rl.errors import InputError

Array = NDArray[np.float64]
TorchFunction = Callable[..., Tensor]

CHUNK_SIZE = 4096
"""Rows per call, so that a network's activations stay in the cache and their memory is bounded."""


def as_array(name: str, value: Any, shape: tuple[int, ...] | None = None, finite: bool = True) -> Array:
    """Return a float64 copy of `value`.

    Args:
        name: The argument's name, for error messages.
        value: A number, a nested sequence, an array or a tensor.
        shape: The shape to broadcast to. None keeps the shape of `value`.
        finite: Whether to refuse NaN and infinity.

    Raises:
        InputError: `value` is not numeric, cannot be broadcast, or is not finite.
    """
    try:
        if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
            value = torch.as_tensor(value, dtype=torch.float64).numpy(force=True)
        array = np.empty(value.shape if shape is None else shape)
        if value.ndim > array.ndim:
            raise ValueError  # assignment would drop leading axes of length 1
        array[...] = value
    except TypeError, ValueError, RuntimeError:
        shape_requirement = f" of shape {shape}" if shape else ""
        raise InputError(f"{name} must be numbers{shape_requirement}.") from None
    if finite and not np.isfinite(array).all():
        raise InputError(f"{name} must be finite.")
    return array


def as_box(name: str, bounds: Sequence[ArrayLike], size: int | None = None, finite: bool = True) -> Box:
    """Return `bounds` as a Box.

    Args:
        name: The argument's name, for error messages.
        bounds: (low, high). A side that is one number applies to every coordinate.
        size: The number of coordinates. None takes it from the longer side.
        finite: Whether to refuse infinite bounds.

    Raises:
        InputError: `bounds` is not a pair with low < high.
    """
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise InputError(f"{name} must be a pair (low, high).")
    size = size or max(as_array(name, side, finite=finite).size for side in bounds)
    low, high = (as_array(name, side, (size,), finite) for side in bounds)
    if not (low < high).all():
        raise InputError(f"{name} must be (low, high) with low < high, not {low} and {high}.")
    return Box(low, high)


def round_bounds_inward(low: ArrayLike, high: ArrayLike) -> Box:
    """Return the largest box within [low, high] whose bounds float32 represents exactly."""
    exact = np.array([low, high], np.float64)
    rounded = exact.astype(np.float32)
    is_inside = (exact[0] <= rounded) & (rounded <= exact[1])
    inner = np.where(is_inside, rounded, np.nextafter(rounded, rounded[::-1])).astype(np.float64)
    return Box(inner[0], inner[1])


def apply_to_batch[States: (Tensor, Array)](
    x: States, size: int, function: TorchFunction, chunk_size: int = CHUNK_SIZE
) -> States:
    """Apply a function of flat batches to states with any leading batch shape.

    Args:
        x: A tensor or an array, shape (..., size). Any dtype but float32 is converted to float64.
        size: The required length of the last axis.
        function: Maps a tensor of shape (batch_size, size) to one of shape (batch_size, ...).
        chunk_size: The largest batch that `function` receives.

    Returns:
        The outputs with the batch shape of `x`: a tensor if `x` is one, and otherwise an array.

    Raises:
        InputError: The last axis of `x` has another length.
    """
    states: Tensor = x if isinstance(x, Tensor) else torch.tensor(np.asarray(x))
    if states.dtype != torch.float32:
        states = states.double()
    if states.shape[-1:] != (size,):
        raise InputError(f"The state has shape {tuple(states.shape)}, but must have or end in ({size},).")
    rows: Tensor = torch.cat([function(chunk) for chunk in states.reshape(-1, size).split(chunk_size)])
    outputs = rows.reshape((*states.shape[:-1], *rows.shape[1:]))
    return outputs if isinstance(x, Tensor) else outputs.numpy(force=True)


def check_torch_function(
    name: str, function: TorchFunction, *inputs: Tensor, tail: tuple[int, ...]
) -> Tensor:
    """Check that a user's function is batched, differentiable and finite on example inputs.

    Args:
        name: The function's name, for error messages.
        function: The user's function.
        *inputs: Its arguments, with a common batch shape.
        tail: The expected shape of the output after the batch shape.

    Returns:
        The detached output.

    Raises:
        InputError: The function fails, or its output does not meet these requirements.
    """
    try:
        with torch.enable_grad():
            output = function(*(x.clone().requires_grad_() for x in inputs))
    except Exception as error:
        raise InputError(
            f"{name} failed on a batch of shape {tuple(inputs[0].shape)}. It must be written with torch, "
            f"not numpy, and index the last axis as x[..., 0]. {type(error).__name__}: {error}"
        ) from error
    if not isinstance(output, Tensor) or not output.requires_grad:
        raise InputError(f"{name} must return a torch tensor that is differentiable in its input.")
    expected_shape = (*inputs[0].shape[:-1], *tail)
    if output.shape != expected_shape:
        raise InputError(f"{name} returned shape {tuple(output.shape)} where {expected_shape} was expected.")
    if not output.isfinite().all():
        raise InputError(f"{name} returned NaN or infinity.")
    return output.detach()


def wrap_user_function(
    name: str, function: TorchFunction, *inputs: Tensor, tail: tuple[int, ...]
) -> TorchFunction:
    """Check a user's function as `check_torch_function` does, and make it accept float32 and float64.

    Returns:
        `function`, or if it works in one precision only, a wrapper that converts to that and back.
    """
    supported_dtypes = []
    for dtype in (torch.float32, torch.float64):
        with suppress(InputError):
            output = check_torch_function(name, function, *(x.to(dtype) for x in inputs), tail=tail)
            if output.dtype == dtype:
                supported_dtypes.append(dtype)
    if len(supported_dtypes) == 2:
        return function
    native_dtype = supported_dtypes[0] if supported_dtypes else torch.float64
    check_torch_function(name, function, *(x.to(native_dtype) for x in inputs), tail=tail)
    return lambda *arguments: function(*(x.to(native_dtype) for x in arguments)).to(arguments[0].dtype)
