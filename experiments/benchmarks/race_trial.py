"""One run of race.py, until it reaches its score or its timeout. Evaluation time is not counted."""

import math
import os
import tempfile
import time
from contextlib import suppress

from benchmarks.training_trial import ONE_XLA_THREAD

EPISODE_COUNT = 8
STEPS_BETWEEN_EVALUATIONS = {"PPO": 20_480, "other": 2048}

# From RL Baselines3 Zoo, which SBX also trains with.
ZOO_PPO = {
    "HalfCheetah-v5": {
        **{"batch_size": 64, "gamma": 0.98, "learning_rate": 2.0633e-5, "ent_coef": 0.000401762},
        **{"clip_range": 0.1, "n_epochs": 20, "gae_lambda": 0.92, "max_grad_norm": 0.8, "vf_coef": 0.58096},
    },
    "Hopper-v5": {
        **{"batch_size": 32, "gamma": 0.999, "learning_rate": 9.80828e-5, "ent_coef": 0.00229519},
        **{"clip_range": 0.2, "n_epochs": 5, "gae_lambda": 0.99, "max_grad_norm": 0.7, "vf_coef": 0.835671},
    },
}


class TrialEnded(Exception):
    """The trial has reached its score or its timeout."""


class Stopwatch:
    def __init__(self, trial):
        self.trial = trial
        self.evaluation_seconds = 0.0
        self.result = {"seconds": math.inf, "best": -math.inf}

    def get_seconds(self):
        return time.time() - self.trial["launched"] - self.evaluation_seconds

    def has_timed_out(self):
        return self.get_seconds() > self.trial["limit"]

    def record_score(self, steps, score):
        self.result |= {"steps": steps, "best": max(self.result["best"], score)}
        if score >= self.trial["score"]:
            self.result["seconds"] = self.get_seconds()
        if score >= self.trial["score"] or self.has_timed_out():
            raise TrialEnded


def run_ctrl_rl(trial, stopwatch):
    from ctrl_rl.runs.run import Run
    from ctrl_rl.workflows.job import isolate_torch_settings, resolve_job
    from ctrl_rl.workflows.trainer import Trainer

    def record_row(row):
        stopwatch.evaluation_seconds = trainer.record.seconds["evaluation"]
        if "eval_return" in row and row["step"]:
            stopwatch.record_score(row["step"], row["eval_return"])

    evaluation_interval = STEPS_BETWEEN_EVALUATIONS["PPO" if trial["algo"] == "PPO" else "other"]
    settings = {"task": trial["task"], "algo": trial["algo"].lower(), "seed": trial["seed"]}
    job = resolve_job(
        settings | {"evaluation.every": evaluation_interval, "evaluation.episodes": EPISODE_COUNT}
    )
    with tempfile.TemporaryDirectory() as out, isolate_torch_settings():
        trainer = Trainer(job, Run(out), time.perf_counter())
        trainer.track = record_row
        trainer.train([], lambda *_: None)


def make_peer_settings(trial, relu):
    """Return the number of envs, and the algorithm's arguments."""
    if trial["algo"] == "PPO":
        network = {"log_std_init": -2, "ortho_init": False, "activation_fn": relu, "net_arch": [256, 256]}
        return 1, ZOO_PPO[trial["task"]] | {"n_steps": 512, "policy_kwargs": network}
    if trial["algo"].startswith("PPO, 64 envs"):
        learning_rate = (
            (lambda remaining_fraction: 5e-4 * remaining_fraction) if trial["library"] == "SB3" else 3e-4
        )
        network = {"log_std_init": -0.5, "net_arch": [64, 64]}
        return 64, {
            "n_steps": 32,
            "batch_size": 256,
            "learning_rate": learning_rate,
            "policy_kwargs": network,
        }
    if trial["algo"] == "TD3":
        import numpy as np
        from stable_baselines3.common.noise import NormalActionNoise

        noise = NormalActionNoise(np.zeros(trial["actions"]), np.full(trial["actions"], 0.1))
        return 1, {"learning_starts": 10_000, "action_noise": noise}
    return 1, {"learning_starts": 10_000}


def run_peer(trial, stopwatch):
    if "1 thread" in trial["algo"]:
        os.environ["XLA_FLAGS"] = ONE_XLA_THREAD
    import gymnasium
    import torch
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.evaluation import evaluate_policy

    if trial["library"] == "SBX":
        import sbx as library
        from jax.nn import relu
    else:
        import stable_baselines3 as library
        from torch.nn import ReLU as relu
    torch.set_num_threads(os.cpu_count())
    name = trial["algo"].partition(",")[0]

    def make_envs(count):
        return vec_env.DummyVecEnv([lambda: gymnasium.make(trial["task"], disable_env_checker=True)] * count)

    evaluation_env = make_envs(EPISODE_COUNT)
    num_envs, arguments = make_peer_settings(trial | {"actions": evaluation_env.action_space.shape[0]}, relu)
    env = make_envs(num_envs)
    if name == "PPO":
        env = vec_env.VecNormalize(env, gamma=arguments.get("gamma", 0.99))
        evaluation_env = vec_env.VecNormalize(evaluation_env, training=False, norm_reward=False)
        evaluation_env.obs_rms = env.obs_rms
    model = getattr(library, name)("MlpPolicy", env, seed=trial["seed"], **arguments)

    class EvaluationCallback(BaseCallback):
        def _on_step(self):
            is_due = self.num_timesteps % STEPS_BETWEEN_EVALUATIONS["PPO" if name == "PPO" else "other"] == 0
            if stopwatch.has_timed_out() or (
                is_due and self.num_timesteps > arguments.get("learning_starts", 0)
            ):
                start_time = time.time()
                score = float(evaluate_policy(model, evaluation_env, EPISODE_COUNT, warn=False)[0])
                stopwatch.evaluation_seconds += time.time() - start_time
                stopwatch.record_score(self.num_timesteps, score)
            return True

    model.learn(2_000_000, EvaluationCallback())


def run_trial(trial):
    stopwatch = Stopwatch(trial)
    with suppress(TrialEnded):
        if trial["library"] == "ctrl_rl":
            run_ctrl_rl(trial, stopwatch)
        else:
            run_peer(trial, stopwatch)
    return stopwatch.result
