"""Training beside Stable-Baselines3 and SBX.

Each library is first tried on every vector env and thread count. Its best is then timed again, interleaved
with the others', so that variation in the machine's load affects all alike. Every trial is a new process.
"""

import tempfile
import time
from itertools import product
from statistics import median

from benchmarks import training_trial
from benchmarks.process import call_in_subprocess
from ctrl_rl.runs.provenance import count_usable_cores
from ctrl_rl.runs.report import Table

VECTOR_ENVS = {
    ("ppo", "ctrl_rl"): [("mujoco.batch", 64), ("mujoco.batch", 128)],
    ("ppo", "peer"): [("DummyVecEnv", 64), ("DummyVecEnv", 128), ("SubprocVecEnv", 8)],
    ("ppo", "peer + envpool"): [("envpool", 64), ("envpool", 128)],
    ("ddpg", "ctrl_rl"): [("mujoco.batch", 1), ("mujoco.batch", 16)],
    ("ddpg", "peer"): [("DummyVecEnv", 1), ("DummyVecEnv", 16)],
    ("ddpg", "peer + envpool"): [("envpool", 16)],
}
CONTENDERS = ["ctrl_rl", "ctrl_rl + method", "SB3", "SBX", "SB3 + envpool", "SBX + envpool"]
MAX_THREADS = 8
SCREENING_STEPS = {"ppo": 30 * 2048, "ddpg": 960}
TIMED_STEPS = {"ppo": 100 * 2048, "ddpg": 3200}


def run_trial(trial, cache_directory):
    time_library = (
        training_trial.time_ctrl_rl if "ctrl_rl" in trial["contender"] else training_trial.time_peer
    )
    return trial | call_in_subprocess(
        time_library, trial | {"launched": time.time()}, cache_directory=cache_directory
    )


def generate_setups(algo, contender, device):
    kind = contender.replace("SB3", "peer").replace("SBX", "peer").removesuffix(" + method")
    for (vector_env, envs), threads in product(
        VECTOR_ENVS[algo, kind], sorted({1, 2, min(count_usable_cores(), MAX_THREADS)})
    ):
        yield {
            "algo": algo,
            "contender": contender,
            "vector env": vector_env,
            "envs": envs,
            "threads": threads,
            "device": device,
        }


def compare_libraries(algo, device, repeats, cache_directory):
    screening_trials = {
        contender: [
            run_trial(setup | {"steps": SCREENING_STEPS[algo]}, cache_directory)
            for setup in generate_setups(algo, contender, device)
        ]
        for contender in CONTENDERS
    }
    best_setups = {
        contender: max(trials, key=lambda trial: trial["steps/s"])
        for contender, trials in screening_trials.items()
    }
    timed_trials = {contender: [] for contender in CONTENDERS}
    with tempfile.TemporaryDirectory() as empty_cache:  # The first repeat compiles with an empty cache.
        for _, contender in product(range(repeats), CONTENDERS):
            timed_trials[contender].append(
                run_trial(best_setups[contender] | {"steps": TIMED_STEPS[algo]}, empty_cache)
            )
    rates = {contender: [trial["steps/s"] for trial in trials] for contender, trials in timed_trials.items()}
    rows = [
        {
            "contender": contender,
            **{key: best_setups[contender][key] for key in ("vector env", "envs", "threads")},
            "steps/s": round(median(rates[contender])),
            "range": f"{min(rates[contender]):,.0f} to {max(rates[contender]):,.0f}",
            "ours ÷ this": round(median(rates["ctrl_rl"]) / median(rates[contender]), 2),
            "start-up s": round(median(trial["start-up s"] for trial in trials), 1),
            "first compile s": round(trials[0]["compile s"], 1),
            "later compile s": round(trials[-1]["compile s"], 1),
            "peak GB": round(max(trial["peak GB"] for trial in trials), 2),
        }
        for contender, trials in timed_trials.items()
    ]
    all_trials = [
        trial for group in (screening_trials, timed_trials) for trials in group.values() for trial in trials
    ]
    return [Table(algo.upper(), rows), Table(f"Every trial of {algo.upper()}", all_trials)]


def measure(repeats, algo, device):
    with tempfile.TemporaryDirectory() as cache_directory:
        return compare_libraries(algo, device, repeats, cache_directory)
