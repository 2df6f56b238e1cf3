"""The hashes in a code.json of format 1. They cover one file's text, or an object's own source."""

import functools
import hashlib
import inspect
import warnings
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch

from ctrl_rl.dynamics.input_cost import LogCosine
from ctrl_rl.dynamics.system import System
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.runs.relocation import split_source_name
from ctrl_rl.workflows.user_code import FORMAT_1_CONTROL_PERIOD, get_source_name

SYSTEM_ARGUMENTS = (
    *("dynamics", "state_bounds", "state_cost", "input_cost", "input_bounds"),
    *("equilibrium", "angles", "control_period", "discount_rate", "diffusion"),
)


def _read_lines(file: Path) -> list[str]:
    return file.read_text("utf-8-sig", "replace").splitlines()


def _get_text(source: Any) -> str:
    if isinstance(source, str):
        file, attribute = split_source_name(get_source_name(source))
        return "\n".join(_read_lines(file)) if file and attribute else source
    if isinstance(source, functools.partial):
        return _get_text([source.func, *source.args, *source.keywords.values()])
    if isinstance(source, System):
        period = source.definition["control_period"] or FORMAT_1_CONTROL_PERIOD
        definition = source.definition | {"control_period": period}
        return _get_text([definition[name] for name in SYSTEM_ARGUMENTS])
    if isinstance(source, LyapunovSource):
        return _get_text(list(source.function.state_dict().values()))
    if isinstance(source, tuple | list):
        return " ".join(map(_get_text, source))
    if isinstance(source, np.ndarray | torch.Tensor):
        return repr(source.tolist())
    if isinstance(source, int | float | LogCosine):
        return repr(source)
    has_own_source = inspect.isroutine(source) or inspect.isclass(source)
    try:
        return inspect.getsource(source if has_own_source else type(source))
    except OSError, TypeError:  # Typed at a prompt, or built in.
        return get_source_name(source)


def hash_source(source: Any) -> str:
    """Return the hash of a name, an object or a list of them."""
    return hashlib.sha256(_get_text(source).encode()).hexdigest()


def hash_robot_file(file: Path) -> str:
    """Return the hash of an MJCF file's text, and of the model with its includes as MuJoCo writes it."""
    with warnings.catch_warnings(action="ignore"):
        spec = mujoco.MjSpec.from_file(str(file))
        spec.compile()
        return hashlib.sha256("\n".join([*_read_lines(file), spec.to_xml()]).encode()).hexdigest()
