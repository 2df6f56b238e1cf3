"""Values as they are shown in a table, on a page or in a terminal."""

from collections.abc import Mapping
from typing import Any


def format_cell(value: Any) -> str:
    """Return `value` as text: four significant digits or thousands separators, and a dash for None."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {part}" for name, part in value.items())
    return "–" if value is None else str(value)
