"""Finite chains, reward processes and decision processes, dense or sparse. It imports no torch."""

from ctrl_rl.numerics import discount_rate
from ctrl_rl.tabular import examples, policies, rewards
from ctrl_rl.tabular.chains import MRP, MarkovChain
from ctrl_rl.tabular.continuous import ContinuousMDP
from ctrl_rl.tabular.estimators import (
    actor_critic,
    actor_critic_gradients,
    gae_moments,
    gradient_noise,
    importance_sampled_returns,
    sampled_gradients,
)
from ctrl_rl.tabular.gradients import (
    directional_derivative,
    finite_differences,
    functional_derivative,
    occupancy_gradient,
    optimal_baseline,
    policy_gradient,
    value_gradient,
)
from ctrl_rl.tabular.learners import learn_kernel, monte_carlo, q_learning, sarsa, td, td_lambda
from ctrl_rl.tabular.linear_quadratic import LinearQuadraticMDP
from ctrl_rl.tabular.mdp import MDP, Moments
from ctrl_rl.tabular.planning import modified_policy_iteration, policy_iteration, value_iteration
from ctrl_rl.tabular.policies import Gaussian, Softmax
from ctrl_rl.tabular.processes import (
    ar1,
    gae_variance,
    increment_return_variance,
    random_walk,
    return_signal_to_noise,
    return_variance,
)
from ctrl_rl.tabular.programs import evaluation_program, occupancy_program, value_program
from ctrl_rl.tabular.trust_region import (
    Surrogate,
    fisher,
    natural_gradient,
    natural_gradient_step,
    ppo_step,
    trpo_step,
)

__all__ = [
    "MDP",
    "MRP",
    "ContinuousMDP",
    "Gaussian",
    "LinearQuadraticMDP",
    "MarkovChain",
    "Moments",
    "Softmax",
    "Surrogate",
    "actor_critic",
    "actor_critic_gradients",
    "ar1",
    "directional_derivative",
    "discount_rate",
    "evaluation_program",
    "examples",
    "finite_differences",
    "fisher",
    "functional_derivative",
    "gae_moments",
    "gae_variance",
    "gradient_noise",
    "importance_sampled_returns",
    "increment_return_variance",
    "learn_kernel",
    "modified_policy_iteration",
    "monte_carlo",
    "natural_gradient",
    "natural_gradient_step",
    "occupancy_gradient",
    "occupancy_program",
    "optimal_baseline",
    "policies",
    "policy_gradient",
    "policy_iteration",
    "ppo_step",
    "q_learning",
    "random_walk",
    "return_signal_to_noise",
    "return_variance",
    "rewards",
    "sampled_gradients",
    "sarsa",
    "td",
    "td_lambda",
    "trpo_step",
    "value_gradient",
    "value_iteration",
    "value_program",
]
