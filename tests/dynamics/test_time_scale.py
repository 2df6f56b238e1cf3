import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ctrl_rl import System, SystemEnv
from ctrl_rl.tasks.ode import SystemTask
from ctrl_rl.tasks.registry import get_registered_tasks, make_task
from fixtures import double_integrator


def make_first_order_plant(time_constant, **arguments):
    """Its LQR loop has the pole −√2 / time_constant."""
    return System(
        dynamics=lambda x, u: (u - x) / time_constant,
        state_cost=lambda x: x.square().sum(-1),
        input_cost=1,
        state_bounds=([-1], [1]),
        **arguments,
    )


@given(st.floats(-5, 5))
def test_the_default_timing_follows_the_time_constant(exponent):
    system = make_first_order_plant(10**exponent)
    settling_seconds = math.log(100) * 10**exponent / math.sqrt(2)
    assert system.episode_seconds == pytest.approx(3 * settling_seconds, rel=0.1)
    assert 25 <= SystemTask(system).episode_steps <= 6500


def test_a_plant_that_suits_the_standard_period_keeps_it():
    assert [make_first_order_plant(seconds).control_period for seconds in (0.1, 1, 10)] == [0.02] * 3


def test_a_fast_unstable_mode_shortens_the_default_period():
    def dynamics(x, u):
        return torch.stack([1000 * (x[..., 0] + u[..., 0]), -x[..., 1]], -1)

    assert double_integrator(dynamics=dynamics, control_period=None).control_period <= 2e-4


def test_an_episode_is_long_enough_for_a_saturated_plant_to_reach_the_goal():
    """From rest at x = 1, the time-optimal transfer takes 2/√limit."""
    limit = 1e-3
    system = double_integrator(input_bounds=(-limit, limit), episode_seconds=None)
    assert system.episode_seconds > 2 / math.sqrt(limit)


def test_a_slow_mode_that_costs_nothing_does_not_lengthen_the_episode():
    system = double_integrator(
        dynamics=lambda x, u: torch.stack([u[..., 0] - x[..., 0], -1e-5 * x[..., 1]], -1),
        state_cost=lambda x: x[..., 0] ** 2,
        episode_seconds=None,
    )
    assert system.episode_seconds == make_first_order_plant(1).episode_seconds


@pytest.mark.parametrize("time_constant", [1e-3, 600])
@pytest.mark.parametrize("power", [1, 3], ids=["stable linearization", "marginal linearization"])
def test_a_plant_without_input_decays_within_an_episode(time_constant, power):
    system = System(dynamics=lambda x: -(x**power) / time_constant, state_bounds=([-1], [1]))
    assert system.episode_seconds < 100 * time_constant
    duration = system.episode_seconds / time_constant
    final_state = math.exp(-duration) if power == 1 else (1 + 2 * duration) ** -0.5
    assert final_state < 0.15


def test_episode_seconds_sets_the_time_limit():
    env = SystemEnv(make_first_order_plant(1, control_period=0.5, episode_seconds=2))
    env.reset(seed=0)
    assert [env.step(np.zeros(1))[3] for _ in range(4)] == [False, False, False, True]


def test_the_task_changes_its_timing_and_leaves_the_original():
    task = SystemTask(make_first_order_plant(1, control_period=0.5), episode_seconds=3)
    assert task.with_episode_seconds(10).episode_steps == 20
    assert task.with_control_period(0.1).episode_steps == 30
    assert task.episode_steps == 6


def test_default_timing_replaces_only_what_was_left_unset():
    unset = SystemTask(make_first_order_plant(600)).with_default_timing(0.02, 5)
    assert (unset.dt, unset.episode_seconds) == (0.02, 5)
    given_timing = SystemTask(make_first_order_plant(600, control_period=2), 30).with_default_timing(0.02, 5)
    assert (given_timing.dt, given_timing.episode_seconds) == (2, 30)


def test_the_built_in_plants_fix_their_timing():
    plant_modules = {
        f"ctrl_envs.{name}" for name in ("attraction", "exact", "pendulum", "quadrotor", "swingup")
    }
    names = [name for name, entry in get_registered_tasks().items() if entry.module in plant_modules]
    tasks = [make_task(name) for name in names]
    assert {task.episode_seconds for task in tasks} == {5}
    assert {task.dt for task in tasks} == {0.002, 0.008, 0.01, 0.02, 0.05}


def test_a_discount_rate_sets_gamma_and_keeps_the_other_defaults():
    class TunedTask(SystemTask):
        defaults = {"all": {"envs": 3}, "ppo": {"steps": 99}}

    task = TunedTask(double_integrator(discount_rate=2.0)).with_control_period(0.5)
    assert task.defaults == {"all": {"envs": 3, "gamma": math.exp(-1)}, "ppo": {"steps": 99}}
    assert TunedTask.defaults["all"] == {"envs": 3}
