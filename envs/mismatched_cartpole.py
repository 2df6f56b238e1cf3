"""The `cartpole` System as it might really be built: in MuJoCo, 30% heavier, and with friction."""

import math
from pathlib import Path
from typing import override

import numpy as np
import torch
from torch import Tensor

from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.mujoco import Data, MujocoTask
from ctrl_rl.tasks.ode import make_equilibrium
from ctrl_rl.tasks.task import Equilibrium

from .regulating import HJB_GRADIENT_LOSS, NO_HJB, SMALL_DDPG
from .swingup import cartpole

INITIAL_STATE_NOISE = 0.1
TOLERANCES = (0.5, 0.1, 0.5, 0.5)


class MismatchedCartpole(MujocoTask):
    """It starts hanging. The observation and the cost are the System's, so its solution applies."""

    xml = str(Path(__file__).with_name("cartpole.xml"))
    frame_skip = 4
    observation_size = 4
    episode_steps = 150
    angles = (1,)
    defaults = {
        "all": {
            "exploring_starts": 0.5,
            "lqr.trust": 0.1,
            "evaluation": {"episodes": 100, "final_episodes": 1000},
        },
        "ppo": HJB_GRADIENT_LOSS
        | {
            "steps": 61_440,
            "hjb.weight": 0.3,
            "ppo": {
                "horizon": 16,
                "learning_rate": 3e-3,
                "critic_learning_rate": 3e-3,
                "noise_scale": 1.2,
            },
        },
        "ddpg": SMALL_DDPG
        | NO_HJB
        | {"steps": 25_600, "ddpg.warmup_noise_scale": 0.7, "ddpg.polyak": 0.1, "ddpg.noise_scale": 0.25},
    }

    def __init__(self) -> None:
        super().__init__()
        self.nominal = cartpole()

    @override
    def equilibrium(self) -> Equilibrium:
        """Return that of the nominal model, which is all that a controller is meant to know."""
        return make_equilibrium(self.nominal, self.dt)

    @override
    def starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        qpos, qvel = random.uniform(-INITIAL_STATE_NOISE, INITIAL_STATE_NOISE, (2, count, 2))
        return qpos + np.array([0, math.pi]), qvel

    def exploring_starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Return qpos and qvel within the System's `state_bounds`, at every distance from upright."""
        x = random.uniform(*self.nominal.initial_state_bounds, (count, 4)) * random.uniform(size=(count, 1))
        return x[:, :2], x[:, 2:]

    @override
    def observe(self, data: Data) -> Tensor:
        return self.nominal.wrap(torch.cat([data.qpos, data.qvel], 1))

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return -self.dt * self.nominal.cost_rate(self.observe(data), action)

    def at_goal(self, observation: Tensor) -> Tensor:
        """Return whether each entry of an observation (..., 4) is within its tolerance of zero."""
        return (observation.abs() < observation.new_tensor(TOLERANCES)).all(-1)
