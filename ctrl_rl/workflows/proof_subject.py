"""Loading what a proof is about from a System and a policy, and recording where those came from."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ctrl_rl.deploy.controller import Controller
from ctrl_rl.dynamics.arguments import wrap_user_function
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.runs.run import Run
from ctrl_rl.verification.loop import StateFunction, check_certifiable
from ctrl_rl.workflows import user_code

Sources = dict[str, str | None]
"""`run`, or `system` and `policy`, as a config names them, and the certificate's original `directory`."""

PROBE_COUNT = 13
"""More than any certifiable state_dim, so that a function cannot confuse the two axes unnoticed."""
PROBE_DISTANCE = 1e-3
"""From the goal, relative to the System's scale."""


class ProofSubject(NamedTuple):
    """What a proof is about, before it is traced.

    Attributes:
        system: The plant.
        policy: With None, the input is u*.
        lyapunov: V, or None if it is to be fitted. A trained run's critic is no Lyapunov function.
    """

    system: System
    policy: StateFunction | None
    lyapunov: StateFunction | None


def load_state_function(name: str, source: Any, system: System, tail: tuple[int, ...]) -> StateFunction:
    """Return a user's function of the state, after checking it next to the goal.

    Args:
        name: The argument that `source` was given as.
        source: The function, or its name as file.py:name.
        system: The plant whose states it takes.
        tail: The output's shape for one state. A last axis of size one may be present or not.

    Raises:
        InputError: It cannot be loaded, is not written with torch, or returns another shape.
    """
    function = user_code.load_function(source, name)
    if isinstance(function, Controller):
        raise InputError("To certify a saved controller, pass its run directory in place of the System.")

    def call_and_reshape(x: torch.Tensor) -> Any:
        output = function(x)
        if not isinstance(output, torch.Tensor):
            return output
        shape = (*x.shape[:-1], *tail)
        if math.prod(tail) == 1 and output.numel() == math.prod(shape):
            output = output.reshape(shape)
        # A policy may ignore the state, which the check would otherwise take for a broken autograd graph.
        return output + x[..., :0].sum()

    offsets = np.random.default_rng(0).normal(size=(PROBE_COUNT, system.state_size))
    probes = system.goal + PROBE_DISTANCE * system.scale * offsets
    return wrap_user_function(name, call_and_reshape, torch.tensor(probes), tail=tail)


def load_system_subject(system_source: Any, policy_source: Any) -> ProofSubject:
    """Return a System and its policy, with no V.

    Args:
        system_source: A System or its name.
        policy_source: A function or its name. With None, the input is u*.

    Raises:
        InputError: The System cannot be certified, or has no input for the policy.
    """
    system = user_code.load_system(system_source)
    check_certifiable(system)
    if policy_source is None:
        return ProofSubject(system, None, None)
    if not system.input_size:
        raise InputError(
            "policy was given, but the System has no input. Write dynamics(x, u) and give an input_cost."
        )
    policy = load_state_function("policy", policy_source, system, (system.input_size,))
    return ProofSubject(system, policy, None)


def name_sources(directory: Path, target: Any, policy: Any) -> Sources:
    """Return what a certificate records of its subject.

    Args:
        directory: Where the certificate is stored.
        target: A Run, or a System or its name.
        policy: A System's policy or its name, or None.
    """
    sources: Sources = {"directory": str(directory.resolve())}
    if isinstance(target, Run):
        return sources | {"run": str(target.path.resolve())}
    policy_name = None if policy is None else user_code.get_source_name(policy)
    return sources | {"system": user_code.get_source_name(target), "policy": policy_name}


def locate_source(directory: Path, sources: Mapping[str, str | None], role: str) -> str | None:
    """Return the loadable name of a recorded source, or None if it was a Python object or its file is gone.

    If the certificate has moved with its project, the file at the same relative path takes precedence.

    Args:
        directory: Where the certificate is now.
        sources: What `name_sources` returned.
        role: "run", "system" or "policy".
    """
    name = sources.get(role)
    if name is None or name.startswith(user_code.OBJECT_PREFIX):
        return None
    file, separator, attribute = (name, "", "") if role == "run" else name.rpartition(":")
    if role != "run" and not file.endswith(".py"):
        return name
    candidates = [Path(file)]
    original_directory = Path(sources.get("directory") or directory)
    if original_directory.anchor == Path(file).anchor:
        candidates.insert(0, directory.resolve() / Path(file).relative_to(original_directory, walk_up=True))
    return next((f"{path.resolve()}{separator}{attribute}" for path in candidates if path.exists()), None)
