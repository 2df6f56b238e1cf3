import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from ctrl_envs import attraction, exact
from ctrl_rl import InputError, SystemEnv
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.tasks.registry import describe_tasks
from fixtures import double_integrator, make_trainer, quick_solve

PLANTS = [row["task"] for row in describe_tasks() if row["solvable"] == "yes" and row["actions"]]


def test_a_step_and_its_reward_match_the_closed_form():
    vec_env = SystemTask(double_integrator()).make_vec_env(5, np.random.SeedSequence(0))
    step = vec_env.step(torch.full((5, 1), 2.0))
    u = 2.0
    dt = 0.1
    for (x, v), after, reward in zip(
        step.observation.tolist(), step.next_observation, step.reward, strict=True
    ):
        position = np.polynomial.Polynomial([x, v, u / 2])
        cost = (position**2 + position.deriv() ** 2 + u**2).integ()
        assert after.tolist() == pytest.approx([position(dt), position.deriv()(dt)], abs=1e-6)
        assert reward.item() == pytest.approx(-cost(dt), rel=1e-5)


def test_diffusion_has_the_variance_of_brownian_motion():
    task = SystemTask(double_integrator(diffusion=[[0.0], [0.5]]))
    step = task.make_vec_env(20_000, np.random.SeedSequence(0)).step(torch.zeros(20_000, 1))
    assert (step.next_observation - step.observation)[:, 1].var() == pytest.approx(0.25 * 0.1, rel=0.05)


def test_leaving_the_termination_bounds_costs_more_than_staying():
    def run_episode(push):
        vec_env = SystemTask(double_integrator()).make_vec_env(1, np.random.SeedSequence(0))
        reward = 0
        while not (step := vec_env.step(torch.full((1, 1), push) - vec_env.observation[:, 1:])).ended:
            reward += step.reward.item()
        return reward + step.reward.item(), bool(step.terminated)

    stable, stable_escaped = run_episode(0.0)
    unstable, unstable_escaped = run_episode(5.0)
    assert unstable_escaped and not stable_escaped and unstable < stable


def test_an_unbounded_input_has_a_range_that_contains_the_optimal_one():
    system = exact.nevistic_primbs()
    interface = SystemTask(system).interface
    best = system.exact_policy(torch.tensor([[2.0, 2.0], [2, -2]]))
    assert 4 * best.min() < interface.action_low[0] < best.min() < best.max() < interface.action_high[0]


@pytest.mark.parametrize("use", [SystemEnv, make_trainer, quick_solve])
def test_a_plant_with_no_input_is_not_trained(use):
    with pytest.raises(InputError, match="no input"):
        use(attraction.reversed_van_der_pol())


@pytest.mark.filterwarnings("ignore:.*normalized space")
@pytest.mark.parametrize("name", PLANTS)
def test_every_system_is_a_gymnasium_env(name):
    check_env(SystemEnv(name), skip_render_check=True)


def test_the_env_has_the_episodes_that_training_sees():
    system = double_integrator(diffusion=0.3)
    env = SystemEnv(system)
    vec_env = SystemTask(system).make_vec_env(1, np.random.SeedSequence(7))
    assert env.reset(seed=7)[0].tolist() == vec_env.observation[0].tolist()
    for _ in range(50):
        step = vec_env.step(torch.full((1, 1), 1.0))
        observation, reward, terminated, truncated, _ = env.step(np.ones(1))
        assert (observation.tolist(), reward) == (step.next_observation[0].tolist(), step.reward.item())
        assert observation in env.observation_space
        if terminated or truncated:
            break
    assert terminated and step.terminated
