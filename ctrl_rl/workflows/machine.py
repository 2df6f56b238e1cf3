"""Choosing `device`, `threads` and `compile` where the user has not.

The choices depend on the config and the hardware, never on a timing. Runs store them, since results depend on
them.
"""

import logging

import torch

from ctrl_rl.compilation.compiled_step import has_compiler
from ctrl_rl.config.workflows import CertifyConfig, ComputeConfig, SolveConfig, TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.rl.algorithm import Algorithm
from ctrl_rl.runs.provenance import count_usable_cores

MAX_DEFAULT_THREADS = 8
MIN_UPDATES_TO_COMPILE = 8_000
"""Approximate number of gradient steps at which the time saved exceeds that of a first compilation."""
MIN_SAMPLES_TO_COMPILE = 50_000_000
"""The same break-even point in samples, for few gradient steps on large batches."""
MIN_EFFORT_TO_COMPILE = 0.2
"""The same break-even point in `region.effort`."""
MIN_MULTIPLICATIONS_FOR_GPU = 3_000_000
"""Per layer and gradient step. An estimate of where CPU time equals the overhead of launching GPU kernels."""

logger = logging.getLogger("ctrl_rl")


def _choose_cpu_settings[ConfigT: ComputeConfig](config: ConfigT, is_worth_compiling: bool) -> ConfigT:
    compiles = is_worth_compiling if config.compile is None else config.compile
    if compiles and not has_compiler():
        logger.warning("No C++ compiler was found, so the update runs uncompiled, and slower.")
        compiles = False
    threads = config.threads or min(count_usable_cores(), MAX_DEFAULT_THREADS)
    return config.model_copy(update={"compile": compiles, "threads": threads})


def _choose_device(requested: str, is_gpu_faster: bool) -> str:
    if requested == "auto":
        return "cuda" if is_gpu_faster and torch.cuda.is_available() else "cpu"
    if requested == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no CUDA device. Use device cpu or auto.")
    return requested


def choose_training_machine(
    config: TrainConfig, algorithm: type[Algorithm], prefers_cpu: bool
) -> TrainConfig:
    """Choose the machine settings of a training run.

    Args:
        config: The run's config.
        algorithm: Estimates the number and size of the gradient steps.
        prefers_cpu: Whether the run executes user code that may hold CPU tensors.

    Returns:
        A copy of `config` with `device`, `threads` and `compile` decided.
    """
    update_count, batch_size = algorithm.estimate_workload(config)
    is_long = update_count >= MIN_UPDATES_TO_COMPILE or update_count * batch_size >= MIN_SAMPLES_TO_COMPILE
    is_large = batch_size * max(config.hidden, default=0) ** 2 >= MIN_MULTIPLICATIONS_FOR_GPU
    is_gpu_faster = (is_long and is_large and not prefers_cpu) or config.simulator in ("warp", "torch")
    device = _choose_device(config.device, is_gpu_faster)
    return _choose_cpu_settings(config.model_copy(update={"device": device}), is_long)


def choose_proof_machine[ConfigT: CertifyConfig](config: ConfigT) -> ConfigT:
    """Return a copy of `config` with `threads` and `compile` decided, for fitting and proving a region."""
    return _choose_cpu_settings(config, config.region.effort >= MIN_EFFORT_TO_COMPILE)


def choose_solver_machine(config: SolveConfig) -> SolveConfig:
    """Return a copy of `config` with `device`, `threads` and `compile` decided, for either objective."""
    if config.objective == "region":
        return choose_proof_machine(config.model_copy(update={"device": "cpu"}))
    device = _choose_device(config.device, is_gpu_faster=False)
    return _choose_cpu_settings(config.model_copy(update={"device": device}), is_worth_compiling=False)
