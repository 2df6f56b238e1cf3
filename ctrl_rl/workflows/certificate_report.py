"""Plots of a certificate, and the HTML reports that show them."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctrl_rl.runs.files import Row
from ctrl_rl.runs.report import Drawing, Table, make_key_value_table, write_report
from ctrl_rl.runs.run import Run
from ctrl_rl.verification.bounds.enclosure import Enclosure
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.conditions.decrease import LyapunovDecrease

POINTS_PER_AXIS = 201
MAX_SLICES = 3
SLICE_WIDTH_INCHES = 4.3
SLICE_HEIGHT_INCHES = 4
MASK_LEVELS = (0.5, 1.5)
"""The contour levels between which a boolean array is true."""
LEGEND = "Blue is the proven region. In red, V increases; the cross is the counterexample."


def _draw_slice(axes: Axes, certificate: Certificate, coordinates: list[int]) -> None:
    """Plot the region over one or two coordinates of the state, with the others at the equilibrium."""
    loop = certificate.get_loop()
    ticks = np.linspace(loop.low[coordinates], loop.high[coordinates], POINTS_PER_AXIS).T
    grid_shape = (POINTS_PER_AXIS,) * len(coordinates)
    x = np.tile(loop.center, (*grid_shape, 1))
    x[..., coordinates] = np.stack(np.meshgrid(*ticks), -1)
    outputs = [loop.value, LyapunovDecrease().build_residual(loop), *np.take(loop.drift, coordinates)]
    results = Enclosure(loop.tape, outputs).evaluate_points(x.reshape(-1, loop.state_size))
    value, value_rate, *drift = results.T.reshape(-1, *grid_shape)
    is_inside = certificate.contains(x)
    if len(coordinates) == 1:
        axes.set(xlabel=f"x{coordinates[0]}", ylabel="V")
        axes.plot(ticks[0], value, color="black")
        axes.fill_between(ticks[0], value, certificate.level, where=is_inside, color="C0", alpha=0.5)
        return
    axes.set(xlabel=f"x{coordinates[0]}", ylabel=f"x{coordinates[1]}")
    axes.contourf(*ticks, value_rate > 0, MASK_LEVELS, colors="C3", alpha=0.2)
    axes.contourf(*ticks, is_inside, MASK_LEVELS, colors="C0", alpha=0.5)
    if loop.state_size == 2:
        axes.streamplot(
            ticks[0], ticks[1], drift[0], drift[1], density=0.7, color="gray", linewidth=0.5, arrowsize=0.6
        )
        if certificate.counterexample is not None:
            axes.plot(*certificate.counterexample, "x", color="C3", markersize=9, clip_on=False)
    axes.plot(*loop.center[coordinates], "k.")


def draw_certificate(title: str, certificate: Certificate) -> Drawing:
    """Return a figure of the region over each position and its velocity, if the state is ordered so.

    Args:
        title: Of the figure.
        certificate: Must have its traced loop.
    """
    state_size = certificate.get_loop().state_size
    velocity_offset = state_size // 2
    slice_count = min(state_size - velocity_offset, MAX_SLICES)
    slices = [[0]] if state_size == 1 else [[index, index + velocity_offset] for index in range(slice_count)]

    def draw_figure(figure: Figure) -> None:
        figure.set_size_inches(SLICE_WIDTH_INCHES * len(slices), SLICE_HEIGHT_INCHES)
        for axes, coordinates in zip(figure.subplots(1, len(slices), squeeze=False)[0], slices, strict=True):
            _draw_slice(axes, certificate, coordinates)
        figure.suptitle(title, fontsize="medium")

    return Drawing(title, draw_figure)


def write_certificate_report(file: Path, title: str, certificate: Certificate) -> None:
    """Write the figure and the fields of `certificate` to the HTML `file`, under `title`."""
    values = {name: value for name, value in certificate.to_dict().items() if name != "scope"}
    values |= {name: repr(values[name]) for name in ("level", "volume")}  # rounding could overstate them
    table = Table("Certificate", make_key_value_table("", values).rows, f"{LEGEND} {certificate.scope}")
    write_report(file, title, [draw_certificate(certificate.status, certificate)], [table])


def write_region_report(run: Run, certificate: Certificate, summary: Row) -> None:
    """Write report.html of `run`, whose objective is `region`, from its `certificate` and `summary`."""
    title = f"{run.path.resolve().name}: region of attraction of {summary['task']}"
    drawing = draw_certificate(certificate.status, certificate)
    write_report(run.report_file, title, [drawing], [make_key_value_table("Summary", summary)])
