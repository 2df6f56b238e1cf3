"""The report of an HJB solution: plots of its cost-to-go, policy, error and trajectories."""

import math
from itertools import islice

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ctrl_rl.lyapunov.function import StateFunction
from ctrl_rl.runs import files
from ctrl_rl.runs.report import Curve, Drawing, Plot, Table, make_key_value_table, write_report
from ctrl_rl.runs.run import Run
from ctrl_rl.solvers.hjb.closed_loop import iterate_closed_loop
from ctrl_rl.solvers.hjb.function import HJBFunction
from ctrl_rl.solvers.hjb.solution import Solution
from ctrl_rl.solvers.hjb.validation import compute_greedy_residual

GRID_SIZE = 121
TRAJECTORY_COUNT = 8
MAX_TRAJECTORY_STEPS = 600
TRAJECTORY_DURATION = 20
"""In time constants of the problem."""
COLOR_LIMIT_QUANTILE = 0.99
FIGURE_INCHES = (13, 3)


def _select_coordinates(solution: Solution) -> list[int]:
    """Return the first angle, or else coordinate 0, and the coordinate that most affects its derivative."""
    first_index = min(solution.system.angles, default=0)
    if solution.system.state_size == 1:
        return [first_index]
    coupling = np.abs(solution.problem.model.A[first_index]) * solution.problem.scale
    coupling[first_index] = -1
    return [first_index, int(coupling.argmax())]


def _evaluate_panels(solution: Solution, x: Tensor, exact: StateFunction | None) -> dict[str, Tensor]:
    """Return the cost-to-go, the first input and the error at the states `x`, by title."""
    cost_to_go = solution.cost_to_go(x)
    panels = {"cost-to-go": cost_to_go, "input 0": solution.policy(x)[:, 0]}
    if exact is not None:
        return panels | {"cost-to-go less the exact one": cost_to_go - exact(x)}
    function = solution.make_function(dtype=torch.float64)
    assert isinstance(function, HJBFunction)
    residual, _ = compute_greedy_residual(function.value, function.minimizer, x)
    return panels | {"HJB residual": residual.detach()}


@torch.no_grad()
def _simulate_trajectories(solution: Solution) -> tuple[Tensor, Tensor]:
    """Return the times and the states of closed-loop trajectories. A state is NaN after an escape."""
    problem = solution.problem
    seconds = TRAJECTORY_DURATION * problem.time_constant
    period = max(solution.verdict.hold, min(problem.step_seconds, seconds / MAX_TRAJECTORY_STEPS))
    step_count = min(math.ceil(seconds / period), MAX_TRAJECTORY_STEPS)
    initial_states = solution.system.sample_domain(TRAJECTORY_COUNT, np.random.default_rng(0))
    generator = torch.Generator().manual_seed(0)
    # Unlike `simulate`, this stops integrating a trajectory at its escape, after which it can be very stiff.
    loop = iterate_closed_loop(
        problem, solution.value, initial_states, generator, period, policy=lambda x, _: solution.policy(x)
    )
    states = [step.state.where(step.is_active[:, None], torch.nan) for step in islice(loop, step_count + 1)]
    return period * torch.arange(step_count + 1), torch.stack(states)


def _draw_heatmap(figure: Figure, axes: Axes, ticks: Tensor, values: Tensor, is_signed: bool) -> None:
    pixels = values.view(GRID_SIZE, GRID_SIZE).T.numpy()
    left, right, bottom, top = ticks[:, [0, -1]].flatten().tolist()
    image = axes.imshow(pixels, origin="lower", extent=(left, right, bottom, top), aspect="auto")
    if is_signed:
        limit = np.nanquantile(np.abs(pixels), COLOR_LIMIT_QUANTILE)
        image.set(cmap="RdBu_r", clim=(-limit, limit))
    figure.colorbar(image)


def draw_solution(title: str, solution: Solution, exact: StateFunction | None = None) -> Drawing:
    """Return a figure of `solution` over two coordinates, with the others at the goal.

    Args:
        title: The title of the figure.
        solution: The solution to draw.
        exact: The exact cost-to-go. Without it, the error panel shows the HJB residual.
    """
    system = solution.system
    indices = _select_coordinates(solution)
    ticks = torch.tensor(np.linspace(system.domain.low[indices], system.domain.high[indices], GRID_SIZE).T)
    x = torch.tensor(system.goal).repeat(GRID_SIZE ** len(indices), 1)
    x[:, indices] = torch.cartesian_prod(*ticks).reshape(len(x), -1)
    panels = _evaluate_panels(solution, x, exact)
    times, states = _simulate_trajectories(solution)
    labels = [f"x{index}" for index in indices]

    def draw(figure: Figure) -> None:
        figure.set_size_inches(FIGURE_INCHES)
        *panel_axes, trajectory_axes = figure.subplots(1, len(panels) + 1)
        for axes, (name, values) in zip(panel_axes, panels.items(), strict=True):
            axes.set(title=name, xlabel=labels[0])
            if len(indices) == 1:
                axes.plot(ticks[0], values)
            else:
                _draw_heatmap(figure, axes, ticks, values, is_signed=axes is panel_axes[-1])
                axes.set(ylabel=labels[1])
        trajectory_axes.plot(times, states[..., indices[0]], linewidth=1)
        trajectory_axes.set(title="sample trajectories", xlabel="seconds", ylabel=labels[0])
        figure.suptitle(title, x=0, horizontalalignment="left")

    return Drawing(title, draw)


def _tabulate_state_ranges(solution: Solution) -> list[Table]:
    """Return a table of each coordinate's range in the validation, or none if every trajectory failed."""
    verdict = solution.verdict
    if verdict.state_min is None or verdict.state_max is None:
        return []
    low, high = (bound.tolist() for bound in solution.system.domain)
    rows = [
        {
            "state": f"x[{index}]",
            "lower bound": low[index],
            "minimum": verdict.state_min[index],
            "maximum": verdict.state_max[index],
            "upper bound": high[index],
        }
        for index in range(len(low))
    ]
    note = f"{verdict.bounds_exit_rate:.1%} of trajectories leave state_bounds, which is not a constraint."
    return [Table("Range of the states", rows, note)]


def write_solution_report(run: Run, solution: Solution, summary: files.Row) -> None:
    """Write the report.html of a solve.

    Args:
        run: The run, with its metrics already written.
        solution: Its solution.
        summary: The contents of its summary.json.
    """
    curves = []
    for strategy in ("collocation", "rollouts"):
        rows = [row for row in run.metrics if row.get(f"{strategy}_error")]
        if rows:
            errors = np.log10([row[f"{strategy}_error"] for row in rows])
            curves.append(Curve(strategy, [row["step"] for row in rows], errors))
    progress = Plot("Solving", "log10 of the relative error", curves, "model steps")
    status = "converged" if solution.converged else f"NOT CONVERGED: {solution.outcome.failure_reason}"
    title = f"{run.path.resolve().name}: HJB solution of {summary['task']}"
    scalars = {name: value for name, value in summary.items() if not isinstance(value, list)}
    tables = [*_tabulate_state_ranges(solution), make_key_value_table("Summary", scalars)]
    write_report(run.report_file, title, [draw_solution(status, solution), progress], tables)
