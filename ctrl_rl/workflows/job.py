"""A job: everything that a run needs, loaded and checked before any file is written."""

import copy
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from ctrl_rl.config.reading import (
    FIELDS,
    ConfigSource,
    Settings,
    dump_stored_config,
    flatten,
    format_unread_setting,
    get_config_class,
    list_stored_keys,
    read_base_settings,
)
from ctrl_rl.config.workflows import RunConfig, SolveConfig, TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.lyapunov.function import StateFunction, check_phi
from ctrl_rl.lyapunov.periodic import PeriodicRegulator
from ctrl_rl.lyapunov.prior import Prior, SystemPrior
from ctrl_rl.lyapunov.regulator import Regulator
from ctrl_rl.lyapunov.rewards import Reward
from ctrl_rl.lyapunov.scaled_phi import ScaledPhi
from ctrl_rl.lyapunov.source import LyapunovSource
from ctrl_rl.memory import check_memory_fits
from ctrl_rl.rl.algorithm import Algorithm, ExtraLoss, Problem
from ctrl_rl.rl.registry import ALGORITHMS
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import check_wandb, get_sweep_run
from ctrl_rl.solvers.periodic_lqr.solver import fit_regulator
from ctrl_rl.tasks.ode import get_system
from ctrl_rl.tasks.task import Task, check_episode_length, check_has_actions
from ctrl_rl.workflows import job_sources, user_code
from ctrl_rl.workflows.identity.tracker import Identity, IdentityTracker
from ctrl_rl.workflows.job_sources import SourceLoader
from ctrl_rl.workflows.job_sources import TrackerCache as TrackerCache
from ctrl_rl.workflows.progress import show_progress
from ctrl_rl.workflows.resolution import Resolution, resolve_solve_config, resolve_task, resolve_train_config
from ctrl_rl.workflows.simulators import check_simulator
from ctrl_rl.workflows.unread_settings import Reasons

INITIAL_OBSERVATION_COUNT = 255
FLOAT32_BYTES = 4

logger = logging.getLogger("ctrl_rl")


class Stream(IntEnum):
    """The independent random streams of one seed."""

    AGENT = 0
    TRAINING = 1
    SELECTION = 2
    TEST = 3
    PRIOR = 4


def make_seed_sequence(seed: int, purpose: Stream) -> np.random.SeedSequence:
    """Return the seed sequence of the stream `purpose` of a run's `seed`."""
    return np.random.SeedSequence(seed, spawn_key=(purpose,))


@contextmanager
def isolate_torch_settings() -> Iterator[None]:
    """Run torch on one thread with gradients enabled, then restore the caller's settings and random state.

    Small operations on several threads stall on a busy machine.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(thread_count)


@dataclass(frozen=True)
class Job:
    """What training and solving have in common."""

    resolution: Resolution[Any]
    task: Task
    sources: dict[str, Any]
    """The name or object that was given for each code role."""
    trackers: dict[str, IdentityTracker]
    """For each code role that the run reads."""
    given_keys: frozenset[str]
    """The dotted keys of the user's settings."""

    @property
    def config(self) -> RunConfig:
        """The validated settings."""
        config: RunConfig = self.resolution.config
        return config

    @property
    def settings(self) -> Settings:
        """The settings that the run reads and stores in config.yaml, by dotted key."""
        return flatten(dump_stored_config(self.config, self.resolution.unread_keys))

    @property
    def ignored_settings(self) -> Reasons:
        """The optional settings that were given and that the run does not read, each with the reason."""
        return self.resolution.ignored_settings

    @property
    def identities(self) -> dict[str, Identity]:
        """The identity of the code of each role."""
        return {role: tracker.identity for role, tracker in self.trackers.items()}

    @property
    def code_hashes(self) -> dict[str, str]:
        """The digest of each of the `identities`."""
        return {role: identity.digest for role, identity in self.identities.items()}


@dataclass(frozen=True)
class SolveJob(Job):
    """The job of `solve`, with either objective."""

    resolution: Resolution[SolveConfig]

    @property
    def config(self) -> SolveConfig:
        """The validated settings."""
        return self.resolution.config


@dataclass(frozen=True)
class TrainJob(Job):
    """The job of `train`."""

    resolution: Resolution[TrainConfig]
    algorithm: type[Algorithm]
    phi: StateFunction | None
    extra_losses: list[ExtraLoss]
    solution: LyapunovSource | None

    @property
    def config(self) -> TrainConfig:
        """The validated settings."""
        return self.resolution.config

    def build_agent(
        self, observations: torch.Tensor, will_restore: bool = False, progress: bool = False
    ) -> Algorithm:
        """Seed torch's global generator, which user code may draw from, and construct the algorithm.

        Args:
            observations: Shape (num_envs, observation_size). Φ and a user's policy are checked on them.
            will_restore: Whether a checkpoint will replace the agent's state, so that Φ need not be fitted.
            progress: Whether to show a progress bar while Φ is fitted.

        Returns:
            The agent, on the config's device.
        """
        config = self.config
        torch.manual_seed(int(make_seed_sequence(config.seed, Stream.AGENT).generate_state(1, np.uint64)[0]))
        phi = self.phi or (self.task.phi if self.solution is None else None)
        needs_phi = config.uses_phi_in_critic or config.reward.needs_phi
        needs_prior = config.uses_base_action or (needs_phi and not phi)
        prior = self._build_prior(will_restore, progress) if needs_prior else None
        if needs_phi and phi is not None:
            # A batch size that differs from the observation size exposes a reduction over the wrong axis.
            row_indices = torch.arange(observations.shape[1] + 1) % len(observations)
            check_phi(phi, observations[row_indices])
        reward = self._build_reward(phi, prior) if config.reward.is_changed else None
        lyapunov = self._build_critic_phi(phi, prior) if config.uses_phi_in_critic else None
        base_action = prior if config.uses_base_action else None
        agent = self.algorithm(Problem(self.task, config, lyapunov, base_action, self.extra_losses, reward))
        if config.algo not in ALGORITHMS:
            _check_policy(agent, observations)
        if reward is not None:
            reward.to(config.device)
        return agent.to(config.device)

    def check_memory(self) -> None:
        """Raise InputError if the algorithm's buffers and networks would not fit in the device's memory."""
        float_counts = self.algorithm.estimate_float_counts(self.config, self.task.interface)
        byte_counts = {purpose: FLOAT32_BYTES * count for purpose, count in float_counts.items()}
        is_on_gpu = self.config.device == "cuda"
        gpu_bytes = torch.cuda.get_device_properties("cuda").total_memory if is_on_gpu else None
        check_memory_fits(byte_counts, gpu_bytes)

    def _sample_initial_observations(self) -> torch.Tensor:
        seed = make_seed_sequence(self.config.seed, Stream.AGENT)
        with closing(self.task.make_vec_env(INITIAL_OBSERVATION_COUNT, seed)) as vec_env:
            return vec_env.observation

    def _build_prior(self, will_restore: bool, progress: bool) -> Prior | None:
        lqr = self.config.lqr
        if self.solution is not None:
            return SystemPrior(self.solution, self.task, lqr.trust, self._sample_initial_observations())
        if (problem := self.task.get_periodic_problem()) is not None:
            regulator = PeriodicRegulator(problem)
            if not will_restore:
                self._fit_periodic_regulator(regulator, progress)
            return regulator
        equilibrium = self.task.equilibrium()
        if equilibrium is None:
            return None
        return Regulator(equilibrium, lqr, self._sample_initial_observations())

    def _fit_periodic_regulator(self, regulator: PeriodicRegulator, progress: bool) -> None:
        config = self.config
        iteration_count = config.gait.iterations
        seed = make_seed_sequence(config.seed, Stream.PRIOR)
        with show_progress("fitting the gait", 0, iteration_count, progress) as show:
            fit_regulator(
                regulator,
                self.task,
                iteration_count,
                seed,
                config.threads or 1,
                lambda iteration: show(iteration.number, f"cost {iteration.mean_cost:.3g}"),
            )

    def _build_critic_phi(self, phi: StateFunction | None, prior: Prior | None) -> ScaledPhi | None:
        if phi or prior:
            return ScaledPhi(self.task, phi, prior)
        if self.algorithm.learns:
            fallback = "the HJB loss alone is used" if self.config.uses_hjb else "the critic is a plain one"
            logger.warning("This task has no Φ, so %s; pass phi to give it one.", fallback)
        return None

    def _build_reward(self, phi: StateFunction | None, prior: Prior | None) -> Reward:
        settings = self.config.reward
        scaled_phi = None
        if settings.needs_phi:
            if not (phi or prior):
                raise InputError(
                    "reward.increment and reward.shaping need a Φ. This task has none; pass phi."
                )
            scaled_phi = ScaledPhi(self.task, phi, prior)
            scaled_phi.fit_unit(self._sample_initial_observations())
        equilibrium = self.task.equilibrium() if settings.action_penalty else None
        trim = torch.zeros(()) if equilibrium is None else torch.tensor(equilibrium.trim, dtype=torch.float32)
        return Reward(settings, self.config.gamma, self.task.interface.observation_size, scaled_phi, trim)


@torch.no_grad()
def _check_policy(agent: Algorithm, observations: torch.Tensor) -> None:
    if not isinstance(getattr(agent, "policy", None), torch.nn.Module):
        raise InputError(f"{type(agent).__name__} must set self.policy to a torch.nn.Module.")
    try:
        copy.deepcopy(agent.policy).cpu()(observations)
    except Exception as error:
        raise InputError(
            f"The policy failed on observations of shape {observations.shape}: {error}"
        ) from error


def _load_task(loader: SourceLoader) -> Task:
    base_task = loader.load_role("task", user_code.load_base_task)
    task = resolve_task(loader.sources["task"], base_task, loader.settings)
    check_episode_length(task)
    return task


def resolve_solve_job(
    settings: Settings, tracker_cache: TrackerCache | None = None, optional_keys: Collection[str] = ()
) -> SolveJob:
    """Do what `resolve_job` does, with the same arguments, for settings whose algo is hjb."""
    loader = SourceLoader(settings, tracker_cache)
    task = _load_task(loader)
    get_system(task)  # Raises for a task without equations.
    resolution = resolve_solve_config(loader.settings, task, optional_keys)
    if resolution.config.objective == "cost":
        check_has_actions(task)
    if resolution.config.wandb:
        check_wandb()
    return SolveJob(resolution, task, loader.sources, loader.finish_loading(), frozenset(settings))


def resolve_train_job(
    settings: Settings, tracker_cache: TrackerCache | None = None, optional_keys: Collection[str] = ()
) -> TrainJob:
    """Do what `resolve_job` does, with the same arguments, for settings whose algo is not hjb."""
    loader = SourceLoader(settings, tracker_cache)
    task = _load_task(loader)
    algorithm = loader.load_role("algo", job_sources.load_algorithm)
    check_has_actions(task)
    resolution = resolve_train_config(loader.settings, task, algorithm, optional_keys)
    check_simulator(task, resolution.config)
    if resolution.config.wandb:
        check_wandb()
    phi = None
    if "phi" not in resolution.unread_keys:
        phi = loader.load_role("phi", job_sources.load_phi)
    extra_losses = []
    if "extra_losses" not in resolution.unread_keys:
        extra_losses = loader.load_role("extra_losses", job_sources.load_extra_losses)
    solution = loader.load_role("solution", job_sources.load_solution_source)
    return TrainJob(
        resolution=resolution,
        task=task,
        sources=loader.sources | {"solution": solution},
        trackers=loader.finish_loading(),
        given_keys=frozenset(settings),
        algorithm=algorithm,
        phi=phi,
        extra_losses=extra_losses,
        solution=solution,
    )


def resolve_job(
    settings: Settings, tracker_cache: TrackerCache | None = None, optional_keys: Collection[str] = ()
) -> TrainJob | SolveJob:
    """Load and check everything that a run needs.

    Args:
        settings: By dotted key. The task, algo, phi, extra_losses and solution may be Python objects.
        tracker_cache: Shared by the jobs of one study, which then load and identify each named source once.
        optional_keys: Dotted keys that are ignored, instead of refused, if the run does not read them.

    Returns:
        A `SolveJob` if algo is hjb, and a `TrainJob` otherwise.

    Raises:
        InputError: A setting is invalid or is not read, or the code that it names cannot be used.
    """
    if get_config_class(settings) is SolveConfig:
        return resolve_solve_job(settings, tracker_cache, optional_keys)
    return resolve_train_job(settings, tracker_cache, optional_keys)


def resolve_stored_job(run: Run, overrides: Settings) -> TrainJob | SolveJob:
    """Resolve the job of an existing run.

    Args:
        run: The run, whose config.yaml may have any format.
        overrides: Settings that replace the stored ones, such as Python objects or another device.

    Returns:
        The job. Settings that it does not read are ignored.
    """
    settings = run.settings | overrides
    return resolve_job(settings, optional_keys=FIELDS.keys() | settings.keys())


def list_optional_keys(config: ConfigSource, settings: Mapping[str, Any]) -> set[str]:
    """List the settings of a call that its run need not read.

    Args:
        config: The call's config file or mapping.
        settings: The call's keyword arguments.

    Returns:
        The dotted keys that it inherits from a run's config.yaml. Under a W&B agent, all keys, since the
        agent passes every parameter of the sweep to every trial, whatever its algo.
    """
    if get_sweep_run() is None:
        return list_stored_keys(config, settings)
    return read_base_settings(config).keys() | flatten(settings).keys()


def warn_of_ignored_settings(job: Job, settings: Settings) -> None:
    """Log a warning that names the given `settings` that `job` ignores, unless they have default values."""
    keys = [
        key
        for key in job.ignored_settings
        if key not in FIELDS or settings.get(key) != to_jsonable_python(FIELDS[key].default)
    ]
    if keys:
        logger.warning("Ignoring settings that this run does not read: %s.", ", ".join(keys))


def check_settings_read(jobs: Iterable[Job], exempt_keys: Collection[str] = ()) -> None:
    """Raise InputError for an optional setting that every job that was given it ignores.

    Args:
        jobs: The jobs of one study.
        exempt_keys: Dotted keys that no job needs to read, such as those of a run's config.yaml.
    """
    ignored: Reasons = {}
    accepted_keys = set(exempt_keys)
    for job in jobs:
        ignored = job.ignored_settings | ignored
        accepted_keys |= job.given_keys - job.ignored_settings.keys()
    for key, reason in ignored.items():
        if key not in accepted_keys:
            raise InputError(format_unread_setting(key, f"no run of this study reads it ({reason})"))
