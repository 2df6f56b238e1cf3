"""Runs robot.yaml. Then exports each controller, compiles it, and simulates it in plain MuJoCo."""

import mujoco
import numpy as np
from compiling import compile_controller
from scipy.spatial.transform import Rotation

import ctrl_rl
from ctrl_envs.tumbling import quadrotor
from ctrl_rl.cli.tables import print_table
from ctrl_rl.studies.statistics import compute_mean_and_margin
from publishing import publish_report

FLIGHT_COUNT = 400
CONTROL_STEP_COUNT = 250
SETTLED_STEP_COUNT = 50
SUBSTEP_COUNT = 4
POSITION_TOLERANCE_METERS = 0.05
GRAVITY = 9.81
ROTOR_COUNT = 4
CONTROLLER_STATE_SIZE = 4
OBSERVATION_SIZE = 16
NOTE = (
    f"The fraction of {FLIGHT_COUNT} flights that spend their last second within 5 cm of the goal, with the "
    "compiled C as the only controller. ± is half of Student's 95% interval over seeds, each with its own "
    "initial states."
)


def sample_flight(model_file, generator):
    """Return a model with a random mass, and a random initial state."""
    model = mujoco.MjModel.from_xml_path(str(model_file))
    data = mujoco.MjData(model)
    axis = generator.normal(size=3)
    mass_scale = generator.uniform(0.7, 1.3)
    model.body_mass = mass_scale * model.body_mass
    model.body_inertia = mass_scale * model.body_inertia
    mujoco.mj_setConst(model, data)
    rotation = Rotation.from_rotvec(generator.uniform(0, np.pi) * axis / np.linalg.norm(axis))
    position = model.qpos0[:3] + generator.uniform(-1, 1, 3)
    data.qpos = [*position, *rotation.as_quat(scalar_first=True)]
    data.qvel = generator.uniform(-1, 1, 6) * [1, 1, 1, 5, 5, 5]
    data.act = GRAVITY / ROTOR_COUNT
    return model, data


def reaches_goal(library, model, data):
    state = np.zeros(CONTROLLER_STATE_SIZE, np.float32)
    observation = np.zeros(OBSERVATION_SIZE, np.float32)
    action = np.zeros(ROTOR_COUNT, np.float32)
    library.controller_reset(state.ctypes)
    for step in range(CONTROL_STEP_COUNT):
        if library.controller_observe(
            data.qpos.ctypes, data.qvel.ctypes, None, data.act.ctypes, observation.ctypes
        ):
            return False
        if library.controller_step(state.ctypes, observation.ctypes, action.ctypes):
            return False
        data.ctrl = action
        mujoco.mj_step(model, data, SUBSTEP_COUNT)
        distance = np.linalg.norm(data.qpos[:3] - model.qpos0[:3])
        if step >= CONTROL_STEP_COUNT - SETTLED_STEP_COUNT and distance > POSITION_TOLERANCE_METERS:
            return False
    return True


def measure_success_rate(run, model_file):
    library = compile_controller(run.path)
    generator = np.random.default_rng(run.config.seed)
    return np.mean(
        [reaches_goal(library, *sample_flight(model_file, generator)) for _ in range(FLIGHT_COUNT)]
    )


def main():
    results = ctrl_rl.experiment("experiments/robot.yaml")
    for table in results.tables:
        print_table(table.title, table.rows)
    model_file = quadrotor().file
    success_rates = {
        arm: np.array([measure_success_rate(run, model_file) for run in runs])
        for arm, runs in results.runs.items()
    }
    rows = []
    for arm, rates in success_rates.items():
        mean, margin = map(float, compute_mean_and_margin(rates))
        lead, lead_margin = map(float, compute_mean_and_margin(success_rates["method"] - rates))
        rows.append({"arm": arm, "success": mean, "±": margin, "method's lead": lead, "lead ±": lead_margin})
    publish_report("runs/robot/flights.html", rows, NOTE, [])


if __name__ == "__main__":
    main()
