"""Tasks on MuJoCo. A subclass writes its observation, reward and termination once, for both backends."""

import copy
import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any, override

import mujoco
import numpy as np
from mujoco.batch import Batch
from torch import Tensor

from ctrl_rl.deploy.interface import Interface
from ctrl_rl.dynamics.linearization import compute_jacobian
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.backends.base import Backend
from ctrl_rl.tasks.backends.mujoco import HostMujocoBackend
from ctrl_rl.tasks.backends.mujoco_base import Data as Data
from ctrl_rl.tasks.backends.mujoco_base import Measurement
from ctrl_rl.tasks.config import VaryConfig
from ctrl_rl.tasks.env_batch import Array, DeviceBatch, EnvBatch, HostBatch
from ctrl_rl.tasks.mujoco_model import find_actuated_tree_dofs
from ctrl_rl.tasks.randomization import check_randomization
from ctrl_rl.tasks.task import Task


def switch_off_logs_and_timers() -> None:
    """Disable MuJoCo's log and its profiling timers. Both are settings of the whole process."""
    # Divergence is counted in the run's metrics, not in a MUJOCO_LOG.TXT in the working directory.
    log = mujoco.MjLogConfig.get()
    log.logto_file = False
    log.logto_console = False
    log.set()
    # The bindings time every stage, which takes a fifth of a small model's step. The one way to stop that
    # clears all callbacks, so a user's own must be absent.
    if not any(getattr(mujoco, name)() for name in dir(mujoco) if name.startswith("get_mjcb_")):
        mujoco.mj_resetCallbacks()


def load_model(xml: str) -> mujoco.MjModel:
    """Return the model whose file name among Gymnasium's models, or whose absolute path, is `xml`."""
    switch_off_logs_and_timers()
    with warnings.catch_warnings(action="ignore"):  # Gymnasium's models use deprecated attributes
        return mujoco.MjModel.from_xml_path(str(files("gymnasium") / "envs/mujoco/assets" / xml))


class MujocoTask(Task):
    """A task whose action is a MuJoCo model's ctrl.

    A subclass sets the attributes without a default, and implements `observe` and `reward`. Methods that take
    `data` must use torch operations alone, and read no value back, so that they also run on Warp. `data` has
    qpos, qvel, act, ctrl, `fields` and `command`, each with a leading axis over envs.
    """

    xml: str
    """The argument of `load_model`."""
    frame_skip: int
    """Timesteps per control period."""
    observation_size: int
    """The size of the result of `observe`."""
    reset_noise: float
    """The default initial qpos and qvel are uniform within this distance of qpos0 and of zero."""
    normal_velocity_noise = False
    """Whether the initial qvel is instead normal, with `reset_noise` as its standard deviation."""
    episode_steps: int = 1000
    fields: tuple[str, ...] = ()
    """The other fields of MjData that the task reads."""
    exploring_starts: Callable[[np.random.Generator, int], tuple[Array, Array]] | None = None
    """Like `starts`, for the fraction of training episodes that the setting `exploring_starts` gives."""
    tracks_progress = True
    """Whether `reward` reads `speed`. If not, `progress` is never called, and `speed` is zero."""
    setting_groups: tuple[str, ...] = ("vary",)
    device_simulator = "warp"

    def __init__(self) -> None:
        self.model = load_model(self.xml)
        self._set_interface()

    @abstractmethod
    def observe(self, data: Data) -> Tensor:
        """Return the observation without noise or command, shape (num_envs, observation_size).

        Args:
            data: The fields of MjData, with a leading axis over envs.
        """

    @abstractmethod
    def reward(self, data: Data, action: Tensor, speed: Tensor) -> Tensor:
        """Return the reward of a step, shape (num_envs,).

        Args:
            data: The state after the step.
            action: The step's action before any delay, shape (num_envs, nu).
            speed: The mean rate of `progress` over the step, per second, shape (num_envs,).
        """

    def progress(self, data: Data) -> Tensor:
        """Return the distance that each env has traveled, shape (num_envs,).

        Args:
            data: The fields of MjData, with a leading axis over envs.
        """
        return data.qpos[:, 0]  # type: ignore[no-any-return]

    def healthy(self, data: Data) -> Tensor | None:
        """Return False for the envs in a terminal state, or None if only the time limit ends an episode.

        Args:
            data: The fields of MjData, with a leading axis over envs.
        """
        return None

    def compute_cost(self, data: Data, action: Tensor) -> Tensor | None:
        """Return the constraint cost of a step, shape (num_envs,), or None for a task without constraints.

        Args:
            data: The fields of MjData, with a leading axis over envs.
            action: The step's action before any delay, shape (num_envs, nu).
        """
        return None

    def starts(self, random: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Return qpos (count, nq) and qvel (count, nv) for new episodes.

        Args:
            random: The generator to draw from.
            count: Number of initial states.
        """
        noise = self.reset_noise
        qpos = self.model.qpos0 + random.uniform(-noise, noise, (count, self.model.nq))
        if self.normal_velocity_noise:
            return qpos, random.normal(0, noise, (count, self.model.nv))
        return qpos, random.uniform(-noise, noise, (count, self.model.nv))

    def measure_step(self, data: Data, action: Tensor, speed: Tensor) -> Measurement:
        """Return a step's results. Override it to compute common terms once.

        Args:
            data: The fields of MjData, with a leading axis over envs.
            action: The step's action before any delay, shape (num_envs, nu).
            speed: The mean rate of `progress` over the step, per second, shape (num_envs,).
        """
        healthy = self.healthy(data)
        return Measurement(
            self.observe(data),
            self.reward(data, action, speed),
            None if healthy is None else ~healthy,
            self.compute_cost(data, action),
        )

    def detect_jumps(self, previous_observation: Tensor, observation: Tensor) -> Tensor | None:
        """Return the envs whose observation is discontinuous in a step, or None if it never is.

        Args:
            previous_observation: Before the step, shape (num_envs, observation_size).
            observation: After the step, with the same shape.
        """
        return None

    def initialize_envs(self, backend: HostMujocoBackend, indices: Array) -> None:
        """Randomize the envs at `indices`, put them in initial states, and run forward dynamics on them.

        Args:
            backend: The host simulation that holds the envs.
            indices: The envs to initialize, shape (count,).
        """
        random = backend.batch.random
        qpos = np.empty((len(indices), self.model.nq))
        qvel = np.empty((len(indices), self.model.nv))
        qpos[:], qvel[:] = self.starts(random, len(indices))
        if backend.exploring_fraction and self.exploring_starts is not None:
            is_exploring = random.random(len(indices)) < backend.exploring_fraction
            qpos[is_exploring], qvel[is_exploring] = self.exploring_starts(random, int(is_exploring.sum()))
        # After the states, so that a seed gives the same first episodes under any randomization.
        if backend.has_factors or self.vary.delay:
            backend.randomize_envs(indices)
        backend.clear_envs(indices)
        backend.arrays.qpos[indices] = qpos
        backend.arrays.qvel[indices] = qvel
        backend.simulation.forward(indices)

    def get_initial_action(self) -> Array:
        """Return the ctrl that applies until an episode's first delayed action arrives, shape (nu,)."""
        return np.zeros(self.model.nu)

    def find_controlled_dofs(self) -> list[int]:
        """Return the dofs that `vary.push` acts on. `vary.mass` scales the body trees that contain them."""
        data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, data)
        return [int(dof) for dof in np.flatnonzero(find_actuated_tree_dofs(self.model, data))]

    @override
    def make_backend(self, batch: EnvBatch) -> Backend[Any]:
        if isinstance(batch, HostBatch):
            return HostMujocoBackend(self, batch)
        from ctrl_rl.tasks.backends.warp import WarpBackend  # an optional dependency

        assert isinstance(batch, DeviceBatch)
        return WarpBackend(self, batch)

    @override
    def get_render_model(self) -> mujoco.MjModel:
        return self.model

    @override
    def with_settings(self, settings: Mapping[str, Any]) -> Task:
        task = super().with_settings(settings)
        changes = {
            name.removeprefix("vary."): value for name, value in settings.items() if name.startswith("vary.")
        }
        vary = VaryConfig(**self.vary.model_dump() | changes)
        check_randomization(self.model, vary, task.dt)
        if vary == self.vary:
            return task
        task = copy.copy(task)
        task.vary = vary
        # As defaults, they reach the config.yaml of a run that is given this object.
        vary_settings = {f"vary.{name}": size for name, size in vary}
        task.defaults = {**task.defaults, "all": {**task.defaults.get("all", {}), **vary_settings}}
        return task

    @override
    def with_control_period(self, seconds: float) -> MujocoTask:
        timestep = self.model.opt.timestep
        task = copy.copy(self)
        task.frame_skip = round(seconds / timestep)
        if not math.isclose(task.frame_skip * timestep, seconds):
            raise InputError(f"control_period {seconds} is no multiple of the model's timestep, {timestep}.")
        task.episode_steps = math.ceil(self.episode_steps * self.frame_skip / task.frame_skip)
        task._set_interface()
        return task

    def linearize(self, qpos: Array, joints: Sequence[int]) -> tuple[Array, Array]:
        """Return A and B of one control period, about rest at `qpos` with zero input.

        They are central differences of the real step, since MuJoCo's own routine refuses the RK4 integrator.

        Args:
            qpos: The pose, shape (nq,).
            joints: Indices of slide and hinge joints. The state is their positions, then their velocities.
        """
        joints = list(joints)
        state_size = 2 * len(joints)

        def compute_next_states(offsets: Array) -> Array:
            position_offsets, velocities, inputs = np.split(offsets, [len(joints), state_size], axis=1)
            simulation = Batch(self.model, len(offsets), 1)
            simulation.qpos = qpos
            simulation.qpos[:, joints] += position_offsets
            simulation.qvel[:, joints] = velocities
            simulation.ctrl = inputs
            simulation.step(nstep=self.frame_skip)
            self.model_steps += len(offsets)
            return np.hstack([simulation.qpos[:, joints], simulation.qvel[:, joints]])

        jacobian = compute_jacobian(compute_next_states, state_size + self.model.nu)
        return jacobian[:, :state_size], jacobian[:, state_size:]

    def _set_interface(self) -> None:
        low, high = self.model.actuator_ctrlrange.T
        period = self.model.opt.timestep * self.frame_skip
        self.interface = Interface.of_vectors(self.observation_size + self.command_size, low, high, period)
