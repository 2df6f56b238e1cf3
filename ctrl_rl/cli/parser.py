"""The commands' arguments and help. The flags of settings come from each command's config class."""

import argparse
from collections.abc import Callable
from typing import Any

import ctrl_rl
from ctrl_rl.cli import commands
from ctrl_rl.config.flags import format_flag_help

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]
type Handler = Callable[[argparse.Namespace], None]


def _add_command(
    subparsers: Subparsers, name: str, handler: Handler, description: str, **options: Any
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(
        name, help=description, description=description, allow_abbrev=False, **options
    )
    parser.set_defaults(handler=handler)
    return parser


def _add_command_with_settings(
    subparsers: Subparsers, name: str, handler: Handler, description: str, usage: str
) -> argparse.ArgumentParser:
    """Add a command whose positional argument and settings are parsed by `read_flags`, not by argparse."""
    parser = _add_command(
        subparsers,
        name,
        handler,
        description,
        usage=f"%(prog)s {usage} [--OPTION VALUE ...]",
        epilog=format_flag_help(name, positional_name=usage.split()[0]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(takes_settings=True)
    return parser


def _add_run_commands(subparsers: Subparsers) -> None:
    description = "Train a controller, and write it to a run directory."
    train = _add_command_with_settings(subparsers, "train", commands.run_train, description, "TASK --out DIR")
    description = "Solve a System's HJB equation, and write the controller to a run directory."
    solve = _add_command_with_settings(
        subparsers, "solve", commands.run_solve, description, "SYSTEM --out DIR"
    )
    for parser in (train, solve):
        parser.add_argument("--out", metavar="DIR", help="the run directory, which must not hold a run")
        parser.add_argument("--config", metavar="FILE", help="a YAML file of settings, which flags override")
    description = "Continue a run from its last checkpoint."
    resume = _add_command(subparsers, "resume", commands.run_resume, description)
    resume.add_argument("directory", metavar="DIR", help="the run directory")


def _add_evaluate_command(subparsers: Subparsers) -> None:
    description = "Score a run's saved controller."
    parser = _add_command_with_settings(subparsers, "evaluate", commands.run_evaluate, description, "DIR")
    parser.add_argument("--video", metavar="FILE", help="record three episodes, as .mp4, .gif or .webp")
    parser.add_argument("--episodes", metavar="N", help="number of episodes (default: as in the summary)")
    parser.add_argument("--seed", metavar="S", help="seed of the initial states (default: the run's)")
    parser.add_argument("--task", help="another task with the same observations and actions")


def _add_certify_command(subparsers: Subparsers) -> None:
    description = "Prove a region of attraction, for a run or a System."
    parser = _add_command_with_settings(
        subparsers, "certify", commands.run_certify, description, "DIR|SYSTEM"
    )
    parser.add_argument(
        "--lyapunov",
        metavar="V",
        help="the Lyapunov function, as file.py:name, or fit to train one (default: a solve's own, else fit)",
    )
    parser.add_argument(
        "--policy", metavar="FILE.py:NAME", help="the policy for a System (default: the constant trim input)"
    )
    parser.add_argument("--level", metavar="C", help="prove only this level of V (default: the largest)")
    parser.add_argument("--out", metavar="DIR", help="directory for the certificate (default: the run's)")
    parser.add_argument("--check", action="store_true", help="prove the stored certificate again")


def _add_export_command(subparsers: Subparsers) -> None:
    parser = _add_command(subparsers, "export", commands.run_export, "Write a controller as C source code.")
    parser.add_argument("directory", metavar="DIR", help="a run directory, or its controller.onnx")
    parser.add_argument("--out", metavar="DIR", help="output directory (default: the controller's)")
    parser.add_argument(
        "--prefix",
        metavar="NAME",
        default="controller",
        help="prefix of the file names and C identifiers (default: %(default)s)",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="export even if the solve has not converged or the sampled loop fails its check",
    )


def _add_study_arguments(parser: argparse.ArgumentParser, default_parent: str) -> None:
    parser.add_argument("file", metavar="FILE", help="the study's YAML file")
    parser.add_argument(
        "--out", metavar="DIR", help=f"output directory (default: {default_parent} and the file's name)"
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="number of concurrent runs (default: one per core)"
    )
    parser.add_argument(
        "--launcher", choices=["local", "slurm"], default="local", help="where to run (default: local)"
    )
    parser.add_argument(
        "--slurm", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="options for sbatch"
    )


def _add_study_commands(subparsers: Subparsers) -> None:
    description = "Run every arm and seed of an experiment file, and write a report."
    experiment = _add_command(subparsers, "experiment", commands.run_experiment, description)
    experiment.add_argument("--wandb", action="store_true", help="also log each run to Weights & Biases")
    _add_study_arguments(experiment, "runs/")

    description = "Search the parameter space of a W&B sweep file, locally or through W&B."
    sweep = _add_command(subparsers, "sweep", commands.run_sweep, description)
    sweep.add_argument("--wandb", action="store_true", help="create the sweep on W&B, and run an agent")
    sweep.add_argument(
        "--count", type=int, metavar="N", help="number of trials (default: run_cap, the grid's size, or 20)"
    )
    sweep.add_argument(
        "--method", choices=["grid", "random", "bayes"], help="search method (default: the file's)"
    )
    sweep.add_argument("--seed", type=int, default=0, metavar="S", help="seed of a random or Bayesian search")
    _add_study_arguments(sweep, "runs/sweeps/")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `ctrl-rl`. Each command sets `handler` to the function that runs it."""
    parser = argparse.ArgumentParser(prog="ctrl-rl", description=ctrl_rl.__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_run_commands(subparsers)
    _add_evaluate_command(subparsers)
    _add_certify_command(subparsers)
    _add_export_command(subparsers)
    _add_study_commands(subparsers)
    _add_command(subparsers, "tasks", commands.run_tasks, "List the built-in tasks.")
    return parser
