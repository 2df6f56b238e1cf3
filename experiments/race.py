"""Seconds from launch to a score, beside Stable-Baselines3 and SBX. Run it on an idle machine.

Each side's candidates are screened on one seed, and its fastest is then timed on others. Every trial is a
separate process, with the whole machine.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import race_trial
from benchmarks.process import call_in_subprocess
from ctrl_rl.runs import files
from ctrl_rl.runs.report import Table
from publishing import publish_report, save_to_docs

TARGET_SCORES = {"HalfCheetah-v5": 4000, "Hopper-v5": 2000}
CTRL_RL_CANDIDATES = [("ctrl_rl", "PPO"), ("ctrl_rl", "DDPG")]
PEER_CANDIDATES = [
    ("SBX", "PPO, 64 envs, 1 thread"),
    *((library, algo) for algo in ("PPO, 64 envs", "PPO", "SAC", "TD3") for library in ("SB3", "SBX")),
    ("SBX", "TQC"),
]
SCREENING_SEED = 100
SEEDS = [20, 21, 22]
TIMEOUT_SECONDS = 400
PEER_TIMEOUT_FACTOR = 4
"""The peers' timeout is this many times ctrl_rl's seconds, which is the target speedup."""
OUTPUT_DIRECTORY = Path("runs/race")
NOTE = (
    "Median seconds until 8 episodes first average the score, including startup and compilation, and "
    "excluding evaluation. Cold is ctrl_rl with an empty compiler cache, on one seed."
)


def time_trial(trial, cache_directory):
    """A finished trial is read from its file, so that the race can be continued."""
    name = "-".join(str(value) for key, value in trial.items() if key != "limit")
    file = OUTPUT_DIRECTORY / f"{name}.json"
    if not file.exists():
        launched_trial = trial | {"launched": time.time()}
        result = call_in_subprocess(race_trial.run_trial, launched_trial, cache_directory=cache_directory)
        files.write(file, json.dumps(result))
    return trial | json.loads(file.read_text())


def run_race(task, score, seeds, peer_candidates):
    """Return the rows of the final timings, and every trial."""
    warm_cache = (OUTPUT_DIRECTORY / "cache").resolve()
    warm_cache.mkdir(exist_ok=True)
    trials = []

    def run_candidate(candidate, seed, timeout, cache_state="warm"):
        library, algo = candidate
        trial = {"task": task, "score": score, "library": library, "algo": algo, "cache": cache_state}
        trial |= {"seed": seed, "limit": timeout}
        with tempfile.TemporaryDirectory() as empty_cache:
            trials.append(time_trial(trial, empty_cache if cache_state == "cold" else warm_cache))
        return trials[-1]

    def find_fastest(candidates, timeout):
        """If none reaches the score in time, return the one with the highest score."""
        ranks = {}
        for candidate in candidates:
            trial = run_candidate(candidate, SCREENING_SEED, timeout)
            ranks[candidate] = (trial["seconds"], -trial["best"])
            timeout = min(timeout, trial["seconds"])
        return min(ranks, key=ranks.get)

    def time_candidate(candidate, seeds, timeout, cache_state="warm"):
        candidate_trials = [run_candidate(candidate, seed, timeout, cache_state) for seed in seeds]
        seconds = [trial["seconds"] for trial in candidate_trials]
        row = {
            key: candidate_trials[0][key] for key in ("task", "score", "library", "algo", "cache", "limit")
        }
        return row | {"seconds": median(seconds), "least": min(seconds), "most": max(seconds)}

    for candidate in CTRL_RL_CANDIDATES:
        run_candidate(candidate, SCREENING_SEED, 0, "filling")
    fastest = find_fastest(CTRL_RL_CANDIDATES, TIMEOUT_SECONDS)
    successful = [(trial["library"], trial["algo"]) for trial in trials if math.isfinite(trial["seconds"])]
    rows = [
        time_candidate(fastest, seeds, TIMEOUT_SECONDS),
        time_candidate(fastest, seeds[:1], TIMEOUT_SECONDS, "cold"),
    ]
    rows += [
        time_candidate(candidate, seeds, TIMEOUT_SECONDS) for candidate in successful if candidate != fastest
    ]
    peer_timeout = PEER_TIMEOUT_FACTOR * min(TIMEOUT_SECONDS, rows[0]["seconds"])
    rows.append(time_candidate(find_fastest(peer_candidates, peer_timeout), seeds, peer_timeout))
    return rows, [trial for trial in trials if trial["cache"] != "filling"]


def label_timeouts(rows):
    return [
        {key: "not reached" if value == math.inf else value for key, value in row.items()} for row in rows
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="HalfCheetah to 1,000 beside SBX, with one seed")
    is_quick = parser.parse_args().quick
    with files.lock_directory(OUTPUT_DIRECTORY):
        if is_quick:
            races = [run_race("HalfCheetah-v5", 1000, SEEDS[:1], PEER_CANDIDATES[:1])]
        else:
            races = [run_race(task, score, SEEDS, PEER_CANDIDATES) for task, score in TARGET_SCORES.items()]
    rows = []
    trials = []
    for race_rows, race_trials in races:
        rows += label_timeouts(race_rows)
        trials += label_timeouts(race_trials)
    publish_report(OUTPUT_DIRECTORY / "report.html", rows, NOTE, [])
    if not is_quick:
        save_to_docs("race", [Table("Seconds", rows), Table("Trials", trials)])


if __name__ == "__main__":
    main()
