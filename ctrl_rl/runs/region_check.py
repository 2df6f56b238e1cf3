"""The record of simulating a run's saved controller from its proven region."""

import hashlib
from dataclasses import asdict, dataclass

from ctrl_rl.errors import InputError
from ctrl_rl.runs import files
from ctrl_rl.runs.run import Run

CERTIFICATE_NAME = "certificate.json"
RECORD_NAME = "region_check.json"


@dataclass(frozen=True)
class RegionCheck:
    """Trajectories of the saved controller under zero-order hold, from a region proven in continuous time."""

    control_period: float
    """Seconds for which each input was held."""
    trajectory_count: int
    """Initial states on the region's boundary and in its interior."""
    escape_count: int
    """Trajectories that diverged, left the state domain or stopped approaching the equilibrium."""
    escaping_state: list[float] | None = None
    """Of their initial states, the one with the lowest V."""
    escaping_level: float | None = None
    """V at `escaping_state`."""

    @property
    def failure_reason(self) -> str | None:
        """The error message, or None if no trajectory escaped."""
        if not self.escape_count:
            return None
        return (
            f"With control_period={self.control_period:g} s, {self.escape_count} of {self.trajectory_count} "
            "trajectories from the proven region escape: they leave state_bounds or do not converge. One "
            f"begins at x = {self.escaping_state}, where V = {self.escaping_level:.6g}. The proof is for "
            "continuous time. Solve or train again with a shorter control_period."
        )


def _hash_subject(run: Run) -> list[str]:
    """Return the hashes of the controller and the certificate that a check is about."""
    subject_files = (run.controller_file, run.path / CERTIFICATE_NAME)
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in subject_files]


def write_region_check(run: Run, check: RegionCheck) -> None:
    """Record `check` for the run's current controller and certificate."""
    record = {"subject_sha256": _hash_subject(run), "check": asdict(check)}
    files.write_json(run.checkpoint_file.with_name(RECORD_NAME), record)


def read_region_check(run: Run) -> RegionCheck | None:
    """Return the recorded check, or None if there is none for the current controller and certificate."""
    file = run.checkpoint_file.with_name(RECORD_NAME)
    if not file.exists():
        return None
    record = files.read_json(file)
    try:
        return RegionCheck(**record["check"]) if record["subject_sha256"] == _hash_subject(run) else None
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is corrupt: {error!r}. Delete it.") from None
