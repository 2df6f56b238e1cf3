"""The measurements of sizes.py. Each is called in a new process, in an empty directory."""

import bisect
import shutil
import time
from itertools import count
from pathlib import Path

import gymnasium
import numpy as np
import yaml

import ctrl_rl
from ctrl_rl.runs.run import Run

TIMED_SECONDS = 4
ENV_SECONDS = 1e-3


def time_call(function, *arguments, **settings):
    start_time = time.perf_counter()
    function(*arguments, **settings)
    return time.perf_counter() - start_time


def make_trainer(settings):
    from ctrl_rl.workflows.job import resolve_job
    from ctrl_rl.workflows.trainer import Trainer

    defaults = {"task": "Walker2d-v5", "steps": 10**7, "ddpg.warmup_steps": 64, "ppo.critic_warmup": 0}
    return Trainer(
        resolve_job(defaults | settings, optional_keys=defaults.keys()), Run("."), time.perf_counter()
    )


def measure_steady_rate(trainer):
    """Return the env steps per second over whole rollouts, after compilation."""
    ticks = count()
    horizon = trainer.config.ppo.horizon

    def run_rollout():
        for _ in range(horizon):
            trainer.step(next(ticks))

    run_rollout()
    run_rollout()
    initial_steps = trainer.vec_env.steps
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < TIMED_SECONDS:
        run_rollout()
    trainer.agent.wait_for_updates()
    return (trainer.vec_env.steps - initial_steps) / (time.perf_counter() - start_time)


def measure_rate(settings):
    return {"steps/s": round(measure_steady_rate(make_trainer(settings)))}


def compare_with_physics(task):
    trainer = make_trainer({"task": task})
    training_rate = measure_steady_rate(trainer)
    vec_env = trainer.vec_env
    simulation = vec_env.backend.simulation
    frame_skip = trainer.job.task.frame_skip
    physics_seconds = []
    while sum(physics_seconds) < TIMED_SECONDS / 4:
        action = trainer.agent.act(vec_env.observation, len(physics_seconds))
        state = simulation.state.copy()
        simulation.ctrl = action.numpy()
        physics_seconds.append(time_call(simulation.step, nstep=frame_skip))
        simulation.state[:] = state
        vec_env.step(action)
    simulator_rate = vec_env.num_envs / np.mean(physics_seconds)
    return {
        "steps/s": round(training_rate),
        "physics alone": round(simulator_rate),
        "share": round(training_rate / simulator_rate, 2),
    }


class SlowStepWrapper(gymnasium.Wrapper):
    def step(self, action):
        deadline = time.process_time() + ENV_SECONDS
        while time.process_time() < deadline:
            pass
        return super().step(action)


def measure_slow_env(mode):
    def make_envs():
        return gymnasium.make_vec("Pendulum-v1", 8, mode, wrappers=[SlowStepWrapper])

    envs = make_envs()
    envs.reset(seed=0)
    simulator_rate = (
        8 * 200 / time_call(lambda: [envs.step(np.zeros((8, 1), np.float32)) for _ in range(200)])
    )
    training_rate = measure_steady_rate(make_trainer({"task": make_envs}))
    return {
        "steps/s": round(training_rate),
        "envs alone": round(simulator_rate),
        "share": round(training_rate / simulator_rate, 2),
    }


def time_checkpoint(task, size):
    trainer = make_trainer({"task": task, "algo": "ddpg", "ddpg.replay_size": size})
    replay = trainer.agent.replay
    replay.stored.rows.normal_()
    replay.size = replay.capacity
    save_seconds = time_call(trainer.save)
    time_fraction = save_seconds / (save_seconds + trainer.next_save - time.perf_counter())
    row = {
        "file GB": trainer.run.checkpoint_file.stat().st_size / 1e9,
        "save s": save_seconds,
        "share": time_fraction,
    }
    return row | {"restore s": time_call(trainer.restore)}


def time_planning(state_count):
    from ctrl_rl import tabular

    warmup_mdp = tabular.examples.random_mdp(1000, 4, 5, 0.99)
    tabular.q_learning(warmup_mdp, episodes=1)
    warmup_mdp.evaluate(warmup_mdp.solve().policy)
    mdp = tabular.examples.random_mdp(state_count, 4, 5, 0.99)
    return {
        "build s": time_call(tabular.MDP, mdp.P, mdp.R, 0.99),
        "solve s": time_call(mdp.solve),
        "evaluate s": time_call(mdp.evaluate, None),
        "occupancy s": time_call(mdp.occupancy, None),
        "Q-learning, 1M steps, s": time_call(tabular.q_learning, mdp, episodes=10_000, max_steps=100),
    }


def time_report(run_count):
    """Time the report on copies of one run, since training is timed elsewhere."""
    settings = {"task": "InvertedPendulum-v5", "steps": 6400, "ppo.epochs": 1}
    run = ctrl_rl.train(config=settings, out="one", progress=False)
    run.checkpoint_file.unlink()
    arms = [f"arm{index}" for index in range(run_count // 10)]
    config = run.config_file.read_text("utf-8")
    for arm in arms:
        for seed in range(10):
            copy = Run(shutil.copytree(run, f"runs/study/{arm}-seed{seed}"))
            copy.config_file.write_text(config.replace("seed: 0", f"seed: {seed}"), "utf-8")
    design = {"seeds": list(range(10)), "settings": settings, "arms": dict.fromkeys(arms)}
    Path("study.yaml").write_text(yaml.safe_dump(design))
    return {"seconds": time_call(ctrl_rl.experiment, "study.yaml", progress=False)}


def time_shortest_compiled_run(task, algo, compiles):
    from ctrl_rl.workflows.job import resolve_job

    settings = {"task": task, "algo": algo}
    lengths = range(2048, 10**7, 2048)

    def is_compiled(steps):
        return resolve_job(settings | {"steps": steps}).config.compile

    steps = lengths[bisect.bisect(lengths, False, key=is_compiled)]
    seconds = time_call(
        ctrl_rl.train, config=settings, steps=steps, compile=compiles, out="run", progress=False
    )
    return {"steps": steps, "seconds": round(seconds, 1)}
