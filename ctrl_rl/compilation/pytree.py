"""Nested containers, by torch's private pytree module."""

from typing import Any

from torch.utils._pytree import tree_leaves


def list_leaves(tree: Any) -> list[Any]:
    """Return the values inside nested lists, tuples and dictionaries, depth first."""
    return tree_leaves(tree)
