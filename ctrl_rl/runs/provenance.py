"""The software and hardware that produced a result."""

import json
import os
import platform
import subprocess
import sys
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

PACKAGES = ("ctrl_rl", "torch", "mujoco", "gymnasium", "numpy", "onnxruntime")


def count_usable_cores() -> int:
    """Return the number of logical CPUs that this process may run on."""
    return os.process_cpu_count() or 1


def get_child_environment() -> dict[str, str]:
    """Return the environment of a Python subprocess with this `sys.path`, less its working directory."""
    return dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}


def _get_commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        origin = json.loads(distribution("ctrl_rl").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None


def _describe_hardware() -> str:
    parts = [platform.machine(), f"{count_usable_cores()} cores"]
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        parts.append(torch.cuda.get_device_name())
    return ", ".join(parts)


def collect_provenance() -> dict[str, Any]:
    """Return the `commit` of ctrl_rl, the package `versions` and the `hardware`, for a summary."""
    return {
        "commit": _get_commit(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "hardware": _describe_hardware(),
    }
