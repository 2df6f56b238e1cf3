"""The methods that choose a sweep's points: grid, random and bayes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from ctrl_rl.config.reading import Settings
from ctrl_rl.errors import InputError
from ctrl_rl.runs import files
from ctrl_rl.studies.design import MAX_RUNS
from ctrl_rl.studies.optuna_study import create_study
from ctrl_rl.studies.sweep_file import SweepFile, check_trial_count
from ctrl_rl.studies.trials import Trial, TrialFiles, TrialState

if TYPE_CHECKING:
    import optuna

DEFAULT_TRIAL_COUNT = 20
RANDOM_STARTUP_TRIALS = 8
"""A Bayesian search begins with this many trials of the random search with the same seed."""
MIN_OBSERVED_TRIALS = 2
"""The fewest results that the model is fitted to. Parallel workers can request a point before that."""


class Sampler(ABC):
    """Chooses the point of each trial.

    Args:
        sweep_file: The search space and the metric.
        seed: The seed of the random draws.
        trial_count: The number of trials, or None for the method's default.
    """

    is_adaptive: ClassVar[bool] = False
    """Whether a point depends on the results of earlier trials."""

    def __init__(self, sweep_file: SweepFile, seed: int, trial_count: int | None) -> None:
        self.sweep_file = sweep_file
        self.seed = seed
        self.trial_count = trial_count or DEFAULT_TRIAL_COUNT

    @abstractmethod
    def get_known_point(self, trial_files: TrialFiles) -> Settings | None:
        """Return the point of a trial, or None if `propose_point` has yet to choose it."""

    def propose_point(self, trial_files: TrialFiles, trials: Sequence[Trial]) -> Settings:
        """Choose the point of a trial that has no known point, given the other `trials`, and store it."""
        raise NotImplementedError(f"{type(self).__name__} knows every point in advance.")


class GridSampler(Sampler):
    """Takes the points of the grid in order, and by default all of them."""

    def __init__(self, sweep_file: SweepFile, seed: int, trial_count: int | None) -> None:
        max_count = min(trial_count or MAX_RUNS + 1, MAX_RUNS + 1)
        self._points = list(islice(sweep_file.iterate_grid(), max_count))
        super().__init__(sweep_file, seed, len(self._points))

    @override
    def get_known_point(self, trial_files: TrialFiles) -> Settings:
        return self._points[trial_files.index]


class RandomSampler(Sampler):
    """Draws each point independently, so a longer search begins with the trials of a shorter one."""

    @override
    def get_known_point(self, trial_files: TrialFiles) -> Settings:
        return self.sweep_file.sample_point(self.seed, trial_files.index)


class BayesSampler(Sampler):
    """Optuna's tree-structured Parzen estimator (TPE), over the parameters' coordinates.

    A proposal is a function of the seed, the trial's index and the other trials' results. No generator state
    is carried between trials, so an interrupted search continues exactly as an uninterrupted one.
    """

    is_adaptive = True

    @override
    def get_known_point(self, trial_files: TrialFiles) -> Settings | None:
        if trial_files.proposal_file.exists():
            proposal = files.read_json(trial_files.proposal_file)
            if proposal.get("search") != self._describe_search():
                raise InputError(
                    f"{trial_files.run.path} was proposed for other parameters or another seed than the "
                    "sweep now has. Restore them, or choose another `out`."
                )
            return self._decode_point(trial_files.index, proposal["coordinates"])
        # A started trial with no proposal is that of a random search in the same directory.
        if trial_files.index < RANDOM_STARTUP_TRIALS or trial_files.has_started:
            return self.sweep_file.sample_point(self.seed, trial_files.index)
        return None

    @override
    def propose_point(self, trial_files: TrialFiles, trials: Sequence[Trial]) -> Settings:
        observed_count = sum(trial.value is not None for trial in trials)
        coordinates = None
        if observed_count >= MIN_OBSERVED_TRIALS:
            coordinates = self._optimize_acquisition(trial_files.index, trials)
        point = self._decode_point(trial_files.index, coordinates)
        trial_files.proposal_file.parent.mkdir(exist_ok=True)
        proposal = {"search": self._describe_search(), "coordinates": coordinates}
        files.write_json(trial_files.proposal_file, proposal)
        return point

    def _describe_search(self) -> dict[str, str]:
        """Return all that determines the meaning of stored coordinates."""
        parameters = {
            f"parameters.{name}": repr(parameter.model_dump(exclude_defaults=True))
            for name, parameter in self.sweep_file.space.items()
        }
        return {"seed": str(self.seed)} | parameters

    def _decode_point(self, trial_index: int, coordinates: dict[str, float] | None) -> Settings:
        """Return the point at `coordinates`. None stands for the random search's point."""
        if coordinates is None:
            return self.sweep_file.sample_point(self.seed, trial_index)
        space = self.sweep_file.space
        return {name: parameter.decode_coordinate(coordinates[name]) for name, parameter in space.items()}

    def _optimize_acquisition(self, trial_index: int, trials: Sequence[Trial]) -> dict[str, float]:
        import optuna

        distributions: dict[str, optuna.distributions.BaseDistribution] = {}
        for name, parameter in self.sweep_file.space.items():
            if parameter.categories:
                indices = parameter.list_possible_indices()
                distributions[name] = optuna.distributions.CategoricalDistribution(indices)
            else:
                distributions[name] = optuna.distributions.FloatDistribution(0, 1)
        seed = int(np.random.SeedSequence(self.seed, spawn_key=(trial_index,)).generate_state(1)[0])
        # With constant_liar, pending trials count as poor ones, so parallel workers get distinct points.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=MIN_OBSERVED_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        study = create_study(sampler=sampler)
        study.add_trials(self._convert_trial(trial, distributions) for trial in trials)
        return study.ask(distributions).params

    def _convert_trial(
        self, trial: Trial, distributions: dict[str, optuna.distributions.BaseDistribution]
    ) -> optuna.trial.FrozenTrial:
        """TPE ranks complete trials by their loss, and then pruned ones by their iterations and last loss."""
        import optuna

        space = self.sweep_file.space
        coordinates = {name: parameter.encode_value(trial.point[name]) for name, parameter in space.items()}
        loss = math.nan if trial.value is None else self.sweep_file.metric.convert_to_loss(trial.value)
        final_loss = None
        intermediate_losses = {}
        if trial.state is TrialState.PENDING:
            state = optuna.trial.TrialState.RUNNING
        elif trial.state is TrialState.FINISHED and not math.isnan(loss):
            state = optuna.trial.TrialState.COMPLETE
            final_loss = loss
        else:
            # TPE ignores the state FAIL, and would propose the same region again. Pruned with no
            # intermediate value, a failed trial ranks last.
            state = optuna.trial.TrialState.PRUNED
            if trial.state is TrialState.PRUNED and trial.history is not None:
                intermediate_losses[len(trial.history.values)] = loss
        return optuna.trial.create_trial(
            state=state,
            value=final_loss,
            params=coordinates,
            distributions=distributions,
            intermediate_values=intermediate_losses,
        )


SAMPLERS: dict[str, type[Sampler]] = {"grid": GridSampler, "random": RandomSampler, "bayes": BayesSampler}
"""By the name of the method."""


def make_sampler(sweep_file: SweepFile, method: str | None, seed: int, trial_count: int | None) -> Sampler:
    """Return a sweep's sampler.

    Args:
        sweep_file: The sweep.
        method: A key of `SAMPLERS`, or None for the file's method.
        seed: The seed of the random draws.
        trial_count: The number of trials, or None for the file's `run_cap` or else the method's default.

    Raises:
        InputError: An argument is out of range, or the space does not suit the method.
    """
    if method is not None and method not in SAMPLERS:
        raise InputError(f"method must be one of {', '.join(SAMPLERS)}, got {method!r}.")
    if trial_count is not None and trial_count < 1:
        raise InputError(f"count must be at least 1, got {trial_count}.")
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}.")
    sampler = SAMPLERS[method or sweep_file.method](sweep_file, seed, trial_count or sweep_file.run_cap)
    check_trial_count(sampler.trial_count)
    return sampler
