"""The settings of a proof, and running one with a progress bar."""

from collections.abc import Mapping
from typing import Any

from ctrl_rl.config.reading import flatten, validate_settings
from ctrl_rl.config.workflows import CertifyConfig
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.prover import prove_region
from ctrl_rl.workflows.machine import choose_proof_machine
from ctrl_rl.workflows.progress import show_progress

OBJECT_ROLES = ("algo", "solution")


def pop_run_objects(settings: dict[str, Any], system: Any) -> dict[str, Any]:
    """Remove a run's Python objects from `settings`, and return them by role, with `system` as its task."""
    objects = {role: settings.pop(role) for role in OBJECT_ROLES if role in settings}
    return objects if system is None else objects | {"task": system}


def build_proof_config(settings: Mapping[str, Any]) -> CertifyConfig:
    """Return the config of a proof for the keyword `settings`. One that no proof reads is an InputError."""
    return choose_proof_machine(validate_settings(CertifyConfig, flatten(settings)))


def prove_with_progress(
    loop: TracedLoop, config: CertifyConfig, level: float | None, progress: bool
) -> Certificate:
    """Prove a sublevel set of the loop's Lyapunov function.

    Args:
        loop: The closed loop and its Lyapunov function.
        config: Supplies the timeout and the number of threads.
        level: The level to prove, or None for the largest one.
        progress: Whether to show a progress bar.

    Returns:
        The certificate, whose status says whether the proof succeeded.
    """
    with show_progress("proving", 0, 1, progress) as show:
        return prove_region(
            loop, level, config.region.proof_seconds, config.threads or 1, lambda status: show(0, status)
        )
