"""Statistics over seeds and tasks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit
from scipy.stats import bootstrap, trim_mean

CONFIDENCE = 0.95
RESAMPLE_COUNT = 5000
MAX_BOOTSTRAP_BATCH_ELEMENTS = 10**7
"""Bounds the memory of a statistic that compares all pairs of runs."""
TRIMMED_FRACTION = 0.25

Array = NDArray[Any]


def compute_mean_and_margin(samples: ArrayLike) -> tuple[Array, Array]:
    """Return the mean of `samples` over the first axis, and the half-width of Student's 95% interval.

    With one sample, the half-width is NaN.
    """
    values = np.asarray(samples, float)
    mean = values.mean(0)
    count = len(values)
    if count < 2:
        return mean, mean * np.nan
    quantile = stdtrit(count - 1, (1 + CONFIDENCE) / 2)
    return mean, quantile * values.std(0, ddof=1) / math.sqrt(count)


@dataclass(frozen=True)
class Curves:
    """A learning curve for each seed, on common steps.

    Args:
        steps: Env steps, shape (point_count,).
        values: Shape (seed_count, point_count).
    """

    steps: Array
    values: Array

    @classmethod
    def interpolate(cls, curves: list[tuple[list[float], list[float]]]) -> Self:
        """Return `curves`, each a pair of steps and values, interpolated at the union of their steps."""
        common_steps = np.unique(np.concatenate([steps for steps, _ in curves]))
        return cls(common_steps, np.array([np.interp(common_steps, *curve) for curve in curves]))


def find_first_crossing(steps: Array, values: Array, level: float) -> float:
    """Return the step at which the linear interpolation of `values` first reaches `level`, or infinity."""
    indices = np.flatnonzero(values >= level)
    if not len(indices):
        return math.inf
    segment = slice(max(indices[0] - 1, 0), indices[0] + 1)
    return float(np.interp(level, values[segment], steps[segment]))


def compute_interquartile_mean(*strata: Array, axis: int = -1) -> Array:
    """Return the mean of the middle half of the scores of all `strata`, whose runs are along `axis`."""
    return np.asarray(trim_mean(np.concatenate(strata, axis), TRIMMED_FRACTION, axis))


def compute_improvement_probability(*strata: Array, axis: int = -1) -> Array:
    """Return the probability that a run of an arm beats a run of its rival, averaged over tasks.

    A tie counts as one half.

    Args:
        *strata: The arm's scores on each task, then the rival's, each of shape (..., run_count).
        axis: Passed by `scipy.stats.bootstrap`, which always moves the runs to the last axis.
    """
    task_count = len(strata) // 2
    mean_signs = [
        np.sign(arm_scores[..., None] - rival_scores[..., None, :]).mean((-2, -1))
        for arm_scores, rival_scores in zip(strata[:task_count], strata[task_count:], strict=True)
    ]
    return np.asarray((1 + np.mean(mean_signs, 0)) / 2)


def compute_stratified_interval(
    statistic: Callable[..., Array], strata: Sequence[Array]
) -> tuple[float, float] | None:
    """Return the 95% percentile bootstrap interval, with each stratum resampled separately.

    Args:
        statistic: Takes the strata as positional arguments, and `axis`.
        strata: The scores on each task, each of shape (run_count,).

    Returns:
        The lower and upper bound, or None if a stratum has a single run.
    """
    if min(map(len, strata)) < 2:
        return None
    result = bootstrap(
        strata,
        statistic,
        n_resamples=RESAMPLE_COUNT,
        batch=max(1, MAX_BOOTSTRAP_BATCH_ELEMENTS // max(map(len, strata)) ** 2),
        vectorized=True,
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)
