import inspect
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from legged_models import QUADRUPED

import ctrl_rl
from ctrl_rl.config.reading import flatten, read_yaml
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.design import read_design
from ctrl_rl.studies.sweep_file import read_sweep
from ctrl_rl.workflows.job import resolve_job
from fixtures import quick_train
from mjcf import QUADROTOR

DOCS = Path(__file__).parents[1] / "docs"


def read_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_env_example_of_extending_trains_with_its_phi_and_its_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, _ = read_examples("extending.md", "python")
    train = ctrl_rl.train
    gradient_counts = Counter()

    def count_gradients(function):
        """Count the times that an update differentiates the result of `function`."""

        def wrapper(*arguments):
            result = function(*arguments)
            if result.requires_grad:
                result.register_hook(lambda _: gradient_counts.update([function.__name__]))
            return result

        return wrapper

    def train_with_counters(task, phi, extra_losses, **settings):
        losses = [count_gradients(loss) for loss in extra_losses]
        return train(task, phi=count_gradients(phi), extra_losses=losses, threads=1, **settings)

    monkeypatch.setattr(ctrl_rl, "train", train_with_counters, raising=False)
    exec(example, {})
    config = Run("runs/mine").config
    update_count = (config.steps - config.ddpg.warmup_steps) * config.ddpg.updates_per_step
    assert update_count > 0
    assert gradient_counts["phi"] >= update_count / 2
    assert gradient_counts["gentle"] >= update_count / 2


def test_the_algorithm_example_of_extending_imitates_the_base_action(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, example = read_examples("extending.md", "python")
    exec(example, {})
    observations = np.random.default_rng(0).uniform(-0.01, 0.01, (20, 4))
    expected = quick_train("InvertedPendulum-v5", "runs/lqr", algo="lqr").controller(observations)
    assert Run("runs/imitator").controller(observations) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "ctrl_rl.workflows.machine.count_usable_cores", lambda: 1
    )  # Other tests run beside this one.
    exec("\n".join(read_examples("tutorial.md", "python")), {})
    assert Run(tmp_path / "runs/real-arm").summary["survival"] == 1


def test_the_examples_of_plants_run():
    names = {}
    exec("\n".join(read_examples("plants.md", "python")), names)
    assert names["path"].states.shape == (41, 8, 2) and names["gain"].grad.abs().min() > 0


@pytest.mark.slow
def test_the_examples_of_certificates_and_robots_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(QUADROTOR, "robot.xml")
    names = {}
    exec("\n".join(read_examples("certificates.md", "python") + read_examples("robots.md", "python")), names)
    assert 2.30447 < names["certificate"].level < 2.30448 and (names["ctrl"] > 9.81 / 4).all()


@pytest.mark.slow
def test_the_examples_of_walking_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(QUADRUPED, "scene.xml")
    quick_train("scene.xml", "runs/walk", algo="lqr", command={"type": "velocity"}, gait={"iterations": 8})
    short_run = {"gait.iterations": 1, "robot.episode_seconds": 1}
    monkeypatch.setattr(ctrl_rl, "train", partial(quick_train, **short_run), raising=False)
    names = {}
    exec("\n".join(read_examples("walking.md", "python")), names)
    assert np.linalg.norm(names["data"].qvel[:2]) == pytest.approx(0.8, abs=0.2)
    assert names["run"].config.gait.swing_height == 0.08


def test_the_examples_of_tabular_run():
    names = {}
    exec("\n".join(read_examples("tabular.md", "python")), names)
    assert names["best"].policy.tolist() == [0, 1] and names["learned"].values.shape == (100, 48, 4)


def test_the_theory_page_names_functions_that_exist():
    from ctrl_rl import tabular

    homes = [
        tabular,
        tabular.policies,
        tabular.rewards,
        tabular.sampling.Episodes,
        tabular.processes.LinearProcess,
    ]
    homes += [found for found in map(vars(tabular).get, tabular.__all__) if isinstance(found, type)]
    named = re.findall(r"`(\w+)\(\)`", (DOCS / "theory.md").read_text("utf-8"))
    assert (
        len(named) > 50 and [name for name in named if not any(hasattr(home, name) for home in homes)] == []
    )


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*DOCS.glob("*.md"), DOCS.parent / "README.md"]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)


def test_the_api_page_has_every_public_name_and_only_real_arguments():
    text = (DOCS / "api.md").read_text("utf-8")
    assert [name for name in ctrl_rl.__all__ if not re.search(rf"`{name}[`(]", text)] == []
    for name, arguments in re.findall(r"\| `(\w+)\((.*?)\)`", text):
        real = inspect.signature(getattr(ctrl_rl, name)).parameters
        assert set(re.findall(r"\w+", arguments)) <= set(real), name


def test_the_yaml_examples_are_valid(tmp_path):
    file = tmp_path / "example.yaml"
    file.write_text(*read_examples("configuration.md", "yaml"), "utf-8")
    assert resolve_job(flatten(read_yaml(file))).config.ppo.learning_rate == 1e-4
    for text, arms in zip(read_examples("experiments.md", "yaml"), (7, 4), strict=True):
        file.write_text(text, "utf-8")
        assert len([resolve_job(arm.settings) for arm in read_design(file).arms]) == arms
    file.write_text(*read_examples("sweeps.md", "yaml"), "utf-8")
    assert (
        resolve_job(read_sweep(file).get_fixed_settings() | read_sweep(file).sample_point(0, 0)).config.task
        == "Hopper-v5"
    )
