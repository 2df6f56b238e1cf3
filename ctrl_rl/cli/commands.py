"""The command handlers. Each calls one public function with the parsed `arguments`, and prints."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctrl_rl
from ctrl_rl.cli.tables import print_table
from ctrl_rl.config.flags import read_flags
from ctrl_rl.config.reading import Settings, read_base_settings
from ctrl_rl.errors import InputError, TrainingError

TRAINING_COLUMNS = (
    "return_mean",
    "return_std",
    "survival",
    "success",
    "velocity_error",
    "yaw_rate_error",
    "trim_return_mean",
    "saved_policy",
    "episodes",
    "steps",
    "steps_per_second",
    "seconds",
)
REGION_COLUMNS = ("status", "level", "volume", "proof_seconds", "seconds")
SOLUTION_COLUMNS = (
    "converged",
    "residual",
    "lost",
    "mispredicted_rate",
    "worse_than_lqr_rate",
    "bounds_exit_rate",
    "max_excursion",
    "cost",
    "lqr_lost",
    "lqr_cost",
    "cost_beside_lqr",
    "seconds",
)


def _print_run(run: Any) -> None:
    summary = run.summary
    columns: tuple[str, ...] = TRAINING_COLUMNS
    if "converged" in summary:
        columns = SOLUTION_COLUMNS
    elif "level" in summary:
        columns = REGION_COLUMNS
    print_table("", [{name: summary[name] for name in columns if name in summary}])
    if run.controller_file.exists():
        print(f"Controller: {run.controller_file}")
    print(f"Report: {run.report_file}")
    if summary.get("level") == 0:
        raise TrainingError(f"No region was proven: {summary['reason']}.")
    if summary.get("flaw"):
        raise TrainingError("Do not rely on this controller: the solution has not converged.")


def _create_run(arguments: argparse.Namespace, workflow: Callable[..., object]) -> None:
    """Under a sweep agent, each run has its own directory, and is resumed if the agent sends it again."""
    from ctrl_rl.runs.run import Run
    from ctrl_rl.runs.tracking import get_sweep_run

    needs_task = "task" not in read_base_settings(arguments.config)
    settings = read_flags(arguments.settings, needs_task)
    sweep_run = get_sweep_run()
    if sweep_run is not None:
        sweep_id, run_id = sweep_run
        run = Run(Path(arguments.out or Path("runs", "sweeps", sweep_id), run_id))
    elif arguments.out is not None:
        run = Run(arguments.out)
    else:
        raise InputError("--out DIR is needed: a directory for the run.")
    if sweep_run is not None and run.begun:
        ctrl_rl.resume(run)
    else:
        workflow(out=run, config=arguments.config, **settings)
    _print_run(run)


def _read_target_and_settings(arguments: argparse.Namespace) -> tuple[str, Settings]:
    settings = read_flags(arguments.settings, needs_task=True)
    if "task" not in settings:
        raise InputError("Give the run directory.")
    target = settings.pop("task")
    return target, settings


def run_train(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl train`."""
    _create_run(arguments, ctrl_rl.train)


def run_solve(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl solve`."""
    _create_run(arguments, ctrl_rl.solve_hjb)


def run_resume(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl resume`."""
    _print_run(ctrl_rl.resume(arguments.directory))


def run_evaluate(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl evaluate`."""
    options = {name: getattr(arguments, name) for name in ("episodes", "seed", "task", "video")}
    directory, settings = _read_target_and_settings(arguments)
    scores = ctrl_rl.evaluate(directory, **options, **settings)
    by_change = scores.pop("success_by_change", None)
    print_table("", [scores])
    if by_change:
        print_table("Success rate with one randomization at a time", [by_change | {"all": scores["success"]}])


def run_certify(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl certify`."""
    target, settings = _read_target_and_settings(arguments)
    options = {name: getattr(arguments, name) for name in ("lyapunov", "policy", "level", "out")}
    if not arguments.check:
        certificate = ctrl_rl.certify(target, progress=True, **options, **settings)
    elif any(options[name] for name in ("lyapunov", "level", "out")):
        raise InputError(
            "--check proves the stored V and level, so it takes no --lyapunov, --level or --out."
        )
    else:
        certificate = ctrl_rl.check_certificate(target, policy=arguments.policy, progress=True, **settings)
    print(f"{certificate.status}: level {certificate.level!r}, volume at least {certificate.volume!r}")
    print(f"Limit: {certificate.reason}.\n{certificate.scope}")
    if not certificate.proven:
        raise TrainingError("The proof is not complete." if certificate.level else "No region was proven.")


def run_export(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl export`."""
    options = {name: getattr(arguments, name) for name in ("out", "prefix", "force")}
    written = ctrl_rl.export(arguments.directory, **options)
    print(f"Header: {written.header}\nSource: {written.source}")
    if written.growth is None:
        print("The sampled loop was not checked: the run had no model of its task.")
    else:
        print(f"At its equilibrium, the sampled loop has the spectral radius {written.growth:.6g}.")
    if (check := written.region_check) is not None:
        print(f"None of {check.trajectory_count} trajectories from the proven region escapes.")


def _get_launcher_options(arguments: argparse.Namespace) -> dict[str, Any]:
    pairs = (option.partition("=") for option in arguments.slurm)
    slurm = {name: value if equals else True for name, equals, value in pairs}
    return {"slurm": slurm} | {name: getattr(arguments, name) for name in ("out", "workers", "launcher")}


def _print_results(results: Any) -> None:
    for table in results.tables:
        print_table(table.title, table.rows)
    print(f"Report: {results.report_file}")


def run_experiment(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl experiment`."""
    _print_results(
        ctrl_rl.experiment(arguments.file, wandb=arguments.wandb, **_get_launcher_options(arguments))
    )


def run_sweep(arguments: argparse.Namespace) -> None:
    """Run `ctrl-rl sweep`."""
    from ctrl_rl.studies.wandb_sweep import sweep_with_wandb

    options = _get_launcher_options(arguments) | {"method": arguments.method, "seed": arguments.seed}
    if not arguments.wandb:
        _print_results(ctrl_rl.sweep(arguments.file, count=arguments.count, **options))
    elif any(value not in (None, {}, 0, "local") for value in options.values()):
        raise InputError("With --wandb the server leads the search, so only --count can be given.")
    else:
        sweep_with_wandb(arguments.file, arguments.count)


def run_tasks(_: argparse.Namespace) -> None:
    """Run `ctrl-rl tasks`."""
    from ctrl_rl.tasks.registry import describe_tasks

    print_table("", describe_tasks())
    print("Any Gymnasium id with Box actions works too, as do file.py:name and robot.xml.")
