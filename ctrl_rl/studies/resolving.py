"""Validates a study's arms, and checks that the runs in its directory are the requested ones."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrl_rl.config.reading import Settings, read_stored_config, warn_of_ignored_wandb
from ctrl_rl.errors import InputError, prefix_errors
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs.edits import MACHINE_SETTINGS, check_settings_unedited
from ctrl_rl.runs.relocation import PATH_SETTINGS, split_source_name
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.design import Arm, Design
from ctrl_rl.studies.launching import Launcher
from ctrl_rl.studies.workers import RunRequest
from ctrl_rl.workflows.identity.run_record import check_same_code
from ctrl_rl.workflows.job import Job, TrackerCache, check_settings_read, resolve_job

TIMING_SETTINGS = ("control_period", "episode_seconds")


@dataclass(frozen=True)
class ResolvedArm:
    """An arm whose settings and code have been validated."""

    arm: Arm
    settings: Settings
    """Those that its runs are started with. They exclude the shared settings that it does not read."""
    job: Job

    def make_request(self, directory: Path, seed: int) -> RunRequest:
        """Return the request for its run with `seed` in the study's `directory`."""
        run_directory = directory / self.arm.get_directory_name(seed)
        return RunRequest(run_directory, {"seed": seed} | self.settings, self.job.identities)

    def check_run(self, directory: Path, seed: int) -> None:
        """Raise InputError if the directory of its run with `seed` holds other files, settings or code."""
        request = self.make_request(directory, seed)
        run = Run(request.directory)
        if not run.begun:
            run.check_unoccupied()
            return
        check_settings_unedited(run)
        _check_same_settings(run, self.job, request.settings, ignored_keys=TIMING_SETTINGS)
        check_same_code(run, self.job)
        # A System's default timing depends on its code, so an edit of the code is reported first.
        _check_same_settings(run, self.job, request.settings)


class ArmResolver:
    """Resolves the arms of one study. Each named source is identified once, and nothing is written.

    Args:
        file: The experiment or sweep file, which errors name.
        launcher: How the runs will be started.
        directory: The study's directory, if it has one.
    """

    def __init__(self, file: Path, launcher: Launcher, directory: Path | None = None) -> None:
        self._file = file
        self._launcher = launcher
        self._tracker_cache: TrackerCache = {}
        self._study_settings: Settings = {"wandb": launcher.wandb}
        # A study that began in format 1 keeps that format's defaults, so that its runs stay comparable.
        config_files = [] if directory is None else directory.glob("*-seed*/config.yaml")
        if any(read_stored_config(config_file)["format_version"] == 1 for config_file in config_files):
            self._study_settings["format_version"] = 1

    def resolve_arm(self, arm: Arm) -> ResolvedArm:
        """Load and validate all that the runs of `arm` need. An invalid arm raises InputError."""
        if not self._launcher.wandb:
            warn_of_ignored_wandb(arm.settings, f"arm {arm.name!r}")
        settings = arm.settings | self._study_settings
        # A cluster's login node need not have the GPU that the runs will use.
        overrides: Settings = {"device": "cpu", "compile": False} if self._launcher.name == "slurm" else {}
        optional_keys = arm.shared_keys if arm.grid is None else frozenset(arm.settings)
        with prefix_errors(f"{self._file}: arm {arm.name!r}"):
            job = resolve_job(settings | overrides, self._tracker_cache, optional_keys=optional_keys)
        read_settings = {key: value for key, value in settings.items() if key not in job.ignored_settings}
        return ResolvedArm(arm, read_settings, job)

    def resolve_design(self, design: Design) -> list[ResolvedArm]:
        """Resolve each arm of `design`.

        Raises:
            InputError: An arm is invalid, no arm reads a shared setting, or no point of a grid reads one of
                the grid's settings.
        """
        resolved_arms = [self.resolve_arm(arm) for arm in design.arms]
        grids = defaultdict(list)
        for resolved in resolved_arms:
            if resolved.arm.grid is not None:
                grids[resolved.arm.grid].append(resolved)
        for name, grid_arms in grids.items():
            with prefix_errors(f"{self._file}: arm {name!r}"):
                check_settings_read([resolved.job for resolved in grid_arms], grid_arms[0].arm.shared_keys)
        with prefix_errors(self._file):
            check_settings_read([resolved.job for resolved in resolved_arms], design.stored_keys)
        return resolved_arms


def check_runs(
    arms: Iterable[ResolvedArm], seeds: Sequence[int], directory: Path, skipped: Collection[Path] = ()
) -> None:
    """Call `ResolvedArm.check_run` for each arm and seed, except for the run directories in `skipped`."""
    for resolved in arms:
        for seed in seeds:
            if directory / resolved.arm.get_directory_name(seed) not in skipped:
                resolved.check_run(directory, seed)


def get_study_directory(file: Path, out: PathLike | None, default_parent: Path) -> Path:
    """Return `out`, or by default the directory in `default_parent` that is named after `file`.

    Raises:
        InputError: It is the directory of a single run.
    """
    directory = default_parent / file.stem if out is None else expand_path(out)
    if Run(directory).begun:
        raise InputError(f"{directory} holds a single run. Choose another directory.")
    return directory


def _remove_directories(name: Any) -> Any:
    """Keep the `:name` of a path. The run's identity decides whether it is the same file."""
    if isinstance(name, list):
        return [_remove_directories(item) for item in name]
    return split_source_name(name)[1] if isinstance(name, str) else name


def _check_same_settings(
    run: Run, job: Job, given_settings: Mapping[str, Any], ignored_keys: Sequence[str] = ()
) -> None:
    """Raise InputError if `run` has other settings than `job`. The machine may change between commands."""
    stored = run.settings
    requested = job.settings | {"seed": int(float(given_settings["seed"]))}
    # A user's options have no defaults, so one that was removed from the file is a difference too.
    compared_keys = [*requested, *(key for key in stored if key.startswith("options."))]
    skipped_keys = {*MACHINE_SETTINGS, *ignored_keys, "format_version"}
    if stored["format_version"] == 1:  # It stored a System's timing only if that was set.
        skipped_keys |= {
            key for key in TIMING_SETTINGS if stored[key] is None and given_settings.get(key) is None
        }
    for key in compared_keys:
        values = [stored.get(key), requested.get(key)]
        stored_value, requested_value = _remove_directories(values) if key in PATH_SETTINGS else values
        if key not in skipped_keys and stored_value != requested_value:
            raise InputError(
                f"{run.path} was run with {key} = {values[0]!r}, and the file now asks for {values[1]!r}. "
                "Rename the arm, move that directory away, or choose another `out`."
            )
