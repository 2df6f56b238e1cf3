"""The coordinates in which boxes are bisected."""

from typing import NamedTuple

import numpy as np

from ctrl_rl.compilation.tracing.tape import Tape
from ctrl_rl.dynamics.arguments import Array
from ctrl_rl.verification.bounds.enclosure import Enclosure
from ctrl_rl.verification.loop import TracedLoop

WHITENING_EXPONENT = 0.8
"""1 would whiten V's Hessian fully. On a cart-pole, this takes 60 times fewer boxes than the state's axes."""
ROOT_ENLARGEMENT = 1.001
"""Factor on the root box, so that rounding cannot leave a part of the domain uncovered."""


class Frame(NamedTuple):
    """Coordinates y with x = origin + axes·y, in which boxes are axis-aligned.

    Attributes:
        origin: Shape (state_dim,).
        axes: Shape (state_dim, state_dim).
        root: The corners in y of one box that covers the search set, each of shape (1, state_dim).
    """

    origin: Array
    axes: Array
    root: tuple[Array, Array]

    def make_enclosure(self, tape: Tape, outputs: list[int], threads: int) -> Enclosure:
        """Return an enclosure, over boxes in y, of `outputs` followed by the coordinates of x.

        Args:
            tape: Has x as its inputs.
            outputs: Nodes of `tape`.
            threads: Number of threads that compute bounds.
        """
        frame_tape = Tape(len(self.origin))
        x = [
            frame_tape.sum(zip(row, frame_tape.inputs, strict=True), offset)
            for row, offset in zip(self.axes.tolist(), self.origin.tolist(), strict=True)
        ]
        return Enclosure(frame_tape, [*frame_tape.replay(tape.pack(outputs), x), *x], threads)


def make_whitened_frame(loop: TracedLoop, whitening: Array) -> Frame:
    """Return a frame along V's principal axes, whose root box covers the whole domain.

    Args:
        loop: Gives the domain and the equilibrium.
        whitening: S, such that SᵀHS = I for V's Hessian H at the equilibrium.
    """
    half_widths = (loop.high - loop.low) / 2
    max_distances = np.maximum(loop.high - loop.center, loop.center - loop.low)
    rotation, singular_values, _ = np.linalg.svd(whitening / half_widths[:, None])
    ratios = (singular_values / singular_values[0]) ** WHITENING_EXPONENT
    axes = half_widths[:, None] * rotation * ratios
    # The inverse of axes, from its factors: a numerical inverse loses its digits on badly scaled states.
    radii = ROOT_ENLARGEMENT * np.abs(rotation / ratios).T @ (max_distances / half_widths)
    return Frame(loop.center, axes, (-radii[None], radii[None]))
