"""Which parts of the method matter, on four regulation tasks."""

import argparse
from pathlib import Path

import ctrl_rl
from ctrl_rl.config.reading import flatten, read_yaml
from ctrl_rl.runs.run import Run
from ctrl_rl.studies.grid import expand_grid, format_point_name
from ctrl_rl.workflows.job import resolve_job
from publishing import plot_learning_curves, run_design, save_to_docs, select_tables

SETTINGS_FILE = Path(__file__).with_name("settings") / "ablation.yaml"
SEEDS = [20, 21, 22, 23, 24]
TUNING_SEEDS = [100, 101]
SOLUTION_SEED = 10
ALGOS = ("ppo", "ddpg")
EVALUATION_COUNT = 20
QUICK_SOLVER_EFFORT = 0.2

GREEDY = "Φ-greedy"
METHOD = "method"
PLAIN = "plain"
SHAPING = "shaping"
NO_HJB = "no HJB"
TD = "TD for HJB"
NO_CRITIC = "no Φ in critic"
NO_BASE = "no base action"
TUNED_ARMS = {METHOD: {"hjb.enabled": True}, PLAIN: {"method": "plain"}, NO_HJB: {"hjb.enabled": False}}
PAIRS = [(METHOD, rival) for rival in (PLAIN, SHAPING, NO_HJB, TD, NO_CRITIC, NO_BASE)] + [(NO_HJB, PLAIN)]


def solve_nominal_model(name, effort):
    """Return the directory of the HJB solution of the System `name`. An existing one is reused."""
    run = Run(f"runs/nominal/{name}-effort{effort}")
    if run.begun:
        ctrl_rl.resume(run.path)
    else:
        ctrl_rl.solve_hjb(name, out=run.path, seed=SOLUTION_SEED, solver={"effort": effort})
    return str(run.path)


def make_task_settings(task, entry, effort):
    settings = {"task": task, "compile": True} | flatten(entry["settings"])
    if "nominal" in entry:
        settings["solution"] = solve_nominal_model(entry["nominal"], effort)
    return settings


def select_read_settings(settings, shared_keys):
    """Return `settings` without those of `shared_keys` that the arm does not read."""
    ignored_settings = resolve_job(settings, optional_keys=shared_keys).ignored_settings
    return {key: value for key, value in settings.items() if key not in ignored_settings}


def align_evaluations(settings):
    """Evaluate after whole rollouts. Several evaluations within one would score the same policy."""
    config = resolve_job(settings).config
    rollout_steps = config.envs * (config.ppo.horizon if config.algo == "ppo" else 1)
    rollout_count = max(1, round(config.steps / EVALUATION_COUNT / rollout_steps))
    return settings | {"evaluation.every": rollout_steps * rollout_count}


def make_tuned_arms(task_settings, algo, entry):
    return {
        name: task_settings | {"algo": algo} | settings | flatten(entry[name])
        for name, settings in TUNED_ARMS.items()
    }


def make_ablation_arms(task_settings, algo, entry):
    arms = make_tuned_arms(task_settings, algo, entry)
    hjb = resolve_job(arms[METHOD]).config.hjb
    td_loss = {"hjb.enabled": True, "hjb.form": "td", "hjb.weight": hjb.weight, "hjb.fraction": hjb.fraction}
    return arms | {
        NO_CRITIC: arms[METHOD] | {"lyapunov.critic": False},
        NO_BASE: arms[METHOD] | {"lyapunov.base_action": False},
        TD: arms[NO_HJB] | td_loss,
        SHAPING: arms[PLAIN] | {"reward.shaping": entry[SHAPING]},
    }


def make_candidate_arms(task_settings, algo, entry):
    arms = make_tuned_arms(task_settings, algo, entry)
    candidates = {}
    if entry["grid"]:
        for name, settings in arms.items():
            for point in expand_grid(entry["grid"]):
                candidates[format_point_name(name, point)] = settings | point
    for weight in entry["weights"]:
        candidates[f"{SHAPING} {weight}"] = arms[PLAIN] | {"reward.shaping": weight}
    return candidates


def make_design(algos, seeds, tasks=None, effort=1, is_tuning=False):
    entries = read_yaml(SETTINGS_FILE)
    make_arms = make_candidate_arms if is_tuning else make_ablation_arms
    arms = {}
    comparisons = []
    for task in tasks or entries:
        entry = entries[task]
        task_settings = make_task_settings(task, entry, effort)
        floor = f"{task} {GREEDY}"
        greedy_settings = task_settings | {"algo": "lqr"} | flatten(entry.get(GREEDY, {}))
        arms[floor] = select_read_settings(greedy_settings, task_settings.keys())
        for algo in algos:
            prefix = f"{task} {algo} "
            for name, settings in make_arms(task_settings, algo, entry[algo]).items():
                arms[prefix + name] = align_evaluations(select_read_settings(settings, task_settings.keys()))
            if is_tuning:
                continue
            for arm, rival in PAIRS:
                comparison = {"arm": prefix + arm, "rival": prefix + rival}
                if rival == PLAIN:
                    comparison["floor"] = floor
                comparisons.append(comparison)
    return {"description": __doc__, "seeds": seeds, "arms": arms, "comparisons": comparisons}


def plot_arms(title, results, algos, arm_names):
    panels = {}
    for algo in algos:
        for task in read_yaml(SETTINGS_FILE):
            runs = {name: results.runs[f"{task} {algo} {name}"] for name in arm_names}
            runs[GREEDY] = results.runs[f"{task} {GREEDY}"]
            panels[f"{task}, {algo.upper()}"] = runs
    return plot_learning_curves(title, panels, column_count=4, floor=GREEDY)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--quick", action="store_true", help="PPO on the quadrotor, with two seeds and a low-effort solution"
    )
    mode.add_argument("--tune", action="store_true", help="the candidates for each arm, on other seeds")
    parser.add_argument("--algos", nargs="+", choices=ALGOS, default=ALGOS)
    arguments = parser.parse_args()
    algos = arguments.algos
    if arguments.quick:
        run_design(
            "ablation-quick", make_design(["ppo"], SEEDS[:2], ["quadrotor-payload"], QUICK_SOLVER_EFFORT)
        )
    elif arguments.tune:
        run_design("ablation-tuning", make_design(algos, TUNING_SEEDS, is_tuning=True))
    else:
        results = run_design("ablation", make_design(algos, SEEDS))
        tables = select_tables(results, "Scores", "Differences", "Catching up", "Steps to success")
        drawings = [
            plot_arms("Method and plain", results, algos, [METHOD, PLAIN]),
            plot_arms("All arms", results, algos, [METHOD, PLAIN, NO_HJB, TD, NO_CRITIC, NO_BASE, SHAPING]),
        ]
        save_to_docs("ablation", tables, drawings)


if __name__ == "__main__":
    main()
