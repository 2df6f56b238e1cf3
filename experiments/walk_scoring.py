"""Scores a walking controller in plain MuJoCo, through its compiled C.

Nothing here uses the package's task, backend or metrics. The model is the user's file, unchanged.
"""

import copy
from collections import deque
from typing import NamedTuple

import mujoco
import numpy as np
from compiling import compile_controller

import ctrl_rl

EPISODE_SECONDS = 10.0
SETTLING_SECONDS = 1.0
MASS_VARIATION = 0.2
FRICTION_VARIATION = 0.4
MAX_DELAY_SECONDS = 0.02
MEAN_PUSH_INTERVAL_SECONDS = 2.0
MAX_TILT = 0.8
MIN_HEIGHT_FRACTION = 0.55
NOTE = (
    f"Episodes of {EPISODE_SECONDS:g} s in plain MuJoCo, with the compiled C as the only controller, each "
    "with a constant command that is uniform within the limits. Errors are RMS values of the velocity's mean "
    f"over a stride, less the command, after the first {SETTLING_SECONDS:g} s, in the episodes without a "
    f"fall. Disturbed episodes have ±{MASS_VARIATION:.0%} mass, ±{FRICTION_VARIATION:.0%} friction, up to "
    f"{1000 * MAX_DELAY_SECONDS:g} ms of delay, and a horizontal push at the speed of the run's vary.push "
    f"about every {MEAN_PUSH_INTERVAL_SECONDS:g} s."
)


class CompiledController:
    """The C of a finished run, behind ctypes."""

    def __init__(self, run_directory):
        self.interface = ctrl_rl.Controller.load(run_directory).interface
        self.library = compile_controller(run_directory)
        self.state = np.zeros(self.interface.state_size + self.interface.command_size, np.float32)
        self.observation = np.zeros(len(self.interface.legged.names), np.float32)

    def reset(self):
        self.library.controller_reset(self.state.ctypes)

    def compute_action(self, data, command):
        library = self.library
        action = np.zeros(self.interface.action_size, np.float32)
        statuses = [
            library.controller_set_command(self.state.ctypes, np.array(command, np.float32).ctypes),
            library.controller_observe(
                data.qpos.ctypes, data.qvel.ctypes, None, None, self.observation.ctypes
            ),
            library.controller_step(self.state.ctypes, self.observation.ctypes, action.ctypes),
        ]
        if any(statuses):
            raise RuntimeError(f"The controller returned the statuses {statuses} at {data.time:g} s.")
        return action


class Simulation:
    """One episode of a robot that starts at rest in its stance.

    Args:
        model: It is copied.
        controller: A CompiledController, which is reset.
        random: If given, this generator draws the mass, the friction, the delay and the pushes.
        push_speed: The change of the base's velocity in a push, in m/s.
    """

    def __init__(self, model, controller, random=None, push_speed=0.0):
        self.model = model = copy.copy(model)
        self.data = mujoco.MjData(model)
        self.controller = controller
        self.layout = controller.interface.legged
        self.period = controller.interface.control_period
        self.random = random
        self.push_speed = push_speed
        self.substep_count = int(np.ceil(round(self.period / model.opt.timestep, 6)))
        model.opt.timestep = self.period / self.substep_count
        self.delay_steps = 0
        if random is not None:
            self._randomize_model()
        self.data.qpos = self.layout.stance
        mujoco.mj_forward(model, self.data)
        self.base = self.data.body(model.dof_bodyid[self.layout.base_dof])
        self.stance_rotation = self.base.xmat.reshape(3, 3).copy()
        self.stance_height = self.base.xpos[2]
        self.delayed_actions = deque()
        self.pointers = [array.ctypes for array in (self.data.qpos, self.data.qvel, self.data.ctrl)]
        controller.reset()

    def _randomize_model(self):
        model = self.model
        mass_factor = 1 + self.random.uniform(-MASS_VARIATION, MASS_VARIATION)
        model.body_mass *= mass_factor
        model.body_inertia *= mass_factor
        friction_factor = 1 + self.random.uniform(-FRICTION_VARIATION, FRICTION_VARIATION)
        model.geom_friction *= friction_factor
        model.pair_friction *= friction_factor
        mujoco.mj_setConst(model, self.data)
        self.delay_steps = self.random.integers(round(MAX_DELAY_SECONDS / model.opt.timestep), endpoint=True)

    def step(self, command):
        """Advance one control period, and return the base's forward speed, sideways speed and yaw rate."""
        if self.random is not None and self.random.random() < self.period / MEAN_PUSH_INTERVAL_SECONDS:
            angle = self.random.uniform(0, 2 * np.pi)
            planar_dofs = slice(self.layout.base_dof, self.layout.base_dof + 2)
            self.data.qvel[planar_dofs] += self.push_speed * np.array([np.cos(angle), np.sin(angle)])
        action = self.controller.compute_action(self.data, command).ctypes
        position, heading = self._get_planar_pose()
        self.delayed_actions.extend(
            [action] * (self.substep_count + self.delay_steps - len(self.delayed_actions))
        )
        for _ in range(self.substep_count):
            self.controller.library.controller_compute_ctrl(self.delayed_actions.popleft(), *self.pointers)
            mujoco.mj_step(self.model, self.data)
        mujoco.mj_kinematics(self.model, self.data)
        next_position, next_heading = self._get_planar_pose()
        turn = np.angle(next_heading / heading)
        displacement = (next_position - position) / (heading * np.exp(0.5j * turn))
        return np.array([displacement.real, displacement.imag, turn]) / self.period

    def _get_planar_pose(self):
        """Return the base's position and the direction of its x axis as complex numbers."""
        direction = complex(self.base.xmat[0], self.base.xmat[3])
        return complex(*self.base.xpos[:2]), direction / abs(direction)

    def has_fallen(self):
        is_tilted = self.base.xmat[6:] @ self.stance_rotation[2] < np.cos(MAX_TILT)
        return is_tilted or self.base.xpos[2] < MIN_HEIGHT_FRACTION * self.stance_height


class Score(NamedTuple):
    velocity_error: float
    yaw_rate_error: float
    fall_rate: float


def measure_errors(simulation, command):
    """Return the mean squared error of each entry of `command` over an episode, or None after a fall."""
    errors = []
    for _ in range(round(EPISODE_SECONDS / simulation.period)):
        errors.append(simulation.step(command) - command)
        if simulation.has_fallen():
            return None
    settled_errors = np.array(errors[round(SETTLING_SECONDS / simulation.period) :])
    strides = np.lib.stride_tricks.sliding_window_view(settled_errors, simulation.layout.stride_steps, axis=0)
    return np.square(strides.mean(-1)).mean(0)


def score_controller(model, controller, episode_count, seed, push_speed=None):
    """Score disturbed episodes if `push_speed` is given, and nominal ones otherwise."""
    random = np.random.default_rng(seed)
    disturbance = () if push_speed is None else (random, push_speed)
    interface = controller.interface
    commands = random.uniform(interface.command_low, interface.command_high, (episode_count, 3))
    episodes = [measure_errors(Simulation(model, controller, *disturbance), command) for command in commands]
    survivors = [errors for errors in episodes if errors is not None]
    forward, left, yaw_rate = np.mean(survivors, 0) if survivors else np.full(3, np.nan)
    return Score(float(np.sqrt(forward + left)), float(np.sqrt(yaw_rate)), 1 - len(survivors) / episode_count)
