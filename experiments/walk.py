"""Trains walking controllers, compiles them, and scores them in plain MuJoCo.

With no arguments it trains the built-in quadruped once, and writes an animation. With scene files it runs a
study over seeds.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from importlib import resources
from pathlib import Path

import mujoco
import numpy as np
from walk_scoring import NOTE, CompiledController, Simulation, score_controller

import ctrl_rl
from ctrl_rl.config.reading import flatten, read_yaml
from ctrl_rl.errors import InputError
from ctrl_rl.runs import files
from ctrl_rl.runs.run import Run
from ctrl_rl.runs.video import write_video
from ctrl_rl.studies.statistics import compute_mean_and_margin
from publishing import publish_report, run_design

QUADRUPED_FILE = Path(str(resources.files("ctrl_envs") / "quadruped.xml"))
ARMS = read_yaml(Path(__file__).with_name("settings") / "walk.yaml")
SEEDS = [20, 21, 22]
NOMINAL_EPISODE_COUNT = 20
DISTURBED_EPISODE_COUNT = 100
ANIMATION_COMMANDS = [([1, 0, 0], 2.0), ([0.5, 0, 1], 1.5), ([0, 0.5, 0], 1.5), ([0, 0, 0], 1.0)]
"""Each command, and the seconds for which it is held."""


def score_run(run):
    model = mujoco.MjModel.from_xml_path(run.config.task)
    controller = CompiledController(run.path)
    config = run.config
    returns = [row["eval_return"] for row in run.metrics if "eval_return" in row]
    nominal = score_controller(model, controller, NOMINAL_EPISODE_COUNT, config.seed)
    disturbed = score_controller(model, controller, DISTURBED_EPISODE_COUNT, config.seed, config.vary.push)
    return {
        "error, m/s": nominal.velocity_error,
        "error, rad/s": nominal.yaw_rate_error,
        "falls": nominal.fall_rate,
        "disturbed error, m/s": disturbed.velocity_error,
        "disturbed falls": disturbed.fall_rate,
        "first return": returns[0],
        "last return": returns[-1],
        "simulator steps": run.summary["simulator_steps"],
        "seconds": run.summary["seconds"],
    }


def load_scores(run):
    """Return the scores of a study's run. They are stored in it, so that a study can be extended."""
    scores_file = run.path / "walk-scores.json"
    if not scores_file.exists():
        files.write(scores_file, json.dumps(score_run(run)))
    return json.loads(scores_file.read_text("utf-8"))


def write_animation(run, file):
    simulation = Simulation(mujoco.MjModel.from_xml_path(run.config.task), CompiledController(run.path))
    poses = []
    for command, seconds in ANIMATION_COMMANDS:
        for _ in range(round(seconds / simulation.period)):
            simulation.step(command)
            poses.append(simulation.data.qpos.copy())
    write_video(file, simulation.model, np.array(poses), simulation.period)


def train_quadruped():
    run = Run("runs/walk")
    if run.begun:
        ctrl_rl.resume(run.path)
    else:
        ctrl_rl.train(QUADRUPED_FILE, out=run.path, command={"type": "velocity"})
    publish_report(run.path / "scores.html", [score_run(run)], NOTE, [])
    animation_file = run.path / "walk.webp"
    try:
        write_animation(run, animation_file)
    except InputError as error:
        print(f"No animation: {error}")
    else:
        print(f"Animation: {animation_file}")


def run_study(scene_files, arm_names):
    arms = {
        f"{file.parent.name} {name}": {"task": str(file)} | flatten(ARMS[name])
        for file in map(Path.absolute, scene_files)
        for name in arm_names
    }
    design = {"seeds": SEEDS, "settings": {"command.type": "velocity"}, "arms": arms}
    results = run_design("walk-study", design)
    rows = []
    with ProcessPoolExecutor() as executor:
        for arm, runs in results.runs.items():
            scores = list(executor.map(load_scores, runs))
            row = {"arm": arm}
            for name in scores[0]:
                values = np.array([score[name] for score in scores], float)
                row[name], row[f"{name} ±"] = map(float, compute_mean_and_margin(values))
            rows.append(row)
    note = f"{NOTE} ± is half of Student's 95% interval over {len(SEEDS)} seeds."
    publish_report("runs/walk-study/scores.html", rows, note, [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", type=Path, help="MJCF scenes, each in a directory of its own")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["method"], help="those of the study")
    arguments = parser.parse_args()
    if arguments.scenes:
        run_study(arguments.scenes, arguments.arms)
    else:
        train_quadruped()


if __name__ == "__main__":
    main()
