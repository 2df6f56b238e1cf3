"""Continuous control with Lyapunov-residual critics and HJB residual losses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctrl_rl import tabular as tabular
    from ctrl_rl.deploy.controller import Controller as Controller
    from ctrl_rl.dynamics.input_cost import LogCosine as LogCosine
    from ctrl_rl.dynamics.integrate import simulate as simulate
    from ctrl_rl.dynamics.system import System as System
    from ctrl_rl.errors import InputError as InputError
    from ctrl_rl.errors import Interrupted as Interrupted
    from ctrl_rl.errors import NotConverged as NotConverged
    from ctrl_rl.errors import TrainingError as TrainingError
    from ctrl_rl.rl.algorithm import Algorithm as Algorithm
    from ctrl_rl.solvers.hjb.solution import Solution as Solution
    from ctrl_rl.studies.experiment import experiment as experiment
    from ctrl_rl.studies.sweep import sweep as sweep
    from ctrl_rl.tasks.legged.robot import LeggedRobot as LeggedRobot
    from ctrl_rl.tasks.robot.robot import Robot as Robot
    from ctrl_rl.tasks.system_env import SystemEnv as SystemEnv
    from ctrl_rl.tasks.task import Task as Task
    from ctrl_rl.verification.certificate import Certificate as Certificate
    from ctrl_rl.workflows.certify import certify as certify
    from ctrl_rl.workflows.certify import check_certificate as check_certificate
    from ctrl_rl.workflows.evaluate import evaluate as evaluate
    from ctrl_rl.workflows.export import export as export
    from ctrl_rl.workflows.kernel import fit_kernel as fit_kernel
    from ctrl_rl.workflows.solve import solve_hjb as solve_hjb
    from ctrl_rl.workflows.stored_solution import load_solution as load_solution
    from ctrl_rl.workflows.train import resume as resume
    from ctrl_rl.workflows.train import train as train

# Loaded on first use, so that `Controller` and `--help` never import torch.
_HOMES = {
    "Algorithm": "rl.algorithm",
    "Certificate": "verification.certificate",
    "Controller": "deploy.controller",
    "InputError": "errors",
    "Interrupted": "errors",
    "LeggedRobot": "tasks.legged.robot",
    "LogCosine": "dynamics.input_cost",
    "NotConverged": "errors",
    "Robot": "tasks.robot.robot",
    "Solution": "solvers.hjb.solution",
    "System": "dynamics.system",
    "SystemEnv": "tasks.system_env",
    "Task": "tasks.task",
    "TrainingError": "errors",
    "certify": "workflows.certify",
    "check_certificate": "workflows.certify",
    "evaluate": "workflows.evaluate",
    "experiment": "studies.experiment",
    "export": "workflows.export",
    "fit_kernel": "workflows.kernel",
    "load_solution": "workflows.stored_solution",
    "resume": "workflows.train",
    "simulate": "dynamics.integrate",
    "solve_hjb": "workflows.solve",
    "sweep": "studies.sweep",
    "train": "workflows.train",
}
__all__ = [*_HOMES, "tabular"]


def __getattr__(name: str) -> Any:
    if name == "tabular":
        return import_module("ctrl_rl.tabular")
    if name not in _HOMES:
        raise AttributeError(f"module 'ctrl_rl' has no attribute {name!r}")
    return getattr(import_module(f"ctrl_rl.{_HOMES[name]}"), name)
