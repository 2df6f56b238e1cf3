"""W&B sweep files, run with no account."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

import ctrl_rl
from ctrl_rl import InputError
from ctrl_rl.cli import main
from ctrl_rl.config.flags import read_flags
from ctrl_rl.studies.launching import Launcher
from ctrl_rl.studies.resolving import ArmResolver
from ctrl_rl.studies.samplers import make_sampler
from ctrl_rl.studies.search import Search
from ctrl_rl.studies.sweep_file import read_sweep
from fixtures import FILE

SHIPPED = sorted((Path(__file__).parents[2] / "experiments" / "sweeps").glob("*.yaml"))
SEEDS = {"seed": {"values": [0, 1]}}
TRAIN = ["ctrl-rl", "train", "pendulum"]
PENDULUM = {"task": {"value": "pendulum"}}
SHORT_EVALUATION = {"threads": 1, "evaluation.episodes": 4, "evaluation.final_episodes": 4}
METRIC = {"metric": {"name": "eval_return"}}


def write_sweep(directory, parameters, **content):
    file = directory / "sweep.yaml"
    file.write_text(yaml.safe_dump({"method": "random", "parameters": parameters} | content, sort_keys=False))
    return file


def sample_points(sweep, count, seed):
    return [sweep.sample_point(seed, index) for index in range(count)]


def make_search(file, directory, count):
    return Search(make_sampler(read_sweep(file), None, 0, count), ArmResolver(file, Launcher()), directory)


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ({"min": 0.1, "max": 0.5}, stats.uniform(0.1, 0.4)),
        ({"distribution": "log_uniform_values", "min": "1e-4", "max": "1e-1"}, stats.loguniform(1e-4, 0.1)),
        ({"distribution": "log_uniform", "min": -3, "max": 0}, stats.loguniform(np.exp(-3), 1)),
        ({"distribution": "normal", "mu": 2, "sigma": 3}, stats.norm(2, 3)),
        ({"distribution": "log_normal", "sigma": 0.5}, stats.lognorm(0.5)),
    ],
)
def test_draws_follow_their_distribution(parameter, expected, tmp_path):
    trials = sample_points(read_sweep(write_sweep(tmp_path, {"gamma": parameter})), 1000, 0)
    assert stats.kstest([trial["gamma"] for trial in trials], expected.cdf).pvalue > 0.01


def test_discrete_draws_reach_every_value_and_a_longer_search_extends_a_shorter(tmp_path):
    parameters = {
        "ppo": {"parameters": {"epochs": {"min": 2, "max": 4}}},
        "envs": {"distribution": "q_uniform", "min": 8, "max": 24, "q": 8},
        "activation": {"values": ["tanh", "relu", "silu"], "probabilities": [0.5, 0.5, 0]},
    }
    sweep = read_sweep(write_sweep(tmp_path, parameters))
    trials = sample_points(sweep, 100, 0)
    seen = [{trial[name] for trial in trials} for name in ("ppo.epochs", "envs", "activation")]
    assert seen == [{2, 3, 4}, {8, 16, 24}, {"tanh", "relu"}]
    assert sample_points(sweep, 5, 0) == trials[:5]
    assert sample_points(sweep, 5, 1) != trials[:5]


def test_a_random_search_draws_from_the_spawned_seed_sequences(tmp_path):
    """Sweeps that an earlier release began continue only if these numbers stay the same."""
    generators = map(np.random.default_rng, np.random.SeedSequence(7).spawn(3))
    expected = [{"gamma": generator.uniform(0.1, 0.5)} for generator in generators]
    assert (
        sample_points(read_sweep(write_sweep(tmp_path, {"gamma": {"min": 0.1, "max": 0.5}})), 3, 7)
        == expected
    )


@pytest.mark.slow
def test_a_grid_is_run_ranked_and_not_run_again(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quick.yaml").write_text(yaml.safe_dump(SHORT_EVALUATION))
    command = [
        "${env}",
        "ctrl-rl",
        "train",
        f"{FILE}:double_integrator",
        "--config",
        "quick.yaml",
        "--algo=lqr",
        "${args}",
    ]
    parameters = {"lqr.input-weight": {"values": ["1e4", 1, 100]}, "seed": {"value": 3}}
    metric = {"name": "eval_return", "goal": "maximize"}
    file = write_sweep(
        tmp_path, parameters, method="grid", command=command, metric=metric, program="unused", project="x"
    )
    assert main(["sweep", str(file), "--workers", "1"]) == 0
    assert "trial-1" in capsys.readouterr().out
    modification_times = [
        file.stat().st_mtime_ns for file in tmp_path.glob("runs/sweeps/sweep/*/summary.json")
    ]
    results = ctrl_rl.sweep(file, progress=False)
    # The task's own weights are the optimal ones.
    assert [row["lqr.input_weight"] for row in results.tables[0].rows] == [1, 100, "1e4"]
    assert results.runs["trial-0"][0].config.seed == 3
    assert modification_times == [
        file.stat().st_mtime_ns for file in tmp_path.glob("runs/sweeps/sweep/*/summary.json")
    ]


@pytest.mark.parametrize(
    ("parameters", "content", "cause"),
    [
        ({"gama": {"value": 1}}, {}, "Did you mean 'gamma'"),
        ({"gamma": 0.9}, {}, r"write it as \{value: 0.9\}"),
        ({"gamma": {"min": 0.5}}, {}, "min ≤ max"),
        ({"gamma": {"distribution": "log_uniform_values", "min": 0, "max": 1}}, {}, "positive"),
        ({"gamma": {"distribution": "beta"}}, {}, "distribution must be one of"),
        ({"gamma": {"vaules": [1]}}, {}, "Did you mean 'values'"),
        ({"gamma": {"min": 0.5, "max": 0.9}}, {"method": "grid"}, "A grid needs `values`"),
        ({"steps": {"min": 1, "max": 10**12}}, {"method": "grid"}, "at most 10,000"),
        ({"gamma": {"values": [2]}, "task": {"value": "pendulum"}}, {}, "gamma: Input should be less"),
        ({"gamma": {"values": [0.9]}}, {}, "No task"),
        ({"gamma": {"values": [0.9, 1], "probabilities": [0, 0]}}, {}, "sum to 1, not 0"),
        ({"gamma": {"values": [1], "probabilities": [1]}}, {"method": "grid"}, "takes no probabilities"),
        ({"gamma": {"values": [0.9], "min": 0.1}}, {}, "takes no min"),
        ({"gamma": {"min": 0.1, "max": 0.9, "q": 0.1}}, {}, "takes no q"),
        ({"envs": {"distribution": "int_uniform", "min": 1.5, "max": 3}}, {}, "must be integers"),
        ({"steps": {"distribution": "log_uniform", "min": 1000, "max": 2000}}, {}, "overflows"),
        (SEEDS, {"metric": {"name": "seconds", "Goal": "maximize"}}, "Did you mean 'goal'"),
        (SEEDS, {"metrics": {"name": "seconds"}}, "Did you mean 'metric'"),
        (SEEDS, {"command": TRAIN}, r"has no \$\{args\}"),
        (SEEDS, {"command": [*TRAIN, "${args_no_hyphens}"]}, "args_no_hyphens"),
        (SEEDS, {"command": [*TRAIN, "--seed=1", "${args}"]}, "'seed' is set twice"),
        (SEEDS, {"command": [*TRAIN, "--steps=${envvar:UNSET_STEPS}", "${args}"]}, "UNSET_STEPS is not set"),
        (SEEDS, {"command": ["${env}", "GRAVITY=2", *TRAIN, "${args}"]}, "sets GRAVITY=2"),
        (SEEDS, {"command": ["python", "mine.py", "${args}"]}, "must call"),
        (SEEDS, {"early_terminate": {"type": "hyperband", "min_iter": 3}}, "needs a metric"),
        (SEEDS, METRIC | {"early_terminate": {"type": "median", "min_iter": 3}}, "hyperband"),
        (SEEDS, METRIC | {"early_terminate": {"type": "hyperband"}}, "exactly one of min_iter and max_iter"),
        (SEEDS, METRIC | {"early_terminate": {"type": "hyperband", "max_iter": 27}}, "max_iter needs s"),
        (SEEDS, METRIC | {"early_terminate": {"type": "hyperband", "max_iter": 2, "s": 1}}, "no bracket"),
        (SEEDS, METRIC | {"early_terminate": {"type": "hyperband", "min_iter": 3, "eta": 1}}, "eta"),
        (
            PENDULUM | {"ddpg.polyak": {"values": [0.1]}},
            {"run_cap": 1},
            r"ddpg\.polyak.*no run of this study",
        ),
    ],
)
def test_a_faulty_sweep_is_refused_before_anything_runs(parameters, content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        ctrl_rl.sweep(write_sweep(tmp_path, parameters, **content), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_the_shipped_sweeps_are_valid(file, tmp_path):
    trial_settings = make_search(file, tmp_path, 5).list_settings()
    assert {settings["algo"] for settings in trial_settings} == {file.stem}
    assert len(set(map(repr, trial_settings))) == 5


def test_a_trial_omits_the_parameters_of_another_algorithm(tmp_path):
    parameters = PENDULUM | {
        "algo": {"values": ["ppo", "ddpg"]},
        "ppo.epochs": {"value": 3},
        "ddpg.polyak": {"value": 0.1},
    }
    file = write_sweep(tmp_path, parameters, method="grid")
    ppo_settings, ddpg_settings = make_search(file, tmp_path, None).list_settings()
    assert ppo_settings.keys() - ddpg_settings.keys() == {"ppo.epochs"}
    assert ddpg_settings.keys() - ppo_settings.keys() == {"ddpg.polyak"}
    # The algorithm that reads ddpg.polyak need not be among the first trials.
    assert make_search(file, tmp_path, 1).list_settings() == [ppo_settings]


def test_a_trial_has_the_settings_that_wandbs_agent_would_pass(tmp_path, monkeypatch):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

    monkeypatch.setenv("TASK", "pendulum")
    monkeypatch.setenv("DIGIT", "5")
    command = ["ctrl-rl", "train", "${envvar:TASK}", "--steps=${envvar:DIGIT}${envvar:DIGIT}0", "${args}"]
    parameters = {"options.layers": {"distribution": "q_uniform", "min": 2, "max": 8, "q": 2}}
    sweep = read_sweep(write_sweep(tmp_path, parameters, command=command))
    trial = sweep.sample_point(0, 0)
    arguments = create_sweep_command_args({"args": {key: {"value": value} for key, value in trial.items()}})
    assert sweep.get_fixed_settings() | trial == read_flags(
        create_sweep_command(command)[2:-1] + arguments["args"]
    )
    assert type(trial["options.layers"]) is int


def test_a_grid_steps_through_q_uniform_and_takes_each_value_once(tmp_path):
    parameters = {
        "envs": {"distribution": "q_uniform", "min": 2, "max": 8, "q": 2},
        "seed": {"values": [1, 1]},
    }
    trials = list(read_sweep(write_sweep(tmp_path, parameters, method="grid")).iterate_grid())
    assert trials == [{"envs": envs, "seed": 1} for envs in np.arange(2, 8, 2)]


@pytest.mark.slow
def test_no_trial_starts_after_the_target_is_reached(tmp_path):
    parameters = SEEDS | {
        key: {"value": value}
        for key, value in (SHORT_EVALUATION | {"task": "pendulum", "algo": "lqr"}).items()
    }
    file = write_sweep(
        tmp_path, parameters, method="grid", metric={"name": "survival", "goal": "maximize", "target": 0}
    )
    assert list(ctrl_rl.sweep(file, out=tmp_path / "out", workers=1, progress=False).runs) == ["trial-0"]
