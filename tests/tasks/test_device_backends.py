"""Backends on a device, against those on the host. Without a GPU the device is the CPU, or a fake one."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import mjcf
from ctrl_rl import InputError, Robot, TrainingError
from ctrl_rl.tasks.mujoco import Data, MujocoTask
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.tasks.registry import get_registered_tasks, make_task
from ctrl_rl.workflows.job import resolve_job, resolve_train_job
from ctrl_rl.workflows.simulators import make_training_vec_env
from fixtures import QUICK, double_integrator, make_trainer
from resuming import assert_resumes_exactly

SEED = np.random.SeedSequence(0)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
]
needs_warp = pytest.mark.skipif(find_spec("mujoco_warp") is None, reason="no MuJoCo Warp")
ON_DEVICES = [("pendulum", "torch"), pytest.param("cartpole-mujoco", "warp", marks=needs_warp)]
MUJOCO_TASKS = [
    name
    for name, entry in get_registered_tasks().items()
    if isinstance(kind := entry.load(), type) and issubclass(kind, MujocoTask)
]


def make_warp_envs(name, count, device="cpu"):
    job = resolve_job({"task": name, "simulator": "warp", "device": device, "envs": count})
    return job.task, make_training_vec_env(job.task, job.config, SEED)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["acrobot", "pendulum-cfvi", "converse-3", "roa-cartpole"])
def test_a_system_steps_as_on_the_host(name, device):
    task = make_task(name)
    host = task.make_vec_env(200, SEED)
    vec_env = task.make_vec_env(200, SEED, simulator="torch", device=torch.device(device))
    vec_env.observation[:20] *= 2.99  # some escape
    host.observation[:] = vec_env.observation.cpu()
    action = torch.tensor(task.interface.action_high) * (2 * torch.rand(200, task.interface.action_size) - 1)
    torch.testing.assert_close(
        vec_env.step(action.to(device)).rows.cpu(), host.step(action).rows, rtol=1e-4, atol=1e-4
    )
    assert (vec_env.episodes, vec_env.finished_returns) == pytest.approx(
        (host.episodes, host.finished_returns), rel=1e-4
    )


def test_time_limits_truncate_episodes_and_the_noise_has_its_variance():
    task = SystemTask(double_integrator(diffusion=0.1, state_bounds=(-99, [99, 99])), episode_seconds=0.4)
    vec_env = task.make_vec_env(4000, SEED, simulator="torch")
    vec_env.limit_episodes(2)
    steps = [vec_env.step(torch.zeros(4000, 1)) for _ in range(4)]
    assert [step.ended[:2].tolist() for step in steps] == [[0, 0], [0, 1], [0, 0], [1, 1]]
    assert not any(step.terminated.any() for step in steps) and vec_env.episodes == 500
    assert vec_env.finished_returns == pytest.approx(
        float(sum(step.reward[::8].sum() for step in steps)), rel=1e-5
    )
    increments = (steps[1].next_observation - steps[1].observation)[:, 1]
    assert float(increments.var()) == pytest.approx(0.01 * 0.1, rel=0.1)
    assert steps[2].observation[1].tolist() != steps[1].next_observation[1].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("task", "simulator"), ON_DEVICES)
def test_a_compiled_rollout_gives_the_eager_one(task, simulator):
    steps = []
    for compiles in (False, True):
        trainer = make_trainer(task, simulator=simulator, device="cpu", compile=compiles)
        agent = trainer.agent
        vec_env = trainer.vec_env
        steps.append([vec_env.step(agent.act(vec_env.observation, tick)).rows for tick in range(3)])
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_rollout_and_update_stay_on_the_device_and_read_nothing_back(algo, monkeypatch):
    """The meta device stands in for a GPU: it refuses to mix with the CPU, and has no values to read."""

    class MetaGenerator(torch.Generator):
        device = torch.device("meta")

    job = resolve_train_job(QUICK | {"task": "cartpole", "algo": algo, "steps": 256}, optional_keys=QUICK)
    config = job.config.model_copy(update={"device": "meta"})
    job = replace(job, resolution=replace(job.resolution, config=config))
    observations = job.task.make_vec_env(8, SEED).observation
    monkeypatch.setattr(torch, "Generator", lambda device: MetaGenerator())
    agent = job.build_agent(observations)
    vec_env = make_training_vec_env(job.task, job.config, SEED)
    monkeypatch.undo()
    version = agent.critic_optimizer.count._version
    for tick in range(16):
        agent.learn(vec_env.step(agent.act(vec_env.observation, tick)), tick)
    assert vec_env.observation.is_meta and agent.critic_optimizer.count._version > version


@pytest.mark.parametrize("name", [*MUJOCO_TASKS, "quadrotor-mujoco"])
def test_each_tasks_definition_reads_nothing_back_and_stays_on_its_device(name):
    task = make_task(name)
    sample = task.make_vec_env(2, SEED).backend.simulation.get_data(0)
    names = ("qpos", "qvel", "act", *task.fields)
    data = Data(**{field: torch.zeros(2, *getattr(sample, field).shape, device="meta") for field in names})
    reward = task.reward(data, torch.zeros(2, task.model.nu, device="meta"), task.progress(data))
    assert all(part is None or part.is_meta for part in (task.observe(data), reward, task.healthy(data)))


@pytest.mark.slow
@needs_warp
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5", "cartpole-mujoco"])
def test_warp_takes_the_step_that_mujoco_does(name, device):
    """One step at a time, from states well into an episode, since the two drift apart in float32."""
    task, vec_env = make_warp_envs(name, 16, device)
    host = task.make_vec_env(16, SEED)
    random = torch.Generator().manual_seed(0)
    for _ in range(25):
        host.step(action := 2 * torch.rand(16, task.model.nu, generator=random) - 1)
    live = {
        "qpos": host.backend.simulation.qpos,
        "qvel": host.backend.simulation.qvel,
        "observation": host.observation.numpy(),
    }
    vec_env.restore_state(
        vec_env.get_state() | live | {key: host.backend.get_state()[key] for key in ("progress", "contacts")}
    )
    actual = vec_env.step(action.to(device)).rows.cpu()
    expected = host.step(action).rows
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=5e-3)


@pytest.mark.slow
@needs_warp
def test_a_diverged_warp_env_is_reset_and_counted():
    task, vec_env = make_warp_envs("HalfCheetah-v5", 4)
    vec_env.backend.get_state()["qvel"][1] = torch.nan
    step = vec_env.step(torch.zeros(4, 6))
    assert step.ended.tolist() == [0, 1, 0, 0] and not step.terminated.any() and step.rows.isfinite().all()
    assert torch.equal(vec_env.observation, task.observe(Data(**vec_env.backend.get_state())))
    assert vec_env.step(torch.zeros(4, 6)).ended.sum() == 0 and vec_env.divergence_count == 1


@pytest.mark.slow
@needs_warp
def test_dropped_contacts_stop_the_run(monkeypatch):
    monkeypatch.setattr("ctrl_rl.tasks.backends.warp.MAX_CONSTRAINTS", 2)
    monkeypatch.setattr("ctrl_rl.tasks.backends.warp.INITIAL_CAPACITY_FACTOR", 0)
    vec_env = make_warp_envs("HalfCheetah-v5", 4)[1]
    with pytest.raises(TrainingError, match=r"overflowed.*NEFC"):
        for _ in range(20):
            vec_env.step(torch.zeros(4, 6))
            assert not vec_env.divergence_count


@pytest.mark.slow
@needs_warp
def test_every_buffer_overflow_stops_logging_and_checkpoints():
    from mujoco_warp import OverflowType

    vec_env = make_warp_envs("cartpole-mujoco", 4)[1]
    flags = vec_env.backend.data.overflow.numpy()
    harmless = OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS | OverflowType.BADQACC
    for overflow in ~harmless:
        flags[2] = overflow
        vec_env.step(torch.zeros(4, 1))
        for read_back in (vec_env.get_state, lambda: vec_env.divergence_count):
            with pytest.raises(TrainingError, match=rf"\({overflow.name}\)"):
                read_back()
    flags[2] = harmless
    assert [vec_env.step(torch.zeros(4, 1)).ended.tolist() for _ in range(2)] == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert vec_env.divergence_count == 1


@pytest.mark.slow
@pytest.mark.parametrize(("task", "simulator"), ON_DEVICES)
def test_a_run_on_a_device_resumes_exactly(task, simulator, tmp_path):

    settings = {
        "simulator": simulator,
        "device": "cpu",
        "steps": 384,
        "checkpoint_every": 160,
        "episode_steps": 7,
    }
    assert_resumes_exactly(task, tmp_path, **settings)


@pytest.mark.parametrize(
    ("task", "simulator"), [("pendulum", "warp"), ("Hopper-v5", "torch"), ("quadrotor-mujoco", "torch")]
)
def test_a_simulator_that_does_not_fit_the_task_is_refused(task, simulator):
    with pytest.raises(InputError, match=f"simulator {simulator} is for"):
        resolve_job({"task": task, "simulator": simulator})


RANDOMIZATION = {"vary.mass": 0.3, "vary.gain": 0.2, "vary.friction": 0.5, "vary.delay": 0.03}
DELAYED_SLIDER = mjcf.build_slider('<motor joint="x" ctrlrange="-20 20" delay=".03" nsample="20"/>')
PARITY_MODELS = {
    "drone": mjcf.QUADROTOR.read_text(),
    "arm": mjcf.arm(joint='damping="0.5" frictionloss="0.2"'),
    "delayed actuator": DELAYED_SLIDER,
}


def copy_state_to_host(vec_env, host):
    """Give the host's envs the Warp envs' states and randomized parameters."""
    state = vec_env.get_state()
    host.restore_state(host.get_state() | {key: state[key] for key in state if key != "random"})
    for field in {"qpos", "qvel", "act", "history"} & state.keys():
        host.backend.simulation.bind(field)[:] = state[field]
    host.backend.simulation.bind("qacc_warmstart")[:] = 0


@pytest.mark.slow
@needs_warp
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*PARITY_MODELS, "HalfCheetah-v5"])
def test_a_randomized_task_steps_on_warp_as_on_the_host(name, device, tmp_path):
    source = Robot(mjcf.saved(tmp_path, PARITY_MODELS[name])) if name in PARITY_MODELS else name
    task = make_task(source).with_settings(RANDOMIZATION)
    vec_env = task.make_vec_env(8, SEED, simulator="warp", device=torch.device(device))
    host = task.make_vec_env(8, SEED)
    copy_state_to_host(vec_env, host)
    assert vec_env.get_state()["factors"].std(0).min() > 0.05
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 if name == "HalfCheetah-v5" else 4):
        action = torch.rand(8, task.model.nu, generator=generator) * torch.tensor(task.interface.action_high)
        actual = vec_env.step(action.to(device)).rows.cpu()
        torch.testing.assert_close(actual, host.step(action).rows, rtol=2e-3, atol=5e-3)


@pytest.mark.slow
@needs_warp
def test_warp_pushes_adds_noise_and_resamples_parameters_at_a_reset(tmp_path):
    file = mjcf.saved(tmp_path, mjcf.build_slider('<motor joint="x"/>'))
    vary = {"mass": 0.3, "noise": 0.03, "push": 2}
    robot = Robot(file, vary=vary, start_speed=0, start_distance=0)
    vec_env = robot.make_vec_env(800, SEED, simulator="warp")
    vec_env.limit_episodes(1)
    masses = vec_env.get_state()["body_mass"][:, 1].copy()
    step = vec_env.step(torch.zeros(800, 1))
    noise = (step.next_observation - vec_env.noiseless_observation)[:, :2]
    assert noise.std() == pytest.approx(0.03, rel=0.1)
    is_pushed = vec_env.noiseless_observation[:, 1] != 0
    assert 5 < is_pushed.sum() < 35
    assert torch.equal(is_pushed, step.smooth == 0)
    is_resampled = vec_env.get_state()["body_mass"][:, 1] != masses
    assert is_resampled[step.ended.numpy() > 0].mean() > 0.99
    assert not is_resampled[::8].any()


@pytest.mark.slow
@needs_warp
def test_a_randomized_robot_trains_and_resumes_on_warp(tmp_path):
    file = mjcf.saved(tmp_path, DELAYED_SLIDER)
    settings = {"simulator": "warp", "device": "cpu", "compile": False, "episode_steps": 7}
    vary = {"vary.mass": 0.2, "vary.delay": 0.02, "vary.noise": 0.001, "vary.push": 0.1}
    robot = {"robot.episode_seconds": 1}
    assert_resumes_exactly(file, tmp_path, steps=256, checkpoint_every=96, **settings, **vary, **robot)


@pytest.mark.slow
@needs_warp
def test_a_feature_that_warp_lacks_is_refused_by_name(tmp_path):
    extension = '<extension><plugin plugin="mujoco.pid"/></extension>'
    actuator = '<plugin joint="x" plugin="mujoco.pid"><config key="kp" value="40"/></plugin>'
    robot = Robot(mjcf.saved(tmp_path, mjcf.build_slider(actuator, extra=extension)))
    with pytest.raises(InputError, match="Warp cannot simulate this model: Actuator plugins"):
        robot.make_vec_env(2, SEED, simulator="warp")
