"""Poles on a cart. Φ and the base action come from the Riccati equation about the upright pose."""

from typing import override

import mujoco
import numpy as np
import torch
from torch import Tensor

from ctrl_rl.dynamics.riccati import LinearQuadratic
from ctrl_rl.tasks.mujoco import Data, MujocoTask
from ctrl_rl.tasks.task import Equilibrium

from .regulating import NO_HJB


class CartAndPoles(MujocoTask):
    """A cart on a rail that balances one or more poles."""

    def __init__(self) -> None:
        super().__init__()
        # No two geoms of these models can collide, and searching for contacts takes a fifth of each step.
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT

    def compute_error(self, observation: Tensor) -> Tensor:
        """Return qpos and qvel, given observations (..., observation_size)."""
        return observation

    @override
    def equilibrium(self) -> Equilibrium:
        A, B = self.linearize(self.model.qpos0, range(self.model.nv))
        model = LinearQuadratic(A, B, np.eye(len(A)), np.eye(1))
        return Equilibrium(self.compute_error, np.zeros(1), model, self._observe_error)

    def _observe_error(self, error: Tensor) -> Tensor:
        qpos, qvel = error.chunk(2, 1)
        return self.observe(Data(qpos=qpos, qvel=qvel, qfrc_constraint=torch.zeros_like(qvel)))


class InvertedPendulum(CartAndPoles):
    """Gymnasium's InvertedPendulum-v5."""

    xml = "inverted_pendulum.xml"
    frame_skip = 2
    observation_size = 4
    reset_noise = 0.01
    defaults = {"ppo": {"steps": 200_000}, "ddpg": {"steps": 20_000, "hidden": [64, 64]}}

    @override
    def observe(self, data: Data) -> Tensor:
        return torch.cat([data.qpos, data.qvel], 1)

    @override
    def healthy(self, data: Data) -> Tensor:
        return torch.abs(data.qpos[:, 1]) <= 0.2

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return self.healthy(data).double()


class InvertedDoublePendulum(CartAndPoles):
    """Gymnasium's InvertedDoublePendulum-v5."""

    xml = "inverted_double_pendulum.xml"
    frame_skip = 5
    observation_size = 9
    reset_noise = 0.1
    normal_velocity_noise = True
    fields = ("site_xpos", "qfrc_constraint")
    defaults = InvertedPendulum.defaults

    @override
    def observe(self, data: Data) -> Tensor:
        cart = data.qpos[:, :1]
        angles = data.qpos[:, 1:]
        rates_and_force = torch.cat([data.qvel, data.qfrc_constraint[:, :1]], 1).clamp(-10, 10)
        return torch.cat([cart, angles.sin(), angles.cos(), rates_and_force], 1)

    @override
    def healthy(self, data: Data) -> Tensor:
        return torch.gt(data.site_xpos[:, 0, 2], 1)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        tip_x, _, tip_height = data.site_xpos[:, 0].unbind(1)
        _, lower_rate, upper_rate = data.qvel.unbind(1)
        cost: Tensor = 0.01 * tip_x**2 + (tip_height - 2) ** 2 + 1e-3 * lower_rate**2 + 5e-3 * upper_rate**2
        return 10 * self.healthy(data) - cost

    @override
    def compute_error(self, observation: Tensor) -> Tensor:
        angles = torch.atan2(observation[..., 1:3], observation[..., 3:5])
        return torch.cat([observation[..., :1], angles, observation[..., 5:8]], -1)


class DoublePendulumRecovery(InvertedDoublePendulum):
    """Initial states so far from upright that no linear controller stabilizes them all."""

    reset_noise = 0.3
    episode_steps = 60
    # Those that experiments/recovery-tuning.yaml varies are its best for the method.
    defaults = {
        "all": {"episode_steps": 15, "evaluation": {"episodes": 200, "final_episodes": 2000}},
        "ppo": {
            "steps": 102_400,
            "evaluation.every": 10_240,
            "ppo": {
                "epochs": 20,
                "gae_lambda": 0.9,
                "horizon": 32,
                "learning_rate": 1e-3,
                "critic_learning_rate": 3e-3,
                "noise_scale": 0.15,
            },
        },
        "ddpg": {
            **NO_HJB,
            "steps": 32_000,
            "envs": 32,
            "hidden": [64, 64],
            "gamma": 0.97,
            "evaluation.every": 1600,
            "lqr.trust": 1.0,
            "ddpg": {
                "updates_per_step": 0.25,
                "critic_learning_rate": 3e-3,
                "warmup_steps": 1000,
                "warmup_noise_scale": 0.3,
                "critic_warmup": 250,
                "polyak": 0.1,
                "twin_critics": False,
                "target_smoothing": False,
                "residual_penalty": 0.3,
            },
        },
    }
