"""The parameters of a W&B sweep file, and their distributions."""

import math
import sys
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ctrl_rl.config.fields import Number, Positive, Section, Weight
from ctrl_rl.config.reading import validate
from ctrl_rl.errors import InputError, prefix_errors
from ctrl_rl.studies.design import MAX_RUNS

UNIFORM_DISTRIBUTIONS = ("uniform", "log_uniform", "log_uniform_values")
NORMAL_DISTRIBUTIONS = ("normal", "log_normal")
DISTRIBUTION_KEYS = {
    "constant": {"value"},
    "categorical": {"values", "probabilities"},
    "categorical_w_probabilities": {"values", "probabilities"},
    "int_uniform": {"min", "max"},
    **{name: {"min", "max"} for name in UNIFORM_DISTRIBUTIONS},
    **{f"q_{name}": {"min", "max", "q"} for name in UNIFORM_DISTRIBUTIONS},
    **{name: {"mu", "sigma"} for name in NORMAL_DISTRIBUTIONS},
    **{f"q_{name}": {"mu", "sigma", "q"} for name in NORMAL_DISTRIBUTIONS},
}
"""The keys that each distribution takes."""
PROBABILITY_SUM_TOLERANCE = 0.011
"""It admits thirds that are written as 0.33."""
MAX_EXPONENT = math.log(sys.float_info.max)
MIN_NORMAL_QUANTILE = 1e-9
"""The inverse CDF of a normal distribution is infinite at 0 and 1."""


class Parameter(Section):
    """One searched setting.

    A numeric distribution is a uniform or normal latent variable, which is then exponentiated (`log_`) and
    rounded (`q_`). A parameter's coordinate, which Bayesian search models, is the index of a categorical
    value, or else the quantile of the latent variable. A uniform quantile has the stated distribution.
    """

    value: Any = None
    """The value of a constant."""
    values: Annotated[tuple[Any, ...], Field(min_length=1)] | None = None
    """The values of a categorical distribution."""
    probabilities: tuple[Weight, ...] | None = None
    """The probability of each of `values`. By default they are equal."""
    distribution: str = "uniform"
    """A key of `DISTRIBUTION_KEYS`."""
    min: Number = math.nan
    """The lower bound. For log_uniform, its natural logarithm."""
    max: Number = math.nan
    """The upper bound. For log_uniform, its natural logarithm."""
    mu: Number = 0.0
    """The mean of a normal latent variable."""
    sigma: Positive = 1.0
    """The standard deviation of a normal latent variable."""
    q: Positive = 1.0
    """The quantization step. An integer gives integers."""

    @property
    def categories(self) -> Sequence[Any] | None:
        """The values of a constant or categorical parameter. None for a numeric one."""
        return (self.value,) if self.distribution == "constant" else self.values

    def list_possible_indices(self) -> list[int]:
        """Return the indices of the `categories` whose probability is not zero."""
        indices = range(len(self.categories or ()))
        return [index for index in indices if not self.probabilities or self.probabilities[index] > 0]

    def list_grid_values(self) -> Sequence[Any] | None:
        """Return the values that W&B's grid search takes, or None if it rejects the distribution.

        Each category occurs once. q_uniform steps from min, and excludes max.
        """
        if self.categories:
            return list({repr(value): value for value in self.categories}.values())
        if self.distribution == "int_uniform":
            return self._integers
        if self.distribution != "q_uniform":
            return None
        value_count = math.ceil(min((self.max - self.min) / self.q, MAX_RUNS + 1))
        values = [self.min + index * self.q for index in range(value_count)]
        return list(map(int, values)) if self.q.is_integer() and self.min.is_integer() else values

    def sample_value(self, generator: np.random.Generator) -> Any:
        """Return a value drawn from its distribution with `generator`."""
        choices = self._integers if self.distribution == "int_uniform" else self.categories
        if choices is not None:
            weights = np.divide(self.probabilities, sum(self.probabilities)) if self.probabilities else None
            return choices[generator.choice(len(choices), p=weights)]
        if self._is_normal:
            return self._transform_latent(generator.normal(self.mu, self.sigma))
        return self._transform_latent(generator.uniform(*self._latent_bounds))

    def decode_coordinate(self, coordinate: float) -> Any:
        """Return the value at `coordinate`: the index of a category, or else a quantile in [0, 1]."""
        if self.categories:
            return self.categories[int(coordinate)]
        if self.distribution == "int_uniform":
            integers = self._integers
            return integers[min(int(coordinate * len(integers)), len(integers) - 1)]
        if self._is_normal:
            quantile = min(max(coordinate, MIN_NORMAL_QUANTILE), 1 - MIN_NORMAL_QUANTILE)
            return self._transform_latent(NormalDist(self.mu, self.sigma).inv_cdf(quantile))
        low, high = self._latent_bounds
        return self._transform_latent(low + coordinate * (high - low))

    def encode_value(self, value: Any) -> float:
        """Return the coordinate of `value`. It is the inverse of `decode_coordinate`, up to quantization."""
        if self.categories:
            indices = {repr(self.categories[index]): index for index in self.list_possible_indices()}
            return indices[repr(value)]
        if self.distribution == "int_uniform":
            return (self._integers.index(value) + 0.5) / len(self._integers)
        latent = float(value)
        if self._is_logarithmic:
            latent = math.log(value) if value > 0 else -math.inf  # Quantization can round to zero.
        if self._is_normal:
            return NormalDist(self.mu, self.sigma).cdf(latent)
        low, high = self._latent_bounds
        return min(max((latent - low) / (high - low), 0.0), 1.0) if high > low else 0.0

    @property
    def _integers(self) -> range:
        return range(int(self.min), int(self.max) + 1)

    @property
    def _is_normal(self) -> bool:
        return self.distribution.endswith("normal")

    @property
    def _is_logarithmic(self) -> bool:
        return "log_" in self.distribution

    @property
    def _latent_bounds(self) -> tuple[float, float]:
        if self.distribution.endswith("log_uniform_values"):
            low, high = np.log([self.min, self.max]).tolist()
            return low, high
        return self.min, self.max

    def _transform_latent(self, latent: float) -> float:
        if self._is_logarithmic and latent > MAX_EXPONENT:
            raise InputError(
                f"{self.distribution} drew exp({latent:.4g}), which overflows. Try log_uniform_values."
            )
        value = math.exp(latent) if self._is_logarithmic else float(latent)
        if not self.distribution.startswith("q_"):
            return value
        step = int(self.q) if self.q.is_integer() else self.q
        return step * round(value / step)


def read_parameters(entries: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Parameter]]:
    """Yield the dotted name and the distribution of each parameter.

    Args:
        entries: A sweep file's `parameters`, which may be nested.
        prefix: The dotted name of the group that holds `entries`, with its final dot.

    Raises:
        InputError: A parameter is invalid.
    """
    for name, entry in entries.items():
        is_group = isinstance(entry, dict) and list(entry) == ["parameters"]
        if is_group and isinstance(entry["parameters"], dict):
            yield from read_parameters(entry["parameters"], f"{prefix}{name}.")
            continue
        with prefix_errors(f"parameter {prefix + name!r}"):
            parameter = _read_parameter(entry)
        yield prefix + name, parameter


def _infer_distribution(entry: dict[str, Any]) -> str:
    if "values" in entry:
        return "categorical"
    if "value" in entry:
        return "constant"
    return "int_uniform" if all(isinstance(entry.get(key), int) for key in ("min", "max")) else "uniform"


def _read_parameter(entry: Any) -> Parameter:
    if not isinstance(entry, dict):
        raise InputError(f"write it as {{value: {entry}}} or {{values: [...]}}.")
    parameter = validate(Parameter, {"distribution": _infer_distribution(entry)} | entry)
    distribution = parameter.distribution
    if distribution not in DISTRIBUTION_KEYS:
        raise InputError(f"distribution must be one of {', '.join(DISTRIBUTION_KEYS)}, got {distribution!r}.")
    keys = DISTRIBUTION_KEYS[distribution]
    if unused_keys := entry.keys() - keys - {"distribution"}:
        raise InputError(f"its distribution is {distribution}, which takes no {min(unused_keys)}.")
    if "value" in keys and "value" not in entry:
        raise InputError(f"{distribution} needs `value`.")
    if "values" in keys:
        _check_categories(parameter)
    if "min" in keys:
        _check_bounds(parameter)
    return parameter


def _check_categories(parameter: Parameter) -> None:
    if not parameter.values:
        raise InputError(f"{parameter.distribution} needs `values`.")
    if parameter.probabilities is None:
        return
    if len(parameter.probabilities) != len(parameter.values):
        raise InputError("it needs a probability for each of its values.")
    if abs(sum(parameter.probabilities) - 1) > PROBABILITY_SUM_TOLERANCE:
        raise InputError(f"its probabilities must sum to 1, not {sum(parameter.probabilities):g}.")


def _check_bounds(parameter: Parameter) -> None:
    if not parameter.min <= parameter.max:  # A missing bound is NaN.
        raise InputError("it needs value, values, or min ≤ max.")
    if parameter.distribution.endswith("log_uniform_values") and parameter.min <= 0:
        raise InputError(f"min must be positive on a log scale, got {parameter.min:g}.")
    if parameter.distribution != "int_uniform":
        return
    if not (parameter.min.is_integer() and parameter.max.is_integer()):
        raise InputError("min and max of int_uniform must be integers.")
    if parameter.max - parameter.min >= sys.maxsize:
        raise InputError(f"int_uniform may have at most {sys.maxsize:,} values.")
