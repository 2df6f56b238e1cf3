"""Arms. Φ is the Riccati cost of bringing the tip to its target."""

from functools import cached_property
from typing import override

import mujoco
import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from ctrl_rl.dynamics.input_cost import quadratic_form
from ctrl_rl.dynamics.riccati import LinearQuadratic
from ctrl_rl.dynamics.system import wrap_angle
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.mujoco import Data, MujocoTask
from ctrl_rl.tasks.task import Equilibrium

from .regulating import NO_HJB, SMALL_DDPG


def compute_distance(start: Tensor, end: Tensor) -> Tensor:
    """Return the Euclidean distances (...) between points (..., 3)."""
    return (end - start).square().sum(-1).sqrt()


class Arm(MujocoTask):
    """An arm whose joints come first in qpos, and one or more objects."""

    fields = ("xpos",)

    def get_body_position(self, data: Data, body: str) -> Tensor:
        """Return the world position of the body named `body`, shape (num_envs, 3)."""
        return torch.select(data.xpos, 1, self.model.body(body).id)

    def sample_initial_velocities(self, random: np.random.Generator, count: int) -> Array:
        """Return qvel (count, nv) in which only the arm moves."""
        qvel = np.zeros((count, self.model.nv))
        qvel[:, : self.model.nu] = random.uniform(-0.005, 0.005, (count, self.model.nu))
        return qvel


class Reacher(Arm):
    """Gymnasium's Reacher-v5."""

    xml = "reacher.xml"
    frame_skip = 2
    observation_size = 10
    episode_steps = 50
    upper_arm = 0.1
    forearm = 0.11
    elbow_limit = 3.0
    defaults = {
        "all": {"gamma": 0.95} | NO_HJB,
        "ppo": {"steps": 128_000, "ppo": {"horizon": 50, "noise_scale": 0.2, "critic_learning_rate": 3e-3}},
        "ddpg": SMALL_DDPG | {"steps": 25_600, "ddpg.noise_scale": 0.1},
    }

    @override
    def starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        radius = 0.2 * np.sqrt(random.random(count))
        bearing = random.uniform(-np.pi, np.pi, count)
        target = radius * np.array([np.cos(bearing), np.sin(bearing)])
        qpos = np.hstack([random.uniform(-0.1, 0.1, (count, 2)), target.T])
        return qpos, self.sample_initial_velocities(random, count)

    @override
    def observe(self, data: Data) -> Tensor:
        angles = data.qpos[:, :2]
        target = data.qpos[:, 2:]
        tip_error = self.get_body_position(data, "fingertip") - self.get_body_position(data, "target")
        return torch.cat([angles.cos(), angles.sin(), target, data.qvel[:, :2], tip_error[:, :2]], 1)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return -compute_distance(
            self.get_body_position(data, "fingertip"), self.get_body_position(data, "target")
        ) - action.square().sum(1)

    def compute_error(self, observation: Tensor) -> Tensor:
        """Joint angles from the nearer of the two poses that touch the target, then joint rates."""
        shoulder, elbow = torch.atan2(observation[..., 2:4], observation[..., :2]).unbind(-1)
        x = observation[..., 4]
        y = observation[..., 5]
        cosine = (x * x + y * y - self.upper_arm**2 - self.forearm**2) / (2 * self.upper_arm * self.forearm)
        goal_elbow = cosine.clamp(float(np.cos(self.elbow_limit)), 0.9999).acos()
        tip_angle = torch.atan2(
            self.forearm * goal_elbow.sin(), self.upper_arm + self.forearm * goal_elbow.cos()
        )
        bearing_error = shoulder - torch.atan2(y, x + 1e-9)  # the offset gives a target at the base a bearing
        left = torch.stack([wrap_angle(bearing_error + tip_angle), elbow - goal_elbow], -1)
        right = torch.stack([wrap_angle(bearing_error - tip_angle), elbow + goal_elbow], -1)
        left_is_nearer = left.square().sum(-1, keepdim=True) <= right.square().sum(-1, keepdim=True)
        return torch.cat([torch.where(left_is_nearer, left, right), observation[..., 6:8]], -1)

    @override
    def equilibrium(self) -> Equilibrium:
        # The motors' armature outweighs the links, so one pose's linearization serves them all.
        A, B = self.linearize(np.array([0.0, np.pi / 2, 0.0, 0.0]), range(2))
        return Equilibrium(
            self.compute_error, np.zeros(2), LinearQuadratic(A, B, np.diag([1, 1, 0, 0.0]), 20 * np.eye(2))
        )


class Pusher(Arm):
    """The puck can be moved only by contact, so there is a Φ but no equilibrium to regulate to."""

    xml = "pusher_v5.xml"
    frame_skip = 5
    observation_size = 23
    episode_steps = 100
    reaching_pose = (0.5, 0.4, 0.0, -0.8, 0.0, -0.4, 0.0)

    @override
    def starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        qpos = np.zeros((count, self.model.nq))
        puck = qpos[:, 7:9]
        while (too_near := np.linalg.norm(puck, axis=1) <= 0.17).any():
            puck[too_near] = random.uniform([-0.3, -0.2], [0.0, 0.2], (too_near.sum(), 2))
        return qpos, self.sample_initial_velocities(random, count)

    @override
    def observe(self, data: Data) -> Tensor:
        positions = [self.get_body_position(data, body) for body in ("tips_arm", "object", "goal")]
        return torch.cat([data.qpos[:, :7], data.qvel[:, :7], *positions], 1)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        tip, puck, goal = (self.get_body_position(data, body) for body in ("tips_arm", "object", "goal"))
        return (
            -compute_distance(puck, goal) - 0.5 * compute_distance(tip, puck) - 0.1 * action.square().sum(1)
        )

    @cached_property
    def _reaching_cost(self) -> Array:
        """The Riccati matrix over the tip's offset from the puck and the joint rates."""
        data = mujoco.MjData(self.model)
        jacobian = np.zeros((3, self.model.nv))
        data.qpos[:7] = self.reaching_pose
        mujoco.mj_forward(self.model, data)
        mujoco.mj_jacBody(self.model, data, jacobian, None, self.model.body("tips_arm").id)
        J = jacobian[:, :7]
        # The small weight on every joint makes the motions that leave the tip in place detectable.
        Q = block_diag(J.T @ J + 1e-3 * np.eye(7), np.zeros((7, 7)))
        P, _ = LinearQuadratic(*self.linearize(data.qpos, range(7)), Q, 0.1 * np.eye(7)).solve()
        to_joints = block_diag(np.linalg.pinv(J), np.eye(7))
        return np.asarray(to_joints.T @ P @ to_joints)

    def phi(self, observation: Tensor) -> Tensor:
        """Return the Riccati cost of reaching the puck, plus that of the puck's distance from the goal."""
        tip = observation[..., 14:17]
        puck = observation[..., 17:20]
        goal = observation[..., 20:23]
        error = torch.cat([tip - puck, observation[..., 7:14]], -1)
        pushing = self.episode_steps * (puck - goal)[..., :2].square().sum(-1)
        return quadratic_form(observation.new_tensor(self._reaching_cost), error) + pushing
