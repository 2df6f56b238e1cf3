"""The Cartesian product of settings, for experiments and sweeps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any


def expand_grid(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Yield each combination of the values of `axes`, with the last axis varying fastest.

    With no axes, it yields one empty point.
    """
    for values in product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def format_point_name(name: str, point: Mapping[str, Any]) -> str:
    """Return `name`, followed by `key=value` for each setting of `point`."""
    return " ".join([name, *(f"{key}={value}" for key, value in point.items())])
