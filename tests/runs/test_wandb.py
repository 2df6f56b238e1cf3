"""With the real client: offline, and against a mock server on loopback. conftest blocks other hosts."""

import json
import os
import subprocess
import time

import pytest
import yaml

import ctrl_rl
from ctrl_rl import Interrupted
from ctrl_rl.runs import tracking
from ctrl_rl.runs.run import Run
from fixtures import COMMAND, quick_solve, quick_train, select_quick_settings
from wandb_server import Server

TASK = "InvertedPendulum-v5"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server() as running:
        for name, value in running.get_environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        yield running
        running.shutdown()


def wait_for_upload(run):
    """Return the W&B run id, once the mirror has removed its spool file."""
    deadline = time.monotonic() + 120
    while list((run.path / "wandb").glob("*.jsonl")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return json.loads((run.path / "wandb" / "run.json").read_bytes())["id"]


def list_metric_rows(history):
    return [
        {name: value for name, value in row.items() if not name.startswith("_")}
        for row in history
        if "step" in row
    ]


def test_the_client_reads_the_settings_that_disable_telemetry():
    import wandb

    settings = wandb.Settings()
    settings.update_from_env_vars(tracking.QUIET)
    assert settings.x_disable_stats
    assert settings.x_disable_machine_info
    assert settings.x_stats_coreweave_metadata_base_url.startswith("http://127.0.0.1")
    assert not wandb.env.error_reporting_enabled()


def test_nothing_is_sent_unless_asked(server, tmp_path):
    run = quick_train(TASK, tmp_path / "run", algo="lqr")
    assert not server.operations
    assert not (run.path / "wandb").exists()


@pytest.mark.slow
def test_a_stopped_and_resumed_run_is_one_wandb_run_with_each_row_once(server, tmp_path, monkeypatch, capfd):
    from ctrl_rl.workflows.trainer import Trainer

    log = Trainer._log

    def die_between_checkpoints(trainer):
        log(trainer)
        if trainer.steps >= 400:
            raise Interrupted("killed")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "_log", die_between_checkpoints)
        quick_train(TASK, tmp_path / "run", steps=768, checkpoint_every=256, wandb=True)
    name = wait_for_upload(Run(tmp_path / "run"))
    assert server.exit_codes[name] == 255
    assert list_metric_rows(server.history[name])[-1]["step"] == 400
    run = ctrl_rl.resume(tmp_path / "run", progress=False)
    assert wait_for_upload(run) == name
    assert list(server.configs) == [name]
    assert server.exit_codes[name] == 0
    untimed_rows = [
        [row | {"seconds": 0, "training_seconds": 0} for row in rows]
        for rows in (list_metric_rows(server.history[name]), run.metrics)
    ]
    assert untimed_rows[0] == untimed_rows[1]
    assert server.configs[name]["ppo.epochs"] == {"value": 2}
    assert server.uploads["controller.onnx"] == run.controller_file.read_bytes()
    assert "WARNING" not in capfd.readouterr().err
    assert "CommitArtifact" in server.operations
    assert any(file.endswith(".html") for file in server.uploads)


@pytest.mark.usefixtures("short_verdict")
@pytest.mark.slow
def test_a_solve_logs_its_iterations_offline(tmp_path):
    quick_solve("scalar-cubic", solver={"effort": 0.03, "width": 4}, out=tmp_path, wandb=True)
    [log] = (tmp_path / "wandb").glob(f"offline-run-*/run-{wait_for_upload(Run(tmp_path))}.wandb")
    assert log.read_bytes().count(b"collocation_error") >= 5
    assert b"controller.onnx" in log.read_bytes()


@pytest.mark.parametrize("failure", ["down", "no login"])
@pytest.mark.slow
def test_training_does_not_wait_for_wandb_and_is_kept_offline(server, failure, tmp_path, monkeypatch):
    server.is_down = True
    if failure == "no login":
        monkeypatch.delenv("WANDB_API_KEY")
        monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setattr(tracking, "UPLOAD_TIMEOUT_SECONDS", 0)
    run = quick_train(TASK, tmp_path / "run", wandb=True)
    assert run.finished
    assert failure == "no login" or not list(run.path.glob("wandb/offline-run-*"))
    [log] = (run.path / "wandb").glob(f"offline-run-*/run-{wait_for_upload(run)}.wandb")
    assert b"eval_return" in log.read_bytes()


@pytest.mark.parametrize("macro", ["${args}", "${args_json_file}"])
@pytest.mark.slow
def test_a_real_agent_runs_a_sweep_and_stops_a_run_early(server, macro, tmp_path):
    values = {
        "ppo": {"learning_rate": 1e-05, "epochs": 3},
        "hidden": [8, 4],
        "hjb.enabled": False,
        "steps": 2.56e2,
    }
    is_stopped = macro == "${args}"
    assignments = [("short", values)]
    if is_stopped:
        assignments.append(("long", values | {"steps": 1e7}))
    (tmp_path / "quick.yaml").write_text(
        yaml.safe_dump(select_quick_settings(TASK) | {"evaluation.every": 10**7, "compile": False})
    )
    command = ["${env}", "ctrl-rl", "train", TASK, "--config", "quick.yaml", macro]
    content = {"method": "random", "command": command, "parameters": {"gamma": {"values": [0.9]}}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content))

    def get_agent_commands(running):
        if "long" in running and (tmp_path / "runs/sweeps/sweep1/long/metrics.csv").exists():
            return [{"type": "stop", "run_id": "long"}]
        if running or not assignments:
            return []
        name, parameters = assignments.pop(0)
        return [
            {
                "type": "run",
                "run_id": name,
                "program": "",
                "args": {key: {"value": value} for key, value in parameters.items()},
            }
        ]

    server.on_heartbeat = get_agent_commands
    agent = subprocess.run(
        [*COMMAND, "sweep", "sweep.yaml", "--wandb", f"--count={len(assignments)}"],
        cwd=tmp_path,
        env=os.environ | {"WANDB_AGENT_MAX_INITIAL_FAILURES": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert agent.returncode == 0, agent.stderr
    assert "failed runs" not in agent.stderr, agent.stderr
    short, long = (Run(tmp_path / "runs/sweeps/sweep1" / name) for name in ("short", "long"))
    config = short.config
    assert (config.ppo.learning_rate, config.hidden, config.uses_hjb, config.steps) == (
        1e-5,
        (8, 4),
        False,
        256,
    )
    assert wait_for_upload(short) == "short"
    assert list_metric_rows(server.history["short"]) == short.metrics
    if is_stopped:
        assert not long.finished
        assert long.load_checkpoint()[1]["tick"] > 0
        assert wait_for_upload(long) == "long"
        assert server.exit_codes == {"short": 0, "long": 255}
