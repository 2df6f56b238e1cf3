"""Bayesian search and Hyperband, mostly on closed-form objectives in place of training."""

import csv
import math
import signal
import subprocess
import time

import numpy as np
import pytest
import yaml
from scipy import stats

import ctrl_rl
from ctrl_rl import InputError, Interrupted, TrainingError
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.pruning import MetricHistory, TrialPruned, TrialPruner, should_prune
from ctrl_rl.studies.samplers import RANDOM_STARTUP_TRIALS, make_sampler
from ctrl_rl.studies.search_space import DISTRIBUTION_KEYS, read_parameters
from ctrl_rl.studies.sweep_file import Hyperband, Metric, SweepFile
from ctrl_rl.studies.trials import Trial, TrialFiles, TrialState
from fixtures import COMMAND, FILE

SPACE = {
    "ppo.learning_rate": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1e-1},
    "ppo.epochs": {"min": 1, "max": 20},
    "gamma": {"min": 0.0, "max": 1.0},
    "activation": {"values": ["tanh", "relu", "silu"], "probabilities": [0.5, 0.5, 0]},
}
BANDIT_SETTINGS = {
    "task": f"{FILE}:Peak",
    "algo": f"{FILE}:Bandit",
    "envs": 8,
    "steps": 192,
    "threads": 1,
    "evaluation": {"every": 32, "episodes": 1, "final_episodes": 1},
}
"""Seven evaluations. With options.rate below 1, a higher rate has a higher return at each but the first."""


def compute_loss(point):
    """Return a quadratic whose minimum is 0."""
    loss = ((math.log10(point["ppo.learning_rate"]) + 3.5) / 4) ** 2
    loss += ((point["ppo.epochs"] - 14) / 20) ** 2 + (point["gamma"] - 0.8) ** 2
    return loss if point["activation"] == "relu" else loss + 0.1


def run_search(directory, method, seed, trial_count, objective, goal="minimize", parameters=SPACE):
    """Return the trials of a sequential search. One whose objective is None fails."""
    directory.mkdir(exist_ok=True)
    sweep_file = SweepFile(method=method, parameters=parameters, metric=Metric(name="loss", goal=goal))
    sampler = make_sampler(sweep_file, None, seed, trial_count)
    trials = []
    for index in range(trial_count):
        trial_files = TrialFiles(directory, index)
        point = sampler.get_known_point(trial_files) or sampler.propose_point(trial_files, trials)
        value = objective(point)
        state = TrialState.FAILED if value is None else TrialState.FINISHED
        trials.append(Trial(trial_files, point, state, value))
    return trials


def list_points(trials):
    return [trial.point for trial in trials]


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_bayes_beats_random_with_the_same_number_of_trials(goal, sign, tmp_path):
    def find_best_loss(method, seed):
        directory = tmp_path / f"{method}{seed}"
        trials = run_search(directory, method, seed, 30, lambda point: sign * compute_loss(point), goal)
        assert all(point["activation"] != "silu" for point in list_points(trials))
        return min(map(compute_loss, list_points(trials)))

    bayes, random = (
        np.array([find_best_loss(method, seed) for seed in range(8)]) for method in ("bayes", "random")
    )
    assert np.median(bayes) < np.median(random) / 2
    assert (bayes < random).sum() >= 7


def test_bayes_is_repeatable_and_continues_as_if_uninterrupted(tmp_path):
    expected = list_points(run_search(tmp_path / "uninterrupted", "bayes", 0, 14, compute_loss))
    run_search(tmp_path / "continued", "bayes", 0, 11, compute_loss)
    assert list_points(run_search(tmp_path / "continued", "bayes", 0, 14, compute_loss)) == expected
    assert list_points(run_search(tmp_path / "other", "bayes", 1, 14, compute_loss))[-1] != expected[-1]
    random_points = list_points(run_search(tmp_path / "random", "random", 0, 14, compute_loss))
    assert random_points[:RANDOM_STARTUP_TRIALS] == expected[:RANDOM_STARTUP_TRIALS]
    assert random_points[RANDOM_STARTUP_TRIALS] != expected[RANDOM_STARTUP_TRIALS]


def test_a_stored_proposal_is_kept_for_other_results_and_refused_for_another_space(tmp_path):
    expected = list_points(run_search(tmp_path, "bayes", 0, 10, compute_loss))
    assert list_points(run_search(tmp_path, "bayes", 0, 10, lambda point: -compute_loss(point))) == expected
    with pytest.raises(InputError, match="trial-8-seed0 was proposed for other parameters"):
        run_search(
            tmp_path, "bayes", 0, 10, compute_loss, parameters=SPACE | {"gamma": {"min": 0.5, "max": 1}}
        )


@pytest.mark.parametrize("failure_value", [None, math.nan])
def test_bayes_avoids_the_region_where_trials_fail(failure_value, tmp_path):
    def compute_objective(point):
        return failure_value if point["gamma"] > 0.5 else (point["gamma"] - 0.2) ** 2

    gammas = []
    for seed in range(3):
        parameters = {"gamma": SPACE["gamma"]}
        trials = run_search(tmp_path / str(seed), "bayes", seed, 24, compute_objective, parameters=parameters)
        gammas += [trial.point["gamma"] for trial in trials[RANDOM_STARTUP_TRIALS:]]
    assert np.mean(np.greater(gammas, 0.5)) < 0.2


@pytest.mark.parametrize("distribution", sorted(DISTRIBUTION_KEYS))
def test_a_uniform_coordinate_has_the_distribution_of_a_random_draw(distribution):
    arguments = {"min": 1, "max": 6, "q": 2, "mu": 1, "sigma": 2, "value": 3, "values": [2, 7, 9]}
    entry = {key: value for key, value in arguments.items() if key in DISTRIBUTION_KEYS[distribution]}
    [(_, parameter)] = read_parameters({"x": entry | {"distribution": distribution}})
    coordinates = parameter.list_possible_indices() * 300 or np.linspace(0, 1, 900)
    decoded = [parameter.decode_coordinate(coordinate) for coordinate in coordinates]
    generator = np.random.default_rng(0)
    drawn = [parameter.sample_value(generator) for _ in range(900)]
    assert stats.ks_2samp(decoded, drawn, method="asymp").pvalue > 0.01
    assert type(decoded[0]) is type(drawn[0])
    restored = [parameter.decode_coordinate(parameter.encode_value(value)) for value in drawn]
    assert restored == pytest.approx(drawn)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        # The first two are the examples in W&B's documentation.
        ({"min_iter": 3}, [3, 9, 27, 81]),
        ({"max_iter": 27, "s": 2}, [3, 9]),
        ({"max_iter": 10, "s": 9, "eta": 2}, [1, 2, 5]),
        ({"min_iter": 2, "eta": 2.5}, [2, 5, 12, 31]),
    ],
)
def test_brackets_follow_wandb(schedule, expected):
    assert Hyperband(type="hyperband", **schedule).list_brackets()[:4] == expected


@pytest.mark.parametrize("eta", [2, 3, 4])
def test_the_best_fraction_of_the_trials_at_a_bracket_continues(eta):
    hyperband = Hyperband(type="hyperband", min_iter=1, eta=eta)
    for trial_count in (1, 2, 3, 4, 7, 10):
        losses = [float(rank**2) for rank in range(trial_count)]
        kept = [loss for loss in losses if not should_prune(hyperband, [loss], set(losses) - {loss})]
        assert kept == losses[: math.ceil(trial_count / eta)]


def test_only_strict_pruning_ignores_a_better_earlier_value():
    assert not should_prune(Hyperband(type="hyperband", min_iter=2), [0.0, 9.0], [1.0])
    assert should_prune(Hyperband(type="hyperband", min_iter=2, strict=True), [0.0, 9.0], [1.0])


def log_returns(directory, index, returns):
    """Log each return in every other row. Return how many were logged when the trial was pruned, or None."""
    trial_files = TrialFiles(directory, index)
    metric = Metric(name="eval_return", goal="maximize")
    pruner = TrialPruner(Hyperband(type="hyperband", min_iter=3), metric, trial_files.history_file, {})
    observe_row = pruner.make_observer(trial_files.run)
    for count, value in enumerate(returns, 1):
        observe_row({"step": 1000 * count - 1, "train_return": 0.0})
        try:
            observe_row({"step": 1000 * count, "eval_return": value})
        except TrialPruned:
            assert pruner.is_pruned
            return count
    assert not pruner.is_pruned
    return None


@pytest.mark.parametrize("seed", range(3))
def test_pruning_stops_poor_trials_at_brackets_and_keeps_the_best(seed, tmp_path):
    final_returns = np.random.default_rng(seed).uniform(1, 2, 30)
    learning_curve = 1 - np.exp(-np.arange(1, 21) / 5)
    counts = [
        log_returns(tmp_path, index, final * learning_curve) for index, final in enumerate(final_returns)
    ]
    assert counts[final_returns.argmax()] is None
    assert set(counts) == {None, 3, 9}
    assert sum(count or 20 for count in counts) < 0.5 * 20 * 30


def test_a_resumed_trial_is_not_pruned_at_a_bracket_that_it_passed(tmp_path):
    assert log_returns(tmp_path, 0, [1.0] * 4) is None
    assert log_returns(tmp_path, 1, [2.0] * 10) is None
    assert log_returns(tmp_path, 0, [1.0] * 10) == 9


def test_values_that_are_not_finite_are_no_iterations(tmp_path):
    assert log_returns(tmp_path, 0, [2.0] * 3) is None
    assert log_returns(tmp_path, 1, [1.0, math.nan, math.inf, 1.0, 1.0]) == 5


def write_bandit_sweep(directory, method, rate, **content):
    (directory / "base.yaml").write_text(yaml.safe_dump(BANDIT_SETTINGS))
    content = {
        "method": method,
        "metric": {"name": "eval_return", "goal": "maximize"},
        "early_terminate": {"type": "hyperband", "min_iter": 2},
        "parameters": {"options.rate": rate},
        "command": ["ctrl-rl", "train", "--config", str(directory / "base.yaml"), "${args}"],
    } | content
    file = directory / "sweep.yaml"
    file.write_text(yaml.safe_dump(content))
    return file


def get_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in directory.glob("trial-*/**/*") if file.is_file()}


@pytest.mark.slow
def test_a_pruned_trial_is_reported_last_and_is_not_run_again(tmp_path):
    """The rate "fast" fails in training, and 0.01 is pruned at the first bracket."""
    file = write_bandit_sweep(tmp_path, "grid", {"values": [0.3, 0.01, "fast", 0.7]})
    out = tmp_path / "out"
    with pytest.raises(TrainingError, match=r"(?s)1 of 4 runs failed.*trial-2-seed0"):
        ctrl_rl.sweep(file, out=out, workers=1, progress=False)
    rows = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert [(row["state"], row["iterations"]) for row in rows] == [("finished", "7")] * 2 + [("pruned", "2")]
    assert rows[2]["trial"] == "trial-1"
    assert "<td>pruned</td>" in (out / "report.html").read_text("utf-8")
    assert Run(out / "trial-1-seed0").metrics[-1]["step"] <= 32

    # Its value at the bracket does not make it the best trial, however high.
    history_file = TrialFiles(out, 1).history_file
    history = MetricHistory.read(history_file)
    history.values[-1] = 1e9
    history.write(history_file)
    modification_times = get_modification_times(out)
    results = ctrl_rl.sweep(file, out=out, count=2, progress=False)
    assert [row["trial"] for row in results.tables[0].rows] == ["trial-0", "trial-1"]
    assert list(results.runs) == ["trial-0"]
    assert get_modification_times(out) == modification_times
    file = write_bandit_sweep(tmp_path, "grid", {"values": [0.3, 0.01]}, metric={"name": "episodes"})
    with pytest.raises(InputError, match="was pruned by the metric 'eval_return'"):
        ctrl_rl.sweep(file, out=out)


@pytest.mark.slow
def test_an_interrupted_bayesian_sweep_ends_as_an_uninterrupted_one(tmp_path):
    rate = {"distribution": "log_uniform_values", "min": 0.001, "max": 0.5}
    file = write_bandit_sweep(tmp_path, "bayes", rate, run_cap=12)
    interrupted = tmp_path / "interrupted"
    with subprocess.Popen([*COMMAND, "sweep", file, "--out", interrupted, "--workers", "1"]) as process:
        while process.poll() is None and not TrialFiles(interrupted, 9).has_started:
            time.sleep(0.005)
        process.send_signal(signal.SIGTERM)
    assert not (interrupted / "report.html").exists()
    summary_times = {file: file.stat().st_mtime_ns for file in interrupted.glob("*/summary.json")}
    actual, expected = (
        [
            row | {"seconds": 0}
            for row in ctrl_rl.sweep(file, out=out, workers=1, progress=False).tables[0].rows
        ]
        for out in (interrupted, tmp_path / "uninterrupted")
    )
    assert actual == expected
    assert len(actual) == 12
    assert {row["state"] for row in actual} == {"finished", "pruned"}
    assert summary_times == {file: file.stat().st_mtime_ns for file in summary_times}


@pytest.mark.slow
@pytest.mark.usefixtures("short_verdict")
def test_a_solve_is_pruned_and_its_settings_are_still_checked(tmp_path, monkeypatch):
    from ctrl_rl.studies.workers import complete_run

    def run_in_this_process(requests, on_result, worker_count):
        for request in requests:
            on_result(request.directory, complete_run(request))

    def run_sweep(widths):
        content = {
            "method": "grid",
            "metric": {"name": "collocation_error"},
            "early_terminate": {"type": "hyperband", "min_iter": 2},
            "parameters": {"solver.width": {"values": widths}},
            "command": ["ctrl-rl", "solve", "scalar-cubic", "--solver.strategy=collocation", "${args}"],
        }
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content))
        return ctrl_rl.sweep(tmp_path / "sweep.yaml", out=tmp_path / "out", workers=1, progress=False)

    monkeypatch.setenv("WANDB_RUN_GROUP", "sweep")  # A worker sets it.
    monkeypatch.setattr("ctrl_rl.studies.launching.run_locally", run_in_this_process)
    (tmp_path / "out").mkdir()
    MetricHistory("collocation_error", [1, 2], [0.0, 0.0]).write(
        TrialFiles(tmp_path / "out", 99).history_file
    )
    [row] = run_sweep([4]).tables[0].rows
    assert (row["state"], row["iterations"]) == ("pruned", 2)
    with pytest.raises(InputError, match=r"was run with solver\.width = 4, and the file now asks for 6"):
        run_sweep([6])


def test_slurm_gets_a_bayesian_sweep_in_batches_of_distinct_points(tmp_path, monkeypatch):
    batches = []

    def fail_on_slurm(requests, on_result, *_):
        batches.append([request.settings["options.rate"] for request in requests])
        assert all(request.pruner is not None for request in requests)
        if len(batches) == 3:
            raise Interrupted("Stopped.")
        for request in requests:
            on_result(request.directory, "out of memory")

    monkeypatch.setattr("ctrl_rl.studies.launching.run_on_slurm", fail_on_slurm)
    file = write_bandit_sweep(tmp_path, "bayes", {"min": 0.0, "max": 1.0})
    with pytest.raises(Interrupted):
        ctrl_rl.sweep(file, out=tmp_path / "out", launcher="slurm", workers=4, progress=False)
    assert list(map(len, batches)) == [4, 4, 4]
    assert len({rate for batch in batches for rate in batch}) == 12


def test_a_proposal_with_invalid_settings_fails_and_the_sweep_continues(tmp_path, monkeypatch):
    def fail_locally(requests, on_result, worker_count):
        for request in requests:
            on_result(request.directory, "diverged")

    monkeypatch.setattr("ctrl_rl.studies.launching.run_locally", fail_locally)
    monkeypatch.setattr("ctrl_rl.studies.samplers.RANDOM_STARTUP_TRIALS", 0)
    file = write_bandit_sweep(tmp_path, "bayes", None, parameters={"gamma": {"values": [0.9, 2]}})
    with pytest.raises(TrainingError, match="8 of 8 runs failed") as raised:
        ctrl_rl.sweep(file, out=tmp_path / "out", count=8, progress=False)
    assert "diverged" in str(raised.value)
    assert "gamma: Input should be less" in str(raised.value)
