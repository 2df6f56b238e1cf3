"""The kernel T of a saved controller, which gives its value under any Φ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ctrl_rl.config.reading import override_config, validate_settings
from ctrl_rl.config.workflows import RunConfig, TrainConfig
from ctrl_rl.deploy.controller import Controller
from ctrl_rl.dynamics.arguments import Array, apply_to_batch, check_torch_function
from ctrl_rl.errors import InputError
from ctrl_rl.lyapunov.kernel import Kernel
from ctrl_rl.memory import check_memory_fits
from ctrl_rl.nn.adam import Adam
from ctrl_rl.nn.networks import MLPSpec
from ctrl_rl.paths import PathLike
from ctrl_rl.rl.encoder import Encoder
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions
from ctrl_rl.workflows.evaluate import load_evaluation_task, make_policy, score
from ctrl_rl.workflows.identity.run_record import check_run_plant
from ctrl_rl.workflows.job import Stream, isolate_torch_settings, make_seed_sequence

MAX_ANCHORS = 16_384
BATCH_SIZE = 256
CHUNK_SIZE = 256
"""Observations that are evaluated at once, each against all the anchors."""
LEARNING_RATE = 3e-3
MAX_GRADIENT_NORM = 1.0
MLP = MLPSpec(hidden_sizes=(128, 128), activation="silu")
BYTES_PER_ENTRY = 8
"""A float32 in the list of steps, and one in their concatenation."""
TORCH_SEED_LIMIT = 2**64


class FittedKernel:
    """The distribution T of a controller's state after a geometric number of steps. `fit_kernel` returns one.

    Args:
        kernel: The trained embeddings.
        encoder: Maps observations to their inputs.
        anchors: The visited observations that T ranges over, shape (anchor_count, observation_size).
    """

    def __init__(self, kernel: Kernel, encoder: Encoder, anchors: Tensor) -> None:
        self._kernel = kernel.requires_grad_(False)
        self._encoder = encoder
        self._anchors = anchors
        self._anchor_embeddings = kernel.destination(encoder(anchors).features)

    def expectation[States: (Tensor, Array)](
        self, phi: Callable[[Tensor], Tensor], observation: States
    ) -> States:
        """Estimate TΦ, the mean of Φ over the discounted future.

        Args:
            phi: A torch function from observations of shape (..., observation_size) to shape (...).
            observation: A tensor or an array, shape (..., observation_size).

        Returns:
            The same type as `observation`, shape (...).
        """
        return apply_to_batch(observation, self._anchors.shape[1], self._bind_phi(phi), CHUNK_SIZE)

    def value[States: (Tensor, Array)](self, phi: Callable[[Tensor], Tensor], observation: States) -> States:
        """Estimate Φ − TΦ, the discounted return of the reward Φ(s) − Φ(s').

        Args:
            phi: A torch function from observations of shape (..., observation_size) to shape (...).
            observation: A tensor or an array, shape (..., observation_size).

        Returns:
            The same type as `observation`, shape (...).
        """
        compute_expectation = self._bind_phi(phi)

        def compute_value(rows: Tensor) -> Tensor:
            return phi(rows) - compute_expectation(rows)

        return apply_to_batch(observation, self._anchors.shape[1], compute_value, CHUNK_SIZE)

    def _bind_phi(self, phi: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Evaluate `phi` at the anchors once, and return TΦ as a function of a batch of observations."""
        anchor_values = check_torch_function("phi", phi, self._anchors, tail=()).float()

        def compute_expectation(rows: Tensor) -> Tensor:
            origins = self._encoder(rows.to(self._anchor_embeddings)).features
            return self._kernel.forward(origins, self._anchor_embeddings, anchor_values).to(rows)

        return compute_expectation


def fit_kernel(
    folder: PathLike,
    *,
    episodes: int = 500,
    updates: int = 4000,
    gamma: float | None = None,
    seed: int | None = None,
    task: Any = None,
) -> FittedKernel:
    """Run a saved controller, and fit its kernel T = (1 − γ)P + γPT to the transitions.

    Args:
        folder: A finished run, or its directory.
        episodes: Number of episodes to collect.
        updates: Number of gradient steps.
        gamma: The discount factor, below 1. By default the run's, or its task's if the run has none.
        seed: Seeds the episodes and the fit. By default the run's.
        task: The task to run the controller on. It is required if the run's task was a Python object.

    Returns:
        An object whose `value(phi, observation)` is Φ − TΦ, and whose `expectation(phi, observation)` is TΦ.

    Raises:
        InputError: An argument is out of range, or the run's plant has changed and `task` is not given.
    """
    run = Run(folder)
    overrides = {"evaluation.episodes": episodes}
    if seed is not None:
        overrides["seed"] = seed
    config = override_config(run.config, overrides)
    if not isinstance(updates, int) or updates < 1:
        raise InputError(f"updates must be an integer of at least 1, got {updates!r}.")
    if task is None:
        check_run_plant(run)
    controller = run.controller
    loaded_task = load_evaluation_task(controller, config, task)
    gamma = _resolve_gamma(gamma, run, loaded_task)
    transitions = _collect_transitions(controller, loaded_task, config)
    with isolate_torch_settings():
        torch.manual_seed(config.seed % TORCH_SEED_LIMIT)
        return _train_kernel(transitions, Encoder(loaded_task), gamma, updates)


def _resolve_gamma(gamma: float | None, run: Run, task: Task) -> float:
    if gamma is None:
        gamma = run.stored_settings.get("gamma", task.defaults.get("all", {}).get("gamma"))
    settings = {} if gamma is None else {"gamma": gamma}
    gamma = validate_settings(TrainConfig, {"task": run.config.task} | settings).gamma
    if gamma == 1:
        raise InputError("The kernel needs a discount: pass a gamma below 1.")
    return gamma


def _collect_transitions(controller: Controller, task: Task, config: RunConfig) -> Transitions:
    episodes = config.evaluation.episodes
    width = Transitions.width(task.interface.observation_size, task.interface.action_size)
    byte_count = BYTES_PER_ENTRY * width * episodes * (task.episode_steps or 1)
    check_memory_fits({"the transitions, by episodes": byte_count})
    rows: list[Tensor] = []
    seed = make_seed_sequence(config.seed, Stream.TRAINING)
    score(make_policy(controller), task, config, episodes, seed, controller.reset, rows.append)
    return Transitions(torch.cat(rows), task.interface.observation_size)


def _train_kernel(transitions: Transitions, encoder: Encoder, gamma: float, updates: int) -> FittedKernel:
    encoder.update(transitions.observation)
    kernel = Kernel(encoder.feature_count, encoder.feature_count, MLP)
    optimizer = Adam(kernel.parameters(), LEARNING_RATE, MAX_GRADIENT_NORM)
    for update_index in range(updates):
        batch = transitions[torch.randint(len(transitions), (BATCH_SIZE,))]
        features = encoder(batch.observation).features
        next_features = encoder(batch.next_observation).features
        loss = kernel.compute_loss(features, next_features, next_features, batch.terminated, gamma)
        optimizer.minimize(loss, 1 - update_index / updates)
    anchor_indices = torch.randperm(len(transitions))[:MAX_ANCHORS]
    return FittedKernel(kernel, encoder, transitions.next_observation[anchor_indices])
