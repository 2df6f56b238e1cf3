"""The C that export writes, compiled and run."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import ctrl_rl
import mjcf
from ctrl_rl import Robot
from ctrl_rl.runs.run import Run
from ctrl_rl.workflows.saving import save_controller
from fixtures import Aim, Keyed, double_integrator, make_trainer, quick_solve, quick_train, run_training_steps
from native import CompiledController

LIBM = re.compile(r"(a?sin|a?cos|sincos|a?tanh?|atan2|exp|log|log1p|pow|sqrt|hypot|floor)f?")


def save_policy(policy, task, directory):
    directory.mkdir(exist_ok=True)
    save_controller(Run(directory), policy, task)
    return directory


def assert_agree(policy, task, directory, observations):
    """Trainer, Controller and C, with the integrators running."""
    controller = ctrl_rl.Controller.load(save_policy(policy, task, directory))
    native = CompiledController(directory, directory / "c")
    low, high = np.array(controller.interface.action_low), np.array(controller.interface.action_high)
    state = torch.zeros(1, task.interface.state_size)
    for row in observations[:, : controller.interface.observation_size].split(1):
        with torch.no_grad():
            expected = policy(torch.cat([row, state], 1))
        state = state if task.memory is None else task.memory(row, state, expected)
        for action in (controller.act(row.numpy())[0], native(row[0].numpy())):
            assert (np.abs(action - expected[0].numpy()) <= 1e-5 * (high - low)).all()
            assert ((low <= action) & (action <= high)).all()
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    subprocess.run(["c++", *flags, "-x", "c++", "controller.c"], cwd=native.directory, check=True)
    listing = subprocess.check_output(["nm", "-g", native.directory / "controller.o"], text=True)
    symbols = {line.split()[-1] for line in listing.splitlines()}
    allowed = {"controller_reset", "controller_step", "controller_observe", "memcpy", "memset"}
    assert {name for name in symbols if not (name.startswith("_") or LIBM.fullmatch(name))} <= allowed
    return native


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Aim, {"algo": "ppo", "hidden": [64, 64]}),
        (Keyed, {"algo": "ddpg", "activation": "relu"}),
        ("double-pendulum-recovery", {"algo": "ddpg", "activation": "silu"}),
        ("Reacher-v5", {"algo": "lqr"}),
        ("pendulum", {"algo": "ddpg", "ddpg.advantage_rate": True}),
        ("quadrotor-mujoco", {"algo": "ppo", "hidden": [64, 64]}),
    ],
)
def test_trainer_controller_and_c_agree(task, settings, tmp_path):
    training = {} if settings["algo"] == "lqr" else {"steps": 256}
    trainer = make_trainer(task, **training, **settings)
    initial_observations = trainer.vec_env.observation.clone()
    policy = run_training_steps(trainer).policy
    assert_agree(
        policy,
        trainer.job.task,
        tmp_path,
        torch.cat([initial_observations, trainer.vec_env.observation, initial_observations / 10]),
    )


def make_heavy_double_integrator():
    def dynamics(x, u):
        mass = 2 * torch.eye(2, dtype=x.dtype) + x.cos()[..., None] * x.cos()[..., None, :] / 2
        return torch.linalg.solve(
            mass, torch.stack([x[..., 1], u[..., 0] + u[..., 0] ** 3 / 50], -1)[..., None]
        )[..., 0]

    return double_integrator(dynamics=dynamics)


@pytest.mark.parametrize(
    ("system", "strategy"),
    [
        ("pendulum-cfvi", "rollouts"),
        ("converse-3", "collocation"),
        (make_heavy_double_integrator, "collocation"),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("short_verdict")
def test_hjb_solutions_and_policies_on_them_agree_in_c(system, strategy, tmp_path):
    solution = quick_solve(system, solver={"strategy": strategy, "effort": 0.01, "width": 8})
    trainer = make_trainer(system, solution=solution, steps=128)
    policy = run_training_steps(trainer).policy if strategy == "rollouts" else solution.make_policy()
    assert_agree(
        policy, trainer.job.task, tmp_path, solution.system.sample_domain(40, np.random.default_rng(0))
    )


@pytest.mark.parametrize("flags", [(), ("-ffast-math",)])
def test_c_reports_a_bad_observation_and_writes_nothing(finished_run, flags, tmp_path):
    native = CompiledController(finished_run, tmp_path, *flags)
    for bad in (np.nan, np.inf, -np.inf):
        status, action = native.step([0, 0, 0, 1, 1, 0, 0, 0, bad])
        assert status == 1 and action == 7
    assert native.library.controller_step(native.state.ctypes, None, None) == 1
    if not flags:
        status, action = native.step(np.full(9, 3e38))
        assert status == 2 and action == 7


def test_c_builds_a_robots_observation_as_python_does(tmp_path):
    robot = Robot(mjcf.saved(tmp_path, mjcf.EVERY_JOINT))
    run = quick_train(robot, tmp_path / "run", algo="lqr")
    native, random = CompiledController(run, tmp_path / "c"), np.random.default_rng(0)
    for qpos, goal in 3 * random.normal(size=(100, 2, robot.model.nq)):
        if random.random() < 0.2:
            goal[9:13] = np.dot(
                random.normal(size=2), [[1, 0, 1, 0], [0, -1, 0, 1]]
            )  # its x axis is vertical
        arguments = qpos, random.normal(size=robot.model.nv), goal if random.random() < 0.8 else None, [0.3]
        assert native.observe(*arguments) == pytest.approx(robot.layout.observe(*arguments), abs=1e-5)
    for observe in (native.observe, run.controller.observe):
        with pytest.raises(ValueError, match=r"refused|all zeros"):
            observe(0 * qpos, *arguments[1:])
    header = (tmp_path / "c" / "controller.h").read_text()
    assert "[1] __ wheel ___ error" in header and "#define CONTROLLER_PERIOD 0.02\n" in header
    (tmp_path / "c" / "use.cpp").write_text('#include "controller.h"\nfloat low[] = CONTROLLER_ACTION_LOW;')
    subprocess.run(["c++", "-Wall", "-Werror", "-fsyntax-only", "use.cpp"], cwd=tmp_path / "c", check=True)


@pytest.mark.slow
def test_the_quadrotor_flies_in_plain_mujoco_through_the_compiled_c(tmp_path):
    native = CompiledController(quick_train("quadrotor-mujoco", tmp_path / "run"), tmp_path / "c")

    def perturb(model, data):
        model.body_mass *= 1.3
        data.qpos[3:], data.qvel = [0.9, 0.4, 0.2, 0], [1, 0, 0, 3, -3, 2]

    goal = np.array([0.5, -0.5, 3.5, 0.8, 0, 0, 0.6])
    assert np.linalg.norm(mjcf.fly(mjcf.QUADROTOR, native, 6, goal, perturb).qpos[:3] - goal[:3]) < 0.005


def test_a_robots_controller_needs_only_numpy_and_onnxruntime(tmp_path):
    run = quick_train(Robot(mjcf.QUADROTOR), tmp_path, algo="lqr")
    code = """
import sys
sys.modules.update(dict.fromkeys("torch mujoco gymnasium scipy pydantic yaml onnx numba rich jinja2".split()))
import ctrl_rl
controller = ctrl_rl.Controller.load(sys.argv[1])
print(*controller(controller.observe([0, 0, 3, 1, 0, 0, 0], [0] * 6, act=[9.81 / 4] * 4)))
"""
    printed = subprocess.check_output([sys.executable, "-c", code, run.controller_file], text=True)
    assert list(map(float, printed.split())) == pytest.approx([9.81 / 4] * 4)
