"""The `quadrotor` System in MuJoCo, in a wind, and with a payload that its equations leave out."""

from pathlib import Path
from typing import override

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.mujoco import Data, MujocoTask
from ctrl_rl.tasks.ode import make_equilibrium
from ctrl_rl.tasks.task import Equilibrium

from .quadrotor import quadrotor
from .regulating import HJB_GRADIENT_LOSS, SMALL_DDPG

MAX_DISTANCE = 3.0
MAX_TILT = 1.3


def compute_euler_angles(quaternion: Tensor) -> Tensor:
    """Return roll, pitch and yaw (num_envs, 3) of unit quaternions (num_envs, 4)."""
    w, x, y, z = quaternion.unbind(1)
    roll = torch.atan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    yaw = torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return torch.stack([roll, (2 * (w * y - z * x)).clamp(-1, 1).asin(), yaw], 1)


class PayloadQuadrotor(MujocoTask):
    """Initial states and the observation are those of the System, so that its solution applies."""

    xml = str(Path(__file__).with_name("payload.xml"))
    frame_skip = 4
    observation_size = 12
    episode_steps = 100
    defaults = {
        "all": {"gamma": 0.97, "evaluation": {"episodes": 100, "final_episodes": 1000}},
        "ppo": HJB_GRADIENT_LOSS
        | {
            "steps": 51_200,
            "hjb.weight": 1.0,
            "ppo": {
                "horizon": 8,
                "epochs": 5,
                "gae_lambda": 0.9,
                "learning_rate": 3e-3,
                "critic_learning_rate": 3e-3,
            },
        },
        "ddpg": SMALL_DDPG | HJB_GRADIENT_LOSS | {"steps": 25_600, "hjb.weight": 0.3},
    }

    def __init__(self) -> None:
        super().__init__()
        self.nominal = quadrotor()

    @override
    def equilibrium(self) -> Equilibrium:
        """Return that of the nominal model, which is all that a controller is meant to know."""
        return make_equilibrium(self.nominal, self.dt)

    @override
    def starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        x = random.uniform(*self.nominal.initial_state_bounds, (count, 12))
        attitude = Rotation.from_euler("xyz", x[:, 3:6]).as_quat(scalar_first=True)
        return np.hstack([x[:, :3], attitude]), x[:, 6:]

    @override
    def observe(self, data: Data) -> Tensor:
        return torch.cat([data.qpos[:, :3], compute_euler_angles(data.qpos[:, 3:]), data.qvel], 1)

    @override
    def healthy(self, data: Data) -> Tensor:
        upright = 1 - 2 * data.qpos[:, 4:6].square().sum(1) > np.cos(MAX_TILT)
        return torch.logical_and(upright, data.qpos[:, :3].abs().amax(1) < MAX_DISTANCE)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        """Return a positive reward, so that early termination is never an advantage."""
        return 1 / (1 + self.nominal.cost_rate(self.observe(data), action))
