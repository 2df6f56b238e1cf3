import mujoco
import numpy as np
import pytest
import torch

from ctrl_rl import InputError, evaluate
from ctrl_rl.tasks.registry import make_task
from fixtures import make_trainer, quick_train


def collect_rollout(vec_env, ticks, seed=0):
    random = torch.Generator().manual_seed(seed)
    size = vec_env.backend.simulation.ctrl.shape
    return torch.stack([vec_env.step(torch.rand(size, generator=random) - 0.5).rows for _ in range(ticks)])


@pytest.mark.parametrize("speed", [1e12, np.nan])
def test_a_diverged_env_is_reset_and_counted(speed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vec_env = make_task("HalfCheetah-v5").make_vec_env(3, np.random.SeedSequence(0))
    vec_env.backend.simulation.qvel[1] = speed
    step = vec_env.step(torch.zeros(3, 6))
    assert step.ended.tolist() == [0, 1, 0] and not step.terminated.any() and not step.smooth[1]
    assert step.rows.abs().max() < 100 and collect_rollout(vec_env, 5).abs().max() < 100
    assert vec_env.divergence_count == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5", "Hopper-v5", "Pusher-v5"])
def test_restored_envs_continue_identically_on_any_number_of_threads(name):
    first = make_task(name).make_vec_env(4, np.random.SeedSequence(0))
    second = make_task(name).make_vec_env(4, np.random.SeedSequence(1), threads=2)
    collect_rollout(first, 15)
    second.restore_state({key: array.copy() for key, array in first.get_state().items()})
    assert torch.equal(collect_rollout(first, 100, seed=1), collect_rollout(second, 100, seed=1))


def test_contact_switches_are_masked():
    vec_env = make_task("HalfCheetah-v5").make_vec_env(4, np.random.SeedSequence(0))
    masks = []
    for _ in range(20):
        before = vec_env.backend.simulation.ncon.copy()
        masks.append(vec_env.step(torch.zeros(4, 6)).smooth)
        assert masks[-1].tolist() == (before == vec_env.backend.simulation.ncon).tolist()
    assert 0 < torch.stack(masks).mean() < 1


def test_a_control_period_holds_the_action_for_that_long():
    fast = make_task("HalfCheetah-v5")
    slow = fast.with_control_period(2 * fast.dt)
    twice, once = (task.make_vec_env(1, np.random.SeedSequence(0)) for task in (fast, slow))
    action = torch.full((1, 6), 0.3)
    twice.step(action)
    assert torch.equal(twice.step(action).next_observation, once.step(action).next_observation)
    assert slow.episode_steps == 500
    with pytest.raises(InputError, match="no multiple"):
        fast.with_control_period(0.013)


def test_a_users_mujoco_callback_survives_loading_a_task():
    calls = []
    mujoco.set_mjcb_time(lambda: calls.append(1) or 0.0)
    try:
        model = make_task("InvertedPendulum-v5").model
        calls.clear()
        mujoco.mj_forward(model, mujoco.MjData(model))
    finally:
        mujoco.set_mjcb_time(None)
    assert calls


def test_exploring_starts_are_for_training_alone():
    trainer = make_trainer("cartpole-mujoco", envs=400, steps=0, exploring_starts=0.5)
    scored = trainer.job.task.make_vec_env(400, np.random.SeedSequence(0))
    hanging = [(vec_env.observation[:, 1].abs() > 3).double().mean() for vec_env in (trainer.vec_env, scored)]
    assert 0.4 < hanging[0] < 0.6 and hanging[1] == 1
    for task in ("Hopper-v5", "pendulum"):
        with pytest.raises(InputError, match="exploring_starts"):
            make_trainer(task, exploring_starts=0.5)


def test_a_built_in_task_takes_mass_friction_gain_and_delay():
    """One step, against a model that is changed directly."""
    nominal = make_task("HalfCheetah-v5")
    vary = {"vary.mass": 0.3, "vary.friction": 0.5, "vary.gain": 0.2, "vary.delay": 0.04}
    vec_env = nominal.with_settings(vary).make_vec_env(6, np.random.SeedSequence(0))
    assert torch.equal(vec_env.observation, nominal.make_vec_env(6, np.random.SeedSequence(0)).observation)
    state = {name: array.copy() for name, array in vec_env.get_state().items()}
    simulation = vec_env.backend.simulation
    initial_states = list(zip(simulation.qpos.copy(), simulation.qvel.copy(), strict=True))
    vec_env.step(torch.full((6, 6), 0.5))
    assert len(set(state["delays"])) > 1
    for env, (mass, friction, *gains) in enumerate(state["factors"]):
        model = make_task("HalfCheetah-v5").model
        model.body_mass *= mass
        model.body_inertia *= mass
        model.geom_friction *= friction
        model.dof_damping *= friction
        data = mujoco.MjData(model)
        mujoco.mj_setConst(model, data)
        data.qpos, data.qvel = initial_states[env]
        for substep in range(nominal.frame_skip):
            data.ctrl = 0.5 * np.array(gains) if substep >= state["delays"][env] else 0
            mujoco.mj_step(model, data)
        assert simulation.qvel[env] == pytest.approx(data.qvel, abs=1e-6)


def test_pushes_spare_an_unactuated_target_and_noise_has_its_size():
    task = make_task("Reacher-v5").with_settings({"vary.push": 1.0, "vary.noise": 0.1})
    vec_env = task.make_vec_env(1000, np.random.SeedSequence(0))
    step = vec_env.step(torch.zeros(1000, 2))
    speeds = np.abs(vec_env.backend.simulation.qvel)
    is_pushed = step.smooth.numpy() == 0
    assert 5 < is_pushed.sum() < 40
    assert speeds[is_pushed, :2].mean() > 0.3 and speeds[~is_pushed].max() < 0.01
    assert not speeds[:, 2:].any()
    noise = step.next_observation.numpy() - vec_env.noiseless_observation
    assert noise.std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.slow
def test_a_built_in_task_is_trained_and_evaluated_under_randomization(tmp_path):
    run = quick_train("cartpole-mujoco", tmp_path, vary={"mass": 0.2}, compile=False)
    assert "vec_env/factors" in run.load_checkpoint()[0]
    scores = evaluate(run)
    assert scores["return_mean"] == pytest.approx(run.summary["return_mean"])
    assert scores["success_by_change"].keys() == {"none", "mass"}
    assert evaluate(run, vary={"mass": 0})["return_mean"] != scores["return_mean"]
