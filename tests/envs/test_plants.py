import math

import mujoco
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import AcrobotEnv
from scipy.spatial.transform import Rotation

from ctrl_envs import exact, quadrotor, swingup
from ctrl_envs.mismatched_cartpole import MismatchedCartpole
from ctrl_envs.payload import PayloadQuadrotor
from ctrl_envs.pendulum import cfvi_pendulum
from ctrl_rl.dynamics.generator import apply_generator
from ctrl_rl.dynamics.integrate import advance
from ctrl_rl.tasks.registry import make_task

SOLVED = ["double-integrator", "scalar-cubic", "nevistic-primbs", "vamvoudakis-lewis", "vrabie-lewis"]
SOLVED += ["stochastic-lq", "converse-3", "converse-12"]


def sample_states_and_inputs(system, count=8):
    random = np.random.default_rng(0)
    inputs = random.uniform(*system.input_bounds, (count, system.input_size))
    return system.sample_domain(count, random).double(), torch.tensor(inputs)


@pytest.mark.parametrize("name", SOLVED)
def test_the_exact_solutions_solve_the_hjb_equation(name):
    system = make_task(name).system
    x = system.sample_domain(50, np.random.default_rng(0)).double()
    u = system.exact_policy(x).requires_grad_()
    noise = None if system.diffusion is None else torch.tensor(system.diffusion)
    value, derivative = apply_generator(system.exact_cost_to_go, x, system.dynamics(x, u), noise)
    residual = system.cost_rate(x, u) + derivative - system.discount_rate * value
    assert residual.abs().max() < 1e-10 and value.min() > 0
    assert torch.autograd.grad(residual.sum(), u)[0].abs().max() < 1e-10


def test_the_converse_family_is_drawn_in_its_stated_order():
    small = exact.converse(2)
    x = torch.full((2,), 0.5).double()
    found = [small.exact_cost_to_go(x), *small.dynamics(x, torch.zeros(1).double()), *small.exact_policy(x)]
    assert found == pytest.approx([0.575193, 0.944917, -0.131146, 1.208707], abs=1e-6)
    assert exact.converse(6).exact_cost_to_go(x.repeat(3)) == pytest.approx(1.812378, abs=1e-6)


def test_the_pendulum_has_the_input_cost_and_greedy_law_of_cfvi():
    cost = cfvi_pendulum().input_cost
    beta = 12.5 / math.pi
    a = 2.501
    u = torch.linspace(-2.5, 2.5, 21).double()
    torch.testing.assert_close(
        cost(u[:, None]), -2 * beta * a / math.pi * (math.pi * u / (2 * a)).cos().log()
    )
    torch.testing.assert_close(
        cost.compute_minimizer(9 * u[:, None])[:, 0], -2 * a / math.pi * (9 * u / beta).atan()
    )


def test_the_acrobot_is_that_of_gymnasium(monkeypatch):
    monkeypatch.setattr(swingup, "GRAVITY", 9.8)
    system = swingup.acrobot()
    for x, u in zip(*sample_states_and_inputs(system), strict=True):
        expected = AcrobotEnv()._dsdt(np.array([x[0] + math.pi, *x[1:], *u]))
        np.testing.assert_allclose(system.dynamics(x, u), expected[:4], atol=1e-9)


def test_the_mujoco_cartpole_is_the_system_but_for_its_masses_and_friction():
    model = MismatchedCartpole().model
    system = swingup.cartpole()
    model.dof_damping[:] = model.dof_frictionloss[:] = 0
    data = mujoco.MjData(model)
    for x, u in zip(*sample_states_and_inputs(system), strict=True):
        data.qpos = x[:2]
        data.qvel = x[2:]
        data.ctrl = u
        mujoco.mj_forward(model, data)
        np.testing.assert_allclose(data.qacc, system.dynamics(x, u / 1.3)[2:], rtol=0.01, atol=0.05)


def test_without_its_payload_and_wind_the_mujoco_quadrotor_is_the_system():
    task = PayloadQuadrotor()
    model = task.model
    model.opt.viscosity = 0
    model.opt.integrator = mujoco.mjtIntegrator.mjINT_RK4
    model.body_mass[1] = quadrotor.MASS
    model.body_ipos[1] = 0
    model.body_inertia[1] = quadrotor.INERTIA
    mujoco.mj_setConst(model, mujoco.MjData(model))
    vec_env = task.make_vec_env(20, np.random.SeedSequence(0))
    step = vec_env.step(torch.tensor(np.random.default_rng(0).uniform(1, 4, (20, 4))).float())
    expected = advance(task.nominal, step.observation, step.action, task.dt)[0]
    torch.testing.assert_close(step.next_observation, expected, atol=1e-3, rtol=0)


def test_the_quadrotor_moves_as_a_free_body_in_mujoco():
    system = quadrotor.quadrotor()
    arm = quadrotor.ARM
    twist = quadrotor.DRAG_ARM
    positions = [(arm, 0), (0, arm), (-arm, 0), (0, -arm)]
    sites = "".join(f'<site name="{i}" pos="{x} {y} 0"/>' for i, (x, y) in enumerate(positions))
    rotors = "".join(f'<motor site="{i}" gear="0 0 1 0 0 {twist * (-1) ** i}"/>' for i in range(4))
    inertial = '<inertial pos="0 0 0" mass="1" diaginertia="0.02 0.02 0.04"/>'
    body = f"<worldbody><body><freejoint/>{inertial}{sites}</body></worldbody>"
    model = mujoco.MjModel.from_xml_string(f"<mujoco>{body}<actuator>{rotors}</actuator></mujoco>")
    data = mujoco.MjData(model)
    for x, u in zip(*sample_states_and_inputs(system), strict=True):
        attitude = Rotation.from_euler("xyz", x[3:6].numpy())
        drift = system.dynamics(x, u)
        data.qpos[3:] = attitude.as_quat(scalar_first=True)
        data.qvel = x[6:]
        data.ctrl = u
        mujoco.mj_forward(model, data)
        turned = (attitude * Rotation.from_rotvec(1e-7 * x[9:].numpy())).as_euler("xyz")
        np.testing.assert_allclose(drift, [*x[6:9], *(turned - x[3:6].numpy()) / 1e-7, *data.qacc], atol=1e-5)
