"""Proving a stored certificate again."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrl_rl.compilation.tracing.tracer import Unsupported
from ctrl_rl.config.reading import flatten
from ctrl_rl.config.workflows import CertifyConfig
from ctrl_rl.errors import InputError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs.run import Run
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import TracedLoop, check_certifiable, harden_unverified_loop, trace_loop
from ctrl_rl.verification.storage import FILE_NAME, StoredCertificate, read_certificate
from ctrl_rl.workflows.certificate_store import (
    ensure_region_check,
    revoke_certificate,
    revoke_on_error,
    update_certificate,
)
from ctrl_rl.workflows.job import isolate_torch_settings
from ctrl_rl.workflows.proof_settings import build_proof_config, pop_run_objects, prove_with_progress
from ctrl_rl.workflows.proof_subject import (
    ProofSubject,
    Sources,
    load_system_subject,
    locate_source,
    name_sources,
)
from ctrl_rl.workflows.run_loop import (
    check_controller_in_region,
    check_run_objects,
    find_missing_objects,
    hash_controller,
    load_run_subject,
)
from ctrl_rl.workflows.user_modules import unload_files

FITTING_SETTINGS = ("seed", "compile", "region.effort", "region.width")
"""The settings that are read only when V is fitted."""
VOLUME_TOLERANCE = 1e-3
CHECK_TIMEOUT_SECONDS = 1e9
RETRACED = "the System and policy were traced again"
STORED_PROGRAM_ONLY = (
    "only the stored program was checked, because the System and policy were not available to trace again; "
    "pass them as system and policy"
)
UNVERIFIED_PROGRAM = (
    "only the stored program was checked, and the format 1 tracer that recorded it could misread a "
    "function, so this is no proof about your System until you pass it and its policy as system and policy"
)


def check_no_fitting_settings(settings: Mapping[str, Any], value_source: str) -> None:
    """Raise InputError for a setting that a proof about a given V would ignore.

    Args:
        settings: The keyword settings of `certify` or `check_certificate`. A value of None is unset.
        value_source: Where V comes from, for the message.
    """
    for key, value in flatten(settings).items():
        if key in FITTING_SETTINGS and value is not None:
            raise InputError(f"{key} would not be used: it is read only to fit V, and {value_source}.")


def _check_subject_fits(stored: StoredCertificate, subject: ProofSubject) -> None:
    check_certifiable(subject.system)
    size = stored.certificate.get_loop().state_size
    if subject.system.state_size != size:
        raise InputError(f"The System has {subject.system.state_size} states, and the stored V has {size}.")


def retrace_loop(stored: StoredCertificate, subject: ProofSubject) -> TracedLoop:
    """Return the V of `stored` with the closed loop of `subject`.

    Raises:
        Unsupported: The closed loop cannot be traced.
        InputError: The System cannot be certified, or has another state_dim than V.
    """
    loop = stored.certificate.get_loop()
    _check_subject_fits(stored, subject)
    return trace_loop(subject.system, loop.tape.pack([loop.value]), subject.policy)


def prove_stored_level(
    stored: StoredCertificate, loop: TracedLoop, config: CertifyConfig, progress: bool
) -> Certificate:
    """Prove a stored level. The result is "proven" only if the stored volume holds too.

    Args:
        stored: Gives the level and the volume.
        loop: The closed loop and V to prove them for.
        config: Gives the timeout and the number of threads.
        progress: Whether to show a progress bar.
    """
    result = prove_with_progress(loop, config, stored.claimed_level, progress)
    if not result.proven:
        return result
    volume = stored.certificate.volume
    if volume > result.volume * (1 + VOLUME_TOLERANCE):
        reason = f"the stored volume, {volume}, exceeds the proven volume, {result.volume}"
        return replace(result, status="unknown", reason=reason)
    return replace(result, reason="the stored level is proven again")


def _find_run(directory: Path, stored: StoredCertificate, objects: dict[str, Any]) -> Run | None:
    """Return the run that the certificate is about, if that can be loaded."""
    if Run(directory).begun:
        return Run(directory)
    path = locate_source(directory, stored.sources, "run")
    if path is None or not Run(path).begun:
        return None
    run = Run(path)
    return run if objects or not find_missing_objects(run, objects) else None


def _find_sources(
    directory: Path, stored: StoredCertificate, system: Any, policy: Any
) -> tuple[Any, Any] | None:
    """Return the System and the policy to trace, as given or else as recorded. None if one is missing."""
    is_given = system is not None or policy is not None
    system = locate_source(directory, stored.sources, "system") if system is None else system
    policy = locate_source(directory, stored.sources, "policy") if policy is None else policy
    had_policy = stored.sources.get("policy") is not None or stored.controller_sha256 is not None
    if system is not None and (policy is not None or not had_policy):
        return system, policy
    if is_given:
        raise InputError(
            f"Tracing the closed loop again also needs {'system' if system is None else 'policy'}."
        )
    return None


def _check_program(
    directory: Path, stored: StoredCertificate, config: CertifyConfig, progress: bool
) -> Certificate:
    loop = stored.certificate.get_loop()
    if stored.revoked_level:  # the stored program may be of a System that has changed since
        reason = f"{stored.certificate.reason}; only tracing the System and policy again can restore it"
        return replace(stored.certificate, status="unknown", reason=reason)
    checked_loop = loop if stored.is_trace_verified else harden_unverified_loop(loop)
    result = prove_stored_level(stored, checked_loop, config, progress)
    scope = STORED_PROGRAM_ONLY if stored.is_trace_verified else UNVERIFIED_PROGRAM
    result = replace(result, reason=f"{result.reason}; {scope}", loop=loop)
    if not result.proven:
        update_certificate(directory, revoke_certificate(stored, result))
    return result


def _check_subject(
    directory: Path, stored: StoredCertificate, subject: ProofSubject, config: CertifyConfig, progress: bool
) -> Certificate:
    """Trace `subject`, prove the stored level for it, and revoke the certificate if that fails."""
    try:
        result = prove_stored_level(stored, retrace_loop(stored, subject), config, progress)
    except Unsupported as error:
        result = Certificate("unknown", str(error))
    else:
        result = replace(result, reason=f"{result.reason}; {RETRACED}")
        stored = stored._replace(is_trace_verified=True)
    if not result.proven:
        update_certificate(directory, revoke_certificate(stored, result))
    return result


def _renew_if_outdated(
    directory: Path, stored: StoredCertificate, result: Certificate, sources: Sources
) -> None:
    """After a check that passed, store its result if the stored one is about another program."""
    if result.proven and result.loop is not None and not stored.is_current(result.loop):
        update_certificate(
            directory, StoredCertificate(result, stored.controller_sha256, sources, is_trace_verified=True)
        )


def _check_run(
    directory: Path,
    stored: StoredCertificate,
    run: Run,
    objects: dict[str, Any],
    config: CertifyConfig,
    progress: bool,
) -> Certificate:
    with revoke_on_error(directory, stored):
        if stored.controller_sha256 != hash_controller(run):
            raise InputError(f"{run.controller_file} is not the controller that was certified.")
        subject = load_run_subject(run, objects)
        result = _check_subject(directory, stored, subject, config, progress)
        check_controller_in_region(run, subject, result)
    _renew_if_outdated(directory, stored, result, dict(stored.sources))
    if run.path == directory:
        with suppress(OSError):  # in a read-only run, export simulates the region itself
            ensure_region_check(run, subject.system)
    return result


@isolate_torch_settings()
def check_certificate(
    folder: PathLike, *, system: Any = None, policy: Any = None, progress: bool = False, **settings: Any
) -> Certificate:
    """Prove a stored certificate's level again, for the stored V and the current System and policy.

    A certificate that fails is revoked in every file that states it, until a later check passes.

    Args:
        folder: A run directory, or the `out` of `certify`.
        system: The System, if it was a Python object or is not recorded.
        policy: Likewise the policy, for a certificate that is not about a run.
        progress: Whether to show a progress bar.
        **settings: `threads` and `region.proof_seconds`, and a run's `algo` and `solution` objects.

    Returns:
        The new result. Its `reason` says whether the functions were traced again.

    Raises:
        InputError: There is no readable certificate, an argument would not be used, or a run's System or
            controller is not the one that was certified.
    """
    objects = pop_run_objects(settings, system)
    config = build_proof_config({"region.proof_seconds": CHECK_TIMEOUT_SECONDS} | flatten(settings))
    check_no_fitting_settings(settings, "a check proves the stored V")
    directory = expand_path(folder)
    stored = read_certificate(directory / FILE_NAME)
    if not stored.claimed_level > 0:
        return replace(stored.certificate, status="unknown", level=0.0, volume=0.0)
    run = _find_run(directory, stored, objects) if policy is None or Run(directory).begun else None
    if run is not None:
        check_run_objects(run, objects, policy)
        return _check_run(directory, stored, run, objects, config, progress)
    check_run_objects(None, {role: value for role, value in objects.items() if role != "task"}, None)
    if (sources := _find_sources(directory, stored, system, policy)) is None:
        return _check_program(directory, stored, config, progress)
    unload_files()
    with revoke_on_error(directory, stored if system is None and policy is None else None):
        subject = load_system_subject(*sources)
        _check_subject_fits(stored, subject)
    result = _check_subject(directory, stored, subject, config, progress)
    _renew_if_outdated(directory, stored, result, name_sources(directory, *sources))
    return result
