"""An MJCF model as the task of reaching a pose and holding it."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, override

import mujoco
import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from ctrl_rl.config.reading import Settings, flatten, validate_settings
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.deploy.joints import AXES, Array, JointLayout
from ctrl_rl.dynamics.riccati import LinearQuadratic
from ctrl_rl.errors import InputError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.tasks.backends.mujoco import HostMujocoBackend
from ctrl_rl.tasks.backends.mujoco_base import Data, Measurement
from ctrl_rl.tasks.config import TaskConfig
from ctrl_rl.tasks.mujoco import MujocoTask
from ctrl_rl.tasks.mujoco_model import get_moments
from ctrl_rl.tasks.randomization import check_randomization
from ctrl_rl.tasks.robot import actuators, design, model
from ctrl_rl.tasks.robot.bases import FALL_FIELDS, find_floating_bases, find_ground_motions
from ctrl_rl.tasks.robot.initial_states import InitialStateSampler
from ctrl_rl.tasks.robot.linearization import linearize
from ctrl_rl.tasks.robot.measurement import RobotMeasurement
from ctrl_rl.tasks.robot.memory import Memory
from ctrl_rl.tasks.robot.trim import build_trim_state, find_trim
from ctrl_rl.tasks.robot.tuning import select_problem
from ctrl_rl.tasks.task import Equilibrium
from ctrl_rl.tasks.user_terms import DataFunction, UserTerms

CONTROL_PERIOD = 0.02
WALKING_GROUPS = ("command.", "observation.", "gait.")
TUNED_SETTINGS: dict[str, Settings] = {
    "all": {"evaluation.episodes": 128, "evaluation.final_episodes": 500, "episode_steps": 100},
    # The method's best in experiments/robot-tuning.yaml.
    "ppo": {"ppo.noise_scale": 1.2, "ppo.learning_rate": 2.5e-4, "lqr.trust": 0.1},
    "ddpg": {"steps": 100_000, "envs": 16, "hidden": [64, 64], "ddpg.updates_per_step": 0.25},
}

logger = logging.getLogger("ctrl_rl")


class Robot(MujocoTask):
    """The task of reaching and holding a pose of an MJCF model, with the trim and linear model there.

    The observation is the error from the goal, followed by the controller's state.

    Args:
        xml: The model's file.
        control_period: In seconds, by default 0.02.
        vary: The settings of the group `vary`, such as `{"mass": 0.3}`.
        rewards: Functions whose results, of shape (num_envs,), are added to the reward. Each takes `data`,
            which has qpos, qvel, act, ctrl and `fields` as tensors with a leading axis over envs.
        termination: A function of `data` that returns which envs have failed, besides those that fell.
        fields: The names of other fields of MjData that these functions read.
        **settings: Those of the group `robot`, such as `keyframe`, `pose`, `joints` and `tolerance`.

    Raises:
        InputError: The model cannot be loaded, a setting is invalid, or no input holds the goal.
    """

    memory: Memory | None
    setting_groups = ("vary", "robot", "command")
    unused_settings = dict.fromkeys(
        ("command.max_velocity", "command.max_acceleration"), "it is for command.type velocity"
    )
    tracks_progress = False

    def __init__(
        self,
        xml: PathLike,
        *,
        control_period: float | None = None,
        vary: dict[str, Any] | None = None,
        rewards: Sequence[DataFunction] = (),
        termination: DataFunction | None = None,
        fields: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        self.file = expand_path(xml).resolve()
        self.model_file = self.file
        self.user_terms = UserTerms(rewards, termination, fields)
        if "command" in settings:
            raise InputError("A Robot holds a pose. For a robot that walks, use ctrl_rl.LeggedRobot.")
        period = control_period or CONTROL_PERIOD
        given = {"robot": settings, "vary": vary, "control_period": period}
        config = validate_settings(TaskConfig, flatten(given))
        assert config.control_period is not None
        period = config.control_period
        self.options = config.robot
        self.vary = config.vary
        self.settings: Settings = flatten(config.model_dump(include=set(given)))
        self.defaults = TUNED_SETTINGS | {"all": TUNED_SETTINGS["all"] | self.settings}
        self.model = model.read_model(self.file, period)
        check_randomization(self.model, self.vary, period)
        self.frame_skip = round(period / self.model.opt.timestep)
        self.episode_steps = math.ceil(round(self.options.episode_seconds / period, 9))
        try:
            self._analyze_goal()
        except mujoco.FatalError as error:
            raise InputError(f"MuJoCo cannot simulate {self.file}: {error}") from None
        self._describe_entries()
        self.state_weights = self._compute_state_weights()
        self.input_weights = (2 / (self.input_ranges[1] - self.input_ranges[0])) ** 2
        self._build_interface(period)
        self.fields = tuple(dict.fromkeys(("qfrc_constraint", *(FALL_FIELDS if self.bases else ()), *fields)))
        self._build_episode_rules()

    def __repr__(self) -> str:
        return f"Robot({str(self.file)!r})"

    @property
    def is_standing(self) -> bool:
        """Whether contacts alone support a floating base at the goal."""
        return any(base.is_standing for base in self.bases)

    @cached_property
    def is_stable(self) -> bool:
        """Whether the constant trim input alone returns it to the goal, as position servos do."""
        return bool(np.abs(np.linalg.eigvals(self.plant.A)).max() < 1 - design.NEUTRAL_TOLERANCE)

    @override
    def with_settings(self, settings: Mapping[str, Any]) -> Robot:
        if settings.get("command.type", "pose") != "pose":
            raise InputError("A Robot holds a pose. For a robot that walks, use ctrl_rl.LeggedRobot.")
        changes = {key: value for key, value in settings.items() if not key.startswith(WALKING_GROUPS)}
        if (episode_seconds := changes.pop("episode_seconds", None)) is not None:
            self.with_episode_seconds(episode_seconds)  # raises, with the name of the robot's own setting
        changes["control_period"] = changes.get("control_period") or self.dt
        merged = self.settings | changes
        if merged == self.settings:
            return self
        config = validate_settings(TaskConfig, merged)
        vary = config.vary.model_dump()
        return type(self)(
            self.file,
            control_period=config.control_period,
            vary=vary,
            **vars(self.user_terms),
            **config.robot.model_dump(),
        )

    @override
    def with_control_period(self, seconds: float) -> Robot:
        return self.with_settings({"control_period": seconds})

    def scale_initial_states(self, factor: float) -> Robot:
        """Return the same robot with other initial states.

        Args:
            factor: Multiplies their distance from rest at the goal.
        """
        scaled = copy.copy(self)
        names = ("start_distance", "start_angle", "start_speed", "start_spin")
        scaled.options = self.options.model_copy(
            update={name: factor * getattr(self.options, name) for name in names}
        )
        scaled._build_episode_rules()
        return scaled

    @override
    def get_defining_settings(self) -> Settings | None:
        return self.settings if type(self) is Robot and not self.user_terms else None

    @override
    def get_robot(self) -> Robot:
        return self

    @override
    def observe(self, data: Data) -> Tensor:
        return self._measurement.compute_error(data)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return self.measure_step(data, action, speed).reward

    @override
    def healthy(self, data: Data) -> Tensor:
        return ~self._measurement.detect_failures(data, self.observe(data))

    @override
    def measure_step(self, data: Data, action: Tensor, speed: Tensor) -> Measurement:
        error = self.observe(data)
        reward = self._measurement.compute_reward(error, action)
        has_failed = self._measurement.detect_failures(data, error)
        return self.user_terms.apply(
            Measurement(error, reward, has_failed, self.compute_cost(data, action)), data
        )

    @override
    def detect_jumps(self, previous_observation: Tensor, observation: Tensor) -> Tensor:
        return self._measurement.detect_wraps(previous_observation, observation)

    @override
    def initialize_envs(self, backend: HostMujocoBackend, indices: Array) -> None:
        self._initial_state_sampler.initialize_envs(backend, indices)

    @override
    def get_initial_action(self) -> Array:
        return self.trim.ctrl

    @override
    def find_controlled_dofs(self) -> list[int]:
        return self.layout.dofs

    @override
    def equilibrium(self) -> Equilibrium:
        return self._equilibrium

    def build_problem(
        self, input_weight: float = 1.0, integral_weight: float = 1.0, velocity_weight: float = 1.0
    ) -> LinearQuadratic:
        """Return the linear-quadratic problem for the observation.

        Args:
            input_weight: A factor on the configured cost of the inputs.
            integral_weight: A factor on that of the integrators.
            velocity_weight: A factor on that of the velocities.
        """
        dof_count = len(self.layout.dofs)
        weights = self.state_weights.copy()
        weights[dof_count : 2 * dof_count] *= velocity_weight
        plant, Q = design.ignore_motions(self.plant, np.diag(weights), self.ground_motions)
        integral_weights = integral_weight * self.options.integral_rate**2 * Q.diagonal()[self.integrated]
        plant = design.add_integrators(plant, self.integrated, self.dt)
        if self.options.delay_compensation:
            A, B = design.add_input_history(plant)
        else:
            A = plant.A
            B = plant.steady_B
        Q = block_diag(Q, np.diag(np.pad(integral_weights, (0, len(A) - len(plant.A)))))
        has_neutral_modes = self._uncontrollable_errors or self.is_standing or not integral_weight
        discount = design.DISCOUNT if has_neutral_modes else 0.0
        problem = LinearQuadratic(A, B, Q, np.diag(input_weight * self.input_weights), discount)
        return design.detune(problem, plant, self.vary, self.dt)

    def at_goal(self, observation: Tensor) -> Tensor:
        """Return whether every joint is within its tolerance of the goal, shape (num_envs,).

        Args:
            observation: On the CPU, shape (num_envs, observation_size).
        """
        squared_errors = np.square(observation.numpy()[:, : len(self._tolerance_weights)])
        return torch.from_numpy((squared_errors @ self._tolerance_weights).max(1) <= 1)

    @cached_property
    def _equilibrium(self) -> Equilibrium:
        problem = select_problem(self)
        is_modeled = self.options.delay_compensation or not self.plant.delay_periods
        observe = _identity if is_modeled else None
        return Equilibrium(_identity, self.trim.ctrl, problem, observe, neutral_margin=problem.discount / 2)

    @cached_property
    def _uncontrollable_errors(self) -> list[str]:
        errors = design.list_uncontrollable_errors(self.plant, self.layout.names)
        if len(self.ground_motions):
            logger.warning(
                "This robot stands on the ground. The base action keeps its posture, but does not walk or "
                "drive: it ignores the goal's x, y and yaw."
            )
        elif errors:
            logger.warning(
                "The base action ignores the uncontrollable neutral modes of %s.", ", ".join(errors)
            )
        return errors

    def _analyze_goal(self) -> None:
        """Find the trim, and all that depends on the model there."""
        requested = model.build_requested_state(self.model, self.options)
        joints = model.select_joints(self.model, requested, self.options.joints)
        layout = JointLayout(joints, requested.qpos.tolist(), self.model.nv, requested.act.tolist())
        self.trim = find_trim(self.model, requested, layout, is_exact=bool(self.options.pose))
        layout = replace(layout, goal=self.trim.qpos.tolist(), act_trim=self.trim.act.tolist())
        data = build_trim_state(self.model, self.trim)
        self.layout = actuators.add_trim_terms(self.model, data, layout)
        self.input_ranges = actuators.compute_input_ranges(self.model, data, self.trim.ctrl)
        self.bases = find_floating_bases(self.model, data, layout.dofs)
        self.ground_motions = find_ground_motions(self.model, data, layout, self.bases)
        self.is_actuated = get_moments(self.model, data).any(0)[layout.dofs]
        self.plant = linearize(self.model, self.trim, self.layout, self.frame_skip)
        ages, state_size, input_size = self.plant.B_by_age.shape
        self.model_steps = 2 * (state_size + ages * input_size)
        self.steady_positions, self.steady_directions = design.find_steady_positions(
            self.plant.A, self.plant.steady_B, len(layout.dofs)
        )

    def _build_episode_rules(self) -> None:
        self._measurement = RobotMeasurement(self)
        self._initial_state_sampler = InitialStateSampler(self)

    def _build_interface(self, period: float) -> None:
        options = self.options
        self.integrated = self.steady_positions if options.integral_rate else []
        history_size = self.plant.delay_periods * self.model.nu if options.delay_compensation else 0
        state_size = len(self.integrated) + history_size
        error_size = len(self.plant.A)
        self.observation_size = error_size
        if state_size:
            selection = np.eye(error_size)[:, self.integrated]
            self.memory = Memory(
                selection, history_size, period, options.integral_clip, self.trim.ctrl, self.input_ranges
            )
        low, high = self.input_ranges
        interface = Interface.of_vectors(error_size + state_size + self.command_size, low, high, period)
        self.interface = replace(interface, state_size=state_size, robot=self.layout)

    def _describe_entries(self) -> None:
        options = self.options
        axes = [(joint, axis) for joint in self.layout.joints for axis in AXES[joint.kind]]
        self.is_angle = np.array(["hinge" in joint.kind or axis.startswith(".r") for joint, axis in axes])
        self.owners = [joint.name for joint, _ in axes]
        groups = np.array(
            [f"{is_angle} {name}" for is_angle, name in zip(self.is_angle, self.owners, strict=True)]
        )
        self.tolerances = np.where(
            self.is_angle, options.angle_tolerance or options.tolerance, options.tolerance
        )
        self._tolerance_weights = (groups[:, None] == np.unique(groups)) / self.tolerances[:, None] ** 2
        if not options.joints and (omitted := set(model.get_joints(self.model)) - set(self.owners)):
            logger.info(
                "No actuator acts on %s, which the controller will not see.", ", ".join(sorted(omitted))
            )

    def _compute_state_weights(self) -> Array:
        options = self.options
        joints = {joint.name: joint for joint in self.layout.joints}
        factors = np.ones(len(self.owners))
        for name, values in options.weights.items():
            size = len(AXES[model.find_joint(joints, name, "robot.weights").kind])
            if len(values) not in (1, size):
                raise InputError(f"robot.weights needs 1 or {size} numbers for {name!r}.")
            factors[np.equal(self.owners, name)] = values
        velocities = options.velocity_weight * factors
        return np.concatenate([options.position_weight * factors, velocities, np.zeros(self.model.na)])


def _identity(error: Tensor) -> Tensor:
    return error
