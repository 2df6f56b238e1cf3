"""From a policy for the trained goal to a controller for any goal.

A reference governor replaces a distant goal by one within the error limits, and the trim follows that goal.
"""

from typing import override

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from ctrl_rl.deploy.controller_memory import ControllerMemory
from ctrl_rl.deploy.joints import Array, Joint
from ctrl_rl.dynamics.arguments import round_bounds_inward
from ctrl_rl.tasks.robot.error_limits import MAX_ANGLE, compute_error_limits
from ctrl_rl.tasks.robot.memory import Memory, register_tensors
from ctrl_rl.tasks.robot.robot import Robot

NO_LIMIT = 1e30
MAX_SERVO_ROTATION_ERROR = 0.2
TARGET_STEP = 0.25
"""The fraction of its error by which an integrating servo's target moves in a period, with no delay."""
MIN_APPROACH_ERROR = 0.1
"""As a fraction of the tolerance. Below it the integrators' threshold is constant, so the loop is linear."""
CRUISE_FRACTION = 0.25
"""An error beyond its limit is integrated while it shrinks slower than this * integral_rate * limit."""


class HeadingLimiter(nn.Module):
    """Turns the goal about the vertical until a free body's heading is within `limit` of it."""

    rotation_selection: Tensor
    up: Tensor
    up_cross: Tensor
    horizontal: Tensor
    quarter_turn: Tensor

    def __init__(self, robot: Robot, joint: Joint, limits: Array) -> None:
        super().__init__()
        size = robot.interface.observation_size
        x_error = robot.layout.dofs.index(joint.dof)
        rotation = slice(x_error + 3, x_error + 6)
        up = next(base.up for base in robot.bases if base.dofs[0] == joint.dof)
        self.limit = float(min(limits[rotation][np.abs(up).argmax()], MAX_ANGLE))
        x_entries = [x_error, x_error + len(robot.layout.dofs)]
        if x_error in robot.integrated and x_error + 1 in robot.integrated:
            x_entries.append(len(robot.plant.A) + robot.integrated.index(x_error))
        quarter_turn = np.zeros((size, size))
        for x_entry in x_entries:
            quarter_turn[x_entry + 1, x_entry] = 1
            quarter_turn[x_entry, x_entry + 1] = -1
        register_tensors(
            self,
            rotation_selection=np.eye(size)[:, rotation],
            up=up,
            up_cross=np.cross(up, np.eye(3)),
            horizontal=np.abs(quarter_turn).sum(0),
            quarter_turn=quarter_turn,
        )

    @override
    def forward(self, observation: Tensor) -> Tensor:
        rotation = observation @ self.rotation_selection
        angle = _compute_norm(rotation)
        real = (angle / 2).cos().clamp(min=1e-9)
        imaginary = rotation * (angle / 2).sin() / angle
        twist = (imaginary * self.up).sum(-1, keepdim=True)
        heading = 2 * (twist / real).atan()
        excess = heading - heading.clamp(-self.limit, self.limit)

        cosine = (excess / 2).cos()
        sine = (excess / 2).sin()
        limited_real = cosine * real + sine * twist
        limited_imaginary = cosine * imaginary - sine * (real * self.up + imaginary @ self.up_cross)
        norm = _compute_norm(limited_imaginary)
        limited_rotation = limited_imaginary * 2 * (norm / limited_real.clamp(min=1e-9)).atan() / norm

        turned = observation + (limited_rotation - rotation) @ self.rotation_selection.T
        turned = turned + (excess.cos() - 1) * observation * self.horizontal
        turned = turned + excess.sin() * (observation @ self.quarter_turn)
        return torch.where(excess.abs() > 0, turned, observation)


def _compute_norm(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1, keepdim=True).clamp(min=1e-18).sqrt()


class TrimPolicy(nn.Module):
    """The constant trim input.

    A servo that integrates its input has its target in act, so the input also brings that to its trim. At the
    trained goal it is there from the start.
    """

    trim: Tensor
    target_gain: Tensor

    def __init__(self, robot: Robot) -> None:
        super().__init__()
        model = robot.model
        target_gain = np.zeros((robot.interface.observation_size, model.nu))
        rate = TARGET_STEP / (robot.dt * (1 + robot.plant.delay_periods) + robot.vary.delay)
        for actuator in np.flatnonzero(model.actuator_dyntype == mujoco.mjtDyn.mjDYN_INTEGRATOR):
            for index in range(model.actuator_ctrlnum[actuator]):
                state = model.actuator_actadr[actuator] + index
                if robot.layout.act_jacobian[state].any():
                    target_gain[
                        2 * len(robot.layout.dofs) + state, model.actuator_ctrladr[actuator] + index
                    ] = rate
        register_tensors(self, trim=robot.trim.ctrl, target_gain=target_gain)

    @override
    def forward(self, observation: Tensor) -> Tensor:
        return self.trim - observation @ self.target_gain


class TrackingPolicy(nn.Module):
    """Maps a saved controller's observation, followed by its state, to the action."""

    limits: Tensor
    coupled_shifts: Tensor
    limited_selection: Tensor
    offsets_to_history: Tensor
    excess_to_offsets: Tensor
    offsets_to_bounded: Tensor
    offsets_to_unbounded: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, robot: Robot, policy: nn.Module, base: nn.Module | None, limits: Array) -> None:
        """Wrap `policy`, whose base action is `base`. `limits` are those of `compute_error_limits`."""
        super().__init__()
        layout = robot.layout
        self.policy = policy
        self.base = base
        self.error_size = len(robot.plant.A)
        self.offset_size = len(layout.offset_inputs)
        self.has_unbounded_inputs = bool(layout.unbounded_inputs)
        self.history_size = robot.interface.state_size - len(robot.integrated)
        size = robot.interface.observation_size
        dof_count = len(layout.dofs)

        self.heading_limiters = nn.ModuleList()
        linear_limits = np.pad(limits, (0, size - dof_count), constant_values=np.inf)
        directions = np.eye(dof_count)
        if not len(robot.ground_motions):
            directions[robot.steady_positions] = robot.steady_directions
        for joint in layout.joints:
            if joint.quaternion is None:
                continue
            first = layout.dofs.index(joint.dof)
            end = first + (6 if joint.kind == "free" else 3)
            linear_limits[end - 3 : end] = np.inf  # the entries of a rotation vector are not independent
            if layout.offset_jacobian[:, first:end].any():
                # Its servos' targets are in another frame than its errors, so they go to the goal directly.
                linear_limits[end - 3 : end] = MAX_SERVO_ROTATION_ERROR
                directions[first:end] = 0
            elif joint.kind == "free":
                self.heading_limiters.append(HeadingLimiter(robot, joint, limits))

        # Moving the goal along a steady direction also moves the joints and actuator states that follow it.
        self.limited = np.flatnonzero(linear_limits < NO_LIMIT).tolist()
        directions = directions[self.limited]
        coupled_shifts = np.zeros((len(directions), size))
        coupled_shifts[:, :dof_count] = directions
        coupled_shifts[:, 2 * dof_count : self.error_size] = directions @ layout.act_jacobian.T
        coupled_shifts[:, self.limited] = 0

        offsets_to_inputs = np.eye(robot.model.nu)[layout.offset_inputs]
        offsets_to_history = np.tile(offsets_to_inputs, self.history_size // robot.model.nu)
        is_unbounded = np.isin(np.arange(robot.model.nu), layout.unbounded_inputs)
        low, high = round_bounds_inward(*robot.input_ranges)
        register_tensors(
            self,
            limits=linear_limits.clip(max=NO_LIMIT),
            coupled_shifts=coupled_shifts,
            limited_selection=np.eye(size)[:, self.limited],
            excess_to_offsets=directions @ layout.offset_jacobian.T,
            offsets_to_bounded=offsets_to_inputs * ~is_unbounded,
            offsets_to_unbounded=offsets_to_inputs * is_unbounded,
            offsets_to_history=np.pad(offsets_to_history, ((0, 0), (size - self.history_size, 0))),
            low=low,
            high=high,
        )

    def limit_error(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the task's observation and the trim offsets, both for the limited goal."""
        state_start = self.error_size + self.offset_size
        observation = rows
        offsets = rows[..., self.error_size : state_start]
        if self.offset_size:
            observation = rows[..., : self.error_size]
            if rows.shape[-1] > state_start:
                observation = torch.cat([observation, rows[..., state_start:]], -1)
        for limiter in self.heading_limiters:
            observation = limiter(observation)
        if self.limited:
            limited = observation.minimum(self.limits).maximum(-self.limits)
            excess = (observation - limited) @ self.limited_selection
            observation = limited - excess @ self.coupled_shifts
            if self.offset_size:
                offsets = offsets + excess @ self.excess_to_offsets
        return observation, offsets

    @override
    def forward(self, rows: Tensor) -> Tensor:
        observation, offsets = self.limit_error(rows)
        if not self.offset_size:
            return self._clip(self.policy(observation))
        if self.history_size:
            observation = observation - offsets @ self.offsets_to_history
        action = self.policy(observation)
        # The policy has clipped its base action around the trained trim, where the bounds are not the same.
        base_action = action if self.base is None else self.base(observation).action
        change = self._clip(base_action + offsets @ self.offsets_to_bounded) - self._clip(base_action)
        return self._clip(action + change) + offsets @ self.offsets_to_unbounded

    def _clip(self, action: Tensor) -> Tensor:
        return action.maximum(self.low).minimum(self.high)


class TrackingMemory(ControllerMemory):
    """`Memory` with conditional integration, which keeps the way to a new goal out of the integrators.

    An error is not integrated while it shrinks faster than integral action alone would shrink it.
    """

    limits: Tensor
    min_errors: Tensor
    velocity_selection: Tensor

    def __init__(self, robot: Robot, memory: Memory, policy: TrackingPolicy, limits: Array) -> None:
        super().__init__()
        self.memory = memory
        self.policy = policy
        self.rate = robot.options.integral_rate
        velocities = [len(robot.layout.dofs) + index for index in robot.integrated]
        register_tensors(
            self,
            limits=limits[robot.integrated].clip(max=NO_LIMIT),
            min_errors=MIN_APPROACH_ERROR * robot.tolerances[robot.integrated],
            velocity_selection=np.eye(policy.error_size)[:, velocities],
        )

    @override
    def forward(
        self, observation: Tensor, state: Tensor, action: Tensor, command: Tensor | None = None
    ) -> Tensor:
        policy = self.policy
        if not self.memory.integrator_count:
            return self.memory.advance(state, state, action, action)
        error = observation[..., : policy.error_size]
        positions = error @ self.memory.selection
        approach_speeds = -positions.sign() * (error @ self.velocity_selection)
        distances = positions.abs()
        distances = torch.where(distances > self.limits, CRUISE_FRACTION * self.limits, distances)
        thresholds = self.rate * distances.maximum(self.min_errors).clamp(max=self.memory.max_error)
        positions = positions.minimum(self.limits).maximum(-self.limits)
        integrands = torch.where(approach_speeds > thresholds, 0 * positions, positions)
        bounded_action = action
        if policy.has_unbounded_inputs:
            offsets = policy.limit_error(torch.cat([observation, state], -1))[1]
            bounded_action = action - offsets @ policy.offsets_to_unbounded
        return self.memory.advance(state, integrands, action, bounded_action)


class TrackingController:
    """What is saved for a robot: `policy` and `memory`. It can also act on a task's observations."""

    def __init__(
        self,
        robot: Robot,
        policy: nn.Module,
        base: nn.Module | None = None,
        gain: Array | None = None,
        is_learned: bool = False,
    ) -> None:
        """Wrap a policy for the trained goal.

        Args:
            robot: The task.
            policy: Maps the task's observations to bounded actions.
            base: The policy's prior, whose output has the base action as `action`.
            gain: That base action's feedback gain if it is linear, shape (nu, observation_size).
            is_learned: Whether `policy` contains a network.
        """
        limits = compute_error_limits(robot, gain, is_learned)
        self.policy = TrackingPolicy(robot, policy, base, limits)
        self.memory = (
            None if robot.memory is None else TrackingMemory(robot, robot.memory, self.policy, limits)
        )
        self._interface = robot.interface.as_deployed()
        self._state: Tensor | None = None

    @torch.no_grad()
    def __call__(self, task_observation: Tensor) -> Tensor:
        """Return the actions (num_envs, nu) for observations of the task, and advance the state."""
        observation, initial_state = map(
            torch.from_numpy, self._interface.split_task_observation(task_observation.numpy())
        )
        state = torch.zeros_like(initial_state) if self._state is None else self._state
        action: Tensor = self.policy(torch.cat([observation, state], -1))
        if self.memory is not None:
            self._state = self.memory(observation, state, action)
        return action

    def reset(self) -> None:
        """Clear the controller's state, before a new batch of episodes."""
        self._state = None
