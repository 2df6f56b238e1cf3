"""Runners and a swimmer. Φ is the squared error in posture and forward velocity."""

from collections.abc import Mapping
from typing import Any, override

import torch
from torch import Tensor

from ctrl_rl.tasks.mujoco import Data, MujocoTask

FALLING_TASK_DDPG = {"return_steps": 5, "favour_recent": True, "noise_scale": 0.3, "batch": 128}
"""A fall comes many steps after its cause, so n-step targets must propagate the termination quickly."""


def is_between(value: Tensor, low: float, high: float) -> Tensor:
    """Return whether each entry of `value` is strictly between `low` and `high`."""
    return (low < value) & (value < high)


def compute_tilt(quaternion: Tensor) -> Tensor:
    """sin² of half the lean from the vertical: the same for a quaternion and its negative."""
    return quaternion[..., 1:3].square().sum(-1) / quaternion.square().sum(-1).clamp(min=1e-6)


class Runner(MujocoTask):
    """The reward is the speed along x, less the control cost, plus a bonus while healthy."""

    hidden_coordinates = 1
    """The leading entries of qpos that the observation leaves out."""
    control_cost: float
    target_speed: float
    """Where Φ is zero: about the speed of a good policy."""

    @override
    def observe(self, data: Data) -> Tensor:
        return torch.cat([data.qpos[:, self.hidden_coordinates :], data.qvel], 1)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        reward = speed.sub((action * action).sum(1), alpha=self.control_cost)
        healthy = self.healthy(data)
        return reward if healthy is None else reward + healthy

    def compute_posture_error(self, observation: Tensor) -> Tensor:
        """Return the squared error of a planar torso's height and pitch, given observations."""
        height = observation[..., 0] - float(self.model.qpos0[1])
        return 4 * height.square() + observation[..., 1].square()

    def phi(self, observation: Tensor) -> Tensor:
        """Return Φ (...) of observations (..., observation_size)."""
        speed = observation[..., self.model.nq - self.hidden_coordinates]
        return self.compute_posture_error(observation) + (speed / self.target_speed - 1).square()


class HalfCheetah(Runner):
    """Gymnasium's HalfCheetah-v5."""

    xml = "half_cheetah.xml"
    frame_skip = 5
    observation_size = 17
    reset_noise = 0.1
    normal_velocity_noise = True
    control_cost = 0.1
    target_speed = 12.0
    # It cannot fall, so the pessimism of twin critics only slows learning.
    defaults = {
        "ddpg": {
            "gamma": 0.98,
            "ddpg": {
                "twin_critics": False,
                "target_smoothing": False,
                "polyak": 0.02,
                "noise_scale": 0.25,
                "warmup_steps": 5000,
            },
        }
    }


class Swimmer(Runner):
    """Gymnasium's Swimmer-v5."""

    xml = "swimmer.xml"
    frame_skip = 4
    observation_size = 8
    reset_noise = 0.1
    hidden_coordinates = 2
    control_cost = 1e-4
    target_speed = 1.0
    defaults = {"all": {"gamma": 0.9999}}

    @override
    def compute_posture_error(self, observation: Tensor) -> Tensor:
        return 0.25 * observation[..., 0].square()  # its heading


class Walker2d(Runner):
    """Gymnasium's Walker2d-v5."""

    xml = "walker2d_v5.xml"
    frame_skip = 4
    observation_size = 17
    reset_noise = 5e-3
    control_cost = 1e-3
    target_speed = 5.0
    defaults: Mapping[str, Mapping[str, Any]] = {"ddpg": {"ddpg": FALLING_TASK_DDPG}}

    @override
    def observe(self, data: Data) -> Tensor:
        return torch.cat([data.qpos[:, 1:], data.qvel.clamp(-10, 10)], 1)

    @override
    def healthy(self, data: Data) -> Tensor:
        return is_between(data.qpos[:, 1], 0.8, 2.0) & is_between(data.qpos[:, 2], -1.0, 1.0)


class Hopper(Walker2d):
    """Gymnasium's Hopper-v5."""

    xml = "hopper.xml"
    observation_size = 11
    target_speed = 3.0
    # With either part of the method, DDPG tends to settle for standing still or for one dive.
    defaults = {"ddpg": {"ddpg": FALLING_TASK_DDPG, "lyapunov.critic": False, "hjb.enabled": False}}

    @override
    def healthy(self, data: Data) -> Tensor:
        in_range = torch.cat([data.qpos[:, 2:], data.qvel], 1).abs().amax(1) < 100
        return in_range & torch.gt(data.qpos[:, 1], 0.7) & is_between(data.qpos[:, 2], -0.2, 0.2)


class Ant(Runner):
    """Gymnasium's Ant-v5."""

    xml = "ant.xml"
    frame_skip = 5
    observation_size = 105
    reset_noise = 0.1
    normal_velocity_noise = True
    fields = ("xpos", "cfrc_ext")
    hidden_coordinates = 2
    control_cost = 0.5
    target_speed = 6.0
    # Large noise overturns it, and the noise's control cost outweighs the reward for speed.
    defaults = {
        "ppo": {
            "gamma": 0.98,
            "ppo": {
                "noise_scale": 0.25,
                "learning_rate": 3e-4,
                "critic_learning_rate": 5e-4,
                "epochs": 5,
                "gae_lambda": 0.9,
            },
        },
        "ddpg": {
            "gamma": 0.98,
            "ddpg": {
                "batch": 128,
                "return_steps": 3,
                "noise_scale": 0.2,
                "warmup_noise_scale": 0.25,
                "warmup_steps": 5000,
                "residual_penalty": 0.1,
            },
        },
    }

    @override
    def observe(self, data: Data) -> Tensor:
        return torch.cat([super().observe(data), data.cfrc_ext[:, 1:].flatten(1).clamp(-1, 1)], 1)

    @override
    def progress(self, data: Data) -> Tensor:
        return torch.select(data.xpos[:, 1], 1, 0)

    @override
    def healthy(self, data: Data) -> Tensor:
        return torch.ge(data.qpos[:, 2], 0.2) & torch.le(data.qpos[:, 2], 1.0)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        impact = torch.clamp(data.cfrc_ext, -1, 1).square().sum((1, 2))
        return super().reward(data, action, speed) - 5e-4 * impact

    @override
    def compute_posture_error(self, observation: Tensor) -> Tensor:
        return 4 * (observation[..., 0] - 0.6).square() + 4 * compute_tilt(observation[..., 1:5])
