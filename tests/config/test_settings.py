import math
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ctrl_rl import InputError
from ctrl_rl.config.flags import read_flags
from ctrl_rl.config.reading import (
    build_config,
    config_to_yaml,
    flatten,
    list_fields,
    merge_settings,
    read_yaml,
)
from ctrl_rl.config.workflows import COMMAND_CONFIGS, TrainConfig
from ctrl_rl.config.yaml_files import MAX_FILE_BYTES
from ctrl_rl.workflows.job import resolve_job
from fixtures import double_integrator
from mjcf import QUADROTOR

EXPECTED = TrainConfig(
    task="Hopper-v5",
    steps=1_000_000,
    hidden=(32, 16),
    ppo={"learning_rate": 0.0001, "epochs": 5},
    ddpg={"twin_critics": False},
    hjb={"enabled": True},
)
FILE = """\
task: Hopper-v5  # é
steps: 1e6
hidden: [32, 16]
ppo:
  learning_rate: 1e-4
ppo.epochs: 5
ddpg.twin-critics: False
hjb: {enabled: yes}
"""


def format_doubling_alias(level):
    return f"k{level + 1}: &a{level + 1} [*a{level}, *a{level}]"


def parse_flags(line):
    return build_config(read_flags(shlex.split(line)))


@pytest.mark.parametrize(
    "line",
    [
        "Hopper-v5 --steps 1e6 --hidden 32 16 --ppo.learning-rate 1e-4 --ppo.epochs 5 "
        "--ddpg.twin-critics false --hjb.enabled",
        "--steps 1_000_000 --ppo.learning-rate 1e-4 --ppo.epochs 5 --ddpg.twin-critics off --hjb.enabled "
        "--hidden 32 16 Hopper-v5",
        "--task=Hopper-v5 --steps=1000000.0 '--hidden=[32, 16]' --ppo.learning_rate=0.0001 "
        "\"--ppo={'epochs': 5}\" --ddpg.twin_critics=False --hjb.enabled=True --phi=None",
    ],
)
def test_flags_mean_what_they_say(line):
    assert parse_flags(line) == EXPECTED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x --ppo.epoch 5", "Did you mean 'ppo.epochs'"),
        ("x --epochs 5", "Did you mean 'ppo.epochs'"),
        ("x --steps", "needs a value"),
        ("x --steps 1.5", "steps: .*integer"),
        ("x --gamma 1.2", "gamma: .*less than or equal to 1"),
        ("x --gamma nan", "gamma"),
        ("x --seed -1", "seed"),
        ("x --seed 1 --seed 2", "set twice"),
        ("x --seed 1 2", "Unexpected argument '2'"),
        ("x --ppo 3", "group of settings"),
        ("x --hidden [3", "well-formed"),
        ("x --hidden [064]", "064 is ambiguous"),
        ("x --algo lqr --method plain", "base action"),
    ],
)
def test_bad_flags_are_refused_with_the_cause(line, cause):
    with pytest.raises(InputError, match=cause):
        parse_flags(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_means_the_same_however_it_was_saved(encoding, newline, tmp_path):
    file = tmp_path / "mes réglages.yaml"
    file.write_text(FILE, encoding, newline=newline)
    assert build_config(flatten(read_yaml(file))) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: 1\nsteps: 2", "set twice"),
        ("ppo: {epochs: 1}\nppo.epochs: 2", "set twice"),
        ("steps: [", "Cannot read"),
        ("- a", "key: value"),
        ("task: !!python/object/apply:os.getcwd []", "Cannot read"),
        ("format_version: 99", "Upgrade"),
        ("seed: 2020-13-45", "month"),
        ("options: &a {b: *a}", "contains itself"),
        ("options: 3", "name: value"),
        ("seed: 010", "010 is ambiguous"),
        ("time: {total: 1:30}", "1:30 is ambiguous"),
        pytest.param(
            "\n".join(["k0: &a0 [1]", *map(format_doubling_alias, range(40))]), "aliases", id="aliases"
        ),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than", id="huge"),
    ],
)
def test_bad_files_are_refused_with_the_cause(text, cause, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        flatten(read_yaml(tmp_path / "bad.yaml"))


def test_your_own_options_are_set_one_by_one_and_keep_their_names_and_types():
    file = flatten(yaml.safe_load("options: {rate: 1e-4, name: '7', my-size: 1}\noptions.a.b: [1e3, x]"))
    flags = read_flags(["x", "--options.my-size=3", "--options.on", "False", "--options.kind", "soft"])
    expected = {"rate": 1e-4, "name": "7", "my-size": 3, "a.b": [1000, "x"], "on": False, "kind": "soft"}
    assert build_config(file | flags).options == expected
    with pytest.raises(InputError, match=r"options\.rate"):
        build_config({"task": "x", "options.rate": object()})


@given(st.text(), st.integers(0, 2**70), st.floats(1e-12, 1), st.lists(st.integers(1, 999), max_size=3))
def test_a_config_survives_its_file(task, seed, rate, hidden):
    config = TrainConfig(task=task, seed=seed, hidden=hidden, ppo={"learning_rate": rate})
    stored = yaml.safe_load(config_to_yaml(config))
    del stored["format_version"]
    assert build_config(flatten(stored)) == config


IN_SECONDS = {"total": 100, "discount_rate": 0.5, "warmup": 2, "noise": 0.3, "updates_per_second": 5}


@pytest.mark.parametrize("period", [0.05, 0.002])
def test_settings_in_seconds_mean_the_same_at_any_control_period(period):
    settings = {"task": "pendulum", "algo": "ddpg", "ddpg.noise": "ou", "control_period": period}
    job = resolve_job(flatten(settings | {"time": IN_SECONDS}))
    config = job.config
    ddpg = config.ddpg
    assert [config.steps * period, ddpg.warmup_steps * period, ddpg.ou_steps * period] == pytest.approx(
        [100, 2, 0.3]
    )
    assert [config.gamma ** (2 / period), config.steps * ddpg.updates_per_step] == pytest.approx(
        [1 / math.e, 500]
    )
    assert resolve_job(job.settings).config == config


def test_a_setting_given_in_both_seconds_and_steps_must_agree():
    with pytest.raises(InputError, match=r"time\.total makes steps 2000, not 5000"):
        resolve_job({"task": "pendulum", "time.total": 100, "steps": 5000})


def test_only_an_argument_turns_wandb_on(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(config_to_yaml(TrainConfig(task="pendulum", wandb=True)))
    for config in (file, {"task": "pendulum", "wandb": True}):
        assert not build_config(merge_settings(config, {}, None)).wandb
        assert build_config(merge_settings(config, {"wandb": True}, None)).wandb


def test_episode_seconds_is_resolved_stored_and_refused_for_other_tasks():
    job = resolve_job({"task": double_integrator(), "episode_seconds": 1.5})
    assert (job.task.episode_steps, job.config.episode_seconds) == (15, 1.5)
    assert resolve_job({"task": double_integrator(episode_seconds=7)}).config.episode_seconds == 7
    with pytest.raises(InputError, match=r"episode_seconds is for a ctrl_rl\.System"):
        resolve_job({"task": "Pendulum-v1", "episode_seconds": 3})


def test_a_config_of_format_1_gives_a_slow_system_the_timing_that_it_had(tmp_path):
    system = double_integrator(
        state_cost=lambda x: 1e-8 * x.square().sum(-1), control_period=None, episode_seconds=None
    )
    (tmp_path / "config.yaml").write_text("format_version: '1'\nalgo: lqr\n")
    config = resolve_job(merge_settings(tmp_path / "config.yaml", {}, system)).config
    assert (config.format_version, config.control_period, config.episode_seconds) == (2, 0.02, 5)
    assert resolve_job({"task": system}).config.episode_seconds > 100


def test_a_config_of_format_1_has_no_delay_compensation():
    job = resolve_job({"format_version": "1", "task": QUADROTOR, "algo": "lqr"})
    assert job.settings["robot.delay_compensation"] is False


TASK_FORMS = ["pendulum", "Hopper-v5", "./plant.py:system", "2link.py:arm", "~/a/plant.py:make", "../arm.XML"]


@pytest.mark.parametrize("task", TASK_FORMS)
@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--hidden 64 64", {"hidden": ["64", "64"]}),
        ("--hidden=[64,64]", {"hidden": [64, 64]}),
        ("--robot.pose -0.3 .6 1e-1", {"robot.pose": ["-0.3", ".6", "1e-1"]}),
        ("--robot.joints hip 2", {"robot.joints": ["hip", "2"]}),
        ("--extra-losses a.py:f ./b.py:g", {"extra_losses": ["a.py:f", "./b.py:g"]}),
        ("--compile", {"compile": True}),
    ],
)
def test_any_form_of_task_may_precede_or_follow_a_list_flag(flag, expected, task):
    for line in (f"{flag} {task}", f"{task} {flag}"):
        assert read_flags(line.split(), needs_task=True) == expected | {"task": task}
    words = f"{flag} {task} --seed 1".split()
    assert read_flags(words, needs_task=True) == expected | {"task": task, "seed": "1"}


@pytest.mark.parametrize("command", COMMAND_CONFIGS)
def test_every_setting_has_a_description(command):
    for key, field in list_fields(COMMAND_CONFIGS[command]).items():
        assert field.description.endswith("."), key
