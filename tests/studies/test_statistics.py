import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, ttest_1samp

from ctrl_rl.config.reading import config_to_yaml
from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.runs import files
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.arm_results import ArmResult
from ctrl_rl.studies.design import Arm, Comparison, Design
from ctrl_rl.studies.results import publish_experiment
from ctrl_rl.studies.statistics import (
    Curves,
    compute_improvement_probability,
    compute_interquartile_mean,
    compute_mean_and_margin,
    compute_stratified_interval,
    find_first_crossing,
)
from ctrl_rl.studies.tables import tabulate_steps_to_success


@given(st.integers(0, 999), st.integers(2, 12))
def test_the_interval_is_students(seed, count):
    samples = np.random.default_rng(seed).normal(size=count)
    mean, margin = compute_mean_and_margin(samples)
    assert [mean - margin, mean + margin] == pytest.approx(
        list(ttest_1samp(samples, 0).confidence_interval())
    )


@pytest.mark.parametrize(("level", "step"), [(-1, 0), (2, 5), (4, 10), (5, 28), (7, math.inf)])
def test_the_first_crossing(level, step):
    assert find_first_crossing(np.array([0, 10, 20, 30]), np.array([0, 4, 1, 6]), level) == pytest.approx(
        step
    )


def test_curves_on_different_steps_are_aligned():
    curves = Curves.interpolate([([0, 10], [0, 2]), ([0, 5, 10], [1, 7, 3])])
    assert (curves.steps.tolist(), curves.values.tolist()) == ([0, 5, 10], [[0, 1, 2], [1, 7, 3]])


def test_steps_to_success_are_those_of_the_first_evaluation_at_the_threshold():
    def make_run(*success_rates):
        metrics = [
            {"step": 10 * n, "eval_return": 0, "eval_success": rate} for n, rate in enumerate(success_rates)
        ]
        return SimpleNamespace(summary={"success": success_rates[-1]}, metrics=metrics)

    runs = [make_run(0, 0.95, 0.5), make_run(0, 0.94, 1), make_run(0, 0, 0)]
    [row] = tabulate_steps_to_success([ArmResult(Arm("a", {}), dict(enumerate(runs)))]).rows
    assert (row["success"], row["median steps"], row["range"]) == (0.5, 20, "10 to never")


def test_a_comparison_with_known_answers(tmp_path):
    def write_runs(arm, final, curve):
        common = dict.fromkeys(("survival", "episodes", "steps", "simulator_steps", "seconds"), 1)
        common |= dict.fromkeys(("task", "commit", "versions", "hardware"), "x")
        # The second seed has easier initial states, which pairing must cancel.
        for seed, offset in enumerate((0, 50)):
            run = Run(tmp_path / arm.get_directory_name(seed))
            run.path.mkdir()
            run.config_file.write_text(config_to_yaml(TrainConfig(task="x", seed=seed)))
            files.write_json(
                run.summary_file, common | {"return_mean": final + offset, "steps": 100 * (len(curve) - 1)}
            )
            rows = [
                {
                    "step": 100 * n,
                    "eval_return": value + 3 * offset,
                    "seconds": 3 * n,
                    "training_seconds": n * n,
                }
                for n, value in enumerate(curve)
            ]
            files.write_csv(run.metrics_file, rows)
        return arm

    curves = {"floor": (10, [12]), "old": (30, [2, 12, 32]), "new": (34, [12, 37, 37])}
    arms = [write_runs(Arm(name, {}, threshold=30), *returns) for name, returns in curves.items()]
    design = Design(arms, (0, 1), (Comparison(arm="new", rival="old", floor="floor"),))
    scores, _, differences, times, catching, halfway = (
        table.rows for table in publish_experiment("t", design, tmp_path, {}).tables
    )
    assert [(row["median steps"], row["median seconds"]) for row in times] == [
        ("never", "never"),
        (100, 3),
        (50, 2),
    ]
    assert (scores[0]["return"], scores[0]["return ±"]) == pytest.approx((35, 12.706 * 25), rel=1e-4)
    assert [(row["less"], row["return"], row["return ±"]) for row in differences] == [
        ("old", 4, 0),
        ("floor", 24, 0),
    ]
    expected = {
        "level": 107,
        "over the floor": 20,
        "steps": 80,
        "steps ratio": 0.4,
        "seconds ratio": 0.2,
        "dip": 0,
    }
    assert {key: catching[0][key] for key in expected} == pytest.approx(expected)
    assert [halfway[0][key] for key in ("arm's steps", "rival's steps", "ratio")] == [40, 150, 40 / 150]


@given(st.integers(0, 2**32))
def test_pooled_statistics_agree_with_enumeration(seed):
    arm_scores, rival_scores = np.random.default_rng(seed).integers(5, size=(2, 3, 4)).astype(float)
    assert compute_interquartile_mean(*arm_scores) == pytest.approx(np.sort(arm_scores, None)[3:9].mean())
    wins = [mannwhitneyu(a, b).statistic / 16 for a, b in zip(arm_scores, rival_scores, strict=True)]
    assert compute_improvement_probability(*arm_scores, *rival_scores) == pytest.approx(np.mean(wins))


def test_the_bootstrap_keeps_the_tasks_apart():
    """Tasks at different levels, whose seeds all agree, leave nothing uncertain."""
    assert compute_stratified_interval(compute_interquartile_mean, [np.zeros(4), np.ones(4)]) == (0.5, 0.5)
    assert compute_stratified_interval(compute_interquartile_mean, [np.zeros(1), np.ones(4)]) is None


def test_the_bootstrap_interval_covers_the_truth_about_as_often_as_it_says():
    samples = np.random.default_rng(0).normal(size=(100, 3, 10)) + np.array([[-1], [0], [1]])
    intervals = [compute_stratified_interval(compute_interquartile_mean, list(strata)) for strata in samples]
    assert 0.86 <= np.mean([low < 0 < high for low, high in intervals]) < 1
