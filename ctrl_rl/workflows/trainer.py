"""A training run: the training loop, with evaluations, metrics and checkpoints between its steps."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ctrl_rl.errors import InputError, Interrupted
from ctrl_rl.rl.trainer import TrainingLoop
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.tracking import Log
from ctrl_rl.workflows.evaluate import score
from ctrl_rl.workflows.job import Stream, TrainJob, make_seed_sequence
from ctrl_rl.workflows.simulators import make_training_vec_env
from ctrl_rl.workflows.weights import select_arrays, to_arrays, to_tensors

LOG_ROW_COUNT = 50
EVALUATION_COUNT = 10
MAX_EVALUATION_STEP_FRACTION = 0.5
"""Unless `evaluation.every` is set, evaluations pause while they exceed this fraction of training steps."""
CHECKPOINT_SECONDS = 60.0
MAX_CHECKPOINT_TIME_FRACTION = 0.015
"""Applies unless `checkpoint_every` is set. A full replay buffer can take seconds to write."""
PROGRESS_INTERVAL_SECONDS = 0.25
TIMED_PARTS = ("training", "compile", "evaluation", "checkpoint")

AGENT_PREFIX = "agent/"
BEST_POLICY_PREFIX = "best/"
VEC_ENV_PREFIX = "vec_env/"
FORMAT1_VEC_ENV_PREFIX = "worlds/"
TORCH_RANDOM_KEY = "torch_random"


@dataclass
class Record:
    """The trainer's own state in a checkpoint. The field names are stored.

    Attributes:
        tick: Number of steps that each env has taken.
        rows: The rows of metrics.csv.
        logged_returns: The sum of the returns of the episodes that those rows cover.
        best_return: The mean evaluation return of the best policy, or None before the first evaluation.
        best_success: That policy's success rate.
        best_step: The env step at which it was evaluated.
        evaluation_steps: Simulator steps used by evaluations.
        seconds: Wall time, in total and in each of TIMED_PARTS.
    """

    tick: int = 0
    rows: list[dict[str, float]] = field(default_factory=list)
    logged_returns: float = 0.0
    best_return: float | None = None
    best_success: float = 0.0
    best_step: int = 0
    evaluation_steps: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.seconds = dict.fromkeys(("total", *TIMED_PARTS), 0.0) | self.seconds


class Trainer:
    """Builds a job's envs and agent, and trains the agent into a run directory.

    Args:
        job: The resolved task, algorithm and settings.
        run: The run directory. If it has a checkpoint, `restore` must follow.
        start_time: When this process began the job, by `time.perf_counter`.
        progress: Whether to show a progress bar while Φ is fitted.
    """

    def __init__(self, job: TrainJob, run: Run, start_time: float, progress: bool = False) -> None:
        config = job.config
        self.job = job
        self.run = run
        self.config = config
        job.check_memory()
        torch.set_num_threads(job.algorithm.choose_torch_threads(config))
        seed = make_seed_sequence(config.seed, Stream.TRAINING)
        self.vec_env = make_training_vec_env(job.task, config, seed)
        if config.episode_steps:
            self.vec_env.limit_episodes(config.episode_steps)
        if config.exploring_starts:
            self.vec_env.enable_exploring_starts(config.exploring_starts)
        self.agent = job.build_agent(self.vec_env.observation.cpu(), run.checkpoint_file.exists(), progress)
        self.loop = TrainingLoop(self.agent, self.vec_env)

        self.track: Log = lambda row: None
        self.record = Record()
        self.best_policy: dict[str, Tensor] = {}
        self.last_tick = math.ceil(config.steps / config.envs)
        self.next_save = time.perf_counter() + CHECKPOINT_SECONDS
        self._timed_until = start_time
        self._log_ticks = self._count_ticks(config.steps / LOG_ROW_COUNT)
        self._evaluation_ticks = self._count_ticks(config.evaluation.every or config.steps / EVALUATION_COUNT)
        self._checkpoint_ticks = self._count_ticks(config.checkpoint_every or config.steps)

    @property
    def steps(self) -> int:
        """The number of env steps so far, summed over envs."""
        return self.record.tick * self.config.envs

    def measure_total_seconds(self) -> float:
        """Update and return the run's wall time, summed over all the processes that have trained it."""
        now = time.perf_counter()
        self.record.seconds["total"] += now - self._timed_until
        self._timed_until = now
        return self.record.seconds["total"]

    def train(self, signals: list[int], show_progress: Callable[[int, str], None]) -> None:
        """Train to the last step, and leave a checkpoint.

        Args:
            signals: The signals received so far. One that is appended stops the run after the present step.
            show_progress: Is given the number of env steps and a status, several times a second.

        Raises:
            Interrupted: A signal was received. The checkpoint has been saved.
        """
        record = self.record
        for row in record.rows:
            self.track(row)
        if not record.rows:
            self._log()
        while record.tick < self.last_tick:
            show_progress(self.steps, self._format_status())
            self._advance(signals)
            if self._is_due(self._log_ticks) or self._is_due(self._evaluation_ticks):
                self._log()
            is_overdue = not self.config.checkpoint_every and time.perf_counter() > self.next_save
            if signals or is_overdue or self._is_due(self._checkpoint_ticks):
                self.save()
            if signals:
                raise Interrupted(
                    f"Saved at step {self.steps:,}. `ctrl-rl resume` continues {self.run.path}.", signals[0]
                )
        if not self.run.checkpoint_file.exists():
            self.save()
        show_progress(self.steps, self._format_status())

    def step(self, tick: int) -> None:
        """Take the training step with the index `tick`, without recording it."""
        self.loop.step(tick)

    def save(self) -> None:
        """Write a checkpoint.

        Raises:
            TrainingError: Training is in an invalid state. The previous checkpoint is kept.
        """
        self.loop.collect_metrics(self.steps)
        start_seconds = self.measure_total_seconds()
        arrays = to_arrays(AGENT_PREFIX, self.agent.state_dict())
        arrays |= to_arrays(BEST_POLICY_PREFIX, self.best_policy)
        arrays |= {VEC_ENV_PREFIX + name: array for name, array in self.vec_env.get_state().items()}
        arrays[TORCH_RANDOM_KEY] = torch.get_rng_state().numpy()
        self.run.save_checkpoint(arrays, asdict(self.record))
        duration = self.measure_total_seconds() - start_seconds
        self.record.seconds["checkpoint"] += duration
        self.next_save = time.perf_counter() + max(
            CHECKPOINT_SECONDS, duration / MAX_CHECKPOINT_TIME_FRACTION
        )

    def restore(self) -> None:
        """Load the run's checkpoint, of format 1 or 2, and reset metrics.csv to its rows.

        Raises:
            InputError: The checkpoint does not match the run's settings.
        """
        arrays, record = self.run.load_checkpoint()
        vec_env_state = select_arrays(VEC_ENV_PREFIX, arrays) or select_arrays(FORMAT1_VEC_ENV_PREFIX, arrays)
        try:
            if best_policy := to_tensors(BEST_POLICY_PREFIX, arrays):
                # Through the policy, which checks the state and migrates the keys of format 1.
                self.agent.policy.load_state_dict(best_policy)
                self.best_policy = self._copy_policy_state()
            self.agent.load_state_dict(to_tensors(AGENT_PREFIX, arrays))
            self.vec_env.restore_state(vec_env_state)
            torch.set_rng_state(torch.from_numpy(arrays[TORCH_RANDOM_KEY]))
            self.record = Record(**record)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.run.checkpoint_file} does not fit the run's config.yaml: {error}"
            ) from error
        if not self.vec_env.is_resumable:
            self.agent.truncate_episodes(self.record.tick)
        self.run.write_metrics(self.record.rows)

    def _count_ticks(self, steps: float) -> int:
        return max(1, math.ceil(steps / self.config.envs))

    def _is_due(self, period_ticks: int) -> bool:
        return self.record.tick % period_ticks == 0 or self.record.tick == self.last_tick

    def _advance(self, signals: list[int]) -> None:
        """Train until something is due, a signal arrives, or it is time to show progress."""
        record = self.record
        periods = (self._log_ticks, self._evaluation_ticks, self._checkpoint_ticks)
        due_ticks = [(record.tick // period + 1) * period for period in periods]
        ticks = range(record.tick, min(self.last_tick, *due_ticks))
        progress = self.loop.run(ticks, PROGRESS_INTERVAL_SECONDS, lambda: bool(signals))
        record.tick = progress.next_tick
        record.seconds["compile"] += progress.compile_seconds
        record.seconds["training"] += progress.training_seconds

    def _log(self) -> None:
        record = self.record
        agent_metrics = self.loop.collect_metrics(self.steps)
        episode_count = self.vec_env.episodes
        return_sum = self.vec_env.finished_returns
        row: dict[str, Any] = {
            "step": self.steps,
            "episodes": episode_count,
            "blow_ups": self.vec_env.divergence_count,
        }
        logged_episode_count = record.rows[-1]["episodes"] if record.rows else 0
        if episode_count > logged_episode_count:
            row["train_return"] = (return_sum - record.logged_returns) / (
                episode_count - logged_episode_count
            )
        record.logged_returns = return_sum
        row |= agent_metrics
        if self._is_evaluation_due():
            row |= self._evaluate()
        row["seconds"] = round(self.measure_total_seconds(), 3)
        row["training_seconds"] = round(record.seconds["training"], 3)
        record.rows.append(row)
        self.track(row)
        self.run.write_metrics(record.rows)

    def _is_evaluation_due(self) -> bool:
        if not self._is_due(self._evaluation_ticks):
            return False
        if self.config.evaluation.every or self.record.tick == self.last_tick:
            return True
        return self.record.evaluation_steps <= MAX_EVALUATION_STEP_FRACTION * self.steps

    @torch.no_grad()
    def _evaluate(self) -> dict[str, float]:
        """Every evaluation uses the same initial states, so that policies are compared in pairs."""
        config = self.config
        record = self.record
        start_time = time.perf_counter()

        def compute_action(observation: Tensor) -> Tensor:
            action: Tensor = self.agent.policy(observation.to(self.agent.device))
            return action

        seed = make_seed_sequence(config.seed, Stream.SELECTION)
        scores = score(compute_action, self.job.task, config, config.evaluation.episodes, seed)
        mean_return = float(scores.returns.mean())
        rates = scores.get_rates()
        success = rates.get("success", 0.0)
        # Policies are ranked by success rate first, and by return second.
        if record.best_return is None or (success, mean_return) >= (record.best_success, record.best_return):
            record.best_success = success
            record.best_return = mean_return
            record.best_step = self.steps
            self.best_policy = self._copy_policy_state()
        record.evaluation_steps += scores.simulator_steps
        record.seconds["evaluation"] += time.perf_counter() - start_time
        return {"eval_return": mean_return} | {
            f"eval_{name}": rate for name, rate in (rates | scores.task_metrics).items()
        }

    def _copy_policy_state(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.agent.policy.state_dict().items()}

    def _format_status(self) -> str:
        if self.loop.is_compiling and self.record.tick < self.last_tick:
            return "compiling"
        return f"best return {self.record.best_return:,.5g}"
