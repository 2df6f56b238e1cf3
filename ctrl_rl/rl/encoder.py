"""Observations as the networks take them."""

from typing import NamedTuple

from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.lyapunov.prior import Prior, PriorOutput
from ctrl_rl.nn.normalization import AngleEmbedding, RunningNormalizer
from ctrl_rl.tasks.task import Task

FORMAT1_KEYS = {
    "is_angle": "embedding.is_angle",
    "angles": "embedding.angles",
    "shift": "normalizer.mean",
    "gain": "normalizer.inverse_std",
    "moments": "normalizer.moments",
    "count": "normalizer.count",
}


class EncodedObservation(NamedTuple):
    """An observation with its features, which are computed once for both the actor and the critic.

    Attributes:
        observation: The raw observation, shape (..., observation_size).
        features: The networks' input, shape (..., feature_count).
        prior_output: The base action and its gate, if there is a base action.
    """

    observation: Tensor
    features: Tensor
    prior_output: PriorOutput | None


class Encoder(nn.Module):
    """Embeds angles, appends the base action's features, and standardizes by running statistics.

    Args:
        task: Gives the observation's size and angles.
        base: The source of the base action, if there is one.
    """

    def __init__(self, task: Task, base: Prior | None = None) -> None:
        super().__init__()
        self.base = base
        self.embedding = AngleEmbedding(task.interface.observation_size, task.angles)
        self.feature_count = self.embedding.output_size + (0 if base is None else base.feature_count)
        self.normalizer = RunningNormalizer(self.feature_count)
        migrate_format1_keys(self, FORMAT1_KEYS)

    def forward(self, observation: Tensor, prior_output: PriorOutput | None = None) -> EncodedObservation:
        """Encode observations.

        Args:
            observation: Shape (..., observation_size).
            prior_output: `base(observation)`, if it is already computed.
        """
        inputs, prior_output = self._embed(observation, prior_output)
        return EncodedObservation(observation, self.normalizer.forward(inputs), prior_output)

    def update(self, observations: Tensor) -> None:
        """Add `observations`, of shape (batch_size, observation_size), to the running statistics."""
        inputs, _ = self._embed(observations, None)
        self.normalizer.update(inputs)

    def _embed(
        self, observation: Tensor, prior_output: PriorOutput | None
    ) -> tuple[Tensor, PriorOutput | None]:
        if prior_output is None and self.base is not None:
            prior_output = self.base(observation)
        if prior_output is None:
            return self.embedding.forward(observation), None
        return self.embedding.forward(observation, prior_output.features), prior_output
