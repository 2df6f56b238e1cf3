"""Saving and loading the results of `solve`. The plant's code is not stored, so loading needs the System."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from ctrl_rl.config.workflows import SolveConfig
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.lyapunov.function import CallableLyapunovFunction
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.paths import PathLike
from ctrl_rl.runs.run import Arrays, Run
from ctrl_rl.solvers.hjb.problem import Problem
from ctrl_rl.solvers.hjb.solution import Outcome, Solution
from ctrl_rl.solvers.hjb.value import Architecture, CostToGo
from ctrl_rl.solvers.hjb.verdict import Verdict
from ctrl_rl.solvers.roa.solver import Region, make_networks
from ctrl_rl.tasks.ode import get_system
from ctrl_rl.workflows import user_code
from ctrl_rl.workflows.weights import to_arrays, to_tensors

VALUE_PREFIX = "value/"
POLICY_PREFIX = "policy/"
PROBE_COUNT = 32
PROBE_STATES_KEY = "probe/x"
PROBE_INPUTS_KEY = "probe/u"
PROBE_OUTPUTS_KEY = "probe/behaviour"

FORMAT_1_FIELDS = {
    "branches": "branch_count",
    "anchored": "is_anchored",
    "centred": "is_centered",
    "head_start": "branch_offset",
    "flaw": "failure_reason",
}
"""The present names of the fields in a checkpoint's "shape" and "outcome" records."""


def _evaluate_probes(system: System, x: Array, u: Array) -> Array:
    """Return numbers that change with the problem, even where its source text does not."""
    states = torch.tensor(x)
    inputs = torch.tensor(u)
    diffusion = np.zeros((system.state_size, 1)) if system.diffusion is None else system.diffusion
    parts = (
        system.dynamics(states, inputs).numpy(force=True),
        system.cost_rate(states, inputs).numpy(force=True),
        system.goal,
        *system.input_bounds,
        system.is_angle,
        system.discount_rate,
        diffusion @ diffusion.T,
    )
    return np.concatenate([np.ravel(part) for part in parts])


def _make_probes(system: System) -> Arrays:
    random = np.random.default_rng(0)
    x = system.sample_domain(PROBE_COUNT, random).double().numpy()
    u = random.uniform(*get_input_range(system), (PROBE_COUNT, system.input_size))
    return {PROBE_STATES_KEY: x, PROBE_INPUTS_KEY: u, PROBE_OUTPUTS_KEY: _evaluate_probes(system, x, u)}


def _check_probes(run: Run, system: System, arrays: Arrays) -> None:
    """Raise InputError unless `system` gives the numbers that the checkpoint has stored."""
    x = arrays[PROBE_STATES_KEY]
    u = arrays[PROBE_INPUTS_KEY]
    if (system.state_size, system.input_size) == (x.shape[1], u.shape[1]):
        actual = _evaluate_probes(system, x, u)
        if np.allclose(actual, arrays[PROBE_OUTPUTS_KEY], rtol=1e-5, atol=1e-7, equal_nan=True):
            return
    raise InputError(f"The System has changed since {run.path} was solved. Restore it, or solve it again.")


def save_solution(run: Run, solution: Solution) -> None:
    """Write the weights and the outcome of `solution`, with probes of its System, as the run's checkpoint."""
    arrays = to_arrays(VALUE_PREFIX, solution.value.state_dict()) | _make_probes(solution.system)
    record = {"shape": asdict(solution.value.architecture), "outcome": asdict(solution.outcome)}
    run.save_checkpoint(arrays, record)


def save_region(run: Run, region: Region) -> None:
    """Write the Zubov function and the policy of `region`, with probes, as the run's checkpoint."""
    arrays = to_arrays(VALUE_PREFIX, region.value.state_dict())
    if region.feedback is not None:  # A plant with no input guides no learner, so it needs no probes.
        arrays |= to_arrays(POLICY_PREFIX, region.feedback.state_dict()) | _make_probes(region.system)
    run.save_checkpoint(arrays, {})


def load_run_system(run: Run, system: Any) -> System:
    """Return the System of `run`, with the run's timing.

    Args:
        run: A run on a System.
        system: A System or its name. If None, the task that the run's config names.

    Raises:
        InputError: The task was a Python object and `system` is None, or the task is not a System.
    """
    config = run.config
    if system is None and config.task.startswith(user_code.OBJECT_PREFIX):
        raise InputError(
            f"The System of {run.path} was a Python object, which cannot be stored. Pass it again as "
            "system=, or name it as file.py:name."
        )
    return get_system(user_code.load_task(config.task if system is None else system, config))


def _load_weights(run: Run, module: nn.Module, prefix: str, arrays: Arrays) -> None:
    try:
        module.load_state_dict(to_tensors(prefix, arrays))
    except RuntimeError:
        raise InputError(f"{run.checkpoint_file} does not fit this System.") from None


def _migrate_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {FORMAT_1_FIELDS.get(name, name): value for name, value in record.items()}


def _read_solution(run: Run, config: SolveConfig, given_system: Any) -> Solution:
    system = load_run_system(run, given_system)
    arrays, record = run.load_checkpoint()
    if PROBE_STATES_KEY not in arrays or "outcome" not in record:
        raise InputError(f"{run.checkpoint_file} is not the checkpoint of an HJB solution.")
    _check_probes(run, system, arrays)
    value = CostToGo(system, Architecture(**_migrate_fields(record["shape"]))).float()
    _load_weights(run, value, VALUE_PREFIX, arrays)
    fields = _migrate_fields(record["outcome"])
    fields["verdict"] = Verdict(**fields["verdict"])
    return Solution(Problem(system), value, Outcome(**fields))


def _read_region(run: Run, config: SolveConfig, given_system: Any) -> LyapunovSource:
    system = load_run_system(run, given_system)
    arrays, _ = run.load_checkpoint()
    # A System that is given is used as it is, so that a proof can be tried on a modified plant.
    if given_system is None and PROBE_STATES_KEY in arrays:
        _check_probes(run, system, arrays)
    value, policy, _ = make_networks(system, config.region, None, system.input_size > 0)
    _load_weights(run, value, VALUE_PREFIX, arrays)
    if policy is not None:
        _load_weights(run, policy, POLICY_PREFIX, arrays)
    return LyapunovSource(system, CallableLyapunovFunction(value, policy))


_READERS: dict[str, Callable[[Run, SolveConfig, Any], LyapunovSource]] = {
    "cost": _read_solution,
    "region": _read_region,
}
"""By the objective of the solve."""


def load_lyapunov_source(source: Any, system: Any = None) -> LyapunovSource:
    """Return the System and the Lyapunov function that a solve found, with either objective.

    Args:
        source: A run of `solve` or its directory, what `solve_hjb` returned, or a LyapunovSource.
        system: For a run, its System if that was a Python object.

    Raises:
        InputError: `source` is none of those, or the run's System has changed.
    """
    if isinstance(source, LyapunovSource):
        return source
    if isinstance(source, Region):
        return LyapunovSource(source.system, CallableLyapunovFunction(source.value, source.feedback))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"solution must be what solve_hjb returned, or its run directory, got {source!r}.")
    run = Run(source)
    config = run.config
    if not isinstance(config, SolveConfig) or not run.checkpoint_file.exists():
        raise InputError(f"{run.path} holds no solution. `ctrl-rl solve` makes one.")
    with torch.random.fork_rng(devices=[]):  # Constructing a network draws its initial weights.
        return _READERS[config.objective](run, config, system)


def load_solution(folder: PathLike, system: Any = None) -> Solution:
    """Load the HJB solution that `solve_hjb` saved.

    Args:
        folder: The run directory, or the run.
        system: The System or its name. It is required if the solve was given a Python object.

    Returns:
        The solution, with the verdict of its solve.

    Raises:
        InputError: The run holds no HJB solution, or the dynamics, costs or input bounds have changed.
    """
    run = Run(folder)
    solution = load_lyapunov_source(run, system)
    if not isinstance(solution, Solution):
        raise InputError(f"{run.path} holds no HJB solution: it was solved with another objective.")
    return solution
