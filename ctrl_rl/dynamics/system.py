"""A plant written as equations."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares
from torch import Tensor
from torch.autograd.functional import jacobian

from ctrl_rl.dynamics.arguments import (
    Array,
    TorchFunction,
    as_array,
    as_box,
    round_bounds_inward,
    wrap_user_function,
)
from ctrl_rl.dynamics.box import Box
from ctrl_rl.dynamics.input_cost import (
    InputCost,
    LogCosine,
    LogCosineCost,
    QuadraticCost,
    UserCost,
    make_weight_matrix,
)
from ctrl_rl.dynamics.time_scale import choose_control_period, choose_episode_seconds, estimate_time_scale
from ctrl_rl.errors import InputError

TERMINATION_FACTOR = 3.0
"""An episode terminates when its state leaves state_bounds, enlarged by this factor about the center."""
EQUILIBRIUM_TOLERANCE = 1e-5
RATE_SAMPLE_COUNT = 200
RATE_QUANTILE = 0.95
"""Of the Jacobians' spectral radii over the domain. The largest ones may be next to a singularity."""
TRIM_SEARCH_DIVISOR = 7
"""The search for u* starts off center by the range over this, since u³ has a zero derivative at 0."""
MAX_TRIM_SEARCH_RANGE = 2.0
INPUT_NAME = re.compile(r"_*(u|act|action|control|ctrl|input)s?(_.*|\d+)?", re.IGNORECASE)


def wrap_angle(angle: Tensor) -> Tensor:
    """Return `angle`, in radians, wrapped into [−π, π). The derivative is 1."""
    return angle - 2 * math.pi * torch.floor(angle / (2 * math.pi) + 0.5)


def _find_input_parameter(dynamics: TorchFunction) -> inspect.Parameter | None:
    """Return the parameter that takes u, or None for a plant without input.

    A second parameter with a default, as in `dynamics(x, damping=0.1)`, counts only if named as an input.
    """
    try:
        signature = inspect.signature(dynamics.forward if isinstance(dynamics, torch.nn.Module) else dynamics)
    except ValueError:  # a built-in function, such as torch.neg
        return None
    parameters = [each for each in signature.parameters.values() if each.kind < each.VAR_POSITIONAL]
    if len(parameters) < 2:
        return None
    second = parameters[1]
    return second if second.default is second.empty or INPUT_NAME.fullmatch(second.name) else None


def _has_optional_input(dynamics: TorchFunction) -> bool:
    """Return whether the input defaults to zero, as in `dynamics(x, u=0.0)`."""
    parameter = _find_input_parameter(dynamics)
    return parameter is not None and isinstance(parameter.default, int | float) and parameter.default == 0


def _check_positive(name: str, value: Any, allows_zero: bool = False) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and (value > 0 or (allows_zero and value == 0))):
        requirement = "a positive number or zero" if allows_zero else "a positive number"
        raise InputError(f"{name} must be {requirement}, got {value!r}.")


def _infer_input_size(trim: Any, input_bounds: Any) -> int:
    """Return the length of u* or of a side of input_bounds, or 1 if they are all scalars."""
    sides = input_bounds if isinstance(input_bounds, Sequence | np.ndarray) else ()
    return max((len(vector) for vector in (trim, *sides) if np.ndim(vector) > 0), default=1)


class System:
    """dx = dynamics(x, u) dt + diffusion dW, at the cost rate state_cost(x) + (u − u*)ᵀ input_cost (u − u*).

    The functions are written in torch and take any leading batch shape. A plant with no input is
    `dynamics(x)`, and needs no costs. `dynamics(x, u=0.0)` has an input, with unit costs by default.

    Args:
        dynamics: Maps x of shape (..., n) and u of shape (..., m) to the drift per second, shape (..., n).
        state_bounds: (low, high), finite, shape (n,) each. It sets `domain`, `initial_state_bounds`, `scale`
            and `termination_bounds`.
        state_cost: Maps x to a cost per second, shape (...).
        input_cost: An (m, m) matrix, its diagonal, a number, a `LogCosine`, or a function of u.
        input_bounds: (low, high), shape (m,) each. A side may be infinite. None is unbounded.
        equilibrium: (x*, u*), at which the drift is zero. A u* of None is solved for.
        angles: Indices of the coordinates, in radians, that wrap at ±π.
        control_period: Seconds of zero-order hold. The default is 0.02 unless the plant's time scale is far
            shorter or longer.
        discount_rate: The exponential discount of the cost, per second.
        diffusion: A constant (n, k) matrix, its diagonal, or a multiple of the identity, per √second.
        episode_seconds: The length of an episode. The default is three settling times of the LQR loop.

    Attributes:
        domain: The states that solvers and proofs cover: `state_bounds`.
        initial_state_bounds: The box in which episodes start uniformly: `state_bounds`.
        scale: The typical size of each coordinate's error, for normalization and tolerances: the half-width
            of `state_bounds`, or one radian for an angle. Shape (n,).
        termination_bounds: The box outside which an episode terminates: `state_bounds` enlarged three times
            about its center, with no limit on angles.
        goal: x*, shape (n,).
        trim: u*, shape (m,).
        fastest_rate: The spectral radius of ∂dynamics/∂x over the domain, per second.
        definition: The arguments as given, by name.

    Raises:
        InputError: An argument is invalid, or `equilibrium` is not an equilibrium.
    """

    def __init__(
        self,
        *,
        dynamics: TorchFunction,
        state_bounds: Sequence[ArrayLike],
        state_cost: Callable[[Tensor], Tensor] | None = None,
        input_cost: ArrayLike | LogCosine | Callable[[Tensor], Tensor] | None = None,
        input_bounds: Sequence[ArrayLike] | None = None,
        equilibrium: tuple[ArrayLike, ArrayLike | None] = (0.0, 0.0),
        angles: Sequence[int] = (),
        control_period: float | None = None,
        discount_rate: float = 0.0,
        diffusion: ArrayLike | None = None,
        episode_seconds: float | None = None,
    ) -> None:
        self.definition: dict[str, Any] = {name: value for name, value in locals().items() if name != "self"}
        self._check_definition()
        self.state_bounds = as_box("state_bounds", state_bounds)
        self.state_size = len(self.state_bounds.low)
        self.angles = self._parse_angles(angles)

        self.domain = self.state_bounds
        self.initial_state_bounds = self.state_bounds
        self.scale: Array = np.where(self.is_angle, 1, self.state_bounds.half_widths)
        self.termination_bounds = self._remove_angle_limits(self.state_bounds.enlarge(TERMINATION_FACTOR))

        self.discount_rate = discount_rate
        self.diffusion = None if diffusion is None else self._make_diffusion_matrix(diffusion)
        goal, trim = equilibrium
        self.goal = as_array("The equilibrium's state", goal, (self.state_size,))

        plant = dynamics
        if input_cost is None:
            state_cost = state_cost or (lambda x: self.error(x).square().sum(-1))
            if _has_optional_input(dynamics):
                input_cost = 1.0
            else:
                self._check_has_no_input()
                plant = lambda x, u: dynamics(x)  # noqa: E731
                input_cost = np.eye(0)
        elif state_cost is None:
            raise InputError("A plant with an input needs a state_cost and an input_cost.")

        weights = input_cost.weights if isinstance(input_cost, LogCosine) else input_cost
        inferred_size = _infer_input_size(trim, input_bounds)
        R = np.eye(inferred_size) if callable(weights) else make_weight_matrix(weights, inferred_size)
        self.input_size = len(R)
        self.input_bounds = self._parse_input_bounds(input_bounds)
        self.float32_input_bounds = round_bounds_inward(*self.input_bounds)
        initial_trim = np.zeros(self.input_size).clip(*self.input_bounds) if trim is None else trim
        self.trim = as_array("The equilibrium's input", initial_trim, (self.input_size,))

        # A batch size unlike state_size and input_size exposes functions that index the wrong axis.
        batch_size = self.state_size + self.input_size + 1
        x = torch.tensor(self.goal).expand(batch_size, -1)
        u = torch.tensor(self.trim).expand(batch_size, -1)
        self.state_cost = wrap_user_function("state_cost", state_cost, x, tail=())
        self.dynamics = wrap_user_function("dynamics", plant, x, u, tail=(self.state_size,))
        if trim is None and self.input_size:
            self.trim = self._find_trim()
        self._check_equilibrium()
        self.input_cost = self._make_input_cost(input_cost, R)
        self.fastest_rate = self._estimate_fastest_rate()
        self._resolve_timing()

    def replace(self, **changes: Any) -> System:
        """Return a System with some arguments changed.

        Args:
            **changes: New values for any of the constructor's arguments.
        """
        return System(**self.definition | changes)

    def replace_timing(self, **changes: float) -> System:
        """Return a copy of the same class with other timing, without validating the functions again.

        Args:
            **changes: `control_period`, `episode_seconds` or both, in seconds.
        """
        system = copy.copy(self)
        system.definition = self.definition | changes
        system._check_definition()
        system._resolve_timing()
        return system

    @property
    def is_angle(self) -> list[bool]:
        """Whether each coordinate of the state wraps at ±π."""
        return [index in self.angles for index in range(self.state_size)]

    def cost_rate(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the cost per second, shape (...).

        Args:
            x: States, shape (..., n).
            u: Inputs, shape (..., m).
        """
        return self.state_cost(x) + self.input_cost(u - u.new_tensor(self.trim))

    def wrap(self, x: Tensor) -> Tensor:
        """Return `x` with its angles in [−π, π).

        Args:
            x: States or differences of states, shape (..., n).
        """
        if not self.angles:
            return x
        return torch.where(x.new_tensor(self.is_angle, dtype=torch.bool), wrap_angle(x), x)

    def wrap_array(self, x: Array) -> Array:
        """Return a copy of `x` with its angles in [−π, π), as `wrap` does for a tensor.

        Args:
            x: States or differences of states, shape (..., n).
        """
        wrapped = x.copy()
        for index in self.angles:
            wrapped[..., index] -= 2 * math.pi * np.floor(x[..., index] / (2 * math.pi) + 0.5)
        return wrapped

    def error(self, x: Tensor) -> Tensor:
        """Return x − x*, with its angles in [−π, π).

        Args:
            x: States, shape (..., n).
        """
        return self.wrap(x - x.new_tensor(self.goal))

    def clip(self, u: Tensor) -> Tensor:
        """Return `u` clipped to `input_bounds`, which are rounded inward unless `u` is float64.

        Args:
            u: Inputs, shape (..., m).
        """
        bounds = self.input_bounds if u.dtype == torch.float64 else self.float32_input_bounds
        return bounds.clip(u)

    def enlarge_domain(self, factor: float) -> Box:
        """Return the domain enlarged about its center, with no limit on angles.

        Args:
            factor: The factor on the half-widths.
        """
        return self._remove_angle_limits(self.domain.enlarge(factor))

    def is_outside_domain(self, x: Tensor, factor: float) -> Tensor:
        """Return whether each state is not finite or is outside the enlarged domain, shape (...).

        Args:
            x: States, shape (..., n).
            factor: The factor on the domain's half-widths. Angles have no limit.
        """
        return ~self.enlarge_domain(factor).contains(x)

    def sample_domain(self, count: int, random: np.random.Generator) -> Tensor:
        """Return wrapped float32 states drawn uniformly from the domain, shape (count, n).

        Args:
            count: The number of states.
            random: The generator to draw from.
        """
        return torch.from_numpy(self.wrap_array(self.domain.sample_uniform(count, random))).float()

    def sample_initial_states(self, count: int, random: np.random.Generator) -> NDArray[np.float32]:
        """Return wrapped initial states for episodes, shape (count, n).

        Args:
            count: The number of states.
            random: The generator to draw from.
        """
        return self.wrap_array(self.initial_state_bounds.sample_uniform(count, random)).astype(np.float32)

    def compute_state_jacobians(self, x: Tensor) -> Tensor:
        """Return ∂dynamics/∂x at u*, shape (batch_size, n, n).

        Args:
            x: States, shape (batch_size, n).
        """
        u = x.new_tensor(self.trim).expand(len(x), -1)
        return torch.transpose(jacobian(lambda x: self.dynamics(x, u).sum(0), x), 0, 1)

    def _check_definition(self) -> None:
        definition = self.definition
        if not callable(definition["dynamics"]):
            raise InputError(f"dynamics must be a function, got {definition['dynamics']!r}.")
        if not hasattr(definition["equilibrium"], "__len__") or len(definition["equilibrium"]) != 2:
            raise InputError("equilibrium must be a pair (x, u).")
        _check_positive("discount_rate", definition["discount_rate"], allows_zero=True)
        for name in ("control_period", "episode_seconds"):
            if definition[name] is not None:
                _check_positive(name, definition[name])

    def _check_has_no_input(self) -> None:
        """Refuse each argument that describes an input, since without input_cost it would be ignored."""
        trim = self.definition["equilibrium"][1]
        if (parameter := _find_input_parameter(self.definition["dynamics"])) is not None:
            cause = f"dynamics takes the input {parameter.name!r}"
        elif self.definition["input_bounds"] is not None:
            cause = "input_bounds is given"
        elif trim is not None and as_array("The equilibrium's input", trim).any():
            cause = f"equilibrium has the input {trim}"
        else:
            return
        raise InputError(
            f"A plant with an input needs a state_cost and an input_cost, and {cause}. "
            "A plant with no input is dynamics(x)."
        )

    def _parse_angles(self, angles: Sequence[int]) -> tuple[int, ...]:
        indices = np.ravel(angles)
        if indices.dtype == bool or not set(indices.tolist()) <= set(range(self.state_size)):
            raise InputError(f"angles must be indices from 0 to {self.state_size - 1}, not {angles}.")
        return tuple(indices.astype(int).tolist())

    def _parse_input_bounds(self, input_bounds: Sequence[ArrayLike] | None) -> Box:
        if input_bounds is None:
            return Box(np.full(self.input_size, -np.inf), np.full(self.input_size, np.inf))
        return as_box("input_bounds", input_bounds, self.input_size, finite=False)

    def _remove_angle_limits(self, box: Box) -> Box:
        """Return `box` with every finite angle inside."""
        largest = float(np.finfo(np.float32).max)
        return Box(np.where(self.is_angle, -largest, box.low), np.where(self.is_angle, largest, box.high))

    def _make_diffusion_matrix(self, diffusion: ArrayLike) -> Array | None:
        """Return the nonzero columns, or None if there are none."""
        given = as_array("diffusion", diffusion)
        size = self.state_size
        if given.ndim > 2 or (given.ndim > 0 and len(given) != size):
            raise InputError(f"diffusion must be a number, {size} numbers, or a matrix with {size} rows.")
        matrix = given if given.ndim == 2 else given * np.eye(size)
        return matrix[:, matrix.any(0)] if matrix.any() else None

    def _make_input_cost(self, input_cost: Any, R: Array) -> InputCost:
        offset_bounds = Box(self.input_bounds.low - self.trim, self.input_bounds.high - self.trim)
        if isinstance(input_cost, LogCosine):
            return LogCosineCost(R, offset_bounds, input_cost.margin)
        if callable(input_cost):
            return UserCost(input_cost, self.trim, offset_bounds)
        return QuadraticCost(R, offset_bounds)

    def _resolve_timing(self) -> None:
        control_period = self.definition["control_period"]
        episode_seconds = self.definition["episode_seconds"]
        if control_period is None or episode_seconds is None:
            time_scale = estimate_time_scale(self)
            control_period = control_period or choose_control_period(time_scale)
            episode_seconds = episode_seconds or choose_episode_seconds(time_scale, control_period)
        self.control_period: float = control_period
        self.episode_seconds: float = episode_seconds

    def _estimate_fastest_rate(self) -> float:
        states = self.sample_domain(RATE_SAMPLE_COUNT, np.random.default_rng(0)).double()
        states[0] = torch.tensor(self.goal)
        jacobians = self.compute_state_jacobians(states).nan_to_num(0, 0, 0).numpy()
        rates = np.abs(np.linalg.eigvals(jacobians)).max(-1)
        return float(max(rates[0], np.quantile(rates, RATE_QUANTILE)))

    def _compute_drift_at_goal(self, u: Tensor) -> Tensor:
        return self.dynamics(torch.tensor(self.goal)[None], u[None])[0]

    def _find_trim(self) -> Array:
        low, high = self.input_bounds
        offset = np.minimum(high - low, MAX_TRIM_SEARCH_RANGE) / TRIM_SEARCH_DIVISOR
        fit = least_squares(
            lambda u: self._compute_drift_at_goal(torch.tensor(u)).detach().numpy(),
            (self.trim + offset).clip(low + offset, high - offset),
            lambda u: jacobian(self._compute_drift_at_goal, torch.tensor(u)).numpy(),
            self.input_bounds,
            gtol=1e-15,
        )
        return np.asarray(fit.x)

    def _check_equilibrium(self) -> None:
        low, high = self.input_bounds
        if not ((low <= self.trim) & (self.trim <= high)).all():
            raise InputError(f"The equilibrium's input {self.trim} lies outside input_bounds.")
        drift = self._compute_drift_at_goal(torch.tensor(self.trim)).detach().numpy()
        tolerance = EQUILIBRIUM_TOLERANCE * max(1.0, *np.abs(self.goal), *np.abs(self.trim))
        if np.abs(drift).max() > tolerance:
            if self.definition["equilibrium"][1] is None:
                hint = "No input within input_bounds was found that makes the drift zero."
            else:
                hint = "Pass equilibrium=(x, u), or (x, None) to solve for u."
            raise InputError(
                f"x = {self.goal}, u = {self.trim} is no equilibrium: dynamics(x, u) = {drift}. {hint}"
            )
