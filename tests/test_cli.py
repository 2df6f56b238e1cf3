import subprocess
import sys

import pytest

from ctrl_rl.cli import main
from ctrl_rl.config.reading import FIELDS
from ctrl_rl.runs.run import Run
from ctrl_rl.tasks.registry import get_registered_tasks


def test_train_evaluate_and_resume(tmp_path, capsys):
    config = tmp_path / "base.yaml"
    out = str(tmp_path / "[red] run")
    config.write_text("seed: 4\nsteps: 9\nppo: {epochs: 1}")
    flags = ["--steps", "1.28e2", "--envs", "4", "--hidden", "8", "8", "--threads", "1"]
    assert main(["train", "pendulum", "--out", out, "--config", str(config), *flags]) == 0
    output = capsys.readouterr()
    stored = Run(out).config
    assert (stored.seed, stored.steps, stored.hidden, stored.ppo.epochs) == (4, 128, (8, 8), 1)
    assert "128/128" in output.err and "left" in output.err and out in output.out
    for command in ("evaluate", "resume"):
        assert main([command, out]) == 0
        assert f"{Run(out).summary['return_mean']:.4g}" in capsys.readouterr().out


def test_tasks_lists_them_all(capsys):
    assert main(["tasks"]) == 0
    assert set(get_registered_tasks()) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train", "--out", "x"], "No task"),
        (["train", "pendulum", "--out", "x", "--config", "none.yaml"], "Cannot read"),
        (["train", "pendulum", "--out", "x", "--stpes", "5"], "Did you mean 'steps'"),
        (["train", "pendulum", "--out", "x", "--ddpg.batch", "5"], "algo ppo does not read it"),
        (["solve", "pendulum", "--out", "x", "--steps", "5"], "setting of train, not of solve"),
        (["certify", "pendulum", "--solver.effort", "5"], "setting of solve, not of certify"),
        (["resume", "x"], "holds no run"),
        (["evaluate", "x"], "holds no run"),
        (["experiment", "none.yaml"], "Cannot read"),
    ],
)
def test_a_mistake_gets_one_line(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "listed_flags", "absent_flags"),
    [
        ("train", {"--steps", "--ppo.clip", "--vary.mass"}, {"--solver.effort", "--objective"}),
        ("solve", {"--solver.effort", "--evaluation.final-episodes"}, {"--steps", "--evaluation.every"}),
        ("certify", {"--seed", "--region.width"}, {"--solver.effort", "--device"}),
        ("evaluate", {"--vary.mass", "--robot.escape"}, {"--steps", "--threads"}),
    ],
)
def test_help_lists_only_the_settings_of_its_command(command, listed_flags, absent_flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    words = set(capsys.readouterr().out.split())
    assert listed_flags <= words
    assert not absent_flags & words


def test_help_lists_every_setting_without_importing_torch():
    help_text = ""
    for name in ("train", "solve"):
        command = [sys.executable, "-X", "importtime", "-m", "ctrl_rl", name, "--help"]
        process = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "torch" not in process.stderr
        help_text += process.stdout
    for key in FIELDS.keys() - {"task", "format_version"}:
        assert f"--{key.replace('_', '-')} " in help_text


@pytest.mark.parametrize(
    ("config_text", "expected"),
    [
        ("seed: 1", {"task": "plant.py:b", "extra_losses": "losses.py:a"}),
        ("task: pendulum", {"extra_losses": ["losses.py:a", "plant.py:b"]}),
    ],
)
def test_the_last_name_of_a_list_is_the_task_unless_the_config_has_one(
    config_text, expected, tmp_path, monkeypatch
):
    def raise_arguments(out, config, **settings):
        raise LookupError(settings)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ctrl_rl.train", raise_arguments, raising=False)
    (tmp_path / "base.yaml").write_text(config_text)
    with pytest.raises(LookupError) as raised:
        main(["train", "--out", "x", "--config", "base.yaml", "--extra-losses", "losses.py:a", "plant.py:b"])
    assert raised.value.args == (expected,)


@pytest.mark.parametrize(
    "module", ["rich", "pydantic_core", pytest.param("torch._C", marks=pytest.mark.slow)]
)
def test_ctrl_c_during_an_import_stops_without_a_traceback(module, tmp_path):
    """The import hook turns KeyboardInterrupt into ImportError, as extension modules do."""
    code = f"""
import signal, sys

class InterruptingFinder:
    def find_spec(self, name, path, target=None):
        try:
            if name == {module!r}:
                signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
from ctrl_rl.cli import main
sys.exit(main())
"""
    command = [sys.executable, "-c", code, "train", "pendulum", "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (130, "Stopped.\n")
