"""One control period of a System: the compiled kernel, the VecEnv and SystemEnv, beside the eager step."""

import time
import timeit
from statistics import median

import numpy as np
import torch

import ctrl_rl
from ctrl_rl.dynamics.riccati import get_input_range
from ctrl_rl.dynamics.stepper import SystemStepper
from ctrl_rl.runs.report import Table
from ctrl_rl.tasks.registry import make_task

BUILT_IN_PLANTS = ("pendulum", "cartpole", "quadrotor", "stochastic-lq")
NETWORK_WIDTH = 32
ENV_COUNTS = (1, 64, 4096)
MIN_ROUND_SECONDS = 0.1
NOTE = (
    "Microseconds of CPU time for one step of all envs, on one thread, under random constant inputs. "
    "The VecEnv and SystemEnv include their resets."
)


def make_network_plant():
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(3, NETWORK_WIDTH, bias=False),
        torch.nn.Tanh(),
        torch.nn.Linear(NETWORK_WIDTH, NETWORK_WIDTH, bias=False),
        torch.nn.Tanh(),
        torch.nn.Linear(NETWORK_WIDTH, 2, bias=False),
    )
    return ctrl_rl.System(
        dynamics=lambda x, u: network(torch.cat([x, u], -1)),
        state_cost=lambda x: x.square().sum(-1),
        input_cost=1,
        state_bounds=([-1, -1], [1, 1]),
        input_bounds=(-1, 1),
        control_period=0.02,
        episode_seconds=5,
    )


def measure_microseconds(function, repeats):
    function()  # the first call may compile
    timer = timeit.Timer(function, timer=time.process_time)
    call_count = 1
    while timer.timeit(call_count) < MIN_ROUND_SECONDS / 2:
        call_count *= 2
    return median(timer.repeat(repeats, call_count)) / call_count * 1e6


def measure_system_env(system, action, repeats):
    env = ctrl_rl.SystemEnv(system)
    env.reset(seed=0)

    def step_env():
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()

    return measure_microseconds(step_env, repeats)


def measure_plant(name, task, num_envs, repeats):
    system = task.system
    random = np.random.default_rng(0)
    states = system.sample_initial_states(num_envs, random)
    inputs = get_input_range(system).sample_uniform(num_envs, random).astype(np.float32)
    actions = torch.from_numpy(inputs)
    eager_stepper = SystemStepper(system, compile=False)
    compiled_stepper = SystemStepper(system)
    if not compiled_stepper.is_compiled:
        raise RuntimeError(f"{name} does not step by the kernel, because {compiled_stepper.fallback_reason}.")
    vec_env = task.make_vec_env(num_envs, np.random.SeedSequence(0))
    eager_time = measure_microseconds(lambda: eager_stepper.step(states, inputs, random), repeats)
    kernel_time = measure_microseconds(lambda: compiled_stepper.step(states, inputs, random), repeats)
    return {
        "plant": name,
        "envs": num_envs,
        "eager": eager_time,
        "kernel": kernel_time,
        "VecEnv": measure_microseconds(lambda: vec_env.step(actions), repeats),
        "SystemEnv": measure_system_env(system, inputs[0], repeats) if num_envs == 1 else None,
        "eager ÷ kernel": eager_time / kernel_time,
    }


def measure(repeats):
    torch.set_num_threads(1)
    tasks = {name: make_task(name) for name in BUILT_IN_PLANTS}
    tasks[f"{NETWORK_WIDTH}×{NETWORK_WIDTH} network"] = make_task(make_network_plant())
    rows = [
        measure_plant(name, task, num_envs, repeats)
        for name, task in tasks.items()
        for num_envs in ENV_COUNTS
    ]
    return [Table("One step of a System", rows, NOTE)]
