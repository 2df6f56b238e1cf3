"""Trust region policy optimization."""

from typing import override

from ctrl_rl.numerics import search_step_fraction
from ctrl_rl.rl.on_policy.npg import NPG, StepEvaluator


class TRPO(NPG):
    """The natural step, shortened until it improves the surrogate within the limit on the KL divergence."""

    @override
    def choose_step_fraction(self, evaluate_step: StepEvaluator, max_kl: float) -> float:
        return search_step_fraction(evaluate_step, max_kl)
