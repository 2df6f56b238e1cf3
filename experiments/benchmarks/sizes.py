"""Every MuJoCo task, and how time and memory grow with each size. Nothing was tuned to these inputs."""

import tempfile

from benchmarks import size_trials as trials
from benchmarks.process import call_in_subprocess
from ctrl_rl.runs.report import Table
from ctrl_rl.tasks.registry import get_registered_tasks


def measure_tasks():
    names = sorted(name for name in get_registered_tasks() if name.endswith("-v5"))
    return [{"task": name} | call_in_subprocess(trials.compare_with_physics, name) for name in names]


def measure_env_counts():
    """With the default rollout of 2,048 steps, until there are more envs than that."""
    return [
        {"envs": count}
        | call_in_subprocess(trials.measure_rate, {"envs": count, "ppo.horizon": max(1, 2048 // count)})
        for count in (1, 8, 64, 512, 4096)
    ]


def measure_widths():
    return [
        {"algo": algo, "width": width}
        | call_in_subprocess(trials.measure_rate, {"algo": algo, "hidden": [width] * 2})
        for algo in ("ppo", "ddpg")
        for width in (64, 256, 1024)
    ]


def measure_python_env():
    return [
        {"vector env": mode} | call_in_subprocess(trials.measure_slow_env, mode) for mode in ("sync", "async")
    ]


def measure_replay_sizes():
    cases = [("HalfCheetah-v5", 10**5), ("HalfCheetah-v5", 10**6), ("Humanoid-v5", 10**6)]
    return [
        {"task": task, "steps": size} | call_in_subprocess(trials.time_checkpoint, task, size)
        for task, size in cases
    ]


def measure_state_counts():
    return [
        {"states": 10**power} | call_in_subprocess(trials.time_planning, 10**power)
        for power in (1, 3, 4, 5, 6)
    ]


def measure_reports():
    return [{"runs": runs} | call_in_subprocess(trials.time_report, runs) for runs in (20, 200, 2000)]


def measure_compilation():
    """The shortest runs that are compiled by default, with an empty cache, beside the same uncompiled."""
    rows = []
    for task, algo in [("Swimmer-v5", "ppo"), ("Swimmer-v5", "ddpg"), ("InvertedPendulum-v5", "ppo")]:
        rows.append({"task": task, "algo": algo})
        for label, compiles in {"compiled": None, "uncompiled": False}.items():
            with tempfile.TemporaryDirectory() as empty_cache:
                result = call_in_subprocess(
                    trials.time_shortest_compiled_run, task, algo, compiles, cache_directory=empty_cache
                )
            rows[-1] |= {"steps": result["steps"], f"{label} s": result["seconds"]}
    return rows


TABLES = {
    "MuJoCo tasks": (
        measure_tasks,
        "PPO with the defaults, beside the physics alone under the same actions.",
    ),
    "Envs": (measure_env_counts, "PPO on Walker2d-v5."),
    "Widths": (measure_widths, "Two hidden layers, on Walker2d-v5."),
    "A slow Python env": (measure_python_env, "PPO on eight envs that each compute for 1 ms a step."),
    "A full replay buffer": (
        measure_replay_sizes,
        "Share is the fraction of the time until the next checkpoint is due.",
    ),
    "States": (measure_state_counts, "A random sparse MDP with 4 actions and 5 successors."),
    "Reports": (measure_reports, "`experiment` on finished runs, ten seeds to an arm."),
    "Compiling": (measure_compilation, measure_compilation.__doc__),
}


def measure(repeats):
    """Each is measured once, since it shows scaling and not small differences."""
    return [Table(title, measure_rows(), note) for title, (measure_rows, note) in TABLES.items()]
