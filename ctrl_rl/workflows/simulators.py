"""Which simulator steps the envs of training."""

from importlib.util import find_spec

import numpy as np
import torch

from ctrl_rl.config.workflows import TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.tasks.task import Task
from ctrl_rl.tasks.vec_env import VecEnv


def choose_simulator(task: Task, config: TrainConfig) -> str:
    """Return `config.simulator`, with "auto" resolved. Warp's physics differs, so it is never chosen."""
    if config.simulator != "auto":
        return config.simulator
    is_on_accelerator = torch.device(config.device).type != "cpu"
    return "torch" if is_on_accelerator and task.device_simulator == "torch" else "host"


def check_simulator(task: Task, config: TrainConfig) -> None:
    """Raise InputError if `config.simulator` does not run `task`, or is not installed."""
    if config.simulator != "auto":
        task.check_simulator(config.simulator)
    if config.simulator == "warp" and find_spec("mujoco_warp") is None:
        raise InputError("simulator warp needs the extra gpu: pip install 'ctrl_rl[gpu]'.")


def make_training_vec_env(task: Task, config: TrainConfig, seed: np.random.SeedSequence) -> VecEnv:
    """Return `config.envs` envs of `task` on the configured simulator, seeded by `seed`."""
    simulator = choose_simulator(task, config)
    training_task = task.get_training_task()
    return training_task.make_vec_env(
        config.envs, seed, config.threads or 1, simulator, torch.device(config.device)
    )
