"""One timed training run. Each library is imported only in its own trials."""

import os
import tempfile
import time

TASK = "HalfCheetah-v5"
PPO_SAMPLES = 2048
PPO_EPOCHS = 10
BATCH_SIZE = 256
HIDDEN = {"ppo": [64, 64], "ddpg": [256, 256]}
DDPG_WARMUP = 256
ONE_XLA_THREAD = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
UNTIMED_STEPS = {"ppo": 2 * PPO_SAMPLES, "ddpg": DDPG_WARMUP + 64}
"""The first steps, in which a peer compiles."""


def time_ctrl_rl(trial):
    from ctrl_rl import train

    import_end_time = time.time()
    algo = trial["algo"]
    settings = {name: trial[name] for name in ("algo", "envs", "threads", "device", "steps")}
    settings["method"] = "lyapunov" if "method" in trial["contender"] else "plain"
    if algo == "ppo":
        settings["ppo"] = {
            "horizon": PPO_SAMPLES // trial["envs"],
            "minibatch": BATCH_SIZE,
            "epochs": PPO_EPOCHS,
            "critic_warmup": 0,
        }
    else:
        td3_options = dict.fromkeys(
            ["twin_critics", "target_smoothing", "delayed_actor", "layer_norm"], False
        )
        settings |= {"activation": "relu", "steps": trial["steps"] + DDPG_WARMUP}
        settings["ddpg"] = td3_options | {
            "batch": BATCH_SIZE,
            "updates_per_step": 1,
            "warmup_steps": DDPG_WARMUP,
        }
    evaluation = {"every": settings["steps"], "episodes": 1, "final_episodes": 1}
    with tempfile.TemporaryDirectory() as out:
        run = train(
            TASK,
            out=out,
            hidden=HIDDEN[algo],
            compile=True,
            evaluation=evaluation,
            progress=False,
            **settings,
        )
        return {
            "steps/s": trial["steps"] / run.summary["training_seconds"],
            "start-up s": import_end_time - trial["launched"] + run.metrics[0]["seconds"],
            "compile s": run.summary["compile_seconds"],
        }


def make_envpool_vec_env(num_envs):
    import envpool
    import numpy as np
    from stable_baselines3.common.vec_env import VecEnv

    pool = envpool.make_gymnasium(TASK, num_envs=num_envs)

    class EnvPoolVecEnv(VecEnv):
        def reset(self):
            return pool.reset()[0]

        def step_async(self, actions):
            self.actions = actions

        def step_wait(self):
            observation, reward, terminated, truncated, _ = pool.step(self.actions)
            ended = terminated | truncated
            infos = [{} for _ in range(num_envs)]
            ids = np.flatnonzero(ended)
            if len(ids):
                for index in ids:
                    infos[index]["terminal_observation"] = observation[index].copy()
                    infos[index]["TimeLimit.truncated"] = not terminated[index]
                observation[ids] = pool.reset(ids)[0]
            return observation, reward, ended, infos

        def get_attr(self, *_):
            return [None] * num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    return EnvPoolVecEnv(num_envs, pool.observation_space, pool.action_space)


def time_peer(trial):
    if trial["threads"] == 1:
        os.environ["XLA_FLAGS"] = ONE_XLA_THREAD
    import gymnasium
    import torch
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.callbacks import BaseCallback

    if trial["contender"].startswith("SBX"):
        from sbx import DDPG, PPO
    else:
        from stable_baselines3 import DDPG, PPO
    torch.set_num_threads(trial["threads"])
    algo = trial["algo"]
    num_envs = trial["envs"]
    rollout_start_times = {}

    def make_env():
        return gymnasium.make(TASK, disable_env_checker=True)

    kind = trial["vector env"]
    env = (
        make_envpool_vec_env(num_envs) if kind == "envpool" else getattr(vec_env, kind)([make_env] * num_envs)
    )
    common = {
        "batch_size": BATCH_SIZE,
        "policy_kwargs": {"net_arch": HIDDEN[algo]},
        "device": trial["device"],
    }
    if algo == "ppo":
        model = PPO("MlpPolicy", env, n_steps=PPO_SAMPLES // num_envs, n_epochs=PPO_EPOCHS, **common)
    else:
        model = DDPG(
            "MlpPolicy", env, learning_starts=DDPG_WARMUP, train_freq=1, gradient_steps=num_envs, **common
        )

    class TimingCallback(BaseCallback):
        def _on_rollout_start(self):
            rollout_start_times[self.model.num_timesteps] = time.time()

        def _on_step(self):
            return True

    untimed_steps = UNTIMED_STEPS[algo]
    model.learn(untimed_steps + trial["steps"], TimingCallback())
    rate = trial["steps"] / (time.time() - rollout_start_times[untimed_steps])
    env.close()
    learning_steps = untimed_steps - (DDPG_WARMUP if algo == "ddpg" else 0)
    return {
        "steps/s": rate,
        "start-up s": rollout_start_times[0] - trial["launched"],
        "compile s": max(
            0.0, rollout_start_times[untimed_steps] - rollout_start_times[0] - learning_steps / rate
        ),
    }
