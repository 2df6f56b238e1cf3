"""The discounted linear-quadratic problem, in which values and policy gradients have closed forms."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov

from ctrl_rl.errors import InputError
from ctrl_rl.tabular import checks
from ctrl_rl.tabular.matrices import Array


class LinearQuadraticMDP:
    """The MDP s' = As + Ba with the reward −sᵀMs − aᵀNa and a standard normal initial state.

    A policy is a = −Ks + σξ, with ξ standard normal. A number is accepted for a 1×1 matrix.

    Args:
        A: The state matrix, shape (state_dim, state_dim).
        B: The input matrix, shape (state_dim, action_dim).
        M: The state cost matrix, shape (state_dim, state_dim).
        N: The action cost matrix, shape (action_dim, action_dim).
        gamma: The discount factor γ, at least 0 and below 1.
    """

    def __init__(self, A: ArrayLike, B: ArrayLike, M: ArrayLike, N: ArrayLike, gamma: float) -> None:
        self.B = np.atleast_2d(checks.to_finite_array("B", B))
        checks.check_discounted(gamma)
        self.gamma = gamma
        state_dim, action_dim = self.B.shape
        self.A = checks.to_finite_array("A", np.atleast_2d(A), (state_dim, state_dim))
        self.M = checks.to_finite_array("M", np.atleast_2d(M), (state_dim, state_dim))
        self.N = checks.to_finite_array("N", np.atleast_2d(N), (action_dim, action_dim))

    def cost_matrix(self, K: ArrayLike) -> Array:
        """Solve the Lyapunov equation S = M + KᵀNK + γ(A − BK)ᵀS(A − BK).

        Args:
            K: The feedback gain, shape (action_dim, state_dim).

        Returns:
            S, shape (state_dim, state_dim). Without action noise, V(s) = −sᵀSs.

        Raises:
            InputError: √γ(A − BK) is unstable.
        """
        gain, closed_loop = self._compute_closed_loop(K)
        return np.asarray(solve_discrete_lyapunov(closed_loop.T, self.M + gain.T @ self.N @ gain))

    def objective(self, K: ArrayLike, std: float = 0.0) -> float:
        """Return a policy's expected discounted return.

        Args:
            K: The feedback gain, shape (action_dim, state_dim).
            std: The standard deviation σ of the action noise.

        Returns:
            J = −tr S − σ² tr(N + γBᵀSB)/(1 − γ), with S the `cost_matrix`.

        Raises:
            InputError: √γ(A − BK) is unstable.
        """
        S = self.cost_matrix(K)
        noise_cost = std**2 * np.trace(self.N + self.gamma * self.B.T @ S @ self.B) / (1 - self.gamma)
        return -float(np.trace(S) + noise_cost)

    def policy_gradient(self, K: ArrayLike, std: float = 0.0) -> Array:
        """Return ∇_K J = −2[NK − γBᵀS(A − BK)] Σₜ γᵗ E[sₜsₜᵀ], with S the `cost_matrix`.

        Args:
            K: The feedback gain, shape (action_dim, state_dim).
            std: The standard deviation σ of the action noise. 0 gives the deterministic policy gradient.

        Returns:
            The gradient, shape (action_dim, state_dim).

        Raises:
            InputError: √γ(A − BK) is unstable.
        """
        gain, closed_loop = self._compute_closed_loop(K)
        S = self.cost_matrix(K)
        noise_covariance = std**2 * self.gamma / (1 - self.gamma) * self.B @ self.B.T
        state_covariance = solve_discrete_lyapunov(closed_loop, np.eye(len(S)) + noise_covariance)
        return np.asarray(
            -2 * (self.N @ gain - self.gamma**0.5 * self.B.T @ S @ closed_loop) @ state_covariance
        )

    def optimal_gain(self) -> Array:
        """Return K* = γ(N + γBᵀSB)⁻¹BᵀSA, where S solves the discounted algebraic Riccati equation.

        Returns:
            K*, shape (action_dim, state_dim).

        Raises:
            InputError: The Riccati equation has no stabilizing solution.
        """
        A = self.gamma**0.5 * self.A
        B = self.gamma**0.5 * self.B
        try:
            S = solve_discrete_are(A, B, self.M, self.N)
        except (np.linalg.LinAlgError, ValueError) as error:
            raise InputError(f"The Riccati equation has no solution: {error}") from None
        return np.asarray(np.linalg.solve(self.N + B.T @ S @ B, B.T @ S @ A))

    def _compute_closed_loop(self, K: ArrayLike) -> tuple[Array, Array]:
        """Return the validated gain and √γ(A − BK)."""
        gain = checks.to_finite_array("K", np.atleast_2d(K), self.B.T.shape)
        closed_loop = self.gamma**0.5 * (self.A - self.B @ gain)
        spectral_radius = np.abs(np.linalg.eigvals(closed_loop)).max()
        if spectral_radius >= 1:
            raise InputError(
                f"The value of K diverges: the spectral radius of sqrt(gamma)·(A − BK) is "
                f"{spectral_radius:.6g}, and must be below 1."
            )
        return gain, closed_loop
