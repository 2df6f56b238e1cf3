"""Nonnegative numbers with float64's precision and a 64-bit exponent, and chains with such rates.

The probability of a long unlikely path underflows float64, and can still decide a stationary distribution.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrl_rl.jit import inlined
from ctrl_rl.tabular.matrices import Array

ZERO_EXPONENT = -(2**60)
MAX_SHIFT = 128
"""A term that is this many binary orders below a sum is dropped."""
SHIFT_FACTORS = np.append(0.5 ** np.arange(MAX_SHIFT), 0.0)
FLOAT_EXPONENT_LIMIT = 1100


@dataclass(frozen=True)
class ExtendedArray:
    """The numbers mantissa · 2^exponent. A mantissa is 0 or in [0.5, 1)."""

    mantissa: Array
    exponent: Array

    @classmethod
    def from_floats(cls, values: Array, exponent: Array | int = 0) -> ExtendedArray:
        """Return values · 2^exponent."""
        mantissa, shift = np.frexp(values)
        return cls(mantissa, np.where(mantissa == 0, ZERO_EXPONENT, shift.astype(np.int64) + exponent))

    @classmethod
    def concatenate(cls, *parts: ExtendedArray) -> ExtendedArray:
        """Return the entries of all `parts` in one array."""
        mantissa = np.concatenate([part.mantissa for part in parts])
        exponent = np.concatenate([part.exponent for part in parts])
        return cls(mantissa, exponent)

    def to_floats(self) -> Array:
        """Round to float64, which may give 0 or infinity."""
        with np.errstate(over="ignore", under="ignore"):
            exponent = self.exponent.clip(-FLOAT_EXPONENT_LIMIT, FLOAT_EXPONENT_LIMIT)
            return np.asarray(np.ldexp(self.mantissa, exponent))

    def to_log2(self) -> Array:
        """Return the base-2 logarithms, in float64."""
        return np.asarray(np.log2(self.mantissa) + self.exponent)

    def sum_by_group(self, groups: Array, group_count: int) -> ExtendedArray:
        """Return the sum of the entries with each label in `groups`."""
        max_exponent = np.full(group_count, ZERO_EXPONENT)
        np.maximum.at(max_exponent, groups, self.exponent)
        terms = self.mantissa * SHIFT_FACTORS[np.minimum(max_exponent[groups] - self.exponent, MAX_SHIFT)]
        return self.from_floats(np.bincount(groups, terms, group_count), max_exponent)

    def __getitem__(self, index: Any) -> ExtendedArray:
        return ExtendedArray(self.mantissa[index], self.exponent[index])

    def __setitem__(self, index: Any, values: ExtendedArray) -> None:
        self.mantissa[index] = values.mantissa
        self.exponent[index] = values.exponent

    def __mul__(self, other: ExtendedArray) -> ExtendedArray:
        return self.from_floats(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __truediv__(self, other: ExtendedArray) -> ExtendedArray:
        return self.from_floats(self.mantissa / other.mantissa, self.exponent - other.exponent)


@inlined
def add_extended(
    mantissa: float, exponent: int, other_mantissa: float, other_exponent: int
) -> tuple[float, int]:
    """Add two numbers in a compiled loop. The mantissa of the result is not normalized."""
    max_exponent = max(exponent, other_exponent)
    term = mantissa * SHIFT_FACTORS[min(max_exponent - exponent, MAX_SHIFT)]
    other_term = other_mantissa * SHIFT_FACTORS[min(max_exponent - other_exponent, MAX_SHIFT)]
    return term + other_term, max_exponent


@dataclass(frozen=True)
class RateGraph:
    """A Markov chain as its positive transition rates between different states, sorted by target."""

    size: int
    sources: Array
    targets: Array
    rates: ExtendedArray

    @classmethod
    def from_edges(cls, size: int, sources: Array, targets: Array, rates: ExtendedArray) -> RateGraph:
        """Drop self-loops and zero rates, and add up parallel edges."""
        kept = np.flatnonzero((sources != targets) & (rates.mantissa > 0))
        keys, groups = np.unique(targets[kept].astype(np.int64) * size + sources[kept], return_inverse=True)
        return cls(size, keys % size, keys // size, rates[kept].sum_by_group(groups, len(keys)))

    def compute_exit_rates(self) -> ExtendedArray:
        """Return the sum of the rates out of each state."""
        return self.rates.sum_by_group(self.sources, self.size)

    def compute_target_offsets(self) -> Array:
        """Return offsets such that the edges into state s are those from offsets[s] to offsets[s + 1]."""
        return np.append(0, np.bincount(self.targets, minlength=self.size).cumsum())
