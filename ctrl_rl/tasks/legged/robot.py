"""An MJCF model as the task of walking at a commanded velocity."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, override

import mujoco
import numpy as np
import torch
from torch import Tensor

from ctrl_rl.config.reading import Settings, flatten, format_unread_setting, validate_settings
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.deploy.legged import LeggedLayout
from ctrl_rl.errors import InputError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.tasks.backends.mujoco_base import Data, Measurement
from ctrl_rl.tasks.config import TaskConfig
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.legged import measurement
from ctrl_rl.tasks.legged.anatomy import find_anatomy, get_actuator_joints
from ctrl_rl.tasks.legged.columns import Columns
from ctrl_rl.tasks.legged.commands import COMMAND_NAMES, VelocityCommands
from ctrl_rl.tasks.legged.gait import REST_PHASE, build_gait
from ctrl_rl.tasks.legged.memory import REFERENCE_SIZE, GaitCoordinates, GaitMemory
from ctrl_rl.tasks.legged.monitor import GaitMonitor
from ctrl_rl.tasks.legged.servos import compute_joint_inertias, install_servos
from ctrl_rl.tasks.legged.training_model import make_training_model
from ctrl_rl.tasks.mujoco import MujocoTask
from ctrl_rl.tasks.mujoco_model import get_actuator_name
from ctrl_rl.tasks.periodic import PeriodicProblem
from ctrl_rl.tasks.randomization import check_randomization
from ctrl_rl.tasks.robot.config import RobotConfig
from ctrl_rl.tasks.robot.model import build_requested_state, get_joints, read_model
from ctrl_rl.tasks.transitions import Transitions
from ctrl_rl.tasks.user_terms import DataFunction, UserTerms

CONTROL_PERIOD = 0.02
DEFAULT_SETTINGS: Settings = {
    "robot.episode_seconds": 10.0,
    "vary.mass": 0.2,
    "vary.friction": 0.4,
    "vary.delay": 0.02,
}
USED_ROBOT_SETTINGS = ("robot.keyframe", "robot.pose", "robot.episode_seconds")
TUNED_SETTINGS: dict[str, Settings] = {
    "all": {
        "envs": 256,
        "hidden": [128, 128],
        "gamma": 0.97,
        "episode_steps": 250,
        "compile": False,
        "hjb.enabled": False,
        "evaluation.episodes": 32,
        "evaluation.final_episodes": 64,
    },
    "ppo": {
        "steps": 200_000,
        "evaluation.every": 200_000,
        "ppo.horizon": 24,
        "ppo.minibatch": 1024,
        "ppo.epochs": 4,
        "ppo.noise_scale": 0.06,
        "ppo.learning_rate": 2e-4,
        "ppo.critic_warmup": 4,
    },
    "ddpg": {
        "envs": 64,
        "steps": 100_000,
        "evaluation.every": 50_000,
        "ddpg.updates_per_step": 1 / 32,
        "ddpg.warmup_steps": 10_000,
        "ddpg.warmup_noise_scale": 0.06,
        "ddpg.noise_scale": 0.06,
        "ddpg.learning_rate": 1e-4,
        "ddpg.return_steps": 3,
        "ddpg.residual_penalty": 1.0,
    },
}
PROPRIOCEPTIVE_PPO_STEPS = 400_000
MIN_FULL_SPEED_LEG_LENGTH = 0.2
"""In m. The default speeds of a robot with shorter legs are lower in proportion."""
MEAN_COMMAND_SECONDS = 4.0
INITIAL_JOINT_NOISE = 0.05
"""In radians."""
INITIAL_CLEARANCE = 0.03
"""Of the feet above the floor, in leg lengths."""
COST_SCALE = 2.0
"""The cost ‖y‖² at which the reward is 1/2."""


class LeggedRobot(MujocoTask):
    """The task of walking at a commanded velocity, for an MJCF model with a free base, legs and a floor.

    The feet, the stance, the gait and the cost are found from the model.

    Args:
        xml: The scene's file.
        rewards: Functions whose results, of shape (num_envs,), are added to the reward, which is between 0
            and 1. Each takes `data`, which has qpos, qvel, ctrl, actuator_force, geom_xpos, command and
            `fields` as tensors with a leading axis over envs.
        termination: A function of `data` that returns which envs have failed, besides those that fell.
        fields: The names of other fields of MjData that these functions read.
        **settings: `control_period` and the groups `command`, `observation`, `gait` and `vary` as dicts, and
            `keyframe`, `pose` and `episode_seconds` of the group `robot`.

    Raises:
        InputError: The model cannot be loaded or cannot walk, or a setting is invalid.
    """

    memory: GaitMemory
    command_sampler: VelocityCommands
    setting_groups = ("vary", "robot", "command", "observation", "gait")
    unused_settings = {
        f"robot.{name}": "it is for command.type pose"
        for name in RobotConfig.model_fields
        if f"robot.{name}" not in USED_ROBOT_SETTINGS
    }
    tracks_progress = False
    evaluation_envs = 256

    def __init__(
        self,
        xml: PathLike,
        *,
        rewards: Sequence[DataFunction] = (),
        termination: DataFunction | None = None,
        fields: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        self.file = expand_path(xml).resolve()
        self.model_file = self.file
        self.user_terms = UserTerms(rewards, termination, fields)
        self.fields = tuple(dict.fromkeys((*measurement.FIELDS, *fields)))
        given = {
            f"robot.{name}" if name in RobotConfig.model_fields else name: value
            for name, value in settings.items()
        }
        given = flatten(given)
        if unused := given.keys() & self.unused_settings.keys():
            raise InputError(format_unread_setting(min(unused), self.unused_settings[min(unused)]))
        merged = DEFAULT_SETTINGS | given | {"command.type": "velocity"}
        merged["control_period"] = merged.get("control_period") or CONTROL_PERIOD
        self.config = validate_settings(TaskConfig, merged)
        period = self.config.control_period
        assert period is not None
        self.model = read_model(self.file, period)
        self.frame_skip = round(period / self.model.opt.timestep)
        self.episode_steps = math.ceil(round(self.config.robot.episode_seconds / period, 9))
        try:
            self._analyze_model(period)
        except mujoco.FatalError as error:
            raise InputError(f"MuJoCo cannot simulate {self.file}: {error}") from None
        self.config = validate_settings(TaskConfig, {"vary.push": self.anatomy.profile.push} | merged)
        self.vary = self.config.vary
        check_randomization(self.model, self.vary, period)
        stored = flatten(self.config.model_dump(include={*self.setting_groups, "control_period"}))
        self.settings: Settings = {key: stored[key] for key in stored if key not in self.unused_settings}
        self.defaults = TUNED_SETTINGS | {"all": TUNED_SETTINGS["all"] | self.settings}
        if self.layout.is_proprioceptive:
            self.defaults["ppo"] = TUNED_SETTINGS["ppo"] | {"steps": PROPRIOCEPTIVE_PPO_STEPS}

    def __repr__(self) -> str:
        return f"LeggedRobot({str(self.file)!r})"

    @override
    def with_settings(self, settings: Mapping[str, Any]) -> LeggedRobot:
        changes = {
            key: value
            for key, value in settings.items()
            if value is not None and key not in self.unused_settings
        }
        if changes.get("command.type", "velocity") != "velocity":
            raise InputError("A LeggedRobot has command.type velocity. To hold a pose, use ctrl_rl.Robot.")
        if (episode_seconds := changes.pop("episode_seconds", None)) is not None:
            self.with_episode_seconds(episode_seconds)  # raises, with the name of the robot's own setting
        if self.settings | changes == self.settings:
            return self
        return type(self)(self.file, **vars(self.user_terms), **self.settings | changes)

    @override
    def with_control_period(self, seconds: float) -> LeggedRobot:
        return self.with_settings({"control_period": seconds})

    @override
    def get_defining_settings(self) -> Settings | None:
        return self.settings if type(self) is LeggedRobot and not self.user_terms else None

    @override
    def make_episode_monitor(self) -> GaitMonitor:
        return GaitMonitor(self)

    @override
    def get_training_task(self) -> LeggedRobot:
        task = copy.copy(self)
        task.model = self._training_model
        task.command_sampler = copy.copy(self.command_sampler)
        task.frame_skip = round(self.dt / task.model.opt.timestep)
        return task

    @override
    def observe(self, data: Data) -> Tensor:
        return self._get_measurement(data.qpos.device).observe(data)

    @override
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        return self.measure_step(data, action, speed).reward

    @override
    def measure_step(self, data: Data, action: Tensor, speed: Tensor) -> Measurement:
        gait_measurement = self._get_measurement(data.qpos.device)
        measured = gait_measurement.observe(data)
        targets = data.next_controller_state[:, -len(self.layout.joint_names) :]
        residuals = gait_measurement.compute_residuals(data.observation, targets, measured)
        reward = 1 / (1 + residuals.square().sum(-1) / COST_SCALE)
        return self.user_terms.apply(
            Measurement(measured, reward, gait_measurement.detect_falls(measured)), data
        )

    @override
    def starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        qpos = np.tile(self.anatomy.qpos, (count, 1))
        noise_shape = (count, len(self.layout.joint_qpos))
        qpos[:, self.layout.joint_qpos] += random.uniform(
            -INITIAL_JOINT_NOISE, INITIAL_JOINT_NOISE, noise_shape
        )
        qpos[:, self.anatomy.base_qpos + 2] += INITIAL_CLEARANCE * self.anatomy.leg_length
        return qpos, np.zeros((count, self.model.nv))

    @override
    def get_initial_action(self) -> Array:
        return self.servos.stance_ctrl

    @override
    def get_periodic_problem(self) -> PeriodicProblem:
        coordinates = GaitCoordinates(
            self.columns, self.gait, self.max_velocity, self.layout.is_proprioceptive
        )
        profile = self.anatomy.profile
        stride_steps = self.gait.stride_steps
        initial_gains = np.zeros((stride_steps + 1, len(self._output_map), coordinates.size))
        initial_gains[..., -4:] = self.gait.feedforward * [*self.max_velocity, 1]
        gait_measurement = self._get_measurement(torch.device("cpu"))

        def compute_residuals(batch: Transitions) -> Tensor:
            targets = batch.next_observation[..., self.columns.previous_targets]
            return gait_measurement.compute_residuals(batch.observation, targets, batch.next_observation)

        return PeriodicProblem(
            coordinates=coordinates,
            next_phases=np.array([REST_PHASE, *range(2, stride_steps + 1), 1]),
            reference_size=REFERENCE_SIZE,
            trim=self.servos.stance_ctrl,
            output_map=self._output_map,
            initial_gains=initial_gains,
            discount=profile.discount,
            noise_scale=profile.noise_scale,
            max_feedback=profile.max_feedback,
            compute_residuals=compute_residuals,
        )

    def _get_measurement(self, device: torch.device) -> measurement.GaitMeasurement:
        if device not in self._measurements:
            self._measurements[device] = copy.deepcopy(self._measurements[torch.device("cpu")]).to(device)
        return self._measurements[device]

    def _analyze_model(self, period: float) -> None:
        model = self.model
        config = self.config
        data = build_requested_state(model, config.robot)
        self.anatomy = anatomy = find_anatomy(model, data)
        self.servos = install_servos(model, data, anatomy)
        self.gait = build_gait(model, data, anatomy, config.gait, period)
        frequencies = np.sqrt(self.servos.stiffness / compute_joint_inertias(model, data))
        self._training_model = make_training_model(model, anatomy, frequencies, period)
        self.max_velocity = np.array(config.command.max_velocity or self._choose_max_velocity())
        self.command_sampler = VelocityCommands(self.max_velocity.tolist(), MEAN_COMMAND_SECONDS / period)
        self.layout = self._build_layout()
        self.columns = Columns.build(len(self.layout.joint_names), len(anatomy.legs))
        self._output_map = np.diag(self.servos.ctrl_per_position)[anatomy.leg_actuators]
        self.memory = GaitMemory(
            self.columns,
            self.gait,
            self.servos.stance_ctrl,
            self._output_map,
            max_target_step=config.gait.max_action_rate * period,
            max_reference_steps=config.command.max_acceleration * self.max_velocity * period,
            control_period=period,
            is_proprioceptive=self.layout.is_proprioceptive,
        )
        gait_measurement = measurement.GaitMeasurement(
            model, data, anatomy, self.gait, self.layout, self.columns
        )
        self.force_factors = gait_measurement.force_factors.numpy()
        self._measurements = {torch.device("cpu"): gait_measurement}
        self.observation_size = self.columns.phase.start
        self.interface = replace(
            Interface.of_vectors(self.columns.command.stop, self.servos.low, self.servos.high, period),
            state_size=self.columns.command.start - self.columns.phase.start,
            privileged_size=self.observation_size - len(self.layout.names),
            command_names=list(COMMAND_NAMES),
            command_low=(-self.max_velocity).tolist(),
            command_high=self.max_velocity.tolist(),
            legged=self.layout,
        )

    def _choose_max_velocity(self) -> list[float]:
        forward, left, yaw_rate = self.anatomy.profile.max_velocity
        factor = min(1.0, self.anatomy.leg_length / MIN_FULL_SPEED_LEG_LENGTH)
        return [factor * forward, factor * left, yaw_rate]

    def _build_layout(self) -> LeggedLayout:
        model = self.model
        joints = get_actuator_joints(model)[self.anatomy.leg_actuators]
        joint_names = list(get_joints(model))
        return LeggedLayout(
            joint_names=[joint_names[joint] for joint in joints],
            joint_qpos=model.jnt_qposadr[joints].tolist(),
            joint_dofs=model.jnt_dofadr[joints].tolist(),
            actuator_names=[get_actuator_name(model, actuator) for actuator in range(model.nactuator)],
            base_qpos=self.anatomy.base_qpos,
            base_dof=self.anatomy.base_dof,
            stance=self.anatomy.qpos.tolist(),
            qvel_size=int(model.nv),
            is_proprioceptive=self.config.observation.type == "proprioceptive",
            stride_steps=self.gait.stride_steps,
            max_action_rate=self.config.gait.max_action_rate,
            pd_servos=self.servos.pd_servos,
        )
