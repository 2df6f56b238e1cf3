"""The state of a local sweep: which trial runs next, and what each has found."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ctrl_rl.config.reading import Settings, flatten
from ctrl_rl.errors import InputError
from ctrl_rl.runs.relocation import PATH_SETTINGS
from ctrl_rl.studies.design import Arm
from ctrl_rl.studies.grid import expand_grid
from ctrl_rl.studies.pruning import TrialPruner
from ctrl_rl.studies.resolving import ArmResolver, ResolvedArm, check_runs
from ctrl_rl.studies.samplers import Sampler
from ctrl_rl.studies.sweep_file import SweepFile
from ctrl_rl.studies.trials import TRIAL_SEED, Trial, TrialFiles, TrialState
from ctrl_rl.studies.workers import RunRequest, describe_settings, find_changed_key
from ctrl_rl.workflows.job import Job, check_settings_read

MAX_PROBED_POINTS = 256
"""The most combinations of categorical values that are tried to find one that reads a setting."""


def make_trial_arm(name: str, fixed_settings: Settings, point: Settings) -> Arm:
    """Return the arm named `name` with `point` over `fixed_settings`. It need not read all of them."""
    settings = fixed_settings | flatten(point)
    return Arm(name, settings, shared_keys=frozenset(settings))


def check_sweep_settings_read(
    sweep_file: SweepFile, resolver: ArmResolver, jobs: Sequence[Job], base_point: Settings
) -> None:
    """Raise InputError for a setting that no point of the search space reads.

    Args:
        sweep_file: The sweep.
        resolver: It resolves further points.
        jobs: Those of the points that are known.
        base_point: One of those points. If no job reads a setting, its categorical values are varied, since
            a value that has not been drawn, such as another `algo`, may read it.
    """
    stored_keys = sweep_file.list_stored_keys()
    fixed_settings = sweep_file.get_fixed_settings()
    unread_keys = set.intersection(*(set(job.ignored_settings) for job in jobs)) - stored_keys
    axes = {
        name: [parameter.decode_coordinate(index) for index in parameter.list_possible_indices()]
        for name, parameter in sweep_file.space.items()
        if parameter.categories
    }
    # The last axis varies fastest, and `algo` is the setting that most often decides.
    axes = dict(sorted(axes.items(), key=lambda item: item[0] == "algo"))
    all_jobs = list(jobs)
    for categories in islice(expand_grid(axes), MAX_PROBED_POINTS):
        if not unread_keys:
            return
        with suppress(InputError):  # An invalid point reads nothing.
            job = resolver.resolve_arm(make_trial_arm("probe", fixed_settings, base_point | categories)).job
            all_jobs.append(job)
            unread_keys &= set(job.ignored_settings)
    check_settings_read(all_jobs, stored_keys)


class Search:
    """A local sweep in one directory. The constructor validates each known trial, and writes nothing.

    Args:
        sampler: It chooses the points, and holds the sweep file.
        resolver: It validates each trial's settings and code.
        directory: The sweep's directory, which may hold trials of an earlier command.

    Raises:
        InputError: A trial is invalid, or the directory holds one with other settings or code.
    """

    def __init__(self, sampler: Sampler, resolver: ArmResolver, directory: Path) -> None:
        self.directory = directory
        self.trials: dict[int, Trial] = {}
        """Those whose points are known, by index."""
        self.failures: dict[Path, str] = {}
        """The reason for each failed trial, by its run directory."""
        self._sampler = sampler
        self._resolver = resolver
        self._sweep_file = sampler.sweep_file
        self._metric = sampler.sweep_file.metric
        self._fixed_settings = sampler.sweep_file.get_fixed_settings()
        self._arms: dict[int, ResolvedArm] = {}
        self._active_trials: dict[Path, Trial] = {}
        self._is_target_reached = False
        for index in range(sampler.trial_count):
            trial_files = TrialFiles(directory, index)
            point = sampler.get_known_point(trial_files)
            if point is not None:
                self._add_trial(Trial(trial_files, point))
        jobs = [arm.job for arm in self._arms.values()]
        if jobs:
            check_sweep_settings_read(self._sweep_file, resolver, jobs, self.trials[min(self._arms)].point)

    @property
    def is_adaptive(self) -> bool:
        """Whether results decide which trials run."""
        return self._sampler.is_adaptive or self._metric.target is not None

    @property
    def ended_count(self) -> int:
        """The number of finished, pruned and failed trials."""
        return sum(trial.state is not TrialState.PENDING for trial in self.trials.values())

    def list_settings(self) -> list[Settings]:
        """Return the settings of each valid trial that is known."""
        return [arm.settings for arm in self._arms.values()]

    def generate_requests(self) -> Iterator[RunRequest]:
        """Yield the trials to run, in order. Each is chosen when it is requested, from the results so far."""
        self._write_finished_histories()
        for index in range(self._sampler.trial_count):
            trial_files = TrialFiles(self.directory, index)
            if self._is_target_reached and not trial_files.has_started:
                continue
            if index not in self.trials:
                point = self._sampler.propose_point(trial_files, list(self.trials.values()))
                self._add_trial(Trial(trial_files, point))
            trial = self.trials[index]
            if trial.state is TrialState.PENDING:
                request = self._make_request(trial)
                self._active_trials[request.directory] = trial
                yield request

    def record_result(self, run_directory: Path, failure: str | None) -> None:
        """Record that the trial in `run_directory` has ended, with the reason `failure` or without error."""
        trial = self._active_trials.pop(run_directory)
        if failure is None:
            self._load_result(trial)
        else:
            self._record_failure(trial, failure)

    def check_runs(self) -> None:
        """Raise InputError if a run no longer has the settings and code of its trial."""
        check_runs(self._arms.values(), [TRIAL_SEED], self.directory, skipped=self.failures.keys())

    def _add_trial(self, trial: Trial) -> None:
        self.trials[trial.files.index] = trial
        try:
            arm = self._resolver.resolve_arm(
                make_trial_arm(trial.files.name, self._fixed_settings, trial.point)
            )
        except InputError as error:
            # The model can propose an invalid combination of valid values. That is a result, not a bad file.
            if not trial.files.proposal_file.exists():
                raise
            self._record_failure(trial, str(error))
            return
        self._arms[trial.files.index] = arm
        arm.check_run(self.directory, TRIAL_SEED)
        self._load_result(trial)
        if trial.state is TrialState.PRUNED and not trial.files.run.begun:
            self._check_pruned_settings(trial)

    def _load_result(self, trial: Trial) -> None:
        trial.load_result(self._metric.name)
        if trial.state is TrialState.FINISHED and trial.value is not None:
            self._is_target_reached |= self._metric.reaches_target(trial.value)

    def _record_failure(self, trial: Trial, reason: str) -> None:
        trial.state = TrialState.FAILED
        self.failures[trial.files.run.path] = reason

    def _describe_settings(self, trial: Trial) -> dict[str, str]:
        """Paths are omitted, since a project may move. The finished trials' identities cover those files."""
        description = describe_settings(self._arms[trial.files.index].arm.settings)
        return {
            key: text for key, text in description.items() if key not in PATH_SETTINGS or key in trial.point
        }

    def _check_pruned_settings(self, trial: Trial) -> None:
        stored = {} if trial.history is None else trial.history.settings
        requested = self._describe_settings(trial)
        key = find_changed_key(stored, requested)
        if key is not None:
            raise InputError(
                f"{trial.files.run.path} was run with {key} = {stored.get(key, 'unset')}, and the file now "
                f"asks for {requested.get(key, 'unset')}. Restore it, or choose another `out`."
            )

    def _make_request(self, trial: Trial) -> RunRequest:
        request = self._arms[trial.files.index].make_request(self.directory, TRIAL_SEED)
        hyperband = self._sweep_file.early_terminate
        if hyperband is None:
            return request
        pruner = TrialPruner(
            hyperband, self._metric, trial.files.history_file, self._describe_settings(trial)
        )
        return request._replace(pruner=pruner)

    def _write_finished_histories(self) -> None:
        """Let Hyperband compare with trials that finished under another `early_terminate` or `metric`."""
        if self._sweep_file.early_terminate is None:
            return
        for trial in self.trials.values():
            if trial.state is TrialState.FINISHED and trial.history is not None:
                trial.history.write(trial.files.history_file)
