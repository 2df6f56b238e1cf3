"""Proving a region of attraction, and storing the proof."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctrl_rl.compilation.tracing.tracer import Unsupported
from ctrl_rl.config.workflows import CertifyConfig
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs import files
from ctrl_rl.runs.run import Run
from ctrl_rl.solvers.roa.solver import Region, grow_region
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import StateFunction, TracedLoop, check_certifiable, trace_loop
from ctrl_rl.verification.neighborhood import NeighborhoodError
from ctrl_rl.verification.prover import make_failed_certificate
from ctrl_rl.verification.storage import FILE_NAME, StoredCertificate, read_certificate
from ctrl_rl.workflows.certificate_store import (
    check_outputs_replaceable,
    ensure_region_check,
    revoke_certificate,
    revoke_on_error,
    store_certificate,
    update_certificate,
)
from ctrl_rl.workflows.check_certificate import check_certificate as check_certificate
from ctrl_rl.workflows.check_certificate import check_no_fitting_settings, prove_stored_level, retrace_loop
from ctrl_rl.workflows.job import isolate_torch_settings, logger
from ctrl_rl.workflows.progress import show_progress
from ctrl_rl.workflows.proof_settings import build_proof_config, pop_run_objects, prove_with_progress
from ctrl_rl.workflows.proof_subject import (
    ProofSubject,
    load_state_function,
    load_system_subject,
    name_sources,
)
from ctrl_rl.workflows.run_loop import (
    check_controller_in_region,
    check_run_objects,
    hash_controller,
    load_run_subject,
)

FIT = "fit"
PROGRESS_STEPS = 100


def _is_directory(target: Any) -> bool:
    """Return whether `target` is a directory, rather than a System, a built-in name or file.py:name."""
    if not isinstance(target, str):
        return isinstance(target, os.PathLike)
    return Run(target).begun or (".py:" not in target and (os.sep in target or Path(target).exists()))


def _parse_level(level: Any) -> float | None:
    if level is None:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(level) < math.inf:
            return float(level)
    raise InputError(f"level must be a positive number, not {level!r}.")


def grow_with_progress(
    label: str,
    system: System,
    config: CertifyConfig,
    progress: bool,
    policy: StateFunction | None,
    learns_policy: bool,
) -> Region:
    """Train V, and a policy if requested, and prove their region.

    Args:
        label: Of the progress bar.
        system: The plant.
        config: Gives the seed, the threads, `compile` and the group `region`.
        progress: Whether to show the progress bar.
        policy: The fixed policy, if none is learned. With None, the input is u*.
        learns_policy: Whether to train a policy with V.
    """
    with show_progress(label, 0, PROGRESS_STEPS, progress) as show:
        return grow_region(
            system,
            config.region,
            config.seed,
            policy=policy,
            learns_policy=learns_policy,
            use_compile=bool(config.compile),
            threads=config.threads or 1,
            report=lambda fraction, status: show(int(PROGRESS_STEPS * fraction), status),
        )


def _certify(
    subject: ProofSubject, config: CertifyConfig, level: float | None, progress: bool
) -> Certificate:
    system, policy, lyapunov = subject
    check_certifiable(system)
    try:
        if lyapunov is not None:
            return prove_with_progress(trace_loop(system, lyapunov, policy), config, level, progress)
        region = grow_with_progress("fitting V", system, config, progress, policy, learns_policy=False)
        return region.certificate
    except Unsupported as error:
        return Certificate("unknown", str(error))
    except NeighborhoodError as error:
        return make_failed_certificate(error)


def _select_lyapunov(subject: ProofSubject, lyapunov: Any) -> ProofSubject:
    if lyapunov is None:
        return subject
    if isinstance(lyapunov, str) and lyapunov == FIT:
        return subject._replace(lyapunov=None)
    return subject._replace(lyapunov=load_state_function("lyapunov", lyapunov, subject.system, ()))


def _check_arguments_used(subject: ProofSubject, level: float | None, settings: dict[str, Any]) -> None:
    if subject.lyapunov is not None:
        check_no_fitting_settings(settings, f'V is given or solved already. lyapunov="{FIT}" fits one')
    elif level is not None:
        raise InputError("level needs a given V, as lyapunov: a fitted V has no known scale.")


def _retrace_previous(run: Run, previous: StoredCertificate, subject: ProofSubject) -> TracedLoop | None:
    """Return the previous certificate's V with the current closed loop, or None if it cannot hold."""
    if previous.controller_sha256 == hash_controller(run):
        with suppress(Unsupported, InputError):
            return retrace_loop(previous, subject)
    return None


def _certify_in_run(
    run: Run,
    previous: StoredCertificate | None,
    subject: ProofSubject,
    config: CertifyConfig,
    level: float | None,
    progress: bool,
) -> Certificate:
    """Certify a run. A proof can take long, so a previous one of a larger region is kept while it holds."""
    previous_loop = None
    kept = None
    if previous is not None and previous.certificate.level > 0:
        previous_loop = _retrace_previous(run, previous, subject)
        if previous_loop is not None and previous.is_current(previous_loop):
            kept = previous
        else:  # before the proof, which may be interrupted
            outcome = Certificate("unknown", "the certificate was not proven for the present closed loop")
            update_certificate(run.path, revoke_certificate(previous, outcome))
    with files.lock_directory(run.path):
        check_outputs_replaceable(run.path)
        certificate = _certify(subject, config, level, progress)
        check_controller_in_region(run, subject, certificate)
        if not kept and previous and previous_loop and previous.certificate.volume > certificate.volume:
            rechecked = prove_stored_level(previous, previous_loop, config, progress)
            if rechecked.proven:
                check_controller_in_region(run, subject, rechecked)
                kept = StoredCertificate(rechecked, previous.controller_sha256, is_trace_verified=True)
                store_certificate(run.path, kept)
        if kept is not None and kept.certificate.volume > certificate.volume:
            logger.warning(
                "%s proves a larger region, so it is kept. Use out to store this one.", run.path / FILE_NAME
            )
        elif certificate.loop is not None:
            store_certificate(
                run.path, StoredCertificate(certificate, hash_controller(run), is_trace_verified=True)
            )
        ensure_region_check(run, subject.system)
    return certificate


@isolate_torch_settings()
def certify(
    target: Any,
    *,
    lyapunov: Any = None,
    policy: Any = None,
    level: float | None = None,
    out: PathLike | None = None,
    system: Any = None,
    progress: bool = False,
    **settings: Any,
) -> Certificate:
    """Prove the largest level c, or just `level`, whose part of {V ≤ c} is a region of attraction.

    Args:
        target: A System or its name, or a run directory with its controller.
        lyapunov: V, a torch function from states (..., state_dim) to shape (...), or its name as
            file.py:name. Unset, it is a solved run's own, or else it is fitted, as "fit" also asks.
        policy: For a System with an input: a torch function from states to inputs (..., input_dim), or its
            name. Its output is clipped to `input_bounds`. With None, the input is u*.
        level: The level to prove. Unset, it is the largest. It cannot be given for a fitted V.
        out: A new directory to store the proof in. Unset, a run's proof is stored in the run directory, and
            a System's is not stored.
        system: A run's System, if it was a Python object.
        progress: Whether to show a progress bar.
        **settings: `threads` and `region.proof_seconds`; if V is fitted, also `seed`, `compile`,
            `region.effort` and `region.width`. Also a run's `algo` and `solution`, if they were objects.

    Returns:
        The certificate. A proof that fails or times out is a `status`, and not an exception.

    Raises:
        InputError: An argument cannot be used, or a run's System or controller is not the one it saved.
    """
    objects = pop_run_objects(settings, system)
    config = build_proof_config(settings)
    requested_level = _parse_level(level)
    run = Run(target) if _is_directory(target) else None
    check_run_objects(run, objects, policy)
    previous = None
    if run is None:
        subject = load_system_subject(target, policy)
    else:
        if (run.path / FILE_NAME).exists():
            previous = read_certificate(run.path / FILE_NAME)
        with revoke_on_error(run.path, previous):
            subject = load_run_subject(run, objects)
    subject = _select_lyapunov(subject, lyapunov)
    _check_arguments_used(subject, requested_level, settings)
    if out is None:
        if run is None:
            return _certify(subject, config, requested_level, progress)
        return _certify_in_run(run, previous, subject, config, requested_level, progress)
    directory = expand_path(out)
    if (directory / FILE_NAME).exists() or Run(directory).begun:
        raise InputError(f"{directory} already holds a certificate or a run. Choose another directory.")
    check_outputs_replaceable(directory)
    with files.lock_directory(directory):
        certificate = _certify(subject, config, requested_level, progress)
        if run is not None:
            check_controller_in_region(run, subject, certificate)
        if certificate.loop is not None:
            controller_sha256 = None if run is None else hash_controller(run)
            sources = name_sources(directory, run or target, policy)
            store_certificate(
                directory, StoredCertificate(certificate, controller_sha256, sources, is_trace_verified=True)
            )
    return certificate
