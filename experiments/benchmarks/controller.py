"""One call of a 64×64 policy: `Controller` and the exported C beside Stable-Baselines3."""

import subprocess
import tempfile
import timeit
from pathlib import Path
from statistics import median

import gymnasium
import numpy as np

import ctrl_rl
from ctrl_rl.runs.report import Table

CASES = {
    "HalfCheetah-v5": {"method": "plain"},
    "Humanoid-v5": {"method": "plain"},
    "quadrotor-mujoco": {"evaluation": {"episodes": 1, "final_episodes": 1}},
}
CALL_COUNT = 5000
NOTE = "Microseconds for one observation, on one thread. The quadrotor's has a base action and integrators."
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "controller.h"

int main(void) {
    static float observations[64][CONTROLLER_OBSERVATION_SIZE], action[CONTROLLER_ACTION_SIZE];
    controller_state state;
    controller_reset(&state);
    for (int row = 0; row < 64; ++row)
        for (int i = 0; i < CONTROLLER_OBSERVATION_SIZE; ++i)
            observations[row][i] = 2.f * rand() / RAND_MAX - 1;
    const clock_t start = clock();
    for (int call = 0; call < 100000; ++call)
        if (controller_step(&state, observations[call % 64], action)) return 1;
    printf("%f", 10.0 * (clock() - start) / CLOCKS_PER_SEC);
}
"""


class SpacesOnlyEnv(gymnasium.Env):
    def __init__(self, interface):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (interface.observation_size,))
        self.action_space = gymnasium.spaces.Box(*np.float32([interface.action_low, interface.action_high]))


def time_policy_call(task, directory, repeats):
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    run = ctrl_rl.train(task, out=directory, steps=4096, hidden=[64, 64], progress=False, **CASES[task])
    controller = run.controller
    peer = PPO("MlpPolicy", SpacesOnlyEnv(controller.interface), device="cpu")
    ctrl_rl.export(run)
    Path(directory, "driver.c").write_text(DRIVER)
    subprocess.run(
        ["cc", "-O2", "driver.c", "controller.c", "-lm", "-o", "driver"], cwd=directory, check=True
    )
    observation = np.random.default_rng(0).uniform(-1, 1, controller.interface.observation_size)
    timers = {
        "Stable-Baselines3": lambda: (
            timeit.timeit(lambda: peer.predict(observation, deterministic=True), number=CALL_COUNT)
            / CALL_COUNT
            * 1e6
        ),
        "Controller": lambda: (
            timeit.timeit(lambda: controller(observation), number=CALL_COUNT) / CALL_COUNT * 1e6
        ),
        "C": lambda: float(subprocess.check_output(Path(directory, "driver"))),
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(3 * repeats)]
    times = {name: median(timings[name] for timings in rounds) for name in timers}
    ratio = times["Stable-Baselines3"] / times["Controller"]
    return {"task": task, "observations": len(observation), **times, "peer ÷ Controller": ratio}


def measure(repeats):
    with tempfile.TemporaryDirectory() as directory:
        return [
            Table(
                "One call", [time_policy_call(task, Path(directory, task), repeats) for task in CASES], NOTE
            )
        ]
