"""A finished run's plant and policy, in torch and float64, as a proof needs them."""

import hashlib
from contextlib import closing
from typing import Any

import numpy as np
import torch

from ctrl_rl.config.workflows import SolveConfig
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.errors import InputError
from ctrl_rl.runs import outputs
from ctrl_rl.runs.run import Run
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import StateFunction
from ctrl_rl.workflows import user_code
from ctrl_rl.workflows.identity.run_record import check_run_plant
from ctrl_rl.workflows.job import TrainJob, resolve_stored_job
from ctrl_rl.workflows.proof_subject import ProofSubject
from ctrl_rl.workflows.stored_solution import load_lyapunov_source, load_run_system
from ctrl_rl.workflows.weights import to_tensors

UNIFORM_PROBE_COUNT = 8192
RAY_COUNT = 256
RAY_FRACTIONS = np.concatenate([[0], np.geomspace(1e-5, 0.05, 16), np.linspace(0.07, 1, 48)])
"""Of the distance from the equilibrium to the region's boundary."""
RELATIVE_TOLERANCE = 1e-3
"""Of the action's distance from u*. The saved controller works in float32."""
ABSOLUTE_TOLERANCE = 2e-5
"""Of the action's range."""
RECHECK_BATCH_SIZE = 128
PERTURBATION_COUNT = 32
PERTURBATION_SIZE = 2e-6
"""Relative to the state and the domain: a few float32 roundings, which can cross a jump of the policy."""
POLICY_ONLY_SETTINGS: dict[str, Any] = {
    "phi": None,
    "extra_losses": [],
    "device": "cpu",
    "compile": False,
    "simulator": "host",
    "wandb": False,
}
"""Overrides of a trained run's settings that leave its policy the same, and need no GPU or user code."""


def hash_controller(run: Run) -> str | None:
    """Return the SHA-256 of the controller.onnx of `run`, or None if there is none."""
    if not run.controller_file.exists():
        return None
    return hashlib.sha256(run.controller_file.read_bytes()).hexdigest()


def find_missing_objects(run: Run, objects: dict[str, Any]) -> list[str]:
    """Return the roles that `run` was given as Python objects, and that `objects` lacks."""
    names = {role: str(run.settings.get(role)) for role in ("task", "algo", "solution")}
    return [
        role
        for role, name in names.items()
        if name.startswith(user_code.OBJECT_PREFIX) and role not in objects
    ]


def check_run_objects(run: Run | None, objects: dict[str, Any], policy: Any) -> None:
    """Raise InputError for an argument that the proof would ignore, lacks, or cannot load.

    Args:
        run: None for a proof about a System.
        objects: The arguments `system` (as "task"), `algo` and `solution` that were given.
        policy: The argument `policy`.
    """
    if run is None:
        unused = list(objects)
    elif policy is not None:
        raise InputError("A run has its own policy. To certify another, pass the System.")
    else:
        if "task" in objects:
            load_run_system(run, objects["task"])
        for role in find_missing_objects(run, objects):
            argument = "system" if role == "task" else role
            raise InputError(
                f"The {argument} of {run.path} was a Python object, which cannot be stored. Pass it again as "
                f"{argument}=, or name it as file.py:name."
            )
        unused = [role for role in objects if role != "task" and isinstance(run.config, SolveConfig)]
    if unused:
        argument = "system" if unused[0] == "task" else unused[0]
        raise InputError(
            f"{argument} would not be used: it is for a run that was given it as a Python object."
        )


def _check_controller_unedited(run: Run) -> None:
    try:
        outputs.check_replaceable([run.controller_file.resolve()], recognize=lambda path: True)
    except InputError:
        raise InputError(
            f"{run.controller_file} is not the controller of this checkpoint: it has been edited or replaced."
        ) from None


def _load_trained_policy(run: Run, objects: dict[str, Any]) -> StateFunction:
    job = resolve_stored_job(run, objects | POLICY_ONLY_SETTINGS)
    assert isinstance(job, TrainJob)
    with closing(job.task.make_vec_env(2, np.random.SeedSequence(0))) as vec_env:
        policy = job.build_agent(vec_env.observation).policy.double().requires_grad_(False)
    try:
        policy.load_state_dict(to_tensors("best/", run.load_checkpoint()[0]))
    except RuntimeError:
        raise InputError(f"{run.checkpoint_file} does not fit this System.") from None
    return lambda x: policy(x.double()).to(x)


def load_run_subject(run: Run, objects: dict[str, Any]) -> ProofSubject:
    """Return a run's System and policy, with its V if it is a solved run.

    Args:
        run: A finished run on a System.
        objects: The "task", "algo" and "solution" that the run was given as Python objects.

    Raises:
        InputError: The run has not finished, or its System or controller is not the one that it saved.
    """
    config = run.config
    _check_controller_unedited(run)
    if not run.finished:
        raise InputError(f"{run.path} has not finished. `ctrl-rl resume` continues it.")
    if "task" not in objects:  # a System that is given is traced as it is
        check_run_plant(run)
    system = load_run_system(run, objects.get("task"))
    if not isinstance(config, SolveConfig):
        return ProofSubject(system, _load_trained_policy(run, objects), None)
    source = load_lyapunov_source(run, system)
    policy = source.policy if source.function.has_greedy_action else None
    return ProofSubject(system, policy, source.cost_to_go)


def check_controller_actions(run: Run, subject: ProofSubject, states: Array) -> None:
    """Compare controller.onnx with a policy, up to float32's rounding.

    Args:
        run: Holds controller.onnx.
        subject: Must have a policy.
        states: Where to compare them, shape (batch_size, state_dim).

    Raises:
        InputError: Their actions differ at one of the states.
    """
    system, policy, _ = subject
    assert policy is not None
    low, high = get_input_range(system)

    def compute_actions(x: torch.Tensor) -> Array:
        return system.clip(policy(system.wrap(x))).numpy(force=True)

    x = system.wrap(torch.tensor(states)).float().double()
    actual = run.controller(x.numpy())
    expected = compute_actions(x)
    errors = np.abs(expected - actual)
    tolerance = RELATIVE_TOLERANCE * np.abs(expected - system.trim) + ABSOLUTE_TOLERANCE * (high - low)
    differing_rows = np.flatnonzero(~(errors <= tolerance).all(1))
    offsets = np.random.default_rng(0).uniform(-1, 1, (PERTURBATION_COUNT, 1, system.state_size))
    for start in range(0, len(differing_rows), RECHECK_BATCH_SIZE):
        # At a jump, or where float32 loses digits, the action must be like those at nearby states.
        rows = differing_rows[start : start + RECHECK_BATCH_SIZE]
        perturbations = PERTURBATION_SIZE * offsets * (x[rows].abs().numpy() + system.scale)
        nearby = (x[rows] + torch.tensor(perturbations)).flatten(0, 1)
        actions = np.vstack([compute_actions(nearby), compute_actions(nearby.float())])
        variation = np.ptp(actions.reshape(-1, len(rows), system.input_size), axis=0)
        is_explained = (errors[rows] <= tolerance[rows] + 2 * variation).all(1)
        if not is_explained.all():
            row = rows[is_explained.argmin()]
            raise InputError(
                f"{run.controller_file} is not the controller of this checkpoint and System: at x = "
                f"{states[row]} it returns {actual[row]}, and the checkpoint's policy {expected[row]}."
            )


def check_controller_in_region(run: Run, subject: ProofSubject, certificate: Certificate) -> None:
    """Compare controller.onnx with the proven policy all over the region, down to its equilibrium.

    The proof is about the checkpoint's policy, and users run controller.onnx.

    Args:
        run: Holds controller.onnx.
        subject: What was proven.
        certificate: Gives the region.

    Raises:
        InputError: Their actions differ at a state in the region.
    """
    if subject.policy is None or not certificate.level:
        return
    center = np.array(certificate.equilibrium)
    boundary = certificate.edge(RAY_COUNT)
    on_rays = center + RAY_FRACTIONS[:, None, None] * (boundary - center)
    in_bounding_box = np.random.default_rng(0).uniform(
        boundary.min(0), boundary.max(0), (UNIFORM_PROBE_COUNT, len(center))
    )
    in_domain = subject.system.sample_domain(UNIFORM_PROBE_COUNT, np.random.default_rng(0))
    states = np.vstack([*on_rays, in_bounding_box, in_domain])
    check_controller_actions(run, subject, np.vstack([center, states[certificate.contains(states)]]))
