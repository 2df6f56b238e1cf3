"""Each command from launch to exit, and each public function that has no command."""

import shlex
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.process import call_in_subprocess, profile_process
from ctrl_rl.runs.report import Table

EXAMPLES = Path(__file__).parents[2] / "examples"
LOAD_SCRIPT = "import ctrl_rl; ctrl_rl.Controller.load('hop')"
COMMANDS = [
    "--help",
    "train --help",
    "tasks",
    "train Hopper-v5 --steps 20480 --out hop",
    "train Hopper-v5 --steps 3000 --algo ddpg --out ddpg",
    "train envs/crane.xml --algo lqr --out crane",
    "resume hop",
    "evaluate hop",
    "export hop",
    "solve levitator.py:plant --out ball",
    "certify ball",
    "certify ball --check",
    "sweep sweep.yaml",
    "experiment study.yaml",
]
COLUMNS = ["seconds", "first_output", "peak_gb"]
BATCH_SIZES = [1, 100, 10_000, 100_000]
MIN_CALL_COUNT = 3
MIN_TIMED_SECONDS = 0.2


def time_commands():
    with tempfile.TemporaryDirectory() as directory:
        for example in EXAMPLES.iterdir():
            shutil.copytree(example, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
        times = {line: profile_process(["-m", "ctrl_rl", *shlex.split(line)], directory) for line in COMMANDS}
        return times | {"import and Controller.load": profile_process(["-c", LOAD_SCRIPT], directory)}


def time_functions():
    """Return the microseconds for each state, or for each state and step."""
    import torch

    import ctrl_rl

    solution = ctrl_rl.solve_hjb("vrabie-lewis", out="run", progress=False)
    system = solution.system
    controller = ctrl_rl.Controller.load("run")
    certificate = ctrl_rl.certify(system, lyapunov=lambda x: x.square().sum(-1), policy=lambda x: -x[..., 1:])
    kernel = ctrl_rl.fit_kernel("run", episodes=8, updates=50)
    env = ctrl_rl.SystemEnv(system)
    env.reset(seed=0)
    cases = {
        "Controller": (controller, 1, BATCH_SIZES),
        "Solution.policy": (solution.policy, 1, BATCH_SIZES),
        "Solution.cost_to_go": (solution.cost_to_go, 1, BATCH_SIZES),
        "Certificate.contains": (certificate.contains, 1, BATCH_SIZES),
        "kernel.value": (lambda x: kernel.value(system.state_cost, x), 1, BATCH_SIZES),
        "simulate": (
            lambda x: ctrl_rl.simulate(system, None, x, 20 * system.control_period),
            20,
            BATCH_SIZES,
        ),
        "SystemEnv.step": (lambda x: env.step([0.0]), 1, [1]),
    }
    rows = []
    for name, (function, step_count, batch_sizes) in cases.items():
        rows.append({"function": name})
        for batch_size in batch_sizes:
            x = torch.rand(batch_size, 2) - 0.5
            seconds = []
            while len(seconds) < MIN_CALL_COUNT or sum(seconds[1:]) < MIN_TIMED_SECONDS:
                start_time = time.perf_counter()
                function(x)
                seconds.append(time.perf_counter() - start_time)
            rows[-1][f"{batch_size:,}"] = 1e6 * median(seconds) / batch_size / step_count
    return {"rows": rows}


def measure(repeats):
    rounds = [time_commands() for _ in range(repeats)]
    rows = [
        {"command": line}
        | {name: round(median(getattr(profiles[line], name) for profiles in rounds), 2) for name in COLUMNS}
        for line in rounds[0]
    ]
    note = "Microseconds for each state, by the size of the batch, on a plant with two states."
    return [Table("Commands", rows), Table("Functions", call_in_subprocess(time_functions)["rows"], note)]
