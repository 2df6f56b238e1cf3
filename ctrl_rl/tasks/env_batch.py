"""The per-env arrays that a VecEnv shares with its backend, and array operations for either library.

Code that uses only an EnvBatch and its `xp` module runs on numpy arrays on the host, and on torch tensors on
a device. A selection of envs is an index array on the host, so that only those rows are computed. On a device
it is a boolean mask, so that nothing is read back.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, override

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Array = NDArray[Any]
Flags = NDArray[np.bool_]
type BatchArray = Any
"""A numpy array on the host, or a torch tensor on a device."""
type Selection = Any
"""Env indices on the host, or a boolean mask of shape (num_envs,) on a device."""

CPU = torch.device("cpu")


class EnvBatch(ABC):
    """A batch of envs, apart from their physics.

    Attributes:
        xp: The array library, numpy or torch.
        float_dtype: The dtype of simulator state: float64 on the host and float32 on a device.
        num_envs: Number of envs.
        seed: The seed of the random generator.
        device: Where the arrays are.
        step_count: Steps taken so far, summed over envs.
        elapsed: Steps taken in each env's episode, shape (num_envs,).
        command: Each env's command, shape (num_envs, command_size).
        observation: The current observation in float32, shape (num_envs, observation_size).
    """

    xp: ModuleType
    float_dtype: Any
    command: BatchArray
    observation: BatchArray

    def __init__(self, num_envs: int, seed: np.random.SeedSequence, device: torch.device) -> None:
        self.num_envs = num_envs
        self.seed = seed
        self.device = device
        self.step_count = 0
        self.elapsed = self.make_zeros(dtype=self.xp.int64)

    def make_zeros(self, *shape: int, dtype: Any = None) -> BatchArray:
        """Return zeros of shape (num_envs, *shape), by default in `float_dtype`."""
        return self.from_numpy(np.zeros((self.num_envs, *shape)), dtype or self.float_dtype)

    @abstractmethod
    def from_numpy(self, values: ArrayLike, dtype: Any) -> BatchArray:
        """Return a C-contiguous copy of `values` as an array of this batch."""

    @abstractmethod
    def to_numpy(self, array: BatchArray) -> Array:
        """Return `array` on the host, C-contiguous. On a device this waits for the queued work."""

    @abstractmethod
    def from_torch(self, tensor: Tensor) -> BatchArray:
        """Return `tensor` as an array of this batch, with shared memory where possible."""

    @abstractmethod
    def to_torch(self, array: BatchArray) -> Tensor:
        """Return a tensor that shares the memory of `array`."""

    @abstractmethod
    def copy_to_float32(self, array: BatchArray) -> BatchArray:
        """Return a C-contiguous float32 copy of `array`."""

    @abstractmethod
    def join_columns(self, matrices: Sequence[BatchArray], vectors: Sequence[BatchArray]) -> BatchArray:
        """Return the columns of `matrices`, then one column for each of `vectors`, in float32.

        The shapes must be the same in every call.
        """

    @abstractmethod
    def select(self, mask: BatchArray) -> Selection | None:
        """Return the selection of the envs where `mask` is true, or None if it is known to be empty."""

    @abstractmethod
    def select_all(self) -> Selection:
        """Return the selection of all envs."""

    @abstractmethod
    def take(self, array: BatchArray, selection: Selection) -> BatchArray:
        """Return the `len(selection)` rows of `array` that `assign` would replace."""

    @abstractmethod
    def assign(self, array: BatchArray, selection: Selection, values: BatchArray) -> None:
        """Write `values`, which broadcast to `len(selection)` rows, into the selected rows of `array`."""

    @abstractmethod
    def clear(self, array: BatchArray, selection: Selection) -> None:
        """Set the selected rows of `array` to zero."""

    @abstractmethod
    def sample_uniform(self, low: float, high: float, *shape: int) -> BatchArray:
        """Return samples of the uniform distribution on [low, high)."""

    @abstractmethod
    def sample_normal(self, std: float, *shape: int) -> BatchArray:
        """Return samples of the normal distribution with mean 0 and standard deviation `std`."""

    @abstractmethod
    def get_random_state(self) -> Array:
        """Return the state of the random generator as uint8."""

    @abstractmethod
    def set_random_state(self, state: Array) -> None:
        """Restore a result of `get_random_state`."""


class HostBatch(EnvBatch):
    """Numpy arrays and index selections.

    Attributes:
        random: The random generator.
        threads: How many threads the backend may use.
    """

    xp = np
    float_dtype = np.float64

    def __init__(self, num_envs: int, seed: np.random.SeedSequence, threads: int = 1) -> None:
        super().__init__(num_envs, seed, CPU)
        self.random = np.random.default_rng(seed)
        self.threads = threads
        self._rows: Array = np.empty(0, np.float32)
        self._column_views: list[Array] = []

    @override
    def from_numpy(self, values: ArrayLike, dtype: Any) -> Array:
        return np.array(values, dtype, order="C")

    @override
    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array, order="C")

    @override
    def from_torch(self, tensor: Tensor) -> Array:
        return tensor.numpy(force=True)

    @override
    def to_torch(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    @override
    def copy_to_float32(self, array: Array) -> Array:
        return array.astype(np.float32, order="C")

    @override
    def join_columns(self, matrices: Sequence[Array], vectors: Sequence[Array]) -> Array:
        # Assignments to views of one buffer, and a copy of it, take half the time of np.concatenate.
        if not self._column_views:
            ends = np.cumsum([matrix.shape[1] for matrix in matrices])
            self._rows = np.empty((self.num_envs, ends[-1] + len(vectors)), np.float32)
            *blocks, vector_block = np.split(self._rows, ends, axis=1)
            self._column_views = [*blocks, *vector_block.T]
        for view, values in zip(self._column_views, (*matrices, *vectors), strict=True):
            view[...] = values
        return self._rows.copy()

    @override
    def select(self, mask: Flags) -> Array | None:
        (indices,) = mask.nonzero()
        return indices if len(indices) else None

    @override
    def select_all(self) -> Array:
        return np.arange(self.num_envs)

    @override
    def take(self, array: Array, selection: Array) -> Array:
        return array[selection]

    @override
    def assign(self, array: Array, selection: Array, values: Array) -> None:
        array[selection] = values

    @override
    def clear(self, array: Array, selection: Array) -> None:
        array[selection] = 0

    @override
    def sample_uniform(self, low: float, high: float, *shape: int) -> Array:
        return self.random.uniform(low, high, shape)

    @override
    def sample_normal(self, std: float, *shape: int) -> Array:
        return self.random.normal(0, std, shape)

    @override
    def get_random_state(self) -> Array:
        return encode_json(self.random.bit_generator.state)

    @override
    def set_random_state(self, state: Array) -> None:
        self.random.bit_generator.state = json.loads(state.tobytes())


class DeviceBatch(EnvBatch):
    """Torch tensors and mask selections. Only `to_numpy` reads a value back.

    Attributes:
        generator: The random generator.
    """

    xp = torch
    float_dtype = torch.float32

    def __init__(self, num_envs: int, seed: np.random.SeedSequence, device: torch.device) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(num_envs, seed, device)
        self.generator = torch.Generator(device).manual_seed(int(seed.generate_state(1, np.uint64)[0] >> 1))

    @override
    def from_numpy(self, values: ArrayLike, dtype: Any) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(self.device, dtype)

    @override
    def to_numpy(self, array: Tensor) -> Array:
        return array.contiguous().numpy(force=True)

    @override
    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @override
    def to_torch(self, array: Tensor) -> Tensor:
        return array

    @override
    def copy_to_float32(self, array: Tensor) -> Tensor:
        return array.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    @override
    def join_columns(self, matrices: Sequence[Tensor], vectors: Sequence[Tensor]) -> Tensor:
        return torch.cat([*matrices, torch.stack(list(vectors), 1)], 1).float()

    @override
    def select(self, mask: Tensor) -> Tensor:
        return mask

    @override
    def select_all(self) -> Tensor:
        return torch.ones(self.num_envs, dtype=torch.bool, device=self.device)

    @override
    def take(self, array: Tensor, selection: Tensor) -> Tensor:
        return array

    @override
    def assign(self, array: Tensor, selection: Tensor, values: Tensor) -> None:
        torch.where(_align_mask(selection, array), values.to(array.dtype), array, out=array)

    @override
    def clear(self, array: Tensor, selection: Tensor) -> None:
        array.masked_fill_(_align_mask(selection, array), 0)

    @override
    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    @override
    def sample_normal(self, std: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(0, std, generator=self.generator)

    @override
    def get_random_state(self) -> Array:
        return self.generator.get_state().numpy()

    @override
    def set_random_state(self, state: Array) -> None:
        self.generator.set_state(torch.tensor(state))


def encode_json(value: Any) -> Array:
    """Return `value` as JSON in a uint8 array, which a checkpoint can store."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _align_mask(mask: Tensor, array: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (array.ndim - 1))
