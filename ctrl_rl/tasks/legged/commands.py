"""The distribution of velocity commands in training and evaluation."""

from collections.abc import Sequence
from typing import override

from ctrl_rl.tasks.commands import CommandSampler
from ctrl_rl.tasks.env_batch import BatchArray, EnvBatch

COMMAND_NAMES = ("forward", "left", "yaw_rate")
REST_PROBABILITY = 0.08
ZERO_ENTRY_PROBABILITY = 0.15
OVERSHOOT_FACTOR = 1.15
"""Samples are drawn from a range that is this much larger and then clipped, so that the limits occur."""


class VelocityCommands(CommandSampler):
    """Commands that are uniform within their limits, with some entries, and some whole commands, at zero.

    Args:
        limits: The largest magnitude of each entry, in m/s, m/s and rad/s.
        mean_hold_steps: The mean number of steps for which a command is held.
    """

    size = len(COMMAND_NAMES)

    def __init__(self, limits: Sequence[float], mean_hold_steps: float | None) -> None:
        self.limits = list(limits)
        self.mean_hold_steps = mean_hold_steps

    @override
    def sample(self, batch: EnvBatch, count: int) -> BatchArray:
        fractions = batch.sample_uniform(-OVERSHOOT_FACTOR, OVERSHOOT_FACTOR, count, self.size).clip(-1, 1)
        is_nonzero = batch.sample_uniform(0, 1, count, self.size) >= ZERO_ENTRY_PROBABILITY
        is_moving = batch.sample_uniform(0, 1, count, 1) >= REST_PROBABILITY
        commands = batch.xp.where(is_nonzero & is_moving, fractions, 0.0)
        for index, limit in enumerate(self.limits):
            commands[:, index] *= limit
        return commands
