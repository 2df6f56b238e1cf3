"""The tape node of every tensor element that depends on the state, kept per storage.

A view reads its base's entries through its own strides, so aliasing and in-place writes need no other rule.
"""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

from ctrl_rl.compilation.tracing.tape import Tape

Nodes = NDArray[np.int64]

UNTRACED = -1
"""In place of a node, for an element that depends on the state and has no formula."""


class Unsupported(Exception):
    """The function does something that cannot be traced."""


def get_storage_key(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage for as long as that is alive."""
    if tensor.layout != torch.strided:
        raise Unsupported(f"it uses a tensor of layout {tensor.layout}")
    return int(tensor.untyped_storage()._cdata)


def _count_storage_elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _view_like(flat: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    strides = [stride * flat.itemsize for stride in tensor.stride()]
    return as_strided(flat[tensor.storage_offset() :], tuple(tensor.shape), strides)


def overlaps_partially(first: Tensor, second: Tensor) -> bool:
    """Return whether the tensors share memory other than element by element."""
    if get_storage_key(first) != get_storage_key(second):
        return False
    offsets = [_view_like(np.arange(_count_storage_elements(each)), each) for each in (first, second)]
    return not np.array_equal(offsets[0], offsets[1]) and bool(np.isin(offsets[0], offsets[1]).any())


class ShadowMemory:
    """Each table keeps a tensor of the storage alive, so that no other storage can get its key."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._nodes: dict[int, tuple[Tensor, Nodes]] = {}
        self._float64_values: dict[int, tuple[Tensor, NDArray[np.float64]]] = {}
        self._writable: dict[int, Tensor] = {}

    def is_symbolic(self, value: Any) -> bool:
        """Return whether `value` is a tensor whose storage holds anything that depends on the state."""
        return isinstance(value, Tensor) and get_storage_key(value) in self._nodes

    def is_writable(self, tensor: Tensor) -> bool:
        """Return whether the trace allocated the tensor's storage, and only torch can read it."""
        return get_storage_key(tensor) in self._writable

    def mark_writable(self, tensor: Tensor) -> None:
        """Record that the trace allocated the tensor. Memory shared with numpy is not resizable."""
        if tensor.untyped_storage().resizable():
            self._writable[get_storage_key(tensor)] = tensor

    def mark_exported(self, tensor: Tensor) -> None:
        """Record that code outside torch can now read and write the memory of a constant tensor."""
        self._writable.pop(get_storage_key(tensor), None)
        self.discard_float64_values(tensor)

    def read(self, value: Any, consumer_dtype: torch.dtype | None = None) -> Nodes:
        """Return the nodes of a tensor or a number, in its shape.

        Args:
            value: Either depends on the state, or becomes constants.
            consumer_dtype: Result type of the operator that reads it. float32 arithmetic on the state is
                traced without rounding, so its constant operands are read without rounding too. Then
                network(x) − network(0) is exactly zero at x = 0.
        """
        if self.is_symbolic(value):
            base, flat = self._nodes[get_storage_key(value)]
            if value.dtype != base.dtype or value.is_neg():
                raise Unsupported(f"it reinterprets the bits of a {base.dtype} tensor")
            nodes = _view_like(flat, value).copy()
            if (nodes == UNTRACED).any():
                raise Unsupported("it reads an auxiliary result of an operator, such as an LU factorization")
            return nodes
        if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
            raise Unsupported("it uses complex numbers")
        if isinstance(value, Tensor):
            unrounded = self.read_float64(value) if consumer_dtype == torch.float32 else value.double()
            value = unrounded.numpy(force=True)
        return np.asarray(np.vectorize(self.tape.constant, [np.int64])(np.asarray(value, np.float64)))

    def write(self, tensor: Tensor, nodes: Any, keep_constants: bool = False) -> None:
        """Set the nodes of the tensor's elements.

        Args:
            tensor: Its storage depends on the state from now on.
            nodes: Broadcast to the tensor's shape.
            keep_constants: Whether the rest of the storage holds constants that other views may read.
        """
        key = get_storage_key(tensor)
        if key not in self._nodes:
            count = _count_storage_elements(tensor)
            flat = np.full(count, UNTRACED)
            if keep_constants:
                flat = self.read(tensor.as_strided((count,), (1,), 0))
            self._nodes[key] = tensor, flat
        base, flat = self._nodes[key]
        if tensor.dtype != base.dtype:
            raise Unsupported(f"it reinterprets the bits of a {base.dtype} tensor")
        _view_like(flat, tensor)[...] = nodes

    def read_float64(self, tensor: Tensor) -> Tensor:
        """Return a constant tensor in float64, without float32's rounding where that was recorded."""
        entry = self._float64_values.get(get_storage_key(tensor))
        if entry is None or tensor.dtype != torch.float32 or tensor.is_neg():
            return tensor.double()
        return torch.from_numpy(_view_like(entry[1], tensor).copy())

    def write_float64(self, tensor: Tensor, values: Tensor) -> None:
        """Record the unrounded values of a newly allocated float32 constant."""
        flat = np.full(_count_storage_elements(tensor), np.nan)
        _view_like(flat, tensor)[...] = values.numpy(force=True)
        self._float64_values[get_storage_key(tensor)] = tensor, flat

    def discard_float64_values(self, tensor: Tensor) -> None:
        """Forget the unrounded values of a storage that is about to change."""
        self._float64_values.pop(get_storage_key(tensor), None)
