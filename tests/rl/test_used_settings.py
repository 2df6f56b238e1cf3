"""The settings that each algorithm declares, against those that its training depends on."""

from dataclasses import replace

import numpy as np
import pytest

from ctrl_rl.config.reading import list_fields, override_config
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.rl.registry import ALGORITHMS
from ctrl_rl.rl.trainer import TrainingLoop
from ctrl_rl.workflows.job import resolve_train_job
from fixtures import QUICK, same_weights

KERNEL = {"reward.increment": True, "reward.kernel": True}
OTHER_VALUES = {
    "hidden": [5],
    "gamma": 0.5,
    "ppo.horizon": 4,
    "ppo.clip": 1e-6,
    "ppo.learning_rate": 0.1,
    "trust_region.max_kl": 1e-5,
    "ddpg.batch": 5,
    "ddpg.ou_steps": 2,
    "ddpg.polyak": 0.9,
    "ddpg.return_steps": 3,
    "ddpg.twin_critics": False,
    "ddpg.target_smoothing": False,
    "hjb.form": "td",
    "hjb.weight": 5,
    "hjb.fraction": 1,
    "reward.bounded": False,
}
TICKS = 16


def train_agent(job, overrides):
    """Train with `overrides`, which bypass the check for unread settings."""
    config = override_config(job.config, overrides)
    job = replace(job, resolution=replace(job.resolution, config=config))
    vec_env = job.task.make_vec_env(config.envs, np.random.SeedSequence(0))
    loop = TrainingLoop(job.build_agent(vec_env.observation), vec_env)
    for tick in range(TICKS):
        loop.step(tick)
    return loop.agent


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"algo": algo} for algo in ("ppo", "a2c", "trpo", "ddpg", "lqr")),
        {"algo": "ppo", "method": "plain"},
        {"algo": "ddpg", "ddpg.noise": "ou", "hjb.enabled": True, "reward.shaping": 1},
        {"algo": "ddpg", "ddpg.advantage_rate": True},
        {"algo": "ddpg"} | KERNEL,
    ],
    ids=str,
)
def test_a_setting_changes_training_exactly_if_the_algorithm_declares_it(settings):
    defaults = QUICK | {"steps": 256, "ddpg.twin_critics": True, "ddpg.target_smoothing": True}
    job = resolve_train_job(
        defaults | settings | {"task": "double-pendulum-recovery"}, optional_keys=defaults
    )
    declared_keys = job.algorithm.get_used_settings(job.config)
    reference = train_agent(job, {})

    undeclared = {key: value for key, value in OTHER_VALUES.items() if key not in declared_keys}
    assert same_weights(reference, train_agent(job, undeclared))
    for key in OTHER_VALUES.keys() & declared_keys:
        changed = train_agent(job, {key: OTHER_VALUES[key]})
        assert changed.metrics() != reference.metrics(), key


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_the_declared_settings_exist(algo):
    declared_keys = ALGORITHMS[algo].get_used_settings(TrainConfig(task="pendulum", algo=algo))
    assert declared_keys <= list_fields(TrainConfig).keys()
