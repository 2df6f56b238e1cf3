"""The prior's outputs for the transitions in a replay buffer."""

from collections.abc import Callable

import torch
from torch import Tensor

from ctrl_rl.compilation.compiled_step import Step
from ctrl_rl.lyapunov.prior import PriorOutput
from ctrl_rl.rl.algorithm import Problem
from ctrl_rl.rl.buffers import ReplayBuffer
from ctrl_rl.rl.encoder import EncodedObservation, Encoder
from ctrl_rl.tasks.transitions import Transitions


class PriorCache:
    """Encodes stored transitions.

    An HJB solution costs more than the learner's networks, so it is evaluated once for each transition.
    Other priors are cheap, and are not cached.

    Args:
        problem: Gives the prior and Φ.
        replay: The stored transitions.
        encoder: The learner's encoder.
        compile_step: Compiles a step, if the run is compiled.
    """

    def __init__(
        self, problem: Problem, replay: ReplayBuffer, encoder: Encoder, compile_step: Callable[[Step], Step]
    ) -> None:
        self._replay = replay
        self._encoder = encoder
        self._lyapunov = problem.lyapunov
        self._num_envs = problem.config.envs
        self._cached_count = 0
        self._rows: Tensor | None = None
        """The PriorOutput at the observation and at the next one, then Φ at the predicted next state."""
        if problem.config.solution is None or encoder.base is None:
            return
        self._output_sizes = [problem.task.interface.action_size, 1, encoder.base.feature_count]
        output_width = sum(self._output_sizes)
        self._output_columns = slice(0, output_width)
        self._next_output_columns = slice(output_width, 2 * output_width)
        self._phi_column = 2 * output_width
        self._rows = replay.stored.rows.new_empty(replay.capacity, self._phi_column + 1)
        self._evaluate_prior = compile_step(self.evaluate_prior)

    def update(self, previous_count: int) -> None:
        """Cache the batch that was added after `previous_count` transitions, and any restored ones."""
        if self._rows is None:
            return
        uncached_starts = range(self._cached_count, self._replay.size, self._num_envs)
        for start in {*uncached_starts, previous_count % self._replay.capacity}:
            indices = slice(start, start + self._num_envs)
            self._rows[indices] = self._evaluate_prior(self._replay.stored.rows[indices])
        self._cached_count = self._replay.size

    @torch.no_grad()
    def evaluate_prior(self, rows: Tensor) -> Tensor:
        """Return the cache's rows for the `rows` of a `Transitions`."""
        assert self._encoder.base is not None
        batch = Transitions(rows, self._replay.stored.observation_size)
        observations = torch.stack([batch.observation, batch.next_observation], 1)
        outputs = torch.cat(self._encoder.base(observations), -1)
        if self._lyapunov is None:
            phi = torch.zeros_like(batch.reward)
        else:
            phi = self._lyapunov.phi(batch.observation, batch.action)
        return torch.cat([outputs.flatten(1), phi[:, None]], 1)

    def encode(self, indices: Tensor) -> EncodedObservation:
        """Return the encoded observations of the stored transitions at `indices`."""
        observation = self._replay.stored[indices].observation
        if self._rows is None:
            return self._encoder.forward(observation)
        return self._encode_cached(observation, self._rows[indices, self._output_columns])

    def encode_next(self, indices: Tensor) -> EncodedObservation:
        """Return the encoded next observations of the stored transitions at `indices`."""
        observation = self._replay.stored[indices].next_observation
        if self._rows is None:
            return self._encoder.forward(observation)
        return self._encode_cached(observation, self._rows[indices, self._next_output_columns])

    def get_psi(self, indices: Tensor) -> Tensor | None:
        """Return ψ at the predicted next states of the transitions at `indices`, if it is cached."""
        if self._rows is None or self._lyapunov is None:
            return None
        return self._lyapunov.compute_psi(self._rows[indices, self._phi_column])

    def _encode_cached(self, observation: Tensor, outputs: Tensor) -> EncodedObservation:
        return self._encoder.forward(observation, PriorOutput(*outputs.split(self._output_sizes, 1)))
