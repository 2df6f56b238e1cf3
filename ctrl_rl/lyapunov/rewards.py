"""Rewards that a learner may be given in place of the task's. Scores always use the task's reward."""

import torch
from torch import Tensor, nn

from ctrl_rl.lyapunov.config import RewardConfig
from ctrl_rl.lyapunov.scaled_phi import ScaledPhi
from ctrl_rl.tasks.transitions import Transitions


class Reward(nn.Module):
    """r or Φ(s) − Φ(s'), plus shaping·(Φ(s) − γΦ(s')), minus action_penalty·‖a − trim‖².

    Args:
        settings: Selects the terms.
        gamma: The discount factor.
        observation_size: Number of entries of an observation.
        lyapunov: Φ, if `settings.needs_phi`. Its unit must be fitted already, to keep the reward fixed.
        trim: The action that is not penalized, a scalar or of shape (action_size,).
    """

    trim: Tensor
    weights: Tensor
    """γ, shaping and action_penalty. A tensor, so that a sweep over them compiles once."""

    def __init__(
        self,
        settings: RewardConfig,
        gamma: float,
        observation_size: int,
        lyapunov: ScaledPhi | None,
        trim: Tensor,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.lyapunov = lyapunov
        self._observation_size = observation_size
        self.register_buffer("weights", torch.tensor([gamma, settings.shaping, settings.action_penalty]))
        self.register_buffer("trim", trim)

    def compute_potential(self, observation: Tensor) -> Tensor:
        """Return Φ over its mean at the initial states, or log(1 + that) if `bounded`, shape (...)."""
        assert self.lyapunov is not None
        if self.settings.bounded:
            return self.lyapunov.forward(observation)
        return self.lyapunov.phi(observation) / self.lyapunov.unit

    @torch.no_grad()
    def forward(self, rows: Tensor) -> Tensor:
        """Return the learner's reward for the `rows` of a `Transitions`, shape (...)."""
        batch = Transitions(rows, self._observation_size)
        gamma, shaping, action_penalty = self.weights
        reward = batch.reward
        if self.settings.needs_phi:
            observations = torch.stack([batch.observation, batch.next_observation])
            potential, next_potential = self.compute_potential(observations)
            if self.settings.increment:
                reward = potential - next_potential
            # The potential is zero after a termination, or shaping would change the optimal policy.
            reward = reward + shaping * (potential - gamma * (1 - batch.terminated) * next_potential)
        return torch.sub(reward, action_penalty * (batch.action - self.trim).square().sum(-1))
