"""Writing and revoking a directory's certificate, together with every file that repeats its result."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ctrl_rl.config.workflows import SolveConfig
from ctrl_rl.dynamics.system import System
from ctrl_rl.errors import InputError
from ctrl_rl.runs import files, outputs
from ctrl_rl.runs.region_check import read_region_check
from ctrl_rl.runs.run import Run
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.storage import FILE_NAME, StoredCertificate, format_certificate, is_certificate
from ctrl_rl.workflows.job import logger
from ctrl_rl.workflows.sampled_region import record_region_check

REPORT_NAME = "certificate.html"


def _is_certificate_output(path: Path) -> bool:
    from ctrl_rl.runs.report import is_report  # matplotlib is slow to import

    return is_certificate(path) if path.name == FILE_NAME else is_report(path)


def check_outputs_replaceable(directory: Path) -> None:
    """Raise InputError if storing a certificate in `directory` would replace a foreign or edited file."""
    outputs.check_replaceable([directory / FILE_NAME, directory / REPORT_NAME], _is_certificate_output)


def summarize_certificate(certificate: Certificate) -> dict[str, str | float]:
    """Return the entries that a region run's summary takes from `certificate`."""
    fields = {name: getattr(certificate, name) for name in ("status", "level", "volume", "reason")}
    return fields | {"proof_seconds": certificate.seconds}


def _has_region_summary(run: Run) -> bool:
    if not (run.finished and run.begun):
        return False
    config = run.config
    return isinstance(config, SolveConfig) and config.objective == "region"


def store_certificate(directory: Path, stored: StoredCertificate) -> None:
    """Write certificate.json, its report and a region run's summary.

    Args:
        directory: The caller must hold its lock.
        stored: What to write.
    """
    from ctrl_rl.workflows import certificate_report  # matplotlib is slow to import

    certificate = stored.certificate
    outputs.write_output(directory / FILE_NAME, format_certificate(stored), _is_certificate_output)
    title = f"{directory.resolve().name}: region of attraction"
    certificate_report.write_certificate_report(directory / REPORT_NAME, title, certificate)
    if _has_region_summary(run := Run(directory)):
        summary = run.summary | summarize_certificate(certificate)
        files.write_json(run.summary_file, summary)
        certificate_report.write_region_report(run, certificate, summary)


def ensure_region_check(run: Run, system: System) -> None:
    """Simulate the controller of `run` on `system` from the stored region, unless that is recorded."""
    if (run.path / FILE_NAME).exists() and run.controller_file.exists() and read_region_check(run) is None:
        record_region_check(run, system)


def _move_aside_if_edited(path: Path) -> None:
    try:
        outputs.check_replaceable([path], _is_certificate_output)
    except InputError:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
        backup = path.rename(path.with_stem(f"{path.stem}.edited-{digest}"))
        logger.warning(
            "%s has been edited and states a result that no longer holds. It is now %s.", path, backup
        )


def update_certificate(directory: Path, stored: StoredCertificate) -> None:
    """Write `stored`, the outcome of a check, to `directory`. If that is locked or read-only, warn."""
    run = Run(directory)
    try:
        with files.lock_directory(directory):
            if stored.revoked_level:
                reports = [run.report_file] if _has_region_summary(run) else []
                for path in (directory / FILE_NAME, directory / REPORT_NAME, *reports):
                    _move_aside_if_edited(path)
            store_certificate(directory, stored)
    except (InputError, OSError) as error:
        logger.warning("The certificate in %s is out of date, and was not updated: %s", directory, error)


def revoke_certificate(stored: StoredCertificate, outcome: Certificate) -> StoredCertificate:
    """Return `stored` with the result `outcome`. It keeps V and the level, so a check can restore them."""
    certificate = replace(outcome, loop=outcome.loop or stored.certificate.loop)
    return stored._replace(certificate=certificate, revoked_level=stored.claimed_level)


@contextmanager
def revoke_on_error(directory: Path, stored: StoredCertificate | None) -> Iterator[None]:
    """Revoke a certificate if the body raises InputError, as when its System or controller has changed.

    Args:
        directory: Where the certificate is stored.
        stored: The certificate. With None, nothing is revoked.
    """
    try:
        yield
    except InputError as error:
        if stored is not None and stored.certificate.level > 0:
            outcome = Certificate("unknown", f"the certificate is revoked until a check passes: {error}")
            update_certificate(directory, revoke_certificate(stored, outcome))
        raise
