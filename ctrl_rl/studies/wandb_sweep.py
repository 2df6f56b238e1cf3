"""Runs a sweep file through the W&B server."""

import os
import subprocess
import sys
from pathlib import Path

from ctrl_rl.config.reading import read_yaml
from ctrl_rl.errors import InputError, TrainingError
from ctrl_rl.paths import PathLike, expand_path
from ctrl_rl.runs.tracking import QUIET, check_wandb
from ctrl_rl.studies.launching import Launcher
from ctrl_rl.studies.resolving import ArmResolver
from ctrl_rl.studies.search import check_sweep_settings_read, make_trial_arm
from ctrl_rl.studies.sweep_file import read_sweep


def sweep_with_wandb(file: PathLike, count: int | None = None) -> None:
    """Create the sweep on the W&B server, and run one agent for it on this machine.

    Args:
        file: The sweep's YAML file. One random trial is validated before anything is sent.
        count: The most trials that the agent runs. By default it runs until the sweep ends.

    Raises:
        InputError: The file is invalid, or the server did not create the sweep.
        TrainingError: The agent failed.
    """
    file = expand_path(file)
    sweep_file = read_sweep(file)
    resolver = ArmResolver(file, Launcher())
    point = sweep_file.sample_point(seed=0, trial_index=0)
    job = resolver.resolve_arm(make_trial_arm("first", sweep_file.get_fixed_settings(), point)).job
    check_sweep_settings_read(sweep_file, resolver, [job], point)
    check_wandb()
    os.environ.update(QUIET | {"WANDB_PROJECT": sweep_file.project or "ctrl_rl"} | dict(os.environ))
    import wandb

    try:
        sweep_id = wandb.sweep(read_yaml(file))
    except wandb.Error as error:
        raise InputError(f"W&B did not create the sweep: {error} Without --wandb it runs locally.") from None
    # The file's command names ctrl-rl, which is beside this Python even if its venv is not active.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    count_flags = [f"--count={count}"] if count else []
    command = [sys.executable, "-m", "wandb", "agent", *count_flags, sweep_id]
    if subprocess.run(command, env=dict(os.environ) | {"PATH": search_path}).returncode:
        raise TrainingError(f"The agent of sweep {sweep_id} failed.")
