"""The humanoid, running and standing up."""

from typing import override

import torch
from torch import Tensor

from ctrl_rl.tasks.mujoco import Data

from .locomotion import Runner, compute_tilt, is_between

STANDING_HEIGHT = 1.3


class HumanoidBody(Runner):
    """The observation and costs of both humanoid tasks."""

    frame_skip = 5
    observation_size = 348
    reset_noise = 0.01
    fields = ("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    hidden_coordinates = 2
    control_cost = 0.1

    @override
    def observe(self, data: Data) -> Tensor:
        parts = [data.cinert[:, 1:], data.cvel[:, 1:], data.qfrc_actuator[:, 6:], data.cfrc_ext[:, 1:]]
        return torch.cat([super().observe(data), *(part.flatten(1) for part in parts)], 1)

    def compute_effort_cost(self, data: Data, action: Tensor) -> Tensor:
        """Return the cost of the action and of contact forces, shape (num_envs,)."""
        impact = (5e-7 * torch.square(data.cfrc_ext).sum((1, 2))).clamp(max=10)
        return self.control_cost * action.square().sum(1) + impact


class Humanoid(HumanoidBody):
    """Gymnasium's Humanoid-v5."""

    xml = "humanoid.xml"
    target_speed = 4.0

    @override
    def progress(self, data: Data) -> Tensor:
        """That of the center of mass."""
        masses = torch.select(data.cinert, 2, 9)  # from the data, so that they are on its device
        return (masses * torch.select(data.xipos, 2, 0)).sum(1) / masses.sum(1)

    @override
    def healthy(self, data: Data) -> Tensor:
        return is_between(data.qpos[:, 2], 1.0, 2.0)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return 1.25 * speed + 5 * self.healthy(data) - self.compute_effort_cost(data, action)

    @override
    def compute_posture_error(self, observation: Tensor) -> Tensor:
        return 16 * (observation[..., 0] - STANDING_HEIGHT).square() + 4 * compute_tilt(observation[..., 1:5])


class HumanoidStandup(HumanoidBody):
    """Gymnasium's HumanoidStandup-v5."""

    xml = "humanoidstandup.xml"

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return (
            torch.div(data.qpos[:, 2], self.model.opt.timestep) + 1 - self.compute_effort_cost(data, action)
        )

    @override
    def phi(self, observation: Tensor) -> Tensor:
        """The torso at standing height, and at rest."""
        height = observation[..., 0]
        velocity = observation[..., 22:25]
        return (height - STANDING_HEIGHT).square() + 0.01 * velocity.square().sum(-1)
