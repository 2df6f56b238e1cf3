"""Training rates on a GPU, and where it is faster than the CPU. A part that lacks its package is skipped."""

import argparse
import tempfile
from itertools import product

import torch

import ctrl_rl
from publishing import publish_report

UPDATE_COUNT = 30
WIDTHS = (64, 128, 256)
CPU_SIZE_DIVISOR = 64
NOTE = (
    "Rates exclude startup, compilation and evaluation. The aims are for an H100. They do not measure how "
    "well these batch sizes learn."
)


def make_ppo_settings(task, simulator, envs):
    rollout_steps = 16 * envs
    settings = {"horizon": 16, "minibatch": rollout_steps // 4, "epochs": 4, "critic_warmup": 0}
    return {
        "task": task,
        "simulator": simulator,
        "envs": envs,
        "steps": UPDATE_COUNT * rollout_steps,
        "ppo": settings,
    }


def make_ddpg_settings(update_count):
    settings = {"warmup_steps": 256, "critic_warmup": 0, "updates_per_step": 1}
    return {
        "task": "HalfCheetah-v5",
        "algo": "ddpg",
        "envs": 16,
        "steps": 256 + update_count,
        "ddpg": settings,
    }


def make_width_settings(algo, width):
    """With batches of 256."""
    settings = {"task": "Walker2d-v5", "algo": algo, "hidden": [width] * 2, "steps": 32_768}
    if algo == "ddpg":
        settings |= {"steps": 2304, "ddpg": {"warmup_steps": 256, "batch": 256}}
    return settings


def measure_rate(settings, device):
    evaluation = {"every": settings["steps"], "episodes": 1, "final_episodes": 1}
    with tempfile.TemporaryDirectory() as out:
        summary = ctrl_rl.train(
            out=out, device=device, compile=True, evaluation=evaluation, progress=False, **settings
        ).summary
    learning_steps = summary["steps"] - settings.get("ddpg", {}).get("warmup_steps", 0)
    return {
        "rate": learning_steps / summary["training_seconds"],
        "compile seconds": summary["compile_seconds"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs it at a reduced size"
    )
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(
            "torch sees no CUDA device. ARGS='--device cpu' runs the same code at a reduced size."
        )
    divisor = 1 if device == "cuda" else CPU_SIZE_DIVISOR
    rows = []
    for part, target_rate, settings in (
        ("PPO on pendulum, steps/s", 10_000_000, make_ppo_settings("pendulum", "torch", 65_536 // divisor)),
        ("PPO on quadrotor, steps/s", 10_000_000, make_ppo_settings("quadrotor", "torch", 65_536 // divisor)),
        ("DDPG on HalfCheetah, updates/s", 2000, make_ddpg_settings(20_480 // divisor)),
        (
            "PPO on HalfCheetah with Warp, steps/s",
            1_000_000,
            make_ppo_settings("HalfCheetah-v5", "warp", 8192 // divisor),
        ),
    ):
        row = {
            "part": part,
            "envs": settings["envs"],
            "aim": target_rate,
            "rate": None,
            "compile seconds": None,
        }
        try:
            rows.append(row | measure_rate(settings, device) | {"left out": None})
        except ctrl_rl.InputError as error:
            rows.append(row | {"left out": str(error)})
    device_name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    publish_report("runs/gpu/report.html", rows, f"On {device_name}. {NOTE}", [])
    if device == "cuda":
        rows = [
            {"algo": algo, "width": width}
            | {name: measure_rate(make_width_settings(algo, width), name)["rate"] for name in ("cpu", "cuda")}
            for algo, width in product(("ppo", "ddpg"), WIDTHS)
        ]
        publish_report(
            "runs/gpu/devices.html", rows, "Steps per second on Walker2d-v5, with physics on the host.", []
        )


if __name__ == "__main__":
    main()
