"""Two runs in parallel, against one single-threaded run at a time."""

import tempfile
import time
from pathlib import Path
from statistics import median

import yaml

import ctrl_rl
from ctrl_rl.runs.report import Table

SETTINGS = {"task": "HalfCheetah-v5", "steps": 300_000, "threads": 1, "compile": True}
NOTE = (
    "PPO on HalfCheetah-v5. Steps per second over the whole `experiment` call, with startup and the report."
)


def measure_throughput(workers):
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "study.yaml")
        file.write_text(yaml.safe_dump({"seeds": list(range(workers)), "arms": {"ppo": SETTINGS}}))
        start_time = time.perf_counter()
        ctrl_rl.experiment(file, out=Path(directory, "out"), workers=workers, progress=False)
        return workers * SETTINGS["steps"] / (time.perf_counter() - start_time)


def measure(repeats):
    measure_throughput(1)  # Fill the compiler's cache.
    pairs = [(measure_throughput(1), measure_throughput(2)) for _ in range(repeats)]
    single_rate, parallel_rate = map(median, zip(*pairs, strict=True))
    ratios = [parallel / single for single, parallel in pairs]
    row = {
        "one run": single_rate,
        "two runs": parallel_rate,
        "ratio": median(ratios),
        "range": f"{min(ratios):.2f} to {max(ratios):.2f}",
    }
    return [Table("Parallel runs", [row], NOTE)]
