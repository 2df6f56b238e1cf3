"""The rules that one VecEnv applies on every backend: faults, divergence, commands, groups and state."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from ctrl_envs.balancing import InvertedPendulum
from ctrl_rl import Algorithm, InputError, TrainingError
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.backends.base import Backend, StepResult
from ctrl_rl.tasks.commands import CommandSampler
from ctrl_rl.tasks.registry import make_task
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.transitions import Transitions, widen_format1_rows
from fixtures import Clock, quick_train

SEED = np.random.SeedSequence(0)
SIMULATORS = ["host", "torch"]
WARP_MARKS = [pytest.mark.slow, pytest.mark.skipif(find_spec("mujoco_warp") is None, reason="no MuJoCo Warp")]
BACKENDS = [
    ("pendulum", "host"),
    ("pendulum", "torch"),
    ("InvertedPendulum-v5", "host"),
    pytest.param("InvertedPendulum-v5", "warp", marks=WARP_MARKS),
    (Clock, "host"),
]


class UniformCommands(CommandSampler):
    size = 1

    def sample(self, batch, count):
        return batch.sample_uniform(2, 3, count, 1)


class IntegratorBackend(Backend):
    """Adds the action to the position. Beyond 5 it terminates, beyond 50 it diverges, and 0.5 is faulty."""

    def __init__(self, batch):
        super().__init__(batch)
        self.position = batch.make_zeros(1)

    def step(self, action):
        self.position += action
        position = self.position[:, 0]
        reward = self.batch.xp.where(position == 0.5, np.nan, self.batch.command[:, 0] - position)
        return StepResult(self.position, reward, position > 5, diverged=position > 50, cost=2 * position)

    def reset(self, selection):
        self.batch.clear(self.position, selection)
        return self.batch.take(self.position, selection)

    def get_state(self):
        return {"position": self.position}


class Integrator(Task):
    interface = Interface.of_vectors(2, -np.ones(1), np.ones(1), 0.1)
    episode_steps = 3
    command_sampler = UniformCommands()
    device_simulator = "torch"

    def make_backend(self, batch):
        return IntegratorBackend(batch)


class CommandedPendulum(InvertedPendulum):
    command_sampler = UniformCommands()
    episode_steps = 2

    def reward(self, data, action, speed):
        return data.command[:, 0]

    def compute_cost(self, data, action):
        return data.qpos[:, 0].abs()


def make_actions(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("source", "simulator"), BACKENDS)
def test_an_action_that_is_not_finite_is_named_with_its_step(source, simulator, value):
    vec_env = make_task(source).make_vec_env(3, SEED, simulator=simulator)
    vec_env.step(make_actions(0, 0, 0))
    message = f"At step 5, env 1 had the action {value}"
    if simulator == "host":
        observation = vec_env.observation.clone()
        with pytest.raises(TrainingError, match=message):
            vec_env.step(make_actions(0, value, 0))
        assert torch.equal(vec_env.observation, observation)
        assert (vec_env.steps, vec_env.divergence_count) == (3, 0)
        return
    assert vec_env.step(make_actions(0, value, 0)).rows.isfinite().all()
    vec_env.step(make_actions(value, 0, 0))
    for read_back in (vec_env.check_faults, vec_env.get_state, lambda: vec_env.episodes):
        with pytest.raises(TrainingError, match=message):
            read_back()


def test_an_action_of_another_shape_is_refused():
    with pytest.raises(InputError, match=r"shape \(3, 1\), got \(1, 1\)"):
        Integrator().make_vec_env(3, SEED).step(make_actions(0))


class FaultyExplorer(Algorithm):
    def __init__(self, problem):
        super().__init__(problem)
        self.policy = torch.nn.Linear(problem.task.interface.observation_size, 1)

    def act(self, observation, tick):
        return torch.full((len(observation), 1), np.nan if tick == 5 else 0.0)

    def learn(self, transitions, tick):
        assert transitions.rows.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("source", "simulator"), BACKENDS)
def test_a_nan_action_stops_a_run_and_leaves_the_earlier_checkpoint(source, simulator, tmp_path):
    settings = {"simulator": simulator, "device": "cpu", "compile": False, "checkpoint_every": 32}
    with pytest.raises(TrainingError, match="At step 41, env 0 had the action nan"):
        quick_train(source, tmp_path, algo=FaultyExplorer, steps=6400, **settings)
    assert Run(tmp_path).load_checkpoint()[0]["vec_env/steps"] == 32


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_a_nan_reward_is_a_fault_and_no_divergence(simulator):
    vec_env = Integrator().make_vec_env(2, SEED, simulator=simulator)
    with pytest.raises(TrainingError, match="At step 2, env 1 had the reward nan"):
        vec_env.step(make_actions(0, 0.5))
        vec_env.check_faults()


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_termination_divergence_and_time_limits(simulator):
    vec_env = Integrator().make_vec_env(3, SEED, simulator=simulator)
    commands = vec_env.command[:, 0].tolist()
    step = vec_env.step(make_actions(1, 6, 60))
    assert step.next_observation[:, 0].tolist() == [1, 6, 0]
    assert step.reward.tolist() == pytest.approx([commands[0] - 1, commands[1] - 6, 0])
    assert step.cost.tolist() == [2, 12, 0]
    assert step.terminated.tolist() == [0, 1, 0]
    assert step.ended.tolist() == [0, 1, 1]
    assert step.smooth.tolist() == [1, 0, 0]
    assert vec_env.observation[:, 0].tolist() == [1, 0, 0]
    assert vec_env.step(make_actions(0, 0, 0)).ended.tolist() == [0, 0, 0]
    step = vec_env.step(make_actions(0, 0, 0))
    assert step.ended.tolist() == [1, 0, 0]
    assert not step.terminated.any()
    assert (vec_env.steps, vec_env.episodes, vec_env.divergence_count) == (9, 3, 1)
    assert vec_env.finished_returns == pytest.approx(3 * (commands[0] - 1) + commands[1] - 6, abs=1e-5)


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_a_command_is_observed_and_resampled_only_at_a_reset(simulator):
    vec_env = Integrator().make_vec_env(2, SEED, simulator=simulator)
    commands = vec_env.command.clone().float()
    assert ((commands >= 2) & (commands < 3)).all()
    assert torch.equal(vec_env.get_observation("command"), commands)
    step = vec_env.step(make_actions(1, 6))
    assert torch.equal(step.next_observation[:, vec_env.observation_groups["command"]], commands)
    assert (vec_env.get_observation("command") == commands)[:, 0].tolist() == [True, False]
    assert torch.equal(vec_env.get_observation("command"), vec_env.command.float())
    assert vec_env.get_observation("measurement")[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("simulator", ["host", pytest.param("warp", marks=WARP_MARKS)])
def test_a_mujoco_task_reads_its_command_and_reports_its_cost(simulator):
    task = CommandedPendulum()
    vec_env = task.make_vec_env(4, SEED, simulator=simulator)
    assert vec_env.observation.shape == (4, task.interface.observation_size) == (4, 5)
    steps = [vec_env.step(torch.zeros(4, 1)) for _ in range(3)]
    for step in steps:
        assert torch.equal(step.reward, step.observation[:, 4])
        assert torch.equal(step.cost, step.next_observation[:, 0].abs())
    assert torch.equal(steps[0].reward, steps[1].reward)
    assert (steps[1].reward != steps[2].reward).all()


def test_the_groups_of_a_robot_separate_its_error_from_its_integrators():
    vec_env = make_task("quadrotor-mujoco").make_vec_env(2, SEED)
    sizes = {group: vec_env.get_observation(group).shape[1] for group in vec_env.observation_groups}
    assert sizes == {"measurement": 16, "controller_state": 4, "command": 0}
    assert vec_env.command.shape == (2, 0)


@pytest.mark.parametrize("is_format1", [False, True])
@pytest.mark.parametrize("simulator", SIMULATORS)
def test_restored_envs_continue_identically(simulator, is_format1):
    original = Integrator().make_vec_env(3, SEED, simulator=simulator)
    restored = Integrator().make_vec_env(3, np.random.SeedSequence(1), simulator=simulator)
    original.step(make_actions(6, 6, 60))
    original.step(make_actions(1, 6, 1))
    state = {name: array.copy() for name, array in original.get_state().items()}
    if is_format1:
        totals = [
            state.pop(name).sum().item() for name in ("episode_counts", "divergence_counts", "return_sums")
        ]
        if simulator == "host":
            record = [[state.pop("steps").item(), *totals], json.loads(state.pop("random").tobytes())]
            state["record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
        else:
            state["totals"] = np.array(totals)
    restored.restore_state(state)
    for _ in range(7):
        action = make_actions(1, 2, 3)
        assert torch.equal(restored.step(action).rows, original.step(action).rows)
    for name in ("steps", "episodes", "divergence_count", "finished_returns"):
        assert getattr(restored, name) == pytest.approx(getattr(original, name))


def test_rows_of_format_1_gain_a_zero_cost():
    stored = torch.tensor([[1.0, 2, 3, 4, 1, 0, 1]])
    width = Transitions.width(1, 1)
    step = Transitions(widen_format1_rows(stored, width), 1)[0]
    columns = ("observation", "next_observation", "action", "reward", "terminated", "ended", "smooth", "cost")
    assert [getattr(step, name).item() for name in columns] == [1, 2, 3, 4, 1, 0, 1, 0]
    assert widen_format1_rows(step.rows, width) is step.rows


def test_a_simulators_column_major_arrays_become_row_major():
    values = np.arange(12.0).reshape(3, 4).T

    class ColumnMajorBackend(Backend):
        def step(self, action):
            return StepResult(values + 1, np.zeros(4))

        def reset(self, selection):
            return values

        def get_state(self):
            return {"values": values}

    class ColumnMajor(Task):
        interface = Interface.of_vectors(3, -np.ones(2), np.ones(2), 0.1)

        def make_backend(self, batch):
            return ColumnMajorBackend(batch)

    vec_env = ColumnMajor().make_vec_env(4, SEED)
    transitions = vec_env.step(torch.zeros(2, 4).T)
    assert transitions.rows.is_contiguous()
    assert vec_env.observation.is_contiguous()
    np.testing.assert_array_equal(transitions.next_observation, values + 1)
    assert all(array.flags.c_contiguous for array in vec_env.get_state().values())
