"""Hashes of numbers, text, arrays, bytecode and MuJoCo models that no process or directory changes."""

import dis
import hashlib
import os
import platform
import re
import time
import warnings
from collections import defaultdict
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

import mujoco
import numpy as np
import torch

from ctrl_rl.tasks.mujoco import switch_off_logs_and_timers
from ctrl_rl.workflows.user_modules import get_user_directory

HASH_LENGTH = 16
IGNORED_MANTISSA_BITS = 20
"""Of a float64's 52. Computed constants differ in their last bits from one kind of CPU to another."""
SCALAR_TYPES = (Number, np.generic, str, bytes, PurePath, Enum, range, slice, type(None), type(...))
MAX_TIMESTAMP_AGE = 30 * 86_400.0
MAX_MONOTONIC_AGE = 60.0
MIN_MONOTONIC_TIME = 100.0
"""In seconds. Just after booting, the monotonic clock has the size of a physical parameter."""
MAX_NAME_LENGTH = 200
GENERATED_NAME = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-|[0-9a-f]{32}|20\d\d-?[01]\d-?[0-3]\d[T_ -]?[0-2]\d")
"""A UUID, or a date with a time."""
VISUAL_MODEL_FIELDS = re.compile(r"(tex|mat|light|cam|skin|bvh|name|names)_|paths|.*(rgba|matid|pathadr)$")


def hash_text(text: str) -> str:
    """Return the first `HASH_LENGTH` hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:HASH_LENGTH]


def hash_array(values: Any) -> str:
    """Hash an array or tensor of numbers, whatever its device, precision and memory layout."""
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu().to_dense()
        values = (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            bits = np.where(np.isnan(array), np.nan, array.astype(np.float64) + 0.0).view(np.uint64)
        array = (bits + np.uint64(2 ** (IGNORED_MANTISSA_BITS - 1))) >> np.uint64(IGNORED_MANTISSA_BITS)
    return hash_text(f"{np.shape(array)} {hashlib.sha256(array.tobytes()).hexdigest()}")


def _is_clock_or_pid(number: float) -> bool:
    if isinstance(number, int):
        if number == os.getpid():
            return True
        return 0 <= time.time_ns() - number < MAX_TIMESTAMP_AGE * 1e9
    is_monotonic_time = number > MIN_MONOTONIC_TIME and 0 <= time.monotonic() - number < MAX_MONOTONIC_AGE
    return 0 <= time.time() - number < MAX_TIMESTAMP_AGE or (is_monotonic_time and number != round(number, 4))


def _describe_text(text: str) -> str | None:
    if len(text) > 1 and os.path.isabs(text):  # noqa: PTH117
        name = Path(text).name
        return name if os.path.isfile(text) and not name.startswith("tmp") else None  # noqa: PTH113
    if len(text) < MAX_NAME_LENGTH and (GENERATED_NAME.search(text) or text == platform.node()):
        return None
    if directory := get_user_directory():
        text = text.replace(f"{directory}{os.sep}", "")
    return repr(text.replace("\r\n", "\n"))


def describe_scalar(value: Any) -> str | None:
    """Return text that identifies one of `SCALAR_TYPES`, or None for a time, a directory or a process id."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Enum):
        return f"{value.name} {describe_scalar(value.value) if isinstance(value.value, SCALAR_TYPES) else ''}"
    if isinstance(value, str | PurePath):
        return _describe_text(str(value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return repr(value)
    if _is_clock_or_pid(value):
        return None
    return f"{value:.9e}" if isinstance(value, float) and not value.is_integer() else str(int(value))


def _describe_constant(constant: Any) -> str:
    if isinstance(constant, CodeType):
        return hash_code(constant)
    if isinstance(constant, frozenset):  # Its order follows the process's hash seed.
        return str(sorted(map(_describe_constant, constant)))
    return repr(constant)


def hash_code(code: CodeType) -> str:
    """Hash the instructions, which leave out comments, the docstring, the file name and line numbers."""
    lines: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.argval == "__firstlineno__" and instruction.opname == "STORE_NAME":
            lines.pop()
        elif instruction.opname != "NOP":
            lines.append(f"{instruction.opname} {_describe_constant(instruction.argval)}")
    return hash_text("\n".join(lines))


def compile_model(file: str) -> mujoco.MjModel:
    """Compile an MJCF file with its includes and assets, as they are on disk now."""
    switch_off_logs_and_timers()
    # MuJoCo's asset cache tells versions of a file apart by modification times in whole seconds.
    mujoco.mj_clearCache(mujoco.mj_getCache())
    with warnings.catch_warnings(action="ignore"):
        return mujoco.MjSpec.from_file(file).compile()


def hash_mujoco_model(model: mujoco.MjModel) -> dict[str, str]:
    """Hash the physics of a compiled model by group of fields: body, geom, mesh, actuator, opt and so on."""
    groups = defaultdict(list)
    for name in dir(model):
        is_physical = not name.startswith("_") and not VISUAL_MODEL_FIELDS.match(name)
        if is_physical and isinstance(field := getattr(model, name), np.ndarray) and field.size:
            groups[name.partition("_")[0]].append(f"{name} {hash_array(field)}")
    groups["opt"] = [hash_array(getattr(model.opt, name)) for name in dir(model.opt) if name[0] != "_"]
    groups["names"] = [repr(model.names)]
    groups["groups"] = sorted(groups)
    return {group: hash_text(" ".join(hashes)) for group, hashes in groups.items()}
