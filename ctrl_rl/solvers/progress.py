"""The callbacks through which a solver reports its progress."""

from collections.abc import Callable
from typing import Any

ProgressCallback = Callable[[float, str], None]
"""Takes the completed fraction of the work, and a status text."""
MetricsCallback = Callable[[dict[str, Any]], None]
"""Takes each row of metrics as it is computed."""
